"""How large rounding errors are."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FEW = 4  # rounding errors, which a few operations add up to
_HALF = 1e-4  # a coarser resolution is that of half precision or TF32
_SPARE_BITS = 2  # scores that leave as many bits of a type unused were not rounded to it


def precise(values: Tensor) -> Tensor:
    """At least single precision: our own arithmetic should add no error to a half model's."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


@functools.cache
def resolution(dtype: torch.dtype) -> float:
    """Relative rounding error. Libraries drop to single precision whatever they are given."""
    single = torch.finfo(torch.float32).eps
    return max(torch.finfo(dtype).eps, single) if dtype.is_floating_point else single


def is_coarse(step: float) -> bool:
    return step > _HALF


def evident_resolution(scores: Tensor) -> float:
    """That of their type, or of the half precision that they were cast from."""
    values = scores.detach().float().cpu().nan_to_num(0, 0, 0)
    for dtype in (torch.bfloat16, torch.float16):
        steps = torch.frexp(values).mantissa * 2 / resolution(dtype)
        if not steps.frac().any():
            is_used = (steps / 2**_SPARE_BITS).frac().any()  # unlike by votes or one-hot scores
            return max(resolution(scores.dtype), resolution(dtype) * bool(is_used))
    return resolution(scores.dtype)


def graph_nodes(scores: Tensor) -> Iterator[Any]:
    """Each node of the backward pass from these scores, once."""
    nodes, met = [scores.grad_fn], set()
    for node in nodes:
        if node is not None and node not in met:
            met.add(node)
            nodes += [each for each, _ in node.next_functions]
            yield node


def graph_resolution(scores: Tensor) -> float:
    """That of the coarsest type on the way to these scores, as far as their graph shows."""
    types = {scores.dtype}
    for node in graph_nodes(scores):
        if node.next_functions:  # a weight's own type says nothing of the arithmetic
            types |= {each.dtype for each in getattr(node, "_input_metadata", ())}
    return max(map(resolution, types))


def rounding(precision: torch.dtype | float, single: int = _FEW, half: int = _FEW) -> float:
    """So many rounding errors of a type or a resolution, as a share.

    Half precision has no room for as many as single.
    """
    step = precision if isinstance(precision, float) else resolution(precision)
    return step * (half if is_coarse(step) else single)


def largest_score(scores: Tensor) -> Tensor:
    """Of each row, in absolute value, shape (n,)."""
    return precise(scores).nan_to_num(0, 0, 0).abs().amax(1)


def rounding_noise(scores: Tensor, step: float | None = None, **errors: int) -> Tensor:
    """So many `rounding` errors of each row's largest score, by default those of its type."""
    return rounding(step or scores.dtype, **errors) * largest_score(scores)
