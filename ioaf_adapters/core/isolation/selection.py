"""Chooses what we copy before our queries, and put back after them.

While no other thread runs, every change is ours, so we copy all that is small. What is large, and
everything while other threads run, is copied only if the model's code may write it.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..model_state import Generator
from .reachable import Reachable
from .sharing import Shared
from .slots import Slot
from .threads import Threads
from .writable import Writable

_FREE_BYTES = 2**23  # So much is copied without asking whether it will be written, smallest first.
# SciPy and scikit-learn draw from NumPy's global generator, and not through `np.random`.
_DRAWING_FROM_NUMPY = ("rvs", "check_random_state")

_written_unexpectedly: set[str] = set()


def copy_from_now_on(name: str) -> None:
    """Note that a query wrote to the large object of this name, although no code showed it."""
    _written_unexpectedly.add(name)


class Selection:
    """The part of `reachable` that a `Snapshot` copies. Each object comes with its name.

    `too_large` is what we leave out for its size. `shared` names what we leave out because another
    thread writes it too.
    """

    def __init__(self, reachable: Reachable, threads: Threads) -> None:
        self._reachable = reachable
        self._shared = None if threads.is_alone else Shared(reachable, self._writable, threads)
        self.shared = self._shared.names if self._shared else []
        self.tables = reachable.tables
        self.all_tensors = [
            (name, tensor) for name, tensor in reachable.tensors if _has_values(tensor)
        ]
        buffers = [(name, buffer) for name, buffer in reachable.buffers if _can_be_written(buffer)]
        self.too_large: list[tuple[str, Any]] = []
        self._large = _beyond_free_bytes([*self.all_tensors, *buffers]) | set(reachable.examples)
        self.tensors = self._chosen(self.all_tensors)
        self.buffers = self._chosen(buffers)
        self.containers = self._chosen(reachable.containers)
        self.slots = [
            (name, slot) for name, slot in reachable.slots if self._holds_slot(name, slot)
        ]
        self.generators = reachable.generators if threads.is_alone else _drawn_from(reachable)

    @cached_property
    def _writable(self) -> Writable:
        return Writable(self._reachable)

    def holds_attribute(self, holder: object, name: str) -> bool:
        """Return whether a change of this attribute is one that our queries made."""
        if self._shared is None:
            return True
        is_shared = self._shared.holds_attribute(holder, name)
        return not is_shared and self._writable.holds_attribute(holder, name)

    def _holds_slot(self, name: str, slot: Slot) -> bool:
        is_scripted = isinstance(slot.holder, torch.jit.ScriptModule)  # We cannot read its code.
        return is_scripted or self.holds_attribute(slot.holder, name)

    def _chosen(self, candidates: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        if self._shared is not None:
            written = [(name, item) for name, item in candidates if self._writable.holds(item)]
            return [(name, item) for name, item in written if not self._shared.holds(item)]
        chosen = []
        for name, item in candidates:
            is_free = id(item) not in self._large
            if is_free or name in _written_unexpectedly or self._writable.holds(item):
                chosen.append((name, item))
            else:
                self.too_large.append((name, item))
        return chosen


def _drawn_from(reachable: Reachable) -> list[Generator]:
    """Return the generators that the model's code names. Others may belong to another thread."""
    generators = [
        generator
        for generator in reachable.generators
        if any(map(reachable.names, reachable.names_of(generator)))
    ]
    if not reachable.used.isdisjoint(_DRAWING_FROM_NUMPY):
        generators.append(np.random.mtrand._rand)
    return generators


def _has_values(tensor: Tensor) -> bool:
    is_of_the_compiler = type(tensor).__name__ == "FakeTensor"
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor) or is_of_the_compiler)


def _can_be_written(buffer: Any) -> bool:
    return not isinstance(buffer, np.ndarray) or buffer.flags.writeable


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
