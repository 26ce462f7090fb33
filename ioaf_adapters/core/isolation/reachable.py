"""Finds all that a query of a model can change.

It follows the names in the model's code through attributes, classes, closures and globals. What
no such code names, such as the trainer that holds a model, is left out: other threads may own it.
Of a long container it looks at a few items, until `writable.survey` asks for the rest.
"""

import argparse
import array
import ctypes
import enum
import functools
import io
import itertools
import random
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import wrapt
from torch import Tensor, nn

from ..model_state import MODULE_INTERNALS, Generator
from .code_names import Names, class_members, names_in
from .origins import is_installed, is_ours, is_plumbing
from .slots import Slot
from .stand_ins import StandIn, is_native_store
from .writes import ARGUMENT

T = TypeVar("T")

_ENTRIES = frozenset({"forward", "backward", "predict", "__call__", "__getattr__", "__enter__"})
_ENTRIES |= {"__exit__", "__getitem__", "__setitem__", "__contains__", "__iter__", "__next__"}
# Their objects are no part of a model.
_UNRELATED = ("logging.", "_pytest.", "pathlib.", "typing.", "torch._dynamo.", "weakref.")
_THREADING = ("threading.", "concurrent.futures.", "asyncio.")  # Other threads change these.
# Their objects lead out of the process, or to another thread.
_OUTSIDE = (
    *("socket.", "sqlite3.", "_csv.", "queue.", "_queue.", "subprocess.", "mmap."),
    *("multiprocessing.connection.", "multiprocessing.queues.", "multiprocessing.managers."),
)
_PARTS = ("_parameters", "_buffers", "_modules")
_ITEMS_WALKED = 4096  # Beyond so many items in all, a container is judged by its first few.
_EXAMPLES = 8
Record = types.SimpleNamespace | argparse.Namespace
_C_VALUE = ctypes.c_int.__mro__[1]


_Place = tuple[Any, str, Any, Any]  # an item, the name that led to it, and its holder and key


