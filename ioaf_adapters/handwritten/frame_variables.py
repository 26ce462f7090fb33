"""Reads the program's variables around a query, without running any of the program's code.

A hand-written attack tells us nothing about itself. But when `pgd(model, x, y, eps=0.03)` queries
its model, its clean inputs, labels and settings are in the variables of the running functions. This
module lists those variables, and the modules beside it work out which is which.

A frame's variables are its locals, the globals that its code names, and the *parts* of those: the
items of small containers, and the fields of `self`. We call no property and ask no proxy for its
class, since that could change what the program does.
"""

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
from ..core.bytecode.instructions import parameters_of
from ..core.cuda import is_out_of_reach
from ..core.origins import framework_of
from ..core.walker.parts import is_a
from ..reporting import Scalar
from .observing.graphs import is_transformed
from .observing.query import Frames

_MOST_ITEMS = 16  # A longer list or tuple is not looked into.
_MOST_FIELDS = 200  # A larger dict or object is not looked into.
_FIELD_LEVELS = 2  # So we find `config.attack.eps`, and nothing deeper.
_OPAQUE = (ModuleType, FunctionType, Tensor, np.ndarray, nn.Module, str)  # These hold no settings.
# The report shows the settings with these names. No decision depends on a name.
_SHOWN = re.compile(
    r"eps|radius|alpha|step|iter|restart|norm|lr|loss|kappa|decay|momentum|rand|target", re.I
)


@dataclass(frozen=True, eq=False)
class Variable:
    """One variable of a running function, with the value that it had when we looked."""

    name: str
    value: Any
    frame: FrameType | None  # A data loader's batch has no frame.
    argument: bool = False  # The value came from the frame's caller.
    part: bool = False  # The value is an item or a field of another variable.

    @property
    def slot(self) -> tuple[Any, str]:
        """A key that identifies the variable across the calls of its function."""
        code = self.frame.f_code if self.frame else None
        return code, self.name

    def now(self) -> Any:
        """Return the value that the variable has at present."""
        assert self.frame is not None
        return self.frame.f_locals.get(self.name, self.frame.f_globals.get(self.name))


def variables(frames: Frames, fields: bool = False) -> Iterator[Variable]:
    """Yield each frame's variables, arguments first. `fields` adds those of any plain object."""
    levels = _FIELD_LEVELS if fields else 0
    for frame, _ in frames:
        parameters = parameters_of(frame.f_code, with_starred=True)
        values = _locals_and_named_globals(frame)
        instance = instance_of(frame)
        bound_parameters = [name for name in parameters if name in values]
        for name in map(str, dict.fromkeys([*bound_parameters, *values])):
            if name.startswith("__"):
                continue
            value = values.get(name)
            is_argument = name in parameters
            if is_readable(value):
                yield Variable(name, value, frame, argument=is_argument)
            for key, part in _parts(name, value, levels, is_self=value is instance):
                if is_readable(part):
                    yield Variable(key, part, frame, argument=is_argument, part=True)


def _locals_and_named_globals(frame: FrameType) -> dict[str, Any]:
    values = dict(frame.f_locals)
    for name in frame.f_code.co_names:
        if name in frame.f_globals:
            values.setdefault(name, frame.f_globals[name])
    return values


def loaded(batch: Any) -> list[Variable]:
    """Return the parts of a data loader's batch as variables."""
    parts = _parts("batch", batch)
    if not parts:
        parts = [("batch", batch)]
    readable = [(name, value) for name, value in parts if is_readable(value)]
    return [Variable(name, value, None, argument=True, part=True) for name, value in readable]


def is_readable(value: Any) -> bool:
    """Return False for a tensor that is lazy, meta, sparse, nested or wrapped by `torch.func`.

    A forked child cannot read the tensors that its parent has on a GPU either.
    """
    if not is_a(value, Tensor):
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
    if is_method:
        return first
    return frame.f_locals.get("self")


def _parts(name: str, value: Any, levels: int = 0, is_self: bool = False) -> list[tuple[str, Any]]:
    """Return the named items of a container, and the fields of objects down to so many levels."""
    reads_fields = is_self or (levels > 0 and not is_a(value, _OPAQUE))
    members = _members(value, reads_fields)
    if len(members) > _MOST_FIELDS:
        return []
    parts = []
    for key, part in members.items():
        part_name = key if type(key) is str else f"{name}[{key}]"
        parts.append((part_name, part))
    if levels > 1:
        parts += [inner for key, part in parts for inner in _parts(key, part, levels - 1)]
    return parts


def _members(value: Any, reads_fields: bool) -> dict[Any, Any]:
    """Return the items of a small container by key, or with `reads_fields` an object's fields."""
    cls = type(value)
    if issubclass(cls, dict):
        if dict.__len__(value) > _MOST_FIELDS:
            return {}
        return dict(dict.items(value))
    if cls is list or issubclass(cls, tuple):
        keys = getattr(cls, "_fields", range(_MOST_ITEMS))  # A named tuple has names for its items.
        if len(value) > len(keys):
            return {}
        return dict(zip(keys, value, strict=False))
    if not reads_fields or not cls.__dictoffset__ or framework_of(str(cls.__module__)):
        return {}
    if cls is type:
        fields = dict(vars(value))
    else:
        fields = {**vars(cls), **object.__getattribute__(value, "__dict__")}
    return {key: field for key, field in fields.items() if not str(key).startswith("__")}


def number(value: Any) -> float | None:
    """Return the value as a float if it is one real number, alone or in a tensor or an array."""
    if is_a(value, Tensor | np.ndarray):
        is_single = value.shape == () or tuple(value.shape) == (1,)
        if not is_single or not is_readable(value):
            return None
        return number(value.item())
    if is_a(value, Real) and type(value) is not bool:
        return float(value)
    return None


def given_to(frame: FrameType, candidates: Sequence[Variable]) -> list[Variable]:
    """Return those of the variables that are this frame's arguments, or parts of them."""
    return [variable for variable in candidates if variable.frame is frame and variable.argument]


def scalars(candidates: Sequence[Variable]) -> dict[str, Scalar]:
    """Return the single values by name. A function or a layer, such as a loss, gives its name."""
    values = {variable.name: variable.value for variable in candidates}
    for name, value in values.items():
        if type(value) is FunctionType:
            values[name] = f"{value.__code__.co_name}:{value.__code__.co_firstlineno}"
        elif is_a(value, nn.Module) and not value._modules:
            values[name] = type(value).__name__
    return reading.plain(values)


def shown(values: dict[str, Scalar]) -> dict[str, Scalar]:
    """Return the values whose names are those of an attack's settings, for the report."""
    return {name: value for name, value in values.items() if _SHOWN.search(name)}
