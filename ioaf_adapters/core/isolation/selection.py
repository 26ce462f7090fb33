"""Chooses which of a model's state we copy before our queries, and put back after them.

While no other thread runs, every change is ours, so we copy all that is small. What is large, such
as a bank of features, is copied only if the model's code may write to it.

While other threads run, a change may be theirs, and must then stay. So we copy only what the
model's code may write, and leave out even that if another thread writes it too.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..frameworks.streams import KeyStream, VariableStream
from ..frameworks.variables import holds_a_stream, is_trainable
from ..walker.kinds import Generator
from ..walker.reachable import Reachable
from ..walker.slots import Slot
from ..walker.writable import Writable
from .sharing import SharedState
from .threads import Threads

_FREE_BYTES = 2**23  # So much is copied without asking whether it will be written, smallest first.
# SciPy and scikit-learn draw from NumPy's global generator, and not through `np.random`.
_DRAWING_FROM_NUMPY = ("rvs", "check_random_state")
# Code that uses one of these may write to a trainable variable of TensorFlow or Keras.
_ASSIGNING = ("assign", "assign_add", "assign_sub", "apply_gradients", "apply", "set_weights")

_written_unexpectedly: set[str] = set()


def copy_from_now_on(name: str) -> None:
    """Note that a query wrote to the large object of this name, although no code showed it."""
    _written_unexpectedly.add(name)


class Selection:
    """The part of a `Reachable` that a `Snapshot` copies.

    Most attributes mean what they mean in `Reachable`, and list each object after its name.
    """

    def __init__(self, reachable: Reachable, threads: Threads) -> None:
        self._reachable = reachable
        self._shared: SharedState | None = None
        self.shared_names: list[str] = []
        """The names of what we leave out because another thread writes it too."""
        self.too_large: list[tuple[str, Any]] = []
        """What we leave out for its size."""
        self.generators = reachable.generators
        if not threads.is_alone:
            self._shared = SharedState(reachable, self._writable, threads)
            self.shared_names = self._shared.names
            self.generators = _named_generators(reachable)
        self.variables = self._choose_variables()
        self.variable_streams = [
            VariableStream(variable) for variable in reachable.variables if holds_a_stream(variable)
        ]
        self.key_streams = [KeyStream(slot.get, slot.set) for slot in reachable.keys]
        self.namespaces = reachable.namespaces
        self.all_tensors = [(name, item) for name, item in reachable.tensors if _has_values(item)]
        """The tensors whose gradients we keep, whether or not we copy their values."""
        arrays = [(name, item) for name, item in reachable.arrays if _can_be_written(item)]
        self._large = _beyond_free_bytes(self.all_tensors + arrays) | set(reachable.long_containers)
        self.tensors = self._choose(self.all_tensors)
        self.arrays = self._choose(arrays)
        self.containers = self._choose(reachable.containers)
        self.slots = [(name, slot) for name, slot in reachable.slots if self._restores(name, slot)]

    @cached_property
    def _writable(self) -> Writable:
        return Writable(self._reachable)

    def restores_attribute(self, owner: object, name: str) -> bool:
        """Return whether a change of this attribute is one that our queries made."""
        if self._shared is None:
            return True
        if self._shared.has_attribute(owner, name):
            return False
        return self._writable.may_assign(owner, name)

    def _restores(self, name: str, slot: Slot) -> bool:
        is_scripted = isinstance(slot.owner, torch.jit.ScriptModule)  # We cannot read its code.
        return is_scripted or self.restores_attribute(slot.owner, name)

    def _choose_variables(self) -> list[Any]:
        """Return the variables of other frameworks. Noting their values costs no memory."""
        reachable = self._reachable
        chosen = [variable for variable in reachable.variables if not holds_a_stream(variable)]
        if self._shared is not None and reachable.used.isdisjoint(_ASSIGNING):
            return [variable for variable in chosen if not is_trainable(variable)]
        return chosen

    def _choose(self, candidates: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Return the candidates that we copy, and note those that are `too_large`."""
        if self._shared is not None:
            written = [(name, item) for name, item in candidates if self._writable.may_write(item)]
            return [(name, item) for name, item in written if not self._shared.has(item)]
        chosen = []
        for name, item in candidates:
            is_small = id(item) not in self._large
            if is_small or name in _written_unexpectedly or self._writable.may_write(item):
                chosen.append((name, item))
            else:
                self.too_large.append((name, item))
        return chosen


def _named_generators(reachable: Reachable) -> list[Generator]:
    """Return the generators that the model's code names. Others may belong to another thread."""
    generators = [
        generator
        for generator in reachable.generators
        if any(map(reachable.may_read, reachable.names_of(generator)))
    ]
    if not reachable.used.isdisjoint(_DRAWING_FROM_NUMPY):
        generators.append(np.random.mtrand._rand)
    return generators


def _has_values(tensor: Tensor) -> bool:
    is_of_the_compiler = type(tensor).__name__ == "FakeTensor"
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor) or is_of_the_compiler)


def _can_be_written(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _beyond_free_bytes(named: list[tuple[str, Any]]) -> set[int]:
    """Return the ids of the largest of these tensors and arrays, so that the rest is small."""
    sizes = {id(item): _bytes_of(item) for _, item in named}
    total = 0
    large = set()
    for identity in sorted(sizes, key=sizes.__getitem__):
        total += sizes[identity]
        if total > _FREE_BYTES:
            large.add(identity)
    return large


def _bytes_of(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.numel() * item.element_size()
    return item.nbytes if isinstance(item, np.ndarray) else memoryview(item).nbytes
