"""Numbers the validation attacks of one training run by epoch, and shares one budget among them.

A program that validates after each epoch runs the same attack many times. To check each of these
in full would slow the training down, and to fix one could change it. So `grouping.py` gives such
calls the options of `for_validation`, and adds their evaluations to a `Validation`. That also tells
the user, once, if the epochs show overfitting.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..reporting import tell
from ..reporting.epochs import OverfittingWatch
from ..reporting.table import Overview
from .options import Options

if TYPE_CHECKING:  # This imports torch.
    from .totals import Totals

# Each attack of each epoch adds this share of `query_floor` to the budget. That is enough to attack
# a few survivors.
_BUDGET_PER_EPOCH = 0.1
_PROBED_SAMPLES = 2


def without_fix(options: Options) -> Options:
    """Return options under which the attack runs, and returns, as it would without us."""
    return replace(options, fix=False, early_stop=False)


def for_validation(options: Options) -> Options:
    """Return options with few probes and no fix, since the accuracy may steer the training."""
    probe_samples = min(_PROBED_SAMPLES, options.thresholds.probe_samples)
    thresholds = replace(options.thresholds, probe_samples=probe_samples)
    return replace(without_fix(options), thresholds=thresholds)


class Validation:
    """The validations of one training run. An epoch is a set of weights that was validated."""

    def __init__(self) -> None:
        self._run_name: str | None = None
        self._epoch_of_weights: dict[int, int] = {}
        self._latest_epoch: list[Totals] = []
        self._saved_queries = 0  # Earlier epochs have left this many for each attack of this one.
        self._course: OverfittingWatch | None = (
            OverfittingWatch()
        )  # It is dropped once it has shown overfitting.

    def add(self, totals: Totals, weights_digest: int) -> None:
        """Give the evaluation its epoch and, if it is yet to be measured, its share of queries."""
        epochs = self._epoch_of_weights
        if weights_digest not in epochs:
            if len(epochs) < 2:  # Two runs may begin alike, so the second epoch names a run.
                self._run_name = totals.heading.model
            self._end_epoch()
            epochs[weights_digest] = len(epochs) + 1
        epoch = epochs[weights_digest]
        totals.heading = replace(totals.heading, epoch=epoch, training_run=self._run_name)
        if epoch == len(epochs):
            self._latest_epoch.append(totals)
        if not totals.calls:
            full_floor = totals.thresholds.query_floor
            available = int(_BUDGET_PER_EPOCH * full_floor) + self._saved_queries
            totals.budget.query_floor = min(full_floor, available)
            totals.budget.is_shared = True

    def _end_epoch(self) -> None:
        ended = self._latest_epoch
        self._latest_epoch = []
        for totals in ended:
            totals.heading = replace(totals.heading, training_run=self._run_name)
        if len(self._epoch_of_weights) > 1:  # The first epoch was checked as any evaluation is.
            unspent = sum((totals.budget.floor - totals.budget.spent).queries for totals in ended)
            self._saved_queries = max(0, unspent) // len(ended)
        self._tell_of_overfitting(ended)

    def _tell_of_overfitting(self, ended: list[Totals]) -> None:
        if not self._course:
            return
        overview = Overview([totals.evaluation() for totals in ended])
        for table in overview.tables:
            for row in table.rows:
                overfitting = self._course.add(row)
                if overfitting:
                    self._course = None
                    tell(overfitting.words)
                    return
