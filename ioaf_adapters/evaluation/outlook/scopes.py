"""Looks up what a name in the program's code stands for now, without running any of that code."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ...core.isolation.origins import is_of_the_user
from .bytecode import Chain

UNKNOWN: Any = object()

_MOST_CALLBACKS = 32  # A longer list is data.
_OUR_REFERENCES = 3  # to a frame's dictionary: the frame's, our variable's, and getrefcount's


@dataclass(frozen=True, eq=False)
class Scope:
    """Some code, with those of its variables whose values we know."""

    code: CodeType
    variables: Mapping[str, Any]
    globals: Mapping[str, Any]

    @classmethod
    def of_frame(
        cls, frame: FrameType, package: str | None, with_variables: bool = True
    ) -> "Scope":
        """An installed package's code is judged by its names alone, unless it is this `package`."""
        namespace = frame.f_globals
        if package_of(namespace) != package and not is_of_the_user(frame.f_code, namespace):
            return cls(frame.f_code, {}, {})
        variables = variables_of(frame) if with_variables else {}
        return cls(frame.f_code, variables, namespace)

    @classmethod
    def of_function(cls, function: FunctionType, instance: Any = UNKNOWN) -> "Scope":
        code = function.__code__
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                variables[name] = cell.cell_contents
        if code.co_argcount:
            variables[code.co_varnames[0]] = instance
        return cls(code, variables, function.__globals__)

    @property
    def is_function(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_OPTIMIZED)

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    def is_held_by_another(self, value: object) -> bool:
        """Return whether a variable's object holds the value, as a loader holds its data set."""
        others = [other for other in self.variables.values() if not is_a(other, ModuleType)]
        fields = [part for other in others for part in fields_of(other)]
        fields += [part for field in fields for part in fields_of(field)]
        return any(field is value for field in fields)

    def creates(self, name: str) -> bool:
        """Return whether this variable is the code's own, and no argument or global."""
        return not self.shares(name) and name not in self.arguments

    def shares(self, name: str) -> bool:
        """Return whether this is a function, and the variable a global or an enclosing one's."""
        code = self.code
        return self.is_function and name not in (*code.co_varnames, *code.co_cellvars)

    def value(self, chain: Chain) -> Any:
        """Return UNKNOWN for what is not assigned yet, and for what a property computes."""
        name, *attributes = chain
        code = self.code
        value = self.variables.get(name, UNKNOWN)
        if value is UNKNOWN and name not in (*code.co_varnames, *code.co_cellvars):
            value = self.globals.get(name, UNKNOWN)
        for attribute in attributes:
            value = _attribute(value, attribute)
        return value

    def functions_behind(self, value: Any, instance: Any = UNKNOWN) -> Iterator["Scope"]:
        """Yield the user's functions that a call of this value, or of one of its items, runs."""
        if is_a(value, MethodType):
            yield from self.functions_behind(value.__func__, value.__self__)
        elif is_a(value, functools.partial):
            yield from self.functions_behind(value.func)
        elif is_a(value, staticmethod | classmethod):
            yield from self.functions_behind(value.__func__)
        elif is_a(value, FunctionType):
            is_neighbour = package_of(value.__globals__) == package_of(self.globals)
            if is_neighbour or is_of_the_user(value.__code__, value.__globals__):
                yield Scope.of_function(value, instance)
            yield from self.functions_behind(vars(value).get("__wrapped__"), instance)
        elif _is_container(value):
            for item in filter(callable, fields_of(value)):
                yield from self.functions_behind(item)
        elif callable(value):
            method = _attribute(value, "__init__" if is_a(value, type) else "__call__")
            if is_a(method, MethodType | FunctionType):
                yield from self.functions_behind(method)


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_a(value: object, kind: Any) -> bool:
    """Unlike `isinstance`, this asks no proxy for its class."""
    return issubclass(type(value), kind)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the frame's variables.

    Before Python 3.13 the frame keeps a copy too, which would hold on to the tensors that the
    program deletes. We empty that, unless the program or a tracer may be using it.
    """
    kept = frame.f_locals
    variables = dict(kept)
    code = frame.f_code
    is_copy = type(kept) is dict and code.co_flags & inspect.CO_OPTIMIZED
    is_traced = sys.gettrace() or sys.getprofile()
    if is_copy and not is_traced and sys.getrefcount(kept) <= _OUR_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return variables


def _is_container(value: object) -> bool:
    return any(type(value) is kind for kind in (list, tuple, dict))


def fields_of(value: object) -> list[Any]:
    """Return the values of a short list or dictionary, or of an object's attributes."""
    if _is_container(value):
        container: Any = value
        if len(container) > _MOST_CALLBACKS:
            return []
        return list(container.values() if type(value) is dict else container)
    with suppress(AttributeError, TypeError):
        return list(object.__getattribute__(value, "__dict__").values())
    return []


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN:
        return UNKNOWN
    value = inspect.getattr_static(owner, name, UNKNOWN)
    if value is UNKNOWN and is_a(owner, nn.Module):
        tables = vars(owner)
        parts = {**tables.get("_modules", {}), **tables.get("_parameters", {})}
        return parts.get(name, UNKNOWN)
    is_method = is_a(value, FunctionType) and inspect.getattr_static(type(owner), name, 0) is value
    if is_method:
        return MethodType(value, owner)
    if hasattr(type(value), "__set__"):  # It is a property or a slot.
        return UNKNOWN
    return value
