"""What is left of a call when it has returned."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from ..core import RESULT_TOLERANCE, BestPoints, Goal, Model, Region, per_row
from .call import Call


@dataclass(frozen=True)
class RunLosses:
    """One run's `losses`, shape (steps, k), on k `samples`, and the `best_step` of each."""

    samples: np.ndarray
    losses: np.ndarray
    best_step: np.ndarray
    rounding: float  # of the losses, as a share


@dataclass(frozen=True)
class Recording:
    """Points have the shape of the clean inputs, and other tensors and arrays shape (n,)."""

    call: Call
    returned: Tensor
    best: BestPoints  # on the attack's path
    latest: Tensor  # iterate, feasible or not, if the call keeps it; or else the clean input
    seen: np.ndarray  # whether any query was feasible
    escaped: np.ndarray  # of a minimum-norm attack: whether any query was adversarial at all
    first_success: np.ndarray  # the steps before it
    curves: tuple[RunLosses, ...]  # of a sample's runs, the last one here came closest
    queries: int
    unmatched: int
    gradient_steps: int
    repeats: int  # gradients per step, of an observed attack
    is_uneven: bool = False  # whether its batches had other sizes than ours will have
    stopped: Tensor | None = None  # by `early_stop`
    library_successes: np.ndarray | None = None  # the library's own flags, if we saw any

    @property
    def goal(self) -> Goal:
        if self.call.goal is None:
            raise ValueError("the attack's labels were not seen")
        return self.call.goal

    @cached_property
    def last(self) -> Tensor:
        """The `latest` iterate where it is feasible, and otherwise the clean input."""
        threat, points = self.call.threat, self.latest
        if points is threat.clean:
            return points
        region = Region(threat, RESULT_TOLERANCE) if self.call.inferred else Region(threat)
        return points.where(per_row(region.contains(points), points), threat.clean)

    def curve_of(self, sample: int) -> tuple[np.ndarray, int] | None:
        """The losses in the run that came closest, shape (steps,), and that run's best step."""
        for run in reversed(self.curves):
            for column in np.flatnonzero(run.samples == sample):
                return run.losses[:, column], int(run.best_step[column])
        return None

    def within(self, call: Call, *candidates: BestPoints) -> "Recording":
        """For an attack whose ball is known only afterwards: with the best of those inside it."""
        region, best = Region(call.threat, RESULT_TOLERANCE), BestPoints.none(call.threat.clean)
        for each in candidates:
            best.offer(replace(each, rank=each.rank.where(region.contains(each.points), math.inf)))
        return replace(self, call=call, best=best)

    def transferred(self, target: Model, returned: Tensor) -> "Recording":
        """As if `target` had decided success. The path is gone, but for its best points."""
        rank = self.goal.rank(target.scores(self.best.points))
        best = replace(self.best, rank=rank.where(self.best.rank.isfinite(), math.inf))
        call = replace(self.call, keeps_successes=True)
        return replace(self, call=call, returned=returned, best=best)
