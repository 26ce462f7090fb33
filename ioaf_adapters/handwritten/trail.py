"""Sums up an attack's path in a few points and numbers for each sample."""

import math

import torch
from torch import Tensor

from ..core import BestPoints, closeness, flat, is_safe_success, precise
from .matching import Sighting, is_near

_NEXT_STRIDE = 2  # A further step is at most this many times as long in L2 as the longest so far.
_NEXT_SIZE = 1.5  # It is at most this many times as large in Linf as a regular one.
_RESTART = 3  # A leap of this many strides is a restart.
_BARELY = 0.25  # A result has just crossed the boundary within this share of its largest margin.
_RETREAT = 0.9  # It has gone back if it lies within this share of its farthest success.


class Trail:
    """`latest` has each sample's latest query and `iterate` its latest step, in the model's space.

    A success that lies in the ball is most likely the `closest`. That is not kept where earlier
    calls have shown that the attack queries nothing outside a known ball.
    """

    def __init__(self, clean: Tensor, is_ball_known: bool) -> None:
        self.iterate = clean
        self.latest = BestPoints.none(clean)
        self.closest = BestPoints.none(clean)
        self.closest_margin = torch.zeros_like(self.latest.rank)
        self.stride = 0.0  # This is its longest step, in L2.
        self.step_size = 0.0  # This is a regular step, in Linf.
        self.last_size = 0.0
        self.steps = 0  # It has taken so many since its latest restart.
        self.longest_run = 0
        self.total_steps = 0
        self._clean = clean
        self._is_ball_known = is_ball_known
        self._largest_margin = torch.zeros_like(self.latest.rank)
        self._farthest_success = torch.zeros_like(self.latest.rank)
        self._gap: tuple[Sighting, float, float] | None = None

    def _from_iterate(self, seen: Sighting) -> tuple[float, float]:
        """Return the distance in L2 and in Linf. It is asked for several times for each query."""
        known = self._gap and self._gap[0]
        is_known = known and known.query is seen.query and known.samples is seen.samples
        if self._gap is None or not is_known:
            step = precise(seen.points - seen.of_samples(self.iterate))
            low, high = step.aminmax()
            length, size = torch.stack([step.norm(), high.maximum(-low)]).nan_to_num(0).tolist()
            self._gap = seen, length, size
        return self._gap[1:]

    def is_step_away(self, seen: Sighting) -> bool:
        length, size = self._from_iterate(seen)
        return length <= _NEXT_STRIDE * self.stride and size <= _NEXT_SIZE * self.step_size

    def is_near_iterate(self, result: Tensor) -> bool:
        """Return whether its latest step was taken about as far out as its result lies."""
        return is_near(result - self._clean, self.iterate - self._clean) or self.total_steps < 2

    def is_restart(self, seen: Sighting) -> bool:
        return self.steps > 2 and self._from_iterate(seen)[0] > _RESTART * self.stride > 0

    def step(self, seen: Sighting, is_restart: bool) -> None:
        length, size = self._from_iterate(seen)
        if is_restart:
            self.steps = 0
        if self.steps and not length:  # This is a further gradient at the same point.
            return
        if self.steps and self.longest_run < 3:  # The first step may also clip the start.
            self.stride = length
            self.step_size = size
        elif self.steps > 1:
            self.stride = max(self.stride, length)
        self.last_size = size if self.steps else 0
        self.steps += 1
        self.total_steps += 1
        self.longest_run = max(self.longest_run, self.steps)
        self.iterate = seen.onto(self.iterate, seen.points)
        self._gap = None

    def add(self, seen: Sighting, scored: BestPoints) -> None:
        """Take in any query of the attacked model."""
        if not seen.is_copy:
            self.latest = updated(self.latest, seen, scored)
        if self._is_ball_known:
            return
        change = flat(precise(scored.points - seen.of_samples(self._clean)))
        distance = change.norm(dim=1).nan_to_num(math.inf)
        is_success = is_safe_success(scored.rank, seen.scores)
        rank = closeness(distance).where(is_success, math.inf)
        is_closer = self.closest.offer(
            BestPoints(scored.points, rank, scored.predicted), seen.samples
        )
        margin = scored.rank.where(is_closer, seen.of_samples(self.closest_margin))
        self.closest_margin = seen.onto(self.closest_margin, margin)
        margin = seen.of_samples(self._largest_margin).maximum(scored.rank.nan_to_num(0, 0, 0))
        self._largest_margin = seen.onto(self._largest_margin, margin)
        farthest = seen.of_samples(self._farthest_success).maximum(distance * is_success)
        self._farthest_success = seen.onto(self._farthest_success, farthest)

    def successes(self, result: Tensor, margin: Tensor) -> tuple[int, int]:
        """Return how many samples the result breaks, and how many of those near the boundary."""
        distance = flat(precise(result - self._clean)).nan_to_num(0, 0, 0).norm(dim=1)
        is_broken = (margin < 0) & (self._largest_margin > 0)
        is_barely_across = -margin < _BARELY * self._largest_margin
        has_gone_back = distance < _RETREAT * self._farthest_success
        return int(is_broken.sum()), int((is_broken & (is_barely_across | has_gone_back)).sum())


def updated(whole: BestPoints, seen: Sighting, scored: BestPoints) -> BestPoints:
    """Return the whole, with these points in the place of their samples'. Neither is changed."""
    points = seen.onto(whole.points, scored.points)
    rank = seen.onto(whole.rank, scored.rank)
    return BestPoints(points, rank, seen.onto(whole.predicted, scored.predicted))
