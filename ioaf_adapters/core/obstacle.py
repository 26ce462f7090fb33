"""Defines an obstacle: a line of a model at which its gradient stops, or is replaced."""

from dataclasses import dataclass

from .smooth_gradients import CASTS

# A report calls these operations by a common name, and any other by its own.
_OPERATIONS_BY_KIND = {
    "comparison": "gt ge lt le greater greater_equal less less_equal eq ne",
    "cast to integers": CASTS,
    "detour outside PyTorch": "numpy array tolist item dlpack",
    "inner optimisation": "backward grad",
    "saturation": "sigmoid tanh",
    "rounding": "floordiv floor_divide div divide remainder mod fmod frac rshift",
    ".data": "data",
}
_KINDS = {name: kind for kind, names in _OPERATIONS_BY_KIND.items() for name in names.split()}


def kind_of_operation(name: str) -> str:
    """Return the kind of obstacle that PyTorch's operation of this name is."""
    return _KINDS.get(name, name)


@dataclass(frozen=True)
class Obstacle:
    """What stops or bends the gradient, such as "no_grad" or "round", and where it is written."""

    kind: str
    file: str
    line: int

    @property
    def replaces_gradient(self) -> bool:
        """Whether the model gives a gradient of its own making here, instead of none."""
        return self.kind in ("custom backward", "gradient hook")
