"""This module finds the evaluations in several reports that are shards of one evaluation.

A *shard* is what one process saw of an evaluation that several processes shared out among them.
Two evaluations with the same `EvaluationKey` are shards, unless

- their models are known to be set differently;
- they give a sample that both have other clean scores, which shows a setting that we cannot see;
- or they share most of their samples, and have other results for any: then they are two runs.

A few shared samples are normal, since samplers pad their shards to an equal size. An exact copy,
as when a file is given twice, counts once. `combine` adds up the shards of each group.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .data import Evaluation
from .key import EvaluationKey, have_other_settings
from .same_samples import paired_rows, sample_keys

OUTCOME_COLUMNS = ("best_point", "reported")

_CLEAN_COLUMNS = ("clean", "clean_margin")
_RESULT_COLUMNS = (*OUTCOME_COLUMNS, "margin", "scored", "repaired")
_ROUNDING = 2e-3  # This share of a column's largest value covers TF32 and other batch sizes.


def group_shards(reports: Iterable[Sequence[Evaluation]]) -> list[list[Evaluation]]:
    """Return the shards of each evaluation, from the evaluations of each report.

    Those of one report stay apart, since its process had a reason to separate them.
    """
    groups: list[list[Evaluation]] = []
    indices_by_key: defaultdict[EvaluationKey, list[int]] = defaultdict(list)
    for report in reports:
        taken: set[int] = set()
        for evaluation in report:
            with_same_key = indices_by_key[EvaluationKey.of(evaluation)]
            candidates = {index: groups[index] for index in with_same_key if index not in taken}
            index = _choose_group(evaluation, candidates)
            if index is None:
                index = len(groups)
                with_same_key.append(index)
                groups.append([])
            taken.add(index)
            if not _has_copy(groups[index], evaluation):
                groups[index].append(evaluation)
    return groups


def _choose_group(evaluation: Evaluation, groups: dict[int, list[Evaluation]]) -> int | None:
    """Return the index of the group with a copy of the evaluation, or of the first that it fits."""
    for index, group in groups.items():
        if _has_copy(group, evaluation):
            return index
    for index, group in groups.items():
        if all(_may_be_shards(evaluation, member) for member in group):
            return index
    return None


def _has_copy(group: list[Evaluation], evaluation: Evaluation) -> bool:
    """A copy may have other names, since those depend on the rest of each report."""
    return any(
        replace(evaluation, name=member.name, full_name=member.full_name) == member
        for member in group
    )


def _may_be_shards(one: Evaluation, other: Evaluation) -> bool:
    if have_other_settings(one, other):
        return False
    if not one.records or not other.records:
        return True
    shared_rows = paired_rows(one, other)
    if not one.random_model and differing_samples(one, other, shared_rows, _CLEAN_COLUMNS):
        return False
    smaller, larger = sorted([one.samples, other.samples])
    is_padding = 2 * len(shared_rows) <= smaller or (len(shared_rows) == 1 and larger > 1)
    if is_padding:
        return True
    if one.fixed != other.fixed:
        return False
    return not differing_samples(one, other, shared_rows, _RESULT_COLUMNS)


def differing_samples(
    one: Evaluation, other: Evaluation, shared_rows: list[tuple[int, int]], columns: Sequence[str]
) -> set[Hashable]:
    """Return the shared samples whose values differ in these columns, by more than rounding."""
    samples = sample_keys(one)
    differing: set[Hashable] = set()
    for column in columns:
        # A missing "scored" or "repaired" shows another kind of run. A missing margin does not.
        is_in_both = column in one.records and column in other.records
        if column.endswith("margin") and not is_in_both:
            continue
        first: Any = one.records.get(column, [None] * one.samples)
        second: Any = other.records.get(column, [None] * other.samples)
        largest = max((abs(value) for value in (*first, *second) if value is not None), default=0)
        for row, other_row in shared_rows:
            if not _are_close(first[row], second[other_row], _ROUNDING * largest):
                differing.add(samples[row])
    return differing


def _are_close(one: float | None, other: float | None, tolerance: float) -> bool:
    if one is None or other is None:
        return one is other
    return abs(one - other) <= tolerance
