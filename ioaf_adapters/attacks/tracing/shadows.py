"""Keeps the shadow of each of a model's tensors that depends on the input.

A *shadow* has the same values as its tensor, on the tracer's own graph, which the model cannot cut.
Shadows go by a tensor's storage and not by the tensor. So a view, `detach()` and `.data` have
their shadows with no further work, and a write through one view shows in all the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_Layout = tuple[torch.Size, tuple[int, ...], int]  # These are the arguments of `as_strided`.
_FIRST_SWEEP = 32  # With more entries than this, we first look for those of freed tensors.


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """Return a key that all views of a tensor share, and that does not keep it alive."""
    return StorageWeakRef(tensor.untyped_storage())


def as_float(tensor: Tensor) -> Tensor:
    """Return the tensor off the graph, and in a type that can have a gradient."""
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    if is_continuous:
        return tensor.detach()
    return tensor.float()


@dataclass
class _Entry:
    """The shadow of a whole storage, in one or both of two forms.

    `shaped` is that of a tensor that fills the storage and has this `layout`. `flat` has the
    elements in the order of memory, and is made only when a view with another layout needs it.
    """

    shaped: Tensor | None = None
    layout: _Layout | None = None
    flat: Tensor | None = None


class Shadows:
    """A mapping from the model's tensors to their shadows."""

    def __init__(self) -> None:
        self._entries: dict[StorageWeakRef, _Entry] = {}
        self._sweep_at = _FIRST_SWEEP

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and storage_of(tensor) in self._entries

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self[torch.view_as_real(tensor)].contiguous())
        entry = self._entries[storage_of(tensor)]
        if entry.shaped is not None and entry.layout == _layout(tensor):
            return entry.shaped
        return self._flat(tensor).as_strided(*_layout(tensor))

    def __setitem__(self, tensor: Tensor, shadow: Tensor) -> None:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
            shadow = torch.view_as_real(shadow.resolve_conj())
        if tensor.numel() == _capacity(tensor):
            entry = _Entry(shaped=shadow, layout=_layout(tensor))
        else:  # The tensor is a part of its storage, and the rest keeps the shadow that it had.
            flat = self._flat(tensor).clone()
            flat.as_strided(*_layout(tensor)).copy_(shadow)
            entry = _Entry(flat=flat)
        self._entries[storage_of(tensor)] = entry
        if len(self._entries) > self._sweep_at:
            self._forget_freed_tensors()

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the shadow of the whole storage that this tensor is a view of."""
        shaped = self._entries[storage_of(tensor)].shaped
        return self._flat(tensor) if shaped is None else shaped

    def _forget_freed_tensors(self) -> None:
        """Drop the shadows of freed tensors, or an inner loop would keep all of its graphs."""
        self._entries = {key: entry for key, entry in self._entries.items() if not key.expired()}
        self._sweep_at = _FIRST_SWEEP + 2 * len(self._entries)

    def _flat(self, tensor: Tensor) -> Tensor:
        """Return the flat shadow of the tensor's storage, or its plain values if it has none."""
        entry = self._entries.get(storage_of(tensor))
        if entry is None:
            return as_float(tensor.detach().as_strided((_capacity(tensor),), (1,), 0))
        if entry.flat is None:
            assert entry.shaped is not None and entry.layout
            entry.flat = entry.shaped.new_zeros(entry.shaped.numel())
            entry.flat.as_strided(*entry.layout).copy_(entry.shaped)
        return entry.flat


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _capacity(tensor: Tensor) -> int:
    """Return the number of elements in the tensor's storage."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()
