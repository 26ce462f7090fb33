"""The validation attacks of one training run: their epochs, and the budget that they share."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from ..reporting import tell
from ..reporting.epochs import SUDDEN, overfitting
from ..reporting.table import Overview
from .options import Options

if TYPE_CHECKING:  # this imports torch
    from .totals import Totals

_INCOME = 0.1  # of `query_floor`, for each attack of each epoch: enough to attack a few survivors
_PROBED = 2  # samples


def sparing(options: Options) -> Options:
    """Nothing is fixed, since a validation's accuracy may steer the training."""
    probed = min(_PROBED, options.thresholds.probe_samples)
    thresholds = replace(options.thresholds, probe_samples=probed)
    return replace(options, fix=False, early_stop=False, thresholds=thresholds)


class Validation:
    """An epoch is a set of weights that was validated."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._epochs: dict[int, int] = {}  # by the digest of their weights
        self._latest = deque[list["Totals"]](maxlen=SUDDEN + 1)
        self._each = 0  # rows that earlier epochs have left for each attack of this one
        self._has_told = False

    def _epoch_of(self, weights: int) -> int:
        if weights not in self._epochs:
            self._epochs[weights] = len(self._epochs) + 1
            self._close_epoch()
            self._latest.append([])
        return self._epochs[weights]

    def add(self, totals: Totals, weights: int) -> None:
        """One that has yet to be measured gets its share of the budget."""
        epoch = self._epoch_of(weights)
        self._name = self._name or totals.heading.model
        totals.heading = replace(totals.heading, epoch=epoch, training_run=self._name)
        if epoch == 2 and not self._latest[-1]:  # two runs may be alike until here
            self._name = totals.heading.model
            for each in (totals, *self._latest[0]):
                each.heading = replace(each.heading, training_run=self._name)
        if not totals.calls:
            floor = totals.thresholds.query_floor
            totals.budget.floor = min(floor, int(_INCOME * floor) + self._each)
        if (age := len(self._epochs) - epoch) < len(self._latest):
            self._latest[-1 - age].append(totals)

    def _close_epoch(self) -> None:
        if not self._latest or not (ended := self._latest[-1]):
            return
        if len(self._latest) > 1:  # the first was checked as any evaluation is
            left = sum(each.budget.floor - each.budget.spent for each in ended)
            self._each = max(0, left) // len(ended)
        if not self._has_told:
            overview = Overview([each.evaluation() for epoch in self._latest for each in epoch])
            for words in (it for table in overview.tables for it in overfitting(table)):
                self._has_told = True
                tell(words)
