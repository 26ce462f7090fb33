"""Copies a model's state before our queries, and puts it back after them.

The state is put back *in place*: each list, tensor and array is the same object as before, and has
its old contents. So an optimiser that holds the model's parameters, or a graph that still awaits
its backward pass, cannot tell that we were there. `Selection` says what to copy.

A snapshot also tells whether and how the model has changed. That is how we learn that a model is
stateful, as one with test-time adaptation is.
"""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..frameworks import variables
from ..frameworks.streams import may_be_key
from ..walker.kinds import cached_by_class, kind_of
from ..walker.slots import ABSENT, Slot
from .saved_values import ChangeKind, SavedGradient, SavedTensor, SavedVariable
from .selection import Selection

Changes = dict[str, ChangeKind]
"""How each object has changed, by the attribute or variable name that led to it."""

# We set these attributes ourselves between queries, as the libraries do.
_OUR_SETTINGS = frozenset({"training", "forward", "_replicate_for_data_parallel"})
_ON_DEVICE_BYTES = 2**28  # Further copies go to the host.
_PIECE = 2**16  # A larger array is compared in pieces of so many elements.
_SAMPLED_ELEMENTS = 256  # We compare so many of an array that was too large to copy.
# A kernel that is not deterministic repeats its results to within this share of the largest value.
_TOLERANCE = 1e-3


class Snapshot:
    """A copy of what a `Selection` has chosen."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._replaced: set[int] = set()  # These are the ids of what a query took out of its slot.
        self._is_rewound = False
        self._namespaces = [(owner, _bindings(owner)) for owner in selection.namespaces]
        self._copy_plain_state()
        self._tensors: list[SavedTensor] = []
        size = 0
        for name, tensor in selection.tensors:
            if tensor.layout == torch.strided:
                size += tensor.nbytes
            self._tensors.append(SavedTensor(name, tensor, on_host=size > _ON_DEVICE_BYTES))
        self._variables = [SavedVariable(variable) for variable in selection.variables]
        self._gradients = [SavedGradient(tensor) for _, tensor in selection.all_tensors]

    def _copy_plain_state(self) -> None:
        """Copy all but the tensors. Each entry has a name, the object, and what it held."""
        selection = self._selection
        self._containers = [(name, item, _items(item)) for name, item in selection.containers]
        self._slots = [(name, slot, slot.get()) for name, slot in selection.slots]
        self._arrays = [(name, item, _copied(item)) for name, item in selection.arrays]
        self._too_large = [(name, item, _summary(item)) for name, item in selection.too_large]

    def retake(self) -> None:
        """Copy the state anew, after the program has changed it, but without our own settings."""
        for owner, saved in self._namespaces:
            settings = {key: saved[key] for key in _OUR_SETTINGS if key in saved}
            current = _bindings(owner)
            saved.clear()
            for key, value in current.items():
                if key in settings:
                    saved[key] = settings[key]
                elif key not in _OUR_SETTINGS:
                    saved[key] = value
        self._copy_plain_state()
        for tensor in self._tensors:
            tensor.copy_values()
        for variable in self._variables:
            variable.copy_values()

    def missed(self) -> list[tuple[str, Any]]:
        """Return what was too large to copy and has changed all the same, with its names."""
        return [(name, item) for name, item, before in self._too_large if _summary(item) != before]

    @property
    def written(self) -> list[Tensor]:
        """The tensors that were overwritten or replaced, and had to be put back."""
        return [
            saved.tensor
            for saved in self._tensors
            if saved.was_written or id(saved.tensor) in self._replaced
        ]

    def drop_gradients(self) -> None:
        """Take the gradients off the tensors, or a backward pass of ours would add to them."""
        for gradient in self._gradients:
            gradient.drop()

    def has_changed(self) -> bool:
        """Return whether anything that we have copied is different now."""
        return (
            any(name not in _OUR_SETTINGS for name, _, _ in self._rebound())
            or any(not _has_items(container, saved) for _, container, saved in self._containers)
            or any(not _has_bytes(array, saved) for _, array, saved in self._arrays)
            or any(tensor.was_touched() for tensor in self._tensors)
            or any(variable.has_other_values() for variable in self._variables)
        )

    def changes(self) -> Changes:
        """Return what holds other values now. A scratch value that was computed again does not."""
        pairs = [(name, old, slot.get()) for name, slot, old in self._rebound()]
        pairs += [(name, old, _items(container)) for name, container, old in self._containers]
        pairs += [(name, old, _copied(array)) for name, array, old in self._arrays]
        changes: Changes = {}
        for name, old, new in pairs:
            kind = None if name in _OUR_SETTINGS else _difference(old, new)
            if kind:
                changes[name] = kind
        for saved in self._tensors:
            if saved.has_other_values():
                changes[saved.name] = saved.kind_of_change
        for variable in self._variables:
            if variable.has_other_values():
                changes[variables.name_of(variable.variable)] = variable.kind_of_change
        return changes

    def rewind(self, thoroughly: bool = False) -> None:
        """Put back what queries have changed, and leave our own settings for the next query.

        From the second time on we compare the values only of tensors that are small or were
        written before, unless we are asked to do it `thoroughly`.
        """
        self._put_back(kept=_OUR_SETTINGS, quickly=self._is_rewound and not thoroughly)
        self._is_rewound = True
        self.drop_gradients()

    def restore(self) -> None:
        """Put everything back for the program, with the gradients."""
        self._put_back(kept=frozenset(), quickly=False)
        for gradient in self._gradients:
            gradient.restore()

    def _rebound(self) -> Iterator[tuple[str, Slot, Any]]:
        """Yield each name that we have bound to another object, with its slot and its old value."""
        for owner, saved in self._namespaces:
            current = _bindings(owner)
            if len(current) == len(saved) and all(
                map(operator.is_, current.values(), saved.values())
            ):
                continue
            for key in [*saved, *(current.keys() - saved.keys())]:
                old = saved.get(key, ABSENT)
                is_ours = key in _OUR_SETTINGS or self._selection.restores_attribute(owner, key)
                if is_ours and current.get(key, ABSENT) is not old:
                    yield key, Slot(owner, key), old
        for name, slot, old in self._slots:
            if slot.get() is not old:
                yield name, slot, old

    def _put_back(self, kept: frozenset[str], quickly: bool) -> None:
        for name, slot, old in list(self._rebound()):
            if name not in kept:
                self._replaced.add(id(old))
                slot.set(old)
        for _, container, items in self._containers:
            if not _has_items(container, items):
                _refill(container, items)
        for _, array, values in self._arrays:
            if not _has_bytes(array, values):
                _overwrite(array, values)
        for tensor in self._tensors:
            tensor.restore_values(quickly)
        for variable in self._variables:
            variable.restore_values(quickly)


def _bindings(owner: Any) -> dict[str, Any]:
    """Return a copy of a dictionary or of a class's attributes, which other threads may change."""
    if isinstance(owner, dict):
        return dict(owner)
    bindings: dict[str, Any] = vars(owner).copy()
    return bindings


