"""Keeps attacks' results for a while, so that a later query can be recognised as one of them.

`scorings.py` asks of each query of the program whether it holds results. The program may have
split, joined or shuffled its batches, so each row is looked up by itself. Two rows are the same
point if a fixed choice of their features agrees but for rounding. To find a row quickly, we keep
the sums of those features in a sorted list.

A row that the attack left as it was is not looked up, since the program also scores clean inputs.
Results that the program has changed are left to `copies.py`.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, Goal, finite_rows, flat
from ..evaluation.measure import Measurement
from ..evaluation.totals import Totals
from ..handwritten.observing.query import Query

# The latest results are kept, up to this many calls and this many input values. Fewer are kept of
# those that the program has scored, since it seldom comes back to them.
_MOST_UNSCORED_CALLS = 512
_MOST_UNSCORED_VALUES = 2**23
_MOST_SCORED_CALLS = 128
_MOST_SCORED_VALUES = 2**22

_COMPARED_FEATURES = 256  # Wide rows are compared on at most about this many features.
_SAME_POINT = 1e-6  # Two rows are the same within this share of their largest value.
_RECENT_RESULTS = 3  # A changed copy is looked for among this many of the latest results.


class RowPairs(NamedTuple):
    """Row `of_result[i]` of a result is at row `of_query[i]` of a query."""

    of_result: list[int]
    of_query: list[int]


@dataclass(eq=False)
class KeptResult:
    """The result of one call. It is kept on the CPU, since the program needs its own device."""

    call: Measurement
    device: torch.device  # The call was made on this device.
    changed_rows: list[int]  # The attack has changed these rows.
    features: np.ndarray  # Each changed row has these features, as the model gets it.
    weights_digest: int  # The attacked model had these weights.
    first_row: int  # Its samples begin at this row of its evaluation.
    # Each other model that has scored it has an evaluation, and a first row there.
    targets: dict[Hashable, tuple[Totals, int]] = field(default_factory=dict)
    is_scored: bool = False

    @property
    def size(self) -> int:
        """Return its number of samples."""
        return len(self.call.points)

    @property
    def row_width(self) -> int:
        """Return the number of values in one of its points."""
        return self.call.points[0].numel()

    @property
    def ledger_rows(self) -> range:
        """Return its rows in its evaluation."""
        return range(self.first_row, self.first_row + self.size)

    def on_device(self) -> Measurement:
        """Return the call, with its tensors back on the device where it was made."""
        return _call_on(self.call, self.device)

    def may_be_scored_by(self, query: Query) -> bool:
        """Return whether the query's outputs may be class scores for this result."""
        class_count = Goal.class_count(query.scores)
        if class_count == Goal.class_count(self.call.outcome.returned_scores):
            return True
        return query.uses.as_classes and int(self.call.recording.goal.classes.max()) < class_count


@dataclass
class _BoundedResults:
    """Some results, oldest first, with limits on how many they are and how large."""

    most_calls: int
    most_values: int
    numbers: dict[KeptResult, int] = field(default_factory=dict)
    values: int = 0

    def add(self, result: KeptResult, number: int) -> None:
        self.numbers[result] = number
        self.values += result.call.points.numel()

    def pop(self, result: KeptResult) -> int:
        """Remove a result, and return its number."""
        self.values -= result.call.points.numel()
        return self.numbers.pop(result)

    def is_over_limit(self) -> bool:
        """Return whether the oldest has to go. A single result stays however large it is."""
        calls = len(self.numbers)
        return calls > 1 and (calls > self.most_calls or self.values > self.most_values)


