"""Tests whether points are feasible under a threat model, with slack for rounding.

A library computes `x + eps` and its projections in floating point, so a correct attack may end a
few rounding errors outside the exact ball or box. A `Region` allows for that, and for no more. The
recorder tests each query with it, and every point that we count as a success has passed it.
"""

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

# A norm may overshoot by these shares of eps. A library's result gets more room than its iterates,
# so that it is never called invalid for rounding. Both hold on the whole compatibility matrix.
_ITERATE_TOLERANCE = 1e-5
RESULT_TOLERANCE = 1e-3
# Under L0, a feature that changed by less than this share of the input range has not moved: it may
# have been rescaled and scaled back.
_UNMOVED = 1e-6


class Region:
    """This is a threat model's feasible set. Bounds that are numbers never become tensors here.

    Each row of `points` is for the sample in the same position, or in that position of `samples` if
    they are given. Results have shape (n,). `stacked` points of shape (k, n, ...) give (k, n).
    """

    def __init__(self, threat: Threat, tolerance: float = _ITERATE_TOLERANCE) -> None:
        self.p = threat.p
        self.bounded = math.isfinite(threat.largest_eps)
        self.clean = flat(precise(threat.clean))
        self._threat = threat
        self._stretch = None if threat.stretch is None else flat(threat.stretch)
        self._span = threat.span if threat.p == 0 else math.nan

        eps = _by_feature(threat.eps, threat)
        low = _by_feature(threat.low, threat)
        high = _by_feature(threat.high, threat)
        slack = _slack(threat, self.clean, eps, low, high)
        largest_float = torch.finfo(self.clean.dtype).max
        self._low = _finite_edge(low, -slack, -largest_float)
        self._high = _finite_edge(high, slack, largest_float)
        self._feature_limit = self._limit_of_each_feature(eps, slack, tolerance)
        self._norm_limit = self._limit_of_norm(eps, slack, tolerance)

    def _limit_of_each_feature(self, eps: Bound, slack: Bound, tolerance: float) -> Bound | None:
        """Return how far each feature may move, or None if only the norm is limited."""
        threat = self._threat
        limit: Bound | None = None
        if threat.p == math.inf and tolerance <= _ITERATE_TOLERANCE:  # Clamping is exact.
            limit = eps + slack
        elif threat.p == math.inf or self._stretch is not None:
            limit = eps * (1 + tolerance) + slack
        if threat.mask is None:
            return limit
        unmasked_limit = math.inf if limit is None else limit
        return torch.where(flat(threat.mask.expand_as(threat.clean)), unmasked_limit, slack)

    def _limit_of_norm(self, eps: Bound, slack: Bound, tolerance: float) -> Bound:
        """Return the largest norm of a feasible perturbation, as a number or for each sample."""
        order = max(self.p, 2)
        if self._stretch is not None:
            slack = (slack / self._stretch).where(self._stretch > _UNMOVED, 0)
        if isinstance(slack, Tensor):
            error = torch.linalg.vector_norm(slack, order, dim=1)
        else:
            error = slack * self.clean.shape[1] ** (1 / order)
        largest_eps = eps.amax(1) if isinstance(eps, Tensor) else eps
        growth = 1 + max(tolerance, resolution(self._threat.clean.dtype))
        limit: Bound = largest_eps * growth + error
        return limit

    @cached_property
    def radius(self) -> Tensor:
        """This is each sample's eps with the slack, shape (n,)."""
        return self.clean.new_zeros(len(self.clean)) + self._norm_limit

    def contains(
        self,
        points: Tensor,
        samples: Tensor | None = None,
        *,
        stacked: bool = False,
        distance: Tensor | None = None,
    ) -> Tensor:
        """Return whether each row is finite and feasible. Give their `distance` if it is known."""
        rows = _as_rows(points, stacked=stacked)
        return self._in_box(rows, samples) & self._in_ball(rows, samples, distance)

    def in_box(self, points: Tensor) -> Tensor:
        """Return whether each row is finite and within the box."""
        return self._in_box(_as_rows(points), None)

    def in_ball(self, points: Tensor) -> Tensor:
        """Return whether each row is within eps, and keeps to the mask and any further bound."""
        return self._in_ball(_as_rows(points), None)

    def distance(
        self, points: Tensor, samples: Tensor | None = None, *, stacked: bool = False
    ) -> Tensor:
        """Return each row's distance from its clean input, in the threat model's norm."""
        return self._distance(_as_rows(points, stacked=stacked), samples)

    def euclidean_radius(self) -> Tensor:
        """Return for each sample an L2 distance that no feasible point exceeds."""
        if self.p == 0:
            return torch.full_like(self.radius, math.inf)
        return self.radius * self.clean.shape[1] ** max(0, 1 / 2 - 1 / self.p)

    def _in_box(self, rows: Tensor, samples: Tensor | None) -> Tensor:
        """Every comparison with NaN is false, and the edges are finite."""
        low = _of_samples(self._low, samples)
        high = _of_samples(self._high, samples)
        return _all_at_least(rows, low) & _all_at_most(rows, high)

    def _in_ball(
        self, rows: Tensor, samples: Tensor | None, distance: Tensor | None = None
    ) -> Tensor:
        is_inside = self._within_eps(rows, samples, distance)
        feasible = self._threat.feasible
        if feasible is None:
            return is_inside
        clean = _of_samples(self._threat.clean, samples)
        batches = rows.reshape(-1, *clean.shape).to(clean.dtype)
        is_feasible = torch.stack([_checked_flags(feasible, clean, batch) for batch in batches])
        return is_inside & is_feasible.view_as(is_inside)

    def _within_eps(self, rows: Tensor, samples: Tensor | None, distance: Tensor | None) -> Tensor:
        if not self.bounded and self._threat.mask is None and distance is None:
            return rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        if not isinstance(self._feature_limit, Tensor):  # One norm for each row is enough.
            if distance is None:
                distance = self._distance(rows, samples)
            limit = self._feature_limit if self.p == math.inf else self._norm_limit
            return distance <= _of_samples(limit, samples)
        changes = (rows - _of_samples(self.clean, samples)).abs_()
        is_inside = (changes <= _of_samples(self._feature_limit, samples)).all(-1)
        del changes  # It is as large as the points.
        if self.p == math.inf:
            return is_inside
        return is_inside & (self._distance(rows, samples) <= _of_samples(self._norm_limit, samples))

    def _distance(self, rows: Tensor, samples: Tensor | None) -> Tensor:
        clean = _of_samples(self.clean, samples)
        if self._stretch is not None:  # The distance is in the units of the widest feature.
            return self._norm((rows - clean) / _of_samples(self._stretch, samples), 0)
        if rows.ndim == 2:
            return rowwise(self._norm, rows, clean)
        return self._norm(rows, clean)

    def _norm(self, rows: Tensor, clean: Bound) -> Tensor:
        steps = rows - clean
        if self.p == math.inf:
            return steps.abs_().amax(-1)
        if self.p == 0:
            is_unmoved = steps.abs_() <= _UNMOVED * self._span  # A NaN has moved.
            return (~is_unmoved).sum(-1).to(steps.dtype)
        return norms(steps, self.p)


