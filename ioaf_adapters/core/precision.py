"""Estimates how large rounding errors are, so that our tests do not take them for real effects.

The "resolution" of a type or a model is its relative rounding error, such as 1.2e-7 in single
precision. A resolution is "coarse" if it is that of half precision or TF32. A model may compute
more coarsely than the type of its scores shows, as it does under autocast.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FEW_ERRORS = 4  # A few operations add up to so many rounding errors.
_COARSE_ABOVE = 1e-4
_SPARE_BITS = 2  # Scores that leave so many bits of a type unused were not rounded to it.


def precise(values: Tensor) -> Tensor:
    """Return the values in at least single precision, so that our arithmetic adds no error."""
    if values.dtype in (torch.float32, torch.float64):
        return values
    return values.float()


@functools.cache
def resolution(dtype: torch.dtype) -> float:
    """Return a type's relative rounding error.

    It is never finer than single precision, to which libraries drop whatever they are given.
    """
    single = torch.finfo(torch.float32).eps
    if not dtype.is_floating_point:
        return single
    return max(torch.finfo(dtype).eps, single)


def is_coarse(step: float) -> bool:
    """Return whether this resolution is that of half precision or TF32."""
    return step > _COARSE_ABOVE


def evident_resolution(scores: Tensor) -> float:
    """Return the resolution of the scores' type, or of the half precision that they came from."""
    values = scores.detach().float().cpu().nan_to_num(0, 0, 0)
    for dtype in (torch.bfloat16, torch.float16):
        steps = torch.frexp(values).mantissa * 2 / resolution(dtype)
        if steps.frac().any():
            continue
        # Votes and one-hot scores fit any type, but leave its last bits unused.
        uses_last_bits = (steps / 2**_SPARE_BITS).frac().any()
        if uses_last_bits:
            return max(resolution(scores.dtype), resolution(dtype))
        break
    return resolution(scores.dtype)


def graph_nodes(scores: Tensor) -> Iterator[Any]:
    """Yield each node of the backward pass from these scores, once."""
    nodes = [scores.grad_fn]
    visited = set()
    for node in nodes:
        if node is not None and node not in visited:
            visited.add(node)
            nodes += [source for source, _ in node.next_functions]
            yield node


def graph_resolution(scores: Tensor) -> float:
    """Return the resolution of the coarsest type that the graph of these scores shows."""
    types = {scores.dtype}
    for node in graph_nodes(scores):
        if node.next_functions:  # A weight's own type says nothing of the arithmetic.
            types |= {metadata.dtype for metadata in getattr(node, "_input_metadata", ())}
    return max(map(resolution, types))


def rounding(
    precision: torch.dtype | float, single: int = _FEW_ERRORS, half: int = _FEW_ERRORS
) -> float:
    """Return the relative size of some rounding errors of a type or a resolution.

    Their number is `half` if it is coarse, and otherwise `single`. Half precision has no room for
    as many.
    """
    step = precision if isinstance(precision, float) else resolution(precision)
    errors = half if is_coarse(step) else single
    return step * errors


def largest_score(scores: Tensor) -> Tensor:
    """Return each row's largest finite score in absolute value, shape (n,)."""
    return precise(scores).nan_to_num(0, 0, 0).abs().amax(1)


def rounding_noise(
    scores: Tensor, step: float | None = None, *, single: int = _FEW_ERRORS, half: int = _FEW_ERRORS
) -> Tensor:
    """Return the size of some `rounding` errors of each row's largest score, shape (n,).

    `step` is the model's resolution, which by default is that of the scores' type.
    """
    return rounding(step or scores.dtype, single=single, half=half) * largest_score(scores)
