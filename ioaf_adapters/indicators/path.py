"""The indicators that are read off the attack's own path, at no further cost."""

import math

import torch
from torch import Tensor

from ..tracing.best_point import Outcome
from ..tracing.recorder import Recorder
from ..tracing.threat import precise, resolution
from .count import Count

# On a random model, a share of draws that goes from just under half to just over it is noise.
_CLEAR_GAIN = 0.25


def decrement(curve: Tensor, window: int) -> Tensor:
    """The paper's D: the fall of the best loss over the last steps, as a share of its range.

    `curve` has one row per step. NaN for a sample with fewer than two finite losses.
    """
    rounding = 4 * resolution(curve.dtype)
    curve, known = precise(curve), curve.isfinite()
    best = curve.where(known, math.inf).cummin(0).values
    first = curve.gather(0, known.int().argmax(0, keepdim=True))[0]
    fall = torch.minimum(best[max(0, len(best) - 1 - window)], first) - best[-1]
    spread = curve.where(known, -math.inf).amax(0) - best[-1]
    share = (fall / spread).where(fall > rounding * best[-1].abs().clamp(min=1), 0)
    return share.where(known.sum(0) > 1, math.nan)


def silent_success(recorder: Recorder, outcome: Outcome) -> Count:
    gain = outcome.broken_at_best - outcome.broken_as_returned
    silent = ~outcome.unbroken & (outcome.broken_as_returned <= 0.5) & (gain >= _CLEAR_GAIN)
    blind = _standing(outcome) & ~recorder.seen
    count = Count.among(silent, ~blind)
    if blind.any():
        count.gap = "on some unbroken samples the attack queried no point inside the ball"
    return count


def incomplete_optimisation(recorder: Recorder, outcome: Outcome, limit: float) -> Count:
    traced = recorder.progress.isfinite()
    count = Count.among(recorder.progress > limit, outcome.unbroken & traced)
    if _standing(outcome).any() and not count.of:
        count.gap = "no loss was seen along the attack's path"
    return count


def transfer_failure(outcome: Outcome) -> Count:
    return Count.among(outcome.unbroken & (outcome.fools_attacked_model > 0.5))


def unbounded_failure(recorder: Recorder, outcome: Outcome) -> Count:
    """I6 for an attack that has no bound to lift."""
    return Count.among(outcome.unbroken & (outcome.correct > 0.5) & ~recorder.escaped)


def _standing(outcome: Outcome) -> Tensor:
    """Unbroken samples that the library had a reason to attack: it skips misclassified ones."""
    return outcome.unbroken & (outcome.correct > 0.5) & (outcome.fools_attacked_model == 0)
