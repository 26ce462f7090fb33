"""Attacks with plain loops under Linf, as the papers describe them.

Each loop starts at a random point, takes signed steps, and returns its last point.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import ball
from .camvid import VOID
from .pixel_scores import cross_entropy, one_hot


def _ascend(
    loss_at: Callable[[Tensor, int], Tensor],
    x: Tensor,
    eps: float,
    steps: int,
    step_size: float,
    *,
    annealed: bool = False,
) -> Tensor:
    """Raise `loss_at(points, step)`, where the steps are counted from zero.

    If `annealed`, the steps shrink to nothing along a cosine, and follow a gradient with momentum.
    """
    momentum = torch.zeros_like(x)
    points = ball.random_point(x, eps)
    for step in range(steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(loss_at(points, step), points)
        size = step_size
        if annealed:
            size *= (1 + math.cos(math.pi * step / steps)) / 2
            momentum = 0.75 * momentum + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
            gradient = momentum
        points = ball.project(points.detach() + size * gradient.sign(), x, eps)
    return points


def pgd(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, step_size: float) -> Tensor:
    """Raise the mean cross-entropy of the pixels (Madry et al., 2018)."""

    def loss_at(points: Tensor, step: int) -> Tensor:
        return functional.cross_entropy(model(points), y, ignore_index=VOID)

    return _ascend(loss_at, x, eps, steps, step_size)


def segpgd(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, step_size: float
) -> Tensor:
    """Run SegPGD (Gu et al., 2022).

    At first only the pixels that are still right count. The weight of the wrong ones then rises
    towards one half.
    """

    def loss_at(points: Tensor, step: int) -> Tensor:
        logits = model(points)
        wrong_weight = step / (2 * steps)
        weights = torch.where(logits.argmax(1) == y, 1 - wrong_weight, wrong_weight)
        return (weights * cross_entropy(logits, y)).mean()

    return _ascend(loss_at, x, eps, steps, step_size)


def cospgd(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, step_size: float
) -> Tensor:
    """Run CosPGD (Agnihotri et al., 2024).

    A pixel's weight is the cosine between its softmax and its one-hot label. No gradient flows
    through the weights.
    """

    def loss_at(points: Tensor, step: int) -> Tensor:
        logits = model(points)
        weights = functional.cosine_similarity(logits.detach().softmax(1), one_hot(y), dim=1)
        return (weights * cross_entropy(logits, y)).mean()

    return _ascend(loss_at, x, eps, steps, step_size)


def annealed_count(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, step_size: float
) -> Tensor:
    """Raise a smooth count of the wrong pixels, whose sigmoid narrows as the steps shrink."""

    def loss_at(points: Tensor, step: int) -> Tensor:
        logits = model(points)
        is_label = one_hot(y).bool()
        margins = (logits * is_label).sum(1) - logits.masked_fill(is_label, -math.inf).amax(1)
        width = 0.05 + 2 * (1 - step / steps) ** 2
        return (torch.sigmoid(-margins / width) * (y != VOID)).sum()

    return _ascend(loss_at, x, eps, steps, step_size, annealed=True)


def cosine_pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    eps: float,
    steps: int,
    step_size: float,
    *,
    annealed: bool = False,
) -> Tensor:
    """Lower the cosine between each image's embedding and its enrolled embedding in `y`."""

    def loss_at(points: Tensor, step: int) -> Tensor:
        return -functional.cosine_similarity(model(points), y).sum()

    return _ascend(loss_at, x, eps, steps, step_size, annealed=annealed)
