"""The five metrics of "Measuring the False Sense of Security"."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...attacks import PGD_STEP, Batch, Problem, descend, fixed, step, to_surface
from ...core import Goal, NoGradient, flat, losses, per_row, precise
from ...core.tensors import euclidean, normalised
from ...reporting import Evaluation, Report
from ...reporting.data import Metric
from ...reporting.extras import MASKING_SHOWS_AS
from ..evaluations import without_indicators
from .planting import random_surface
from .results import Measured

NAMES = tuple(MASKING_SHOWS_AS)
_PGD_STEPS = 10
_ROUNDING = 1e-6  # of the input range
_PAST_BOUNDARY = 1e-4  # as in DeepFool's own code
_DEEPFOOL_STEPS, _DEEPFOOL_RIVALS, _OVERSHOOT = 50, 9, 1.02
# The author's settings, where they are not ours. The steps are a share of eps.
_CORNERS, _AUTHOR_STEPS, _AUTHOR_STEP, _AUTHOR_DEEPFOOL_STEPS = 256, 25, 1 / 16, 5
_STOPS = [stop / 4 for stop in range(-4, 9)]  # along the gradient, in multiples of eps


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    """NaN where either is zero."""
    return flat(normalised(first) * normalised(second)).sum(1).clamp(-1, 1)


class _Batch:
    def __init__(self, problem: Problem, batch: Batch, as_author: bool) -> None:
        self._as_author = as_author
        self._threat, self._clean, self._goal = batch.threat, batch.threat.clean, batch.goal
        self._model = problem.model.under(batch.threat)
        self._loss = partial(losses.cross_entropy, goal=batch.goal)
        self._scores = self._scores_at(self._clean)
        self._predicted = Goal.predicted(self._scores)

    def _scores_at(self, points: Tensor) -> Tensor:
        return self._goal.as_classes(precise(self._model.scores(points)))[0]

    def _gradient(self, of: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """`of` takes what `_scores_at` gives."""
        return self._slope(lambda scores: of(self._goal.as_classes(scores)[0]), points)

    def _slope(self, of: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        gradient = precise(self._model.gradient(points, lambda scores: of(precise(scores))))
        return gradient if self._threat.mask is None else gradient * self._threat.mask

    def _lead_of(self, classes: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(losses.lead, goal=Goal(classes, rivals=self._predicted))

    def measure(self) -> tuple[dict[str, Tensor], Tensor]:
        """Each metric, shape (n,), and the loss along the gradient, shape (stops, n)."""
        clean, threat = self._clean, self._threat
        gradient = self._slope(self._loss, clean)
        fgsm = step(threat, clean, gradient, to_surface(threat))
        gradient_at = partial(self._slope, self._loss)
        path = [clean, *descend(threat, clean, gradient_at, fixed(PGD_STEP), _PGD_STEPS)]
        moves = (b - a for a, b in pairwise(self._unprojected() if self._as_author else path))
        steps = [move.where(move.abs() > _ROUNDING * threat.span, 0) for move in moves]
        values = (
            euclidean(gradient),
            _cosine(fgsm - clean, path[-1] - clean),
            self._information(),
            self._linearization(*self._corners() if self._as_author else (self._predicted, [fgsm])),
            torch.stack([_cosine(*pair) for pair in pairwise(steps)]).nanmean(0),
        )
        along = (threat.confine(clean + stop * (fgsm - clean)) for stop in _STOPS)
        section = torch.stack(
            [-self._loss(precise(self._model.scores(points))) for points in along]
        )
        return dict(zip(NAMES, values, strict=True)), section

    def _unprojected(self) -> list[Tensor]:
        """PGD away from the predicted class, held back by the box alone."""
        threat, goal = self._threat, self._goal
        goal = goal if goal.has_tags or goal.targeted else Goal(self._predicted)
        wide = replace(threat, eps=threat.eps * _AUTHOR_STEPS) if threat.p else threat
        gradient_at = partial(self._slope, partial(losses.cross_entropy, goal=goal))
        size = fixed(_AUTHOR_STEP / _AUTHOR_STEPS)
        return [self._clean, *descend(wide, self._clean, gradient_at, size, _AUTHOR_STEPS)]

    def _corners(self) -> tuple[Tensor, Iterator[Tensor]]:
        """The true classes, and random points on the ball's surface, which may leave the box."""
        threat = self._threat
        ball = (
            replace(threat, low=-math.inf, high=math.inf)
            if threat.p and threat.is_direct
            else threat
        )
        return self._goal.classes, (random_surface(ball) for _ in range(_CORNERS))

    def _linearization(self, classes: Tensor, points: Iterable[Tensor]) -> Tensor:
        """The mean relative error of these classes' logits at the points."""
        if self._goal.has_tags:  # the logit of the tag that is nearest to being wrong
            classes = 1 + self._scores[:, 1:].argmax(1)
        own = partial(losses.score_of, classes=classes)
        slope = self._gradient(own, self._clean)

        def error(point: Tensor) -> Tensor:
            step, real = precise(point - self._clean), own(self._scores_at(point))
            estimate = own(self._scores) + flat(slope * step).sum(1)
            is_defined = flat(step).any(1) & (real != 0)
            return ((real - estimate).abs() / real.abs()).where(is_defined, math.nan)

        return torch.stack(list(map(error, points))).nanmean(0)

    def _information(self) -> Tensor:
        """DeepFool (Moosavi-Dezfooli et al., 2016) finds the point beyond the boundary."""
        rivals = self._scores.topk(min(_DEEPFOOL_RIVALS + 1, self._scores.shape[1])).indices.T[1:]
        points, total = self._clean, torch.zeros_like(precise(self._clean))
        for _ in range(_AUTHOR_DEEPFOOL_STEPS if self._as_author else _DEEPFOOL_STEPS):
            scores = self._scores_at(points)
            if not (going := Goal.predicted(scores) == self._predicted).any():
                break
            shortest = torch.full_like(scores[:, 0], math.inf)
            move = torch.zeros_like(precise(points))
            for rival in rivals:
                slope = self._gradient(self._lead_of(rival), points)
                length = flat(slope).norm(1 if self._as_author else 2, dim=1)
                distance = self._lead_of(rival)(scores).abs() / length
                distance = distance.nan_to_num(math.inf, math.inf)
                unit = slope.sign() if self._as_author else slope / per_row(length, slope)
                step = unit * per_row(distance + _PAST_BOUNDARY, slope)
                move = step.where(per_row(going & (distance < shortest), step), move)
                shortest = shortest.minimum(distance)
            if not move.any():
                break
            total += move
            start, way = (self._clean, total) if self._as_author else (points, move)
            points = self._threat.confine(start + _OVERSHOOT * way)
        lead = self._lead_of(Goal.predicted(self._scores_at(points)))
        return _cosine(self._gradient(lead, self._clean), self._gradient(lead, points))


