"""What the program holds around a query: its inputs, its labels and its settings."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..adapters import reading
from ..reporting import Scalar
from .graphs import is_transformed
from .query import Frames

_LARGEST_CONTAINER, _MOST_FIELDS = 16, 200
_OPAQUE = (ModuleType, FunctionType, Tensor, np.ndarray, nn.Module, str)
# What the report shows of the settings. It decides nothing.
_SHOWN = re.compile(
    r"eps|radius|alpha|step|iter|restart|norm|lr|loss|kappa|decay|momentum|rand|target", re.I
)


@dataclass(frozen=True, eq=False)
class Variable:
    """An `argument` came from the `frame`'s caller. A `part` is an item or a field of a variable.

    A data loader's batch has no frame.
    """

    name: str
    value: Any
    frame: FrameType | None
    argument: bool = False
    part: bool = False

    @property
    def slot(self) -> tuple[Any, str]:
        """The same in each call of its function."""
        return self.frame and self.frame.f_code, self.name

    def now(self) -> Any:
        assert self.frame is not None
        return self.frame.f_locals.get(self.name, self.frame.f_globals.get(self.name))


def variables(frames: Frames, fields: bool = False) -> Iterator[Variable]:
    """Innermost first. With `fields`, also those of objects such as a configuration."""
    for frame, _ in frames:
        code, values, owner = frame.f_code, dict(frame.f_locals), instance_of(frame)
        count = code.co_argcount + code.co_kwonlyargcount
        count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        arguments = code.co_varnames[:count]
        named = (name for name in code.co_names if name in frame.f_globals)
        values |= {name: frame.f_globals[name] for name in named if name not in values}
        for name in dict.fromkeys([*filter(values.__contains__, arguments), *values]):
            if not (name := str(name)).startswith("__"):
                value, argument = values.get(name), name in arguments
                parts = _parts(name, value, 2 * fields, value is owner)
                for at, (key, each) in enumerate([(name, value), *parts]):
                    if is_readable(each):
                        yield Variable(key, each, frame, argument, at > 0)


def loaded(batch: Any) -> list[Variable]:
    parts = _parts("batch", batch) or [("batch", batch)]
    return [Variable(*each, None, True, True) for each in parts if is_readable(each[1])]


def is_readable(value: Any) -> bool:
    """Unless it is a tensor whose values cannot simply be had."""
    if not issubclass(type(value), Tensor):
        return True
    is_unset = nn.parameter.is_lazy(value) or value.is_meta or is_transformed(value)
    return not is_unset and value.layout == torch.strided and not value.is_nested


def instance_of(frame: FrameType) -> Any:
    """The `self` of a method's frame, under whatever name. Otherwise None."""
    code, values = frame.f_code, frame.f_locals
    first = values.get(code.co_varnames[0]) if code.co_argcount else None
    methods = (vars(each).get(code.co_name) for each in type(first).__mro__)
    is_method = any(getattr(each, "__code__", None) is code for each in methods)
    return first if is_method else values.get("self")


def _parts(name: str, value: Any, levels: int = 0, is_self: bool = False) -> list[tuple[str, Any]]:
    """Read without running any of the program's code."""
    kind, found = type(value), dict[Any, Any]()
    if issubclass(kind, dict):
        found = dict(dict.items(value)) if dict.__len__(value) <= _MOST_FIELDS else {}
    elif kind is list or issubclass(kind, tuple):
        keys = getattr(kind, "_fields", range(_LARGEST_CONTAINER))
        found = dict(zip(keys, value, strict=False)) if len(value) <= len(keys) else {}
    elif kind.__dictoffset__ and (is_self or (levels and not issubclass(kind, _OPAQUE))):
        own = vars(value) if kind is type else object.__getattribute__(value, "__dict__")
        found = {**(vars(kind) if kind is not type else {}), **own}
        found = {key: it for key, it in found.items() if not str(key).startswith("__")}
    parts = [(key if type(key) is str else f"{name}[{key}]", it) for key, it in found.items()]
    parts = parts if len(parts) <= _MOST_FIELDS else []
    return parts + [it for each in parts if levels > 1 for it in _parts(*each, levels - 1)]


def number(value: Any) -> float | None:
    if issubclass(type(value), Tensor | np.ndarray):
        is_single = value.shape == () or tuple(value.shape) == (1,)
        return number(value.item()) if is_single and is_readable(value) else None
    return float(value) if issubclass(type(value), Real) and type(value) is not bool else None


def given_to(frame: FrameType, found: Sequence[Variable]) -> list[Variable]:
    return [each for each in found if each.frame is frame and each.argument]


def scalars(found: Sequence[Variable]) -> dict[str, Scalar]:
    """Those with a single value. A function, such as a loss, stands for its name and its line."""
    values = {each.name: each.value for each in found}
    codes = {name: it.__code__ for name, it in values.items() if type(it) is FunctionType}
    functions = {name: f"{it.co_name}:{it.co_firstlineno}" for name, it in codes.items()}
    modules = {name: it for name, it in values.items() if issubclass(type(it), nn.Module)}
    functions |= {name: type(it).__name__ for name, it in modules.items() if not it._modules}
    return reading.plain(values | functions)


def shown(values: dict[str, Scalar]) -> dict[str, Scalar]:
    return {name: value for name, value in values.items() if _SHOWN.search(name)}
