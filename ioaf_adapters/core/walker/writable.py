"""Decides which of the objects that a model can reach are written by its queries.

Isolation needs to know that in two cases. Another thread may change an object while we query, and
its change must stay. Or an object is so large that we copy it only if it will be written.

`bytecode/writes.py` gives the names through which the model's code writes, and `Reachable` gives
the names that led to each object. This module joins the two. So `self.bank[0] = x` makes every
object writable that goes by the name `bank`. We do not read PyTorch's code, and assume instead that
its layers write their buffers and attributes.
"""

from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..bytecode.writes import writes_of
from .kinds import cached_by_class
from .parts import MODULE_INTERNALS, class_members
from .reachable import Reachable

# Code that writes through one of these may write to any tensor of a module.
_WAYS_TO_ALL_TENSORS = frozenset(
    """parameters named_parameters buffers named_buffers state_dict _parameters
    _buffers""".split()  # noqa: SIM905
)
_STATELESS_CODE_OF_PYTORCH = (nn.Module.__module__, nn.Sequential.__module__)


class Writable:
    """What the code that a `Reachable` has met may write."""

    def __init__(self, reachable: Reachable) -> None:
        writes = writes_of(reachable.codes)
        self.assigned = writes.assigned
        """The attributes and outer variables that the code binds."""
        self.assigned_outside = writes.assigned_outside
        """Those of the assigned names that are not attributes of `self`."""
        self.names = {reference.name for reference in writes.written}
        """The names of the objects that the code changes in place."""
        self._reachable = reachable
        self._written_in_part = {name for name, is_part in writes.written if is_part}
        self._written_whole = {name for name, is_part in writes.written if not is_part}
        self._changing_self = writes.changing_self
        self._writes_all_tensors = not self.names.isdisjoint(_WAYS_TO_ALL_TENSORS)
        self._writes_all_tensors |= "load_state_dict" in reachable.used
        self._open_namespaces: set[int] = set()  # A query may bind any name in these.
        self._layer_state: set[int] = set()
        self._spread_to_other_names()
        for module in reachable.modules:
            self._add_layer_state(module)

    def may_write(self, item: object) -> bool:
        """Return whether a query may change this tensor, array or container in place."""
        return id(item) in self._layer_state or self.is_named(item)

    def is_named(self, item: object) -> bool:
        """Return whether the code that we have read may change this object in place."""
        names = self._reachable.names_of(item)
        return not self.names.isdisjoint(names) or self._changes_itself(item)

    def named_objects(self) -> list[tuple[str, Any]]:
        """Return each container, tensor and array that `is_named`, with its name."""
        reachable = self._reachable
        state = (*reachable.containers, *reachable.tensors, *reachable.arrays)
        return [(name, item) for name, item in state if self.is_named(item)]

    def may_write_items_of(self, container: object, examples: Iterable[object]) -> bool:
        """Return whether a query may change the items of a container, given some of them."""
        if not self._written_in_part.isdisjoint(self._reachable.names_of(container)):
            return True
        attributes = {name for example in examples for name in getattr(example, "__dict__", ())}
        return not attributes.isdisjoint(self.names | self.assigned)

    def may_assign(self, namespace: object, name: str) -> bool:
        """Return whether a query may bind this name in an object's dictionary of attributes."""
        return name in self.assigned or id(namespace) in self._open_namespaces

    def _spread_to_other_names(self) -> None:
        """An object that is written has its other names written too, and so have its attributes."""
        count = None
        while count != len(self.names) + len(self._written_in_part):
            count = len(self.names) + len(self._written_in_part)
            for _, container in self._reachable.containers:
                names = self._reachable.names_of(container)
                for written in (self.names, self._written_in_part):
                    if not written.isdisjoint(names):
                        written.update(names)
            for instance in self._reachable.instances:
                if self._is_written_whole(instance):
                    self._open_namespaces.add(id(vars(instance)))
                    attributes = vars(instance).keys() - MODULE_INTERNALS
                    self.names |= attributes
                    self._written_in_part |= attributes

    def _is_written_whole(self, instance: Any) -> bool:
        """Return whether any attribute of the object may change.

        That is so for an optimiser that is stepped, but not for `args` when `args.log` is appended
        to.
        """
        if self._changes_itself(instance):
            return True
        if isinstance(instance, nn.Module):
            return False
        names = self._reachable.names_of(instance)
        if type(instance).__module__.startswith("torch."):
            return not self.names.isdisjoint(names)
        return not self._written_whole.isdisjoint(names)

    def _changes_itself(self, item: object) -> bool:
        return not self._changing_self.isdisjoint(_code_of_methods(type(item)))

    def _add_layer_state(self, module: nn.Module) -> None:
        """Note what a module may write where we cannot see it: buffers, and seldom a weight."""
        is_layer = _runs_code_of_pytorch(module) or self._changes_itself(module)
        if is_layer:
            namespaces = (vars(module), module._buffers, module._parameters)
            self._open_namespaces.update(map(id, namespaces))
            self._layer_state.update(map(id, vars(module).values()))
        if is_layer or self._writes_all_tensors:
            self._layer_state.update(map(id, module._buffers.values()))
        rescales_weight = is_layer and vars(module).get("max_norm") is not None  # nn.Embedding
        if self._writes_all_tensors or rescales_weight:
            self._layer_state.update(map(id, module._parameters.values()))


@cached_by_class
def _code_of_methods(cls: type) -> frozenset[CodeType]:
    members = (member for base in cls.__mro__ for _, member in class_members(base))
    return frozenset(member.__code__ for member in members if isinstance(member, FunctionType))


def _runs_code_of_pytorch(module: nn.Module) -> bool:
    """Return whether the module is one of PyTorch's layers, or has a hook such as weight norm."""
    classes = [*type(module).__mro__, *map(type, module._forward_pre_hooks.values())]
    names = (cls.__module__ for cls in classes)
    return any(
        name.startswith("torch.") and name not in _STATELESS_CODE_OF_PYTORCH for name in names
    )


def survey(roots: Iterable[object], reachable: Reachable) -> Reachable:
    """Walk from these roots, and through those long containers whose items may be written."""
    reachable.walk(roots)
    while reachable.long_containers:
        writable = Writable(reachable)
        needed = [
            container
            for container, examples in reachable.long_containers.values()
            if writable.may_write_items_of(container, examples)
        ]
        if not needed:
            break
        reachable.walk_items(needed)
    return reachable
