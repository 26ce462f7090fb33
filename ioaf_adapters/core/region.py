"""Whether points are feasible, with slack for rounding."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .feed import Bound
from .precision import precise, resolution, rounding
from .tensors import flat, norms, rowwise
from .threat import Threat

# Shares of eps by which a norm may overshoot. A library's result gets more room than its iterates,
# so that it is never called invalid for rounding. Both hold on every cell of the matrix.
_ITERATE_TOLERANCE = 1e-5
RESULT_TOLERANCE = 1e-3
_UNMOVED = 1e-6  # of the input range: a feature that was rescaled and back has not moved (L0)

_Samples = Tensor | None


class Region:
    """A threat model's feasible set. Where its bounds are numbers, it makes no tensor of its own.

    Each row of `points` is for the sample in the same position, of `samples` if they are given,
    and results have shape (n,). `stacked` points of shape (k, n, ...) give shape (k, n).
    """

    def __init__(self, threat: Threat, tolerance: float = _ITERATE_TOLERANCE) -> None:
        self.p, self.bounded = threat.p, math.isfinite(threat.largest_eps)
        self._threat = threat
        self.clean = clean = flat(precise(threat.clean))
        self._stretch = None if threat.stretch is None else flat(threat.stretch)
        self._span = threat.span if threat.p == 0 else math.nan
        eps, low, high = (_by_feature(it, threat) for it in (threat.eps, threat.low, threat.high))
        slack, largest = _slack(threat, clean, eps, low, high), torch.finfo(clean.dtype).max
        self._low, self._high = _edge(low, -slack, -largest), _edge(high, slack, largest)
        self._reach: Bound | None = None  # of each feature
        if threat.p == math.inf:  # clamping is exact
            self._reach = eps * (1 + tolerance * (tolerance > _ITERATE_TOLERANCE)) + slack
        elif self._stretch is not None:
            self._reach = eps * (1 + tolerance) + slack
        if threat.mask is not None:
            free = math.inf if self._reach is None else self._reach
            self._reach = torch.where(flat(threat.mask.expand_as(threat.clean)), free, slack)
        order, growth = max(threat.p, 2), 1 + max(tolerance, resolution(threat.clean.dtype))
        if self._stretch is not None:
            slack = (slack / self._stretch).where(self._stretch > _UNMOVED, 0)
        if isinstance(slack, Tensor):
            error = torch.linalg.vector_norm(slack, order, dim=1)
        else:
            error = slack * clean.shape[1] ** (1 / order)
        self._radius: Bound = (eps.amax(1) if isinstance(eps, Tensor) else eps) * growth + error

    @cached_property
    def radius(self) -> Tensor:
        """With the slack, shape (n,)."""
        return self.clean.new_zeros(len(self.clean)) + self._radius

    def contains(
        self,
        points: Tensor,
        samples: _Samples = None,
        stacked: bool = False,
        distance: Tensor | None = None,
    ) -> Tensor:
        """Whether each row is finite and feasible. Give their `distance` if it is known."""
        rows = self._rows(points, stacked)
        return self._in_box(rows, samples) & self._in_ball(rows, samples, distance)

    def in_box(self, points: Tensor) -> Tensor:
        """Whether each row is finite and within the box."""
        return self._in_box(self._rows(points), None)

    def in_ball(self, points: Tensor) -> Tensor:
        """Whether each row is within eps, and keeps to the mask and any further bound."""
        return self._in_ball(self._rows(points), None)

    def distance(self, points: Tensor, samples: _Samples = None, stacked: bool = False) -> Tensor:
        return self._distance(self._rows(points, stacked), samples)

    def euclidean_radius(self) -> Tensor:
        """No allowed point is farther than this in L2."""
        if self.p == 0:
            return torch.full_like(self.radius, math.inf)
        return self.radius * self.clean.shape[1] ** max(0, 1 / 2 - 1 / self.p)

    @staticmethod
    def _rows(points: Tensor, stacked: bool = False) -> Tensor:
        return precise(points.detach() if points.requires_grad else points).flatten(1 + stacked)

    def _in_box(self, rows: Tensor, samples: _Samples) -> Tensor:
        low, high = _of(self._low, samples), _of(self._high, samples)
        above = (rows >= low).all(-1) if isinstance(low, Tensor) else rows.amin(-1) >= low
        below = (rows <= high).all(-1) if isinstance(high, Tensor) else rows.amax(-1) <= high
        return above & below  # NaN compares false

    def _in_ball(self, rows: Tensor, samples: _Samples, distance: Tensor | None = None) -> Tensor:
        inside = self._within_eps(rows, samples, distance)
        if (feasible := self._threat.feasible) is None:
            return inside
        clean = _of(self._threat.clean, samples)
        batches = rows.reshape(-1, *clean.shape).to(clean.dtype)
        return inside & torch.stack([_flags(feasible, clean, each) for each in batches]).view_as(
            inside
        )

    def _within_eps(self, rows: Tensor, samples: _Samples, distance: Tensor | None) -> Tensor:
        if not self.bounded and self._threat.mask is None and distance is None:
            return rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        limit = self._reach if self.p == math.inf else self._radius
        if not isinstance(self._reach, Tensor):
            distance = self._distance(rows, samples) if distance is None else distance
            return distance <= _of(limit, samples)
        inside = ((rows - _of(self.clean, samples)).abs_() <= _of(self._reach, samples)).all(-1)
        if self.p == math.inf:
            return inside
        return inside & (self._distance(rows, samples) <= _of(self._radius, samples))

    def _distance(self, rows: Tensor, samples: _Samples) -> Tensor:
        clean = _of(self.clean, samples)
        if self._stretch is not None:  # in the units of the widest feature
            return self._norm((rows - clean) / _of(self._stretch, samples), 0)
        return rowwise(self._norm, rows, clean) if rows.ndim == 2 else self._norm(rows, clean)

    def _norm(self, rows: Tensor, clean: Bound) -> Tensor:
        steps = rows - clean
        if self.p == math.inf:
            return steps.abs_().amax(-1)
        if self.p == 0:
            return (~(steps.abs_() <= _UNMOVED * self._span)).sum(-1).to(steps.dtype)
        return norms(steps, self.p)


def _flags(feasible: Callable[[Tensor, Tensor], Any], clean: Tensor, points: Tensor) -> Tensor:
    with torch.no_grad():
        flags = torch.as_tensor(feasible(clean, points), device=clean.device)
    if flags.shape != clean.shape[:1] or flags.dtype != torch.bool:
        raise ValueError(
            f"feasible must give one flag for each of {len(clean)} points, and gave "
            f"{flags.dtype} of shape {tuple(flags.shape)}"
        )
    return flags


def _of(bound: Any, samples: _Samples) -> Any:
    return bound[samples] if samples is not None and isinstance(bound, Tensor) else bound


def _by_feature(bound: Bound, threat: Threat) -> Bound:
    """A number, or shape (n, features)."""
    if not isinstance(bound, Tensor):
        return bound
    return flat(precise(bound.to(threat.clean.device)).expand_as(threat.clean))


def _slack(threat: Threat, clean: Tensor, eps: Bound, low: Bound, high: Bound) -> Bound:
    """Rounding scales with the values that a library computes on: x + eps, and the box."""
    error, span, width = rounding(threat.clean.dtype, half=1), threat.span, high - low
    reach = eps.clamp(max=span) if isinstance(eps, Tensor) else min(eps, span)
    if isinstance(width, Tensor):
        return error * (clean.abs() + reach).clamp_(min=width.nan_to_num(posinf=0))
    if math.isfinite(width):
        return error * (max(width, abs(float(low)), abs(float(high))) + reach)
    return clean.abs().add_(reach).mul_(error)


def _edge(edge: Bound, slack: Bound, farthest: float) -> Bound:
    if isinstance(edge, Tensor):
        return (edge + slack).nan_to_num_()
    return edge + slack if abs(edge) < abs(farthest) else farthest
