"""Looks up what a name in the program's code stands for now, without running any of that code.

The bytecode of `optimiser.step()` or `update(adv)` shows only names. To tell whether such a
statement trains a model, `effects` and `flow` need the objects: whether `optimiser` holds weights,
and which function `update` is. A `CodeScope` finds them in a running frame, or in the closure and
globals of a function that has yet to be called. It calls no property and no `__getattr__`, so some
values stay `UNKNOWN`.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ...core.bytecode.frames import variables_of
from ...core.bytecode.instructions import locals_of, parameters_of
from ...core.origins import is_of_the_user
from ...core.walker.parts import closure_variables, is_a
from .statements import Chain

UNKNOWN: Any = object()

_MOST_ITEMS = 32  # A longer list is data, and no list of callbacks.
_MOST_WRAPPERS = 16


@dataclass(frozen=True, eq=False)
class CodeScope:
    """Some code, with those of its variables whose values we know."""

    code: CodeType
    variables: Mapping[str, Any]
    globals: Mapping[str, Any]

    @classmethod
    def of_frame(
        cls, frame: FrameType, package: str | None, with_variables: bool = True
    ) -> "CodeScope":
        """Return the scope of a running function.

        An installed package's code is judged by its names alone, so its scope is empty. The
        exception is `package`, whose code we treat as the user's.
        """
        namespace = frame.f_globals
        if package_of(namespace) != package and not is_of_the_user(frame.f_code, namespace):
            return cls(frame.f_code, {}, {})
        variables = variables_of(frame) if with_variables else {}
        return cls(frame.f_code, variables, namespace)

    @classmethod
    def of_function(cls, function: FunctionType, instance: Any = UNKNOWN) -> "CodeScope":
        """Return the scope of a function that is yet to run, with `instance` as its `self`."""
        code = function.__code__
        variables = closure_variables(function)
        if code.co_argcount:
            variables[code.co_varnames[0]] = instance
        return cls(code, variables, function.__globals__)

    @property
    def is_function(self) -> bool:
        """Whether the code is a function's, and not the body of a module or a class."""
        return bool(self.code.co_flags & inspect.CO_OPTIMIZED)

    @property
    def arguments(self) -> tuple[str, ...]:
        return parameters_of(self.code)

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
        return self.is_function and name not in locals_of(self.code)

    def value(self, chain: Chain) -> Any:
        """Return the chain's value, or UNKNOWN if it is not assigned yet or is a property's."""
        name, *attributes = chain
        value = self.variables.get(name, UNKNOWN)
        if value is UNKNOWN and name not in locals_of(self.code):
            value = self.globals.get(name, UNKNOWN)
        for attribute in attributes:
            value = _attribute(value, attribute)
        return value

    def functions_behind(self, value: Any, instance: Any = UNKNOWN) -> Iterator["CodeScope"]:
        """Yield the user's functions that a call of this value, or of one of its items, runs."""
        if is_a(value, MethodType):
            yield from self.functions_behind(value.__func__, value.__self__)
        elif is_a(value, functools.partial):
            yield from self.functions_behind(value.func)
        elif is_a(value, staticmethod | classmethod):
            yield from self.functions_behind(value.__func__)
        elif is_a(value, FunctionType):
            is_of_same_package = package_of(value.__globals__) == package_of(self.globals)
            if is_of_same_package or is_of_the_user(value.__code__, value.__globals__):
                yield CodeScope.of_function(value, instance)
            yield from self.functions_behind(vars(value).get("__wrapped__"), instance)
        elif _is_container(value):
            for item in filter(callable, fields_of(value)):
                yield from self.functions_behind(item)
        elif callable(value):
            method_name = "__init__" if is_a(value, type) else "__call__"
            method = _attribute(value, method_name)
            if is_a(method, MethodType | FunctionType):
                yield from self.functions_behind(method)
            if is_compiled(value):
                yield from self.functions_behind(_wrapped(value), instance)


def wrapped_by(function: Any) -> Iterator[Any]:
    """Yield a function, the one that it wraps, and so on."""
    for _ in range(_MOST_WRAPPERS):
        yield function
        function = _wrapped(function)
        if function is None:
            return


def is_compiled(value: object) -> bool:
    """Return whether this object wraps a function, as a `tf.function` or a `jax.jit` does."""
    return not is_a(value, FunctionType) and _wrapped(value) is not None


def _wrapped(function: Any) -> Any:
    with suppress(AttributeError, TypeError):
        return object.__getattribute__(function, "__dict__").get("__wrapped__")
    return None


def package_of(namespace: Mapping[str, Any]) -> str:
    """Return the top-level package of the code that has these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def _is_container(value: object) -> bool:
    return any(type(value) is cls for cls in (list, tuple, dict))


def fields_of(value: object) -> list[Any]:
    """Return the values of a short list or dictionary, or of an object's attributes."""
    if _is_container(value):
        container: Any = value
        if len(container) > _MOST_ITEMS:
            return []
        if type(value) is dict:
            return list(container.values())
        return list(container)
    with suppress(AttributeError, TypeError):
        return list(object.__getattribute__(value, "__dict__").values())
    return []


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute as `getattr` would, or UNKNOWN if that would run any code."""
    if owner is UNKNOWN:
        return UNKNOWN
    value = inspect.getattr_static(owner, name, UNKNOWN)
    if value is UNKNOWN and is_a(owner, nn.Module):
        tables = vars(owner)
        parts = {**tables.get("_modules", {}), **tables.get("_parameters", {})}
        return parts.get(name, UNKNOWN)
    is_function = is_a(value, FunctionType) or is_compiled(value)
    is_method = is_function and inspect.getattr_static(type(owner), name, 0) is value
    if is_method:
        return MethodType(value, owner)
    if hasattr(type(value), "__set__"):  # It is a property or a slot.
        return UNKNOWN
    return value
