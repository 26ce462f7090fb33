"""Provides small operations on batches, whose first dimension is the sample.

Some of them replace a PyTorch function that is inexact on large images, needs much memory on a
whole test set, or has no deterministic form on CUDA. "The host" is the CPU.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .precision import precise

# Every tensor that we make names its device, since the program may have changed the default.
CPU = torch.device("cpu")
_SHORT_ROW = 1024  # On so many features, `vector_norm` is within 1e-5.
_ROUND_TRIP = 2e-6  # A normalisation and its inverse err by this share of the largest value.
_CHUNKED_BEYOND = 2**19  # A batch with more elements is worked on in parts.
_CHUNKS = 16


def row_numbers(count: int) -> Tensor:
    """Return the numbers from 0 up to `count` on the host, whatever the default device is."""
    return torch.arange(count, device=CPU)


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return each tensor once, in order. Two that merely have equal values both stay."""
    return list({id(tensor): tensor for tensor in tensors}.values())


def chunks(batch: Tensor) -> list[slice]:
    """Split a large batch's rows into a few parts, so that temporaries stay small."""
    rows = batch.shape[0]
    size = rows
    if batch.numel() > _CHUNKED_BEYOND:
        size = math.ceil(rows / _CHUNKS)
    return [slice(start, start + size) for start in range(0, rows, max(size, 1))]


def rowwise(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Return `function(*batches)`. On the host, where whole test sets are, work in `chunks`."""
    if batches[0].numel() <= _CHUNKED_BEYOND or batches[0].device != CPU:
        return function(*batches)
    results = []
    for part in chunks(batches[0]):
        results.append(function(*(batch[part] for batch in batches)))
    return torch.cat(results)


def as_tensor(values: Any) -> Tensor:
    """Return a tensor off the graph. An array is copied: it may be read-only or reversed."""
    if isinstance(values, Tensor):
        return values.detach()
    array = np.array(values)
    if array.dtype.name == "bfloat16":  # TensorFlow and JAX add this type to NumPy.
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def as_array(values: Tensor) -> np.ndarray:
    """Return a copy of a tensor as an array. NumPy has no bfloat16, so that becomes float32."""
    dtype = torch.float32 if values.dtype == torch.bfloat16 else values.dtype
    return values.detach().to(CPU, dtype, copy=True).numpy()


def on_host(values: Tensor) -> np.ndarray:
    """Return the values as an array, which waits for their device.

    On a few numbers per sample, NumPy then starts faster than PyTorch, and needs no further wait.
    """
    return values.cpu().numpy()


def beside(values: np.ndarray, other: Tensor) -> Tensor:
    """Return an array as a tensor on the device of the other tensor. This undoes `on_host`."""
    return torch.from_numpy(values).to(other.device)


def flat(points: Tensor) -> Tensor:
    """Reshape (n, ...) to (n, features)."""
    if points.ndim == 2:
        return points
    return points.reshape(points.shape[0], -1)


def in_rows_of(values: Tensor, sample_shape: torch.Size) -> Tensor:
    """Return the values as a batch whose rows have this shape. That may be the same tensor."""
    if values.ndim and values.shape[1:] == sample_shape:
        return values
    return values.reshape(-1, *sample_shape)


def first_rows(batch: Tensor, count: int) -> Tensor:
    """Return at most so many rows. A batch that has no more is returned as it is."""
    if batch.shape[0] <= count:
        return batch
    return batch[:count]


def per_row(values: Tensor, points: Tensor) -> Tensor:
    """Reshape (n,) to (n, 1, ...), which broadcasts against `points`."""
    return values.to(points.device).reshape(-1, *[1] * (points.ndim - 1))


def finite_rows(points: Tensor) -> Tensor:
    """Return whether each row is free of NaN and infinity, shape (n,)."""
    return rowwise(lambda part: flat(part).isfinite().all(1), points)


def extremes(values: Tensor) -> tuple[float, float]:
    """Return the lowest and the highest value, which are NaN if any value is."""
    return values.min().item(), values.max().item()


def largest_gap(first: Tensor, second: Tensor) -> float:
    """Return the largest absolute difference of two values in the same position, or NaN."""
    return (first - second).abs_().max().item()


def is_same(first: Tensor, second: Tensor) -> bool:
    """Return whether the tensors are equal, but for a normalisation that was done and undone."""
    if first.shape != second.shape:
        return False
    gap = largest_gap(first, second.to(first))
    return gap == 0 or gap <= _ROUND_TRIP * second.abs().max().item()


def changed_rows(points: Tensor, before: Tensor) -> Tensor:
    """Return whether each row differs, shape (n,). NaN equals NaN."""

    def changed(new: Tensor, old: Tensor) -> Tensor:
        return flat((new != old) & ~(new.isnan() & old.isnan())).any(1)

    return rowwise(changed, points, before)


def count_changed_rows(points: Tensor, before: Tensor) -> int:
    """Return the number of `changed_rows`. It is quick if there are none."""
    if torch.equal(points, before):
        return 0
    return int(changed_rows(points, before).sum())


def norms(rows: Tensor, p: float) -> Tensor:
    """Return the Lp norms along the last axis.

    `vector_norm` adds in order, and is 0.1% off on a large image, so long rows do without it.
    """
    if p in (1, 2) and rows.shape[-1] > _SHORT_ROW:
        if p == 1:
            return rows.abs().sum(-1)
        return rows.square().sum(-1).sqrt()
    lengths: Tensor = torch.linalg.vector_norm(rows, p, dim=-1)
    return lengths


def euclidean(points: Tensor) -> Tensor:
    """Return each row's L2 norm, shape (n,), even where the squares would underflow."""
    rows = flat(precise(points))
    scale = rows.abs().amax(1, keepdim=True)
    return scale[:, 0] * norms(rows / scale.where(scale > 0, 1), 2)


def normalised(points: Tensor) -> Tensor:
    """Return each row at length one in L2, or NaN where it is zero."""
    rows = precise(points) / per_row(flat(points).abs().amax(1), points)
    return rows / per_row(euclidean(rows), rows)


def lower_median(values: Tensor, dim: int) -> Tensor:
    """Return the lower median along a dimension, ignoring NaN.

    On CUDA, `torch.median` along a dimension has no deterministic form.
    """
    middle = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return values.sort(dim).values.gather(dim, middle).squeeze(dim)


def running_sum(rows: Tensor) -> Tensor:
    """Return the cumulative sum along each row."""
    if torch.are_deterministic_algorithms_enabled():  # Older releases then refuse it on CUDA.
        return rows.cpu().cumsum(1).to(rows.device)
    return rows.cumsum(1)


def largest(rows: Tensor, counts: Tensor | int, most: float) -> Tensor:
    """Flag the largest values of each row, at most `counts` of them, which has shape (n, 1).

    `most` is the largest of the counts, which we could not read without waiting for their device.
    """
    order = rows.topk(int(min(most, rows.shape[1]))).indices
    wanted = torch.arange(1, order.shape[1] + 1, device=rows.device) <= counts
    return torch.zeros_like(rows, dtype=torch.bool).scatter(1, order, wanted.expand_as(order))


def nearest_rows(points: Tensor, among: Tensor) -> Tensor:
    """Return for each point the number of the nearest row of `among` in L2."""
    return torch.cdist(flat(precise(points)), flat(precise(among))).argmin(1)
