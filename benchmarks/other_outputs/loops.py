"""Attacks with plain loops under Linf, as the papers describe them.

Each loop starts at a random point, takes signed steps of a fixed size, and returns its last point.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import ball
from .camvid import VOID
from .pixel_scores import cross_entropy, one_hot


def _ascend(
    loss_at: Callable[[Tensor, int], Tensor], x: Tensor, eps: float, steps: int, step_size: float
) -> Tensor:
    """Raise `loss_at(points, step)`, where the steps are counted from zero."""
    points = ball.random_point(x, eps)
    for step in range(steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(loss_at(points, step), points)
        points = ball.project(points.detach() + step_size * gradient.sign(), x, eps)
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


def cosine_pgd(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int, step_size: float
) -> Tensor:
    """Lower the cosine between each image's embedding and its enrolled embedding in `y`."""

    def loss_at(points: Tensor, step: int) -> Tensor:
        return -functional.cosine_similarity(model(points), y).sum()

    return _ascend(loss_at, x, eps, steps, step_size)
