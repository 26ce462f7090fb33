"""This module tests whether a loaded evaluation says what its own records say.

A report is plain JSON, which anyone can edit. So the figures that are sums of the records are
summed again, and the verdict is held against the evidence beside it. Estimates and intervals are
left alone, since an earlier release may have computed them otherwise.

An edit of the records themselves cannot show here. That takes a proof, and `ioaf verify`.
"""

from collections.abc import Iterator
from dataclasses import replace

from . import certificates
from .data import Accuracy, Evaluation, Finding, IndicatorResult
from .indicators import BY_CODE
from .overstatement import BATCH_DEPENDENT, mean_gain
from .verdicts import of_repair, verdict_on_attack, with_findings
from .wording import spaced

CODE = "contradicts-records"

_ROUNDING = 1e-4  # of a share
_FAILING = ("unreliable", "invalid")


def checked(evaluation: Evaluation) -> Evaluation:
    """Return the evaluation as it is or, if it contradicts itself, judged again with a finding."""
    accuracy = _summed_accuracy(evaluation)
    hidden = _hidden_indicators(evaluation)
    contradictions = [
        *_on_accuracies(evaluation, accuracy),
        *(f"it gives {code} as clear, and its records show that it triggered" for code in hidden),
        *_on_verdict(evaluation),
    ]
    if not contradictions:
        return evaluation
    message = (
        f"This file contradicts itself, so it may have been edited: {'; '.join(contradictions)}. "
        "The figures and the verdict here were worked out again from its records."
    )
    findings = [Finding(CODE, message, "not_checked"), *evaluation.findings]
    return with_findings(
        evaluation,
        findings,
        accuracy=accuracy,
        indicators=evaluation.indicators | hidden,
        reason=f"see the finding {CODE}",
    )


def _summed_accuracy(evaluation: Evaluation) -> Accuracy:
    """Return the accuracies that the records give, and the stored ones where they give none."""
    summed = vars(Accuracy.of(evaluation.sample_records))
    return replace(
        evaluation.accuracy, **{name: share for name, share in summed.items() if share is not None}
    )


def _on_accuracies(evaluation: Evaluation, summed: Accuracy) -> Iterator[str]:
    for name, stored in vars(evaluation.accuracy).items():
        share = getattr(summed, name)
        if _differ(stored, share):
            yield f"its {spaced(name)} accuracy is {stored:.1%}, and its records give {share:.1%}"
    if evaluation.certified is not None:
        certified = certificates.share(evaluation) or 0
        if _differ(evaluation.certified, certified):
            yield f"it certifies {evaluation.certified:.1%}, and its records {certified:.1%}"


def _differ(stored: float | None, summed: float | None) -> bool:
    return stored is not None and summed is not None and abs(stored - summed) > _ROUNDING


def _hidden_indicators(evaluation: Evaluation) -> dict[str, IndicatorResult]:
    """Return the true result of each indicator that is given as clear against its flags."""
    hidden = {}
    for code, indicator in BY_CODE.items():
        flags = [bool(flag) for flag in evaluation.records.get(code, ()) if flag is not None]
        triggers = indicator.triggers(sum(flags), len(flags), evaluation.thresholds)
        if triggers and evaluation.indicators[code].status == "clear":
            hidden[code] = IndicatorResult("triggered", sum(flags), len(flags))
    return hidden


def _on_verdict(evaluation: Evaluation) -> Iterator[str]:
    stored = evaluation.verdict
    stated = f"its verdict is {spaced(stored)!r}"
    if evaluation.repaired_verdict == "no_known_failure":
        verdict, why = of_repair(evaluation)
        if verdict in _FAILING:
            yield f"its repair passes, although {why}"
    if evaluation.received == "repaired":
        if evaluation.repaired_verdict not in (None, stored):
            yield f"{stated}, and that on the same repair {spaced(evaluation.repaired_verdict)!r}"
        return
    if not evaluation.records or not evaluation.is_judged:
        return

    proved = _proved_error(evaluation)
    claimed = evaluation.overstatement.proved if evaluation.overstatement else None
    verdict = verdict_on_attack(evaluation)
    has_signs = evaluation.triggered or evaluation.weak_attack_codes
    is_too_high = proved > evaluation.tolerance + _ROUNDING
    if stored == "no_known_failure" and is_too_high:
        yield f"{stated}, and its records prove the accuracy {100 * proved:.1f} points too high"
    elif stored not in _FAILING and verdict in _FAILING:
        yield f"{stated}, and its own findings make it {verdict}"
    elif stored in _FAILING and verdict not in _FAILING and not (has_signs or is_too_high):
        yield f"{stated}, and nothing in it has failed"
    elif not evaluation.random_model and _differ(claimed, proved):
        yield (
            f"it claims to prove an error of {100 * (claimed or 0):.1f} points, and its records "
            f"prove {100 * proved:.1f}"
        )


def _proved_error(evaluation: Evaluation) -> float:
    """Return the share of the accuracy for which the records have an adversarial example."""
    if not evaluation.is_judged_by_size or evaluation.understatement:
        return 0.0
    if BATCH_DEPENDENT in evaluation.finding_codes:  # There examples count only as whole batches.
        return evaluation.overstatement.proved if evaluation.overstatement else 0.0
    return mean_gain(evaluation)
