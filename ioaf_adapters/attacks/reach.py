"""Narrows a threat model to the perturbations that reach the model, before it is attacked.

A user's `manipulation(x, delta)` may clip its result, or only ever add. An attack that does not
know this wastes its budget on parts of the ball that change nothing. So we guess the box outside
which `delta` has no further effect, and keep a guess only if random perturbations confirm it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..core import Feed, Model, NoGradient, Threat, input_gradient, is_out_of_memory, precise
from ..core.tensors import row_numbers

_InputAt = Callable[[Tensor], Tensor]
"""Maps perturbations to the inputs that the model gets for them."""

_Box = tuple[Tensor, Tensor]

_HALVINGS = 24
_RANDOM_PERTURBATIONS = 4
_NEGLIGIBLE = 1e-4  # as a share of the change that a perturbation makes
_COMPARED_SAMPLES = 8


def as_attacked(model: Model, threat: Threat) -> Threat:
    """Return the threat model in the form that our attacks do best in."""
    feed = threat.feed
    if feed is None:
        return threat
    if not threat.is_manipulated:
        return _without_cast(model, threat, feed) if feed.dtype else threat
    rows = row_numbers(len(threat.clean))
    boxes = model.in_batches(
        lambda part: _effective_box(threat.select(rows[part], model.device)), len(rows)
    )
    lows, highs = zip(*boxes, strict=True)
    low = torch.cat(lows).to(threat.clean)
    high = torch.cat(highs).to(threat.clean)
    return replace(threat, low=low, high=high)


def _without_cast(model: Model, threat: Threat, feed: Feed) -> Threat:
    """Integers have no gradient, so a model that takes the same values as floats gets floats."""
    with_floats = replace(threat, feed=replace(feed, casts=False))
    points = threat.clean[:_COMPARED_SAMPLES]
    scores = model.under(threat).scores(points)
    try:
        takes_floats = torch.equal(model.under(with_floats).scores(points), scores)
    except Exception as error:  # A model may refuse floats with any error.
        if is_out_of_memory(error):
            raise
        return threat
    return with_floats if takes_floats else threat


def _effective_box(threat: Threat) -> _Box:
    """Return the lowest and the highest perturbation that still matter, for each feature."""
    assert threat.feed is not None
    input_at = threat.feed.input_at
    zero = threat.clean  # Under a manipulation, the points are the perturbations.
    low = zero + threat.low
    high = zero + threat.high
    unclipped = replace(threat.feed, low=-math.inf, high=math.inf).input_at(zero)
    excess = (precise(unclipped) - precise(input_at(zero))).abs().max()
    if excess > _NEGLIGIBLE:
        raise ValueError(
            f"manipulation(x, 0) leaves the bounds by {excess:.3g}, and its results are clipped "
            "to them. Pass their real range, or None"
        )
    guesses = [_edge_by_gradient]
    if input_at(zero).shape == zero.shape:
        guesses.append(_edge_by_value)
    for guess in guesses:
        with suppress(NoGradient):
            box = guess(input_at, low), guess(input_at, high)
            if _clipping_changes_nothing(input_at, threat, box):
                return box
    for one_sided in ((zero, high), (low, zero)):
        if _clipping_changes_nothing(input_at, threat, one_sided):
            return one_sided
    return low, high


def _bisect(has_effect: Callable[[Tensor], Tensor], edge: Tensor) -> Tensor:
    """Return, for each feature, the first value from zero to the edge with no further effect."""
    inner = edge.where(has_effect(edge), 0)
    outer = edge
    if not torch.equal(inner, outer):
        for _ in range(_HALVINGS):
            middle = (inner + outer) / 2
            matters = has_effect(middle)
            inner = middle.where(matters, inner)
            outer = outer.where(matters, middle)
    return outer * (inner != 0)


def _edge_by_gradient(input_at: _InputAt, edge: Tensor) -> Tensor:
    """Guess that a feature has no further effect once its gradient is zero."""

    def randomly_weighted(points: Tensor) -> Tensor:
        inputs = precise(input_at(points))
        return inputs * torch.rand_like(inputs).add(1)

    return _bisect(lambda points: input_gradient(randomly_weighted, points) != 0, edge)


def _edge_by_value(input_at: _InputAt, edge: Tensor) -> Tensor:
    """Guess for a manipulation that takes each feature on its own, and may round it."""
    at_edge = input_at(edge)
    return _bisect(lambda points: input_at(points) != at_edge, edge)


def _clipping_changes_nothing(input_at: _InputAt, threat: Threat, box: _Box) -> bool:
    """Test the box on random perturbations of several sizes."""
    unperturbed = precise(input_at(threat.clean))
    for number in range(_RANDOM_PERTURBATIONS):
        shares = torch.rand_like(threat.clean) * 2 - 1
        points = torch.where(shares > 0, shares * threat.high, -shares * threat.low) / 2**number
        whole = precise(input_at(points))
        clipped = precise(input_at(points.clamp(*box)))
        if not (whole - clipped).abs().max() <= _NEGLIGIBLE * (whole - unperturbed).abs().max():
            return False
    return True
