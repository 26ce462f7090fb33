"""One stretch of an attack: a restart on some of the samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .call import Method
from .goal import Goal
from .rows import Geometry
from .threat import Region, Threat, per_row


@dataclass
class Best:
    """Each sample's best candidate, its rank (see `Goal.rank`) and its predicted label."""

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
        self.points = torch.where(
            per_row(better, points), points.to(self.points.dtype), self.points
        )
        self.rank = torch.where(better, rank, self.rank)
        self.predicted = torch.where(better, predicted, self.predicted)
        return better


class Run:
    """Keeps the best candidates and the loss curve, on the device where the queries are.

    When rows line up with samples, nothing here reads a tensor's value on the host.
    """

    def __init__(self, threat: Threat, goal: Goal, method: Method | None) -> None:
        self.goal = goal
        self.method = method
        self.region = Region(threat)
        self.best = Best.none(threat.clean)
        self.seen = torch.zeros_like(self.best.rank, dtype=torch.bool)
        self.unmatched = torch.zeros((), dtype=torch.long, device=threat.clean.device)
        self.last: Tensor | None = None
        self._geometry = Geometry(self.region)
        self._losses: list[Tensor] = []

    def observe(self, points: Tensor, scores: Tensor, judged: Tensor, step: bool) -> None:
        """`scores` are the attacked model's, and `judged` those that decide success."""
        if len(points) != len(self.seen):
            self._observe_unaligned(points, scores, judged)
            return
        inside = self.region.contains(points)
        self.seen |= inside
        self.best.offer(points, self.goal.rank(judged).where(inside, math.inf), scores.argmax(1))
        if step:
            # No copy: if the attack overwrites it, it is still checked and scored before use.
            self.last = points
            if self.method and self.method.loss:
                loss = self.method.loss.of(scores, self.goal)
                self._losses.append(
                    loss.where(inside, math.nan) if self.method.on_path_only else loss
                )

    def _observe_unaligned(self, points: Tensor, scores: Tensor, judged: Tensor) -> None:
        nearest, inside = self._geometry.place(points)
        self.unmatched += (~inside.any(1)).sum()
        samples, inside = nearest.flatten(), inside.flatten()
        rows = torch.arange(len(points), device=points.device).repeat_interleave(nearest.shape[1])
        rank = self.goal.select(samples).rank(judged[rows]).where(inside, math.inf)
        lowest = rank.new_full(self.seen.shape, math.inf).scatter_reduce(0, samples, rank, "amin")
        winning = rows.where(rank == lowest[samples], 0)
        winners = torch.zeros_like(self.best.predicted).scatter_reduce(0, samples, winning, "amax")
        self.seen |= torch.zeros_like(winners).index_add(0, samples, inside.long()) > 0
        self.best.offer(points[winners], lowest, scores.argmax(1)[winners])

    def curve(self) -> Tensor | None:
        """The loss at each step (rows) of each sample (columns); NaN where it is not known."""
        if self.method is None:
            return None
        stride = self.method.averaged + self.method.skipped
        steps = len(self._losses) // stride
        if not steps:
            return None
        queries = torch.stack(self._losses[: steps * stride]).unflatten(0, (steps, stride))
        return queries[:, : self.method.averaged].mean(1)
