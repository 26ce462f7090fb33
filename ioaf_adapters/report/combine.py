"""Joins the parts that several processes wrote of the same evaluations."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .data import Accuracy, Evaluation, Indicator, Records
from .verdicts import verdict

_WORST_FIRST = ("triggered", "not_measured", "clear")


def combine(parts: Iterable[Sequence[Evaluation]]) -> list[Evaluation]:
    """Evaluations within one part stay apart: its process had a reason to separate them."""
    groups: dict[Hashable, list[Evaluation]] = {}
    for part in parts:
        met: Counter[Hashable] = Counter()
        for evaluation in part:
            key = _identity(evaluation)
            met[key] += 1
            group = groups.setdefault((key, met[key]), [])
            if evaluation not in group:
                group.append(evaluation)
    return [
        each
        for group in groups.values()
        for each in ([_joined(group)] if len(group) > 1 and group[0].records else group)
    ]


def _identity(each: Evaluation) -> Hashable:
    eps = None if "eps" in each.inferred and each.eps else each.eps
    what = (each.library, each.attack, each.site, each.model, each.norm, eps, each.targeted)
    how = (each.on_target, *sorted(each.settings.items()), *sorted(each.thresholds.items()))
    return what, how, bool(each.records)


def _joined(group: list[Evaluation]) -> Evaluation:
    first, records = group[0], _union([each.records for each in group])
    samples = len(records["id"])

    def mean(column: str) -> float | None:
        values: list[Any] = records.get(column, [None])
        return None if None in values else sum(values) / samples

    indicators = {code: _indicator(code, group, records) for code in first.indicators}
    # A message quotes one part's counts. Defects share a code, and differ in their messages.
    findings = {
        (finding.code, finding.effect, finding.message * (finding.code == "known-defect")): finding
        for each in reversed(group)
        for finding in each.findings
    }.values()
    joined = verdict(indicators, findings)
    checked = max(group, key=lambda each: [_count(each, it) for it in _WORST_FIRST])
    return replace(
        first,
        samples=samples,
        eps=first.eps and max(each.eps or 0 for each in group),
        accuracy=Accuracy(*map(mean, ("clean", "reported", "best_point", "repaired"))),
        indicators=indicators,
        findings=list(findings),
        verdict=joined,
        reason=next((each.reason for each in group if each.verdict == joined), None),
        calls=sum(each.calls for each in group),
        queries=sum(each.queries for each in group),
        unmatched=sum(each.unmatched for each in group),
        fixed=all(each.fixed for each in group),
        records=records,
        checks=checked.checks,
        checked_accuracy=checked.checked_accuracy,
        checked_samples=checked.checked_samples,
    )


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


def _indicator(code: str, group: list[Evaluation], records: Records) -> Indicator:
    parts = [each.indicators[code] for each in group if code in each.indicators]
    by_status = {part.status: part for part in reversed(parts)}
    if set(by_status) == {"not_applicable"}:
        return parts[0]
    flags = [bool(flag) for flag in records.get(code, []) if flag is not None]
    share = group[0].thresholds.get("convergence_share") if code == "I4" else 0
    allowed = len(flags) * share if isinstance(share, int | float) else 0
    if "triggered" in by_status and (sum(flags) > allowed or not flags):
        chosen = by_status["triggered"]
    else:
        chosen = by_status.get("not_measured") or by_status.get("clear") or Indicator("clear")
    return replace(chosen, count=sum(flags), of=len(flags)) if flags else chosen
