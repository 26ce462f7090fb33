"""The task: what an attacker may change, and what counts as a success.

`Task` holds the arguments with which a user states this to `repair`, `search` and the checks. It
checks their values, and converts them to and from the plain data of a saved attack. `watch` and
`patch_all` take some of the same arguments, and use the same checks. Whether a task fits some
samples is checked in analyses/task_on_samples.py, which makes a `Threat` and a `Goal` of it.

This module must not import torch: it is loaded before the watched program has set torch up.
"""

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

Reject = int | Callable[[Any], Any] | None
Margin = Callable[[Any, Any], Any]

_P_BY_NAME = {
    "linf": math.inf,
    "inf": math.inf,
    "l2": 2.0,
    "2": 2.0,
    "l1": 1.0,
    "1": 1.0,
    "l0": 0.0,
    "0": 0.0,
}
_ALWAYS_STORED = ("eps", "norm", "bounds", "reject")


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """A threat model and a goal, as the user states them. docs/tasks.md explains each argument.

    A new argument is a field here, with its check in `__post_init__`. It is then saved and loaded
    with the others. Stored searches are named by a hash of `to_dict`, so the fields keep their
    order, and a new one has the default None.

    `needs` is no argument. It names those that a saved task has lost, since they were functions
    or belonged to single samples. `completed` asks for them again.
    """

    eps: Any
    norm: str | float = "Linf"
    bounds: Sequence[Any] | None = (0, 1)
    reject: Reject = None
    targets: Any = None
    mask: Any = None
    integer: Any = None
    args: Sequence[Any] | None = ()
    manipulation: Callable[[Any, Any], Any] | None = None
    shape: int | Sequence[int] | None = None
    margin: Margin | None = None
    ignore_index: int | None = None
    needs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_eps(self.eps)
        parse_norm(self.norm)
        if "bounds" not in self.needs:
            check_bounds(self.bounds)
        object.__setattr__(self, "reject", parse_reject(self.reject))
        if isinstance(self.targets, bool | str) or callable(self.targets):
            raise TypeError(
                f"targets must be a class, or one for each sample, not {self.targets!r:.60}"
            )
        if not isinstance(self.args, tuple | list | None):
            raise TypeError(
                "args must be a tuple of the model's further inputs, such as (lengths,)"
            )
        self._check_manipulation()
        object.__setattr__(self, "ignore_index", parse_ignore_index(self.ignore_index))
        check_margin(
            self.margin, reject=self.reject, targets=self.targets, ignore_index=self.ignore_index
        )

    def _check_manipulation(self) -> None:
        if self.manipulation is not None and not callable(self.manipulation):
            raise TypeError(
                f"manipulation must be a function of (x, delta), not {self.manipulation!r:.60}"
            )
        sides = self.delta_shape
        if sides is None:
            return
        if self.manipulation is None and "manipulation" not in self.needs:
            raise ValueError(
                "shape is that of a manipulation's delta, and no manipulation was given"
            )
        if not sides or not all(hasattr(side, "__index__") and side > 0 for side in sides):
            raise ValueError(
                f"shape must be that of one sample's delta, such as (3, 8, 8), not {self.shape!r}"
            )

    @property
    def p(self) -> float:
        """The p of the Lp norm."""
        return parse_norm(self.norm)

    @property
    def delta_shape(self) -> tuple[Any, ...] | None:
        """`shape` as a tuple, or None if it was not stated."""
        if self.shape is None:
            return None
        if isinstance(self.shape, tuple | list):
            return tuple(self.shape)
        return (self.shape,)

    def to_dict(self, *, keep_functions: bool = False) -> dict[str, Any]:
        """Return the stated arguments as numbers, text and lists.

        Functions cannot be stored, and `args` are input data, which we never save. Both are named
        under "needs" instead. With `keep_functions`, the functions stay in the dictionary.
        """
        stored: dict[str, Any] = {}
        needs = list(self.needs)
        for name in ARGUMENTS:
            value = getattr(self, name)
            if name == "args":
                if value:
                    needs.append(name)
            elif callable(value) and not keep_functions:
                stored[name] = None
                needs.append(name)
            elif value is not None or name in _ALWAYS_STORED:
                stored[name] = _plain(value)
        if needs:
            stored["needs"] = needs
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Task":
        """Return the task that `to_dict` gave, checked like any other. Other keys are ignored."""
        needs = stored.get("needs", [])
        if not isinstance(needs, list) or not all(name in ARGUMENTS for name in needs):
            raise ValueError(f"needs must be a list of arguments, not {needs!r:.60}")
        names = [name for name in ARGUMENTS if name in stored or name in _ALWAYS_STORED]
        return cls(**{name: stored[name] for name in names}, needs=tuple(needs))

    def completed(self, changes: Mapping[str, Any]) -> "Task":
        """Return the task with these arguments changed. They must include all that it `needs`."""
        missing = [f"{name}=" for name in self.needs if name not in changes]
        if missing:
            raise TypeError(
                f"this attack was found with {', '.join(missing)}, which it needs again"
            )
        return replace(self, **changes, needs=())


