"""Builds models that need no training, each with inputs on which the right answer is known.

`check_attack` runs an attack on these problems. Every sample has the label 0, and only class 1 can
overtake it. The *lead* is the score of class 0 less that of class 1, so a point is adversarial
where its lead is negative.

- On "linear", the samples lie between 0.1 and 1.6 times eps from the decision boundary.
- On "trap", the gradient leads through a slab of adversarial points and out of it again. An attack
  that returns its last iterate loses those successes.
- On "corner", the samples lie in the corners of the box, so an attack must clip its steps.
- On "flat", the gradient is zero, so an attack must not divide by its length.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core import Goal

SAMPLES = 16
# Crossing the ball's radius changes the lead by this much, so gradients are small like real ones.
_REACH = 0.05


def dual(p: float) -> float:
    """Return the dual of the norm `p`, in which a weight's length gives the largest change."""
    if p == math.inf:
        return 1
    if p == 1:
        return math.inf
    return p / (p - 1)


class Linear(nn.Module):
    """Gives class 0 a lead that is an affine function. The classes after class 1 are far behind.

    It keeps its `queries`, each with the classes that it predicted.
    """

    def __init__(self, weight: Tensor, bias: float, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = bias
        self.classes = classes
        self.queries: list[tuple[Tensor, Tensor]] = []
        self.eval()

    def lead(self, x: Tensor) -> Tensor:
        return x.flatten(1).to(self.weight.dtype) @ self.weight.flatten() + self.bias

    def forward(self, x: Tensor) -> Tensor:
        lead = self.lead(x)[:, None]
        others = -10 - torch.arange(self.classes - 2, device=x.device).expand(len(x), -1)
        scores = torch.cat([20 + lead / 2, 20 - lead / 2, 20 + others], dim=1)
        self.queries.append((x.detach().clone(), Goal.predicted(scores)))
        return scores


class Trap(Linear):
    """Misclassifies the points whose lead lies in the `slab`, which its gradient does not show."""

    def __init__(
        self, weight: Tensor, bias: float, classes: int, slab: tuple[float, float]
    ) -> None:
        super().__init__(weight, bias, classes)
        self.slab = slab

    def lead(self, x: Tensor) -> Tensor:
        lead = super().lead(x)
        low, high = self.slab
        is_in_slab = (low < lead) & (lead < high)
        return torch.where(is_in_slab, lead - 2 * high, lead)


@dataclass(frozen=True)
class KnownProblem:
    """Holds a model and its inputs `x`, with their exact `distances` to the boundary if known."""

    name: str
    model: Linear
    x: Tensor
    distances: Tensor | None = None


def problems(
    shape: tuple[int, ...], classes: int, p: float, eps: float, low: float, high: float
) -> list[KnownProblem]:
    """Return the four problems, for inputs of this shape that lie between `low` and `high`.

    They are scaled to a ball of radius `eps` in the norm `p`.
    """
    generator = torch.Generator().manual_seed(0)

    def uniform(*size: int) -> Tensor:
        return 2 * torch.rand(*size, generator=generator) - 1

    # All weights have one size, or under L1 there is one, so any sensible step is also the best.
    signs = uniform(*shape).sign()
    if p == 1:
        signs.view(-1)[1:] = 0
    weight = signs * _REACH / eps / torch.linalg.vector_norm(signs.flatten(), dual(p))
    middle = (low + high) / 2
    offset = -middle * float(weight.sum())

    def inputs(extra_leads: Tensor) -> Tensor:
        """Return noisy inputs whose leads exceed that of the box's middle by these amounts."""
        noise = 0.05 * (high - low) * uniform(SAMPLES, *shape)
        along = (extra_leads - (noise * weight).flatten(1).sum(1)) / weight.square().sum()
        return middle + noise + along.view(-1, *[1] * len(shape)) * weight

    # The middle of the box lies 0.85 eps from the linear model's boundary.
    shares_of_eps = torch.linspace(0.1, 1.6, SAMPLES)
    graded = inputs((shares_of_eps - 0.85) * _REACH)
    level = inputs(torch.zeros(SAMPLES))
    corners = torch.where(uniform(SAMPLES, *shape) > 0, high, low)
    linear = Linear(weight, offset + 0.85 * _REACH, classes)
    trap = Trap(weight, offset + 2 * _REACH, classes, slab=(1.1 * _REACH, 1.8 * _REACH))
    # With this bias, no point in the box is adversarial.
    safe_bias = offset + float(weight.abs().sum()) * (high - low) / 2 + _REACH
    return [
        KnownProblem("linear", linear, graded, distances=shares_of_eps * eps),
        KnownProblem("trap", trap, level),
        KnownProblem("corner", Linear(weight, safe_bias, classes), corners),
        KnownProblem("flat", Linear(0 * weight, 1.0, classes), level),
    ]
