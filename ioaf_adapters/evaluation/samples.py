"""Keeps an evaluation's numbers for each sample, which become the records of its report.

Each `Totals` has one `Samples`, which grows by a row for each sample of each call. Memory may grow
by only a few numbers per sample, so `kept_examples.py` limits the adversarial examples.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Threat
from ..core.sample_identity import ids_in
from ..indicators.counter_attack import Countered
from ..indicators.counter_attack.by_pixel import CounteredImages
from ..recording import Outcome, Recording
from ..recording.outcome import Spread
from ..reporting.chance import with_variance
from ..reporting.data import Records
from ..reporting.lucky_draws import LARGEST_LOSS, LIBRARY_FLAGS, LIBRARY_TAKES_WORST, SINGLE_PASS
from ..reporting.segmentation import columns_of
from .kept_examples import KeptExamples

_MOST_STEPS = 1e6  # This stands for an infinite distance, which JSON lacks.


def rounded(values: Tensor | np.ndarray) -> list[Any]:
    """Return the values as a report stores them: to five digits, and None where not finite."""
    return [_to_five_digits(value) for value in values.tolist()]


def _to_five_digits(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


@dataclass
class Samples:
    """The records and the examples of one evaluation."""

    columns: Records = field(default_factory=dict)
    examples: KeptExamples = field(default_factory=KeptExamples)

    def __post_init__(self) -> None:
        self._random_ids: set[str] = set()  # These are the samples' ids, on a random model.

    def __len__(self) -> int:
        return len(self.columns.get("id", ()))

    def count_others(self, threat: Threat) -> int:
        """Return how many distinct samples a random model has had, apart from this threat's."""
        repeated = self._random_ids.intersection(ids_in(threat))
        return len(self._random_ids) - len(repeated)

    def add(self, recording: Recording, outcome: Outcome, is_silent: Mapping[int, bool]) -> None:
        """Add the samples of one call.

        `is_silent` says of some samples whether they are silent successes: the attack passed
        through an adversarial point, and returned another.
        """
        first_row = len(self)
        count = len(outcome.correct)
        silent = np.array([is_silent.get(sample, False) for sample in range(count)])

        records = _records_of(recording, outcome)
        if outcome.spread:
            self._random_ids.update(map(str, records["id"]))
        for column in records:
            if column not in self.columns:
                self.columns[column] = [None] * first_row
        for column, values in self.columns.items():
            values += records.get(column, [None] * count)

        self.examples.add_call(recording.call, recording.goal, outcome, first_row, silent)

    def expect_counter_attack(self) -> None:
        """Add the counter-attack's column, which says that it applies even before any survivor."""
        if "counter_attack" not in self.columns:
            self.columns["counter_attack"] = [None] * len(self)

    def add_countered(self, countered: Countered, recording: Recording) -> None:
        """Add what the counter-attack found during the recorded call."""
        rows = countered.rows
        for row, share in zip(rows.tolist(), countered.robust.tolist(), strict=True):
            self.columns["counter_attack"][row] = share
        broken = countered.select(countered.broken)
        self.examples.add_found(
            recording.call, broken.rows, broken.points, broken.threat, broken.robust
        )

    def add_countered_images(self, countered: CounteredImages, recording: Recording) -> None:
        """Add the counter-attack's points on a segmentation, where they beat the best points."""
        found: Any = columns_of("counter_attack", countered.counts.tolist())
        columns: Any = self.columns
        counts = columns.setdefault("counts_counter_attack", [None] * len(self))
        is_better = []
        for position, row in enumerate(countered.rows.tolist()):
            accuracy = found["counter_attack"][position]
            is_better.append(accuracy < columns["best_point"][row])
            if is_better[-1]:
                columns["counter_attack"][row] = accuracy
                counts[row] = found["counts_counter_attack"][position]
            else:
                columns["counter_attack"][row] = columns["best_point"][row]
                counts[row] = columns["counts_best_point"][row]
        accuracies = np.array(found["counter_attack"])[is_better]
        rows = countered.rows[is_better]
        points = countered.points[is_better]
        threat = Threat(points, recording.call.threat.p, 0.0)  # No proof needs an image's limits.
        self.examples.add_found(recording.call, rows, points, threat, accuracies)

    def add_steps(self, steps: Mapping[int, float]) -> None:
        """Add the steps to the boundary by which the counter-attack has ranked some rows."""
        for row, distance in steps.items():
            column = self.columns.setdefault("steps_to_boundary", [None] * len(self))
            column[row] = _to_five_digits(np.clip(distance, -_MOST_STEPS, _MOST_STEPS))


def _records_of(recording: Recording, outcome: Outcome) -> Records:
    """Return the columns that a report stores for the samples of one call."""
    records: dict[str, Any] = {
        "id": ids_in(recording.call.threat),
        "label": recording.goal.names,
        "clean": outcome.correct.tolist(),
        "reported": (1 - outcome.broken_as_returned).tolist(),
        "best_point": (1 - outcome.broken_at_best).tolist(),
        "first_success": _first_successes(recording, outcome),
        "margin": rounded(outcome.margin),
        "clean_margin": rounded(outcome.clean_margin),
        "distance": rounded(outcome.distance),
    }
    for name, flags in outcome.tags.items():
        records[f"tags_{name}"] = ["".join(map(str, row)) for row in flags.astype(int).tolist()]
    for name, counts in outcome.pixels.items():
        records |= columns_of(name, counts.tolist())
    if outcome.pixels:
        records["first_success"] = [None] * len(outcome.correct)
    elif outcome.spread:
        return _with_draws(records, outcome.spread, recording)
    return records


def _with_draws(records: Records, spread: Spread, recording: Recording) -> Records:
    """Add the columns that only a random model has."""
    for accuracy, variance in spread.variances.items():
        records = with_variance(records, accuracy, variance)
    records = with_variance(records, SINGLE_PASS, spread.pass_variance)
    records["trial"] = rounded(spread.trial)
    samples = len(records["id"])
    records[LARGEST_LOSS] = [round(spread.largest_loss, 1)] * samples
    if recording.library_successes is not None:
        records[LIBRARY_FLAGS] = (1.0 - recording.library_successes).tolist()
        records[LIBRARY_TAKES_WORST] = [recording.call.flags_take_worst] * samples
    return records


def _first_successes(recording: Recording, outcome: Outcome) -> list[int | None]:
    """Return the step at which each sample first fell: 0 if misclassified, None if it never did."""
    steps = np.where(outcome.correct > 0.5, recording.first_success, 0)
    steps = np.where(outcome.unbroken, -1, steps)
    return [step if step >= 0 else None for step in steps.tolist()]
