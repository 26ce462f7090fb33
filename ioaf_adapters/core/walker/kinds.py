"""Sorts the objects that the model walker meets by what they are.

The kind of an object depends only on its class, so it is worked out once for each class.
"""

import argparse
import array
import ctypes
import enum
import functools
import inspect
import io
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import wrapt
from torch import Tensor, nn

from ..frameworks.objects import FrameworkKind, framework_kind_of
from ..origins import is_ours, is_plumbing
from .parts import WRAPPERS, class_members

T = TypeVar("T")

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Plain = int | float | str
Record = types.SimpleNamespace | argparse.Namespace
"""An object that only holds values, such as a program's parsed arguments."""

Kind = Literal[
    "plain",  # a number or a string
    "tensor",
    "module",  # an `nn.Module`
    "generator",  # of random numbers
    "array",  # of NumPy
    "memory",  # other bare memory, such as a `bytearray`
    "container",
    "class",
    "python module",
    "function",
    "native method",
    "wrapper",  # a bound method, a partial, a property or a proxy
    "unrestorable",  # a file, an iterator or a connection, whose state we cannot put back
    FrameworkKind,  # of TensorFlow, Keras or JAX
    "instance",  # of any other class
]


class OpaqueProxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy that shields what it wraps, so that a query can change nothing through it."""


_C_VALUE = ctypes.c_int.__mro__[1]  # This is the base class of C's simple types.
_KINDS: list[tuple[Any, Kind]] = [
    (Plain, "plain"),
    (Tensor, "tensor"),
    (nn.Module, "module"),
    (Generator, "generator"),
    (np.ndarray, "array"),
    (bytearray | array.array | ctypes.Array | _C_VALUE, "memory"),
    (dict | list | set | deque | tuple | frozenset, "container"),
    (type, "class"),
    (types.ModuleType, "python module"),
    (types.FunctionType, "function"),
    (types.BuiltinMethodType | types.MethodWrapperType, "native method"),
    (WRAPPERS, "wrapper"),
    (io.IOBase, "unrestorable"),
]
# We neither copy these nor look inside them. They cannot change, or they are the program's data.
_NO_STATE_OF_A_MODEL = (
    *(Plain, bytes, enum.Enum, np.generic, random.SystemRandom, OpaqueProxy),
    *(np.memmap, torch.utils.data.Dataset, torch.utils.data.DataLoader),
)
# The objects of these packages are no part of a model.
_UNRELATED = ("logging.", "_pytest.", "pathlib.", "typing.", "torch._dynamo.", "weakref.")
# Other threads change the objects of these.
_THREADING = ("threading.", "concurrent.futures.", "asyncio.")
# The objects of these lead out of the process, or to another thread.
_CONNECTIONS = (
    *("socket.", "sqlite3.", "_csv.", "queue.", "_queue.", "subprocess.", "mmap."),
    *("multiprocessing.connection.", "multiprocessing.queues.", "multiprocessing.managers."),
)
# The base classes from these modules use no attribute that a subclass adds.
_PASSIVE_BASES = frozenset({"builtins", "abc", "typing", nn.Module.__module__})

ADDING_METHODS = frozenset(
    {"add", "add_item", "add_items", "add_with_ids", "append", "insert", "update"}
)
"""The methods with which a native store takes things in."""


class ClassLayout(NamedTuple):
    """What the walker needs to know of a class to look inside its instances."""

    readable_classes: list[type]
    """The class and those of its bases whose code we read, which is all but the plumbing."""
    slots: list[str]
    """The attributes that these classes declare in `__slots__`."""
    has_unread_code: bool
    """Whether code that we do not read, such as a PyTorch layer's, may use any attribute."""


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember a function's result for each class. Unlike `lru_cache`, this keeps its type."""
    return functools.lru_cache(maxsize=1024)(function)


@cached_by_class
def kind_of(cls: type) -> Kind:
    """Return the kind of the objects of this class."""
    for base, kind in _KINDS:
        if issubclass(cls, base):
            return kind
    return framework_kind_of(cls) or "instance"


@cached_by_class
def stateful_kind_of(cls: type) -> Kind | None:
    """Return the kind of these objects, or None if they lead to nothing that a query can change.

    This looks more closely than `kind_of`, so that an "instance" may turn out "unrestorable".
    """
    if issubclass(cls, _NO_STATE_OF_A_MODEL):
        return None
    kind = kind_of(cls)
    if kind != "instance":
        return kind
    module = f"{cls.__module__}."
    is_native_iterator = issubclass(cls, Iterator) and is_plumbing(module)
    if is_native_iterator or module.startswith(_CONNECTIONS):
        return "unrestorable"
    if is_ours(module) or module.startswith(_UNRELATED + _THREADING):
        return None
    if is_native_store(cls):
        return "unrestorable"
    if has_namespace(cls) or layout_of(cls).readable_classes:
        return "instance"
    return None


@cached_by_class
def layout_of(cls: type) -> ClassLayout:
    readable = [base for base in cls.__mro__ if not is_plumbing(base.__module__)]
    slots = []
    for base in readable:
        if "__slots__" in vars(base):
            members = class_members(base)
            slots += [name for name, value in members if type(value) is types.MemberDescriptorType]
    unread_modules = {base.__module__ for base in cls.__mro__ if base not in readable}
    has_unread_code = not readable or not unread_modules <= _PASSIVE_BASES
    return ClassLayout(readable, slots, has_unread_code)


def has_namespace(cls: type) -> bool:
    """Return whether the instances of this class have a `__dict__`."""
    return bool(cls.__dictoffset__) or issubclass(cls, threading.local)


def is_native_store(cls: type) -> bool:
    """Return whether it takes things into memory outside Python, as a hash or an index does."""
    if cls.__module__.partition(".")[0] in ("torch", "numpy"):
        return False
    methods = [getattr(cls, name) for name in ADDING_METHODS if hasattr(cls, name)]
    is_made_by_swig = hasattr(cls, "thisown")  # Its Python methods only call native ones.
    return any(is_made_by_swig or _is_native(method) for method in methods)


def _is_native(method: object) -> bool:
    return inspect.isroutine(method) and not hasattr(method, "__code__")
