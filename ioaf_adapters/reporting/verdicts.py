"""This module judges an evaluation, from its records, its indicators and its findings.

Whoever changes any of those calls `with_findings`, so the verdict also holds after reports are
combined or another attack's examples are added. The verdict is the first of these that applies:

- "invalid": a finding shows that the accuracy does not describe the stated threat model.
- "unreliable": the accuracy is too high or too low by more than the tolerance, or there is a sign
  of failure whose effect on the accuracy we could not measure.
- "not_checked": something went unmeasured. The finding "scored-otherwise" gives this verdict even
  where "unreliable" would apply.
- "no_known_failure".

An attack whose success we cannot judge has no accuracy, and is always "not_checked".
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from . import (
    advice,
    certificates,
    chance,
    lowest_miou,
    lucky_draws,
    pixel_overstatement,
    segmentation,
)
from .chance import SHARE_ROUNDING
from .data import (
    MARGIN_WITHOUT_GRADIENT,
    NOT_JUDGED,
    Accuracy,
    Evaluation,
    Finding,
    Overstatement,
    Records,
    Verdict,
    VerdictFields,
    weighted_mean,
)
from .indicators import Indicator
from .likeliest_cause import SINGLE_STEP, cause_of, single_step_finding
from .overstatement import BLINDING, gains, overstatement_of, sampling_interval

SCORED_OTHERWISE = "scored-otherwise"

_SILENT_SUCCESS = Indicator.SILENT_SUCCESS.code
_NO_TRANSFER = Indicator.TRANSFER_FAILURE.code
_NOT_CONVERGED = Indicator.INCOMPLETE_OPTIMISATION.code
# If one of these still triggers after a repair, the repair's attacks have failed too.
_FAILED_REPAIR = (Indicator.UNAVAILABLE_GRADIENTS.code, Indicator.UNCONSTRAINED_FAILURE.code)
# The sanity checks test more than the counter-attack does, so it cannot clear their finding.
_SANITY_CHECK = "sanity-check"
# With these findings we could not read the attack, and `check_examples` is the way out.
_UNREADABLE_ATTACK = frozenset({"ambiguous", "not-covered", SCORED_OTHERWISE})
# Most short attacks have not converged. Without a known ball, or a gradient of the stated margin,
# we cannot test the effect of that, and do not hold it against the attack.
_UNTESTABLE = frozenset({"ambiguous", MARGIN_WITHOUT_GRADIENT})
# These findings follow from the records, and are worked out afresh whenever those change.
_DERIVED = (lucky_draws.CODE, SINGLE_STEP, certificates.BROKEN)
_NO_PIXELS = "every pixel has the ignored label, so there is no pixel accuracy"


def with_findings(
    evaluation: Evaluation, findings: Iterable[Finding], **changes: Any
) -> Evaluation:
    """Return the evaluation with these findings in place of its own, and judge it again.

    `changes` are new values for any other fields.
    """
    evaluation = replace(evaluation, findings=list(findings), **changes)
    evaluation = replace(
        evaluation,
        findings=[finding for finding in evaluation.findings if _stands(finding, evaluation)],
        tags=_tag_accuracies(evaluation.records),
        miou=segmentation.mious(evaluation.sample_records),
        miou_overstatement=None,
        standard_error=chance.standard_errors(evaluation),
        understatement=None,
        likeliest_cause=None,
        certified=certificates.share(evaluation),
    )
    broken_certificate = certificates.finding(evaluation)
    if broken_certificate:
        evaluation = replace(evaluation, findings=[broken_certificate, *evaluation.findings])
    if not evaluation.is_judged:
        why = next(finding.message for finding in evaluation.findings if finding.code == NOT_JUDGED)
        return _with_verdict(evaluation, "not_checked", why)
    if evaluation.is_segmentation and evaluation.sample_records and evaluation.miou is None:
        return _with_verdict(evaluation, "not_checked", _NO_PIXELS)
    if evaluation.sample_records and evaluation.is_judged_by_size:
        evaluation = _with_error(evaluation)

    is_our_repair = evaluation.received == "repaired"
    has_repair = evaluation.accuracy.repaired is not None and evaluation.remaining is not None
    if is_our_repair or has_repair:
        verdict, why = of_repair(evaluation)
        evaluation = replace(evaluation, repaired_verdict=verdict)
        if is_our_repair:
            return _with_verdict(evaluation, verdict, why)

    verdict = verdict_on_attack(evaluation)
    if verdict == "not_checked" and not _UNREADABLE_ATTACK.isdisjoint(evaluation.finding_codes):
        evaluation = replace(evaluation, advice=advice.to_check_examples(evaluation))
    return _with_verdict(evaluation, verdict, evaluation.reason)


def with_variances(evaluation: Evaluation, **variances: float | None) -> Evaluation:
    """Return the evaluation with the variances of these accuracies' counts, and judge it again.

    A deterministic model has None for them.
    """
    records = evaluation.sample_records
    for accuracy, variance in variances.items():
        if variance is not None:
            records = chance.with_variance(records, accuracy, variance)
    if records is evaluation.sample_records:
        return evaluation
    if evaluation.records:
        return with_findings(evaluation, evaluation.findings, records=records)
    return with_findings(evaluation, evaluation.findings, search_records=records)


def _stands(finding: Finding, evaluation: Evaluation) -> bool:
    """Return False for a finding that is derived afresh, or that chance explains."""
    if finding.code == "repaired" and evaluation.standard_error:
        return _sure_gain_of_repair(evaluation, over="best_point") > 0
    return finding.code not in _DERIVED


def _sure_gain_of_repair(evaluation: Evaluation, over: str) -> float:
    """Return how far the repaired accuracy lies below this one, less what chance may explain."""
    before = chance.column_sum(evaluation.records, over) or 0
    gain = before / evaluation.samples - (evaluation.accuracy.repaired or 0)
    return gain - chance.by_chance(evaluation, over, "repaired")


def _with_error(evaluation: Evaluation) -> Evaluation:
    """Say by how much the accuracy is too high or too low, why, and what to do about it."""
    interval = sampling_interval(evaluation, evaluation.received)
    evaluation = replace(evaluation, overstatement=None, sampling_interval=interval, advice=None)
    if _is_invalid(evaluation):
        return evaluation
    if evaluation.is_segmentation:
        evaluation = _with_error_of_pixels(evaluation)
    else:
        evaluation = _with_error_of_samples(evaluation)
    if not is_too_high(evaluation):
        return evaluation

    cause = cause_of(evaluation)
    evaluation = replace(evaluation, likeliest_cause=cause)
    if cause.code == SINGLE_STEP:
        findings = [*evaluation.findings, single_step_finding(evaluation)]
        evaluation = replace(evaluation, findings=findings)
    if evaluation.received == "repaired":
        return evaluation
    return replace(evaluation, advice=advice.to_repair(evaluation))


def _with_error_of_samples(evaluation: Evaluation) -> Evaluation:
    evaluation = replace(evaluation, overstatement=_overstatement_beyond_chance(evaluation))
    unlucky = lucky_draws.finding(evaluation)
    if unlucky:
        evaluation = replace(evaluation, findings=[unlucky, *evaluation.findings])
        evaluation = replace(evaluation, understatement=lucky_draws.understatement(evaluation))
    return evaluation


def _with_error_of_pixels(evaluation: Evaluation) -> Evaluation:
    """The two measures have an overstatement together, or neither has."""
    of_miou = lowest_miou.overstatement_of(evaluation)
    if not of_miou and not pixel_overstatement.is_measured(evaluation):
        return evaluation
    of_pixels = pixel_overstatement.overstatement_of(evaluation)
    return replace(evaluation, overstatement=of_pixels, miou_overstatement=of_miou)


def _overstatement_beyond_chance(evaluation: Evaluation) -> Overstatement | None:
    """A repair's lower accuracy counts only as far as the two standard errors allow."""
    overstatement = overstatement_of(evaluation)
    is_by_repair = evaluation.accuracy.repaired is not None and evaluation.received != "repaired"
    if overstatement is None or not is_by_repair or not evaluation.standard_error:
        return overstatement
    low, high = overstatement.interval
    sure_gain = _sure_gain_of_repair(evaluation, over=evaluation.received)
    return replace(overstatement, interval=[max(overstatement.proved, min(low, sure_gain)), high])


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


