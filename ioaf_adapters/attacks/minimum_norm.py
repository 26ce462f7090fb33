"""A short search for the nearest adversarial examples, after Pintor et al.'s FMN (2021)."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core import Goal, Model, Threat, flat, losses, per_row, precise
from .steps import step

STEPS = 25

_CHANGE = 0.2  # of the radius in a step, at first
_LONGEST_LEAP = 4  # times the radius, while there has been no success


def nearest_distances(model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Of the nearest success that it meets, or infinity; shape (n,). It starts at eps."""
    clean, loss = threat.clean, partial(losses.logit_margin, goal=goal)
    points, radius = clean, flat(threat.radius).amax(1)
    best, dual = torch.full_like(radius, math.inf), {math.inf: 1, 1: math.inf}.get(threat.p, 2)
    for number in range(STEPS):
        scores, gradient = model.under(threat).scored_gradient(points, loss)
        distance, is_broken = threat.length(points - clean), goal.is_adversarial(scores)
        best, left = best.minimum(distance.where(is_broken, math.inf)), 1 - number / STEPS
        slope = torch.linalg.vector_norm(flat(precise(gradient)), dual, dim=1)
        leap = (distance + loss(scores) / slope).nan_to_num(0).minimum(_LONGEST_LEAP * radius)
        wider = (radius * (1 + _CHANGE * left)).maximum(leap.where(best.isinf(), 0))
        radius = (best * (1 - _CHANGE * left)).where(is_broken, wider.minimum(best))
        ball = replace(threat, eps=per_row(radius, clean).expand_as(clean))
        points = step(ball, points, gradient, left)
    return best