ARGUMENTS = tuple(field.name for field in fields(Task) if field.name != "needs")
"""The names of the arguments that state a task."""


def check_eps(eps: Any) -> None:
    """Raise unless `eps` is a radius, or a list or an array of radii."""
    for radius in _leaves(eps):
        if getattr(radius, "ndim", 0):
            _check_radii(radius)
        elif not _is_number(radius):
            raise TypeError(f"eps must be a number or a tensor, not {radius!r:.60}")
        elif not 0 <= radius < math.inf:
            raise ValueError(f"eps must be a number that is finite and not negative, not {radius}")


def _check_radii(radii: Any) -> None:
    if hasattr(radii, "to_numpy"):  # It is a table of pandas.
        radii = radii.to_numpy()
    elif not hasattr(radii, "all"):  # It is a tensor of TensorFlow.
        radii = radii.numpy()
    if not ((radii >= 0) & (radii < math.inf)).all():
        raise ValueError("each value of eps must be a finite number, 0 or more")


def check_bounds(bounds: Any) -> None:
    """Raise unless `bounds` is None or (low, high). An edge is None, a number or an array.

    The values of an array are checked later, against the inputs that must lie between them.
    """
    if bounds is None:
        return
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds must be two numbers, such as (0, 1), not {bounds!r:.60}")
    lowest = min(_numbers_of_edge(bounds[0]), default=-math.inf)
    highest = max(_numbers_of_edge(bounds[1]), default=math.inf)
    if lowest >= highest:
        raise ValueError(f"bounds must be in order, from low to high, not {bounds!r:.60}")


def _numbers_of_edge(edge: Any) -> list[float]:
    """Return the numbers in one edge of the bounds, apart from those in arrays."""
    if edge is None:
        return []
    values = [value for value in _leaves(edge) if not getattr(value, "ndim", 0)]
    if not all(hasattr(value, "__float__") and not math.isnan(value) for value in values):
        raise TypeError(f"bounds must be two numbers, such as (0, 1), and one is {edge!r:.60}")
    return [float(value) for value in values]


def parse_norm(norm: object) -> float:
    """Return the p of a norm that a user names, such as "Linf", "l2" or 1."""
    name = str(norm).lower().removesuffix(".0")
    if name not in _P_BY_NAME:
        raise ValueError(f"unknown norm {norm!r}: choose from Linf, L2, L1, L0")
    return _P_BY_NAME[name]


def parse_reject(reject: Any) -> Reject:
    """Return the reject class as a Python integer. A detector's function, or None, is unchanged."""
    if reject is None:
        return None
    if callable(reject):
        return reject
    if isinstance(reject, bool) or not hasattr(reject, "__index__"):
        raise TypeError(
            f"reject must be a class index, or a function of the model's output, not {reject!r}"
        )
    return operator.index(reject)


def check_margin(margin: Any, **excluded: Any) -> None:
    """Raise unless `margin` is None, or a function of two arguments without the `excluded` ones."""
    if margin is None:
        return
    if not callable(margin) or not _takes_two_arguments(margin):
        raise TypeError(f"margin must be a function of (output, y), not {margin!r:.60}")
    for name, value in excluded.items():
        if value is not None:
            raise ValueError(f"margin alone says what a success is, so leave {name} out")


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A built-in function has no signature.
        return True
    return True


def parse_ignore_index(label: Any) -> int | None:
    """Return the label of a segmentation's uncounted pixels as a Python integer, or None."""
    if label is None:
        return None
    if isinstance(label, bool) or not hasattr(label, "__index__"):
        raise TypeError(f"ignore_index must be one label, such as 255, not {label!r:.60}")
    return operator.index(label)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool | str)


def _leaves(value: Any) -> list[Any]:
    """Return the items of nested lists as one flat list. Any other value is a list of one."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


def _plain(value: Any) -> Any:
    """Return the value with lists in place of its tuples and arrays."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
