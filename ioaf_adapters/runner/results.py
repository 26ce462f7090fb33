"""Attacks' results, kept for a while so that a later query can be recognised as one of them."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, finite_rows, flat
from ..evaluation.measure import Measurement
from ..evaluation.totals import Totals
from ..handwritten.query import Query

# The latest are kept, up to so many calls and input values. Fewer are kept of those that the
# program has scored, since it seldom comes back to them.
_UNSCORED, _SCORED = (512, 2**23), (128, 2**22)
_COMPARED_FEATURES, _RECENT = 256, 3
_SAME_POINT = 1e-6  # of the largest value

Rows = tuple[list[int], list[int]]  # of a result, and where a query has each


@dataclass(eq=False)
class Result:
    """`weights` is a digest of the attacked model's. Its samples begin at its evaluation's `first`.

    `targets` has that evaluation and that place for each other model that has scored it.
    """

    kept: Measurement  # on the host, since the program needs its device's memory
    device: torch.device
    marks: np.ndarray  # some features of each changed row, as the model gets it
    rows: list[int]  # that have marks
    weights: int
    first: int
    targets: dict[Hashable, tuple[Totals, int]] = field(default_factory=dict)
    is_scored: bool = False

    @property
    def size(self) -> int:
        return len(self.kept.points)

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
    numbers: dict[Result, int] = field(default_factory=dict)  # oldest first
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
        self._unscored, self._scored = _Shelf(_UNSCORED), _Shelf(_SCORED)
        self._numbers = itertools.count()
        self._by_number: dict[int, Result] = {}
        self._sums: list[tuple[float, int]] = []  # sorted: each row's marks, and its result

    def add(self, call: Measurement, weights: int) -> None:
        clean = call.recording.call.threat.clean
        points = call.points.to(clean)
        # A row that the attack left as it was says nothing: the program also scores clean inputs.
        (rows,) = (flat(points != clean).any(1) & finite_rows(points)).nonzero(as_tuple=True)
        if not len(rows):
            return
        marks, number = _marks(call.recording.call.as_given(points[rows])), next(self._numbers)
        first = len(call.totals.samples) - len(clean)
        result = Result(
            _moved(_slim(call), CPU), clean.device, marks, rows.tolist(), weights, first
        )
        self._by_number[number] = result
        for total in marks.sum(1).tolist():
            insort(self._sums, (total, number))
        self._shelve(self._unscored, result, number)

    def note_scored(self, result: Result) -> None:
        result.is_scored = True
        if result in self._unscored.numbers:
            self._shelve(self._scored, result, self._unscored.pop(result))

    def among(self, points: Tensor) -> dict[Result, Rows]:
        """Those that hold a row of `points`. A row that several hold is the latest one's."""
        found: dict[Result, Rows] = {}
        if not self._sums:
            return found
        marks, features = _marks(points), points[0].numel()
        error = _SAME_POINT * np.abs(marks).max(initial=0)
        latest = self._by_number[next(reversed(self._by_number))]
        is_alike = latest.size == len(marks) and latest.kept.points[0].numel() == features
        if is_alike and np.abs(latest.marks - marks[latest.rows]).max() <= error:
            return {latest: (list(range(latest.size)), list(range(latest.size)))}  # as it mostly is
        for place, row in enumerate(marks):
            for result in map(self._by_number.__getitem__, self._near(row.sum(), error * len(row))):
                if result.kept.points[0].numel() == features:
                    (equal,) = (np.abs(result.marks - row).max(1) <= error).nonzero()
                    if len(equal):
                        own, others = found.setdefault(result, ([], []))
                        rows = [result.rows[each] for each in equal]
                        own.append(next((each for each in rows if each not in own), rows[0]))
                        others.append(place)
                        break
        for result, (own, others) in found.items():  # Its unchanged rows lie between the others.
            start = others[0] - own[0]
            is_in_order = own == result.rows and others == [start + row for row in own]
            if is_in_order and 0 <= start <= len(marks) - result.size:
                found[result] = list(range(result.size)), list(range(start, start + result.size))
        return found

    def recent(self) -> list[Result]:
        """The latest few, and the one that has waited longest to be scored."""
        latest = itertools.islice(reversed(self._by_number.values()), _RECENT)
        waiting = (each for each in self._unscored.numbers if not each.is_scored)
        return list(dict.fromkeys([*latest, *itertools.islice(waiting, 1)]))

    def _near(self, total: float, error: float) -> list[int]:
        first = bisect_left(self._sums, (total - error, -1))
        last = bisect_left(self._sums, (np.nextafter(total + error, np.inf), -1))
        return sorted({number for _, number in self._sums[first:last]}, reverse=True)

    def _shelve(self, shelf: _Shelf, result: Result, number: int) -> None:
        shelf.add(result, number)
        while shelf.is_full():
            number = shelf.pop(oldest := next(iter(shelf.numbers)))
            del self._by_number[number]
            for total in oldest.marks.sum(1).tolist():
                del self._sums[bisect_left(self._sums, (total, number))]
            self.incomplete.add(oldest.kept.totals)


def _marks(points: Tensor) -> np.ndarray:
    """Shape (rows, some features)."""
    rows = flat(points.detach())
    some = rows[:, :: rows.shape[1] // _COMPARED_FEATURES * 2 + 1].float().cpu().numpy()
    return np.nan_to_num(some.astype(np.float64), nan=0, posinf=0, neginf=0)


def _slim(call: Measurement) -> Measurement:
    """Without the points that scoring it on another model can spare."""
    recording, fix = call.recording, call.outcome.fix
    returned = recording.returned if fix.changed.any() else fix.points
    slim = replace(recording, returned=returned, latest=recording.call.threat.clean)
    return replace(call, recording=slim)


def _moved(item: Any, device: torch.device) -> Any:
    """A measurement or a part of one, with the tensors of its samples on this device."""
    if isinstance(item, Measurement):
        if item.recording.call.threat.clean.device == device:
            return item
        parts = {name: _moved(getattr(item, name), device) for name in ("recording", "outcome")}
        return replace(item, **parts)
    if isinstance(item, Tensor):
        return item.to(device)
    if type(item) is tuple:
        return tuple(_moved(each, device) for each in item)
    if is_dataclass(item) and not isinstance(item, type) and not callable(item):
        parts = {each.name: _moved(getattr(item, each.name), device) for each in fields(item)}
        return replace(item, **parts)
    return item
