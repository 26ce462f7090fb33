"""An attack that needs no gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import CPU, LossFunction, per_row
from .active_set import ActiveSet
from .problem import Batch
from .surrogate import Surrogate

_SHRINKAGE = 200  # of the window's area over a run; Square's own schedule has 512


@dataclass
class RandomSearch:
    """Redraws a shrinking window of the perturbation under Linf, after Andriushchenko et al."""

    surrogate: Surrogate
    loss: LossFunction
    queries: int
    start: Tensor  # a point for each row of the problem
    first: float  # the share of the features in the first window

    def __call__(self, batch: Batch) -> Tensor:
        active = ActiveSet(batch, self.surrogate)
        points = self.start[batch.rows].to(batch.threat.clean)
        lowest = torch.full((len(points),), math.inf, device=points.device)
        for number in range(self.queries):
            threat, trial = active.batch.threat, points.clone()
            if number:
                window, signs = self._window(trial, number / self.queries)
                trial[window] = threat.confine(threat.clean + signs * threat.radius)[window]
            scores, output = self.surrogate(trial.clone())
            loss = self.loss(scores, active.batch.goal).float()
            # A tie moves too, or a flat stretch could never be left.
            points, lowest = trial.where(per_row(loss <= lowest, trial), points), lowest.fmin(loss)
            kept = active.observe(points if self.surrogate.problem.random else trial, output)
            if kept is not None:
                if not len(kept):
                    break
                points, lowest = points[kept], lowest[kept]
        return active.best.points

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