def _as_rows(points: Tensor, *, stacked: bool = False) -> Tensor:
    """Return the points off the graph, with all features in the last dimension."""
    if points.requires_grad:
        points = points.detach()
    first_feature_dim = 2 if stacked else 1
    return precise(points).flatten(first_feature_dim)


def _all_at_least(rows: Tensor, low: Bound) -> Tensor:
    if isinstance(low, Tensor):
        return (rows >= low).all(-1)
    return rows.amin(-1) >= low


def _all_at_most(rows: Tensor, high: Bound) -> Tensor:
    if isinstance(high, Tensor):
        return (rows <= high).all(-1)
    return rows.amax(-1) <= high


def _checked_flags(
    feasible: Callable[[Tensor, Tensor], Any], clean: Tensor, points: Tensor
) -> Tensor:
    """Call the user's own test of feasibility, and check the form of its answer."""
    with torch.no_grad():
        flags = torch.as_tensor(feasible(clean, points), device=clean.device)
    if flags.shape != clean.shape[:1] or flags.dtype != torch.bool:
        raise ValueError(
            f"feasible must give one flag for each of {len(clean)} points, and gave "
            f"{flags.dtype} of shape {tuple(flags.shape)}"
        )
    return flags


def _of_samples(bound: Any, samples: Tensor | None) -> Any:
    if samples is not None and isinstance(bound, Tensor):
        return bound[samples]
    return bound


def _by_feature(bound: Bound, threat: Threat) -> Bound:
    """Return a number as it is, and a tensor in the shape (n, features)."""
    if not isinstance(bound, Tensor):
        return bound
    return flat(precise(bound.to(threat.clean.device)).expand_as(threat.clean))


def _slack(threat: Threat, clean: Tensor, eps: Bound, low: Bound, high: Bound) -> Bound:
    """Return each feature's rounding error, which grows with x + eps and with the box."""
    error = rounding(threat.clean.dtype, half=1)
    span = threat.span
    width = high - low
    reach = eps.clamp(max=span) if isinstance(eps, Tensor) else min(eps, span)
    if isinstance(width, Tensor):
        return error * (clean.abs() + reach).clamp_(min=width.nan_to_num(posinf=0))
    if math.isfinite(width):
        return error * (max(width, abs(float(low)), abs(float(high))) + reach)
    return clean.abs().add_(reach).mul_(error)


def _finite_edge(edge: Bound, slack: Bound, farthest: float) -> Bound:
    """Return an edge of the box with its slack. It is finite, so that infinity lies outside."""
    if isinstance(edge, Tensor):
        return (edge + slack).nan_to_num_()
    if abs(edge) < abs(farthest):
        return edge + slack
    return farthest
