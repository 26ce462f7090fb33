"""A copy of a model's reachable state, which can be put back in place."""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from ..errors import is_out_of_memory
from .selection import Selection
from .slots import ABSENT, Slot

Kind = Literal["number", "record", "weight"]
Changes = dict[str, Kind]
"""By name: a number that moved, a tensor or container that took something in, or a parameter."""

# We set these ourselves between queries, as the libraries do.
_SETTINGS = frozenset({"training", "forward", "_replicate_for_data_parallel"})
_ON_DEVICE_BYTES = 2**28  # further copies go to the host
_SMALL = 2**16  # elements: a quick look compares the values of no larger tensor
_GLANCED = 256  # elements of an array that was too large to copy
_ALIKE = 1e-3  # of the largest value: a kernel that is not deterministic stays within it


class _SavedFlags:
    """A tensor's gradient, and whether it takes one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._is_leaf = tensor.is_leaf
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None

    def drop_gradient(self) -> None:
        if self._tensor.is_leaf and self._tensor.grad is not None:
            self._tensor.grad = None

    def restore(self) -> None:
        tensor = self._tensor
        if self._is_leaf and tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad


class _SavedTensor:
    """A tensor's values, and where they lie."""

    def __init__(self, name: str, tensor: Tensor, on_host: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.was_written = False
        self._on_host = on_host
        self._was_leaf = tensor.is_leaf
        self.copy_values()

    def copy_values(self) -> None:
        tensor = self.tensor
        self._data = tensor.data
        self._version = None
        if not tensor.is_inference():
            self._version = tensor._version, _unsafe_preserve_version_counter(tensor)
        try:
            self._values = self._data.to("cpu" if self._on_host else tensor.device, copy=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._values = self._data.cpu()

    def has_changed(self, quickly: bool = False) -> bool:
        tensor, data = self.tensor, self._data
        if self._version and tensor._version != self._version[0]:
            return True
        if data.layout != torch.strided:
            return False
        if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
            return True
        return not (quickly and data.numel() > _SMALL) and self._differs(data)

    def _differs(self, tensor: Tensor) -> bool:
        old, new = self._values, tensor.to(self._values.device)
        if torch.equal(old, new):
            return False
        return old.shape != new.shape or not ((old == new) | (old.isnan() & new.isnan())).all()

    def has_moved(self) -> bool:
        """Whether its values are others now, wherever they lie."""
        return self.has_changed() and (self._data.is_sparse or self._differs(self.tensor.data))

    def restore_values(self, quickly: bool) -> None:
        if not self.has_changed(quickly and not self.was_written):
            return
        self.was_written = True
        if self._was_leaf and not self.tensor.is_leaf:
            self.tensor.detach_()
        with torch.inference_mode(self._version is None):
            self.tensor.data = self._data.copy_(self._values)
        if self._version:  # or a graph that the program holds would refuse its backward pass
            self._version[1].__exit__()


class Snapshot:
    """A copy of what `selection` has chosen."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._replaced: set[int] = set()  # the ids of what had to be put back in its place
        self._is_rewound = False
        self._tables = [(holder, dict(_table(holder))) for holder in selection.tables]
        self._copy_plain_state()
        self._tensors: list[_SavedTensor] = []
        size = 0
        for name, tensor in selection.tensors:
            size += tensor.nbytes if tensor.layout == torch.strided else 0
            self._tensors.append(_SavedTensor(name, tensor, on_host=size > _ON_DEVICE_BYTES))
        self._flags = [_SavedFlags(tensor) for _, tensor in selection.all_tensors]

    def _copy_plain_state(self) -> None:
        selection = self._selection
        self._containers = [(name, item, _items(item)) for name, item in selection.containers]
        self._slots = [(name, slot, slot.get()) for name, slot in selection.slots]
        self._buffers = [(name, item, _copied(item)) for name, item in selection.buffers]
        self._progress = [(name, item, _progress(item)) for name, item in selection.too_large]

    def retake(self) -> None:
        """Copy the state anew, after the program has changed it. Our own settings stay undone."""
        for holder, saved in self._tables:
            settings = {key: saved[key] for key in _SETTINGS if key in saved}
            current = dict(_table(holder))
            saved.clear()
            for key, value in current.items():
                if key not in _SETTINGS or key in settings:
                    saved[key] = settings.get(key, value)
        self._copy_plain_state()
        for tensor in self._tensors:
            tensor.copy_values()

    def missed(self) -> list[tuple[str, Any]]:
        """Return what was too large to copy and has changed all the same, with its names."""
        return [(name, item) for name, item, before in self._progress if _progress(item) != before]

    @property
    def written(self) -> list[Tensor]:
        """The tensors that were overwritten or replaced, and had to be put back."""
        return [
            it.tensor for it in self._tensors if it.was_written or id(it.tensor) in self._replaced
        ]

    def drop_gradients(self) -> None:
        """A backward pass of ours would add to them in place."""
        for flags in self._flags:
            flags.drop_gradient()

    def has_changed(self) -> bool:
        """Return whether anything that we have copied is different now."""
        return (
            any(key not in _SETTINGS for _, key, _ in self._rebound())
            or any(not _is_same(_items(each), saved) for _, each, saved in self._containers)
            or any(not _has_bytes(buffer, saved) for _, buffer, saved in self._buffers)
            or any(tensor.has_changed() for tensor in self._tensors)
        )

    def changes(self) -> Changes:
        """What holds other values now. A scratch value that was computed again is no change."""
        pairs = [(name, old, slot.get()) for slot, name, old in self._rebound()]
        pairs += [(name, saved, _items(each)) for name, each, saved in self._containers]
        pairs += [(name, saved, _copied(each)) for name, each, saved in self._buffers]
        found: Changes = {}
        for name, old, new in pairs:
            if name not in _SETTINGS and (kind := _difference(old, new)):
                found[name] = kind
        for each in (each for each in self._tensors if each.has_moved()):
            is_number = each.tensor.numel() == 1
            found[each.name] = "number" if is_number else "record"
            if isinstance(each.tensor, nn.Parameter):
                found[each.name] = "weight"
        return found

    def rewind(self, thoroughly: bool = False) -> None:
        """Put back what queries have changed, and leave our own settings."""
        self._put_back(_SETTINGS, quickly=self._is_rewound and not thoroughly)
        self._is_rewound = True
        self.drop_gradients()

    def restore(self) -> None:
        self._put_back(frozenset(), quickly=False)
        for flags in self._flags:
            flags.restore()

    def _rebound(self) -> Iterator[tuple[Slot, str, Any]]:
        for holder, saved in self._tables:
            table = dict(_table(holder))  # Another thread may change the table itself.
            if len(table) != len(saved) or not all(
                map(operator.is_, table.values(), saved.values())
            ):
                for key in [*saved, *(table.keys() - saved.keys())]:
                    old = saved.get(key, ABSENT)
                    is_ours = key in _SETTINGS or self._selection.holds_attribute(holder, key)
                    if is_ours and table.get(key, ABSENT) is not old:
                        yield Slot(holder, key), key, old
        for name, slot, old in self._slots:
            if slot.get() is not old:
                yield slot, name, old

    def _put_back(self, kept: frozenset[str], quickly: bool) -> None:
        for slot, name, old in list(self._rebound()):
            if name not in kept:
                self._replaced.add(id(old))
                slot.set(old)
        for _, each, saved in self._containers:
            if not _is_same(_items(each), saved):
                _refill(each, saved)
        for _, buffer, values in self._buffers:
            if not _has_bytes(buffer, values):
                _overwrite(buffer, values)
        for tensor in self._tensors:
            tensor.restore_values(quickly)


def _table(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else vars(holder)


def _base(container: Any) -> Any:
    """The class whose methods keep it, which a subclass may have given side effects."""
    return next(it for it in (OrderedDict, dict, list, deque, set) if isinstance(container, it))


def _items(container: Any) -> list[Any]:
    base = _base(container)
    return [*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ())]


def _is_same(items: list[Any], saved: list[Any]) -> bool:
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


def _refill(container: Any, items: list[Any]) -> None:
    base, half = _base(container), len(items) // 2
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[:half], items[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _copied(buffer: Any) -> np.ndarray:
    return np.array(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))


def _bytes(buffer: Any) -> bytes:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(memoryview(buffer))


def _has_bytes(buffer: Any, saved: np.ndarray) -> bool:
    """Return whether the buffer equals its copy. A large one is compared piece by piece."""
    if not isinstance(buffer, np.ndarray) or buffer.size <= _SMALL or buffer.shape != saved.shape:
        return _bytes(buffer) == _bytes(saved)
    rows = max(1, _SMALL * len(buffer) // buffer.size)
    pieces = (slice(start, start + rows) for start in range(0, len(buffer), rows))
    return all(_bytes(buffer[piece]) == _bytes(saved[piece]) for piece in pieces)


def _progress(item: Any) -> Any:
    """Return a value that shows most writes to a large object, at no cost."""
    if isinstance(item, Tensor):
        return item.is_inference() or item._version
    if isinstance(item, np.ndarray):
        return item.flat[:: item.size // _GLANCED + 1].tobytes()
    return len(item)


def _overwrite(buffer: Any, saved: np.ndarray) -> None:
    if hasattr(buffer, "extend"):  # it may have grown
        del buffer[:]
        buffer.extend(saved.tolist())
    else:
        np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))[...] = saved


def _as_array(values: Tensor | np.ndarray) -> np.ndarray:
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu().to_dense()
    return (values.float() if values.is_floating_point() else values).numpy()


def _difference(old: Any, new: Any) -> Kind | None:
    if old is new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = _items(old), _items(new)
    if isinstance(old, list | tuple | deque) and isinstance(new, list | tuple | deque):
        kinds = set(map(_difference, old, new)) if len(old) == len(new) else {"record"}
        return "record" if "record" in kinds else "number" if "number" in kinds else None
    if isinstance(old, Tensor | np.ndarray) and isinstance(new, Tensor | np.ndarray):
        if old.shape != new.shape:
            return "record"
        old, new = _as_array(old), _as_array(new)
        if old.dtype.kind == "f" and old.size > 1:
            scale = np.abs(np.nan_to_num(old)).max()
            return None if np.allclose(old, new, 0, _ALIKE * scale, equal_nan=True) else "record"
        return None if _bytes(old) == _bytes(new) else "record" if old.size > 1 else "number"
    if isinstance(old, Number | str | bytes) and isinstance(new, Number | str | bytes):
        return None if old == new else "number"
    return None if type(old) is type(new) else "record"
