"""Runs one of our gradient descents in a ball that shrinks, and offers what it finds."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...core import Model, Region, per_row
from ...core.time_limit import OutOfTime, unlimited
from .. import steps as step_rules
from ..descent import Descent
from ..problem import Batch
from .ball import ShrinkingBall, stretched
from .nearest import Nearest, is_clear_success

_RETRIES = (1.1, 1.3)  # A random model's last point is stretched by these, until it succeeds.


def descend_and_shrink(nearest: Nearest, descent: Descent, batch: Batch, radii: Tensor) -> Tensor:
    """Run the descent from these radii, and return the distance that each row has reached.

    That is infinite without a success. On a random model it is the last radius. A run that is
    stopped still offers its points.
    """
    run = _Run(nearest, descent, batch, radii)
    try:
        run.descend()
    except (KeyboardInterrupt, OutOfTime):
        with unlimited():
            nearest.offer(batch.rows, run.points)
        raise
    is_kept = nearest.offer(batch.rows, run.points)
    if nearest.problem.random and batch.threat.p:
        for factor in _RETRIES:
            farther = stretched(batch.threat, run.points, factor)
            is_kept[~is_kept] = nearest.offer(batch.rows[~is_kept], farther[~is_kept])
    return run.distances


class _Run:
    """One descent on one batch. `points` are its nearest successes, at these `distances`."""

    def __init__(self, nearest: Nearest, descent: Descent, batch: Batch, radii: Tensor) -> None:
        self._problem = nearest.problem
        self._descent = descent
        self._batch = batch
        self._region = Region(batch.threat)
        self._leads = nearest.leads[batch.rows].to(batch.threat.clean.device)
        rule = _step_rule(descent, batch)
        self._ball = ShrinkingBall(batch.threat, radii, rule, is_random=self._problem.random)
        self.points = batch.threat.clean
        self.distances = torch.full_like(self._ball.radii, math.inf)

    def descend(self) -> None:
        ball = self._ball
        start = self._descent.start_of(replace(self._batch, threat=ball.threat))
        points = ball.threat.project(start.to(self.points))
        for number in range(self._descent.steps):
            if self._problem.spent():
                return
            queried = ball.threat.inset(points) if self._descent.surrogate.inset else points
            gradient, output = self._gradient_and_output(queried, number)
            if self._descent.surrogate.inset or not self._descent.surrogate.faithful:
                output = self._problem.model.under(ball.threat).scores(points)
            is_success = is_clear_success(output, self._batch.goal, self._leads)
            self._observe(ball.threat.rounded(points), is_success)
            points = ball.step(points, gradient, is_success, number / self._descent.steps)

    def _gradient_and_output(self, points: Tensor, step_number: int) -> tuple[Tensor, Tensor]:
        descent = self._descent
        threat = self._ball.threat
        surrogate = descent.surrogate.on(replace(self._batch, threat=threat))
        outputs = []

        def loss(points: Tensor) -> Tensor:
            softness = descent.softness_at(step_number) if Model.is_differentiated(points) else 0.0
            scores, output = surrogate(points, softness)
            outputs.append(output)
            return descent.loss(scores, self._batch.goal)

        return descent.gradient(loss, threat, points), outputs[0]

    def _observe(self, points: Tensor, is_success: Tensor) -> None:
        if self._problem.random:  # The nearest success would only be a lucky draw.
            self.points = points
            self.distances = self._ball.radii
            return
        distances = self._region.distance(points)
        is_nearer = is_success & (distances < self.distances)
        self.points = points.where(per_row(is_nearer, points), self.points)
        self.distances = distances.where(is_nearer, self.distances)


def _step_rule(descent: Descent, batch: Batch) -> step_rules.StepRule:
    if batch.threat.p == 1 and batch.threat.stretch is None and not descent.by_sign:
        return step_rules.soft_thresholded(descent.first)
    return step_rules.annealed(descent.first, noisy=descent.is_noisy, by_sign=descent.by_sign)
