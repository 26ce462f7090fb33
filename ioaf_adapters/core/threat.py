"""The threat model: the ball, the box and the mask."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .tensors import flat, per_row, precise, resolution, rounding

Bound = float | Tensor

# Shares of eps by which a norm may overshoot. A library's result gets more room than its iterates,
# so that it is never called invalid for rounding. Both hold on every cell of the matrix.
_ITERATE_TOLERANCE = 1e-5
RESULT_TOLERANCE = 1e-3
_UNMOVED = 1e-6  # of the input range: a feature that was rescaled and back has not moved (L0)


@dataclass(frozen=True)
class Threat:
    """An Lp ball around each input of `clean`, shape (n, ...). Other tensors broadcast against it.

    With `minimal`, the attack looks for the closest adversarial point, and eps may be infinite.
    """

    clean: Tensor
    p: float
    eps: Bound
    low: Bound = -math.inf
    high: Bound = math.inf
    mask: Tensor | None = None
    minimal: bool = False

    @property
    def norm(self) -> str:
        return "Linf" if self.p == math.inf else f"L{self.p:g}"

    @property
    def largest_eps(self) -> float:
        return float(self.eps.max() if isinstance(self.eps, Tensor) else self.eps)

    @property
    def radius(self) -> Tensor:
        """eps, in the shape of `clean`."""
        return precise(torch.as_tensor(self.eps, device=self.clean.device)).expand_as(self.clean)

    @property
    def edges(self) -> tuple[float, float]:
        """The lowest and the highest value in the box."""
        return float(torch.as_tensor(self.low).min()), float(torch.as_tensor(self.high).max())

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
        width = float(torch.as_tensor(self.high - self.low).max())
        if math.isfinite(width):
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
        return bool(torch.as_tensor(self.high - self.low).isfinite().all())

    @property
    def corner(self) -> float:
        """The norm of a perturbation that moves every feature by one."""
        return float(self.clean[0].numel() ** (1 / (self.p or 1)))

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


class Region:
    """A threat model's feasible set with slack for rounding, laid out for a test at every step."""

    def __init__(self, threat: Threat, tolerance: float = _ITERATE_TOLERANCE) -> None:
        clean = precise(threat.clean)
        eps = torch.as_tensor(threat.eps, dtype=clean.dtype, device=clean.device).expand_as(clean)
        step = resolution(threat.clean.dtype)
        # Rounding scales with the values that a library computes on: x + eps, and the box.
        width = torch.as_tensor(threat.high - threat.low, device=clean.device).nan_to_num(posinf=0)
        scale = (clean.abs() + eps.clamp(max=threat.span)).clamp(min=width)
        slack = rounding(threat.clean.dtype, half=1) * scale
        largest = torch.finfo(clean.dtype).max
        lower = torch.full_like(clean, -largest).clamp(min=threat.low)
        upper = torch.full_like(clean, largest).clamp(max=threat.high)
        if threat.p == math.inf:
            reach = eps * (1 + tolerance * (tolerance > _ITERATE_TOLERANCE))  # clamping is exact
            lower, upper = lower.clamp(min=clean - reach), upper.clamp(max=clean + reach)
        if threat.mask is not None:
            lower, upper = lower.where(threat.mask, clean), upper.where(threat.mask, clean)
        self.p = threat.p
        self.span = threat.span if threat.p == 0 else math.nan
        self.bounded = math.isfinite(threat.largest_eps)
        self.clean = flat(clean)
        self._lower, self._upper = flat(lower - slack), flat(upper + slack)
        error = torch.linalg.vector_norm(flat(slack), max(threat.p, 2), dim=1)
        self.radius = flat(eps).amax(1) * (1 + max(tolerance, step)) + error

    def contains(
        self, points: Tensor, samples: Tensor | slice = slice(None), stacked: bool = False
    ) -> Tensor:
        """Whether each row is finite and feasible for the sample in the same position, shape (n,).

        Here and in `distance`, `stacked` points of shape (k, n, ...) give a result of shape (k, n).
        """
        points = points.detach().flatten(1 + stacked)
        lower, upper = self._lower[samples], self._upper[samples]
        excess = torch.clamp(points.to(lower.dtype), lower, upper).sub_(points)
        inside = torch.linalg.vector_norm(excess, dim=-1) == 0  # NaN compares false
        if self.p == math.inf:
            return inside
        return inside & (self.distance(points, samples, stacked) <= self.radius[samples])

    def distance(
        self, points: Tensor, samples: Tensor | slice = slice(None), stacked: bool = False
    ) -> Tensor:
        steps = points.flatten(1 + stacked) - self.clean[samples]
        if self.p == 0:
            return (~(steps.abs() <= _UNMOVED * self.span)).sum(-1).to(steps.dtype)
        return torch.linalg.vector_norm(steps, self.p, dim=-1)

    def euclidean_radius(self) -> Tensor:
        """No allowed point is farther than this in L2."""
        if self.p == 0:
            return torch.full_like(self.radius, math.inf)
        return self.radius * self.clean.shape[1] ** max(0, 1 / 2 - 1 / self.p)
