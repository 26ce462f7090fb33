"""The validation attacks of one training run: their epochs, and the budget that they share."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..reporting import tell
from ..reporting.epochs import Course
from ..reporting.table import Overview
from .options import Options

if TYPE_CHECKING:  # this imports torch
    from .totals import Totals

_INCOME = 0.1  # of `query_floor`, for each attack of each epoch: enough to attack a few survivors
_PROBED = 2  # samples


def unfixed(options: Options) -> Options:
    """Under these options the attack runs, and returns, as it would without us."""
    return replace(options, fix=False, early_stop=False)


def sparing(options: Options) -> Options:
    """Nothing is fixed, since a validation's accuracy may steer the training."""
    probed = min(_PROBED, options.thresholds.probe_samples)
    thresholds = replace(options.thresholds, probe_samples=probed)
    return replace(unfixed(options), thresholds=thresholds)


class Validation:
    """An epoch is a set of weights that was validated."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._epochs: dict[int, int] = {}  # by the digest of their weights
        self._latest: list[Totals] = []  # those of the latest epoch
        self._saved = 0  # rows that earlier epochs have left, for each attack of this one
        self._course: Course | None = Course()  # until it has shown overfitting

    def add(self, totals: Totals, weights: int) -> None:
        """One that has yet to be measured gets its share of the budget."""
        if weights not in self._epochs:
            if len(self._epochs) < 2:  # two runs may begin alike, so the second epoch names one
                self._name = totals.heading.model
            self._end_epoch()
            self._epochs[weights] = len(self._epochs) + 1
        epoch = self._epochs[weights]
        totals.heading = replace(totals.heading, epoch=epoch, training_run=self._name)
        self._latest += [totals] * (epoch == len(self._epochs))
        if not totals.calls:
            floor = totals.thresholds.query_floor
            totals.budget.floor = min(floor, int(_INCOME * floor) + self._saved)
            totals.budget.is_shared = True

    def _end_epoch(self) -> None:
        ended, self._latest = self._latest, []
        for each in ended:
            each.heading = replace(each.heading, training_run=self._name)
        if len(self._epochs) > 1:  # the first was checked as any evaluation is
            left = sum(each.budget.floor - each.budget.spent for each in ended)
            self._saved = max(0, left) // len(ended)
        if self._course:
            tables = Overview([each.evaluation() for each in ended]).tables
            rows = (row for table in tables for row in table.rows)
            if began := next(filter(None, map(self._course.add, rows)), None):
                self._course = None
                tell(began.words)
