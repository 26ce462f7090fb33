"""Keeps points inside the threat model: the Linf ball around each image, within [0, 1]."""

import torch
from torch import Tensor

_ROUNDING = 1e-6


def project(points: Tensor, x: Tensor, eps: float) -> Tensor:
    return points.clamp(x - eps, x + eps).clamp(0, 1)


def random_point(x: Tensor, eps: float) -> Tensor:
    return project(x + eps * (2 * torch.rand_like(x) - 1), x, eps)


def require_inside(points: Tensor, x: Tensor, eps: float) -> None:
    """Refuse points that the threat model does not allow, so that they are never scored."""
    excess = float((points - project(points, x, eps)).abs().max())
    if not excess <= _ROUNDING:  # This also refuses NaN.
        raise ValueError(f"a point lies {excess:.3g} outside the threat model")