def verdict_on_attack(evaluation: Evaluation) -> Verdict:
    """Return the verdict on the program's accuracy, by its error, indicators and findings."""
    if _is_invalid(evaluation):
        return "invalid"
    if SCORED_OTHERWISE in evaluation.finding_codes:
        return "not_checked"  # What we measured is not what the program reports.
    doubts = set(unanswered(evaluation))
    if not _UNTESTABLE.isdisjoint(evaluation.finding_codes) and evaluation.is_judged_by_size:
        doubts.discard(_NOT_CONVERGED)
    if is_too_high(evaluation) or evaluation.understatement or doubts:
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
    broken_at = 0 if evaluation.is_segmentation else 0.5
    has_survivors = any(share > broken_at for share in records.get("best_point", ()))
    was_due = "counter_attack" in records and has_survivors
    overstatement = evaluation.overstatement
    return was_due and overstatement is not None and not overstatement.samples


def is_too_high(evaluation: VerdictFields) -> bool:
    """Return whether the lower end of the overstatement, or that of the mIoU, is beyond tolerance.

    An accuracy that unlucky draws have made too low is not, however weak its attack was.
    """
    if evaluation.overstatement is None or evaluation.understatement:
        return False
    error = max(evaluation.overstatement.interval[0], evaluation.miou_overstatement or 0)
    return error > evaluation.tolerance + SHARE_ROUNDING


