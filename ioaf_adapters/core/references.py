"""Holds what a model's output is judged against, where that is no class label.

A user's margin compares each output with a `y` of any kind: an enrolled embedding, a regression's
target, a list of boxes. A segmentation's outputs are compared with masks. Our attacks repeat,
reorder and drop samples, so `References` can select the same rows of such a `y`.

A `y` is one of these:

- a tensor, an array or a list, with an entry for each sample;
- a dictionary or a tuple of those, which is taken apart;
- None, if the margin needs nothing.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .tensors import as_tensor

ReferenceColumn = Tensor | list[Any]  # It has an entry for each sample.


def map_tensors(function: Callable[[Tensor], Any], values: Any) -> Any:
    """Apply the function to each tensor within these nested lists, tuples and dictionaries."""
    return tree_map(lambda value: function(value) if isinstance(value, Tensor) else value, values)


def copied(values: Any) -> Any:
    """Return nested values with a copy of each tensor, which is off the graph."""
    return map_tensors(lambda tensor: tensor.detach().clone(), values)


@dataclass(frozen=True, eq=False)
class References:
    """Holds the `y` of some samples, in which each array has become a tensor."""

    y: Any

    @classmethod
    def of(cls, y: Any, samples: int) -> "References":
        """Return a copy of the user's `y`, or raise a `ValueError` if it lacks some sample."""
        return cls(_read(y, samples))

    @classmethod
    def joined(cls, parts: Sequence["References"]) -> "References":
        """Return the references of several batches, one after the other."""
        return cls(_by_column(_concatenated, *(part.y for part in parts)))

    @property
    def columns(self) -> list[ReferenceColumn]:
        """These are the tensors and lists in `y` that have an entry for each sample."""
        columns: list[ReferenceColumn] = []
        _by_column(columns.append, self.y)
        return columns

    def select(self, samples: Tensor, device: torch.device | None = None) -> "References":
        """Return the references of some samples, which are given by their numbers or by a mask."""

        def part(column: ReferenceColumn) -> ReferenceColumn:
            if isinstance(column, Tensor):
                return column[samples.to(column.device)].to(device)
            numbers = torch.arange(len(column), device=samples.device)[samples]
            return [column[number] for number in numbers.tolist()]

        return References(_by_column(part, self.y))

    def can_join(self, other: "References") -> bool:
        """Return whether both are single tensors, with rows of the same shape."""
        if not isinstance(self.y, Tensor) or not isinstance(other.y, Tensor):
            return False
        return self.y.shape[1:] == other.y.shape[1:]

    def on(self, device: torch.device) -> Any:
        """Return `y` with its tensors on this device."""
        return map_tensors(lambda tensor: tensor.to(device), self.y)


def _read(y: Any, samples: int) -> Any:
    if y is None:
        return None
    if isinstance(y, Mapping):
        return {key: _read(part, samples) for key, part in y.items()}
    if _has_parts(y, samples):
        make = getattr(y, "_make", tuple)  # A named tuple keeps its names.
        return make(_read(part, samples) for part in y)
    if _length_of(y) != samples:
        given = f"has shape {tuple(y.shape)}" if hasattr(y, "shape") else f"is {y!r:.60}"
        raise ValueError(f"y {given}, and needs an entry for each of {samples} samples")
    if isinstance(y, Tensor):
        return y.detach().clone()
    if not _are_numbers(y):
        return copied(list(y))
    values = as_tensor(y)
    if values.is_floating_point():  # NumPy's default type is seldom the model's.
        return values.float()
    return values


def _length_of(values: Any) -> int | None:
    if isinstance(values, list | tuple) or getattr(values, "shape", None):
        return len(values)
    return None


def _has_parts(y: Any, samples: int) -> bool:
    """Return whether a tuple or a list holds several things that each cover all the samples."""
    if not isinstance(y, tuple | list) or (isinstance(y, list) and len(y) == samples):
        return False
    return bool(y) and all(_length_of(part) == samples for part in y)


def _are_numbers(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(isinstance(value, numbers.Real) for value in values)
    return np.asarray(values).dtype.kind in "bfiu"


def _by_column(function: Callable[..., Any], *ys: Any) -> Any:
    """Call the function on the corresponding columns of these `ys`, and keep their structure."""
    first = ys[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: _by_column(function, *(y[key] for y in ys)) for key in first}
    if isinstance(first, tuple):
        make = getattr(first, "_make", tuple)
        return make(_by_column(function, *parts) for parts in zip(*ys, strict=True))
    return function(*ys)


def _concatenated(*columns: Any) -> ReferenceColumn:
    if isinstance(columns[0], Tensor):
        return torch.cat([column.to(columns[-1].device) for column in columns])
    return [entry for column in columns for entry in column]
