"""Holds what the recorder has kept of one attack call, once the attack has returned.

A `Recording` does not change. `Choice` picks the best points from it, and the indicators read its
loss curves and counts. The "path" is the sequence of points at which the attack queried the model.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from ..core import RESULT_TOLERANCE, BestPoints, Cost, Goal, Model, Region, per_row
from .call import Call


@dataclass(frozen=True)
class RunLosses:
    """Holds the `losses` of one run of the attack on k `samples`, shape (steps, k).

    `best_step` is the step at which each sample had its best point, and `rounding` is the relative
    rounding error of the losses.
    """

    samples: np.ndarray
    losses: np.ndarray
    best_step: np.ndarray
    rounding: float


@dataclass(frozen=True)
class Recording:
    """Points have the shape of the clean inputs, and other tensors and arrays shape (n,)."""

    call: Call
    returned: Tensor
    best: BestPoints  # These are the best feasible points on the attack's path.
    # This is the latest iterate, feasible or not, if the call keeps it, or else the clean input.
    latest: Tensor
    seen: np.ndarray  # This flags the samples that had a feasible query.
    # Under a minimum-norm attack, this flags those with an adversarial query at any distance.
    escaped: np.ndarray
    first_success: np.ndarray  # So many steps came before the sample's first success.
    curves: tuple[RunLosses, ...]  # Of a sample's runs, the last one here came closest.
    cost: Cost  # This is what the attack sent to the model.
    unmatched: int  # So many of those rows belonged to no sample.
    gradient_steps: int
    repeats: int  # An observed attack took so many gradients at each step.
    is_uneven: bool = False  # The attack's batches had other sizes than ours will have.
    stopped: Tensor | None = None  # This flags the samples that `early_stop` left out.
    library_successes: np.ndarray | None = None  # These are the library's own flags, if we saw any.
    overwritten: int = 0  # The attack wrote into so many of the program's own clean inputs.

    @property
    def goal(self) -> Goal:
        if self.call.goal is None:
            raise ValueError("the attack's labels were not seen")
        return self.call.goal

    @cached_property
    def last(self) -> Tensor:
        """This is the `latest` iterate where it is feasible, and otherwise the clean input."""
        threat = self.call.threat
        if self.latest is threat.clean:
            return self.latest
        region = Region(threat, RESULT_TOLERANCE) if self.call.inferred else Region(threat)
        is_feasible = per_row(region.contains(self.latest), self.latest)
        return self.latest.where(is_feasible, threat.clean)

    def curve_of(self, sample: int) -> tuple[np.ndarray, int] | None:
        """Return the losses of the run that came closest, shape (steps,), and its best step."""
        for run in reversed(self.curves):
            columns = np.flatnonzero(run.samples == sample)
            if len(columns):
                return run.losses[:, columns[0]], int(run.best_step[columns[0]])
        return None

    def within(self, call: Call, *candidates: BestPoints) -> "Recording":
        """Return the recording for an attack whose ball became known only afterwards.

        `call` has that ball, and the new best points are the best `candidates` inside it.
        """
        region = Region(call.threat, RESULT_TOLERANCE)
        best = BestPoints.none(call.threat.clean)
        for candidate in candidates:
            rank = candidate.rank.where(region.contains(candidate.points), math.inf)
            best.offer(replace(candidate, rank=rank))
        return replace(self, call=call, best=best)

    def transferred(self, target: Model, returned: Tensor) -> "Recording":
        """Return the recording as if `target` had decided success.

        The path is gone, so only its best points are scored again.
        """
        rank = self.goal.rank(target.under(self.call.threat.for_target()).scores(self.best.points))
        best = replace(self.best, rank=rank.where(self.best.rank.isfinite(), math.inf))
        call = replace(self.call, keeps_successes=True)
        return replace(self, call=call, returned=returned, best=best)
