"""The threat model: the ball, the box, the mask, and how a point reaches the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .feed import Bound, Feed
from .precision import is_coarse, precise, resolution, rounding
from .tensors import flat, largest, norms, per_row, running_sum

_ONE_LEVEL = 0.6  # of the resolution: a value less this share of itself rounds to its neighbour
_SLACK = 1e-6  # of the budget, so that whole steps may use all of it


def lowest(bound: Bound) -> float:
    return float(bound.min() if isinstance(bound, Tensor) else bound)


def highest(bound: Bound) -> float:
    return float(bound.max() if isinstance(bound, Tensor) else bound)


@dataclass(frozen=True)
class Threat:
    """An Lp ball around each input of `clean`, shape (n, ...). Other tensors broadcast against it.

    With `minimal`, the attack looks for the closest adversarial point, and eps may be infinite.
    `feasible(clean, points)` is a further bound, which flags the rows that keep to it, shape (n,).
    An eps that varies by feature makes an L2 or L1 ball an ellipsoid with those radii. The features
    flagged as `integer` move in whole steps: the model gets the points `rounded`.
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

    @property
    def is_direct(self) -> bool:
        """Whether the model takes the points as they are, and nothing else."""
        return self.feed is None and self.integer is None

    @property
    def is_manipulated(self) -> bool:
        """Then points are perturbations, and `clean` is zero."""
        return bool(self.feed and self.feed.manipulation)

    @property
    def inputs(self) -> Tensor:
        """The user's x."""
        return self.clean if self.feed is None or self.feed.inputs is None else self.feed.inputs

    @property
    def norm(self) -> str:
        return "Linf" if self.p == math.inf else f"L{self.p:g}"

    @property
    def largest_eps(self) -> float:
        return highest(self.eps)

    @property
    def radius(self) -> Tensor:
        """How far each feature may move, in the shape of `clean`."""
        reach = self.eps if self.p else self.high - self.low if self.boxed else self.span
        return self._spread(reach)

    def _spread(self, bound: Bound) -> Tensor:
        if not isinstance(bound, Tensor):
            bound = precise(self.clean[:0]).new_full((), bound)
        return precise(bound.to(self.clean.device)).expand_as(self.clean)

    @cached_property
    def stretch(self) -> Tensor | None:
        """An ellipsoid's radii over the largest of their row. None for a ball."""
        if not isinstance(self.eps, Tensor) or self.p in (0, math.inf):
            return None
        shares = self.radius / per_row(flat(self.radius).amax(1), self.clean)
        return shares.nan_to_num(1).clamp(min=1e-12) if (shares < 1).any() else None

    @property
    def edges(self) -> tuple[float, float]:
        """The lowest and the highest value in the box."""
        return lowest(self.low), highest(self.high)

    @property
    def plain_bounds(self) -> list[float | None] | None:
        """The box's edges, with None for no edge. None unless one box and one ball say it all."""
        tensors = (it for it in (self.eps, self.low, self.high) if isinstance(it, Tensor))
        if (
            self.mask is not None
            or not self.is_direct
            or any(it.min() < it.max() for it in tensors)
        ):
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
        if self.clean.ndim > 2 or self.is_manipulated:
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
        return self.corner * (self.span if self.p else 1)

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Threat":
        def part(values: Tensor) -> Tensor:
            return values.expand_as(self.clean)[samples.to(values.device)].to(device)

        own = ((each.name, getattr(self, each.name)) for each in fields(self))
        parts: dict[str, Any] = {name: part(it) for name, it in own if isinstance(it, Tensor)}
        return replace(self, **parts, feed=self.feed and self.feed.select(samples, device))

    def with_largest_eps(self, eps: float) -> "Threat":
        """Radii that vary keep their proportions."""
        varies = isinstance(self.eps, Tensor) and self.largest_eps > 0
        return replace(self, eps=self.eps * (eps / self.largest_eps) if varies else eps)

    def lifted(self, eps: float) -> "Threat":
        """With one eps, and free of a mask and of boxes that hold a sample or a feature back."""
        low, high = self._spread(self.low), self._spread(self.high)
        holds_back = (low != low[:1]).any() or (high != high[:1]).any() or (low == high).any()
        box = self.edges if holds_back else (self.low, self.high)
        return replace(self, eps=eps, mask=None, low=box[0], high=box[1])

    def unrounded(self) -> "Threat":
        """For tests of the model's slope, unless it takes nothing but integers."""
        return (
            self
            if self.feed and self.feed.dtype and self.feed.casts
            else replace(self, integer=None)
        )

    def arguments_at(self, points: Tensor) -> tuple[Tensor, ...]:
        """What the model is called with. Gradients pass straight through the rounding."""
        if len(points) != len(self.clean):
            raise ValueError(f"{len(points)} points came for {len(self.clean)} samples")
        if self.integer is not None:
            with torch._C.DisableTorchFunction():  # a trace is to see no step of this but the sum
                whole, value = self.rounded(points.detach()), points.detach().clone()
            points = whole + (points - value)
        if self.feed is None:
            return (points,)
        made = self.feed.input_at(points)
        if (
            self.is_manipulated and made.requires_grad
        ):  # where it clips, it has no slope at the edge
            by = rounding(points.dtype, half=1) * max(self.span, float(self.inputs.abs().max()))
            if (shift := (self.inset(points, by) - points).detach()).any():
                near = self.feed.input_at(points + shift)
                made = made.detach() + (near - near.detach())
        return made, *self.feed.args

    def rounded(self, points: Tensor) -> Tensor:
        """With whole steps on the integer features. A point in the ball and the box stays there."""
        if self.integer is None:
            return points
        clean = precise(self.clean)
        step = precise(points) - clean
        short = torch.where(self.integer, step.trunc(), step)
        far = short + (step - short).sign()
        fits = (self.low <= clean + far) & (clean + far <= self.high)
        remainder = (step - short).abs() * fits
        if self.p in (0, math.inf):
            goes_on = (remainder >= 0.5) & (far.abs() <= self.radius * (1 + _SLACK))
        else:  # the largest remainders get what is left of the budget
            spent, needed = (
                flat(it / self.radius).nan_to_num(0).abs() ** self.p for it in (short, far)
            )
            left, cost = 1 + _SLACK - spent.sum(1, True), needed - spent
            remainder = flat(remainder) * (cost <= left)
            order = remainder.argsort(dim=1, descending=True, stable=True)
            paid = running_sum(cost.gather(1, order)) <= left
            goes_on = (paid.scatter(1, order, paid) & (remainder > 0)).view_as(step)
        whole = (clean + far.where(goes_on, short)).to(points.dtype)
        return torch.where(self.integer, whole, points)

    def length(self, steps: Tensor) -> Tensor:
        """The norm of each row, shape (n,)."""
        return norms(flat(precise(steps)), self.p)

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
            return self._inwards(self.confine(clean + step.clamp(-eps, eps)))
        if self.p == 0:
            return self.confine(points.nan_to_num(0, 0, 0)).where(
                self.fewest(step / eps), self.clean
            )
        weighed = step
        if (stretch := self.stretch) is not None:
            step = step.clamp(-eps, eps)  # or one narrow feature would shrink all the others
            weighed, eps = step / stretch, per_row(flat(eps).amax(1), step)
        length = per_row(self.length(weighed).clamp(min=1e-30), step)
        return self.confine(clean + step * (eps / length).clamp(max=1))

    def fewest(self, worth: Tensor) -> Tensor:
        """Flags the features of the most absolute worth, as many in each row as L0 allows."""
        counts = flat(self._spread(self.eps))[:, :1]
        return largest(flat(worth).nan_to_num(0, 0, 0).abs(), counts).view_as(worth)

    def _inwards(self, points: Tensor) -> Tensor:
        """Half precision rounds so far past eps that such values go one level back."""
        if not is_coarse(level := resolution(points.dtype)):
            return points
        step = precise(points) - precise(self.clean)
        back = precise(points) - step.sign() * _ONE_LEVEL * level * precise(points).abs()
        return back.to(points.dtype).where(step.abs() > self.radius, points)

    def random_direction(self) -> Tensor:
        """Uniform in the unit cube under Linf and L0, and otherwise of length one."""
        noise = 2 * torch.rand_like(precise(self.clean)) - 1
        return noise if self.p in (0, math.inf) else self.unit(noise)

    def random_point(self, share: float = 1.0) -> Tensor:
        return self.project(self.clean + share * self.radius * self.random_direction())
