"""Measures the loss landscape of a surrogate: what an attack must know before it descends there.

That is whether there is a gradient at all, whether a clamp kills it at the edge of the box, how the
logits have to be scaled, whether the ReLUs can be softened, and how noisy the gradient is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ...core import (
    Goal,
    NoGradient,
    current_isolation,
    flat,
    input_gradient,
    is_out_of_memory,
    is_usable,
    losses,
)
from ..descent import SMALL_START
from ..problem import Batch, Problem
from ..steps import gain_of_step
from ..surrogate import Surrogate

T = TypeVar("T")

COMPARED_SAMPLES = 2  # on which two gradients are told apart

# The following numbers were set on the zoo's nine defences (benchmarks/tables.py).
# Behind a clamp, at least this share of the features at the box's edge has no gradient.
_DEAD_SHARE = 0.4
# At least this share of those has one just inside the box. Dead ReLUs keep it far from one.
_REVIVED_SHARE = 0.1
# A median gap between the top two logits above the first number is scaled down to the second.
_SATURATING_GAP = 30
_COOLED_GAP = 8
# One below the first number is scaled up to the second.
_FLAT_GAP = 1.5
_SHARPENED_GAP = 4

_SIGNAL_TO_NOISE = 4  # that the mean of a random model's gradients should reach
_MOST_DRAWS = 8
_OUTCOME_PASSES = 16


@dataclass(frozen=True)
class Landscape:
    """A surrogate, with what we have measured of it.

    `temperature` divides the logits, so that cross-entropy sees more than one rival class.
    `softens` says that we can change the backward pass of its ReLUs.
    """

    surrogate: Surrogate
    has_gradients: bool
    temperature: float
    softens: bool = False

    def on(self, problem: Problem) -> "Landscape":
        """Return the same landscape for another problem on the same model."""
        known = self.surrogate
        surrogate = Surrogate(problem, known.changes, known.inline, inset=known.inset)
        return replace(self, surrogate=surrogate)


def measure_landscape(surrogate: Surrogate, batch: Batch) -> Landscape:
    """Measure all but `softens`. The result's surrogate is `inset` if the model clamps."""
    temperature = _temperature(surrogate, batch)
    measured = surrogate
    if _is_clamped(surrogate, batch):
        measured = Surrogate(surrogate.problem, surrogate.changes, surrogate.inline, inset=True)
    return Landscape(measured, has_gradients(surrogate, batch), temperature)


def landscape_on(surrogate: Surrogate, rows: Tensor) -> Landscape:
    """Return `measure_landscape` on as many of these rows as fit in a batch."""
    return surrogate.problem.on_one_batch(partial(measure_landscape, surrogate), rows)


def has_gradients(surrogate: Surrogate, batch: Batch) -> bool:
    """Return whether most samples have a finite gradient that is not zero."""
    share_of_eps = SMALL_START
    if batch.threat.is_manipulated:
        share_of_eps = 1  # A manipulation may do nothing near zero.
    gradient = _gradient_or_zero(surrogate, batch, batch.threat.random_point(share_of_eps))
    return bool(is_usable(gradient).float().mean() > 0.5)


def with_softening(landscape: Landscape, *, unless_same: bool = True) -> Landscape:
    """Return the landscape with `softens` set, if the model has a gradient under soft ReLUs.

    With `unless_same`, a further pass tests that this gradient differs from the exact one.
    """
    if not landscape.has_gradients:
        return landscape
    surrogate = landscape.surrogate
    problem = surrogate.problem

    def softening_matters(batch: Batch) -> bool:
        points = point_near_input(batch)
        soft = comparable_gradient(surrogate, batch, points, softness=1)
        if soft is None or not unless_same:
            return soft is not None
        exact = comparable_gradient(surrogate, batch, points)
        return exact is None or not torch.equal(exact, soft)

    softens = problem.on_one_batch(softening_matters, problem.all_rows[:COMPARED_SAMPLES])
    return replace(landscape, softens=softens)


def draws_needed(surrogate: Surrogate, rows: Tensor) -> int:
    """Return how many gradients a step should average, by how far two of them disagree."""
    if not surrogate.problem.random:
        return 1

    def draws_for(batch: Batch) -> int:
        points = batch.threat.inset(batch.threat.random_point())
        first = flat(_gradient(surrogate, batch, points)).float()
        second = flat(_gradient(surrogate, batch, points)).float()
        cosine = float(cosines(first, second).nan_to_num(0).mean())
        noise_to_signal = (1 - cosine) / max(cosine, 1e-3)  # as a ratio of powers
        return min(_MOST_DRAWS, max(1, round(_SIGNAL_TO_NOISE * noise_to_signal)))

    return surrogate.problem.on_one_batch(draws_for, rows)


