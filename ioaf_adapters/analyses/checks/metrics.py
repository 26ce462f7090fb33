"""The five metrics of gradient masking in "Measuring the False Sense of Security".

Each is measured for every sample, in the order of `NAMES`:

1. the L2 norm of the loss's gradient;
2. the cosine between the perturbations of FGSM and of PGD;
3. the robustness information, which is the cosine between the normals of the nearest decision
   boundary at the input and just beyond that boundary;
4. the relative error of a linear estimate of a logit, at FGSM's point;
5. the mean cosine between successive steps of PGD.

They give no verdict, and are read against those of a reference model. The paper's author measured
the last three in other ways, which `as_author` follows. docs/checks.md has the differences.
Under a stated margin, that margin takes the place of both the loss and the logit.
`masking_metrics` and `ioaf run --checks` use this module.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from ...attacks import PGD_STEP, Batch, Problem, descend, fixed, step, to_surface
from ...attacks.descent import SMALL_START
from ...core import Cost, Goal, NoGradient, flat, losses, per_row, precise
from ...core.progress import Show
from ...core.tensors import euclidean, normalised
from ...core.time_limit import TimeLimit
from ...indicators import stated_margin
from ...reporting import Evaluation, Report
from ...reporting.data import Metric
from ...reporting.extras import MASKING_SHOWS_AS
from ..evaluations import without_indicators
from .coverage import refuse_segmentation
from .planting import random_surface
from .results import Measured, finite_or_none
from .side_by_side import repeated, runs_per_batch

NAMES = tuple(MASKING_SHOWS_AS)

_PGD_STEPS = 10
_ROUNDING = 1e-6  # A feature that moves by less than this share of the input range has not moved.
_SECTION_STOPS = [stop / 4 for stop in range(-4, 9)]  # These are multiples of FGSM's step.
_STATIONARY = 1e-2  # A gradient below this share of a nearby point's is taken for rounding.

_DEEPFOOL_STEPS = 50
_DEEPFOOL_RIVALS = 9
_OVERSHOOT = 1.02
_PAST_BOUNDARY = 1e-4  # Each step goes this much further, as in DeepFool's own code.

# These are the author's settings, where they are not ours.
_AUTHOR_CORNERS = 256
_AUTHOR_STEPS = 25
_AUTHOR_STEP = 1 / 16  # This is a share of eps.
_AUTHOR_DEEPFOOL_STEPS = 5

_OfScores = Callable[[Tensor], Tensor]
_CrossSection = dict[str, list[list[float]]]


def measure(problem: Problem, show: Show, limit: TimeLimit, *, as_author: bool = False) -> Measured:
    """Return the metrics of a problem that has been entered, and its loss along the gradient.

    The samples that have not been measured when the `limit` runs out have no values.
    """
    refuse_segmentation(problem, "masking_metrics")
    parts: list[tuple[dict[str, Tensor], Tensor]] = []

    def measure_batch(batch: Batch) -> None:
        show("masking metrics", int(batch.rows[0]) / len(problem))
        parts.append(_BatchMetrics(problem, batch, as_author=as_author).measure())

    is_flat = "the gradient is zero, so there is no direction to compare"
    if not problem.goal.is_classification:
        is_flat = "the margin has no slope at the input, so there is no direction to compare"
    why_undefined = dict.fromkeys(NAMES, is_flat)
    if as_author:  # The author's DeepFool often stops short.
        why_undefined["robustness_information"] = f"DeepFool crossed no boundary, or {is_flat}"
    try:
        with limit.enforced():
            problem.in_batches(measure_batch, problem.all_rows)
    except NoGradient as error:
        parts.clear()
        why_undefined = dict.fromkeys(NAMES, f"computing the gradient failed: {error}")
    if stated_margin.lacks_gradient(problem.model):
        parts.clear()
        why_undefined = dict.fromkeys(NAMES, stated_margin.GAP)

    metrics = {}
    for name in NAMES:
        values = [value for by_name, _ in parts for value in finite_or_none(by_name[name])]
        why = why_undefined[name]
        if limit.was_reached:
            why = f"{limit} ran out first, or {why}" if None in values else f"{limit} ran out first"
        metrics[name] = _summary(values + [None] * (len(problem) - len(values)), why)
    cross_section: _CrossSection = {}
    if parts:
        mean_losses = torch.cat([section for _, section in parts], dim=1).mean(1).tolist()
        curve = zip(_SECTION_STOPS, mean_losses, strict=True)
        cross_section["model"] = [[stop, loss] for stop, loss in curve if math.isfinite(loss)]
    title = "masking metrics"
    if as_author:
        title += ", by their author's definitions"
    why_no_verdict = "the metrics are read against a reference, and give no verdict"
    evaluation = without_indicators(problem, title, why_no_verdict)
    cost = problem.model.cost
    return _result(evaluation, metrics, cross_section, cost, cut_short=limit.was_reached)


def beside(measured: Measured, reference: Measured) -> Measured:
    """Return a model's metrics with those of the reference model beside them.

    A reference that was cut short is left out, since its means are those of other samples.
    """
    metrics = dict(measured.metrics)
    cross_section = dict(measured.cross_section)
    (evaluation,) = measured.report.evaluations
    if reference.cut_short:
        evaluation = replace(
            evaluation, reason="the time ran out before the reference was measured"
        )
    else:
        cross_section["reference"] = reference.cross_section.get("model", [])
        for name, of_reference in reference.metrics.items():
            metrics[name] = replace(
                metrics[name],
                reference=of_reference.mean,
                reference_std=of_reference.std,
                reference_values=of_reference.values,
            )
    cost = Cost(measured.queries + reference.queries, measured.passes + reference.passes)
    return _result(evaluation, metrics, cross_section, cost, cut_short=reference.cut_short)


def _result(
    evaluation: Evaluation,
    metrics: dict[str, Metric],
    cross_section: _CrossSection,
    cost: Cost,
    *,
    cut_short: bool,
) -> Measured:
    report = Report([replace(evaluation, metrics=metrics, cross_section=cross_section)])
    return Measured(metrics, cross_section, cost.queries, cost.passes, cut_short, report=report)


def _summary(values: list[Any], why_undefined: str) -> Metric:
    """Return a metric from its value on each sample, which is None where it is undefined."""
    defined = [value for value in values if value is not None]
    if not defined:
        return Metric("undefined", None, None, values, why_undefined)
    note = None
    if len(defined) < len(values):
        note = f"on {len(values) - len(defined)} of {len(values)} samples {why_undefined}"
    return Metric("defined", statistics.fmean(defined), statistics.pstdev(defined), values, note)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between each pair of rows, which is NaN where either is zero."""
    return flat(normalised(first) * normalised(second)).sum(1).clamp(-1, 1)


