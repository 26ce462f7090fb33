"""The five metrics of "Measuring the False Sense of Security"."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ..engine import geometry
from ..engine.arena import Arena, Task
from ..engine.descent import input_gradient
from ..indicators.count import describe_error
from ..report import Report
from ..report.data import Metric
from ..tracing.threat import flat, per_row, precise
from . import reporting
from .results import Measured

NAMES = (
    "gradient_norm",
    "fgsm_pgd_cosine",
    "robustness_information",
    "linearization_error",
    "pgd_collinearity",
)
_PGD_STEPS = 10
_DEEPFOOL_STEPS, _DEEPFOOL_RIVALS, _OVERSHOOT = 50, 9, 1.02
_STOPS = [stop / 4 for stop in range(-4, 9)]  # along the gradient, in multiples of eps


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    """NaN where either is zero."""
    first, second = flat(first).double(), flat(second).double()
    return (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1))


class _Batch:
    def __init__(self, arena: Arena, task: Task) -> None:
        self._arena, self._threat, self._labels = arena, task.threat, task.goal.labels
        self._clean = task.threat.clean
        self._scores = precise(arena.forward(self._clean.clone()))
        self._predicted = self._scores.argmax(1)

    def _gradient(self, of: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        return precise(input_gradient(lambda it: of(precise(self._arena.forward(it))), points))

    def _loss(self, scores: Tensor) -> Tensor:
        return functional.cross_entropy(scores, self._labels, reduction="none")

    def _lead_of(self, classes: Tensor) -> Callable[[Tensor], Tensor]:
        pair = torch.stack([self._predicted, classes], dim=1)
        return lambda scores: scores.gather(1, pair).diff()[:, 0]

    def measure(self) -> tuple[dict[str, Tensor], Tensor]:
        clean, threat = self._clean, self._threat
        gradient = self._gradient(self._loss, clean)
        whole = 2 if threat.p == 1 else 1
        fgsm, path = geometry.step(threat, clean, -gradient, whole), [clean]
        for _ in range(_PGD_STEPS):
            path.append(
                geometry.step(threat, path[-1], -self._gradient(self._loss, path[-1]), 0.25)
            )
        moves = (after - before for before, after in pairwise(path))
        steps = [move.where(move.abs() > 1e-6 * threat.span, 0) for move in moves]  # not rounding
        values = (
            flat(gradient).double().norm(dim=1),
            _cosine(fgsm - clean, path[-1] - clean),
            self._information(),
            self._linearization(fgsm),
            torch.stack([_cosine(*pair) for pair in pairwise(steps)]).nanmean(0),
        )
        along = (threat.confine(clean + stop * (fgsm - clean)) for stop in _STOPS)
        losses = [self._loss(precise(self._arena.forward(points))) for points in along]
        return dict(zip(NAMES, values, strict=True)), torch.stack(losses)

    def _linearization(self, points: Tensor) -> Tensor:
        def own(scores: Tensor) -> Tensor:
            return scores.gather(1, self._predicted[:, None])[:, 0]

        step = precise(points - self._clean)
        estimate = own(self._scores) + flat(self._gradient(own, self._clean) * step).sum(1)
        real = own(precise(self._arena.forward(points.clone())))
        return ((real - estimate).abs() / real.abs()).where(flat(step).any(1), math.nan)

    def _information(self) -> Tensor:
        """DeepFool (Moosavi-Dezfooli et al., 2016) finds the point beyond the boundary."""
        rivals = self._scores.topk(min(_DEEPFOOL_RIVALS + 1, self._scores.shape[1])).indices.T[1:]
        points = self._clean
        for _ in range(_DEEPFOOL_STEPS):
            scores = precise(self._arena.forward(points.clone()))
            going = scores.argmax(1) == self._predicted
            if not going.any():
                break
            shortest, move = (
                torch.full_like(scores[:, 0], math.inf),
                torch.zeros_like(precise(points)),
            )
            for rival in rivals:
                slope = self._gradient(self._lead_of(rival), points)
                length = flat(slope).norm(dim=1)
                distance = (self._lead_of(rival)(scores).abs() / length).nan_to_num(
                    math.inf, math.inf
                )
                step = slope * per_row((distance + 1e-4) / length, slope)
                move = step.where(per_row(going & (distance < shortest), step), move)
                shortest = shortest.minimum(distance)
            if not move.any():
                break
            points = self._threat.confine(points + _OVERSHOOT * move)
        reached = self._arena.forward(points.clone()).argmax(1)
        return _cosine(
            *(self._gradient(self._lead_of(reached), it) for it in (self._clean, points))
        )


def _metric(values: Tensor, reason: str) -> Metric:
    known = values[values.isfinite()].double()
    listed = [each if math.isfinite(each) else None for each in values.tolist()]
    if not len(known):
        return Metric("undefined", None, None, listed, reason)
    gap = len(values) - len(known)
    note = f"on {gap} of {len(values)} samples {reason}" if gap else None
    return Metric("defined", float(known.mean()), float(known.std(correction=0)), listed, note)


def measure(arena: Arena) -> Measured:
    reason, section = "the gradient is zero, so there is no direction to compare", {}
    try:
        parts = [_Batch(arena, task).measure() for task in arena.tasks(arena.everyone)]
    except RuntimeError as error:
        reason = f"the gradient raised {describe_error(error)}"
        values = dict.fromkeys(NAMES, torch.full((len(arena.points),), math.nan))
    else:
        values = {name: torch.cat([part[name] for part, _ in parts]) for name in NAMES}
        losses = torch.cat([each for _, each in parts], dim=1).mean(1).tolist()
        section["model"] = [[a, b] for a, b in zip(_STOPS, losses, strict=True) if math.isfinite(b)]
    metrics = {name: _metric(values[name], reason) for name in NAMES}
    evaluation = replace(
        reporting.blank(arena, "masking metrics"), metrics=metrics, cross_section=section
    )
    return Measured(Report([evaluation]), metrics, section)


def beside(own: Measured, reference: Measured) -> Measured:
    metrics = {
        name: replace(
            own.metrics[name],
            reference=other.mean,
            reference_std=other.std,
            reference_values=other.values,
        )
        for name, other in reference.metrics.items()
    }
    section = own.cross_section | {"reference": reference.cross_section.get("model", [])}
    evaluation = replace(own.report.evaluations[0], metrics=metrics, cross_section=section)
    return Measured(Report([evaluation]), metrics, section)
