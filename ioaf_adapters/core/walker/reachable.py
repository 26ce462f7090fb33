"""Finds all that a query of a model can change, so that isolation can put it back.

We follow the names in the model's code through attributes, classes, closures and globals:

    def forward(self, x):
        HISTORY.append(x)
        return self.net(x)

This leads to the global list `HISTORY`, to `self.net`, and on to the code of its class. It does not
lead to `self.trainer`, which no such code names, and which another thread may be using. A method
counts as the model's code once other code of the model names it. The further rules are:

- The modules, tensors and random generators among an object's attributes are followed even if no
  code names them.
- We do not read the code of PyTorch, NumPy or the standard library. So we follow every attribute
  of their objects, such as a layer or an optimiser.
- Of an object of TensorFlow, Keras or JAX we follow the parts that `frameworks/objects.py` lists.
- Of an installed package's globals we follow only functions and random generators. The rest are
  registries and caches.
- Of a long container we follow only a few items, until `writable.survey` asks for the rest.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..bytecode.names import Names, names_in
from ..bytecode.writes import ARGUMENT
from ..frameworks import objects, variables
from ..frameworks.streams import may_be_key
from ..origins import framework_of, is_installed, is_installed_class, is_ours, is_plumbing
from .kinds import Generator, Kind, Record, has_namespace, layout_of, stateful_kind_of
from .parts import MODULE_INTERNALS, closure_cells, wrapped_parts
from .slots import Slot

# Python, PyTorch or a library may call these methods of a model, although none of its code does.
_ENTRY_METHODS = frozenset(
    """forward backward predict call __call__ __getattr__ __enter__ __exit__ __getitem__
    __setitem__ __contains__ __iter__ __next__""".split()  # noqa: SIM905
)
_FOLLOWED_WITHOUT_A_NAME = frozenset({"tensor", "generator", "module", "variable", "layer"})
# A container that starts with one of these is a part of the model however long it is, and no data.
_NEVER_DATA = frozenset({"generator", "module", "layer", "function", "unrestorable"})
_MOST_ITEMS = 4096  # Beyond so many items in all, a container is judged by its first few.
_EXAMPLES = 8

_Step = tuple[Any, str, Any, Any]
"""An object that waits for its visit, the name that led to it, and the owner and key of its slot.