class Reachable:
    """Each thing comes with the last name on the way to it. `tables` have names for keys."""

    def __init__(self, entries: frozenset[str] = _ENTRIES, only_named: bool = False) -> None:
        """`entries` are the methods that may run although no code names them.

        With `only_named`, the walk leaves out even the models, tensors and generators that a plain
        object holds, unless some code names them.
        """
        self._only_named = only_named
        self.roots: list[object] = []
        self.codes: list[types.CodeType] = []
        self.instances: list[Any] = []
        self.examples: dict[int, tuple[Any, list[Any]]] = {}  # long containers, and a few items
        self.containers: list[tuple[str, Any]] = []
        self.tables: list[Any] = []
        self.slots: list[tuple[str, Slot]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.buffers: list[tuple[str, Any]] = []  # arrays, and other bare memory
        self.outside: list[tuple[str, Any, Slot | None]] = []  # whose state cannot be put back
        self.modules: list[nn.Module] = []
        self.generators: list[Generator] = []
        self.consulted: set[str] = set()
        self._met: dict[int, Any] = {}
        self.used = set(entries)
        self._stored: set[str] = set()
        self._names: defaultdict[int, set[str]] = defaultdict(set)
        self._items_left = _ITEMS_WALKED
        self._is_dynamic = False
        self._queue: list[_Place] = []
        self._unnamed: list[tuple[Mapping[str, Any], Any, set[str], bool]] = []
        self._globals: list[dict[str, Any]] = []

    def has(self, item: object) -> bool:
        return id(item) in self._met

    def names(self, attribute: str) -> bool:
        """Whether the model's code may read an attribute of this name."""
        return self._is_dynamic or attribute in self.used

    def names_of(self, item: object) -> set[str]:
        """Return each name that led to this object. An item has the name of its container."""
        return self._names[id(item)]

    def reads(self, module: nn.Module, name: str) -> bool:
        """Return whether a query may read this attribute of a module."""
        value = vars(module)[name]
        is_reached = _visitor(type(value)) is not None and self.has(value)
        _, _, is_used_by_other_code = _layout(type(module))
        return self.names(name) or is_reached or name == "training" or is_used_by_other_code

    def passed_over(self) -> tuple[Any, ...]:
        """Return what the user's own objects hold under names that no code of the model uses."""
        unnamed_keys = {id(table): keys for table, _, keys, _ in self._unnamed}
        values = []
        for instance in self.instances:
            home = sys.modules.get(type(instance).__module__)
            if isinstance(instance, Record) or not is_installed(getattr(home, "__file__", None)):
                table = vars(instance)
                values += [table.get(key) for key in unnamed_keys.get(id(table), ())]
        return tuple(values)

    def walk(self, roots: Iterable[object]) -> "Reachable":
        """Add all that these objects lead to."""
        for root in roots:
            self.roots.append(root)
            self._queue.append((root, "", None, None))
        return self._finish()

    def walk_items(self, containers: Iterable[Any]) -> "Reachable":
        """Add all that the items of these long containers lead to."""
        for container in containers:
            del self.examples[id(container)]
            for name in self.names_of(container):
                self._items(container, name, None, None)
        return self._finish()

    def walk_frames(self, frames: Iterable[types.FrameType]) -> "Reachable":
        """Add all that the code of these running frames can reach."""
        for frame in frames:
            names = names_in(frame.f_code)
            variables = dict(frame.f_globals) | dict(frame.f_locals)
            self.codes.append(frame.f_code)
            self.used |= names.used
            self.slots += [
                (key, Slot(frame.f_globals, key)) for key in names.stored & names.globals
            ]
            self._queue += [
                (variables[key], key, None, None) for key in names.used & set(variables)
            ]
        return self._finish()

    def _finish(self) -> "Reachable":
        while self._queue:
            for place in self._queue:
                item = place[0]
                visit = _visitor(type(item))
                if visit is None:
                    continue
                self._names[id(item)].add(place[1])
                if visit is Reachable._outside or id(item) not in self._met:
                    self._met[id(item)] = item
                    visit(self, *place)
            self._queue = []
            for table, holder, keys, is_instance in self._unnamed:
                named = set(keys) if self._is_dynamic and is_instance else keys & self.used
                if named:
                    keys -= named
                    self._queue += [(table.get(key), key, holder, key) for key in named]
        self.slots += [(key, Slot(it, key)) for it in self._globals for key in self._stored]
        return self

    def _tensor(self, item: Tensor, name: str, *_: Any) -> None:
        self.tensors.append((name, item))

    def _buffer(self, item: Any, name: str, *_: Any) -> None:
        self.buffers.append((name, item))

    def _generator(self, item: Generator, *_: Any) -> None:
        self.generators.append(item)

    def _outside(self, item: Any, name: str, holder: Any, key: Any) -> None:
        self.outside.append((name, item, None if holder is None else Slot(holder, key)))

    def _container(self, item: Any, name: str, *place: Any) -> None:
        if not isinstance(item, tuple | frozenset):
            self.containers.append((name, item))
        size = len(_values(item))
        examples = list(itertools.islice(_values(item), _EXAMPLES))
        is_data = all(_visitor(type(example)) not in _BEHAVIOUR for example in examples)
        if is_data and size > max(self._items_left, _EXAMPLES):
            self.examples[id(item)] = item, examples
            self._queue += [(example, name, None, None) for example in examples]
        else:
            self._items_left -= size
            self._items(item, name, *place)
        if not is_plumbing(type(item).__module__):
            self._instance(item)

    def _items(self, item: Any, name: str, *place: Any) -> None:
        values = list(_values(item))
        if any(map(_visitor, set(map(type, values)))):
            keys = list(dict.keys(item)) if isinstance(item, dict) else range(len(values))
            holder: Any = item if isinstance(item, dict | list) else None
            if type(item) is tuple and place[0] is not None and Slot(*place).get() is item:
                holder = Slot(*place)
            self._queue += [(it, name, holder, key) for key, it in zip(keys, values, strict=False)]

    def _instance(self, item: Any, *_: Any) -> None:
        own, slots, is_whole = _layout(type(item))
        self._queue += [(each, "", None, None) for each in own]
        for key in slots:
            self.slots.append((key, slot := Slot(item, key)))
            self._queue.append((slot.get(), key, item, key))
        if not type(item).__dictoffset__ and not isinstance(item, threading.local):
            return
        self.instances.append(item)
        self.tables.append(table := vars(item))
        always = _ALWAYS
        if self._only_named and not isinstance(item, nn.Module):
            always = set()
            is_whole = is_whole and not isinstance(item, Record)
        unnamed = set[str]()
        for key in table.keys() - MODULE_INTERNALS:
            if visit := _visitor(type(value := table.get(key))):
                if is_whole or visit in always:
                    self._queue.append((value, key, table, key))
                else:
                    unnamed.add(key)
        if unnamed:
            self._unnamed.append((table, table, unnamed, True))

    def _module(self, item: nn.Module, *_: Any) -> None:
        self.modules.append(item)
        if isinstance(item, nn.parallel.DistributedDataParallel):  # we query what it holds
            self._queue.append((item.module, "module", None, None))
            return
        self._instance(item)
        for part in map(vars(item).__getitem__, _PARTS):
            if isinstance(part, dict):
                self.tables.append(part)
            self._queue += [(value, key, None, None) for key, value in part.items()]
        if isinstance(item, torch.jit._script.RecursiveScriptModule):  # its attributes are in C++
            self.slots += [(key, Slot(item, key)) for key in item._concrete_type.get_attributes()]

    def _class(self, item: type, name: str, *_: Any) -> None:
        """Only one that the code names may be constructed."""
        for each in _layout(item)[0]:
            if each is not item:
                self._queue.append((each, name, None, None))
                continue
            self._queue.append((name and vars(item).get("__init__"), "", None, None))
            names = {key for key, _ in class_members(item)} - {"__init__"}
            self._unnamed.append((vars(item), item, names, False))
            if not is_installed(getattr(sys.modules.get(item.__module__), "__file__", None)):
                self.tables.append(item)

    def _python_module(self, item: types.ModuleType, *_: Any) -> None:
        path = vars(item).get("__file__")
        if not is_plumbing(item.__name__) and not is_installed(path):
            self._unnamed.append((vars(item), vars(item), set(vars(item)), False))
            self._globals.append(vars(item))

    def _function(self, item: types.FunctionType, *_: Any) -> None:
        scope, code = item.__globals__, item.__code__
        if is_ours(module := str(scope.get("__name__"))):
            self._queue.append((vars(item).get("__wrapped__"), "", None, None))
            return
        names = None if is_plumbing(module) else names_in(code)
        for key, cell in zip(code.co_freevars, item.__closure__ or (), strict=True):
            slot = Slot(cell, "cell_contents")
            self._queue.append((slot.get(), key, cell, slot.key))
            if names and key in names.stored:
                self.slots.append((key, slot))
        if names:
            self._code(item, names)

    def _code(self, function: types.FunctionType, names: Names) -> None:
        scope = function.__globals__
        self.codes.append(function.__code__)
        self.used |= names.used
        self.slots += [(key, Slot(scope, key)) for key in names.stored & names.globals]
        values = [(scope[key], key, scope, key) for key in names.globals if key in scope]
        if is_installed(function.__code__.co_filename):  # its tables are registries and caches
            self._queue += [it for it in values if _is_helper(it[0], scope)]
            return
        self._stored |= names.stored
        self.consulted |= names.consulted
        self._is_dynamic |= names.dynamic
        self._queue += values
        for name in names.imported:
            homes = name, f"{scope.get('__package__')}.{name}".rstrip(".")
            self._queue += [(sys.modules.get(home), name, None, None) for home in homes]
        for key in ("__defaults__", "__kwdefaults__"):
            self._queue.append((getattr(function, key), ARGUMENT, function, key))
        self._instance(function)

    def _native_method(self, item: Any, name: str, holder: Any, key: Any) -> None:
        if _visitor(type(item.__self__)) is Reachable._outside:
            self._outside(item, name, holder, key)
        else:
            self._queue.append((item.__self__, name, None, None))

    def _wrapper(self, item: Any, name: str, *_: Any) -> None:
        parts = next(parts for kind, parts in _WRAPPERS if issubclass(type(item), kind))
        for part in parts:
            label = ARGUMENT if part in ("args", "keywords") else name
            self._queue.append((getattr(item, part), label, None, None))


def _values(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


_ALWAYS = {Reachable._tensor, Reachable._generator, Reachable._module}
_BEHAVIOUR = {Reachable._generator, Reachable._module, Reachable._function, Reachable._outside}
_WRAPPERS: list[tuple[Any, tuple[str, ...]]] = [
    (wrapt.ObjectProxy, ("__wrapped__",)),
    (types.MethodType, ("__self__", "__func__")),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget", "fset")),
    (functools.partial, ("func", "args", "keywords")),
]
_Visitor = Callable[..., None]
_VISITORS: list[tuple[Any, _Visitor | None]] = [
    (str | bytes | int | float | enum.Enum | np.generic | random.SystemRandom | np.memmap, None),
    (StandIn, None),
    (torch.utils.data.Dataset | torch.utils.data.DataLoader, None),
    (Tensor, Reachable._tensor),
    (nn.Module, Reachable._module),
    (Generator, Reachable._generator),
    (np.ndarray | bytearray | array.array | ctypes.Array | _C_VALUE, Reachable._buffer),
    (dict | list | set | deque | tuple | frozenset, Reachable._container),
    (type, Reachable._class),
    (types.ModuleType, Reachable._python_module),
    (types.FunctionType, Reachable._function),
    (types.BuiltinMethodType | types.MethodWrapperType, Reachable._native_method),
    *((kind, Reachable._wrapper) for kind, _ in _WRAPPERS),
    (io.IOBase, Reachable._outside),
]


def _by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


@_by_type
def _visitor(kind: type) -> _Visitor | None:
    for known, visit in _VISITORS:
        if issubclass(kind, known):
            return visit
    module = f"{kind.__module__}."
    is_native_iterator = issubclass(kind, Iterator) and is_plumbing(module)
    if is_native_iterator or module.startswith(_OUTSIDE):
        return Reachable._outside
    if is_ours(module) or module.startswith(_UNRELATED + _THREADING):
        return None
    if is_native_store(kind):
        return Reachable._outside
    has_state = kind.__dictoffset__ or _layout(kind)[1] or issubclass(kind, threading.local)
    return Reachable._instance if has_state or _layout(kind)[0] else None


@_by_type
def _layout(kind: type) -> tuple[list[type], list[str], bool]:
    """Its classes whose code is followed, its slots, and whether other code may use any part."""
    own = [each for each in kind.__mro__ if not is_plumbing(each.__module__)]
    members = (it for each in own if "__slots__" in vars(each) for it in class_members(each))
    slots = [key for key, value in members if isinstance(value, types.MemberDescriptorType)]
    bases = {each.__module__ for each in kind.__mro__ if each not in own}
    is_whole = not own or bool(bases - {"builtins", "abc", "typing", nn.Module.__module__})
    return own, slots, is_whole


def _is_helper(value: object, scope: dict[str, Any]) -> bool:
    if type(value) is types.FunctionType:
        return value.__globals__ is scope
    return _visitor(type(value)) is Reachable._generator
