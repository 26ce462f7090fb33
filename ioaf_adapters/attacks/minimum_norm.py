"""A short search for the nearest adversarial examples, after Pintor et al.'s FMN (2021).

Each sample has a ball of its own. It shrinks while the sample's point is adversarial, and grows
while it is not. The finding on a negligible eps uses this for a rough distance at little cost.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core import Goal, Model, Threat, flat, losses, per_row
from .steps import dual_norm, step

STEPS = 16

_FIRST_CHANGE = 0.2  # of the radius in one step
_LONGEST_LEAP = 4  # times the radius, while there has been no success


def nearest_distances(model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Return each sample's distance to the nearest success that is met, or infinity; shape (n,).

    The search starts with a radius of eps.
    """
    clean = threat.clean
    margin = partial(losses.logit_margin, goal=goal)
    points = threat.start_of_descent()
    radius = flat(threat.radius).amax(1)
    nearest = torch.full_like(radius, math.inf)
    for number in range(STEPS):
        share_left = 1 - number / STEPS
        scores, gradient = model.under(threat).scored_gradient(points, margin)
        distance = threat.length(points - clean)
        is_success = goal.is_adversarial(scores)
        nearest = nearest.minimum(distance.where(is_success, math.inf))

        # Until the first success, leap to where a linear model would have its boundary.
        to_boundary = distance + margin(scores) / dual_norm(gradient, threat)
        leap = to_boundary.nan_to_num(0).minimum(_LONGEST_LEAP * radius)
        grown = (radius * (1 + _FIRST_CHANGE * share_left)).maximum(leap.where(nearest.isinf(), 0))
        shrunk = nearest * (1 - _FIRST_CHANGE * share_left)
        radius = shrunk.where(is_success, grown.minimum(nearest))

        ball = replace(threat, eps=per_row(radius, clean).expand_as(clean))
        points = step(ball, points, gradient, share_left)
    return nearest
