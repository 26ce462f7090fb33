"""I4: on unbroken samples, the loss was still falling when the attack stopped."""

from dataclasses import replace

import numpy as np

from ..reporting import Evaluation, Indicator, IndicatorResult, Thresholds
from .rule import Count, Evidence, Rule, unless_iterative


def is_improving(losses: np.ndarray, rounding: float, thresholds: Thresholds) -> np.ndarray:
    """From losses (steps, n), NaN where unknown: whether the paper's D exceeds its limit, (n,).

    D is the fall of the best loss over the last steps, as a share of the loss's range.
    """
    known = np.isfinite(losses)
    first = losses[known.argmax(0), np.arange(losses.shape[1])]
    losses = np.where(known, losses, np.nan)
    best = np.fmin.accumulate(losses)
    earlier = best[max(0, len(best) - 1 - thresholds.convergence_window)]
    with np.errstate(all="ignore"):
        fall, spread = np.fmin(earlier, first) - best[-1], np.fmax.reduce(losses) - best[-1]
        is_real = fall > rounding * np.maximum(np.abs(best[-1]), 1)
        return np.logical_and(is_real, fall / spread > thresholds.convergence_limit)


def _count(evidence: Evidence) -> Count:
    unbroken = evidence.outcome.unbroken
    traced, improving = np.zeros((2, len(unbroken)), bool)
    for run in evidence.recording.curves:
        traced[run.samples] = True
        improving[run.samples] = is_improving(run.losses, run.rounding, evidence.thresholds)
    blind = evidence.resisted.any() and not (unbroken & traced).any()
    gap = "no loss was seen along the attack's path" if blind else None
    return Count.among(improving, unbroken & traced, gap=gap)


def _explain(result: IndicatorResult, evaluation: Evaluation) -> IndicatorResult:
    unstable = Indicator.UNSTABLE_PREDICTIONS.code
    if unstable not in evaluation.triggered or result.status == "not_applicable":
        return result
    distrust = f"not to be trusted while {unstable} is triggered: the loss curve is noisy"
    return replace(result, reason=result.reason or distrust, details={"trusted": False})


RULE = Rule(unless_iterative, _count, explain=_explain)
