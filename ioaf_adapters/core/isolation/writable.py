"""Decides which of the objects that a model can reach are written by its queries.

We need to know that in two cases. Another thread may change an object while we query, and its
change must stay. Or an object is so large that we copy it only if it will be written.
"""

from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..model_state import MODULE_INTERNALS
from .code_names import class_members
from .reachable import Reachable
from .writes import writes_of

# Code that writes through one of these may write to any tensor of a module.
_ALL_TENSORS = frozenset({"parameters", "named_parameters", "buffers", "named_buffers"})
_ALL_TENSORS |= {"state_dict", "_parameters", "_buffers"}
_WITHOUT_STATE = (nn.Module.__module__, nn.Sequential.__module__)


class Writable:
    """What the code that `reachable` has met may write. PyTorch's own layers count too."""

    def __init__(self, reachable: Reachable) -> None:
        self._reachable = reachable
        writes = writes_of(reachable.codes)
        self.assigned = writes.assigned
        self.assigned_outside = writes.assigned_outside
        self.names = {reference.name for reference in writes.written}
        self._parts = {reference.name for reference in writes.written if reference.is_part}
        self._wholes = {reference.name for reference in writes.written if not reference.is_part}
        self._changing_self = writes.changing_self
        self._writes_all_tensors = not self.names.isdisjoint(_ALL_TENSORS)
        self._writes_all_tensors |= "load_state_dict" in reachable.used
        self._open_tables: set[int] = set()
        self._spread()
        self._layer_state: set[int] = set()
        for module in reachable.modules:
            self._note_module(module)

    def holds(self, item: object) -> bool:
        """Return whether a query may change this tensor, array or container in place."""
        return id(item) in self._layer_state or self.is_named(item)

    def is_named(self, item: object) -> bool:
        """Return whether the code changes something that goes by a name of this object."""
        return not self.names.isdisjoint(self._reachable.names_of(item)) or self._changes_itself(
            item
        )

    def holds_items_of(self, container: object, examples: Iterable[object]) -> bool:
        """Return whether a query may change the items of a container, given some of them."""
        if not self._parts.isdisjoint(self._reachable.names_of(container)):
            return True
        attributes = {name for example in examples for name in getattr(example, "__dict__", ())}
        return not attributes.isdisjoint(self.names | self.assigned)

    def holds_attribute(self, table: object, name: str) -> bool:
        """Return whether a query may bind this name in an object's table of attributes."""
        return name in self.assigned or id(table) in self._open_tables

    def _spread(self) -> None:
        """An object that is written has its other names written too, and so have its attributes."""
        size = None
        while size != len(self.names) + len(self._parts):
            size = len(self.names) + len(self._parts)
            for _, container in self._reachable.containers:
                names = self._reachable.names_of(container)
                for written in (self.names, self._parts):
                    if not written.isdisjoint(names):
                        written |= names
            for instance in self._reachable.instances:
                if self._is_written_whole(instance):
                    self._open_tables.add(id(vars(instance)))
                    attributes = vars(instance).keys() - MODULE_INTERNALS
                    self.names |= attributes
                    self._parts |= attributes

    def _is_written_whole(self, instance: Any) -> bool:
        """An optimiser that is stepped is, but `args` is not when `args.log` is appended to."""
        if self._changes_itself(instance):
            return True
        if isinstance(instance, nn.Module):
            return False
        names = self._reachable.names_of(instance)
        if type(instance).__module__.startswith("torch."):
            return not self.names.isdisjoint(names)
        return not self._wholes.isdisjoint(names)

    def _changes_itself(self, item: object) -> bool:
        kind: Any = type(item)
        return not self._changing_self.isdisjoint(_methods(kind))

    def _note_module(self, module: nn.Module) -> None:
        """We do not read PyTorch's code. Its layers write their buffers, and seldom a weight."""
        is_layer = _runs_code_of_torch(module) or self._changes_itself(module)
        if is_layer:
            self._open_tables.update(map(id, (vars(module), module._buffers, module._parameters)))
            self._layer_state.update(map(id, vars(module).values()))
        if is_layer or self._writes_all_tensors:
            self._layer_state.update(map(id, module._buffers.values()))
        if self._writes_all_tensors or (is_layer and vars(module).get("max_norm") is not None):
            self._layer_state.update(map(id, module._parameters.values()))


@lru_cache(maxsize=1024)
def _methods(kind: Any) -> frozenset[CodeType]:
    members = (member for base in kind.__mro__ for _, member in class_members(base))
    return frozenset(member.__code__ for member in members if isinstance(member, FunctionType))


def _runs_code_of_torch(module: nn.Module) -> bool:
    kinds = [*type(module).__mro__, *map(type, module._forward_pre_hooks.values())]
    homes = (kind.__module__ for kind in kinds)
    return any(home.startswith("torch.") and home not in _WITHOUT_STATE for home in homes)


def survey(roots: Iterable[object], reachable: Reachable) -> Reachable:
    """Walk from these roots, and through those long containers whose items may be written."""
    reachable.walk(roots)
    while reachable.examples:
        writable = Writable(reachable)
        needed = [
            container
            for container, examples in reachable.examples.values()
            if writable.holds_items_of(container, examples)
        ]
        if not needed:
            break
        reachable.walk_items(needed)
    return reachable
