"""Computes indicator I5: the result fools the attacked model, and no point fools the target.

It applies where the attack runs on a surrogate, and another model, the target, decides success. The
attack has then done its work, and the surrogate is too unlike the target. It makes no query.
"""

from ..recording import Call
from .rule import Count, Evidence, Rule, is_unseen


def _count(evidence: Evidence) -> Count:
    return Count.among(evidence.outcome.unbroken & (evidence.outcome.fools_attacked_model > 0.5))


def _not_applicable(call: Call, has_target: bool) -> str | None:
    if is_unseen(call):
        return "the model that was attacked is not known"
    if call.goal and call.goal.is_by_pixel:
        return "a segmentation has no single success that could fail to transfer"
    if has_target:
        return None
    return "no target was given"


RULE = Rule(not_applicable=_not_applicable, from_path=_count)
