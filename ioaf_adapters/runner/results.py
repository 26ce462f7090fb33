"""Keeps attacks' results for a while, so that a later query can be recognised as one of them."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, finite_rows, flat
from ..evaluation.measure import Measurement
from ..evaluation.totals import Totals
from ..handwritten.observing.query import Query

# The latest are kept, up to so many calls and input values. Fewer are kept of those that the
# program has scored, since it seldom comes back to them.
_UNSCORED = 512, 2**23
_SCORED = 128, 2**22
_COMPARED_FEATURES = 256
_RECENT = 3  # A changed copy is looked for among so many of the latest results.
_SAME_POINT = 1e-6  # Two rows are the same within this share of their largest value.


class Rows(NamedTuple):
    """A query holds each of these rows of a result, at these rows of its own."""

    of_result: list[int]
    of_query: list[int]


@dataclass(eq=False)
class Result:
    """The result of one call. It is `kept` on the host, since the program needs its device."""

    kept: Measurement
    device: torch.device
    marks: np.ndarray  # These are some features of each changed row, as the model gets it.
    rows: list[int]  # These rows were changed.
    weights: int  # The attacked model had this digest.
    first_row: int  # Its samples begin at this row of its evaluation.
    # Each other model that has scored it has an evaluation, and a first row there.
    targets: dict[Hashable, tuple[Totals, int]] = field(default_factory=dict)
    is_scored: bool = False

    @property
    def size(self) -> int:
        return len(self.kept.points)

    @property
    def ledger_rows(self) -> range:
        return range(self.first_row, self.first_row + self.size)

    def is_scored_by(self, query: Query) -> bool:
        """Return whether the query may have given class scores for it."""
        classes = query.scores.shape[1]
        if classes == self.kept.outcome.returned_scores.shape[1]:
            return True
        return query.uses.as_classes and int(self.kept.recording.goal.classes.max()) < classes

    @property
    def call(self) -> Measurement:
        call: Measurement = _moved(self.kept, self.device)
        return call


@dataclass
class _Shelf:
    limits: tuple[int, int]
    numbers: dict[Result, int] = field(default_factory=dict)  # The oldest comes first.
    values: int = 0

    def add(self, result: Result, number: int) -> None:
        self.numbers[result] = number
        self.values += result.kept.points.numel()

    def pop(self, result: Result) -> int:
        self.values -= result.kept.points.numel()
        return self.numbers.pop(result)

    def is_full(self) -> bool:
        calls = len(self.numbers)
        return calls > 1 and (calls > self.limits[0] or self.values > self.limits[1])


class Results:
    """`incomplete` are the evaluations of which a result is no longer kept."""

    def __init__(self) -> None:
        self.incomplete: set[Totals] = set()
        self._unscored = _Shelf(_UNSCORED)
        self._scored = _Shelf(_SCORED)
        self._numbers = itertools.count()
        self._by_number: dict[int, Result] = {}
        self._sums: list[
            tuple[float, int]
        ] = []  # Each row has the sum of its marks, and its result.

    def __bool__(self) -> bool:
        return bool(self._by_number)

    def add(self, call: Measurement, weights: int) -> None:
        clean = call.recording.call.threat.clean
        points = call.points.to(clean)
        # A row that the attack left as it was says nothing: the program also scores clean inputs.
        (rows,) = (flat(points != clean).any(1) & finite_rows(points)).nonzero(as_tuple=True)
        if not len(rows):
            return
        marks = _marks(call.recording.call.as_given(points[rows]))
        first_row = len(call.totals.samples) - len(clean)
        kept = _moved(_slim(call), CPU)
        result = Result(kept, clean.device, marks, rows.tolist(), weights, first_row)
        number = next(self._numbers)
        self._by_number[number] = result
        for total in marks.sum(1).tolist():
            insort(self._sums, (total, number))
        self._shelve(self._unscored, result, number)

    def note_scored(self, result: Result) -> None:
        result.is_scored = True
        if result in self._unscored.numbers:
            self._shelve(self._scored, result, self._unscored.pop(result))

    def among(self, points: Tensor) -> dict[Result, Rows]:
        """Return the results that hold any of these rows. One that several hold is the latest's."""
        if not self._sums:
            return {}
        marks = _marks(points)
        features = points[0].numel()
        error = _SAME_POINT * np.abs(marks).max(initial=0)
        latest = self._by_number[next(reversed(self._by_number))]
        is_alike = latest.size == len(marks) and latest.kept.points[0].numel() == features
        if is_alike and np.abs(latest.marks - marks[latest.rows]).max() <= error:
            return {latest: _whole(latest, start=0)}
        rows_by_result: dict[Result, Rows] = {}
        for query_row, row_marks in enumerate(marks):
            for number in self._near(row_marks.sum(), error * len(row_marks)):
                result = self._by_number[number]
                if result.kept.points[0].numel() != features:
                    continue
                (matches,) = (np.abs(result.marks - row_marks).max(1) <= error).nonzero()
                if len(matches):
                    rows = rows_by_result.setdefault(result, Rows([], []))
                    equal = [result.rows[match] for match in matches]
                    unused = [row for row in equal if row not in rows.of_result]
                    rows.of_result.append((unused or equal)[0])
                    rows.of_query.append(query_row)
                    break
        # The rows that an attack left unchanged lie between its others.
        for result, rows in rows_by_result.items():
            start = rows.of_query[0] - rows.of_result[0]
            is_in_order = rows == (result.rows, [start + row for row in result.rows])
            if is_in_order and 0 <= start <= len(marks) - result.size:
                rows_by_result[result] = _whole(result, start)
        return rows_by_result

    def recent(self) -> list[Result]:
        """Return the latest few, and the one that has waited longest to be scored."""
        latest = itertools.islice(reversed(self._by_number.values()), _RECENT)
        waiting = (result for result in self._unscored.numbers if not result.is_scored)
        return list(dict.fromkeys([*latest, *itertools.islice(waiting, 1)]))

    def _near(self, total: float, error: float) -> list[int]:
        first = bisect_left(self._sums, (total - error, -1))
        last = bisect_left(self._sums, (np.nextafter(total + error, np.inf), -1))
        return sorted({number for _, number in self._sums[first:last]}, reverse=True)

    def _shelve(self, shelf: _Shelf, result: Result, number: int) -> None:
        shelf.add(result, number)
        while shelf.is_full():
            oldest = next(iter(shelf.numbers))
            number = shelf.pop(oldest)
            del self._by_number[number]
            for total in oldest.marks.sum(1).tolist():
                del self._sums[bisect_left(self._sums, (total, number))]
            self.incomplete.add(oldest.kept.totals)