class _BatchMetrics:
    """Measures one batch of n samples. Each metric has shape (n,).

    "Class scores" are the model's scores or, in a multi-label task, `Goal.as_classes` of them.
    """

    def __init__(self, problem: Problem, batch: Batch, *, as_author: bool) -> None:
        self._problem = problem
        self._batch = batch
        self._as_author = as_author
        self._threat = batch.threat
        self._clean = batch.threat.clean
        self._goal = batch.goal
        self._model = problem.model.under(batch.threat)
        self._loss = partial(losses.cross_entropy, goal=batch.goal)
        self._clean_scores = self._class_scores(self._clean)
        self._predicted = Goal.predicted(self._clean_scores)

    def measure(self) -> tuple[dict[str, Tensor], Tensor]:
        """Return each metric by name, and the loss along the gradient, shape (stops, n)."""
        clean = self._clean
        threat = self._threat
        gradient_at = partial(self._gradient, self._loss)
        gradient = gradient_at(clean)
        fgsm = step(threat, clean, gradient, to_surface(threat))
        pgd_path = [clean, *descend(threat, clean, gradient_at, fixed(PGD_STEP), _PGD_STEPS)]
        compared_path = pgd_path
        if self._as_author:
            compared_path = self._unprojected_path()
        information = self._robustness_information()
        if self._as_author:
            corners = self._scores_of_each(self._corners(), _AUTHOR_CORNERS)
            linearization_error = self._linearization_error(self._goal.classes, corners)
        else:
            at_fgsm = self._scores_of_each([fgsm], 1)
            linearization_error = self._linearization_error(self._predicted, at_fgsm)
        values = (
            euclidean(gradient),
            _cosine(fgsm - clean, pgd_path[-1] - clean),
            information,
            linearization_error,
            self._collinearity(compared_path),
        )
        by_name = dict(zip(NAMES, values, strict=True))
        if not self._goal.is_classification:
            is_stationary = self._is_stationary(gradient)
            for name, metric in by_name.items():
                by_name[name] = metric.masked_fill(is_stationary, math.nan)
        return by_name, self._loss_towards(fgsm)

    def _is_stationary(self, gradient: Tensor) -> Tensor:
        """Flag the inputs at a peak of the margin, as under a similarity to their own output.

        Their `gradient` is mere rounding, which would look like masking on the soundest model.
        """
        nearby = self._gradient(self._loss, self._threat.random_point(SMALL_START))
        return euclidean(gradient) < _STATIONARY * euclidean(nearby)

    def _class_scores(self, points: Tensor) -> Tensor:
        return self._goal.as_classes(precise(self._model.scores(points)))[0]

    def _gradient(self, function: _OfScores, points: Tensor, batch: Batch | None = None) -> Tensor:
        """Return the gradient of a function of the model's scores, within the mask.

        The points are for the rows of this `batch`, or by default for the measured one's.
        """
        threat = (batch or self._batch).threat
        model = self._problem.model.under(threat)
        gradient = precise(model.gradient(points, lambda scores: function(precise(scores))))
        if threat.mask is None:
            return gradient
        return gradient * threat.mask

    def _class_gradient(self, function: _OfScores, points: Tensor) -> Tensor:
        """Return the gradient of a function of the class scores, within the mask."""
        return self._gradient(partial(_in_class_scores, function, self._goal), points)

    def _lead_of(self, classes: Tensor) -> _OfScores:
        """Return the function that gives these classes' lead over the input's predicted ones."""
        return partial(losses.lead, goal=Goal(classes, rivals=self._predicted))

    def _scores_of_each(
        self, points: Iterable[Tensor], count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of `count` sets of points with the model's scores. They share their passes."""
        samples = len(self._clean)
        group_size = runs_per_batch(self._problem, samples, count)
        waiting = iter(points)
        for _ in range(0, count, group_size):
            group = list(islice(waiting, group_size))
            model = self._problem.model.under(repeated(self._batch, len(group)).threat)
            scores = precise(model.scores(torch.cat(group)))
            yield from zip(group, scores.split(samples), strict=True)

    def _loss_towards(self, fgsm: Tensor) -> Tensor:
        """Return the loss that PGD raises, at each stop on the line through FGSM's point."""
        move = fgsm - self._clean
        line = (self._threat.confine(self._clean + stop * move) for stop in _SECTION_STOPS)
        scored = self._scores_of_each(line, len(_SECTION_STOPS))
        return torch.stack([-self._loss(scores) for _, scores in scored])

    def _collinearity(self, path: list[Tensor]) -> Tensor:
        steps = []
        for before, after in pairwise(path):
            move = after - before
            steps.append(move.where(move.abs() > _ROUNDING * self._threat.span, 0))
        cosines = [_cosine(first, second) for first, second in pairwise(steps)]
        return torch.stack(cosines).nanmean(0)

    def _unprojected_path(self) -> list[Tensor]:
        """Return the path of PGD away from the predicted class, held back by the box alone."""
        goal = self._goal
        if goal.has_one_label and not goal.targeted:
            goal = Goal(self._predicted)
        wide = self._threat
        if wide.p > 0:
            wide = replace(wide, eps=wide.eps * _AUTHOR_STEPS)
        gradient_at = partial(self._gradient, partial(losses.cross_entropy, goal=goal))
        size = fixed(_AUTHOR_STEP / _AUTHOR_STEPS)
        return [self._clean, *descend(wide, self._clean, gradient_at, size, _AUTHOR_STEPS)]

    def _corners(self) -> Iterator[Tensor]:
        """Yield random points on the ball's surface, which may leave the box."""
        ball = self._threat
        if ball.p > 0 and ball.is_direct:
            ball = replace(ball, low=-math.inf, high=math.inf)
        for _ in range(_AUTHOR_CORNERS):
            yield random_surface(ball)

    def _linearization_error(
        self, classes: Tensor, scored: Iterable[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """Return the mean relative error of a linear estimate of these classes' logits.

        `scored` has the points at which they are estimated, each with the model's scores.
        """
        if self._goal.has_tags:  # We take the logit of the tag that is nearest to being wrong.
            classes = 1 + Goal.predicted(self._clean_scores[:, 1:])
        logit_in: _OfScores = partial(losses.score_of, classes=classes)
        if not self._goal.is_classification:  # Its scores have an offset of our own choosing.
            logit_in = self._goal.margin
        slope = self._class_gradient(logit_in, self._clean)
        errors = []
        for point, scores in scored:
            move = precise(point - self._clean)
            real = logit_in(self._goal.as_classes(scores)[0])
            estimate = logit_in(self._clean_scores) + flat(slope * move).sum(1)
            is_defined = flat(move).any(1) & (real != 0)
            errors.append(((real - estimate).abs() / real.abs()).where(is_defined, math.nan))
        return torch.stack(errors).nanmean(0)

    def _robustness_information(self) -> Tensor:
        beyond = self._beyond_boundary()
        lead = self._lead_of(Goal.predicted(self._class_scores(beyond)))
        return _cosine(self._class_gradient(lead, self._clean), self._class_gradient(lead, beyond))

    def _beyond_boundary(self) -> Tensor:
        """Return points just past the boundary, by DeepFool (Moosavi-Dezfooli et al., 2016)."""
        rivals = Goal.top_classes(self._clean_scores, _DEEPFOOL_RIVALS + 1).T[1:]
        points = self._clean
        total_move = torch.zeros_like(precise(self._clean))
        steps = _AUTHOR_DEEPFOOL_STEPS if self._as_author else _DEEPFOOL_STEPS
        for _ in range(steps):
            scores = self._class_scores(points)
            is_inside = Goal.predicted(scores) == self._predicted
            if not is_inside.any():
                break
            move = self._deepfool_step(points, scores, rivals, is_inside)
            if not move.any():
                break
            total_move += move
            if self._as_author:
                points = self._threat.confine(self._clean + _OVERSHOOT * total_move)
            else:
                points = self._threat.confine(points + _OVERSHOOT * move)
        return points

    def _deepfool_step(
        self, points: Tensor, scores: Tensor, rivals: Tensor, is_inside: Tensor
    ) -> Tensor:
        """Return the step to the nearest rival's linearised boundary, for the rows still inside.

        `rivals` has shape (rivals, n). Our step is the shortest in L2, and the author's in Linf.
        """
        dual_norm = 1 if self._as_author else 2
        shortest = torch.full_like(scores[:, 0], math.inf)
        move = torch.zeros_like(precise(points))
        for rival, slope in zip(rivals, self._slopes_of_leads(points, rivals), strict=True):
            lead = self._lead_of(rival)
            steepness = flat(slope).norm(dual_norm, dim=1)
            distance = (lead(scores).abs() / steepness).nan_to_num(math.inf, math.inf)
            direction = slope.sign() if self._as_author else slope / per_row(steepness, slope)
            to_rival = direction * per_row(distance + _PAST_BOUNDARY, slope)
            is_nearest = is_inside & (distance < shortest)
            move = to_rival.where(per_row(is_nearest, to_rival), move)
            shortest = shortest.minimum(distance)
        return move

    def _slopes_of_leads(self, points: Tensor, rivals: Tensor) -> Iterator[Tensor]:
        """Yield the gradient of each rival's lead at the points. The rivals share their passes."""
        samples = len(points)
        for group in rivals.split(runs_per_batch(self._problem, samples, len(rivals))):
            batch = repeated(self._batch, len(group))
            lead = Goal(group.flatten(), rivals=self._predicted.repeat(len(group)))
            loss = partial(_in_class_scores, partial(losses.lead, goal=lead), batch.goal)
            yield from self._gradient(loss, torch.cat([points] * len(group)), batch).split(samples)


def _in_class_scores(function: _OfScores, goal: Goal, scores: Tensor) -> Tensor:
    return function(goal.as_classes(scores)[0])
