"""Finds the signs of failure that need no judgment of success, from an attack's own loss.

For a detector, a speech recogniser or tokens, we may not know what a success is. We still see the
loss that the program differentiates at each step, which is one number for the whole batch, and the
gradient that reaches the model's inputs. They show three things:

- I1: that gradient is missing, zero or not finite.
- I4: the loss was still improving when the attack stopped.
- The finding `lost-loss`: the attack ended on a clearly worse loss than it had passed through.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ..reporting import Evaluation, Finding, Indicator, IndicatorResult, Thresholds
from ..reporting.data import Curve
from .incomplete_optimisation import is_improving

LOST_LOSS = "lost-loss"

# A reason may name these tasks.
DETECTOR = "a detector"
SPEECH = "a recogniser of speech or text"
EMBEDDINGS = "an embedding model"
REGRESSION = "a regression"

TOKENS = (
    "the attack replaces tokens, which is not supported: it needs another threat model than a ball "
    "around the inputs, and no argument supplies that"
)
_SAY_SUCCESS = (
    "and we cannot tell what a success is. Say that with margin=lambda output, y: ..., or with "
    "--margin FILE:FUNC under ioaf run"
)

_LOST_SHARE = 0.1  # of the progress from the first loss to the best
_MOST_CURVES = 6
_MOST_CURVE_POINTS = 150
_NEEDS_SUCCESS = "it needs to know what a success is"
_BY_BATCH = "the loss is that of a whole batch, so all of its samples count alike"


def reason_for(task: str | None, output_in_words: str = "") -> str:
    """Return why an attack is not judged, given its task or else what its model returns."""
    if task:
        return f"the model seems to be {task}, {_SAY_SUCCESS}"
    return f"the model gives {output_in_words}, {_SAY_SUCCESS}"


@dataclass(frozen=True)
class LossPath:
    """Holds what one call of an attack has shown without any judgment of success.

    Attributes:
        losses: The loss at each step of its last run, turned so that the attack lowers it.
        rounding: The relative rounding error of those.
        has_gradient: Whether each sample had a usable gradient at the first step.
        keeps_best: Whether the attack may have returned earlier points than its last.
    """

    losses: np.ndarray
    rounding: float
    has_gradient: np.ndarray
    keeps_best: bool


@dataclass
class UnjudgedSigns:
    """Adds up the paths of one evaluation's calls."""

    thresholds: Thresholds
    _samples: int = 0
    _without_gradient: int = 0
    _with_curve: int = 0
    _improving: int = 0
    _batches: int = 0
    _lost_shares: list[float] = field(default_factory=list)
    _curves: list[Curve] = field(default_factory=list)

    def add(self, path: LossPath) -> None:
        samples = len(path.has_gradient)
        self._samples += samples
        self._without_gradient += samples - int(path.has_gradient.sum())
        self._batches += 1
        losses = path.losses
        if len(losses) < 2 or not np.isfinite(losses).all():
            return
        self._with_curve += samples
        if is_improving(losses[:, None], path.rounding, self.thresholds)[0]:
            self._improving += samples
        progress = losses[0] - losses.min()
        lost = losses[-1] - losses.min()
        is_beyond_rounding = lost > path.rounding * np.abs(losses).max()
        is_lost = is_beyond_rounding and lost > _LOST_SHARE * progress and not path.keeps_best
        if is_lost:
            self._lost_shares.append(lost / max(progress, lost))
        if len(self._curves) < _MOST_CURVES:
            self._curves.append(_curve_of(losses, self._batches - 1, marks_best=bool(is_lost)))

    def applied(self, evaluation: Evaluation) -> Evaluation:
        """Return the evaluation with these signs as its indicators, curves and a finding."""
        unknown = IndicatorResult("not_applicable", reason=_NEEDS_SUCCESS)
        indicators = {indicator.code: unknown for indicator in Indicator}
        gradients = Indicator.UNAVAILABLE_GRADIENTS
        indicators[gradients.code] = self._result(gradients, self._without_gradient, self._samples)
        convergence = Indicator.INCOMPLETE_OPTIMISATION
        result = IndicatorResult("not_measured", reason="we saw its loss at fewer than two steps")
        if self._with_curve:
            result = self._result(convergence, self._improving, self._with_curve, _BY_BATCH)
        indicators[convergence.code] = result
        findings = list(evaluation.findings)
        if self._lost_shares:
            findings.append(self._lost_loss())
        return replace(evaluation, indicators=indicators, findings=findings, curves=self._curves[:])

    def _result(
        self, indicator: Indicator, count: int, samples: int, reason: str | None = None
    ) -> IndicatorResult:
        if indicator.triggers(count, samples, vars(self.thresholds)):
            return IndicatorResult("triggered", count, samples, reason)
        return IndicatorResult("clear", count, samples)

    def _lost_loss(self) -> Finding:
        message = (
            f"In {len(self._lost_shares)} of {self._batches} batches, the attack passed through a "
            f"better loss than it ended on, and gave up as much as {max(self._lost_shares):.0%} of "
            "its progress. Keep each sample's best point, or take smaller steps at the end."
        )
        return Finding(LOST_LOSS, message)


def _curve_of(losses: np.ndarray, batch: int, *, marks_best: bool) -> Curve:
    best_step = int(losses.argmin())
    evenly_spaced = np.linspace(0, len(losses) - 1, min(len(losses), _MOST_CURVE_POINTS))
    steps = np.union1d(evenly_spaced.round().astype(int), [best_step])
    marked_step = best_step if marks_best else None
    return Curve(batch, steps.tolist(), losses[steps].tolist(), marked_step, None, broken=False)
