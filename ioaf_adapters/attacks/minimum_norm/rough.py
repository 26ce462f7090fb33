"""One short search for the nearest adversarial examples, on the model's own gradient.

The finding on a negligible eps uses it, inside the user's program and at little cost.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ...core import Goal, Model, Threat, losses
from ..steps import annealed, dual_norm
from .ball import ShrinkingBall

ROUGH_STEPS = 16


def rough_distances(model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Return each sample's distance to the nearest success that is met, or infinity; shape (n,).

    The first radius is the distance at which a linear model would have its boundary.
    """
    margin = partial(losses.logit_margin, goal=goal)
    points = threat.start_of_descent()
    scores, gradient = model.under(threat).scored_gradient(points, margin)
    to_boundary = (margin(scores) / dual_norm(gradient, threat)).nan_to_num(0, 0, 0)
    radii = to_boundary.clamp(min=threat.largest_eps)
    ball = ShrinkingBall(threat, radii, annealed(1, noisy=False))
    nearest = torch.full_like(ball.radii, math.inf)
    for number in range(ROUGH_STEPS - 1):
        points = ball.step(points, gradient, goal.is_adversarial(scores), number / ROUGH_STEPS)
        scores, gradient = model.under(threat).scored_gradient(points, margin)
        distances = threat.length(points - threat.clean)
        nearest = nearest.minimum(distances.where(goal.is_adversarial(scores), math.inf))
    return nearest
