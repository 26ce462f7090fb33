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
`masking_metrics` and `ioaf run --checks` use this module.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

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
from .results import Measured, finite_or_none

NAMES = tuple(MASKING_SHOWS_AS)

_PGD_STEPS = 10
_ROUNDING = 1e-6  # A feature that moves by less than this share of the input range has not moved.
_SECTION_STOPS = [stop / 4 for stop in range(-4, 9)]  # These are multiples of FGSM's step.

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


def measure(problem: Problem, *, as_author: bool = False) -> Measured:
    """Return the metrics of a problem that has been entered, and its loss along the gradient."""

    def of_batch(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        return _BatchMetrics(problem, batch, as_author=as_author).measure()

    cross_section: _CrossSection = {}
    try:
        parts = problem.in_batches(of_batch, problem.all_rows)
    except NoGradient as error:
        values = dict.fromkeys(NAMES, torch.full_like(problem.correct, math.nan))
        why_undefined = dict.fromkeys(NAMES, f"computing the gradient failed: {error}")
    else:
        values = {name: torch.cat([by_name[name] for by_name, _ in parts]) for name in NAMES}
        mean_losses = torch.cat([section for _, section in parts], dim=1).mean(1).tolist()
        curve = zip(_SECTION_STOPS, mean_losses, strict=True)
        cross_section["model"] = [[stop, loss] for stop, loss in curve if math.isfinite(loss)]
        is_flat = "the gradient is zero, so there is no direction to compare"
        why_undefined = dict.fromkeys(NAMES, is_flat)
        if as_author:  # The author's DeepFool often stops short.
            why_undefined["robustness_information"] = f"DeepFool crossed no boundary, or {is_flat}"
    metrics = {name: _summary(values[name], why_undefined[name]) for name in NAMES}
    title = "masking metrics"
    if as_author:
        title += ", by their author's definitions"
    why_no_verdict = "the metrics are read against a reference, and give no verdict"
    return _result(without_indicators(problem, title, why_no_verdict), metrics, cross_section)


def beside(measured: Measured, reference: Measured) -> Measured:
    """Return a model's metrics with those of the reference model beside them."""
    metrics = dict(measured.metrics)
    for name, of_reference in reference.metrics.items():
        metrics[name] = replace(
            metrics[name],
            reference=of_reference.mean,
            reference_std=of_reference.std,
            reference_values=of_reference.values,
        )
    cross_section = measured.cross_section | {"reference": reference.cross_section.get("model", [])}
    return _result(measured.report.evaluations[0], metrics, cross_section)


def _result(
    evaluation: Evaluation, metrics: dict[str, Metric], cross_section: _CrossSection
) -> Measured:
    report = Report([replace(evaluation, metrics=metrics, cross_section=cross_section)])
    return Measured(metrics, cross_section, report=report)


def _summary(values: Tensor, why_undefined: str) -> Metric:
    """Return a metric from its value on each sample, which is NaN where it is undefined."""
    listed = finite_or_none(values)
    defined = [value for value in listed if value is not None]
    if not defined:
        return Metric("undefined", None, None, listed, why_undefined)
    note = None
    if len(defined) < len(listed):
        note = f"on {len(listed) - len(defined)} of {len(listed)} samples {why_undefined}"
    return Metric("defined", statistics.fmean(defined), statistics.pstdev(defined), listed, note)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between each pair of rows, which is NaN where either is zero."""
    return flat(normalised(first) * normalised(second)).sum(1).clamp(-1, 1)


class _BatchMetrics:
    """Measures one batch of n samples. Each metric has shape (n,).

    "Class scores" are the model's scores or, in a multi-label task, `Goal.as_classes` of them.
    """

    def __init__(self, problem: Problem, batch: Batch, *, as_author: bool) -> None:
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
            linearization_error = self._linearization_error(self._goal.classes, self._corners())
        else:
            linearization_error = self._linearization_error(self._predicted, [fgsm])
        values = (
            euclidean(gradient),
            _cosine(fgsm - clean, pgd_path[-1] - clean),
            information,
            linearization_error,
            self._collinearity(compared_path),
        )
        return dict(zip(NAMES, values, strict=True)), self._loss_towards(fgsm)

    def _class_scores(self, points: Tensor) -> Tensor:
        return self._goal.as_classes(precise(self._model.scores(points)))[0]

    def _gradient(self, function: _OfScores, points: Tensor) -> Tensor:
        """Return the gradient of a function of the model's scores, within the mask."""
        gradient = precise(self._model.gradient(points, lambda scores: function(precise(scores))))
        if self._threat.mask is None:
            return gradient
        return gradient * self._threat.mask

    def _class_gradient(self, function: _OfScores, points: Tensor) -> Tensor:
        """Return the gradient of a function of the class scores, within the mask."""
        return self._gradient(lambda scores: function(self._goal.as_classes(scores)[0]), points)

    def _lead_of(self, classes: Tensor) -> _OfScores:
        """Return the function that gives these classes' lead over the input's predicted ones."""
        return partial(losses.lead, goal=Goal(classes, rivals=self._predicted))

    def _loss_towards(self, fgsm: Tensor) -> Tensor:
        """Return the loss that PGD raises, at each stop on the line through FGSM's point."""
        section = []
        for stop in _SECTION_STOPS:
            points = self._threat.confine(self._clean + stop * (fgsm - self._clean))
            section.append(-self._loss(precise(self._model.scores(points))))
        return torch.stack(section)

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
        if not (goal.has_tags or goal.targeted):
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

    def _linearization_error(self, classes: Tensor, points: Iterable[Tensor]) -> Tensor:
        """Return the mean relative error of a linear estimate of these classes' logits."""
        if self._goal.has_tags:  # We take the logit of the tag that is nearest to being wrong.
            classes = 1 + Goal.predicted(self._clean_scores[:, 1:])
        logit_in = partial(losses.score_of, classes=classes)
        slope = self._class_gradient(logit_in, self._clean)
        errors = []
        for point in points:
            move = precise(point - self._clean)
            real = logit_in(self._class_scores(point))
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
        for rival in rivals:
            lead = self._lead_of(rival)
            slope = self._class_gradient(lead, points)
            steepness = flat(slope).norm(dual_norm, dim=1)
            distance = (lead(scores).abs() / steepness).nan_to_num(math.inf, math.inf)
            direction = slope.sign() if self._as_author else slope / per_row(steepness, slope)
            to_rival = direction * per_row(distance + _PAST_BOUNDARY, slope)
            is_nearest = is_inside & (distance < shortest)
            move = to_rival.where(per_row(is_nearest, to_rival), move)
            shortest = shortest.minimum(distance)
        return move
