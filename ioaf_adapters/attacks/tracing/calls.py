"""One call of a PyTorch function, as a `TorchFunctionMode` sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

Function = Callable[..., Any]

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_AUGMENTED = frozenset(f"__i{each}__" for each in _OPERATORS.split())
_ESCAPES = frozenset({"numpy", "array", "tolist", "item", "dlpack", "backward", "grad"})
_DRAWING = ("dropout", "normal", "uniform", "bernoulli", "gumbel", "rrelu", "attention")


@dataclass
class TorchCall:
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self._own_name: str = getattr(self.function, "__name__", "")

    @cached_property
    def name(self) -> str:
        """Of the function or attribute, without the marks of an operator or of working in place."""
        if self._own_name == "__get__":
            return getattr(getattr(self.function, "__self__", None), "__name__", "")
        return self._own_name[3:-2] if self._own_name in _AUGMENTED else self._own_name.strip("_")

    @cached_property
    def given(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @cached_property
    def written(self) -> Tensor | None:
        """The tensor that it changes in place, if any."""
        name = self._own_name
        is_marked = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if is_marked or name in _AUGMENTED or name == "__setitem__" or self.kwargs.get("inplace"):
            return next(tensors_in(self.args), None)
        return next(tensors_in(self.kwargs.get("out")), None)

    @property
    def computes(self) -> bool:
        """Unlike an attribute, which is at most a view, or a factory that copies a shape."""
        is_factory = self.name.endswith("_like") or self.name.startswith("new")
        return not is_factory and self._own_name not in ("__get__", "__set__")

    @property
    def escapes(self) -> bool:
        """Whether it hands values to code that we cannot see."""
        return self.name in _ESCAPES

    @property
    def draws(self) -> bool:
        return any(each in self.name for each in _DRAWING)


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list | dict):
        for each in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(each)


def mapped(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """The same arguments, with `function` applied to each tensor among them."""
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, dict):
        return {key: mapped(function, each) for key, each in values.items()}
    if type(values) in (tuple, list):
        return type(values)(mapped(function, each) for each in values)
    return values