class KeptResults:
    """The latest results of all attacks, numbered in the order in which they came."""

    def __init__(self) -> None:
        self.incomplete: set[Totals] = set()  # A result of these evaluations is no longer kept.
        self._unscored = _BoundedResults(_MOST_UNSCORED_CALLS, _MOST_UNSCORED_VALUES)
        self._scored = _BoundedResults(_MOST_SCORED_CALLS, _MOST_SCORED_VALUES)
        self._numbers = itertools.count()
        self._by_number: dict[int, KeptResult] = {}
        # This sorted list has the sum of each row's features, with the number of the row's result.
        self._sums: list[tuple[float, int]] = []

    def __bool__(self) -> bool:
        return bool(self._by_number)

    def add(self, call: Measurement, weights_digest: int) -> None:
        """Keep the result of the latest call of an evaluation, unless it changed no row."""
        clean = call.recording.call.threat.clean
        points = call.points.to(clean)
        is_changed = flat(points != clean).any(1) & finite_rows(points)
        (changed_rows,) = is_changed.nonzero(as_tuple=True)
        if not len(changed_rows):
            return
        result = KeptResult(
            call=_call_on(_without_spare_points(call), CPU),
            device=clean.device,
            changed_rows=changed_rows.tolist(),
            features=_compared_features(call.recording.call.as_given(points[changed_rows])),
            weights_digest=weights_digest,
            first_row=len(call.totals.samples) - len(clean),
        )
        number = next(self._numbers)
        self._by_number[number] = result
        for row_sum in result.features.sum(1).tolist():
            insort(self._sums, (row_sum, number))
        self._keep_in(self._unscored, result, number)

    def note_scored(self, result: KeptResult) -> None:
        """Note that the attacked model has scored this result."""
        result.is_scored = True
        if result in self._unscored.numbers:
            number = self._unscored.pop(result)
            self._keep_in(self._scored, result, number)

    def among(self, points: Tensor) -> dict[KeptResult, RowPairs]:
        """Return the results that hold any of these rows. Of several, the latest gets a row."""
        if not self._sums:
            return {}
        features = _compared_features(points)
        row_width = points[0].numel()
        tolerance = _SAME_POINT * np.abs(features).max(initial=0)

        # Most often, the query is just the latest result.
        latest = next(reversed(self._by_number.values()))
        if latest.size == len(features) and latest.row_width == row_width:
            difference = np.abs(latest.features - features[latest.changed_rows]).max()
            if difference <= tolerance:
                return {latest: _all_rows(latest, first_query_row=0)}

        matches: dict[KeptResult, RowPairs] = {}
        for query_row, row_features in enumerate(features):
            result, equal_rows = self._look_up(row_features, row_width, tolerance)
            if result is None:
                continue
            rows = matches.setdefault(result, RowPairs([], []))
            # A result may hold the same point twice. We take a row that has no match yet.
            unmatched_rows = (row for row in equal_rows if row not in rows.of_result)
            rows.of_result.append(next(unmatched_rows, equal_rows[0]))
            rows.of_query.append(query_row)
        return {
            result: _with_unchanged_rows(result, rows, query_size=len(features))
            for result, rows in matches.items()
        }

    def recent(self) -> list[KeptResult]:
        """Return the latest few, newest first, and the one that has waited longest to be scored."""
        recent = list(itertools.islice(reversed(self._by_number.values()), _RECENT_RESULTS))
        waiting = (result for result in self._unscored.numbers if not result.is_scored)
        longest_waiting = next(waiting, None)
        if longest_waiting and longest_waiting not in recent:
            recent.append(longest_waiting)
        return recent

    def _look_up(
        self, row_features: np.ndarray, row_width: int, tolerance: float
    ) -> tuple[KeptResult | None, list[int]]:
        """Return the latest result that holds this point, and the rows at which it does."""
        for number in self._numbers_near(row_features.sum(), tolerance * len(row_features)):
            result = self._by_number[number]
            if result.row_width != row_width:
                continue
            differences = np.abs(result.features - row_features).max(1)
            positions = np.flatnonzero(differences <= tolerance)
            if len(positions):
                return result, [result.changed_rows[position] for position in positions]
        return None, []

    def _numbers_near(self, row_sum: float, tolerance: float) -> list[int]:
        """Return the numbers of the results that have a row with about this sum, latest first."""
        start = bisect_left(self._sums, (row_sum - tolerance, -1))
        stop = bisect_left(self._sums, (np.nextafter(row_sum + tolerance, np.inf), -1))
        return sorted({number for _, number in self._sums[start:stop]}, reverse=True)

    def _keep_in(self, group: _BoundedResults, result: KeptResult, number: int) -> None:
        """Add the result to the group, and forget the group's oldest if there is no more room."""
        group.add(result, number)
        while group.is_over_limit():
            oldest = next(iter(group.numbers))
            oldest_number = group.pop(oldest)
            del self._by_number[oldest_number]
            for row_sum in oldest.features.sum(1).tolist():
                del self._sums[bisect_left(self._sums, (row_sum, oldest_number))]
            self.incomplete.add(oldest.call.totals)


def _all_rows(result: KeptResult, first_query_row: int) -> RowPairs:
    query_rows = range(first_query_row, first_query_row + result.size)
    return RowPairs(list(range(result.size)), list(query_rows))


def _with_unchanged_rows(result: KeptResult, rows: RowPairs, query_size: int) -> RowPairs:
    """If the query has all the changed rows in order, the unchanged ones lie between them."""
    offset = rows.of_query[0] - rows.of_result[0]
    in_order = RowPairs(result.changed_rows, [offset + row for row in result.changed_rows])
    if rows == in_order and 0 <= offset <= query_size - result.size:
        return _all_rows(result, offset)
    return rows


def _compared_features(points: Tensor) -> np.ndarray:
    """Return a fixed choice of each row's features, with zero for those that are not finite."""
    rows = flat(points.detach())
    stride = rows.shape[1] // _COMPARED_FEATURES * 2 + 1  # It is odd, unlike most images' widths.
    features = rows[:, ::stride].float().cpu().numpy()
    return np.where(np.isfinite(features), features, 0).astype(np.float64)


def _without_spare_points(call: Measurement) -> Measurement:
    """Drop the points that scoring the call on another model does not need."""
    recording = call.recording
    fix = call.outcome.fix
    returned = recording.returned if fix.changed.any() else fix.points
    recording = replace(recording, returned=returned, latest=recording.call.threat.clean)
    return replace(call, recording=recording)


def _call_on(call: Measurement, device: torch.device) -> Measurement:
    """Return the call with the tensors of its samples on this device."""
    if call.recording.call.threat.clean.device == device:
        return call
    recording = _moved(call.recording, device)
    return replace(call, recording=recording, outcome=_moved(call.outcome, device))


def _moved(item: Any, device: torch.device) -> Any:
    """Move a tensor, or those in a tuple or in a dataclass that cannot be called."""
    if isinstance(item, Tensor):
        return item.to(device)
    if type(item) is tuple:
        return tuple(_moved(part, device) for part in item)
    if is_dataclass(item) and not isinstance(item, type) and not callable(item):
        parts = {part.name: _moved(getattr(item, part.name), device) for part in fields(item)}
        return replace(item, **parts)
    return item
