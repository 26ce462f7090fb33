"""Attaches notes to the program's tensors, without touching them or keeping them alive."""

import weakref
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Notes(Generic[T]):
    """This is several times quicker than PyTorch's `WeakIdKeyDictionary`."""

    def __init__(self) -> None:
        self.by_id: dict[int, T] = {}
        self._references: dict[int, weakref.ref[Tensor]] = {}

    def get(self, value: Any) -> T | None:
        return self.by_id.get(id(value))

    def set(self, tensor: Tensor, note: T) -> None:
        key = id(tensor)
        if key not in self._references:
            self._references[key] = weakref.ref(tensor, lambda _: self._forget(key))
        self.by_id[key] = note

    def remove(self, value: Any) -> None:
        self._forget(id(value))

    def _forget(self, key: int) -> None:
        self.by_id.pop(key, None)
        self._references.pop(key, None)
