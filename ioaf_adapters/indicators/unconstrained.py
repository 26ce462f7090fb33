"""I6, unconstrained failure."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..tracing.call import Rerun, Visit
from ..tracing.goal import Goal
from ..tracing.losses import Loss
from ..tracing.model import Model
from ..tracing.threat import Threat, flat, per_row, precise
from .gradients import loss_gradient

# Without a box, the lifted bound is this many times the range of the data.
_RANGES = 4


class _AllBroken(Exception):
    """Ends a rerun early."""


def lifted_radii(threat: Threat, span: float) -> list[float]:
    """First a ball that covers the whole input space.

    Steps as long as the box can leap over every success, so a sample that fails gets a second
    run with a ball, and steps, midway (geometrically) to the original ones.
    """
    diameter = span * threat.corner * (1 if threat.boxed else _RANGES)
    eps = threat.largest_eps
    return [diameter, math.sqrt(diameter * eps)] if 0 < eps < diameter else [max(diameter, eps)]


def unconstrained_failure(
    judge: Model, threat: Threat, goal: Goal, reruns: Sequence[Rerun], span: float
) -> Tensor:
    """The rows that no member of the attack breaks when its bound is lifted."""
    standing = torch.arange(len(threat.clean), device=threat.clean.device)
    for radius in lifted_radii(threat, span):
        for rerun in reruns:
            if len(standing):
                lifted = replace(threat.select(standing), eps=radius)
                standing = standing[~_broken_by(rerun, judge, lifted, goal.select(standing))]
    return standing


def equivalent(model: Model, loss: Loss, steps: int) -> Rerun:
    """Our own gradient descent on the attack's loss, for an attack that cannot be rerun."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        points = threat.clean
        for _ in range(steps):
            gradient = precise(loss_gradient(model, loss, points, goal)).nan_to_num(0, 0, 0)
            direction = gradient.sign() if threat.p == math.inf else gradient
            length = per_row(threat.length(direction).clamp(min=1e-30), points)
            points = threat.confine(points - direction / length * threat.largest_eps / steps)
            visit(points)
        return points

    return rerun


def _broken_by(rerun: Rerun, judge: Model, threat: Threat, goal: Goal) -> Tensor:
    broken = torch.zeros(len(threat.clean), dtype=torch.bool, device=threat.clean.device)

    def visit(points: Tensor) -> None:
        if points.shape == threat.clean.shape:
            points = threat.confine(points.detach().to(threat.clean))
            broken.logical_or_(
                (goal.rank(judge.scores(points)) < 0) & flat(points).isfinite().all(1)
            )
            if broken.all():
                raise _AllBroken

    with suppress(_AllBroken), torch.enable_grad():
        visit(rerun(replace(threat, clean=threat.clean.clone()), goal, visit))
    return broken
