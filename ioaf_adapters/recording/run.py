"""One stretch of an attack: a restart on some of the samples."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, BestPoints, Goal, Region, Threat, closeness, is_safe_success, on_host
from .call import Method
from .curves import Curves
from .rows import BallMatcher

# On a small model, our cost is that of starting tensor operations. So queries are taken in groups
# of at most so many, with at most so many elements in all.
_GROUP, _GROUP_ELEMENTS = 20, 2**20


@dataclass
class Tally:
    """What some queries add up to for each sample, as `Recording` describes it; shape (n,)."""

    rank: np.ndarray  # the lowest
    seen: np.ndarray
    escaped: np.ndarray
    first_success: np.ndarray
    best_step: np.ndarray

    @classmethod
    def none(cls, samples: int) -> "Tally":
        flags, steps = np.zeros(samples, bool), np.zeros(samples, np.int64)
        return cls(steps + np.inf, flags, flags.copy(), steps, steps.copy())

    def add(self, later: "Tally", samples: np.ndarray | slice) -> None:
        """`later` has a row for each of these samples."""
        rank = self.rank[samples]
        self.first_success[samples] += later.first_success * (rank >= 0)
        self.seen[samples] |= later.seen
        self.escaped[samples] |= later.escaped
        self.best_step[samples] = np.where(
            later.rank < rank, later.best_step, self.best_step[samples]
        )
        self.rank[samples] = np.minimum(rank, later.rank)


class _Marks(NamedTuple):
    """The part of a tally that is still on the device."""

    seen: Tensor
    escaped: Tensor
    first_success: Tensor
    best_step: Tensor


class Run:
    """Keeps the best candidates and the loss curves, on the device where the queries are.

    When rows line up with samples, the host waits for no tensor until `tally` is read.
    """

    def __init__(self, threat: Threat, goal: Goal, method: Method | None) -> None:
        self.goal, self.method, self.region = goal, method, Region(threat)
        self.samples, self.device = threat.clean.shape[0], threat.clean.device
        self.unmatched: int | Tensor = 0
        self.last: Tensor | None = None
        self.curves = Curves(method, goal) if method and method.loss else None
        self._best = BestPoints.none(threat.clean)
        self._tally: Tally | None = None
        self._every_query_counts = method is not None and method.family == "black_box"
        self._minimal = threat.minimal
        self._matcher = BallMatcher(self.region)
        self._needs_inside = bool(method and method.on_path_only)  # of each query, at once
        group = 1 if self._needs_inside else _GROUP_ELEMENTS // threat.clean.numel()
        self._group = max(1, min(_GROUP, group))
        self._points: Tensor | None = None  # of the waiting queries, shape (group, n, ...)
        self._waiting: list[tuple[Tensor, Tensor, bool]] = []  # scores, judged, counts as a step
        self._marks: _Marks | None = None
        self._steps = self._tallied_steps = 0

    @property
    def best(self) -> BestPoints:
        self._settle()
        return self._best

    @property
    def tally(self) -> Tally:
        self._settle()
        if self._marks:
            seen, escaped, first_success, best_step = (on_host(it).copy() for it in self._marks)
            first_success -= self._tallied_steps
            later = Tally(on_host(self._best.rank).copy(), seen, escaped, first_success, best_step)
            if self._tally:
                self._tally.add(later, slice(None))
            self._tally, self._marks, self._tallied_steps = self._tally or later, None, self._steps
        self._tally = self._tally or Tally.none(self.samples)
        return self._tally

    def observe(
        self,
        points: Tensor,
        scores: Tensor,
        judged: Tensor,
        step: bool,
        samples: Tensor | None = None,
    ) -> None:
        """`scores` are the attacked model's, and `judged` those that decide success."""
        if samples is not None or not self._lines_up(points):
            self._observe_unaligned(points, scores, judged, step, samples)
            return
        if self._group == 1:
            self._points = points[None]
        else:
            if self._points is None:
                self._points = self._best.points.new_empty(self._group, *points.shape)
            self._points[len(self._waiting)] = points
        kept = scores.clone()
        counts = step or self._every_query_counts
        self._waiting.append((kept, kept if judged is scores else judged, counts))
        inside = self._settle() if len(self._waiting) == self._group else None
        if step:
            # No copy: if the attack overwrites it, it is still checked and scored before use.
            self.last = points
            if self.curves:
                self.curves.add(scores, inside if self._needs_inside else None)

    def _settle(self) -> Tensor | None:
        """Take in the waiting queries. Returns which samples had a feasible one, shape (n,)."""
        if not self._waiting or self._points is None:
            return None
        own, others, counts = zip(*self._waiting, strict=True)
        points, scores, self._waiting = self._points[: len(own)], torch.stack(own), []
        judged = scores if own[0] is others[0] else torch.stack(others)
        inside, rank = self.region.contains(points, stacked=True), self.goal.rank(judged)
        escaped = seen = inside.any(0)  # which means something only for a minimum-norm attack
        if self._minimal:
            distance = self.region.distance(points, stacked=True)
            escaped = ((rank < 0) & distance.isfinite()).any(0)
            is_safe = is_safe_success(rank.flatten(), judged.flatten(0, 1)).view_as(rank)
            rank = closeness(distance).where(is_safe, math.inf)
        rank = rank.masked_fill(~inside, math.inf)
        numbers = list(accumulate(counts, initial=self._steps))  # before each query, and after all
        steps = torch.tensor(numbers, device=CPU).to(self.device, non_blocking=True)
        (lowest, query), (has_success, success) = rank.min(0), (rank < 0).max(0)
        marks = _Marks(seen, escaped, steps[success.masked_fill(~has_success, -1)], steps[query])
        if earlier := self._marks:
            marks = _Marks(
                either := earlier.seen | seen,
                earlier.escaped | escaped if self._minimal else either,
                earlier.first_success.where(self._best.rank < 0, marks.first_success),
                marks.best_step.where(lowest < self._best.rank, earlier.best_step),
            )
        self._marks, self._steps = marks, numbers[-1]
        rows = (query, torch.arange(self.samples, device=self.device)) if len(own) > 1 else 0
        self._best.offer(BestPoints(points[rows], lowest, self.goal.class_of(scores[rows])))
        return seen

    def _lines_up(self, points: Tensor) -> bool:
        if points.shape[0] != self.samples:
            return False
        if self.method is None or self.method.aligned:
            return True
        return self.region.bounded and bool(self.region.contains(points).all())

    def _observe_unaligned(
        self, points: Tensor, scores: Tensor, judged: Tensor, step: bool, known: Tensor | None
    ) -> None:
        if known is None:
            nearest, inside = self._matcher.match(points)
        else:
            nearest, inside = known[:, None], self.region.contains(points, known)[:, None]
        tally, placed = self.tally, inside.any(1)
        self.unmatched = self.unmatched + (~placed).sum() * (known is None)
        if step and self.curves:
            owners = nearest.gather(1, inside.int().argmax(1, keepdim=True))[:, 0]
            self.curves.add(scores[placed], inside=None, samples=owners[placed])
        rows, columns = inside.nonzero(as_tuple=True)
        if not len(rows):
            return
        samples = nearest[rows, columns]
        rank = self.goal.select(samples).rank(judged[rows])
        if self._minimal:
            tally.escaped[on_host(samples[rank < 0])] = True
            distance = self.region.distance(points[rows], samples)
            rank = closeness(distance).where(is_safe_success(rank, judged[rows]), math.inf)
        samples, group = samples.unique(return_inverse=True)
        lowest = rank.new_full(samples.shape, math.inf).scatter_reduce(0, group, rank, "amin")
        winning = rows.where(rank == lowest[group], 0)
        rows = torch.zeros_like(samples).scatter_reduce(0, group, winning, "amax")
        predicted = self.goal.select(samples).class_of(scores[rows])
        self._best.offer(BestPoints(points[rows], lowest, predicted), samples)
        met = on_host(samples)
        tally.seen[met], tally.rank[met] = True, np.minimum(tally.rank[met], on_host(lowest))
        if step or self._every_query_counts:
            tally.first_success[met] += tally.rank[met] >= 0
