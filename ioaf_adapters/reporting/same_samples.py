"""Says when two rows of stored records are the same sample.

An evaluation's records have a row for each sample that was attacked. Two rows are the same sample
if they have the same key: the `id`, which `core/sample_identity.py` made from the clean input, and
the `label`. All code that combines or compares evaluations matches their rows through this module.

A key may occur several times in one evaluation, because data sets hold duplicates, samplers pad
their shards, and programs attack a sample again. The first occurrence then pairs with the first in
another evaluation, the second with the second, and so on.

The same sample can also have two ids, if one program normalised its input and so rounded it.
`with_shared_ids` mends that before evaluations are compared.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .candidates import ValueIndex, all_groups, largest_magnitude, numbers_in
from .data import Evaluation, Records, Scalar

SampleKey = tuple[Scalar, Scalar]
"""A sample is known by its id and its label."""

Key = TypeVar("Key", bound=Hashable)

# Two margins are the same within this share of the largest, since they are stored to five digits.
_SAME_MARGIN = 1e-4
# This many distinct margins do not all agree by chance.
_LEAST_DISTINCT_MARGINS = 4


def keys_in(records: Records) -> list[SampleKey]:
    """Return the key of each row of the records."""
    return list(zip(records["id"], records["label"], strict=True))


def sample_keys(evaluation: Evaluation) -> list[SampleKey]:
    """Return the key of each row of an evaluation that has records."""
    return keys_in(evaluation.sample_records)


def count_distinct_samples(evaluation: Evaluation) -> int:
    """Return how many different keys the evaluation has. Without records, all samples count."""
    if not evaluation.sample_records:
        return evaluation.samples
    return len(set(sample_keys(evaluation)))


def count_distinct_inputs(evaluation: Evaluation) -> int:
    """Return how many different inputs the evaluation has, whatever their labels or targets."""
    if not evaluation.sample_records:
        return evaluation.samples
    return len(set(evaluation.sample_records["id"]))


def with_occurrences(keys: Iterable[Key]) -> list[tuple[Key, int]]:
    """Pair each key with how often it has occurred so far, which tells its repeats apart."""
    occurrences: Counter[Key] = Counter()
    numbered = []
    for key in keys:
        occurrences[key] += 1
        numbered.append((key, occurrences[key]))
    return numbered


def paired_rows(first: Evaluation, second: Evaluation) -> list[tuple[int, int]]:
    """Return the row in `first` and the row in `second` of each sample that both have.

    The pairs are in the order of `second`.
    """
    first_keys = with_occurrences(sample_keys(first))
    second_keys = with_occurrences(sample_keys(second))
    rows_in_first = {key: row for row, key in enumerate(first_keys)}
    pairs = []
    for row_in_second, key in enumerate(second_keys):
        if key in rows_in_first:
            pairs.append((rows_in_first[key], row_in_second))
    return pairs


def first_rows(evaluation: Evaluation) -> dict[SampleKey, int]:
    """Return the row at which each sample first occurs."""
    rows: dict[SampleKey, int] = {}
    for row, key in enumerate(sample_keys(evaluation)):
        rows.setdefault(key, row)
    return rows


def lowest_by_sample(evaluation: Evaluation, column: Sequence[Any]) -> dict[SampleKey, float]:
    """Return each distinct sample's lowest value in a column that has a value for each row."""
    lowest: dict[SampleKey, float] = {}
    for key, value in zip(sample_keys(evaluation), column, strict=True):
        lowest[key] = min(lowest.get(key, value), value)
    return lowest


def with_shared_ids(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Return the evaluations, with the same ids wherever they have the same samples.

    Two evaluations have the same samples, whatever their ids, if they have the same model and
    bounds, and row by row the same labels and clean margins. The earlier one's ids serve both.
    """
    groups: defaultdict[Hashable, dict[int, Evaluation]] = defaultdict(dict)
    for index, evaluation in enumerate(evaluations):
        if evaluation.model and evaluation.bounds and _has_telling_margins(evaluation):
            labels = tuple(evaluation.sample_records["label"])
            groups[evaluation.model, tuple(evaluation.bounds), labels][index] = evaluation
    shared = list(evaluations)
    for group in groups.values():
        for index, earliest in _repeats_of_margins(group):
            if earliest["id"] != group[index].sample_records["id"]:
                shared[index] = _with_ids(group[index], earliest["id"])
    return shared


def largest_clean_margin(evaluation: Evaluation) -> float:
    """Return the largest absolute margin on the evaluation's clean inputs, or 0 if it has none."""
    return largest_magnitude(evaluation.sample_records.get("clean_margin", ()))


def _has_telling_margins(evaluation: Evaluation) -> bool:
    margins = evaluation.sample_records.get("clean_margin", [None])
    return None not in margins and len(set(margins)) >= _LEAST_DISTINCT_MARGINS


def _repeats_of_margins(group: dict[int, Evaluation]) -> Iterator[tuple[int, Records]]:
    """Yield the index of each evaluation with an earlier one's margins, and that one's records."""
    if len(group) == 1:
        return
    by_margins = ValueIndex(_SAME_MARGIN * max(map(largest_clean_margin, group.values())))
    distinct: list[Records] = []
    for index, evaluation in group.items():
        margins: Any = evaluation.sample_records["clean_margin"]
        margins_by_row = dict(enumerate(margins))
        for number in numbers_in(by_margins.narrow(all_groups(len(distinct)), margins_by_row)):
            if _are_same_margins(distinct[number]["clean_margin"], margins):
                yield index, distinct[number]
                break
        else:
            by_margins.add(len(distinct), margins_by_row)
            distinct.append(evaluation.sample_records)


def _are_same_margins(first: list[Any], second: list[Any]) -> bool:
    tolerance = _SAME_MARGIN * largest_magnitude(first)
    return all(abs(one - other) <= tolerance for one, other in zip(first, second, strict=True))


def _with_ids(evaluation: Evaluation, ids: list[Scalar]) -> Evaluation:
    records = evaluation.sample_records | {"id": ids}
    if evaluation.examples:
        new_keys = dict(zip(sample_keys(evaluation), keys_in(records), strict=True))
        evaluation = replace(evaluation, examples=evaluation.examples.renamed(new_keys))
    if evaluation.records:
        return replace(evaluation, records=records)
    return replace(evaluation, search_records=records)