def _is_about_zero(evaluation: Evaluation, accuracy: str) -> bool:
    """Return whether the accuracy of this name, and its mIoU if any, are within the tolerance."""
    shares = [getattr(evaluation.accuracy, accuracy), getattr(evaluation.miou, accuracy, None)]
    return all((share or 0) <= evaluation.tolerance + SHARE_ROUNDING for share in shares)


def unanswered(evaluation: Evaluation) -> list[str]:
    """Return the codes of the indicators and findings whose effect on the accuracy is not known."""
    codes = list(dict.fromkeys([*evaluation.triggered, *evaluation.weak_attack_codes]))
    if evaluation.accuracy.best_point is None or not evaluation.is_judged_by_size:
        return codes
    answered = {_SILENT_SUCCESS}  # The lost successes are counted exactly.
    # An accuracy of about zero cannot be too high. Without eps, the distances still can.
    if _is_about_zero(evaluation, "best_point") and evaluation.eps is not None:
        answered.update(codes)
    elif _was_attacked_with_gradients(evaluation):
        answered.update([_NOT_CONVERGED, *evaluation.weak_attack_codes])
    answered -= {_SANITY_CHECK, lucky_draws.CODE}
    return [code for code in codes if code not in answered]


def _was_attacked_with_gradients(evaluation: VerdictFields) -> bool:
    """Return whether a stronger attack of ours has measured what a weak attack missed."""
    if evaluation.overstatement is None or not evaluation.overstatement.samples:
        return False
    return BLINDING.isdisjoint(evaluation.finding_codes)


def of_repair(evaluation: Evaluation) -> tuple[Verdict, str]:
    """Return the verdict on the repaired accuracy, and the reason for it."""
    # A repair has its own gradients, so the findings on the model's do not concern it.
    code_by_effect = {
        finding.effect: finding.code
        for finding in evaluation.findings
        if finding.code not in BLINDING
    }
    if "invalid" in code_by_effect:
        return "invalid", "the accuracy does not describe the stated threat model"
    beaten = _how_repair_was_beaten(evaluation)
    if beaten:
        return "unreliable", beaten
    if "not_checked" in code_by_effect:
        return "not_checked", f"see the finding {code_by_effect['not_checked']}"
    if _is_about_zero(evaluation, "repaired"):
        if evaluation.is_segmentation:
            return "no_known_failure", "too few pixels are right for either measure to be too high"
        return "no_known_failure", "too few samples survive for the accuracy to be too high"
    if evaluation.remaining is None:
        return "not_checked", "no indicator was measured on this attack"
    failures = ", ".join(code for code in evaluation.remaining if code in _FAILED_REPAIR)
    if failures:
        return "unreliable", f"{failures} still triggered, and so may hide an error of any size"
    if _NO_TRANSFER in evaluation.remaining:
        return (
            "not_checked",
            "the repair followed the gradient of a network inside the model, which does not decide "
            "alone (I5), so a tailored attack may do better",
        )
    units = "pixels" if evaluation.is_segmentation else "samples"
    if evaluation.repair_unfinished:
        return (
            "not_checked",
            f"the repair was still breaking {units} when it ended: raise its budget",
        )
    if evaluation.remaining == [_NOT_CONVERGED]:
        return (
            "not_checked",
            "some losses were still falling (I4), although further attacks had long broken nothing",
        )
    if evaluation.remaining:
        codes = ", ".join(code for code in evaluation.remaining if code != _NOT_CONVERGED)
        return "not_checked", f"the repair mitigates {codes}, but on this model we cannot test that"
    if evaluation.is_segmentation:
        return "no_known_failure", "no indicator remains, and further attacks gained almost nothing"
    return "no_known_failure", "no indicator remains, and further attacks broke nothing"


def _how_repair_was_beaten(evaluation: Evaluation) -> str | None:
    """Say what another attack gained over the repair, if that is beyond the tolerance."""
    records = evaluation.sample_records
    if "repaired" not in records:
        return None
    tolerance = evaluation.tolerance + SHARE_ROUNDING
    missed = gains(evaluation, over="repaired")
    if not evaluation.is_segmentation:
        if sum(missed) > tolerance * evaluation.samples:
            return f"another attack broke {sum(missed):.0f} of the repair's survivors"
        return None
    of_pixels = weighted_mean(records, missed)
    of_miou = lowest_miou.gain_over_repair(evaluation)
    if max(of_pixels, of_miou) > tolerance:
        return (
            f"another attack beats the repair by {100 * of_pixels:.1f} points of pixel accuracy "
            f"and {100 * of_miou:.1f} of mIoU"
        )
    return None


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
