"""Defines the threat model: how the attacker may change each input.

A `Threat` holds the clean inputs and their limits. The "ball" is the set of points within eps of an
input in some Lp norm, the "box" is the range of valid values, and a mask flags the features that
may move at all. Our attacks use its methods to project and to draw points. To test whether a point
is feasible, with slack for rounding, use a `Region`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .feed import Bound, Feed
from .precision import is_coarse, precise, resolution, rounding
from .references import References
from .tensors import flat, largest, norms, per_row, running_sum

# A value that shrinks by this share of its type's resolution rounds to the next level below.
_ONE_LEVEL = 0.6
_SLACK = 1e-6  # The budget grows by this share, so that whole steps may use all of it.

_BESIDE = 1e-3  # of the inputs' range


def lowest(bound: Bound) -> float:
    """Return the least value of a bound, which may be a number or a tensor."""
    if isinstance(bound, Tensor):
        return float(bound.min())
    return float(bound)


def highest(bound: Bound) -> float:
    """Return the greatest value of a bound, which may be a number or a tensor."""
    if isinstance(bound, Tensor):
        return float(bound.max())
    return float(bound)


@dataclass(frozen=True)
class Threat:
    """Allows an Lp ball around each input of `clean`, shape (n, ...), in a box `low` to `high`.

    Other tensors broadcast against `clean`. Features outside the `mask` may not move. With
    `minimal`, the attack looks for the closest adversarial point, and eps may be infinite.
    `feasible(clean, points)` is a further bound, which flags the rows that keep to it, shape (n,).
    An eps that varies by feature makes an L2 or L1 ball an ellipsoid with those radii. The features
    flagged as `integer` move in whole steps: the model gets the points `rounded`. A `feed` says
    what else happens to a point on its way to the model. The `references` are what each sample's
    output is judged against, if that is no class label.
    """

    clean: Tensor
    p: float
    eps: Bound
    low: Bound = -math.inf
    high: Bound = math.inf
    mask: Tensor | None = None
    minimal: bool = False
    feasible: Callable[[Tensor, Tensor], Tensor] | None = None
    integer: Tensor | None = None
    feed: Feed | None = None
    references: References | None = None

    # These properties describe the threat model.

    @property
    def is_direct(self) -> bool:
        """This says that the model takes the points as they are, and nothing else."""
        return self.feed is None and self.integer is None

    @property
    def binds_rows(self) -> bool:
        """This says that a point can be scored only if we know which sample it belongs to."""
        return not self.is_direct or self.references is not None

    @property
    def is_manipulated(self) -> bool:
        """This says that points are perturbations for the user's manipulation. `clean` is zero."""
        return bool(self.feed and self.feed.manipulation)

    @property
    def inputs(self) -> Tensor:
        """These are the user's x, which differ from `clean` under a manipulation."""
        if self.feed is None or self.feed.inputs is None:
            return self.clean
        return self.feed.inputs

    @property
    def norm(self) -> str:
        if self.p == math.inf:
            return "Linf"
        return f"L{self.p:g}"

    @cached_property
    def largest_eps(self) -> float:
        return highest(self.eps)

    @property
    def radius(self) -> Tensor:
        """This is how far each feature may move, in the shape of `clean`."""
        if self.p:
            return self._in_shape_of_clean(self.eps)
        if self.boxed:  # Under L0, a feature that moves at all may take any value.
            return self._in_shape_of_clean(self.high - self.low)
        return self._in_shape_of_clean(self.span)

    def _in_shape_of_clean(self, bound: Bound) -> Tensor:
        if not isinstance(bound, Tensor):
            bound = precise(self.clean[:0]).new_full((), bound)
        return precise(bound.to(self.clean.device)).expand_as(self.clean)

    @cached_property
    def stretch(self) -> Tensor | None:
        """These are an ellipsoid's radii as shares of each sample's largest, or None for a ball."""
        if not isinstance(self.eps, Tensor) or self.p in (0, math.inf):
            return None
        shares = self.radius / per_row(flat(self.radius).amax(1), self.clean)
        if not (shares < 1).any():
            return None
        return shares.nan_to_num(1).clamp(min=1e-12)

    @property
    def edges(self) -> tuple[float, float]:
        """These are the lowest and the highest value in the box."""
        return lowest(self.low), highest(self.high)

    @property
    def plain_bounds(self) -> list[float | None] | None:
        """These are the box's edges for a report, with None for an edge that is infinite.

        The whole is None unless one box and one eps describe the threat model.
        """
        if self.mask is not None or not self.is_direct:
            return None
        for bound in (self.eps, self.low, self.high):
            if isinstance(bound, Tensor) and bound.min() < bound.max():
                return None
        return [edge if math.isfinite(edge) else None for edge in self.edges]

    @cached_property
    def span(self) -> float:
        """This is the width of the box or, where there is none, a positive scale of the data."""
        box_width = highest(self.high - self.low)
        if math.isfinite(box_width):
            return box_width
        data_width = float(self.clean.max() - self.clean.min())
        if data_width:
            return data_width
        magnitude = float(self.clean.abs().max())
        if magnitude:
            return magnitude
        return 1.0

    @property
    def spans(self) -> Bound:
        """This is each feature's range. A table's columns differ in it, whatever the box says."""
        box_width = self.high - self.low
        is_table = self.clean.ndim <= 2 and not self.is_manipulated
        if is_table:
            clean = precise(self.clean)
            column_widths = clean.amax(0).clamp(min=0) - clean.amin(0).clamp(max=0)
            return column_widths.clamp(max=box_width)
        if isinstance(box_width, Tensor):
            return box_width.nan_to_num(posinf=self.span)
        return self.span

    @cached_property
    def boxed(self) -> bool:
        """This says that every feature has two finite edges."""
        return math.isfinite(highest(self.high - self.low))

    @property
    def corner(self) -> float:
        """This is the norm of a perturbation that moves every feature by one."""
        exponent = 1 / self.p if self.p else 1.0
        return float(self.clean.shape[1:].numel() ** exponent)

    @property
    def diameter(self) -> float:
        """This is the norm of a perturbation that moves every feature across the whole `span`."""
        if self.p:
            return self.corner * self.span
        return self.corner

    # These methods make one threat model from another.

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Threat":
        """Return the threat model of some samples, on another `device` if one is given."""
        parts: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                parts[field.name] = value.expand_as(self.clean)[samples.to(value.device)].to(device)
        if self.feed:
            parts["feed"] = self.feed.select(samples, device)
        if self.references:
            parts["references"] = self.references.select(samples, device)
        return replace(self, **parts)

    def can_join(self, other: "Threat") -> bool:
        """Return whether the two differ only in tensors, and have samples of the same kind."""
        if self.clean.shape[1:] != other.clean.shape[1:] or self.clean.dtype != other.clean.dtype:
            return False
        for field in fields(self):
            values = (getattr(self, field.name), getattr(other, field.name))
            are_tensors = [isinstance(value, Tensor) for value in values]
            if all(isinstance(value, References) for value in values):
                if not References.can_join(*values):
                    return False
            elif not all(are_tensors) and (any(are_tensors) or values[0] != values[1]):
                return False
        return True

    def joined(self, other: "Threat") -> "Threat":
        """Return the threat model of these samples and then the other's, which it `can_join`."""
        parts: dict[str, Any] = {}
        for field in fields(self):
            if isinstance(getattr(self, field.name), Tensor):
                parts[field.name] = torch.cat(
                    [getattr(part, field.name).expand_as(part.clean) for part in (self, other)]
                )
        if self.references and other.references:
            parts["references"] = References.joined([self.references, other.references])
        return replace(self, **parts)

    def with_largest_eps(self, eps: float) -> "Threat":
        """Return the threat model with another eps. Radii that vary keep their proportions."""
        if isinstance(self.eps, Tensor) and self.largest_eps > 0:
            return replace(self, eps=self.eps * (eps / self.largest_eps))
        return replace(self, eps=eps)

    def lifted(self, eps: float) -> "Threat":
        """Return a threat model with this one eps, in which nothing else holds an attack back.

        It has no mask. A box that differs between samples, or fixes a feature, is widened.
        """
        low = self._in_shape_of_clean(self.low)
        high = self._in_shape_of_clean(self.high)
        box_holds_back = (low != low[:1]).any() or (high != high[:1]).any() or (low == high).any()
        if box_holds_back:
            return replace(self, eps=eps, mask=None, low=lowest(self.low), high=highest(self.high))
        return replace(self, eps=eps, mask=None)

    def start_of_descent(self) -> Tensor:
        """Return the clean inputs or, under a stated margin, random points just beside them.

        A margin may be a distance from the clean output, which has no slope at that very point.
        """
        if self.references is None:
            return self.clean
        noise = _BESIDE * self.span * torch.randn_like(self.clean)
        return self.confine(self.clean + noise)

    def for_target(self) -> "Threat":
        """Return the threat model for a transfer's target, which takes the points as they are."""
        return replace(self, feed=None, integer=None)

    def unrounded(self) -> "Threat":
        """Return the threat model without whole steps, for tests of the model's slope.

        They stay if the model takes nothing but integers.
        """
        if self.feed and self.feed.dtype and self.feed.casts:
            return self
        return replace(self, integer=None)

    # These methods turn points into what the model gets.

    def arguments_at(self, points: Tensor) -> tuple[Tensor, ...]:
        """Return the model's arguments for these points. Gradients pass through the rounding."""
        if len(points) != len(self.clean):
            raise ValueError(f"{len(points)} points came for {len(self.clean)} samples")
        if self.integer is not None:
            # Our tracer of the model's operations is to see no step of this but the sum.
            with torch._C.DisableTorchFunction():
                whole = self.rounded(points.detach())
                value = points.detach().clone()
            points = whole + (points - value)
        if self.feed is None:
            return (points,)
        inputs = self.feed.input_at(points)
        if self.is_manipulated and inputs.requires_grad:
            # A manipulation that clips has no slope at the edge, so we take it from just inside.
            scale = max(self.span, float(self.inputs.abs().max()))
            shift = (self.inset(points, rounding(points.dtype, half=1) * scale) - points).detach()
            if shift.any():
                nearby = self.feed.input_at(points + shift)
                inputs = inputs.detach() + (nearby - nearby.detach())
        return inputs, *self.feed.args

    def rounded(self, points: Tensor) -> Tensor:
        """Return the points with whole steps on the integer features.

        A point that is in the ball and the box stays there: each step is rounded towards zero, and
        away from zero only where the budget allows it.
        """
        if self.integer is None:
            return points
        clean = precise(self.clean)
        step = precise(points) - clean
        shorter = torch.where(self.integer, step.trunc(), step)
        longer = shorter + (step - shorter).sign()
        longer_fits_box = (self.low <= clean + longer) & (clean + longer <= self.high)
        remainder = (step - shorter).abs() * longer_fits_box
        if self.p in (0, math.inf):
            takes_longer = (remainder >= 0.5) & (longer.abs() <= self.radius * (1 + _SLACK))
        else:
            takes_longer = self._affordable(shorter, longer, remainder)
        whole = (clean + longer.where(takes_longer, shorter)).to(points.dtype)
        return torch.where(self.integer, whole, points)

    def _affordable(self, shorter: Tensor, longer: Tensor, remainder: Tensor) -> Tensor:
        """Flag the features that may take the longer step: those with the largest remainders."""

        def budget_shares(steps: Tensor) -> Tensor:
            return flat(steps / self.radius).nan_to_num(0).abs() ** self.p

        spent = budget_shares(shorter)
        cost = budget_shares(longer) - spent
        budget_left = 1 + _SLACK - spent.sum(1, keepdim=True)
        remainder = flat(remainder) * (cost <= budget_left)
        order = remainder.argsort(dim=1, descending=True, stable=True)
        is_paid = running_sum(cost.gather(1, order)) <= budget_left
        return (is_paid.scatter(1, order, is_paid) & (remainder > 0)).view_as(shorter)

    # These methods measure, project and draw points.

    def length(self, steps: Tensor) -> Tensor:
        """Return the norm of each row, shape (n,)."""
        return norms(flat(precise(steps)), self.p)

    def unit(self, steps: Tensor) -> Tensor:
        """Return each row scaled to a norm of one. A row of zeros stays so."""
        return steps / per_row(self.length(steps).clamp(min=1e-30), steps)

    def confine(self, points: Tensor) -> Tensor:
        """Clip to the box and undo changes outside the mask. The ball is left alone."""
        points = points.clamp(min=self.low).clamp(max=self.high)
        if self.mask is not None:
            points = torch.where(self.mask, points, self.clean)
        return points.to(self.clean.dtype)

    def inset(self, points: Tensor, by: Bound | None = None) -> Tensor:
        """Move the points off the box's edge: by default, just far enough to outlast rounding."""
        if by is None:
            by = rounding(self.clean.dtype, half=1) * self.span
        return points.clamp(min=self.low + by).clamp(max=self.high - by).to(points.dtype)

    def project(self, points: Tensor) -> Tensor:
        """Return a feasible point near each one. Under L2 and L1 it is shrunk towards its input."""
        clean = precise(self.clean)
        radius = self.radius
        step = precise(self.confine(points.nan_to_num(0, 0, 0))) - clean
        if self.p == math.inf:
            return self._rounded_inwards(self.confine(clean + step.clamp(-radius, radius)))
        if self.p == 0:
            confined = self.confine(points.nan_to_num(0, 0, 0))
            return confined.where(self.most_valuable_features(step / radius), self.clean)
        weighted_step = step
        if self.stretch is not None:
            step = step.clamp(-radius, radius)  # Or one narrow feature would shrink all the others.
            weighted_step = step / self.stretch
            radius = per_row(flat(radius).amax(1), step)
        length = per_row(self.length(weighted_step).clamp(min=1e-30), step)
        return self.confine(clean + step * (radius / length).clamp(max=1))

    def most_valuable_features(self, worth: Tensor) -> Tensor:
        """Flag the features of the greatest absolute worth, as many in each row as L0 allows."""
        counts = flat(self._in_shape_of_clean(self.eps))[:, :1]
        sizes = flat(worth).nan_to_num(0, 0, 0).abs()
        return largest(sizes, counts, most=self.largest_eps).view_as(worth)

    def _rounded_inwards(self, points: Tensor) -> Tensor:
        """Half precision rounds so far past eps that such values go one level back."""
        level = resolution(points.dtype)
        if not is_coarse(level):
            return points
        step = precise(points) - precise(self.clean)
        one_level_back = precise(points) - step.sign() * _ONE_LEVEL * level * precise(points).abs()
        return one_level_back.to(points.dtype).where(step.abs() > self.radius, points)

    def random_direction(self) -> Tensor:
        """Return noise that is uniform in the unit cube under Linf and L0, or else of norm one."""
        noise = 2 * torch.rand_like(precise(self.clean)) - 1
        if self.p in (0, math.inf):
            return noise
        return self.unit(noise)

    def random_point(self, share: float = 1.0) -> Tensor:
        """Return a random feasible point for each sample, within this `share` of the radius."""
        return self.project(self.clean + share * self.radius * self.random_direction())
