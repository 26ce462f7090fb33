"""Keeps an evaluation's numbers for each sample, and more than that for a few samples.

Each `Totals` has one `Samples`, which grows by a row for each sample of each call. Memory may grow
by only a few numbers per sample. So loss curves and pictures are kept for the most telling samples
alone, and `kept_examples.py` limits the adversarial examples.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from ..core import Threat
from ..core.sample_identity import ids_in
from ..indicators.counter_attack import Countered
from ..indicators.counter_attack.by_pixel import CounteredImages
from ..recording import Outcome, Recording
from ..recording.outcome import Spread
from ..reporting.chance import with_variance
from ..reporting.data import Curve, Picture, Records
from ..reporting.lucky_draws import LARGEST_LOSS, LIBRARY_FLAGS, LIBRARY_TAKES_WORST, SINGLE_PASS
from ..reporting.segmentation import columns_of
from .kept_examples import KeptExamples
from .pictures import pictures_of

T = TypeVar("T")

_MOST_CURVES = 6
_MOST_CURVE_POINTS = 150
_MOST_STEPS = 1e6  # This stands for an infinite distance, which JSON lacks.
_MOST_PICTURES = 4
_GAP_BETWEEN_KINDS = 4  # This exceeds the range of arctan, so no margin outweighs a sample's kind.


def rounded(values: Tensor | np.ndarray) -> list[Any]:
    """Return the values as a report stores them: to five digits, and None where not finite."""
    return [_to_five_digits(value) for value in values.tolist()]


def _to_five_digits(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


class _LowestRanked(Generic[T]):
    """Keeps the few items that have the lowest ranks so far."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ranked: list[tuple[float, T]] = []

    def would_keep(self, rank: float) -> bool:
        if len(self._ranked) < self._limit:
            return True
        highest_rank, _ = self._ranked[-1]
        return rank < highest_rank

    def add(self, rank: float, item: T) -> None:
        ranked = sorted([*self._ranked, (rank, item)], key=lambda pair: pair[0])
        self._ranked = ranked[: self._limit]

    def items(self) -> list[T]:
        return [item for _, item in self._ranked]


@dataclass
class Samples:
    """The records, examples, curves and pictures of one evaluation."""

    columns: Records = field(default_factory=dict)
    examples: KeptExamples = field(default_factory=KeptExamples)
    keeps_pictures: bool = False  # They are copies of inputs, so the user must ask for them.

    def __post_init__(self) -> None:
        self._curves = _LowestRanked[Curve](_MOST_CURVES)
        self._pictures = _LowestRanked[Picture](_MOST_PICTURES)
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

        self._keep_illustrations(recording, outcome, _ranks(outcome, silent), first_row)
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
        self.examples.add_recovered(recording.call, broken.rows, broken.points, broken.robust)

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
        self.examples.add_recovered(recording.call, rows, countered.points[is_better], accuracies)

    def add_steps(self, steps: Mapping[int, float]) -> None:
        """Add the steps to the boundary by which the counter-attack has ranked some rows."""
        for row, distance in steps.items():
            column = self.columns.setdefault("steps_to_boundary", [None] * len(self))
            column[row] = _to_five_digits(np.clip(distance, -_MOST_STEPS, _MOST_STEPS))

    def curves(self) -> list[Curve]:
        return self._curves.items()

    def pictures(self) -> list[Picture]:
        return self._pictures.items()

    def _keep_illustrations(
        self, recording: Recording, outcome: Outcome, ranks: np.ndarray, first_row: int
    ) -> None:
        """Keep curves and pictures of the samples that are more telling than those we have."""
        can_be_pictured = not recording.goal.has_tags and not recording.call.threat.is_manipulated
        wants_pictures = self.keeps_pictures and can_be_pictured
        candidates = ranks.argsort(kind="stable")[:_MOST_CURVES]
        for sample, rank in zip(candidates.tolist(), ranks[candidates].tolist(), strict=True):
            if wants_pictures and self._pictures.would_keep(rank):
                picture = _picture(recording, outcome, sample, first_row)
                if picture:
                    self._pictures.add(rank, picture)
            if self._curves.would_keep(rank):
                curve = _curve(recording, outcome, sample, first_row)
                if curve:
                    self._curves.add(rank, curve)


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


def _ranks(outcome: Outcome, silent: np.ndarray) -> np.ndarray:
    """Return a rank for each sample, which is lower if the sample is more telling.

    Silent successes come first, and misclassified inputs last. Within each kind a lower margin
    comes first, so that successes come before the closest misses.
    """
    kind = np.where(outcome.correct > 0.5, 0, 2) - np.where(silent, 1, 0)
    within_kind = np.where(np.isnan(outcome.margin), 0, np.arctan(outcome.margin))
    return _GAP_BETWEEN_KINDS * kind + within_kind


def _picture(recording: Recording, outcome: Outcome, sample: int, first_row: int) -> Picture | None:
    threat = recording.call.threat
    images = pictures_of(threat.clean[sample], outcome.fix.points[sample], threat)
    if images is None:
        return None
    label = int(recording.goal.names[sample])
    predicted = int(outcome.fix.predicted[sample])
    return Picture(first_row + sample, label, predicted, *images)


def _curve(recording: Recording, outcome: Outcome, sample: int, first_row: int) -> Curve | None:
    """Return a sample's loss at evenly spaced steps and at its best, if two steps are known."""
    recorded = recording.curve_of(sample)
    if recorded is None:
        return None
    losses, best_step = recorded
    known_steps = np.flatnonzero(np.isfinite(losses))
    if len(known_steps) < 2:
        return None

    count = min(len(known_steps), _MOST_CURVE_POINTS)
    evenly_spaced = np.linspace(0, len(known_steps) - 1, count).round().astype(int)
    steps = np.union1d(known_steps[evenly_spaced], known_steps[known_steps == best_step])
    first_step = int(known_steps[0])

    marked_step = None
    if outcome.fix.changed[sample] and best_step in steps:
        marked_step = best_step - first_step
    return Curve(
        first_row + sample,
        (steps - first_step).tolist(),
        rounded(losses[steps]),
        marked_step,
        _returned_loss(recording, outcome, sample),
        not outcome.unbroken[sample],
    )


def _returned_loss(recording: Recording, outcome: Outcome, sample: int) -> float | None:
    """Return the loss of the sample's returned point, if the attack has one known loss."""
    method, *other_methods = recording.call.methods
    if not method.loss or other_methods:
        return None
    losses = method.loss.of(outcome.returned_scores, recording.goal)
    return _to_five_digits(losses[sample].item())
