"""Keeps track of the samples that one of our attacks is still working on, and of their best points.

Our gradient descent and our random search show each iterate to an `ActiveSet`, which keeps each
sample's best point. On a random model a low margin may be a lucky draw, so there it keeps the
latest points. So it does if the rows of a batch depend on each other.

A step reads nothing back from the model's device, since a GPU would then wait for the host. Only a
long attack looks now and then at which samples are broken, and goes on with a smaller batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..core import BestPoints, is_safe_success
from .problem import Batch
from .surrogate import Surrogate

_STEPS_PER_LOOK = 25
# If a surrogate's output is not the model's, we score its best points on the model this often.
_STEPS_PER_CHECK = 5


def passes_per_step(surrogate: Surrogate) -> float:
    """Return the mean passes that it takes to score an iterate, and for us to observe it."""
    if surrogate.faithful:
        return surrogate.queries
    return surrogate.queries + 1 / _STEPS_PER_CHECK


class ActiveSet:
    """The state of one attack on one batch.

    `batch` has the samples that are left, and `rows` their positions in the first batch.
    """

    def __init__(self, batch: Batch, surrogate: Surrogate) -> None:
        self.batch = batch
        self._best = BestPoints.none(batch.threat.clean)  # of the samples that are left
        self._best_of_all = self._best
        self.rows = torch.arange(len(batch.rows), device=self._best.rank.device)
        self._is_broken = torch.zeros_like(self.rows, dtype=torch.bool)
        self._surrogate = surrogate
        self._problem_rows = batch.rows
        self._steps = 0

    @contextmanager
    def kept_if_stopped(self) -> Iterator["ActiveSet"]:
        """Open the attack's block. If that is stopped, the problem still gets the best points."""
        problem = self._surrogate.problem
        with problem.keeping_if_stopped(self._problem_rows, lambda: self.best.points):
            yield self

    @property
    def best(self) -> BestPoints:
        """The best point of each row of the first batch."""
        if self._best is not self._best_of_all:
            self._best_of_all.put(self.rows, self._best)
        return self._best_of_all

    @property
    def is_spent(self) -> bool:
        """Whether the problem's budget is used up, so that the attack has to stop."""
        return bool(self._surrogate.problem.spent())

    @property
    def surrogate(self) -> Surrogate:
        """The surrogate for the samples that are left."""
        return self._surrogate.on(self.batch)

    def observe(self, points: Tensor, output: Tensor, *, is_last: bool = False) -> Tensor | None:
        """Take a point for each sample that is left, with the surrogate's output for it.

        Return the positions among these points of the samples that stay, or None if all do.
        """
        problem = self._surrogate.problem
        goal = self.batch.goal
        if problem.random or problem.mixes_rows:
            self._best.points.copy_(points)
            return None
        self._steps += 1
        if self._surrogate.faithful:
            self._offer(points, output)
        else:  # Only the model itself can tell a success.
            rank = goal.rank(output).clamp(min=0)
            self._best.offer(BestPoints(points, rank, goal.class_of(output)), ties=True)
            if is_last or self._steps % _STEPS_PER_CHECK == 0:
                self._check_on_model()
        if is_last or self._steps % _STEPS_PER_LOOK:
            return None
        return self._drop_broken()

    def _offer(self, points: Tensor, output: Tensor) -> None:
        """Take points with the model's own output."""
        goal = self.batch.goal
        rank = goal.rank(output)  # This is negative where a point is adversarial.
        self._best.offer(BestPoints(points, rank, goal.class_of(output)), ties=True)
        self._is_broken |= is_safe_success(rank, output, self._surrogate.model.noise)

    def _check_on_model(self) -> None:
        points = self._best.points.clone()
        self._offer(points, self.surrogate.model.scores(points))

    def _drop_broken(self) -> Tensor | None:
        """Go on with the smallest usual batch that holds all the unbroken samples."""
        unbroken = int((~self._is_broken).sum())
        size = self._surrogate.model.usual_size(unbroken)
        if size >= len(self.rows):
            return None
        kept = self._is_broken.int().argsort(stable=True)[:size]
        self._best = self.best.select(self.rows[kept])
        self.batch = self.batch.select(kept)
        self.rows = self.rows[kept]
        self._is_broken = self._is_broken[kept]
        return kept
