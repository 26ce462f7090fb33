"""An evaluation's per-sample numbers, and its few curves, pictures and recovered examples."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Threat, on_host, precise, sample_identity
from ..indicators.counter_attack import Countered
from ..recording import Outcome, Recording
from ..reporting.data import Curve, Picture, Records
from . import pictures

_CURVES = 6
_CURVE_POINTS = 150
_PICTURES = 4
_EXAMPLE_BYTES = 2**28
_TIER = 4  # more than the range of atan


def rounded(values: Tensor | np.ndarray) -> list[Any]:
    return [float(f"{each:.5g}") if math.isfinite(each) else None for each in values.tolist()]


def sample_ids(threat: Threat) -> list[str]:
    """Images that were normalised and brought back get the ids that they had before."""
    return sample_identity.sample_ids(threat.inputs)


@dataclass
class Samples:
    columns: Records = field(default_factory=dict)
    examples: dict[int, np.ndarray] = field(default_factory=dict)  # by sample
    example_byte_limit: float = _EXAMPLE_BYTES
    keeps_pictures: bool = False  # They are copies of inputs, so the user must ask for them.
    _curves: list[tuple[float, Curve]] = field(default_factory=list)
    _pictures: list[tuple[float, Picture]] = field(default_factory=list)
    _example_bytes: int = 0

    def __len__(self) -> int:
        return len(self.columns.get("id", ()))

    def add(self, recording: Recording, outcome: Outcome, lost: Mapping[int, bool]) -> None:
        """`lost` says of some rows whether they are silent successes."""
        threat, first, labels = recording.call.threat, len(self), recording.goal.names
        correct, margin = outcome.correct > 0.5, outcome.margin
        silent = np.array([lost.get(row, False) for row in range(len(correct))])
        steps = np.where(outcome.unbroken, -1, recording.first_success * correct)
        added: dict[str, Iterable[Any]] = {
            "id": sample_ids(threat),
            "label": labels,
            "clean": outcome.correct.tolist(),
            "reported": (1 - outcome.broken_as_returned).tolist(),
            "best_point": (1 - outcome.broken_at_best).tolist(),
            "first_success": (None if each < 0 else each for each in steps.tolist()),
            "margin": rounded(margin),
            "clean_margin": rounded(outcome.clean_margin),
            "distance": rounded(outcome.distance),
        }
        for name, flags in outcome.tags.items():
            added[f"tags_{name}"] = ("".join(map(str, row)) for row in flags.astype(int).tolist())
        can_be_pictured = not recording.goal.has_tags and not threat.is_manipulated
        has_pictures = self.keeps_pictures and can_be_pictured
        for column, values in added.items():
            self.columns.setdefault(column, []).extend(values)
        if "counter_attack" in self.columns:
            self.columns["counter_attack"] += [None] * len(correct)
        # Lost successes come first, then successes, then the closest misses.
        tier = _TIER * (2 * ~correct - silent)
        priority = tier + np.where(np.isnan(margin), 0, np.arctan(margin))
        order = priority.argsort(kind="stable")[:_CURVES]
        for sample, rank in zip(order.tolist(), priority[order].tolist(), strict=True):
            if (
                has_pictures
                and _qualifies(self._pictures, rank, _PICTURES)
                and (
                    images := pictures.triplet(
                        threat.clean[sample], outcome.fix.points[sample], threat
                    )
                )
            ):
                label, predicted = int(labels[sample]), int(outcome.fix.predicted[sample])
                picture = Picture(first + sample, label, predicted, *images)
                _keep(self._pictures, rank, picture, _PICTURES)
            if _qualifies(self._curves, rank, _CURVES) and (
                curve := _curve(recording, outcome, sample, first)
            ):
                _keep(self._curves, rank, curve, _CURVES)
        if silent.any():
            rows = torch.from_numpy(np.flatnonzero(silent))
            self._keep_examples(recording, first + rows, outcome.fix.points[rows])

    def expect_counter_attack(self) -> None:
        """Its column says that it applies, even while it has had no survivor to attack."""
        if "counter_attack" not in self.columns:
            self.columns["counter_attack"] = [None] * len(self)

    def add_countered(self, countered: Countered, recording: Recording, first: int) -> None:
        """`first` is the place of the call's first sample."""
        samples, broken = first + countered.rows, countered.broken
        for sample, share in zip(samples.tolist(), countered.robust.tolist(), strict=True):
            self.columns["counter_attack"][sample] = share
        self._keep_examples(recording, samples[broken], countered.points[broken])

    def _keep_examples(self, recording: Recording, samples: Tensor, points: Tensor) -> None:
        if len(samples) and self._example_bytes < self.example_byte_limit:
            array = on_host(precise(recording.call.as_given(points)))
            self.examples.update(zip(samples.tolist(), array, strict=True))
            self._example_bytes += array.nbytes

    def curves(self) -> list[Curve]:
        return [curve for _, curve in self._curves]

    def pictures(self) -> list[Picture]:
        return [picture for _, picture in self._pictures]


def _qualifies(kept: list[tuple[float, Any]], rank: float, limit: int) -> bool:
    return len(kept) < limit or rank < kept[-1][0]


def _keep(kept: list[tuple[float, Any]], rank: float, item: Any, limit: int) -> None:
    kept[:] = sorted([*kept, (rank, item)], key=lambda pair: pair[0])[:limit]


def _curve(recording: Recording, outcome: Outcome, sample: int, first: int) -> Curve | None:
    if (found := recording.curve_of(sample)) is None:
        return None
    losses, best = found
    known = np.flatnonzero(np.isfinite(losses))
    if len(known) < 2:
        return None
    count = min(len(known), _CURVE_POINTS)
    picks = np.linspace(0, len(known) - 1, count).round().astype(int)
    steps = np.union1d(known[picks], known[known == best])
    returned = None
    method, *others = recording.call.methods
    if method.loss and not others:
        (returned,) = rounded(method.loss.of(outcome.returned_scores, recording.goal)[sample, None])
    on_path = bool(outcome.fix.changed[sample]) and best in steps
    start, broken = int(known[0]), not outcome.unbroken[sample]
    points = (steps - start).tolist(), rounded(losses[steps])
    return Curve(first + sample, *points, best - start if on_path else None, returned, broken)