def _whole(result: Result, start: int) -> Rows:
    return Rows(list(range(result.size)), list(range(start, start + result.size)))


def _marks(points: Tensor) -> np.ndarray:
    """Return some features of each row."""
    rows = flat(points.detach())
    some = rows[:, :: rows.shape[1] // _COMPARED_FEATURES * 2 + 1].float().cpu().numpy()
    return np.nan_to_num(some.astype(np.float64), nan=0, posinf=0, neginf=0)


def _slim(call: Measurement) -> Measurement:
    """Drop the points that scoring the call on another model does not need."""
    recording = call.recording
    fix = call.outcome.fix
    returned = recording.returned if fix.changed.any() else fix.points
    slim = replace(recording, returned=returned, latest=recording.call.threat.clean)
    return replace(call, recording=slim)


def _moved(item: Any, device: torch.device) -> Any:
    """Return a measurement, or a part of one, with the tensors of its samples on this device."""
    if isinstance(item, Measurement):
        if item.recording.call.threat.clean.device == device:
            return item
        parts = {name: _moved(getattr(item, name), device) for name in ("recording", "outcome")}
        return replace(item, **parts)
    if isinstance(item, Tensor):
        return item.to(device)
    if type(item) is tuple:
        return tuple(_moved(part, device) for part in item)
    if is_dataclass(item) and not isinstance(item, type) and not callable(item):
        parts = {part.name: _moved(getattr(item, part.name), device) for part in fields(item)}
        return replace(item, **parts)
    return item
