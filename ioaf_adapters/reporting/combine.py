"""Joins the parts that several processes wrote of the same evaluations."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .data import Accuracy, Evaluation, Found, IndicatorResult, Records, ScoredBy, Step
from .indicators import BY_CODE
from .key import EvaluationKey
from .verdicts import with_findings

_WORST_FIRST = ("triggered", "not_measured", "clear")
_SHARED_CODES = ("known-defect", "not-measured")


def combine(parts: Iterable[Sequence[Evaluation]]) -> list[tuple[Evaluation, list[Evaluation]]]:
    """Each joined evaluation, with those that it was made of.

    Evaluations within one part stay apart: its process had a reason to separate them.
    """
    groups: dict[tuple[EvaluationKey, int], list[Evaluation]] = {}
    for part in parts:
        met: Counter[EvaluationKey] = Counter()
        for evaluation in part:
            key = EvaluationKey.of(evaluation)
            met[key] += 1
            group = groups.setdefault((key, met[key]), [])
            if not any(_is_copy(evaluation, each) for each in group):
                group.append(evaluation)
    joined = []
    for group in groups.values():
        is_split = len(group) > 1 and group[0].records
        joined += [(_joined(group), group)] if is_split else [(each, [each]) for each in group]
    return joined


def _is_copy(one: Evaluation, other: Evaluation) -> bool:
    """Their names may differ, which depend on the rest of each report."""
    return replace(one, name=other.name, full_name=other.full_name) == other


def concatenated(parts: list[Evaluation]) -> Evaluation:
    """One evaluation from those of its samples' parts, in order. Equal samples all stay."""
    if len(parts) == 1:
        return parts[0]
    columns = dict.fromkeys(column for each in parts for column in each.records)
    records = {
        column: [it for each in parts for it in each.records.get(column, [None] * each.samples)]
        for column in columns
    }
    return _joined(parts, records)


def with_records(evaluation: Evaluation, records: Records) -> Evaluation:
    """With other samples, and the accuracies, counts and verdict that follow from them."""
    joined = _joined([evaluation], records)
    return replace(joined, findings=evaluation.findings)


def leading_to(accuracy: float, steps: list[Step], samples: int) -> list[Step]:
    """The steps of a repair, each with the accuracy that it left, if the last leaves this one."""
    later = [sum(each.gain for each in steps[number + 1 :]) for number in range(len(steps))]
    left = (min(1.0, accuracy + gain / samples) for gain in later)
    return [replace(step, accuracy=next(left)) for step in steps]


def _joined(group: list[Evaluation], records: Records | None = None) -> Evaluation:
    """With the `records` given, or else those in which no sample counts twice."""
    first, records = group[0], records or _union([each.records for each in group])
    indicators = {code: _indicator(code, group, records) for code in first.indicators}
    # A message quotes one part's counts. Defects and errors share codes, and differ in messages.
    findings = {
        (finding.code, finding.effect, finding.message * (finding.code in _SHARED_CODES)): finding
        for each in reversed(group)
        for finding in each.findings
    }.values()
    checked = max(group, key=lambda each: [_count(each, it) for it in _WORST_FIRST])
    own = [each.own_queries for each in group if each.own_queries is not None]
    accuracy = Accuracy.of(records)
    return with_findings(
        first,
        findings,
        indicators=indicators,
        own_queries=sum(own) if own else None,
        bounds=first.bounds if all(each.bounds == first.bounds for each in group) else None,
        samples=len(records["id"]),
        eps=first.eps and max(each.eps or 0 for each in group),
        accuracy=accuracy,
        scored_by=_scored_by(group),
        repair=_steps(group, accuracy),
        remaining=_remaining(group),
        repair_unfinished=any(each.repair_unfinished for each in group) or first.repair_unfinished,
        search=_found(group),
        reason=next((each.reason for each in group if each.reason), None),
        calls=sum(each.calls for each in group),
        queries=sum(each.queries for each in group),
        unmatched=sum(each.unmatched for each in group),
        fixed=all(each.fixed for each in group),
        records=records,
        checks=checked.checks,
        checked_accuracy=checked.checked_accuracy,
        checked_samples=checked.checked_samples,
    )


def _scored_by(group: list[Evaluation]) -> ScoredBy | None:
    """If the parts had different scorers, none of those computed the accuracy of the whole."""
    scorers = {part.scored_by for part in group}
    return scorers.pop() if len(scorers) == 1 else "ioaf"


def _steps(group: list[Evaluation], accuracy: Accuracy) -> list[Step]:
    """Each process repairs its own samples. The steps that several took are added up."""
    if accuracy.best_point is None or accuracy.repaired is None:
        return []
    alike: dict[Hashable, list[Step]] = {}
    for step in (step for each in group for step in each.repair):
        alike.setdefault((step.mitigation, step.action), []).append(step)
    joined = []
    for steps in alike.values():
        names = ("gain", "seconds", "queries")
        sums: Any = {name: sum(getattr(step, name) for step in steps) for name in names}
        joined.append(replace(steps[0], **sums))
    return leading_to(accuracy.repaired, joined, sum(each.samples for each in group))


def _remaining(group: list[Evaluation]) -> list[str] | None:
    if any(each.remaining is None for each in group):
        return None
    return sorted({code for each in group for code in each.remaining or ()})


def _found(group: list[Evaluation]) -> Found | None:
    searched = [(each.search, each.samples) for each in group if each.search]
    if len(searched) < len(group):
        return None
    robust = sum(found.accuracy * samples for found, samples in searched)
    attacks = " | ".join(dict.fromkeys(found.attack for found, _ in searched))
    return Found(attacks, robust / sum(samples for _, samples in searched))


def _count(evaluation: Evaluation, status: str) -> int:
    return sum(check.status == status for check in evaluation.checks.values())


def _union(tables: list[Records]) -> Records:
    """Samplers pad their shards with repeats, so a sample counts as often as in any one part."""
    union: Records = {column: [] for table in tables for column in table}
    taken: Counter[Hashable] = Counter()
    for table in tables:
        met: Counter[Hashable] = Counter()
        for row, sample in enumerate(zip(table["id"], table["label"], strict=True)):
            met[sample] += 1
            if met[sample] > taken[sample]:
                taken[sample] += 1
                for column, values in union.items():
                    values.append(table[column][row] if column in table else None)
    return union


def _indicator(code: str, group: list[Evaluation], records: Records) -> IndicatorResult:
    parts = [each.indicators[code] for each in group if code in each.indicators]
    by_status = {part.status: part for part in reversed(parts)}
    if set(by_status) == {"not_applicable"}:
        return parts[0]
    flags = [bool(flag) for flag in records.get(code, []) if flag is not None]
    counts, known = (sum(flags), len(flags)), BY_CODE.get(code)  # a later release may have more
    triggers = known.triggers(*counts, group[0].thresholds) if known else any(flags)
    if "triggered" in by_status and (triggers or not flags):
        chosen = by_status["triggered"]
    else:
        chosen = by_status.get("not_measured") or by_status.get("clear") or IndicatorResult("clear")
    return replace(chosen, count=sum(flags), of=len(flags)) if flags else chosen
