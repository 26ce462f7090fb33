"""The threat model: the ball, the box and the mask."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .precision import precise, rounding
from .tensors import flat, per_row

Bound = float | Tensor


def lowest(bound: Bound) -> float:
    return float(bound.min() if isinstance(bound, Tensor) else bound)


def highest(bound: Bound) -> float:
    return float(bound.max() if isinstance(bound, Tensor) else bound)


@dataclass(frozen=True)
class Threat:
    """An Lp ball around each input of `clean`, shape (n, ...). Other tensors broadcast against it.

    With `minimal`, the attack looks for the closest adversarial point, and eps may be infinite.
    `feasible(clean, points)` is a further bound, which flags the rows that keep to it, shape (n,).
    """

    clean: Tensor
    p: float
    eps: Bound
    low: Bound = -math.inf
    high: Bound = math.inf
    mask: Tensor | None = None
    minimal: bool = False
    feasible: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def norm(self) -> str:
        return "Linf" if self.p == math.inf else f"L{self.p:g}"

    @property
    def largest_eps(self) -> float:
        return highest(self.eps)

    @property
    def radius(self) -> Tensor:
        """eps, in the shape of `clean`."""
        return precise(torch.as_tensor(self.eps, device=self.clean.device)).expand_as(self.clean)

    @property
    def edges(self) -> tuple[float, float]:
        """The lowest and the highest value in the box."""
        return lowest(self.low), highest(self.high)

    @property
    def plain_bounds(self) -> list[float | None] | None:
        """The box's edges, with None for no edge. None if it or eps varies, or there is a mask."""
        tensors = (it for it in (self.eps, self.low, self.high) if isinstance(it, Tensor))
        if self.mask is not None or any(it.min() < it.max() for it in tensors):
            return None
        return [edge if math.isfinite(edge) else None for edge in self.edges]

    @property
    def span(self) -> float:
        """The width of the box or, where there is none, of the data."""
        if math.isfinite(width := highest(self.high - self.low)):
            return width
        return float(self.clean.max() - self.clean.min()) or float(self.clean.abs().max()) or 1.0

    @property
    def spans(self) -> Bound:
        """The range of each feature. A table's columns have unlike ones, whatever its box says."""
        if self.clean.ndim > 2:
            width = self.high - self.low
            return width.nan_to_num(posinf=self.span) if isinstance(width, Tensor) else self.span
        clean = precise(self.clean)
        return (clean.amax(0).clamp(min=0) - clean.amin(0).clamp(max=0)).clamp(
            max=self.high - self.low
        )

    @property
    def boxed(self) -> bool:
        return math.isfinite(highest(self.high - self.low))

    @property
    def corner(self) -> float:
        """The norm of a perturbation that moves every feature by one."""
        return float(self.clean.shape[1:].numel() ** (1 / (self.p or 1)))

    @property
    def diameter(self) -> float:
        return self.span * self.corner

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Threat":
        def part(values: Tensor) -> Tensor:
            return values.expand_as(self.clean)[samples.to(values.device)].to(device)

        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        parts: dict[str, Any] = {name: part(value) for name, value in tensors.items()}
        return replace(self, **parts)

    def length(self, steps: Tensor) -> Tensor:
        """The norm of each row, shape (n,)."""
        return torch.linalg.vector_norm(flat(precise(steps)), self.p, dim=1)

    def unit(self, steps: Tensor) -> Tensor:
        return steps / per_row(self.length(steps).clamp(min=1e-30), steps)

    def confine(self, points: Tensor) -> Tensor:
        """Clip to the box and undo changes outside the mask. The ball is left alone."""
        points = points.clamp(min=self.low).clamp(max=self.high)
        if self.mask is not None:
            points = torch.where(self.mask, points, self.clean)
        return points.to(self.clean.dtype)

    def inset(self, points: Tensor, by: Bound | None = None) -> Tensor:
        """Moved off the box's edge, by default no further than it takes to outlast rounding."""
        by = rounding(self.clean.dtype, half=1) * self.span if by is None else by
        return points.clamp(min=self.low + by).clamp(max=self.high - by).to(points.dtype)

    def project(self, points: Tensor) -> Tensor:
        """A feasible point near each one. Under L2 and L1 it is shrunk towards its input."""
        clean, eps = precise(self.clean), self.radius
        step = precise(self.confine(points.nan_to_num(0, 0, 0))) - clean
        if self.p == math.inf:
            return self.confine(clean + step.clamp(-eps, eps))
        length = per_row(self.length(step).clamp(min=1e-30), step)
        return self.confine(clean + step * (eps / length).clamp(max=1))

    def random_direction(self) -> Tensor:
        """Uniform in the unit cube under Linf, and otherwise of length one."""
        noise = 2 * torch.rand_like(precise(self.clean)) - 1
        return noise if self.p == math.inf else self.unit(noise)

    def random_point(self, share: float = 1.0) -> Tensor:
        return self.project(self.clean + share * self.radius * self.random_direction())
