"""Where an attack may move: the ball, the box and the mask."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Bound = float | Tensor


_NORMS = {"linf": math.inf, "inf": math.inf, "l2": 2.0, "2": 2.0, "l1": 1.0, "1": 1.0}


def parse_norm(norm: object) -> float:
    """The p of a norm that a user names."""
    if (p := _NORMS.get(str(norm).lower().removesuffix(".0"))) is None:
        raise ValueError(f"unknown norm {norm!r}: choose from Linf, L2, L1")
    return p


def flat(points: Tensor) -> Tensor:
    return points.reshape(len(points), -1)


def per_row(values: Tensor, points: Tensor) -> Tensor:
    """Shape one value per row so that it broadcasts against `points`."""
    return values.to(points.device).reshape(-1, *[1] * (points.ndim - 1))


def precise(values: Tensor) -> Tensor:
    """At least single precision: our own arithmetic should add no error to a half model's."""
    return values if values.dtype == torch.float64 else values.float()


def resolution(dtype: torch.dtype) -> float:
    """Relative rounding error. Libraries drop to single precision whatever they are given."""
    single = torch.finfo(torch.float32).eps
    return max(torch.finfo(dtype).eps, single) if dtype.is_floating_point else single


@dataclass(frozen=True)
class Threat:
    """An Lp ball around each clean input. Tensor fields broadcast against `clean`.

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
    def span(self) -> float:
        """The width of the box or, where there is none, of the data."""
        width = float(torch.as_tensor(self.high - self.low).max())
        if math.isfinite(width):
            return width
        return float(self.clean.max() - self.clean.min()) or float(self.clean.abs().max()) or 1.0

    @property
    def boxed(self) -> bool:
        return bool(torch.as_tensor(self.high - self.low).isfinite().all())

    @property
    def corner(self) -> float:
        """The norm of a perturbation that moves every feature by one."""
        return float(self.clean[0].numel() ** (1 / (self.p or 1)))

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Threat":
        def part(values: Tensor) -> Tensor:
            return values.expand_as(self.clean)[samples.to(values.device)].to(device)

        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        parts: dict[str, Any] = {name: part(value) for name, value in tensors.items()}
        return replace(self, **parts)

    def length(self, steps: Tensor) -> Tensor:
        return torch.linalg.vector_norm(flat(precise(steps)), self.p, dim=1)

    def confine(self, points: Tensor) -> Tensor:
        """Clip to the box and undo changes outside the mask. The ball is left alone."""
        points = points.clamp(min=self.low).clamp(max=self.high)
        if self.mask is not None:
            points = torch.where(self.mask, points, self.clean)
        return points.to(self.clean.dtype)


class Region:
    """A threat model's limits with float slack, laid out for a test at every step."""

    def __init__(self, threat: Threat, tolerance: float = 1e-5) -> None:
        """`tolerance` is the share of eps by which a norm may overshoot. Linf needs little."""
        clean = precise(threat.clean)
        eps = torch.as_tensor(threat.eps, dtype=clean.dtype, device=clean.device).expand_as(clean)
        step = resolution(threat.clean.dtype)
        # Rounding scales with the values that a library computes on: x + eps, and the box.
        width = torch.as_tensor(threat.high - threat.low, device=clean.device).nan_to_num(posinf=0)
        scale = (clean.abs() + eps.clamp(max=threat.span)).clamp(min=width)
        slack = step * (1 if step > 1e-4 else 4) * scale
        largest = torch.finfo(clean.dtype).max
        lower = torch.full_like(clean, -largest).clamp(min=threat.low)
        upper = torch.full_like(clean, largest).clamp(max=threat.high)
        if threat.p == math.inf:
            reach = eps * (1 + tolerance * (tolerance > 1e-5))
            lower, upper = lower.clamp(min=clean - reach), upper.clamp(max=clean + reach)
        if threat.mask is not None:
            lower, upper = lower.where(threat.mask, clean), upper.where(threat.mask, clean)
        self.p = threat.p
        self.span = threat.span if threat.p == 0 else math.nan
        self.bounded = math.isfinite(threat.largest_eps)
        self.clean = flat(clean)
        self._lower, self._upper = flat(lower - slack), flat(upper + slack)
        rounding = torch.linalg.vector_norm(flat(slack), max(threat.p, 2), dim=1)
        self.radius = flat(eps).amax(1) * (1 + max(tolerance, step)) + rounding

    def contains(
        self, points: Tensor, samples: Tensor | slice = slice(None), scratch: Tensor | None = None
    ) -> Tensor:
        """Whether each row is finite and allowed for the sample in the same position.

        `scratch` saves an allocation at each step, which on a small model costs more than the test.
        """
        points = flat(points.detach())
        lower, upper = self._lower[samples], self._upper[samples]
        excess = torch.clamp(points.to(lower.dtype), lower, upper, out=scratch).sub_(points)
        inside = torch.linalg.vector_norm(excess, dim=1) == 0  # NaN compares false
        if self.p == math.inf:
            return inside
        return inside & (self.distance(points, samples) <= self.radius[samples])

    def distance(self, points: Tensor, samples: Tensor | slice = slice(None)) -> Tensor:
        steps = flat(points) - self.clean[samples]
        if self.p == 0:  # a feature that went through a rescaling and back has not moved
            return (~(steps.abs() <= 1e-6 * self.span)).sum(1).to(steps.dtype)
        return torch.linalg.vector_norm(steps, self.p, dim=1)

    def euclidean_radius(self) -> Tensor:
        """No allowed point is farther than this in L2."""
        if self.p == 0:
            return torch.full_like(self.radius, math.inf)
        return self.radius * self.clean.shape[1] ** max(0, 1 / 2 - 1 / self.p)
