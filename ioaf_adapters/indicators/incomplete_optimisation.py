"""Computes indicator I4: on unbroken samples, the loss was still falling when the attack stopped.

More steps might then have broken them. The indicator reads the recorded loss curves, and makes no
query. Following Pintor et al., D is the fall of the best loss over the last few steps, as a share
of the range of the whole curve. A sample counts if D exceeds a limit and the fall is no rounding.
"""

from dataclasses import replace

import numpy as np

from ..reporting import Evaluation, Indicator, IndicatorResult, Thresholds
from .rule import Count, Evidence, Rule, unless_iterative


def is_improving(losses: np.ndarray, rounding: float, thresholds: Thresholds) -> np.ndarray:
    """Return whether each sample's D exceeds its limit, shape (n,).

    `losses` has shape (steps, n), with NaN where unknown. `rounding` is their relative error.
    """
    is_known = np.isfinite(losses)
    first_known = losses[is_known.argmax(0), np.arange(losses.shape[1])]
    losses = np.where(is_known, losses, np.nan)
    best_so_far = np.fmin.accumulate(losses)
    best = best_so_far[-1]
    before_window = best_so_far[max(0, len(best_so_far) - 1 - thresholds.convergence_window)]
    with np.errstate(all="ignore"):
        fall = np.fmin(before_window, first_known) - best  # A short curve begins in the window.
        spread = np.fmax.reduce(losses) - best
        is_beyond_rounding = fall > rounding * np.maximum(np.abs(best), 1)
        return np.logical_and(is_beyond_rounding, fall / spread > thresholds.convergence_limit)


def _count(evidence: Evidence) -> Count:
    unbroken = evidence.outcome.unbroken
    has_curve = np.zeros(len(unbroken), bool)
    improving = np.zeros(len(unbroken), bool)
    for run in evidence.recording.curves:
        has_curve[run.samples] = True
        improving[run.samples] = is_improving(run.losses, run.rounding, evidence.thresholds)
    looked_at = unbroken & has_curve
    gap = None
    if evidence.resisted.any() and not looked_at.any():
        gap = "no loss was seen along the attack's path"
    return Count.among(improving, looked_at, gap=gap)


def _explain(result: IndicatorResult, evaluation: Evaluation) -> IndicatorResult:
    unstable = Indicator.UNSTABLE_PREDICTIONS.code
    if unstable not in evaluation.triggered or result.status == "not_applicable":
        return result
    distrust = f"not to be trusted while {unstable} is triggered: the loss curve is noisy"
    return replace(result, reason=result.reason or distrust, details={"trusted": False})


RULE = Rule(not_applicable=unless_iterative, from_path=_count, explain=_explain)