def has_few_outcomes(surrogate: Surrogate, rows: Tensor) -> bool:
    """Return whether a random model picks among a few functions, so that its scores repeat."""

    def repeats_on(batch: Batch) -> bool:
        passes = torch.stack([surrogate.clean_scores(batch) for _ in range(_OUTCOME_PASSES)])
        return all(2 * len(scores.unique(dim=0)) <= len(scores) for scores in passes.unbind(1))

    problem = surrogate.problem
    return problem.random and problem.on_one_batch(repeats_on, rows[:COMPARED_SAMPLES])


def steps_to_boundary(surrogate: Surrogate, batch: Batch, points: Tensor) -> Tensor:
    """Return how many steps of eps each point is from a success, to first order, shape (n,).

    Unlike the margin, this tells near samples from far ones where the scores saturate.
    """
    margins = []

    def margin_at(points: Tensor) -> Tensor:
        margins.append(losses.logit_margin(surrogate.on(batch)(points)[0], batch.goal))
        return margins[-1]

    try:
        gain = gain_of_step(input_gradient(margin_at, points), batch.threat)
    except NoGradient:
        return torch.full((len(points),), math.inf, device=points.device)
    return (margins[-1].detach() / gain).nan_to_num(math.inf, math.inf, -math.inf)


def comparable_gradient(
    surrogate: Surrogate, batch: Batch, points: Tensor, softness: float = 0.0
) -> Tensor | None:
    """Return the gradient on the same random draws each time, with shape (n, features).

    The result is None if the model refuses this surrogate, or if no row's gradient is usable.
    """
    with current_isolation().same_draws():
        gradient = unless_refused(partial(_gradient, surrogate, batch, points, softness))
    if gradient is None or not is_usable(gradient).any():
        return None
    return flat(gradient).float()


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between each pair of rows, however short they are."""
    return torch.cosine_similarity(first, second, eps=1e-30)


def point_near_input(batch: Batch) -> Tensor:
    """Return a random point close to each input, and just inside the box."""
    return batch.threat.inset(batch.threat.random_point(SMALL_START))


def unless_refused(work: Callable[[], T]) -> T | None:
    """Return `work()`, or None if it raises. A model may refuse what we try with any error."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _gradient(surrogate: Surrogate, batch: Batch, points: Tensor, softness: float = 0.0) -> Tensor:
    def loss(points: Tensor) -> Tensor:
        scores = surrogate.on(batch)(points, softness)[0]
        return losses.log_odds(scores, batch.goal)

    return input_gradient(loss, points)


def _gradient_or_zero(surrogate: Surrogate, batch: Batch, points: Tensor) -> Tensor:
    try:
        return _gradient(surrogate, batch, points)
    except NoGradient:
        return torch.zeros_like(points)


def _temperature(surrogate: Surrogate, batch: Batch) -> float:
    gaps = Goal.top_gap(batch.goal.class_logits(surrogate.clean_scores(batch)))
    gap = -float((-gaps).median())  # Of two middle values, this takes the upper.
    if gap > _SATURATING_GAP:
        return gap / _COOLED_GAP
    if gap < _FLAT_GAP:
        return max(gap, 1e-6) / _SHARPENED_GAP
    return 1.0


def _is_clamped(surrogate: Surrogate, batch: Batch) -> bool:
    """Return whether features have no gradient at the box's edge, and have one just inside it."""
    threat = batch.threat
    outwards = torch.where(threat.clean - threat.low < threat.high - threat.clean, -1, 1)
    points = threat.project(threat.clean + threat.radius * outwards)
    at_edge = threat.inset(points) != points
    if surrogate.problem.random or not at_edge.any():  # Two random passes would differ anyway.
        return False
    dead = at_edge & (_gradient_or_zero(surrogate, batch, points) == 0)
    if dead.sum() < _DEAD_SHARE * at_edge.sum():
        return False
    revived = dead & (_gradient_or_zero(surrogate, batch, threat.inset(points)) != 0)
    return bool(revived.sum() >= _REVIVED_SHARE * dead.sum())
