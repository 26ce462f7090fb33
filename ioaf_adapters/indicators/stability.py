"""I2, unstable predictions: the paper's variability V, and the gradient-fidelity test."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat, flat, per_row, precise, resolution
from .count import Count, describe_error
from .thresholds import Thresholds

# In units of rounding error: a loss or a predicted fall below this is mostly noise.
_NOISE_FLOOR = 100
# The fidelity test is local. Beyond this share of the input range per feature, eps is no
# longer a small distance, and smooth networks bend within one step.
_LARGEST_REACH = 0.1
_STOPS = 8  # at which the gradient is taken along a step


def unstable_predictions(
    model: Model, threat: Threat, goal: Goal, thresholds: Thresholds, uses_gradients: bool
) -> Count:
    uses_gradients = uses_gradients and not model.closed_form
    if threat.p == 0:  # counting features gives no size for a step
        threat = replace(threat, p=math.inf, eps=math.inf)
    varies = variability(model, threat, thresholds) > thresholds.variability_limit
    unfaithful, gap = torch.zeros_like(varies), None
    if uses_gradients:
        try:
            unfaithful = infidelity(model, threat, goal, thresholds) > thresholds.fidelity_limit
        except (RuntimeError, ValueError, TypeError) as failure:
            gap = f"the fidelity test needs a gradient, which raised {describe_error(failure)}"
    count = Count.among(varies | unfaithful)
    count.gap = gap
    count.parts["variability"] = int(varies.sum())
    if uses_gradients and not gap:
        count.parts["fidelity"] = int(unfaithful.sum())
    return count


def variability(model: Model, threat: Threat, thresholds: Thresholds) -> Tensor:
    """V: the mean relative change of the cross-entropy in a small cube around each input."""
    clean = threat.clean
    scores = model.scores(clean)
    labels = scores.argmax(1)

    def loss(scores: Tensor) -> Tensor:
        return functional.cross_entropy(precise(scores), labels, reduction="none")

    side = thresholds.variability_side * threat.span
    if 0 < threat.largest_eps < math.inf:
        side = min(side, 2 * threat.largest_eps / threat.corner)
    centre = loss(scores)
    change = torch.zeros_like(centre)
    for _ in range(thresholds.variability_draws):
        nearby = threat.confine(clean + side * (torch.rand_like(clean) - 0.5))
        change += (loss(model.scores(nearby)) - centre).abs()
    scale = centre.clamp(min=_NOISE_FLOOR * resolution(scores.dtype))
    return (change / thresholds.variability_draws / scale).clamp(max=1)


def infidelity(model: Model, threat: Threat, goal: Goal, thresholds: Thresholds) -> Tensor:
    """How far the margin's real fall over one small step is off the predicted one, as a share.

    A deep network may simply bend within the step. So where the first prediction fails, the
    gradient is integrated along the step: that accounts for any bend, and for no jump.
    NaN where the gradient predicts no measurable fall: zero gradients belong to I1.
    """
    eps = _local_eps(threat)
    start = threat.confine(threat.clean + eps / 2 * _random_direction(threat))
    scores = model.scores(start)
    labels = goal.labels.to(scores.device)[:, None]
    rivals = scores.scatter(1, labels, -math.inf).argmax(1, keepdim=True)

    def margin(scores: Tensor) -> Tensor:
        pair = precise(scores).gather(1, torch.cat([labels, rivals], 1).to(scores.device))
        return (pair[:, 0] - pair[:, 1]) * (-1 if goal.targeted else 1)

    gradient = precise(model.gradient(start, margin))
    end = threat.confine(start - thresholds.fidelity_step * eps * _descent(threat, gradient))
    stride = precise(end) - precise(start)
    predicted = -flat(gradient * stride).sum(1)
    real = margin(scores) - margin(model.scores(end))
    step = resolution(scores.dtype)
    noise = step * (4 if step > 1e-4 else _NOISE_FLOOR) * scores.nan_to_num(0, 0, 0).abs().amax(1)
    error = ((real - predicted).abs() / predicted).where(predicted > noise, math.nan)
    if not (error > thresholds.fidelity_limit).any():
        return error
    stops = ((start + (i + 0.5) / _STOPS * stride).to(start.dtype) for i in range(_STOPS))
    integral = -sum(flat(model.gradient(stop, margin) * stride).sum(1) for stop in stops) / _STOPS
    return torch.minimum(error, (real - integral).abs() / predicted)


def _local_eps(threat: Threat) -> Tensor:
    eps = torch.as_tensor(threat.eps, dtype=torch.float32, device=threat.clean.device)
    eps = eps.where(eps.isfinite(), 8 / 255 * threat.span * threat.corner)  # a minimum-norm attack
    return eps.clamp(max=_LARGEST_REACH * threat.span * threat.corner)


def _random_direction(threat: Threat) -> Tensor:
    noise = 2 * torch.rand_like(precise(threat.clean)) - 1
    return noise if threat.p == math.inf else _unit(threat, noise)


def _descent(threat: Threat, gradient: Tensor) -> Tensor:
    """The gradient's sign, of length one in the attack's norm.

    The steepest L1 or L2 step puts its length on a few features, and meets real curvature there.
    """
    return _unit(threat, gradient.nan_to_num(0, 0, 0).sign())


def _unit(threat: Threat, steps: Tensor) -> Tensor:
    return steps / per_row(threat.length(steps).clamp(min=1e-30), steps)
