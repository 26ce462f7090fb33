"""Moving inside a ball and a box."""

import math

import torch
from torch import Tensor

from ..tracing.threat import Threat, flat, per_row, precise


def radius(threat: Threat) -> Tensor:
    eps = torch.as_tensor(threat.eps, device=threat.clean.device)
    return precise(eps).expand_as(threat.clean)


def project(threat: Threat, points: Tensor) -> Tensor:
    """An allowed point near each one. Under L2 and L1 it is shrunk towards its input."""
    clean, eps = precise(threat.clean), radius(threat)
    step = precise(threat.confine(points.nan_to_num(0, 0, 0))) - clean
    if threat.p == math.inf:
        return threat.confine(clean + step.clamp(-eps, eps))
    length = per_row(threat.length(step).clamp(min=1e-30), step)
    return threat.confine(clean + step * (eps / length).clamp(max=1))


def random_point(threat: Threat, share: float = 1.0) -> Tensor:
    noise = 2 * torch.rand_like(precise(threat.clean)) - 1
    if threat.p != math.inf:
        noise = noise / per_row(threat.length(noise), noise)
    return project(threat, threat.clean + share * radius(threat) * noise)


def step(threat: Threat, points: Tensor, gradient: Tensor, size: float) -> Tensor:
    """Down the gradient by `size` times eps, whatever the gradient's length."""
    gradient = precise(gradient).nan_to_num(0, 0, 0)
    if threat.mask is not None:
        gradient = gradient * threat.mask
    if threat.p == math.inf:
        return project(threat, points - size * radius(threat) * gradient.sign())
    if threat.p == 1:  # Frank-Wolfe: towards the best corner, which keeps the step sparse
        return project(threat, precise(points).lerp(_corner(threat, gradient), min(1.0, size / 2)))
    blocked = ((points <= threat.low) & (gradient > 0)) | ((points >= threat.high) & (gradient < 0))
    gradient = gradient.masked_fill(blocked, 0)
    gradient = gradient / per_row(flat(gradient).abs().amax(1).clamp(min=1e-38), gradient)
    length = per_row(threat.length(gradient).clamp(min=1e-30), gradient)
    return project(threat, points - size * radius(threat) * gradient / length)


def _corner(threat: Threat, gradient: Tensor) -> Tensor:
    """The lowest point of a linear function on the L1 ball and the box."""
    clean, eps = precise(threat.clean), radius(threat)
    room = (
        torch.where(gradient > 0, clean - threat.low, threat.high - clean).clamp(min=0).minimum(eps)
    )
    order = flat(gradient).abs().argsort(1, descending=True)
    room = flat(room).gather(1, order)
    spent = (flat(eps) - (room.cumsum(1) - room)).clamp(min=0).minimum(room)
    return clean - gradient.sign() * spent.scatter(1, order, spent).view_as(clean)
