"""Which shadow belongs to which of the model's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_Layout = tuple[torch.Size, tuple[int, ...], int]
_FIRST_SWEEP = 32  # entries


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def as_float(tensor: Tensor) -> Tensor:
    """Off the graph, and in a type that can have a gradient."""
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    return tensor.detach() if is_continuous else tensor.float()


@dataclass
class _Entry:
    """The shadow of a whole storage: `shaped` as one tensor lays it out, or `flat`, or both."""

    shaped: Tensor | None
    layout: _Layout | None
    flat: Tensor | None = None


class Shadows:
    """They go by storage, so views, `detach()` and `.data` have theirs with no work."""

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
            tensor, shadow = torch.view_as_real(tensor), torch.view_as_real(shadow.resolve_conj())
        if tensor.numel() == _capacity(tensor):
            entry = _Entry(shadow, _layout(tensor))
        else:
            entry = _Entry(None, None, flat := self._flat(tensor).clone())
            flat.as_strided(*_layout(tensor)).copy_(shadow)
        self._entries[storage_of(tensor)] = entry
        if len(self._entries) > self._sweep_at:  # or an inner loop would keep all its graphs
            self._entries = {key: it for key, it in self._entries.items() if not key.expired()}
            self._sweep_at = _FIRST_SWEEP + 2 * len(self._entries)

    def whole(self, tensor: Tensor) -> Tensor:
        """The shadow of what this is a view of."""
        shaped = self._entries[storage_of(tensor)].shaped
        return self._flat(tensor) if shaped is None else shaped

    def _flat(self, tensor: Tensor) -> Tensor:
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
    return tensor.untyped_storage().nbytes() // tensor.element_size()
