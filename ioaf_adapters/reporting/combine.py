"""This module adds up parts of an evaluation, each on some of its samples, to a whole.

The records of the parts are joined, and the accuracies, the indicators' counts and the verdict are
worked out again from them. `Report.combine` does that for the shards that several processes wrote,
which `shards` has matched. A repair does it for its batches, with `concatenated`.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from . import examples
from .answer import counted
from .data import (
    PIXELS,
    Accuracy,
    CheckFields,
    Evaluation,
    Finding,
    IndicatorResult,
    Records,
    ScoredBy,
    SearchOutcome,
    Step,
)
from .indicators import BY_CODE
from .same_samples import keys_in, paired_rows, with_occurrences
from .segmentation import counts_column
from .shards import OUTCOME_COLUMNS, ShardGroup, differing_samples, group_shards
from .verdicts import with_findings

NOT_FIXED = "not-fixed"

_PARTS_DIFFER = "parts-differ"
# Different defects and errors share these codes, and are told apart by their messages.
_GENERAL_CODES = ("known-defect", "not-measured")


def combine(reports: Iterable[Sequence[Evaluation]]) -> list[tuple[Evaluation, list[Evaluation]]]:
    """Join the evaluations of several reports. Return each whole with the shards it was made of."""
    joined = []
    for shards in group_shards(reports):
        if len(shards) > 1 and shards[0].records:
            joined.append((_join_shards(shards), shards))
        else:
            joined += [(shard, [shard]) for shard in shards]
    return joined


def _join_shards(shards: list[Evaluation]) -> Evaluation:
    """Join the shards, with a finding for whatever the accuracy of the whole would hide."""
    findings = []
    tables = [shard.records for shard in shards]
    fixed = sum(shard.samples for shard in shards if shard.fixed)
    total = sum(shard.samples for shard in shards)
    if 0 < fixed < total:
        findings.append(Finding(NOT_FIXED, partly_fixed(fixed, total)))
        for index, shard in enumerate(shards):
            if shard.fixed:
                tables[index] = as_received(shard.records, range(shard.samples))

    disputed = _disputed_samples(shards)
    if disputed:
        message = (
            f"The parts give different results for {counted(len(disputed), 'sample')} that they "
            "share. Each counts once, with its lowest accuracy."
        )
        findings.append(Finding(_PARTS_DIFFER, message))

    whole = _whole(shards, _union(tables), _findings(shards))
    new_codes = {finding.code for finding in findings}
    kept = [finding for finding in whole.findings if finding.code not in new_codes]
    return replace(whole, findings=[*kept, *findings])


def _disputed_samples(shards: list[Evaluation]) -> set[Hashable]:
    """Return the samples for which two of the shards have different outcomes."""
    disputed: set[Hashable] = set()
    earlier = ShardGroup()
    for shard in shards:
        for other in earlier.overlapping(shard):
            disputed |= differing_samples(other, shard, paired_rows(other, shard), OUTCOME_COLUMNS)
        earlier.add(shard)
    return disputed


def _union(tables: list[Records]) -> Records:
    """Join records, so that each sample occurs as often as it does in any one of them.

    Samplers pad their shards with repeats. Of a sample's rows, the one with the lowest accuracy
    stays, whatever the order of the tables.
    """
    chosen: dict[Hashable, tuple[Records, int]] = {}
    for table in tables:
        for row, key in enumerate(with_occurrences(keys_in(table))):
            if key not in chosen or _outcome(table, row) < _outcome(*chosen[key]):
                chosen[key] = (table, row)
    union: Records = {column: [] for table in tables for column in table}
    for table, row in chosen.values():
        for column, values in union.items():
            value = table[column][row] if column in table else None
            values.append(value)
    return union


def _outcome(table: Records, row: int) -> list[Any]:
    return [table[column][row] for column in OUTCOME_COLUMNS]


def as_received(records: Records, fixed_rows: Iterable[int]) -> Records:
    """Return the records with what the program got as `reported`, where some rows were fixed."""
    sources = {"reported": "best_point"}
    if counts_column("reported") in records:
        sources[counts_column("reported")] = counts_column("best_point")
    received = {column: list(records[column]) for column in sources}
    for row in fixed_rows:
        for column, source in sources.items():
            received[column][row] = records[source][row]
    return records | received


def partly_fixed(fixed: int, samples: int) -> str:
    """Return the message for an evaluation of which only some samples were fixed."""
    return (
        f"The program got the best points for {fixed} of {samples} samples, and the reported "
        "accuracy is that of all the points that it got."
    )


def concatenated(parts: list[Evaluation]) -> Evaluation:
    """Return one evaluation with the samples of all the parts, in order. Repeats all stay."""
    if len(parts) == 1:
        return parts[0]
    records: Records = {column: [] for part in parts for column in part.records}
    for part in parts:
        for column, values in records.items():
            values.extend(part.records.get(column, [None] * part.samples))
    return _whole(parts, records, _findings(parts))


def with_records(evaluation: Evaluation, records: Records) -> Evaluation:
    """Return the evaluation with other records, and the accuracies and verdict that they give."""
    return _whole([evaluation], records, evaluation.findings)


def leading_to(accuracy: float, steps: list[Step], samples: int) -> list[Step]:
    """Return a repair's steps, each with the accuracy that it left if the last left `accuracy`.

    In segmentation the gains are shares already, so `samples` must be 1.
    """
    updated = []
    for index, step in enumerate(steps):
        broken_later = sum(later.gain for later in steps[index + 1 :])
        updated.append(replace(step, accuracy=min(1.0, accuracy + broken_later / samples)))
    return updated


def _known_total(counts: Iterable[int | None]) -> int | None:
    """Return the sum of the counts that are known, or None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _whole(parts: list[Evaluation], records: Records, findings: list[Finding]) -> Evaluation:
    """Return the sum of the parts, with these results. The first gives whatever is not summed."""
    first = parts[0]
    accuracy = Accuracy.of(records)
    eps = first.eps
    if eps:  # An inferred eps may differ from part to part.
        eps = max(part.eps or 0 for part in parts)
    bounds = first.bounds
    if any(part.bounds != bounds for part in parts):
        bounds = None
    repair_unfinished = first.repair_unfinished
    if any(part.repair_unfinished for part in parts):
        repair_unfinished = True
    worst_checked = max(parts, key=_severity_of_checks)
    return with_findings(
        first,
        findings,
        eps=eps,
        bounds=bounds,
        records=records,
        examples=examples.joined(part.examples for part in parts),
        samples=len(records["id"]),
        accuracy=accuracy,
        scored_by=_scored_by(parts),
        fixed=all(part.fixed for part in parts),
        indicators={code: _indicator(code, parts, records) for code in first.indicators},
        reason=next((part.reason for part in parts if part.reason), None),
        calls=sum(part.calls for part in parts),
        queries=sum(part.queries for part in parts),
        unmatched=sum(part.unmatched for part in parts),
        own_queries=_known_total(part.own_queries for part in parts),
        passes=_known_total(part.passes for part in parts),
        own_passes=_known_total(part.own_passes for part in parts),
        repair=_repair_steps(parts, accuracy),
        remaining=_remaining(parts),
        repair_unfinished=repair_unfinished,
        search=_search(parts),
        checks=worst_checked.checks,
        checked_accuracy=worst_checked.checked_accuracy,
        checked_samples=worst_checked.checked_samples,
    )


