"""Finds an eps that is tiny beside the distance to the nearest adversarial example.

That usually means a wrong norm or wrong units, such as 8/255 under L2. Measuring distances costs
queries, so we do it only if the attack has hardly moved most margins, and only on a few samples.
An eps is negligible if those distances are far larger. Under L1 and L2, whose usual radii depend on
the size of the inputs, it is enough that they are several times as large and the attack changes
almost no prediction. Under Linf, a radius of a few levels is customary on any data.
"""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..attacks.minimum_norm import ROUGH_STEPS, rough_distances
from ..core import Cost, NoGradient
from ..reporting import Finding, names
from .rule import Evidence
from .setup import with_evident_box

# These are ratios of the distance to eps. The lower one needs that the attack broke at most that
# share of the correct samples.
_NEGLIGIBLE_RATIO = 20
_SMALL_RATIO = 8
_FEW_BROKEN = 0.1
# An evaluation is suspect if this share of the correct samples keeps that share of its margin. On
# a linear model, a sample keeps seven eighths of it at the lower ratio.
_UNMOVED_SHARE = 0.5
_KEPT_MARGIN = 0.85
_LEAST_SAMPLES = 4
_MEASURED_SAMPLES = 8


@dataclass
class Distances:
    """Collects the evidence for one evaluation, call by call."""

    _correct: int = 0
    _unmoved: int = 0
    _broken: int = 0
    _is_minimum_norm: bool = False
    _distances: list[float] = field(default_factory=list)

    @property
    def _is_suspect(self) -> bool:
        return self._correct >= _LEAST_SAMPLES and self._unmoved >= _UNMOVED_SHARE * self._correct

    def add(self, evidence: Evidence, may_search: bool) -> None:
        """Count the call's unmoved margins. If it `may_search`, measure distances when suspect."""
        call = evidence.recording.call
        outcome = evidence.outcome
        threat = call.threat
        has_one_radius = call.has_ball and threat.p > 0 and not isinstance(threat.eps, Tensor)
        if not has_one_radius or not 0 < threat.largest_eps < math.inf or evidence.target:
            return
        if evidence.recording.goal.is_by_pixel:  # An image has no nearest success.
            return
        (correct,) = (outcome.clean_margin > 0).nonzero()
        # The best points of a minimum-norm attack are ranked by distance, and have no margins.
        margins = outcome.returned_margin if threat.minimal else outcome.margin
        margin_kept = margins[correct] / outcome.clean_margin[correct]
        self._is_minimum_norm = threat.minimal
        self._broken += int(np.count_nonzero(~outcome.unbroken[correct]))
        self._correct += len(correct)
        self._unmoved += int(np.count_nonzero(margin_kept > _KEPT_MARGIN))
        if may_search and self._is_suspect and not threat.is_manipulated:
            self._measure(evidence, correct[: _MEASURED_SAMPLES - len(self._distances)])

    def _measure(self, evidence: Evidence, rows: np.ndarray) -> None:
        budget = evidence.budget
        cost = Cost(len(rows), passes=1) * ROUGH_STEPS
        is_needed = len(self._distances) < _LEAST_SAMPLES
        if not len(rows) or not is_needed or not budget.raised_limit.covers(budget.spent + cost):
            return
        threat, goal = evidence.select(torch.from_numpy(rows))
        model = evidence.recording.call.model
        with suppress(NoGradient):
            self._distances += rough_distances(model, with_evident_box(threat), goal).tolist()

    def finding(self, norm: str | None, eps: float | None) -> Finding | None:
        """Return the finding for the evaluation's `norm` and `eps`, if that eps is negligible."""
        if not eps or not self._is_suspect or len(self._distances) < _LEAST_SAMPLES:
            return None
        distance = statistics.median(self._distances)
        changes_little = self._broken <= _FEW_BROKEN * self._correct
        least_ratio = _SMALL_RATIO if changes_little and norm != "Linf" else _NEGLIGIBLE_RATIO
        if not least_ratio * eps <= distance < math.inf:
            return None
        hint = "" if norm == "Linf" else ": a radius such as 8/255 is for Linf"
        message = (
            f"eps={names.distance(eps)} is tiny: the nearest adversarial examples that we found "
            f"lie at an {norm} distance of {distance:.3g} (the median of {len(self._distances)} "
            f"samples), which is {distance / eps:.0f} times as far. The attack broke "
            f"{self._broken} of {self._correct} samples, so the accuracy says little about "
            f"robustness. Check the norm and the units of eps{hint}."
        )
        if self._is_minimum_norm:
            message += (
                " This attack seeks the nearest example, and whatever it finds beyond eps is "
                "clipped or dropped."
            )
        return Finding("eps-negligible", message)
