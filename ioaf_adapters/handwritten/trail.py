"""Sums up the path of a hand-written attack in a few points and numbers for each sample.

`loop` gives a `Trail` each of the attack's *queries*, which are its forward passes, and says which
of them are steps. The path itself is not kept, so memory does not grow with the steps. The summary
serves three purposes:

- The lengths of the steps tell a further step from a restart, or from a query on other samples.
- Each sample's closest success is the likeliest to lie in the ball, which is not known yet.
- The margins show whether the attack stops just across the decision boundary, as one does that
  seeks the smallest perturbation.
"""

import math

import torch
from torch import Tensor

from ..core import BestPoints, closeness, flat, is_safe_success, precise
from .matching import MatchedRows, is_near

_NEXT_STRIDE = 2  # A further step is at most this many times as long in L2 as the longest so far.
_NEXT_SIZE = 1.5  # It is at most this many times as large in Linf as a regular one.
_RESTART = 3  # A leap of this many strides is a restart.
_BARELY = 0.25  # A result has just crossed the boundary within this share of its largest margin.
_RETREAT = 0.9  # It has gone back if it lies within this share of its farthest success.


class Trail:
    """Has each sample's `latest` query and its latest step, the `iterate`, in the model's units.

    `closest` has each sample's closest success. It is not kept if `is_ball_known`, which means that
    earlier calls have queried nothing outside a known ball.
    """

    def __init__(self, clean: Tensor, *, is_ball_known: bool) -> None:
        self.iterate = clean
        self.latest = BestPoints.none(clean)
        self.closest = BestPoints.none(clean)
        self.closest_margin = torch.zeros_like(self.latest.rank)
        self.stride = 0.0  # This is the length of the longest step, in L2.
        self.step_size = 0.0  # This is the size of a regular step, in Linf.
        self.last_size = 0.0  # This is the size of the latest step, in Linf.
        self.steps = 0  # The attack has taken so many steps since its latest restart.
        self.longest_run = 0  # It has taken at most so many between two restarts.
        self.total_steps = 0
        self._clean = clean
        self._is_ball_known = is_ball_known
        self._largest_margin = torch.zeros_like(self.latest.rank)
        self._farthest_success = torch.zeros_like(self.latest.rank)
        self._gap: tuple[MatchedRows, float, float] | None = None

    def _from_iterate(self, matched: MatchedRows) -> tuple[float, float]:
        """Return the query's distance from the iterate, in L2 and in Linf.

        It is asked for several times for each query, so the latest answer is kept.
        """
        known = self._gap and self._gap[0]
        is_known = known and known.query is matched.query and known.samples is matched.samples
        if self._gap is None or not is_known:
            step = precise(matched.points - matched.of_samples(self.iterate))
            measures = torch.stack([torch.linalg.vector_norm(step), step.abs_().max()])
            length, size = measures.nan_to_num_(0).tolist()
            self._gap = matched, length, size
        return self._gap[1:]

    def is_step_away(self, matched: MatchedRows) -> bool:
        """Return whether the query is no farther from the iterate than one more step would be."""
        length, size = self._from_iterate(matched)
        return length <= _NEXT_STRIDE * self.stride and size <= _NEXT_SIZE * self.step_size

    def is_near_iterate(self, result: Tensor) -> bool:
        """Return whether the attack's latest step was taken about as far out as its result lies."""
        return is_near(result - self._clean, self.iterate - self._clean) or self.total_steps < 2

    def is_restart(self, matched: MatchedRows) -> bool:
        """Return whether the query has leapt much farther than any step of this run."""
        return self.steps > 2 and self._from_iterate(matched)[0] > _RESTART * self.stride > 0

    def step(self, matched: MatchedRows, *, is_restart: bool) -> None:
        """Make the query the new iterate, and note the length of the step to it."""
        length, size = self._from_iterate(matched)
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
        self.iterate = matched.onto(self.iterate, matched.points)
        self._gap = None

    def add(self, matched: MatchedRows, scored: BestPoints) -> None:
        """Take in any query of the attacked model, whose rows are `scored` under the goal."""
        if not matched.is_copy:
            self.latest = updated(self.latest, matched, scored)
        if self._is_ball_known:
            return
        change = flat(precise(scored.points - matched.of_samples(self._clean)))
        distance = change.norm(dim=1).nan_to_num(math.inf)
        is_success = is_safe_success(scored.rank, matched.scores)
        rank = closeness(distance).where(is_success, math.inf)
        is_closer = self.closest.offer(
            BestPoints(scored.points, rank, scored.predicted), matched.samples
        )
        margin = scored.rank.where(is_closer, matched.of_samples(self.closest_margin))
        self.closest_margin = matched.onto(self.closest_margin, margin)
        margin = matched.of_samples(self._largest_margin).maximum(scored.rank.nan_to_num(0, 0, 0))
        self._largest_margin = matched.onto(self._largest_margin, margin)
        success_distance = distance * is_success
        farthest = matched.of_samples(self._farthest_success).maximum(success_distance)
        self._farthest_success = matched.onto(self._farthest_success, farthest)

    def successes(self, result: Tensor, margin: Tensor) -> tuple[int, int]:
        """Return how many samples the result breaks, and how many of those near the boundary."""
        distance = flat(precise(result - self._clean)).nan_to_num(0, 0, 0).norm(dim=1)
        is_broken = (margin < 0) & (self._largest_margin > 0)
        is_barely_across = -margin < _BARELY * self._largest_margin
        has_gone_back = distance < _RETREAT * self._farthest_success
        return int(is_broken.sum()), int((is_broken & (is_barely_across | has_gone_back)).sum())


def updated(whole: BestPoints, matched: MatchedRows, scored: BestPoints) -> BestPoints:
    """Return a copy of `whole`, in which the matched samples have the `scored` points."""
    points = matched.onto(whole.points, scored.points)
    rank = matched.onto(whole.rank, scored.rank)
    return BestPoints(points, rank, matched.onto(whole.predicted, scored.predicted))
