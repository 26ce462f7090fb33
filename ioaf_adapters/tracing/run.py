"""One stretch of an attack: a restart on some of the samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .call import Method
from .curves import Curves
from .goal import Goal
from .rows import Geometry
from .threat import Region, Threat, per_row, precise, resolution

# A minimum-norm attack ends on the decision boundary, where another batch size can flip the label.
# Its candidates must lead by this many rounding errors.
_SAFE_LEAD = 16


@dataclass
class Best:
    """Each sample's best candidate, its rank (lower is better) and its predicted label."""

    points: Tensor
    rank: Tensor
    predicted: Tensor

    @classmethod
    def none(cls, clean: Tensor) -> "Best":
        rank = torch.full((len(clean),), math.inf, device=clean.device)
        return cls(clean.clone(), rank, torch.zeros_like(rank, dtype=torch.long))

    def offer(self, points: Tensor, rank: Tensor, predicted: Tensor) -> Tensor:
        """Copy in the rows that rank lower, and return which those are."""
        better = rank < self.rank
        points = points.to(self.points.dtype)
        torch.where(per_row(better, points), points, self.points, out=self.points)
        self.rank = torch.where(better, rank, self.rank)
        self.predicted = torch.where(better, predicted, self.predicted)
        return better


def closeness(distance: Tensor) -> Tensor:
    """The rank of an adversarial point under a minimum-norm attack: negative, as margins are."""
    return -1 / (distance + 1e-30)


class Run:
    """Keeps the best candidates and the loss curves, on the device where the queries are.

    When rows line up with samples, nothing here reads a tensor's value on the host.
    """

    def __init__(self, threat: Threat, goal: Goal, method: Method | None) -> None:
        self.goal = goal
        self.method = method
        self.region = Region(threat)
        self.best = Best.none(threat.clean)
        self.seen = torch.zeros_like(self.best.rank, dtype=torch.bool)
        self.escaped = self.seen.clone()  # adversarial somewhere, if only outside the ball
        self.wait = torch.zeros_like(self.best.predicted)  # steps before the first success
        self.best_step = self.wait.clone()
        self._steps = 0
        self._every_query_counts = method is not None and method.family == "black_box"
        self.unmatched = torch.zeros((), dtype=torch.long, device=threat.clean.device)
        self.last: Tensor | None = None
        self.curves = Curves(method, goal) if method and method.loss else None
        self._minimal = threat.minimal
        self._scratch = torch.empty_like(self.region.clean)
        self._geometry = Geometry(self.region)

    def observe(self, points: Tensor, scores: Tensor, judged: Tensor, step: bool) -> None:
        """`scores` are the attacked model's, and `judged` those that decide success."""
        if not self._lines_up(points):
            self._observe_unaligned(points, scores, judged, step)
            return
        inside = self.region.contains(points, scratch=self._scratch)
        self.seen |= inside
        rank = self.goal.rank(judged)
        if self._minimal:
            self.escaped |= (rank < 0) & self.region.distance(points).isfinite()
            rank = self._by_distance(rank, judged, self.region.distance(points))
        better = self.best.offer(points, rank.where(inside, math.inf), scores.argmax(1))
        self.best_step.masked_fill_(better, self._steps)
        if step or self._every_query_counts:
            self.wait += self.best.rank >= 0
            self._steps += 1
        if step:
            # No copy: if the attack overwrites it, it is still checked and scored before use.
            self.last = points
            if self.curves:
                self.curves.add(scores, inside)

    def _lines_up(self, points: Tensor) -> bool:
        if len(points) != len(self.seen):
            return False
        if self.method is None or self.method.aligned:
            return True
        return self.region.bounded and bool(self.region.contains(points).all())

    def _observe_unaligned(
        self, points: Tensor, scores: Tensor, judged: Tensor, step: bool
    ) -> None:
        nearest, inside = self._geometry.place(points)
        placed = inside.any(1)
        self.unmatched += (~placed).sum()
        if step and self.curves:
            owners = nearest.gather(1, inside.int().argmax(1, keepdim=True))[:, 0]
            self.curves.add(scores[placed], inside=None, samples=owners[placed])
        rows, columns = inside.nonzero(as_tuple=True)
        if not len(rows):
            return
        samples = nearest[rows, columns]
        rank = self.goal.select(samples).rank(judged[rows])
        self.seen[samples] = True
        if self._minimal:
            self.escaped[samples[rank < 0]] = True
            distance = self.region.distance(points[rows], samples)
            rank = self._by_distance(rank, judged[rows], distance)
        touched, group = samples.unique(return_inverse=True)
        samples = touched
        lowest = rank.new_full(samples.shape, math.inf).scatter_reduce(0, group, rank, "amin")
        winning = rows.where(rank == lowest[group], 0)
        winners = torch.zeros_like(samples).scatter_reduce(0, group, winning, "amax")
        better = lowest < self.best.rank[samples]
        samples, winners = samples[better], winners[better]
        self.best.points[samples] = points[winners].to(self.best.points.dtype)
        self.best.rank[samples] = lowest[better].to(self.best.rank.dtype)
        self.best.predicted[samples] = scores[winners].argmax(1)
        if step or self._every_query_counts:
            self.wait[touched] += self.best.rank[touched] >= 0

    @staticmethod
    def _by_distance(margin: Tensor, scores: Tensor, distance: Tensor) -> Tensor:
        size = precise(scores).nan_to_num(0, 0, 0).abs().amax(1)
        step = resolution(scores.dtype)
        lead = step * (1 if step > 1e-4 else _SAFE_LEAD) * size
        return closeness(distance).where(margin < -lead, math.inf)
