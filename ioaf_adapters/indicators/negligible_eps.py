"""An eps that is tiny beside the distance to the nearest adversarial example."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..attacks.minimum_norm import STEPS, nearest_distances
from ..core import NoGradient
from ..reporting import Finding, names
from .rule import Evidence
from .setup import with_evident_box

_NEGLIGIBLE = 20  # the distance, over eps
_MOSTLY, _KEPT = 0.75, 0.9  # so many of the correct samples keep that share of their margin
_LEAST, _MEASURED = 4, 8  # samples


@dataclass
class Distances:
    """One evaluation's. It searches only where the attack has hardly moved the margins."""

    _correct: int = 0
    _unmoved: int = 0
    _found: list[float] = field(default_factory=list)

    @property
    def _is_suspect(self) -> bool:
        return self._correct >= _LEAST and self._unmoved >= _MOSTLY * self._correct

    def add(self, evidence: Evidence, may_search: bool) -> None:
        call, outcome = evidence.recording.call, evidence.outcome
        threat, (correct,) = call.threat, (outcome.clean_margin > 0).nonzero()
        is_radius = call.has_ball and threat.p > 0 and not isinstance(threat.eps, Tensor)
        if not is_radius or not 0 < threat.largest_eps < math.inf or evidence.target:
            return
        kept = outcome.margin[correct] / outcome.clean_margin[correct]
        self._correct += len(correct)
        self._unmoved += int(np.count_nonzero(kept > _KEPT))
        rows = torch.from_numpy(correct[: _MEASURED - len(self._found)])
        is_due = may_search and self._is_suspect and not threat.is_manipulated
        if is_due and 0 < len(rows) * STEPS <= evidence.budget.left:
            (threat, goal), model = evidence.select(rows), call.model
            with suppress(NoGradient):
                self._found += nearest_distances(model, with_evident_box(threat), goal).tolist()

    def finding(self, norm: str | None, eps: float | None) -> Finding | None:
        if not eps or not self._is_suspect or len(self._found) < _LEAST:
            return None
        if not _NEGLIGIBLE * eps <= (distance := statistics.median(self._found)) < math.inf:
            return None
        hint = "" if norm == "Linf" else ": a radius such as 8/255 is for Linf"
        message = (
            f"eps={names.distance(eps)} is tiny: the nearest adversarial examples that we found "
            f"lie at an {norm} distance of {distance:.3g} (the median of {len(self._found)} "
            f"samples), which is {distance / eps:.0f} times as far. The accuracy says little about "
            "robustness. "
            f"Check the norm and the units of eps{hint}."
        )
        return Finding("eps-negligible", message)
