"""Attacks' results, kept for a while so that a later query can be recognised as one of them."""

import itertools
from bisect import bisect_left, insort
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, flat
from ..evaluation.measure import Measurement
from ..evaluation.totals import Totals

# The latest are kept, up to so many calls and input values. Fewer are kept of those that the
# program has scored, since it seldom comes back to them.
_UNSCORED, _SCORED = (512, 2**23), (128, 2**22)
_COMPARED_FEATURES, _COMPARED_ROWS = 256, 8
_SAME_POINT = 1e-6  # of the largest value


@dataclass(eq=False)
class Result:
    """`weights` is a digest of the attacked model's, and `targets` of those that have scored it."""

    kept: Measurement  # on the host, since the program needs its device's memory
    device: torch.device
    marks: np.ndarray  # some features of each changed row, as the model gets it
    weights: int
    targets: set[int] = field(default_factory=set)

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
        if not len(points := points[flat(points != clean).any(1)]):
            return
        marks, number = _marks(call.recording.call.as_given(points)), next(self._numbers)
        result = Result(_moved(_slim(call), CPU), clean.device, marks, weights)
        self._by_number[number] = result
        for total in marks.sum(1).tolist():
            insort(self._sums, (total, number))
        self._shelve(self._unscored, result, number)

    def note_scored(self, result: Result) -> None:
        if result in self._unscored.numbers:
            self._shelve(self._scored, result, self._unscored.pop(result))

    def among(self, points: Tensor) -> list[Result]:
        """Those that hold a row of `points`. A row that several hold is the latest one's."""
        found: dict[int, None] = {}
        if self._sums:
            marks = _marks(points[:: len(points) // _COMPARED_ROWS + 1])
            error, features = _SAME_POINT * np.abs(marks).max(initial=0), points[0].numel()
            for row in marks:
                for number in self._near(row.sum(), error * len(row)):
                    result = self._by_number[number]
                    is_alike = result.kept.points[0].numel() == features
                    if is_alike and np.abs(result.marks - row).max(1).min() <= error:
                        found[number] = None
                        break
        return [self._by_number[number] for number in sorted(found, reverse=True)]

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
    """Shape (finite rows, some features)."""
    rows = flat(points.detach())
    some = rows[:, :: rows.shape[1] // _COMPARED_FEATURES * 2 + 1].float().cpu().numpy()
    finite: np.ndarray = some[np.isfinite(some).all(1)]
    return finite.astype(np.float64)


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