def _metric(values: Tensor, reason: str) -> Metric:
    known = values[values.isfinite()].tolist()
    listed = [each if math.isfinite(each) else None for each in values.tolist()]
    if not len(known):
        return Metric("undefined", None, None, listed, reason)
    gap = len(values) - len(known)
    note = f"on {gap} of {len(values)} samples {reason}" if gap else None
    return Metric("defined", statistics.fmean(known), statistics.pstdev(known), listed, note)


def measure(problem: Problem, as_author: bool = False) -> Measured:
    reason, section = "the gradient is zero, so there is no direction to compare", {}
    try:
        parts = problem.in_batches(
            lambda batch: _Batch(problem, batch, as_author).measure(), problem.all_rows
        )
    except NoGradient as error:
        reason = f"computing the gradient failed: {error}"
        values = dict.fromkeys(NAMES, torch.full_like(problem.correct, math.nan))
    else:
        values = {name: torch.cat([part[name] for part, _ in parts]) for name in NAMES}
        means = torch.cat([each for _, each in parts], dim=1).mean(1).tolist()
        section["model"] = [[a, b] for a, b in zip(_STOPS, means, strict=True) if math.isfinite(b)]
    reasons = dict.fromkeys(NAMES, reason)
    if section and as_author:  # whose DeepFool often stops short
        reasons["robustness_information"] = f"DeepFool crossed no boundary, or {reason}"
    metrics = {name: _metric(values[name], reasons[name]) for name in NAMES}
    why = "the metrics are read against a reference, and give no verdict"
    name = "masking metrics" + ", by their author's definitions" * as_author
    return _result(without_indicators(problem, name, why), metrics, section)


def _result(evaluation: Evaluation, metrics: dict[str, Metric], section: Any) -> Measured:
    report = Report([replace(evaluation, metrics=metrics, cross_section=section)])
    return Measured(metrics, section, report=report)


def beside(own: Measured, reference: Measured) -> Measured:
    metrics = dict(own.metrics)
    for name, other in reference.metrics.items():
        both = replace(metrics[name], reference=other.mean, reference_std=other.std)
        metrics[name] = replace(both, reference_values=other.values)
    section = own.cross_section | {"reference": reference.cross_section.get("model", [])}
    return _result(own.report.evaluations[0], metrics, section)
