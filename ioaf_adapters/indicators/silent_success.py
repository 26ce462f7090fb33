"""I3: the path held an adversarial example, and the library returned a point that is none."""

from ..recording import Call
from ..reporting.overstatement import CLEAR_GAIN
from .rule import Count, Evidence, Rule, unless_path

_STOPPED = "early_stop keeps each sample's first success, so the library's own result is not known"
_BLIND = "on some unbroken samples the attack queried no point inside the ball"


def _count(evidence: Evidence) -> Count:
    outcome = evidence.outcome
    gain = outcome.broken_at_best - outcome.broken_as_returned
    silent = ~outcome.unbroken & (outcome.broken_as_returned <= 0.5) & (gain >= CLEAR_GAIN)
    blind = evidence.resisted & ~evidence.recording.seen
    return Count.among(silent, ~blind, gap=_BLIND if blind.any() else None)


def _not_applicable(call: Call, _: bool) -> str | None:
    return _STOPPED if call.stopped_early else unless_path(call)


RULE = Rule(_not_applicable, _count)
