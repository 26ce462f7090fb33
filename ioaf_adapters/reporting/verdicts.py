"""From the records, indicators and findings to the overstatement and the verdict."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from . import advice
from .data import Accuracy, Evaluation, Finding, Verdict
from .indicators import Indicator
from .overstatement import BLINDING, gains, overstatement_of, sampling_interval

_ROUNDING = 1e-9
_SILENT, _INCOMPLETE = Indicator.SILENT_SUCCESS.code, Indicator.INCOMPLETE_OPTIMISATION.code
_UNMITIGATED = Indicator.UNAVAILABLE_GRADIENTS.code, Indicator.UNCONSTRAINED_FAILURE.code
_ASKED_FOR = "sanity-check"  # it tests more than the counter-attack does
SCORED_OTHERWISE = "scored-otherwise"
# `check_examples` is the way out of these findings.
_DECLINED = frozenset({"ambiguous", "not-covered", SCORED_OTHERWISE})


def with_findings(
    evaluation: Evaluation, findings: Iterable[Finding], **changes: Any
) -> Evaluation:
    """With these findings in the place of its own, and the size and the verdict that follow."""
    each = replace(evaluation, findings=list(findings), **changes)
    each = replace(each, tags=_tag_accuracies(each.records))
    is_repair = each.received == "repaired"
    if each.sample_records and each.tolerance is not None:
        is_valid = all(finding.effect != "invalid" for finding in each.findings)
        size = overstatement_of(each) if is_valid else None
        interval = sampling_interval(each, each.received)
        each = replace(each, overstatement=size, sampling_interval=interval)
        is_open = is_too_high(each) and not is_repair
        each = replace(each, advice=advice.for_overstatement(each) if is_open else None)
    if each.accuracy.repaired is not None and (each.remaining is not None or is_repair):
        verdict, why = of_repair(each)
        each = replace(each, repaired_verdict=verdict)
        if is_repair:
            return replace(each, verdict=verdict, reason=why if verdict == "not_checked" else None)
    verdict = _verdict(each)
    if verdict == "not_checked" and any(finding.code in _DECLINED for finding in each.findings):
        each = replace(each, advice=advice.CHECK_EXAMPLES)
    return replace(each, verdict=verdict, reason=each.reason if verdict == "not_checked" else None)


def of_repair(evaluation: Evaluation) -> tuple[Verdict, str]:
    """The verdict on the repaired accuracy, and why."""
    tolerance = (evaluation.tolerance or 0) + _ROUNDING
    effects = {it.effect: it.code for it in evaluation.findings if it.code not in BLINDING}
    if "invalid" in effects:
        return "invalid", "the accuracy does not describe the stated threat model"
    has_records = "repaired" in evaluation.sample_records
    beaten = sum(gains(evaluation, over="repaired")) if has_records else 0
    if beaten > tolerance * evaluation.samples:
        return "unreliable", f"another attack broke {beaten:.0f} of its survivors"
    if "not_checked" in effects:
        return "not_checked", f"see the finding {effects['not_checked']}"
    if (evaluation.accuracy.repaired or 0) <= tolerance:
        return "no_known_failure", "too few samples survive for the accuracy to be too high"
    if evaluation.remaining is None:
        return "not_checked", "no indicator was measured on this attack"
    if stuck := ", ".join(code for code in evaluation.remaining if code in _UNMITIGATED):
        return "unreliable", f"{stuck} still triggered, which may hide an error of any size"
    if evaluation.repair_unfinished or _INCOMPLETE in evaluation.remaining:
        return "not_checked", "its attacks were still gaining when it ended: raise its budget"
    if evaluation.remaining:
        codes = ", ".join(evaluation.remaining)
        return "not_checked", f"it mitigates {codes}, but on such a model that cannot be confirmed"
    return "no_known_failure", "no indicator remains, and further attacks broke nothing"


def _tag_accuracies(records: Any) -> dict[str, list[float]]:
    """The share of the samples on which each tag is the label's."""
    found = {}
    for column in (each for each in records if each.startswith("tags_")):
        rows = [str(each) for each in records[column] if each is not None]
        shares = [flags.count("1") / len(rows) for flags in zip(*rows, strict=False)]
        found[column.removeprefix("tags_")] = shares
    return found


def withheld(
    evaluation: Evaluation, finding: Finding, reported: float | None, **changes: Any
) -> Evaluation:
    """With its indicators, and with no accuracy but the program's own, if that is known."""
    unknown: dict[str, Any] = dict.fromkeys(("overstatement", "sampling_interval", "advice"))
    unknown |= {"records": {}, "pictures": [], "curves": [], "repair": [], "search": None}
    unknown |= dict.fromkeys(("remaining", "repair_unfinished", "repaired_verdict"))
    unknown |= {"accuracy": Accuracy(reported=reported), "reason": finding.message, **changes}
    return with_findings(evaluation, [*evaluation.findings, finding], **unknown)


def is_too_high(evaluation: Evaluation) -> bool:
    """Whether the overstatement's lower end exceeds the tolerance."""
    size = evaluation.overstatement
    return size is not None and size.interval[0] > (evaluation.tolerance or 0) + _ROUNDING


def unanswered(evaluation: Evaluation) -> list[str]:
    """The codes of the indicators and findings whose effect on the accuracy is not known."""
    weak = [each.code for each in evaluation.findings if each.effect == "unreliable"]
    codes = list(dict.fromkeys([*evaluation.triggered, *weak]))
    best, size = evaluation.accuracy.best_point, evaluation.overstatement
    if evaluation.tolerance is None or best is None:
        return codes
    answered = {_SILENT}  # its size is known exactly
    if best <= evaluation.tolerance and evaluation.eps is not None:  # else distances are reported
        answered |= set(codes)
    elif size and size.samples and BLINDING.isdisjoint(it.code for it in evaluation.findings):
        answered |= {_INCOMPLETE, *weak}
    return [code for code in codes if code not in answered or code == _ASKED_FOR]


def _is_untried(evaluation: Evaluation) -> bool:
    """Whether the counter-attack was due, and had no budget for any survivor."""
    records: Any = evaluation.records
    size = evaluation.overstatement
    is_due = "counter_attack" in records and any(it > 0.5 for it in records["best_point"])
    return is_due and size is not None and not size.samples


def _verdict(evaluation: Evaluation) -> Verdict:
    statuses = {indicator.status for indicator in evaluation.indicators.values()}
    effects = {finding.effect for finding in evaluation.findings}
    if "invalid" in effects:
        return "invalid"
    codes, doubts = {each.code for each in evaluation.findings}, set(unanswered(evaluation))
    if SCORED_OTHERWISE in codes:  # what we measured is not what the program reports
        return "not_checked"
    if "ambiguous" in codes and evaluation.tolerance is not None:
        doubts.discard(_INCOMPLETE)  # most short attacks show it, and no ball is there to test it
    if is_too_high(evaluation) or doubts:
        return "unreliable"
    if "not_measured" in statuses or "not_checked" in effects or _is_untried(evaluation):
        return "not_checked"
    return "no_known_failure"