@cached_by_class
def _builtin_base(cls: type) -> Any:
    """Return the class whose methods we use, since those of a subclass may have side effects."""
    bases = (OrderedDict, dict, list, deque, set)
    return next(base for base in bases if issubclass(cls, base))


def _items(container: Any) -> list[Any]:
    """Return a container's items. Those of a dictionary are all its keys, then all its values."""
    base = _builtin_base(type(container))
    items = list(base.__iter__(container))
    if issubclass(base, dict):
        items += base.values(container)
    return items


def _has_items(container: Any, saved: list[Any]) -> bool:
    """Return whether the container holds the very objects that `_items` gave earlier."""
    items = _items(container)
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


def _refill(container: Any, items: list[Any]) -> None:
    base = _builtin_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        base.update(container, items)
    else:
        base.extend(container, items)


def _view(array: Any) -> Any:
    """Return NumPy's array itself, or a view of any other bare memory."""
    return array if isinstance(array, np.ndarray) else memoryview(array)


def _copied(array: Any) -> np.ndarray:
    return np.array(_view(array))


def _bytes(array: Any) -> bytes:
    return _view(array).tobytes()


def _has_bytes(array: Any, saved: np.ndarray) -> bool:
    """Return whether the array equals its copy. A large one is compared piece by piece."""
    if not isinstance(array, np.ndarray) or array.size <= _PIECE or array.shape != saved.shape:
        return _bytes(array) == _bytes(saved)
    rows = max(1, _PIECE * len(array) // array.size)
    pieces = (slice(start, start + rows) for start in range(0, len(array), rows))
    return all(_bytes(array[piece]) == _bytes(saved[piece]) for piece in pieces)


def _overwrite(array: Any, saved: np.ndarray) -> None:
    if hasattr(array, "extend"):  # A `bytearray` or an `array.array` may have grown.
        del array[:]
        array.extend(saved.tolist())
    else:
        np.asarray(_view(array))[...] = saved


def _summary(item: Any) -> Any:
    """Return a value that shows most writes to a large object, at no cost."""
    if isinstance(item, Tensor):
        return None if item.is_inference() else item._version
    if isinstance(item, np.ndarray):
        return item.flat[:: item.size // _SAMPLED_ELEMENTS + 1].tobytes()
    return len(item)


def _difference(old: Any, new: Any) -> ChangeKind | None:
    """Return how a value has changed, or None if the new one is as good as the old."""
    if old is new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        return _difference_of_items(_items(old), _items(new))
    if isinstance(old, list | tuple | deque) and isinstance(new, list | tuple | deque):
        return _difference_of_items(old, new)
    if kind_of(type(old)) == kind_of(type(new)) == "constant":
        return None if may_be_key(old) else _difference(np.asarray(old), np.asarray(new))
    if isinstance(old, Tensor | np.ndarray) and isinstance(new, Tensor | np.ndarray):
        if old.shape != new.shape:
            return "record"
        return _difference_of_arrays(_as_array(old), _as_array(new))
    if isinstance(old, Number | str | bytes) and isinstance(new, Number | str | bytes):
        return None if old == new else "number"
    return None if type(old) is type(new) else "record"


def _difference_of_items(old: Any, new: Any) -> ChangeKind | None:
    if len(old) != len(new):
        return "record"
    kinds = set(map(_difference, old, new))
    if "record" in kinds:
        return "record"
    return "number" if "number" in kinds else None


def _difference_of_arrays(old: np.ndarray, new: np.ndarray) -> ChangeKind | None:
    if old.dtype.kind == "f" and old.size > 1:
        scale = np.abs(np.nan_to_num(old)).max()
        is_same = np.allclose(old, new, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
    else:
        is_same = _bytes(old) == _bytes(new)
    if is_same:
        return None
    return "record" if old.size > 1 else "number"


def _as_array(values: Tensor | np.ndarray) -> np.ndarray:
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu().to_dense()
    if values.is_floating_point():
        values = values.float()  # NumPy has no bfloat16.
    return values.numpy()
