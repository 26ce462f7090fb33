"""This module finds the evaluations in several reports that are shards of one evaluation.

A *shard* is what one process saw of an evaluation that several processes shared out among them.
Two evaluations with the same `EvaluationKey` are shards, unless

- their models are known to be set differently;
- they give a sample that both have other clean scores, which shows a setting that we cannot see;
- or they share most of their samples, and have other results for any: then they are two runs.

A few shared samples are normal, since samplers pad their shards to an equal size. An exact copy,
as when a file is given twice, counts once. `combine` adds up the shards of each group.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

from .candidates import (
    GroupSet,
    SettingsIndex,
    ValueIndex,
    all_groups,
    largest_magnitude,
    numbers_in,
    only,
)
from .data import Evaluation, Scalar
from .key import EvaluationKey
from .same_samples import SampleKey, paired_rows, sample_keys

OUTCOME_COLUMNS = ("best_point", "reported")

_CLEAN_COLUMNS = ("clean", "clean_margin")
_RESULT_COLUMNS = (*OUTCOME_COLUMNS, "margin", "scored", "repaired")
_ROUNDING = 2e-3  # This share of a column's largest value covers TF32 and other batch sizes.


class ShardGroup:
    """This collects `shards`, and finds those that share a sample with a further evaluation."""

    def __init__(self) -> None:
        self.shards: list[Evaluation] = []
        self._indices_by_sample: dict[SampleKey, list[int]] = {}

    def add(self, shard: Evaluation) -> None:
        """Add a shard, which needs no records."""
        is_rerun = any(_have_same_results(shard, other) for other in self.overlapping(shard))
        if shard.records and not is_rerun:
            for sample in set(sample_keys(shard)):
                self._indices_by_sample.setdefault(sample, []).append(len(self.shards))
        self.shards.append(shard)

    def overlapping(self, evaluation: Evaluation) -> list[Evaluation]:
        """Return the shards with any of these samples. One stands for all with its results."""
        if not evaluation.records:
            return []
        indices: set[int] = set()
        for sample in sample_keys(evaluation):
            indices.update(self._indices_by_sample.get(sample, ()))
        return [self.shards[index] for index in sorted(indices)]


def _have_same_results(one: Evaluation, other: Evaluation) -> bool:
    return one.fixed == other.fixed and one.records == other.records


class _Entry(NamedTuple):
    """This is an evaluation, with its `position` among all, and the number of its `report`."""

    position: int
    report: int
    evaluation: Evaluation


def group_shards(reports: Iterable[Sequence[Evaluation]]) -> list[list[Evaluation]]:
    """Return the shards of each evaluation, from the evaluations of each report.

    Those of one report stay apart, since its process had a reason to separate them.
    """
    entries_by_key: defaultdict[EvaluationKey, list[_Entry]] = defaultdict(list)
    positions = itertools.count()
    for report, evaluations in enumerate(reports):
        for evaluation in evaluations:
            entry = _Entry(next(positions), report, evaluation)
            entries_by_key[EvaluationKey.of(evaluation)].append(entry)
    groups_by_position: dict[int, list[Evaluation]] = {}
    for entries in entries_by_key.values():
        groups_by_position |= _groups_by_position(entries)
    return [groups_by_position[position] for position in sorted(groups_by_position)]


def _groups_by_position(entries: list[_Entry]) -> dict[int, list[Evaluation]]:
    """Return the groups of shards among entries of one key, by the position of each first shard."""
    if entries[0].report == entries[-1].report:
        return {entry.position: [entry.evaluation] for entry in entries}
    groups = _GroupsOfKey([entry.evaluation for entry in entries])
    taken_by_report: defaultdict[int, GroupSet] = defaultdict(int)
    first_positions: dict[int, int] = {}
    for position, report, evaluation in entries:
        number = groups.add(evaluation, taken=taken_by_report[report])
        taken_by_report[report] |= only(number)
        first_positions.setdefault(number, position)
    return {position: groups.shards_of(number) for number, position in first_positions.items()}


class _GroupsOfKey:
    """This sorts evaluations of one key into groups of shards.

    It is made with all the `evaluations` that will be added, since they set its tolerance.
    """

    def __init__(self, evaluations: list[Evaluation]) -> None:
        self._groups: list[ShardGroup] = []
        self._by_content: defaultdict[Hashable, GroupSet] = defaultdict(int)
        self._by_settings = SettingsIndex()
        columns = [
            evaluation.records.get(_telling_column(evaluation), []) for evaluation in evaluations
        ]
        self._by_results = ValueIndex(_ROUNDING * max(map(largest_magnitude, columns)))
        self._numbers_of_sample_lists: dict[Hashable, int] = {}

    def shards_of(self, number: int) -> list[Evaluation]:
        """Return the shards in the group of this number."""
        return self._groups[number].shards

    def add(self, evaluation: Evaluation, *, taken: GroupSet) -> int:
        """Return the number of the evaluation's group, which is none of those that are `taken`.

        That is a group with a copy of it, or else the first that it fits, or else a new one.
        """
        # A copy may have other names, since those depend on the rest of each report.
        content = _hashable(replace(evaluation, name=None, full_name=None, examples=None))
        with_copy = self._by_content[content] & ~taken
        if with_copy:
            return next(numbers_in(with_copy))

        results = self._results(evaluation)
        candidates = all_groups(len(self._groups)) & ~taken
        candidates = self._by_settings.narrow(candidates, evaluation)
        candidates = self._by_results.narrow(candidates, results)
        fitting = (number for number in numbers_in(candidates) if self._fits(evaluation, number))
        number = next(fitting, len(self._groups))
        if number == len(self._groups):
            self._groups.append(ShardGroup())
            self._by_results.add(number, results)
        self._groups[number].add(evaluation)
        self._by_content[content] |= only(number)
        self._by_settings.add(number, evaluation)
        return number

    def _fits(self, evaluation: Evaluation, number: int) -> bool:
        overlapping = self._groups[number].overlapping(evaluation)
        return all(_may_be_shards(evaluation, shard) for shard in overlapping)

    def _results(self, evaluation: Evaluation) -> dict[Hashable, float]:
        """Return results that show another run, under names that need the very same samples."""
        if not evaluation.records:
            return {}
        numbers = self._numbers_of_sample_lists
        sample_list = numbers.setdefault(tuple(sample_keys(evaluation)), len(numbers))
        column = _telling_column(evaluation)
        values: Any = evaluation.records[column]
        return {
            (sample_list, column, row): value
            for row, value in enumerate(values)
            if value is not None
        }


def _telling_column(evaluation: Evaluation) -> str:
    """Return the column of results in which two runs are likeliest to differ."""
    return "margin" if "margin" in evaluation.records else "best_point"


def _hashable(value: Any) -> Hashable:
    """Return a stand-in for plain data, which equals another's where the data are equal."""
    if is_dataclass(value):
        return tuple(map(_hashable, vars(value).values()))
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], Scalar):  # A column is long, and has only plain values.
        return tuple(value)
    return tuple(map(_hashable, value))


def _may_be_shards(one: Evaluation, other: Evaluation) -> bool:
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
        largest = largest_magnitude([*first, *second])
        for row, other_row in shared_rows:
            if not _are_close(first[row], second[other_row], _ROUNDING * largest):
                differing.add(samples[row])
    return differing


def _are_close(one: float | None, other: float | None, tolerance: float) -> bool:
    if one is None or other is None:
        return one is other
    return abs(one - other) <= tolerance
