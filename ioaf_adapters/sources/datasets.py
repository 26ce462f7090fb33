"""Samples that a function of the user's returns: a pair of arrays, a Dataset or a DataLoader.

A DataLoader is read through its Dataset, in the Dataset's order, so that shuffling changes nothing.
What can only be iterated over, such as a `tf.data.Dataset`, is read once and kept in memory.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from .arrays import Arrays
from .errors import SourceError, explained
from .functions import object_named
from .images import is_image
from .seeding import seeded, seeded_loading
from .stores import Store, keys_among, tensor_of

_ENDLESS = -1  # This is `tf.data.INFINITE_CARDINALITY`.


def from_function(text: str, keys: Sequence[str] | None) -> Store:
    """Return the samples that `file.py:function` or `module:function` returns."""
    with seeded_loading():
        data = object_named(text)
        if callable(data):
            with explained(f"{text} was called with no arguments to get the data, and failed"):
                data = data()
        with explained(f"the data of {text} cannot be read"):
            return _store_of(data, keys, text)


def _store_of(data: Any, keys: Sequence[str] | None, owner: str) -> Store:
    if isinstance(data, Mapping) or _is_pair_of_arrays(data):
        x, y = _pair_in(data, keys, owner)
        if isinstance(x, list):  # Its inputs may differ in size.
            return _Items(list(zip(x, y, strict=True)), keys, owner)
        return Arrays(_as_array(x), _as_array(y), owner)
    if isinstance(data, DataLoader):
        return _from_loader(data, keys, owner)
    if hasattr(data, "as_numpy_iterator"):
        return _from_tensorflow(data, keys, owner)
    if hasattr(data, "shape") or isinstance(data, str) or not _has_samples(data):
        raise SourceError(
            f"{owner} gave a {type(data).__name__}: return (x, y), a Dataset or a DataLoader"
        )
    if _has_positions(data):
        return _Items(data, keys, owner)
    return _Items(list(data), keys, owner)


def _from_loader(loader: DataLoader[Any], keys: Sequence[str] | None, owner: str) -> Store:
    dataset: Any = loader.dataset
    if not _has_positions(dataset) or loader.batch_sampler is None:
        return _from_batches((_pair_in(batch, keys, owner) for batch in loader), owner)
    if isinstance(loader.sampler, DistributedSampler):  # We divide the samples among the ranks.
        indices = list(range(len(dataset)))
    elif loader.batch_size is None:
        indices = [int(index) for batch in loader.batch_sampler for index in batch]
    else:
        indices = [int(index) for index in loader.sampler]
    collate = None if loader.collate_fn is default_collate else loader.collate_fn
    return _Items(torch.utils.data.Subset(dataset, sorted(indices)), keys, owner, collate)


def _from_tensorflow(dataset: Any, keys: Sequence[str] | None, owner: str) -> Store:
    """Return the samples of a `tf.data.Dataset`, whose elements may be samples or batches."""
    if dataset.cardinality() == _ENDLESS:
        raise SourceError(f"the data of {owner} never ends: leave its repeat() out")
    pairs = [_pair_in(element, keys, owner) for element in dataset.as_numpy_iterator()]
    are_batches = all(np.ndim(x) > 1 and np.shape(x)[:1] == np.shape(y)[:1] for x, y in pairs)
    return _from_batches(pairs, owner) if are_batches else _Items(pairs, None, owner)


def _from_batches(batches: Iterable[Sequence[Any]], owner: str) -> Store:
    samples: list[tuple[Tensor, Tensor]] = []
    for x, y in batches:
        samples += zip(tensor_of(x, "the inputs"), tensor_of(y, "the labels"), strict=True)
    return _Items(samples, None, owner)


class _Items(Store):
    """A Dataset or a list, whose items are pairs or dicts. `collate` makes a batch of items."""

    def __init__(
        self,
        items: Any,
        keys: Sequence[str] | None,
        owner: str,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self._items = items
        self._keys = keys
        self._owner = owner
        self._collate = collate

    def __len__(self) -> int:
        return len(self._items)

    def read(self, positions: Sequence[int]) -> tuple[list[Any], Tensor]:
        inputs, labels = zip(*map(self._sample, positions), strict=True)
        with explained(f"the labels of {self._owner} do not form one array"):
            return list(inputs), torch.stack(labels)

    def _sample(self, position: int) -> tuple[Any, Tensor]:
        with explained(f"sample {position} of {self._owner} cannot be read"), seeded(position):
            item = self._items[position]
            if self._collate is None:
                x, y = _pair_in(item, self._keys, f"a sample of {self._owner}")
            else:
                batch = _pair_in(self._collate([item]), self._keys, f"a batch of {self._owner}")
                x, y = (values[0] for values in batch)
            if not is_image(x):
                x = tensor_of(x, "the inputs")
            return x, tensor_of(y, "the labels")


def _pair_in(item: Any, keys: Sequence[str] | None, owner: str) -> list[Any]:
    """Return the input and the label in a dict, or the first two parts of a tuple."""
    if isinstance(item, Mapping):
        return [item[key] for key in keys_among(item, keys, owner)]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise SourceError(f"{owner} is a {type(item).__name__}, and not an input with its label")
    return list(item[:2])


def _is_pair_of_arrays(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return hasattr(data[0], "shape") or (isinstance(data, tuple) and isinstance(data[0], list))


def _as_array(values: Any) -> Any:
    return values if isinstance(values, Tensor) else np.asarray(values)


def _has_samples(data: Any) -> bool:
    return isinstance(data, Iterable) or _has_positions(data)


def _has_positions(data: Any) -> bool:
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return is_indexed and not isinstance(data, IterableDataset)