def _findings(parts: list[Evaluation]) -> list[Finding]:
    """Return each kind of finding once. Its message has the counts of the first part with it."""
    by_kind = {}
    for part in reversed(parts):
        for finding in part.findings:
            detail = finding.message if finding.code in _GENERAL_CODES else ""
            by_kind[finding.code, finding.effect, detail] = finding
    return list(by_kind.values())


def _indicator(code: str, parts: list[Evaluation], records: Records) -> IndicatorResult:
    """Return an indicator's result on all the samples, in the words of one of the parts."""
    results = [part.indicators[code] for part in parts if code in part.indicators]
    first_by_status = {result.status: result for result in reversed(results)}
    if set(first_by_status) == {"not_applicable"}:
        return results[0]
    flags = [bool(flag) for flag in records.get(code, []) if flag is not None]
    if code in BY_CODE:
        triggers = BY_CODE[code].triggers(sum(flags), len(flags), parts[0].thresholds)
    else:  # A later release may have further indicators.
        triggers = any(flags)

    if "triggered" in first_by_status and (triggers or not flags):
        result = first_by_status["triggered"]
    elif "not_measured" in first_by_status:
        result = first_by_status["not_measured"]
    else:
        result = first_by_status.get("clear", IndicatorResult("clear"))
    if flags:
        return replace(result, count=sum(flags), of=len(flags))
    return result


def _scored_by(parts: list[Evaluation]) -> ScoredBy | None:
    """If the parts had different scorers, none of those computed the accuracy of the whole."""
    scorers = {part.scored_by for part in parts}
    return scorers.pop() if len(scorers) == 1 else "ioaf"


def _repair_steps(parts: list[Evaluation], accuracy: Accuracy) -> list[Step]:
    """Each process repairs its own samples. A step that several of them took is added up."""
    if accuracy.best_point is None or accuracy.repaired is None:
        return []
    total_weight = sum(map(_weight, parts))
    steps_by_action: dict[Hashable, list[Step]] = {}
    for part in parts:
        for step in part.repair:
            if part.is_segmentation:  # Its gain is a share of this part's pixels alone.
                step = replace(step, gain=step.gain * _weight(part) / total_weight)
            steps_by_action.setdefault((step.mitigation, step.action), []).append(step)
    totals = []
    for steps in steps_by_action.values():
        total = replace(
            steps[0],
            gain=sum(step.gain for step in steps),
            seconds=sum(step.seconds for step in steps),
            queries=sum(step.queries for step in steps),
            passes=_known_total(step.passes for step in steps),
        )
        totals.append(total)
    if parts[0].is_segmentation:
        return leading_to(accuracy.repaired, totals, samples=1)
    return leading_to(accuracy.repaired, totals, total_weight)


def _weight(part: Evaluation) -> int:
    """Return the part's weight in an accuracy: its number of samples, or of counted pixels."""
    pixels: Any = part.sample_records.get(PIXELS)
    return part.samples if pixels is None else sum(pixels)


def _remaining(parts: list[Evaluation]) -> list[str] | None:
    codes: set[str] = set()
    for part in parts:
        if part.remaining is None:
            return None
        codes.update(part.remaining)
    return sorted(codes)


def _search(parts: list[Evaluation]) -> SearchOutcome | None:
    """Return the searches' attacks with their mean accuracy, if every part had a search."""
    attacks = []
    robust = 0.0
    for part in parts:
        if part.search is None:
            return None
        attacks.append(part.search.attack)
        robust += part.search.accuracy * _weight(part)
    total_weight = max(1, sum(map(_weight, parts)))
    return SearchOutcome(" | ".join(dict.fromkeys(attacks)), robust / total_weight)


def _severity_of_checks(part: CheckFields) -> list[int]:
    statuses = [check.status for check in part.checks.values()]
    return [statuses.count("triggered"), statuses.count("not_measured"), statuses.count("clear")]
