"""The rows that one of our attacks is still working on."""

import torch
from torch import Tensor

from ..core import BestPoints, is_safe_success
from .problem import Batch
from .surrogate import Surrogate


class ActiveSet:
    """Keeps each row's best point. On a deterministic model, rows leave once they are broken.

    `batch` has the rows that are left, and `rows` their places in the first batch. If its block
    ends with Ctrl-C, the problem still gets the points.
    """

    def __init__(self, batch: Batch, surrogate: Surrogate) -> None:
        self.batch, self.best = batch, BestPoints.none(batch.threat.clean)
        self.rows = torch.arange(len(batch.rows), device=self.best.rank.device)
        self._surrogate, self._first_rows = surrogate, batch.rows

    def __enter__(self) -> "ActiveSet":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            problem, rows = self._surrogate.problem, self._first_rows
            problem.keep(rows, problem.judge(rows, self.best.points))

    @property
    def is_spent(self) -> bool:
        return bool(self._surrogate.problem.spent())

    @property
    def surrogate(self) -> Surrogate:
        """For the rows that are left."""
        return self._surrogate.under(self.batch.threat)

    def observe(self, points: Tensor, output: Tensor) -> Tensor | None:
        """Take points (rows, ...) with the surrogate's output. Returns which go on, unless all."""
        problem, goal = self._surrogate.problem, self.batch.goal
        if problem.random:  # a low margin would be a lucky draw
            self.best.points[self.rows] = points
            return None
        rank = goal.rank(output)
        if not self._surrogate.faithful and (rank < 0).any():
            rank = goal.rank(output := self.surrogate.model.scores(points))
        self.best.offer(BestPoints(points, rank, goal.class_of(output)), self.rows, ties=True)
        if not (broken := is_safe_success(rank, output, problem.model.noise)).any():
            return None
        kept = (~broken).nonzero()[:, 0]
        self.batch, self.rows = self.batch.select(kept), self.rows[kept]
        return kept
