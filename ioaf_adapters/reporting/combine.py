"""Joins the parts that several processes wrote of the same evaluations.

Two parts with the same `EvaluationKey` are shards of one evaluation, unless

- their models are known to be set differently;
- they give a sample that both have other clean scores, which shows a setting that we cannot see;
- or they share most of their samples, and have other results for any: then they are two runs.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from .answer import counted
from .data import Accuracy, Evaluation, Finding, Found, IndicatorResult, Records, ScoredBy, Step
from .indicators import BY_CODE
from .key import EvaluationKey, have_other_settings
from .verdicts import with_findings

NOT_FIXED = "not-fixed"

_DISPUTED = "parts-differ"
_CLEAN_RESULTS = ("clean", "clean_margin")
_OUTCOMES = ("best_point", "reported")
_RESULTS = (*_OUTCOMES, "margin", "scored", "repaired")
_ROUNDING = 2e-3  # of a column's largest value, which covers TF32 and other batch sizes
_WORST_FIRST = ("triggered", "not_measured", "clear")
_SHARED_CODES = ("known-defect", "not-measured")


def combine(parts: Iterable[Sequence[Evaluation]]) -> list[tuple[Evaluation, list[Evaluation]]]:
    """Each joined evaluation, with those that it was made of.

    Evaluations within one part stay apart: its process had a reason to separate them.
    """
    groups: list[list[Evaluation]] = []
    by_key: defaultdict[EvaluationKey, list[int]] = defaultdict(list)
    for part in parts:
        taken: set[int] = set()
        for evaluation in part:
            alike = by_key[EvaluationKey.of(evaluation)]
            candidates = {number: groups[number] for number in alike if number not in taken}
            number = _choose(evaluation, candidates)
            if number is None:
                number = len(groups)
                alike.append(number)
                groups.append([])
            taken.add(number)
            if not any(_is_copy(evaluation, member) for member in groups[number]):
                groups[number].append(evaluation)
    joined = []
    for group in groups:
        if len(group) > 1 and group[0].records:
            joined.append((_of_shards(group), group))
        else:
            joined += [(member, [member]) for member in group]
    return joined


def _choose(evaluation: Evaluation, groups: dict[int, list[Evaluation]]) -> int | None:
    """Return the number of the group that has a copy of it, or else of the first that it fits."""
    for number, group in groups.items():
        if any(_is_copy(evaluation, member) for member in group):
            return number
    for number, group in groups.items():
        if all(_may_be_shards(evaluation, member) for member in group):
            return number
    return None


def _may_be_shards(one: Evaluation, other: Evaluation) -> bool:
    if have_other_settings(one, other):
        return False
    if not one.records or not other.records:
        return True
    shared = _shared_rows(one, other)
    if not one.random_model and _differing(one, other, shared, _CLEAN_RESULTS):
        return False
    smaller, larger = sorted([one.samples, other.samples])
    is_padding = 2 * len(shared) <= smaller or len(shared) == 1 < larger
    if is_padding:
        return True
    return one.fixed == other.fixed and not _differing(one, other, shared, _RESULTS)


def _shared_rows(one: Evaluation, other: Evaluation) -> list[tuple[int, int]]:
    """Pair the rows of the samples that both have. A repeated sample pairs in order."""
    waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for row, sample in enumerate(one.sample_keys):
        waiting[sample].append(row)
    rows = enumerate(other.sample_keys)
    return [(waiting[sample].popleft(), row) for row, sample in rows if waiting[sample]]


def _differing(
    one: Evaluation, other: Evaluation, shared: list[tuple[int, int]], columns: Sequence[str]
) -> set[Hashable]:
    """Return the shared samples whose values differ in these columns, by more than rounding."""
    samples = one.sample_keys
    differing: set[Hashable] = set()
    for column in columns:
        first: Any = one.records.get(column, [None] * one.samples)
        second: Any = other.records.get(column, [None] * other.samples)
        is_unrecorded = column not in one.records or column not in other.records
        if is_unrecorded and column.endswith("margin"):  # An older file may lack it.
            continue
        largest = max((abs(value) for value in (*first, *second) if value is not None), default=0)
        for row, other_row in shared:
            if not _are_close(first[row], second[other_row], _ROUNDING * largest):
                differing.add(samples[row])
    return differing


def _are_close(one: float | None, other: float | None, tolerance: float) -> bool:
    if one is None or other is None:
        return one is other
    return abs(one - other) <= tolerance


def _of_shards(group: list[Evaluation]) -> Evaluation:
    """Join them, and say what the accuracy of the whole would hide."""
    findings = []
    tables = [shard.records for shard in group]
    fixed = sum(shard.samples for shard in group if shard.fixed)
    total = sum(shard.samples for shard in group)
    if 0 < fixed < total:
        findings.append(Finding(NOT_FIXED, partly_fixed(fixed, total)))
        for number, shard in enumerate(group):
            if shard.fixed:
                tables[number] = as_received(shard.records, range(shard.samples))
    disputed: set[Hashable] = set()
    for one, other in combinations(group, 2):
        disputed |= _differing(one, other, _shared_rows(one, other), _OUTCOMES)
    if disputed:
        message = (
            f"The parts give different results for {counted(len(disputed), 'sample')} that they "
            "share. Each counts once, with its lowest accuracy."
        )
        findings.append(Finding(_DISPUTED, message))
    joined = _joined(group, _union(tables))
    codes = {finding.code for finding in findings}
    kept = [finding for finding in joined.findings if finding.code not in codes]
    return replace(joined, findings=[*kept, *findings])


def _is_copy(one: Evaluation, other: Evaluation) -> bool:
    """Their names may differ, which depend on the rest of each report."""
    return replace(one, name=other.name, full_name=other.full_name) == other


def as_received(records: Records, fixed_rows: Iterable[int]) -> Records:
    """Where only some rows were fixed, `reported` has what the program got for each."""
    reported = list(records["reported"])
    for row in fixed_rows:
        reported[row] = records["best_point"][row]
    return records | {"reported": reported}


def partly_fixed(fixed: int, samples: int) -> str:
    return (
        f"The program got the best points for {fixed} of {samples} samples, and the reported "
        "accuracy is that of all the points that it got."
    )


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


def _joined(group: list[Evaluation], records: Records) -> Evaluation:
    first = group[0]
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
    """Samplers pad their shards with repeats, so a sample counts as often as in any one part.

    Of its rows, the one with the lowest accuracy stays, whatever the order of the parts.
    """
    chosen: dict[Hashable, tuple[Records, int]] = {}
    for table in tables:
        met: Counter[Hashable] = Counter()
        for row, sample in enumerate(zip(table["id"], table["label"], strict=True)):
            met[sample] += 1
            known = chosen.setdefault((sample, met[sample]), (table, row))
            if _outcome(table, row) < _outcome(*known):
                chosen[sample, met[sample]] = table, row
    columns = dict.fromkeys(column for table in tables for column in table)
    return {
        column: [table[column][row] if column in table else None for table, row in chosen.values()]
        for column in columns
    }


def _outcome(table: Records, row: int) -> list[Any]:
    return [table[column][row] for column in _OUTCOMES]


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
