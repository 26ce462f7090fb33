"""I6, unconstrained failure."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..tracing.call import Rerun
from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat, flat
from .count import Count

# Without a box, the lifted bound is this many times the range of the data.
_RANGES = 4


class _AllBroken(Exception):
    """Ends a rerun early."""


def unconstrained_failure(
    judge: Model, threat: Threat, goal: Goal, reruns: Sequence[Rerun], span: float
) -> Count:
    """Samples that no member of the attack breaks when its ball covers the whole input space.

    Steps as long as the box can leap over every success, so a sample that fails gets a second
    run with a ball, and steps, midway (geometrically) to the original ones.
    """
    diameter = span * threat.corner * (1 if threat.boxed else _RANGES)
    eps = threat.largest_eps
    radii = [diameter, math.sqrt(diameter * eps)] if 0 < eps < diameter else [max(diameter, eps)]
    standing = torch.arange(len(threat.clean), device=threat.clean.device)
    for radius in radii:
        for rerun in reruns:
            if len(standing):
                lifted = replace(threat.select(standing), eps=radius)
                standing = standing[~_broken_by(rerun, judge, lifted, goal.select(standing))]
    return Count(len(standing), len(threat.clean))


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
