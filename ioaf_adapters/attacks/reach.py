"""Narrows a threat model to the perturbations that reach the model, before it is attacked."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core import Feed, Model, NoGradient, Threat, input_gradient, is_out_of_memory, precise
from ..core.tensors import row_numbers

_HALVINGS = 24
_TRIALS, _SAME = 4, 1e-4  # random perturbations; and a share of the change that they make
_COMPARED = 8  # samples


def as_attacked(model: Model, threat: Threat) -> Threat:
    if threat.feed is None:
        return threat
    if not threat.is_manipulated:
        return _uncast(model, threat, threat.feed) if threat.feed.dtype else threat
    rows = row_numbers(len(threat.clean))
    boxes = model.in_batches(
        lambda part: _effective_box(threat.select(rows[part], model.device)), len(rows)
    )
    low, high = (torch.cat(each).to(threat.clean) for each in zip(*boxes, strict=True))
    return replace(threat, low=low, high=high)


def _uncast(model: Model, threat: Threat, feed: Feed) -> Threat:
    """Integers have no gradient, so a model that takes the same values as floats gets floats."""
    floats, points = replace(threat, feed=replace(feed, casts=False)), threat.clean[:_COMPARED]
    scores = model.under(threat).scores(points)
    try:
        return floats if torch.equal(model.under(floats).scores(points), scores) else threat
    except Exception as error:  # in whatever words it refuses them
        if is_out_of_memory(error):
            raise
        return threat


def _effective_box(threat: Threat) -> tuple[Tensor, Tensor]:
    """Where a manipulation clips or only adds, the rest of the ball would waste the budget.

    Each guess at the box is kept only if clipping to it changes none of some random perturbations.
    """
    assert threat.feed is not None
    made, zero = threat.feed.input_at, threat.clean
    low, high = (zero + edge for edge in (threat.low, threat.high))
    unclipped = replace(threat.feed, low=-math.inf, high=math.inf).input_at(zero)
    if (outside := (precise(unclipped) - precise(made(zero))).abs().max()) > _SAME:
        raise ValueError(
            f"manipulation(x, 0) leaves the bounds by {outside:.3g}, and its results are clipped "
            "to them. Pass their real range, or None"
        )
    guesses = [
        partial(_by_gradient, made),
        *[partial(_by_value, made)] * (made(zero).shape == zero.shape),
    ]
    for guess in guesses:
        with suppress(NoGradient):
            if _changes_nothing(made, threat, box := (guess(low), guess(high))):
                return box
    one_sided = (zero, high), (low, zero)
    return next((it for it in one_sided if _changes_nothing(made, threat, it)), (low, high))


def _bisected(goes_on: Callable[[Tensor], Tensor], edge: Tensor) -> Tensor:
    """For each feature, the first value towards the edge at which it no longer `goes_on`."""
    inner, outer = edge.where(goes_on(edge), 0), edge
    for _ in range(_HALVINGS * (not torch.equal(inner, outer))):
        flags = goes_on(middle := (inner + outer) / 2)
        inner, outer = middle.where(flags, inner), outer.where(flags, middle)
    return outer * (inner != 0)


def _by_gradient(made: Callable[[Tensor], Tensor], edge: Tensor) -> Tensor:
    def weighed(points: Tensor) -> Tensor:
        return (inputs := precise(made(points))) * torch.rand_like(inputs).add(1)

    return _bisected(lambda points: input_gradient(weighed, points) != 0, edge)


def _by_value(made: Callable[[Tensor], Tensor], edge: Tensor) -> Tensor:
    """For a manipulation that takes each feature on its own, and may round it."""
    last = made(edge)
    return _bisected(lambda it: made(it) != last, edge)


def _changes_nothing(
    made: Callable[[Tensor], Tensor], threat: Threat, box: tuple[Tensor, Tensor]
) -> bool:
    clean = precise(made(threat.clean))
    for number in range(_TRIALS):
        shares = torch.rand_like(threat.clean) * 2 - 1
        points = torch.where(shares > 0, shares * threat.high, -shares * threat.low) / 2**number
        whole, clipped = precise(made(points)), precise(made(points.clamp(*box)))
        if not (whole - clipped).abs().max() <= _SAME * (whole - clean).abs().max():
            return False
    return True
