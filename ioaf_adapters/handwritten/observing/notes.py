"""Attaches notes to the program's tensors, without touching them or keeping them alive.

`comparisons` uses this to remember which tensors hold scores or predictions. A note is stored under
its tensor's id, and goes when the tensor is freed, before that id can be used again.
"""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class TensorNotes(Generic[T]):
    """Maps tensors to notes, several times quicker than PyTorch's `WeakIdKeyDictionary`."""

    def __init__(self) -> None:
        self.by_id: dict[int, T] = {}
        self._references: dict[int, list[weakref.ref[Tensor]]] = {}

    def get(self, value: Any) -> T | None:
        return self.by_id.get(id(value))

    def set(self, tensor: Tensor, note: T) -> None:
        key = id(tensor)
        if key not in self._references:
            # A callback in Python could run a signal handler, and would lose its exception.
            tables: list[Any] = [self.by_id, self._references]
            removals = [partial(table.pop, key) for table in tables]
            self._references[key] = [weakref.ref(tensor, removal) for removal in removals]
        self.by_id[key] = note

    def remove(self, value: Any) -> None:
        self.by_id.pop(id(value), None)
        self._references.pop(id(value), None)
