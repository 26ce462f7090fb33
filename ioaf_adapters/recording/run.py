"""One stretch of an attack: a restart on some of the samples."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import CPU, BestPoints, Goal, Region, Threat, closeness, is_safe_success
from .call import Method
from .curves import Curves
from .rows import BallMatcher

# On a small model, our cost is that of starting tensor operations. So queries are taken in groups
# of at most so many, with at most so many elements in all.
_GROUP, _GROUP_ELEMENTS = 20, 2**20


@dataclass
class Sums:
    """What some queries add up to for each sample, as `Recording` describes it."""

    best: BestPoints
    seen: Tensor
    escaped: Tensor
    first_success: Tensor

    @classmethod
    def none(cls, clean: Tensor) -> "Sums":
        best = BestPoints.none(clean)
        seen = torch.zeros_like(best.rank, dtype=torch.bool)
        return cls(best, seen, seen.clone(), torch.zeros_like(best.predicted))

    def to(self, device: torch.device) -> "Sums":
        if self.seen.device == device:
            return self
        return Sums(**{name: each.to(device) for name, each in vars(self).items()})

    def add(self, later: "Sums", samples: Tensor | None) -> None:
        """`later` has a row for each of these samples, or for all."""
        if samples is None:
            self.first_success += later.first_success * (self.best.rank >= 0)
            self.seen |= later.seen
            self.escaped |= later.escaped
        else:
            self.first_success[samples] += later.first_success * (self.best.rank[samples] >= 0)
            self.seen[samples] |= later.seen
            self.escaped[samples] |= later.escaped
        self.best.offer(later.best, samples)


class Run:
    """Keeps the best candidates and the loss curves, on the device where the queries are.

    When rows line up with samples, nothing here reads a tensor's value on the host. Call
    `settle()` before reading any result but `best`.
    """

    def __init__(self, threat: Threat, goal: Goal, method: Method | None) -> None:
        self.goal = goal
        self.method = method
        self.region = Region(threat)
        self.samples, self.device = len(threat.clean), threat.clean.device
        self.sums = Sums.none(threat.clean)
        self.best_step = torch.zeros_like(self.sums.first_success)
        self._steps = 0
        self._every_query_counts = method is not None and method.family == "black_box"
        self.unmatched: int | Tensor = 0
        self.last: Tensor | None = None
        self.curves = Curves(method, goal) if method and method.loss else None
        self._minimal = threat.minimal
        self._matcher = BallMatcher(self.region)
        self._needs_inside = bool(method and method.on_path_only)  # of each query, at once
        group = 1 if self._needs_inside else _GROUP_ELEMENTS // threat.clean.numel()
        self._group = max(1, min(_GROUP, group))
        self._points: Tensor | None = None  # of the waiting queries, shape (group, n, ...)
        self._waiting: list[tuple[Tensor, Tensor, bool]] = []  # scores, judged, counts as a step

    @property
    def best(self) -> BestPoints:
        self.settle()
        return self.sums.best

    def observe(self, points: Tensor, scores: Tensor, judged: Tensor, step: bool) -> None:
        """`scores` are the attacked model's, and `judged` those that decide success."""
        if not self._lines_up(points):
            self.settle()
            self._observe_unaligned(points, scores, judged, step)
            return
        if self._group == 1:
            self._points = points[None]
        else:
            if self._points is None:
                self._points = self.sums.best.points.new_empty(self._group, *points.shape)
            self._points[len(self._waiting)] = points
        kept = scores.clone()
        counts = step or self._every_query_counts
        self._waiting.append((kept, kept if judged is scores else judged, counts))
        inside = self.settle() if len(self._waiting) == self._group else None
        if step:
            # No copy: if the attack overwrites it, it is still checked and scored before use.
            self.last = points
            if self.curves:
                self.curves.add(scores, inside if self._needs_inside else None)

    def settle(self) -> Tensor | None:
        """Take in the waiting queries. Returns which rows of the last were feasible, shape (n,)."""
        if not self._waiting or self._points is None:
            return None
        scores, judged, counts = zip(*self._waiting, strict=True)
        points, all_judged, self._waiting = self._points[: len(counts)], torch.cat(judged), []
        inside = self.region.contains(points, stacked=True)
        sums = self.sums
        sums.seen |= inside.any(0)
        tiled = replace(self.goal, labels=self.goal.labels.repeat(len(counts)))
        rank = tiled.rank(all_judged).view_as(inside)
        if self._minimal:
            distance = self.region.distance(points, stacked=True)
            sums.escaped |= ((rank < 0) & distance.isfinite()).any(0)
            is_safe = is_safe_success(rank.flatten(), all_judged).view_as(rank)
            rank = closeness(distance).where(is_safe, math.inf)
        rank = rank.where(inside, math.inf)
        is_step = torch.tensor(counts, device=CPU).to(rank.device, non_blocking=True)
        unbroken = (rank.cummin(0).values >= 0) & (sums.best.rank >= 0)
        sums.first_success += (unbroken & is_step[:, None]).sum(0)
        lowest, query = rank.min(0)
        rows = query, torch.arange(len(query), device=query.device)
        predicted = Goal.predicted(torch.stack(scores)[rows])
        best = points[rows] if len(counts) > 1 else points[0]
        better = sums.best.offer(BestPoints(best, lowest, predicted))
        steps_before = self._steps + is_step.cumsum(0) - is_step.long()
        self.best_step = torch.where(better, steps_before[query], self.best_step)
        self._steps += sum(counts)
        return inside[-1]

    def _lines_up(self, points: Tensor) -> bool:
        if points.shape[0] != self.samples:
            return False
        if self.method is None or self.method.aligned:
            return True
        return self.region.bounded and bool(self.region.contains(points).all())

    def _observe_unaligned(
        self, points: Tensor, scores: Tensor, judged: Tensor, step: bool
    ) -> None:
        nearest, inside = self._matcher.match(points)
        placed = inside.any(1)
        self.unmatched = self.unmatched + (~placed).sum()
        if step and self.curves:
            owners = nearest.gather(1, inside.int().argmax(1, keepdim=True))[:, 0]
            self.curves.add(scores[placed], inside=None, samples=owners[placed])
        rows, columns = inside.nonzero(as_tuple=True)
        if not len(rows):
            return
        samples = nearest[rows, columns]
        rank = self.goal.select(samples).rank(judged[rows])
        sums = self.sums
        sums.seen[samples] = True
        if self._minimal:
            sums.escaped[samples[rank < 0]] = True
            distance = self.region.distance(points[rows], samples)
            rank = closeness(distance).where(is_safe_success(rank, judged[rows]), math.inf)
        samples, group = samples.unique(return_inverse=True)
        lowest = rank.new_full(samples.shape, math.inf).scatter_reduce(0, group, rank, "amin")
        winning = rows.where(rank == lowest[group], 0)
        rows = torch.zeros_like(samples).scatter_reduce(0, group, winning, "amax")
        sums.best.offer(BestPoints(points[rows], lowest, Goal.predicted(scores[rows])), samples)
        if step or self._every_query_counts:
            sums.first_success[samples] += sums.best.rank[samples] >= 0
