"""Computes indicator I3: the attack met an adversarial example, and returned a point that is none.

Many attacks return their last iterate, although an earlier one was a success. The indicator
compares the attack's result with the recorded best point, and makes no query. On a random model the
best point must be a success on clearly more draws. In a segmentation, it must have clearly fewer
right pixels.
"""

from ..core import is_broken, is_clear_gain
from ..recording import Call
from .rule import Count, Evidence, Rule, unless_path

_LOST_PIXELS = 0.01  # of an image's pixels
_STOPPED = "early_stop keeps each sample's first success, so the library's own result is not known"
_UNSEEN = "on some unbroken samples the attack queried no point inside the ball"


def _count(evidence: Evidence) -> Count:
    outcome = evidence.outcome
    gain = outcome.broken_at_best - outcome.broken_as_returned
    is_result_unbroken = ~is_broken(1 - outcome.broken_as_returned)
    is_silent = ~outcome.unbroken & is_result_unbroken & is_clear_gain(gain)
    if outcome.pixels:
        gain = outcome.pixel_accuracies("reported") - outcome.pixel_accuracies("best_point")
        is_silent = gain >= _LOST_PIXELS
    is_path_unseen = evidence.resisted & ~evidence.recording.seen
    gap = _UNSEEN if is_path_unseen.any() else None
    return Count.among(is_silent, ~is_path_unseen, gap=gap)


def _not_applicable(call: Call, has_target: bool) -> str | None:
    if call.stopped_early:
        return _STOPPED
    return unless_path(call)


RULE = Rule(not_applicable=_not_applicable, from_path=_count)
