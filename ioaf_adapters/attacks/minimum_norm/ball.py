"""A ball for each sample, which shrinks while its point is a success and grows while it is not.

This is the idea of Rony et al.'s DDN (2019) and Pintor et al.'s FMN (2021). The radius changes by a
share that falls over the run, so the point settles on the decision boundary. The share rises again
while the outcome stays the same, so a first radius that is far off costs only a few steps.

Only the outcome steers the radius. A margin would mislead where the scores are rounded or saturate.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...core import Threat, flat, per_row, precise
from ..steps import StepRule, cosine_size

# These are changes of the radius's logarithm in one step.
_FIRST_CHANGE = 0.1
_LAST_CHANGE = 0.001
_LARGEST_CHANGE = 0.4
_ACCELERATION = 1.4  # The change grows by this factor with each repetition of an outcome.
# A random model's ball shrinks by only this share of the change, so that three in four draws
# succeed once it has settled.
_CAUTION = 1 / 3
_RANGES = 1000  # of the data: as far as we go where there is no box


def with_radii(threat: Threat, radii: Tensor) -> Threat:
    """Return the threat model with a radius for each row. A varying eps keeps its proportions."""
    radii = per_row(radii, threat.clean).expand_as(threat.clean)
    if not threat.p:  # An L0 radius is a count.
        return replace(threat, eps=radii.floor())
    if isinstance(threat.eps, Tensor):
        largest = flat(threat.eps.expand_as(threat.clean)).amax(1)
        radii = radii * (threat.eps / per_row(largest, threat.clean)).nan_to_num(1)
    return replace(threat, eps=radii)


def farthest(threat: Threat) -> float:
    """Return the largest radius that is worth a search."""
    return threat.diameter if threat.boxed else threat.diameter * _RANGES


def stretched(threat: Threat, points: Tensor, factors: Tensor | float) -> Tensor:
    """Return the points with their perturbations multiplied, and clipped to the box."""
    if isinstance(factors, Tensor):
        factors = per_row(factors, points)
    clean = precise(threat.clean)
    return threat.confine(clean + factors * (precise(points) - clean))


class ShrinkingBall:
    """The state of one run: the `radii`, shape (n,), and the `threat` model that has them.

    `rule` takes the steps within the ball. With `is_random`, an outcome is only one draw.
    """

    def __init__(
        self, threat: Threat, radii: Tensor, rule: StepRule, *, is_random: bool = False
    ) -> None:
        self._unsized = threat
        self._rule = rule
        self._is_random = is_random
        self._memory: Tensor | None = None
        self._resize(radii.to(precise(threat.clean[:0])))
        self._was_success: Tensor | None = None
        self._repetitions = torch.zeros_like(self.radii)
        self._limits = torch.full_like(self.radii, torch.inf)

    def step(self, points: Tensor, gradient: Tensor, is_success: Tensor, done: float) -> Tensor:
        """Resize the ball by the points' outcomes, and return the next points within it.

        `done` is the share of the run's steps that have been taken.
        """
        before = self.radii
        if self._was_success is not None:  # The first point may be anywhere in the ball.
            is_repeated = is_success == self._was_success
            self._repetitions = (self._repetitions + 1).where(is_repeated, 0)
            self._resize(self._next_radii(is_success, done))
        self._was_success = is_success
        if self.threat.p:  # The late steps are too short to follow the ball's surface.
            points = stretched(self.threat, points, self.radii / before)
        points, self._memory = self._rule(self.threat, points, gradient, self._memory, done)
        return points

    def _next_radii(self, is_success: Tensor, done: float) -> Tensor:
        repetitions = self._repetitions - 1
        if self._is_random:
            repetitions = (self._repetitions * _CAUTION - 1).where(is_success, repetitions)
        change = _LAST_CHANGE + cosine_size(_FIRST_CHANGE, done)
        changes = (change * _ACCELERATION ** repetitions.clamp(min=0)).clamp(max=_LARGEST_CHANGE)
        shrunk = self.radii / (_CAUTION * changes if self._is_random else changes).exp()
        radii = shrunk.where(is_success, self.radii * changes.exp())
        if self.threat.p or self._is_random:
            return radii
        # A count of features that has succeeded is not tried again.
        self._limits = (self.radii.floor() - 0.5).where(is_success, self._limits)
        return radii.minimum(self._limits)

    def _resize(self, radii: Tensor) -> None:
        smallest = torch.finfo(radii.dtype).tiny if self._unsized.p else 1
        self.radii = radii.clamp(min=smallest, max=farthest(self._unsized))
        self.threat = with_radii(self._unsized, self.radii)
