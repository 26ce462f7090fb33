"""Runs APGD (Croce and Hein, 2020) under Linf, on any objective."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import ball

_MOMENTUM = 0.25
_LEAST_RISING_SHARE = 0.75


@dataclass
class Values:
    """An objective gives these three values for each point, each of shape (n,).

    Attributes:
        loss: The attack follows its gradient upwards.
        progress: The step size is halved when this stops rising. It differs from the loss where
            that is masked, since a masked loss falls whenever the attack wins a pixel.
        robustness: The attack returns the point at which this was lowest.
    """

    loss: Tensor
    progress: Tensor
    robustness: Tensor


Objective = Callable[[Tensor], Values]


def _checkpoints(steps: int) -> dict[int, int]:
    """Return each step after which the step size is reviewed, with the steps since the last one."""
    percents = [0]
    gap = 22
    while percents[-1] + gap < 100:
        percents.append(percents[-1] + gap)
        gap = max(gap - 3, 6)
    ends = sorted({percent * steps // 100 for percent in percents})
    return {end: end - start for start, end in itertools.pairwise(ends)}


def _query(objective: Objective, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient, the progress and the robustness at the points."""
    points = points.detach().requires_grad_()
    values = objective(points)
    (gradient,) = torch.autograd.grad(values.loss.sum(), points)
    return gradient, values.progress.detach(), values.robustness.detach()


def apgd(objective: Objective, start: Tensor, x: Tensor, eps: float, steps: int) -> Tensor:
    """Return each image's least robust point. The objective is called `steps + 1` times."""
    points = ball.project(start, x, eps)
    previous_points = points
    gradient, progress, lowest_robustness = _query(objective, points)
    least_robust_points = points.clone()

    peak_points = points.clone()
    peak_gradient = gradient.clone()
    peak = progress
    peak_at_checkpoint = peak

    step_size = torch.full((len(x), 1, 1, 1), 2 * eps)
    checkpoints = _checkpoints(steps)
    rises = torch.zeros(len(x))
    was_halved = torch.zeros(len(x), dtype=torch.bool)

    for step in range(1, steps + 1):
        move = ball.project(points + step_size * gradient.sign(), x, eps) - points
        if step > 1:
            move = (1 - _MOMENTUM) * move + _MOMENTUM * (points - previous_points)
        previous_points = points
        points = ball.project(points + move, x, eps)

        previous_progress = progress
        gradient, progress, robustness = _query(objective, points)
        rises += progress > previous_progress

        is_less_robust = robustness <= lowest_robustness
        least_robust_points[is_less_robust] = points[is_less_robust]
        lowest_robustness = lowest_robustness.minimum(robustness)

        is_peak = progress > peak
        peak_points[is_peak] = points[is_peak]
        peak_gradient[is_peak] = gradient[is_peak]
        peak = peak.maximum(progress)

        if step in checkpoints:
            oscillates = rises < _LEAST_RISING_SHARE * checkpoints[step]
            is_stuck = ~was_halved & (peak <= peak_at_checkpoint)
            was_halved = oscillates | is_stuck
            step_size[was_halved] /= 2
            points[was_halved] = peak_points[was_halved]
            gradient[was_halved] = peak_gradient[was_halved]
            progress = torch.where(was_halved, peak, progress)
            peak_at_checkpoint = peak
            rises.zero_()
    return least_robust_points