The last two are None if nothing else can be put in its slot.
"""


@dataclass
class _Unfollowed:
    """The keys of a namespace that no code has named so far, and the `owner` of their slots."""

    namespace: Mapping[str, Any]
    owner: Any
    keys: set[str]
    is_of_instance: bool = False


class Reachable:
    """The objects that some roots lead to, sorted by how isolation has to treat them.

    Where a list holds pairs, the first part is the attribute or variable name that led to the
    object. An item of a container has the name of its container.
    """

    def __init__(self, entries: frozenset[str] = _ENTRY_METHODS, only_named: bool = False) -> None:
        """`entries` are the methods that may run although no code names them.

        With `only_named`, the walk leaves out even the modules, tensors and generators that a plain
        object holds, unless some code names them.
        """
        self.roots: list[object] = []
        self.modules: list[nn.Module] = []
        self.generators: list[Generator] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.arrays: list[tuple[str, Any]] = []
        """NumPy's arrays, and other bare memory."""
        self.frameworks: set[str] = set()
        """The frameworks other than PyTorch whose objects or modules we have met."""
        self.names_torch = False
        """Whether the user's code names a module of PyTorch."""
        self.variables: list[Any] = []
        """The variables of TensorFlow and Keras."""
        self.keys: list[Slot] = []
        """The slots that hold a random key of JAX."""
        self.containers: list[tuple[str, Any]] = []
        """The lists, dictionaries, sets and deques."""
        self.long_containers: dict[int, tuple[Any, list[Any]]] = {}
        """By id, each container of which we have followed only a few items, with those items."""
        self.instances: list[Any] = []
        """The objects that have a `__dict__`."""
        self.namespaces: list[Any] = []
        """The dictionaries of attributes, and the classes, in which a query may bind any name."""
        self.slots: list[tuple[str, Slot]] = []
        """The further variables and attributes that a query may assign."""
        self.unrestorable: list[tuple[str, Any, Slot | None]] = []
        """The files, iterators and connections, once for each slot in which we met them."""
        self.codes: list[CodeType] = []
        """The code that we have read."""
        self.used = set(entries)
        """All the names in that code."""
        self.consulted: set[str] = set()
        """The names that the user's code computes with, unlike those of its logs."""
        self._only_named = only_named
        self._met: dict[int, Any] = {}
        self._names: defaultdict[int, set[str]] = defaultdict(set)
        self._stored: set[str] = set()
        self._is_dynamic = False
        self._items_left = _MOST_ITEMS
        self._queue: list[_Step] = []
        self._unfollowed: list[_Unfollowed] = []
        self._assignable: list[dict[str, Any]] = []  # These are of Python modules and of layers.

    def has(self, item: object) -> bool:
        return id(item) in self._met

    def names_of(self, item: object) -> set[str]:
        """Return each name that led to this object."""
        return self._names[id(item)]

    def may_read(self, name: str) -> bool:
        """Return whether the code that we have read may read an attribute of this name."""
        return self._is_dynamic or name in self.used

    def may_read_from(self, module: nn.Module, name: str) -> bool:
        """Return whether any code, PyTorch's included, may read this attribute of a module."""
        value = vars(module)[name]
        if self.may_read(name) or name == "training":
            return True
        is_reached = stateful_kind_of(type(value)) is not None and self.has(value)
        return is_reached or layout_of(type(module)).has_unread_code

    def passed_over(self) -> tuple[Any, ...]:
        """Return what the user's own objects hold under names that no code of the model uses."""
        unfollowed_keys = {id(entry.namespace): entry.keys for entry in self._unfollowed}
        values = []
        for instance in self.instances:
            if isinstance(instance, Record) or not is_installed_class(type(instance)):
                namespace = vars(instance)
                values += [namespace.get(key) for key in unfollowed_keys.get(id(namespace), ())]
        return tuple(values)

    def walk(self, roots: Iterable[object]) -> "Reachable":
        """Add all that these objects lead to."""
        for root in roots:
            self.roots.append(root)
            self._follow(root)
        return self._finish()

    def walk_items(self, containers: Iterable[Any]) -> "Reachable":
        """Add all that the items of these long containers lead to."""
        for container in containers:
            del self.long_containers[id(container)]
            for name in self.names_of(container):
                self._follow_items(container, name, None, None)
        return self._finish()

    def walk_frames(self, frames: Iterable[FrameType]) -> "Reachable":
        """Add all that the code of these running frames can reach."""
        for frame in frames:
            names = names_in(frame.f_code)
            variables = dict(frame.f_globals) | dict(frame.f_locals)
            self._add_code(frame.f_code, names, frame.f_globals)
            for name in names.used & set(variables):
                self._follow(variables[name], name)
        return self._finish()

    def _follow(self, item: object, name: str = "", owner: Any = None, key: Any = None) -> None:
        self._queue.append((item, name, owner, key))

    def _finish(self) -> "Reachable":
        """Visit all that waits. New code may name what we passed over, so we go round again."""
        while self._queue:
            for item, name, owner, key in self._queue:  # A visit appends to the queue.
                kind = stateful_kind_of(type(item))
                if kind is None:
                    continue
                self._names[id(item)].add(name)
                if kind in ("unrestorable", "constant") or id(item) not in self._met:
                    self._met[id(item)] = item
                    self._VISITS[kind](self, item, name, owner, key)
            self._queue = []
            self._follow_newly_named()
        # Code such as `config.count = 1` may assign a name in any of these namespaces.
        for namespace in self._assignable:
            self.slots += [(key, Slot(namespace, key)) for key in self._stored]
        return self

    def _follow_newly_named(self) -> None:
        for entry in self._unfollowed:
            if self._is_dynamic and entry.is_of_instance:
                named = set(entry.keys)
            else:
                named = entry.keys & self.used
            if named:
                entry.keys -= named
                self._queue += [(entry.namespace.get(key), key, entry.owner, key) for key in named]

    def _visit_tensor(self, tensor: Tensor, name: str, *_: Any) -> None:
        self.tensors.append((name, tensor))

    def _visit_array(self, array: Any, name: str, *_: Any) -> None:
        self.arrays.append((name, array))

    def _visit_generator(self, generator: Generator, *_: Any) -> None:
        self.generators.append(generator)

    def _visit_unrestorable(self, item: Any, name: str, owner: Any, key: Any) -> None:
        slot = None if owner is None else Slot(owner, key)
        self.unrestorable.append((name, item, slot))

    def _visit_container(self, container: Any, name: str, owner: Any, key: Any) -> None:
        if not isinstance(container, tuple | frozenset):
            self.containers.append((name, container))
        size = len(_values(container))
        is_long = size > max(self._items_left, _EXAMPLES)
        examples = list(itertools.islice(_values(container), _EXAMPLES)) if is_long else []
        if is_long and _are_data(examples):
            self.long_containers[id(container)] = container, examples
            for example in examples:
                self._follow(example, name)
        else:
            self._items_left -= size
            self._follow_items(container, name, owner, key)
        if not is_plumbing(type(container).__module__):  # A subclass has attributes and code.
            self._visit_instance(container)

    def _follow_items(self, container: Any, name: str, owner: Any, key: Any) -> None:
        """Follow each item of the container, which is in the slot of this `owner` and `key`."""
        values = list(_values(container))
        if not any(map(stateful_kind_of, set(map(type, values)))):
            return
        keys = list(dict.keys(container)) if isinstance(container, dict) else range(len(values))
        owner_of_items: Any = None
        if isinstance(container, dict | list):
            owner_of_items = container
        elif type(container) is tuple and owner is not None and Slot(owner, key).get() is container:
            owner_of_items = Slot(owner, key)
        pairs = zip(keys, values, strict=False)  # Another thread may have changed a dictionary.
        self._queue += [(value, name, owner_of_items, item_key) for item_key, value in pairs]

    def _visit_instance(self, instance: Any, *_: Any) -> None:
        layout = layout_of(type(instance))
        for cls in layout.readable_classes:
            self._follow(cls)
        for key in layout.slots:
            slot = Slot(instance, key)
            self.slots.append((key, slot))
            self._follow(slot.get(), key, instance, key)
        if has_namespace(type(instance)):
            self._follow_attributes(instance, follows_all=layout.has_unread_code)

    def _follow_attributes(self, instance: Any, follows_all: bool) -> None:
        """Follow some attributes now, and leave the others until code names them."""
        namespace = vars(instance)
        self.instances.append(instance)
        self.namespaces.append(namespace)
        followed_kinds = _FOLLOWED_WITHOUT_A_NAME
        if self._only_named and not isinstance(instance, nn.Module):
            followed_kinds = frozenset()
            follows_all = follows_all and not isinstance(instance, Record)
        unnamed: set[str] = set()
        for key in namespace.keys() - MODULE_INTERNALS:
            value = namespace.get(key)
            kind = stateful_kind_of(type(value))
            if kind is None:
                continue
            if follows_all or kind in followed_kinds:
                self._follow(value, key, namespace, key)
            else:
                unnamed.add(key)
        if unnamed:
            self._unfollowed.append(_Unfollowed(namespace, namespace, unnamed, is_of_instance=True))

    def _visit_module(self, module: nn.Module, *_: Any) -> None:
        self.modules.append(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self._follow(module.module, "module")  # Our queries go straight to what it holds.
            return
        self._visit_instance(module)
        for table_name in ("_parameters", "_buffers", "_modules"):
            table = vars(module)[table_name]
            if isinstance(table, dict):
                self.namespaces.append(table)
            for name, value in table.items():
                self._queue.append((value, name, None, None))
        if isinstance(module, torch.jit._script.RecursiveScriptModule):
            # Its attributes are kept in C++, and not in its `__dict__`.
            names = module._concrete_type.get_attributes()
            self.slots += [(name, Slot(module, name)) for name in names]

    def _note_framework(self, item: object) -> None:
        self.frameworks.update(filter(None, [objects.framework_of_object(item)]))

    def _visit_variable(self, variable: Any, *_: Any) -> None:
        self._note_framework(variable)
        if variables.has_values(variable):
            self.variables.append(variable)

    def _visit_constant(self, array: Any, name: str, owner: Any, key: Any) -> None:
        self._note_framework(array)
        if owner is not None and may_be_key(array):
            self.keys.append(Slot(owner, key))

    def _visit_framework_object(self, item: Any, *_: Any) -> None:
        """Follow its parts. Of its attributes, we put back those that the user's code assigns."""
        self._note_framework(item)
        for cls in layout_of(type(item)).readable_classes:
            self._follow(cls)
        is_layer = stateful_kind_of(type(item)) == "layer"
        namespace = getattr(item, "__dict__", {})
        for name, part in objects.parts_of(item, is_layer=is_layer):
            self._follow(part, name, namespace, name)
        if is_layer:
            self._assignable.append(namespace)
            for name in objects.WRITTEN_BY_EACH_PASS:
                self._follow(namespace.get(name), name)

    def _visit_class(self, cls: type, name: str, *_: Any) -> None:
        for base in layout_of(cls).readable_classes:
            if base is cls:
                self._follow_members(cls, is_named=bool(name))
            else:
                self._follow(base, name)

    def _follow_members(self, cls: type, is_named: bool) -> None:
        if is_named:  # Only a class that the code names may be constructed.
            self._follow(vars(cls).get("__init__"))
        keys = set(vars(cls).copy()) - {"__init__"}
        self._unfollowed.append(_Unfollowed(vars(cls), cls, keys))
        if not is_installed_class(cls):
            self.namespaces.append(cls)

    def _visit_python_module(self, module: ModuleType, *_: Any) -> None:
        namespace = vars(module)
        self.frameworks.update(filter(None, [framework_of(module.__name__)]))
        self.names_torch |= module.__name__.partition(".")[0] == "torch"
        if not is_plumbing(module.__name__) and not is_installed(namespace.get("__file__")):
            self._unfollowed.append(_Unfollowed(namespace, namespace, set(namespace)))
            self._assignable.append(namespace)

    def _visit_function(self, function: FunctionType, *_: Any) -> None:
        module_name = str(function.__globals__.get("__name__"))
        if is_ours(module_name):
            self._follow(vars(function).get("__wrapped__"))
            return
        names = None if is_plumbing(module_name) else names_in(function.__code__)
        if function.__closure__:
            self._follow_closure(function, names)
        if names:
            self._follow_code(function, names)

    def _follow_closure(self, function: FunctionType, names: Names | None) -> None:
        for name, cell in closure_cells(function):
            slot = Slot(cell, "cell_contents")
            self._follow(slot.get(), name, cell, slot.key)
            if names and name in names.stored:
                self.slots.append((name, slot))

    def _follow_code(self, function: FunctionType, names: Names) -> None:
        """Follow the globals, imports, defaults and attributes of a function that we read."""
        namespace = function.__globals__
        self._add_code(function.__code__, names, namespace)
        if is_installed(function.__code__.co_filename):
            self._follow_globals_of_package(namespace, names)
            return
        for name in names.globals:
            self._follow(namespace.get(name), name, namespace, name)
        self._stored |= names.stored
        self.consulted |= names.consulted
        self._is_dynamic |= names.is_dynamic
        for name in names.imported:
            if_relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
            self._follow(sys.modules.get(name), name)
            self._follow(sys.modules.get(if_relative), name)
        for key in ("__defaults__", "__kwdefaults__"):
            self._follow(getattr(function, key), ARGUMENT, function, key)
        self._visit_instance(function)

    def _follow_globals_of_package(self, namespace: dict[str, Any], names: Names) -> None:
        """Follow the named globals that are functions of the same Python module, or generators."""
        for name in names.globals:
            if name not in namespace:
                continue  # It is a builtin.
            value = namespace.get(name)
            if _is_helper_or_generator(value, namespace):
                self._follow(value, name, namespace, name)

    def _add_code(self, code: CodeType, names: Names, namespace: dict[str, Any]) -> None:
        """Note the names in this code, and which of its globals in `namespace` it assigns."""
        self.codes.append(code)
        self.used |= names.used
        for name in names.stored_globals:
            self.slots.append((name, Slot(namespace, name)))

    def _visit_native_method(self, method: Any, name: str, owner: Any, key: Any) -> None:
        if stateful_kind_of(type(method.__self__)) == "unrestorable":  # It is like `file.write`.
            self._visit_unrestorable(method, name, owner, key)
        else:
            self._follow(method.__self__, name)

    def _visit_wrapper(self, wrapper: Any, name: str, *_: Any) -> None:
        for attribute, part in wrapped_parts(wrapper):
            if attribute in ("args", "keywords"):  # These are a partial's.
                self._follow(part, ARGUMENT)
            else:
                self._follow(part, name)

    _VISITS: ClassVar[dict[Kind, Callable[..., None]]] = {
        "tensor": _visit_tensor,
        "module": _visit_module,
        "generator": _visit_generator,
        "array": _visit_array,
        "memory": _visit_array,
        "container": _visit_container,
        "class": _visit_class,
        "python module": _visit_python_module,
        "function": _visit_function,
        "native method": _visit_native_method,
        "wrapper": _visit_wrapper,
        "unrestorable": _visit_unrestorable,
        "variable": _visit_variable,
        "constant": _visit_constant,
        "layer": _visit_framework_object,
        "framework object": _visit_framework_object,
        "instance": _visit_instance,
    }


def _values(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


def _are_data(examples: list[Any]) -> bool:
    return all(stateful_kind_of(type(example)) not in _NEVER_DATA for example in examples)


def _is_helper_or_generator(value: object, namespace: dict[str, Any]) -> bool:
    """Return whether a global is a function of the same Python module, or a random generator."""
    if type(value) is FunctionType:
        return value.__globals__ is namespace
    return stateful_kind_of(type(value)) == "generator"
