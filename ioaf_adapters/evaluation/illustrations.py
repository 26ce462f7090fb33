"""Makes the loss curves and pictures of an evaluation, and chooses whose the report shows.

The report shows the samples that a finding is about: those for which we hold an example that the
attack did not return, or else the survivors that an indicator flags. Without any, it shows the
survivors that came closest to breaking, and only then samples that the attack broke.

A later attack of ours may break a sample when its call is long gone. So `Illustrations` keeps some
candidates beyond what a report shows, and `with_most_telling` chooses among them at the end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..core import Goal, Threat
from ..indicators.counter_attack import Countered
from ..recording import Outcome, Recording
from ..reporting.data import PIXELS, Curve, Evaluation, Picture
from ..reporting.overstatement import CLEAR_GAIN
from .pictures import pictures_of
from .samples import rounded

Illustration = TypeVar("Illustration", Curve, Picture)

MOST_PICTURES = 4
_MOST_CURVES = 6
_CANDIDATES = 32  # So many of the closest survivors may wait for the counter-attack.
_MOST_CURVE_POINTS = 150


class _Kind(IntEnum):
    """The kinds of samples, with the most telling first."""

    MISSED = 0
    FLAGGED = 1
    SURVIVOR = 2
    BROKEN = 3
    MISCLASSIFIED = 4


def _rank(records: Any, flags: Sequence[Mapping[int, Any]], row: int) -> tuple[_Kind, float]:
    """Return a lower rank for a more telling sample. `flags` are those of some indicators."""
    margin = records["margin"][row] or 0
    if records["clean"][row] <= 0.5 and PIXELS not in records:
        return _Kind.MISCLASSIFIED, margin
    for column in ("best_point", "counter_attack", "repaired"):
        share = records[column][row] if column in records else None
        if share is not None and records["reported"][row] - share >= CLEAR_GAIN:
            return _Kind.MISSED, margin
    if records["best_point"][row] <= 0.5:
        return _Kind.BROKEN, margin
    if any(by_row.get(row) for by_row in flags):
        return _Kind.FLAGGED, margin
    return _Kind.SURVIVOR, margin


class Illustrations:
    """The candidates of one evaluation, by their rows in its records."""

    def __init__(self) -> None:
        self.keeps_pictures = False  # They are copies of inputs, so the user must ask for them.
        self.curves: dict[int, Curve] = {}
        self.pictures: dict[int, Picture] = {}
        self._candidates: list[int] = []

    def add_call(
        self,
        recording: Recording,
        outcome: Outcome,
        rows: range,
        records: Any,
        flags: Sequence[Mapping[int, Any]],
    ) -> None:
        """Take those of a call's `rows` that are more telling than the candidates so far."""
        known = {*self._candidates, *self.pictures, *rows}
        ranked = sorted(known, key=lambda row: (_rank(records, flags, row), row))
        self._candidates = ranked[:_CANDIDATES]
        for row in self._candidates:
            if row in rows:
                self._illustrate(recording, outcome, row, row - rows.start)
        self.curves = {row: self.curves[row] for row in self._candidates if row in self.curves}
        self.pictures = {
            row: self.pictures[row] for row in self._candidates if row in self.pictures
        }

    def add_countered(self, broken: Countered, recording: Recording, labels: Any) -> None:
        """Picture the counter-attack's examples. `labels` is that column of the records."""
        threat = recording.call.threat
        if not can_be_pictured(threat, recording.goal):
            return
        for index, row in enumerate(broken.rows.tolist()[:_CANDIDATES]):
            points = (broken.threat.clean[index], broken.points[index])
            self._add_picture(
                picture_of(row, labels[row], broken.predicted[index], *points, threat)
            )

    def _illustrate(self, recording: Recording, outcome: Outcome, row: int, sample: int) -> None:
        curve = _curve(recording, outcome, sample, row)
        if curve:
            self.curves[row] = curve
        threat = recording.call.threat
        wants_picture = self.keeps_pictures and row not in self.pictures
        if wants_picture and can_be_pictured(threat, recording.goal):
            fix = outcome.fix
            label = recording.goal.names[sample]
            points = (threat.clean[sample], fix.points[sample])
            self._add_picture(picture_of(row, label, fix.predicted[sample], *points, threat))

    def _add_picture(self, picture: Picture | None) -> None:
        if picture:
            self.pictures[picture.sample] = picture


def with_most_telling(evaluation: Evaluation) -> Evaluation:
    """Return the evaluation with only those of its curves and pictures that a report shows."""
    records = evaluation.records
    if not records:
        return evaluation
    rows = [curve.sample for curve in evaluation.curves]
    rows += [picture.sample for picture in evaluation.pictures]
    flags = [{row: records[code][row] for row in rows} for code in evaluation.triggered]

    def chosen(candidates: list[Illustration], most: int) -> list[Illustration]:
        ranks = {item.sample: _rank(records, flags, item.sample) for item in candidates}
        ranked = sorted(candidates, key=lambda item: (ranks[item.sample], item.sample))
        of_findings = [item for item in ranked if ranks[item.sample][0] <= _Kind.FLAGGED]
        return (of_findings or ranked)[:most]

    curves = chosen(evaluation.curves, _MOST_CURVES)
    return replace(evaluation, curves=curves, pictures=chosen(evaluation.pictures, MOST_PICTURES))


def can_be_pictured(threat: Threat, goal: Goal) -> bool:
    return not goal.has_tags and not threat.is_manipulated


def picture_of(
    row: int, label: Any, predicted: Tensor, clean: Tensor, point: Tensor, threat: Threat
) -> Picture | None:
    """Return the picture of one sample and its point, or None if they are no images."""
    images = pictures_of(clean, point, threat)
    if images is None:
        return None
    return Picture(row, int(label), int(predicted), *images)


def _curve(recording: Recording, outcome: Outcome, sample: int, row: int) -> Curve | None:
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
        row,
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
    return rounded(losses[sample : sample + 1])[0]
