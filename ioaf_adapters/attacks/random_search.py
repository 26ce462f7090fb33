"""An attack that needs no gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import CPU, LossFunction, Threat, flat, per_row, precise
from ..core.tensors import largest
from .active_set import ActiveSet
from .problem import Batch
from .surrogate import Surrogate

_SHRINKAGE = 200  # of the window's area over a run; Square's own schedule has 512
_STEP = 0.5  # of eps, at first, under L2 and L1


@dataclass
class RandomSearch:
    """Redraws a shrinking window of the perturbation, after Andriushchenko et al.'s Square."""

    surrogate: Surrogate
    loss: LossFunction
    queries: int
    start: Tensor  # a point for each row of the problem
    first: float  # the share of the features in the first window

    def __call__(self, batch: Batch) -> Tensor:
        with ActiveSet(batch, self.surrogate) as active:
            self._search(active, self.start[batch.rows].to(batch.threat.clean))
        return active.best.points

    def _search(self, active: ActiveSet, points: Tensor) -> None:
        lowest = torch.full((len(points),), math.inf, device=points.device)
        for number in range(self.queries):
            trial = self._trial(active.batch.threat, points, number) if number else points
            scores, output = active.surrogate(trial.clone())
            loss = self.loss(scores, active.batch.goal).float()
            # A tie moves too, or a flat stretch could never be left.
            points, lowest = trial.where(per_row(loss <= lowest, trial), points), lowest.fmin(loss)
            kept = active.observe(points if self.surrogate.problem.random else trial, output)
            if active.is_spent or not len(active.rows):
                return
            if kept is not None:
                points, lowest = points[kept], lowest[kept]

    def _trial(self, threat: Threat, points: Tensor, number: int) -> Tensor:
        if threat.p == 0:
            return self._swapped(threat, points, number / self.queries)
        window, signs = self._window(points, number / self.queries)
        if threat.p == math.inf:
            trial = points.clone()
            trial[window] = threat.confine(threat.clean + signs * threat.radius)[window]
            return trial
        step = torch.zeros_like(precise(points))
        step[window] = signs.to(step).expand_as(step)[window]
        length = _STEP * (1 - number / self.queries) * threat.radius
        return threat.project(points + length * threat.unit(step))

    def _swapped(self, threat: Threat, points: Tensor, done: float) -> Tensor:
        """Some changed features give way to others, as in Croce et al.'s Sparse-RS (2022)."""
        count = max(1, round(self.first * _SHRINKAGE ** -math.sqrt(done) * threat.largest_eps))
        corner = threat.confine(threat.clean + threat.radius * threat.random_direction().sign())
        is_changed, luck = points != threat.clean, torch.rand_like(precise(points))
        is_free = ~is_changed & (corner != threat.clean)
        new = largest(flat(luck * is_free), torch.full_like(flat(luck)[:, :1], count))
        worth = luck * (is_changed | is_free) + is_changed + 2 * (new.view_as(luck) & is_free)
        return points.where(is_changed, corner).where(threat.fewest(worth), threat.clean)

    def _window(self, points: Tensor, done: float) -> tuple[tuple[slice, ...], Tensor]:
        kept = 2 if points.ndim > 3 else 1  # images keep their channels together
        sides = points.shape[kept:]
        part = (self.first * _SHRINKAGE ** -math.sqrt(done)) ** (1 / len(sides))
        window = [slice(None)] * kept
        for side in sides:
            length = max(1, round(side * part))
            start = int(torch.randint(side - length + 1, (), device=CPU))
            window.append(slice(start, start + length))
        shape = (*points.shape[:kept], *[1] * len(sides)) if points.ndim > 3 else points.shape
        return tuple(window), torch.randint(2, shape, device=points.device) * 2 - 1
