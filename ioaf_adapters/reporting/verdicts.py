"""This module judges an evaluation, from its records, its indicators and its findings.

Whoever changes any of those calls `with_findings`, so the verdict also holds after reports are
combined or another attack's examples are added. The verdict is the first of these that applies:

- "invalid": a finding shows that the accuracy does not describe the stated threat model.
- "unreliable": the accuracy is too high by more than the tolerance, or there is a sign of failure
  whose effect on the accuracy we could not measure.
- "not_checked": something went unmeasured. The finding "scored-otherwise" gives this verdict even
  where "unreliable" would apply.
- "no_known_failure".
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from . import advice
from .data import Accuracy, Evaluation, Finding, Records, Verdict, VerdictFields
from .indicators import Indicator
from .overstatement import BLINDING, gains, overstatement_of, sampling_interval

SCORED_OTHERWISE = "scored-otherwise"

_ROUNDING = 1e-9
_SILENT_SUCCESS = Indicator.SILENT_SUCCESS.code
_NOT_CONVERGED = Indicator.INCOMPLETE_OPTIMISATION.code
# If one of these still triggers after a repair, the repair's attacks have failed too.
_FAILED_REPAIR = (Indicator.UNAVAILABLE_GRADIENTS.code, Indicator.UNCONSTRAINED_FAILURE.code)
# The sanity checks test more than the counter-attack does, so it cannot clear their finding.
_SANITY_CHECK = "sanity-check"
# With these findings we could not read the attack, and `check_examples` is the way out.
_UNREADABLE_ATTACK = frozenset({"ambiguous", "not-covered", SCORED_OTHERWISE})


def with_findings(
    evaluation: Evaluation, findings: Iterable[Finding], **changes: Any
) -> Evaluation:
    """Return the evaluation with these findings in place of its own, and judge it again.

    `changes` are new values for any other fields.
    """
    evaluation = replace(evaluation, findings=list(findings), **changes)
    evaluation = replace(evaluation, tags=_tag_accuracies(evaluation.records))
    if evaluation.sample_records and evaluation.is_judged_by_size:
        evaluation = _with_overstatement(evaluation)

    is_our_repair = evaluation.received == "repaired"
    has_repair = evaluation.accuracy.repaired is not None and evaluation.remaining is not None
    if is_our_repair or has_repair:
        verdict, why = of_repair(evaluation)
        evaluation = replace(evaluation, repaired_verdict=verdict)
        if is_our_repair:
            return _with_verdict(evaluation, verdict, why)

    verdict = _verdict(evaluation)
    if verdict == "not_checked" and not _UNREADABLE_ATTACK.isdisjoint(evaluation.finding_codes):
        evaluation = replace(evaluation, advice=advice.CHECK_EXAMPLES)
    return _with_verdict(evaluation, verdict, evaluation.reason)


def _with_overstatement(evaluation: Evaluation) -> Evaluation:
    overstatement = None if _is_invalid(evaluation) else overstatement_of(evaluation)
    interval = sampling_interval(evaluation, evaluation.received)
    evaluation = replace(
        evaluation, overstatement=overstatement, sampling_interval=interval, advice=None
    )
    if is_too_high(evaluation) and evaluation.received != "repaired":
        return replace(evaluation, advice=advice.to_repair(evaluation))
    return evaluation


def _with_verdict(evaluation: Evaluation, verdict: Verdict, why: str | None) -> Evaluation:
    reason = why if verdict == "not_checked" else None
    return replace(evaluation, verdict=verdict, reason=reason)


def _tag_accuracies(records: Records) -> dict[str, list[float]]:
    """Return, for each accuracy of a multi-label task, the share on which each tag is right."""
    accuracies = {}
    for column, values in records.items():
        if column.startswith("tags_"):
            rows = [str(value) for value in values if value is not None]  # A row is like "0110".
            shares = [flags.count("1") / len(rows) for flags in zip(*rows, strict=False)]
            accuracies[column.removeprefix("tags_")] = shares
    return accuracies


def _verdict(evaluation: Evaluation) -> Verdict:
    if _is_invalid(evaluation):
        return "invalid"
    if SCORED_OTHERWISE in evaluation.finding_codes:
        return "not_checked"  # What we measured is not what the program reports.
    doubts = set(unanswered(evaluation))
    if "ambiguous" in evaluation.finding_codes and evaluation.is_judged_by_size:
        # Most short attacks have not converged, and without a known ball we cannot test the effect.
        doubts.discard(_NOT_CONVERGED)
    if is_too_high(evaluation) or doubts:
        return "unreliable"
    if _has_gaps(evaluation):
        return "not_checked"
    return "no_known_failure"


def _is_invalid(evaluation: VerdictFields) -> bool:
    return any(finding.effect == "invalid" for finding in evaluation.findings)


def _has_gaps(evaluation: Evaluation) -> bool:
    """Return whether something that the verdict needs went unmeasured."""
    if any(result.status == "not_measured" for result in evaluation.indicators.values()):
        return True
    if any(finding.effect == "not_checked" for finding in evaluation.findings):
        return True
    # The counter-attack may have been due, and have had no budget for any survivor.
    records: Any = evaluation.records
    was_due = "counter_attack" in records and any(share > 0.5 for share in records["best_point"])
    overstatement = evaluation.overstatement
    return was_due and overstatement is not None and not overstatement.samples


def is_too_high(evaluation: VerdictFields) -> bool:
    """Return whether the lower end of the overstatement exceeds the tolerance."""
    if evaluation.overstatement is None:
        return False
    return evaluation.overstatement.interval[0] > evaluation.tolerance + _ROUNDING


def unanswered(evaluation: Evaluation) -> list[str]:
    """Return the codes of the indicators and findings whose effect on the accuracy is not known."""
    codes = list(dict.fromkeys([*evaluation.triggered, *evaluation.weak_attack_codes]))
    best_point = evaluation.accuracy.best_point
    if best_point is None or not evaluation.is_judged_by_size:
        return codes
    answered = {_SILENT_SUCCESS}  # The lost successes are counted exactly.
    # An accuracy of about zero cannot be too high. Without eps, the distances still can.
    if best_point <= evaluation.tolerance and evaluation.eps is not None:
        answered.update(codes)
    elif _was_attacked_with_gradients(evaluation):
        answered.update([_NOT_CONVERGED, *evaluation.weak_attack_codes])
    answered.discard(_SANITY_CHECK)
    return [code for code in codes if code not in answered]


def _was_attacked_with_gradients(evaluation: VerdictFields) -> bool:
    """Return whether a stronger attack of ours has measured what a weak attack missed."""
    if evaluation.overstatement is None or not evaluation.overstatement.samples:
        return False
    return BLINDING.isdisjoint(evaluation.finding_codes)


def of_repair(evaluation: Evaluation) -> tuple[Verdict, str]:
    """Return the verdict on the repaired accuracy, and the reason for it."""
    tolerance = evaluation.tolerance + _ROUNDING
    # A repair has its own gradients, so the findings on the model's do not concern it.
    code_by_effect = {
        finding.effect: finding.code
        for finding in evaluation.findings
        if finding.code not in BLINDING
    }
    if "invalid" in code_by_effect:
        return "invalid", "the accuracy does not describe the stated threat model"
    if "repaired" in evaluation.sample_records:
        missed = sum(gains(evaluation, over="repaired"))
        if missed > tolerance * evaluation.samples:
            return "unreliable", f"another attack broke {missed:.0f} of the repair's survivors"
    if "not_checked" in code_by_effect:
        return "not_checked", f"see the finding {code_by_effect['not_checked']}"
    if (evaluation.accuracy.repaired or 0) <= tolerance:
        return "no_known_failure", "too few samples survive for the accuracy to be too high"
    if evaluation.remaining is None:
        return "not_checked", "no indicator was measured on this attack"
    failures = ", ".join(code for code in evaluation.remaining if code in _FAILED_REPAIR)
    if failures:
        return "unreliable", f"{failures} still triggered, and so may hide an error of any size"
    if evaluation.repair_unfinished or _NOT_CONVERGED in evaluation.remaining:
        return (
            "not_checked",
            "the repair was still breaking samples when it ended: raise its budget",
        )
    if evaluation.remaining:
        codes = ", ".join(evaluation.remaining)
        return "not_checked", f"the repair mitigates {codes}, but on this model we cannot test that"
    return "no_known_failure", "no indicator remains, and further attacks broke nothing"


def withheld(
    evaluation: Evaluation, finding: Finding, reported: float | None, **changes: Any
) -> Evaluation:
    """Return the evaluation without the accuracies that we measured, for the reason in `finding`.

    Its indicators stay. `reported` is the program's own accuracy, if that is known, and `changes`
    are new values for any other fields.
    """
    erased: dict[str, Any] = {
        "accuracy": Accuracy(reported=reported),
        "reason": finding.message,
        "overstatement": None,
        "sampling_interval": None,
        "advice": None,
        "records": {},
        "pictures": [],
        "curves": [],
        "repair": [],
        "remaining": None,
        "repair_unfinished": None,
        "repaired_verdict": None,
        "search": None,
    }
    return with_findings(evaluation, [*evaluation.findings, finding], **(erased | changes))
