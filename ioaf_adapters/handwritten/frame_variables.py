"""Reads the program's variables around a query, without running any of the program's code.

A frame's variables are its locals, the globals that its code names, and the *parts* of those: the
items of small containers, and the fields of `self`.
"""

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
from ..core.cuda import is_out_of_reach
from ..reporting import Scalar
from .observing.graphs import is_transformed
from .observing.query import Frames

_MOST_ITEMS = 16  # A longer list or tuple is not looked into.
_MOST_FIELDS = 200  # A larger dict or object is not looked into.
_OPAQUE = (ModuleType, FunctionType, Tensor, np.ndarray, nn.Module, str)  # These hold no settings.
# The report shows the settings with these names. No decision depends on a name.
_SHOWN = re.compile(
    r"eps|radius|alpha|step|iter|restart|norm|lr|loss|kappa|decay|momentum|rand|target", re.I
)


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    value: Any
    frame: FrameType | None  # A data loader's batch has no frame.
    argument: bool = False  # The value came from the frame's caller.
    part: bool = False  # The value is an item or a field of another variable.

    @property
    def slot(self) -> tuple[Any, str]:
        """This key identifies the variable across the calls of its function."""
        return self.frame and self.frame.f_code, self.name

    def now(self) -> Any:
        assert self.frame is not None
        return self.frame.f_locals.get(self.name, self.frame.f_globals.get(self.name))


def variables(frames: Frames, fields: bool = False) -> Iterator[Variable]:
    """Yield each frame's variables, arguments first. `fields` adds those of any plain object."""
    for frame, _ in frames:
        code = frame.f_code
        count = code.co_argcount + code.co_kwonlyargcount
        count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        arguments = code.co_varnames[:count]
        values = dict(frame.f_locals)
        for name in code.co_names:
            if name in frame.f_globals:
                values.setdefault(name, frame.f_globals[name])
        instance = instance_of(frame)
        bound_arguments = [name for name in arguments if name in values]
        for name in map(str, dict.fromkeys([*bound_arguments, *values])):
            if name.startswith("__"):
                continue
            value = values.get(name)
            if is_readable(value):
                yield Variable(name, value, frame, argument=name in arguments)
            for key, part in _parts(name, value, 2 if fields else 0, is_self=value is instance):
                if is_readable(part):
                    yield Variable(key, part, frame, argument=name in arguments, part=True)


def loaded(batch: Any) -> list[Variable]:
    """Return the parts of a data loader's batch as variables."""
    parts = _parts("batch", batch) or [("batch", batch)]
    readable = [(name, value) for name, value in parts if is_readable(value)]
    return [Variable(name, value, None, argument=True, part=True) for name, value in readable]


def is_readable(value: Any) -> bool:
    """Return False for a tensor that is lazy, meta, sparse, nested or wrapped by `torch.func`.

    A forked child cannot read the tensors that its parent has on a GPU either.
    """
    if not issubclass(type(value), Tensor):
        return True
    if is_out_of_reach(value):
        return False
    is_unset = nn.parameter.is_lazy(value) or value.is_meta or is_transformed(value)
    return not is_unset and value.layout == torch.strided and not value.is_nested


def instance_of(frame: FrameType) -> Any:
    """Return the `self` of a method's frame, whatever it is called there, or else None."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    methods = (vars(cls).get(code.co_name) for cls in type(first).__mro__)
    is_method = any(getattr(method, "__code__", None) is code for method in methods)
    return first if is_method else frame.f_locals.get("self")


def _parts(name: str, value: Any, levels: int = 0, is_self: bool = False) -> list[tuple[str, Any]]:
    """Return the named items of a container, and the fields of objects down to so many levels."""
    kind = type(value)
    members: dict[Any, Any] = {}
    if issubclass(kind, dict):
        if dict.__len__(value) <= _MOST_FIELDS:
            members = dict(dict.items(value))
    elif kind is list or issubclass(kind, tuple):
        keys = getattr(kind, "_fields", range(_MOST_ITEMS))
        if len(value) <= len(keys):
            members = dict(zip(keys, value, strict=False))
    elif kind.__dictoffset__ and (is_self or (levels and not issubclass(kind, _OPAQUE))):
        if kind is type:
            fields = dict(vars(value))
        else:
            fields = {**vars(kind), **object.__getattribute__(value, "__dict__")}
        members = {key: field for key, field in fields.items() if not str(key).startswith("__")}
    if len(members) > _MOST_FIELDS:
        return []
    parts = [(key if type(key) is str else f"{name}[{key}]", part) for key, part in members.items()]
    if levels > 1:
        parts += [inner for key, part in parts for inner in _parts(key, part, levels - 1)]
    return parts


def number(value: Any) -> float | None:
    if issubclass(type(value), Tensor | np.ndarray):
        is_single = value.shape == () or tuple(value.shape) == (1,)
        return number(value.item()) if is_single and is_readable(value) else None
    return float(value) if issubclass(type(value), Real) and type(value) is not bool else None


def given_to(frame: FrameType, found: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in found if variable.frame is frame and variable.argument]


def scalars(found: Sequence[Variable]) -> dict[str, Scalar]:
    """Return the single values by name. A function or a layer, such as a loss, gives its name."""
    values = {variable.name: variable.value for variable in found}
    for name, value in values.items():
        if type(value) is FunctionType:
            values[name] = f"{value.__code__.co_name}:{value.__code__.co_firstlineno}"
        elif issubclass(type(value), nn.Module) and not value._modules:
            values[name] = type(value).__name__
    return reading.plain(values)


def shown(values: dict[str, Scalar]) -> dict[str, Scalar]:
    return {name: value for name, value in values.items() if _SHOWN.search(name)}
