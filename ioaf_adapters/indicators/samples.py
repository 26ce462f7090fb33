"""An evaluation's per-sample numbers, and its few curves, pictures and recovered examples."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..report.data import INDICATORS, Curve, Picture, Records
from ..tracing.best_point import Outcome
from ..tracing.recorder import Recorder
from ..tracing.threat import Region, flat, precise
from . import pictures

_CURVES = 6
_CURVE_POINTS = 150
_PICTURES = 4
_EXAMPLE_BYTES = 2**28


def digests(points: Tensor) -> list[str]:
    """The same for the same input, in any process."""
    rows = flat(points.detach()).float().cpu().contiguous().numpy()
    return [hashlib.sha1(row.data, usedforsecurity=False).hexdigest()[:12] for row in rows]


def rounded(values: Tensor) -> list[Any]:
    return [float(f"{each:.5g}") if math.isfinite(each) else None for each in values.tolist()]


@dataclass
class Samples:
    columns: Records = field(default_factory=dict)
    _curves: list[tuple[float, Curve]] = field(default_factory=list)
    _pictures: list[tuple[float, Picture]] = field(default_factory=list)
    _examples: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    _example_bytes: int = 0

    def __len__(self) -> int:
        return len(self.columns.get("id", ()))

    def add(self, recorder: Recorder, outcome: Outcome, silent: Tensor) -> None:
        assert recorder.goal is not None
        threat, first = recorder.call.threat, len(self)
        correct, margin = outcome.correct > 0.5, outcome.margin
        steps = recorder.wait.where(correct, 0).masked_fill(outcome.unbroken, -1)
        added: dict[str, Iterable[Any]] = {
            "id": digests(threat.clean),
            "label": recorder.goal.labels.tolist(),
            "clean": outcome.correct.tolist(),
            "reported": (1 - outcome.broken_as_returned).tolist(),
            "best_point": (1 - outcome.broken_at_best).tolist(),
            "first_success": (None if each < 0 else each for each in steps.tolist()),
            "margin": rounded(margin),
            "distance": rounded(Region(threat).distance(outcome.fix.points)),
            **{code: [None] * len(margin) for code in INDICATORS},
        }
        for column, values in added.items():
            self.columns.setdefault(column, []).extend(values)
        # Lost successes come first, then successes, then the closest misses.
        priority = margin.nan_to_num(0).atan() - 4 * silent + 8 * ~correct
        order = priority.argsort()[:_CURVES]
        for sample, rank in zip(order.tolist(), priority[order].tolist(), strict=True):
            if _qualifies(self._pictures, rank, _PICTURES) and (
                images := pictures.triplet(threat.clean[sample], outcome.fix.points[sample], threat)
            ):
                label, predicted = recorder.goal.labels[sample], outcome.fix.predicted[sample]
                picture = Picture(first + sample, int(label), int(predicted), *images)
                _keep(self._pictures, rank, picture, _PICTURES)
            if _qualifies(self._curves, rank, _CURVES) and (
                curve := _curve(recorder, outcome, sample, first)
            ):
                _keep(self._curves, rank, curve, _CURVES)
        if silent.any() and self._example_bytes < _EXAMPLE_BYTES:
            points = outcome.fix.points[silent]
            points = recorder.call.to_user(points) if recorder.call.to_user else points
            array = precise(points).cpu().numpy()
            self._examples.append((first + silent.nonzero()[:, 0].cpu().numpy(), array))
            self._example_bytes += array.nbytes

    def mark(self, code: str, rows: Tensor, flags: Tensor) -> None:
        for row, flag in zip(rows.tolist(), flags.tolist(), strict=True):
            self.columns[code][row] = flag

    def curves(self) -> list[Curve]:
        return [curve for _, curve in self._curves]

    def pictures(self) -> list[Picture]:
        return [picture for _, picture in self._pictures]

    def examples(self) -> dict[str, list[np.ndarray]]:
        parts = {"samples": [rows for rows, _ in self._examples]}
        return parts | {"points": [each for _, each in self._examples]} if self._examples else {}


def _qualifies(kept: list[tuple[float, Any]], rank: float, limit: int) -> bool:
    return len(kept) < limit or rank < kept[-1][0]


def _keep(kept: list[tuple[float, Any]], rank: float, item: Any, limit: int) -> None:
    kept[:] = sorted([*kept, (rank, item)], key=lambda pair: pair[0])[:limit]


def _curve(recorder: Recorder, outcome: Outcome, sample: int, first: int) -> Curve | None:
    found = recorder.curve_of(sample)
    if found is None:
        return None
    losses, best = found[0].cpu(), found[1]
    known = losses.isfinite().nonzero()[:, 0]
    if len(known) < 2:
        return None
    picks = torch.linspace(0, len(known) - 1, min(len(known), _CURVE_POINTS)).round().long()
    steps = torch.cat([known[picks], known[known == best]]).unique()
    returned = None
    (method, *others), scores = recorder.call.methods, outcome.returned_scores
    if method.loss and not others and scores is not None and recorder.goal:
        (returned,) = rounded(method.loss.of(scores, recorder.goal)[sample, None])
    on_path = bool(outcome.fix.changed[sample]) and best in steps
    return Curve(
        first + sample,
        (steps - known[0]).tolist(),
        rounded(losses[steps]),
        best - int(known[0]) if on_path else None,
        returned,
        not outcome.unbroken[sample],
    )
