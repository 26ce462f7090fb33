"""Looks inside one object of the program's: a function, a class, a wrapper or an instance.

The model walker and the other code that reads a program's variables share these functions. What
they return is a copy, since another thread may change the object while we go through its parts.
"""

import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import wrapt
from torch import nn

from ..frameworks import Bridge

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which every `nn.Module` keeps its parameters, submodules and hooks."""

_PARTS_OF_WRAPPERS: dict[Any, tuple[str, ...]] = {
    wrapt.ObjectProxy: ("__wrapped__",),
    Bridge: ("__wrapped__",),
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}
WRAPPERS = tuple(_PARTS_OF_WRAPPERS)
"""The classes whose objects only pass a call on to what they hold."""


def is_a(value: object, cls: Any) -> bool:
    """Return whether the value is of this class. Unlike `isinstance`, this asks no proxy."""
    return issubclass(type(value), cls)


def attributes_of(item: object) -> list[tuple[str, Any]]:
    """Return the attributes in an object's `__dict__`, but for those that every module has."""
    namespace = dict(getattr(item, "__dict__", ()))
    names = itertools.filterfalse(MODULE_INTERNALS.__contains__, namespace)
    return [(name, namespace[name]) for name in names]


def class_members(cls: type) -> list[tuple[str, Any]]:
    """Return what a class itself defines. Even `copy.copy` in another thread may add to that."""
    return list(vars(cls).items())


def closure_cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    """Yield the name and the cell of each variable that a function shares with an outer one."""
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def closure_variables(function: FunctionType) -> dict[str, Any]:
    """Return the values of the variables that a function shares with an outer one."""
    variables = {}
    for name, cell in closure_cells(function):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue
    return variables


def wrapped_parts(wrapper: object) -> list[tuple[str, Any]]:
    """Return what one of the `WRAPPERS` holds, each with the name of its attribute."""
    names = _PARTS_OF_WRAPPERS.get(type(wrapper))
    if names is None:  # Its class derives from one of them.
        names = next(names for cls, names in _PARTS_OF_WRAPPERS.items() if is_a(wrapper, cls))
    return [(name, getattr(wrapper, name)) for name in names]


def undecorated_function(member: object) -> FunctionType | None:
    """Return the function that a member of a class was made from, or None if it is no function."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, FunctionType):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def called_function(callable_object: Any) -> Any:
    """Return the function or method that runs when this object or partial is called."""
    while isinstance(callable_object, functools.partial):
        callable_object = callable_object.func
    if hasattr(callable_object, "__code__"):
        return callable_object
    return type(callable_object).__call__
