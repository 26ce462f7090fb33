"""The box, the norm and eps, from where an attack went and the numbers that its program holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core import Bound, flat, precise, rounding
from ..core.pixels import by_channel
from ..core.tensors import norms
from ..core.threat import highest
from .space import as_channels
from .trail import Motion

_BOXES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_AT_EDGE = 1e-5  # of the input range
_AT_EPS, _AT_LONGEST, _WHOLE_STEPS = 3e-4, 1e-4, 0.02  # errors, as shares
_NEAR_EPS = 0.9  # a random start comes so near, and so does an L2 step that is then clipped
_ROUNDED, _CROWD = 0.01, 0.2  # so many samples end so near a sphere if they are rounded to 8 bits
_SAME_IN_CHANNELS = 0.99
# Under Linf, at least so many features, and this share of those that moved, go equally far.
_LEVEL_FEATURES, _LEVEL_SHARE = 3, 0.05
_FEW_SAMPLES = 4  # may all go equally far by chance
_LEAST_EPS = 1e-7  # a smaller one guards a division
_LARGEST_WHOLE = 5  # a larger integer is more likely a count than an L2 bound
_OTHER_UNITS = 60  # a number that is so many times what the attack used is no bound of it
_LARGEST_UNMET = 0.5  # of the input range: a larger number is more likely a momentum or an edge
_PATCH_AREA, _PATCH_FILL, _DENSE, _SPARSE = 0.4, 0.4, 0.3, 0.1  # shares of the features


@dataclass(frozen=True)
class Numbers:
    """What the attack's function was `passed`, in order, and all that it `holds` besides."""

    passed: Sequence[float] = ()
    holds: Sequence[float] = ()
    constants: Sequence[float] = ()  # in its code
    tensors: Sequence[Tensor] = ()
    counts: frozenset[float] = field(default_factory=frozenset)  # those that are integers


@dataclass(frozen=True)
class Ball:
    """It is `stated` if the program holds its eps, and `met` if it stopped the attack."""

    p: float
    eps: Bound
    stated: bool = False
    met: bool = False

    @property
    def is_minimal(self) -> bool:
        return not isinstance(self.eps, Tensor) and self.eps == math.inf


def box(clean: Tensor, iterate: Tensor) -> tuple[Bound, Bound]:
    """`iterate` has taken a step, so it is clipped if the attack clips."""
    iterate = iterate.where(iterate.isfinite(), clean)
    least, most = float(iterate.min()), float(iterate.max())
    for low, high in _BOXES:
        slack = _AT_EDGE * (high - low)
        holds_data = low - slack <= clean.min() and clean.max() <= high + slack
        clamps = abs(least - low) <= slack and abs(most - high) <= slack
        if holds_data or clamps:
            fills = clean.max() - clean.min() > 0.5 * (high - low)
            if low - slack <= least and most <= high + slack and (clamps or fills):
                return low, high
            break
    if clean.ndim < 3:
        return -math.inf, math.inf
    # Normalised inputs: a channel has an edge where the data and the attack both stop.
    edges, slack = [], _AT_EDGE * float(clean.abs().max())
    for sign in (-1, 1):
        data, reached = (by_channel(sign * each).amax(1) for each in (clean, iterate))
        edge = data.where((reached - data).abs() <= slack, math.inf)
        edges.append(sign * as_channels(edge, clean))
    return edges[0], edges[1]


class Perturbations:
    """Those of an attack's result."""

    def __init__(self, clean: Tensor, points: Tensor, motion: Motion, numbers: Numbers) -> None:
        self._clean, self._motion, self._numbers = clean, motion, numbers
        self._sizes = sizes = precise(points - clean).nan_to_num(0, 0, 0).abs()
        self._noise = 2 * rounding(clean.dtype) * float(clean.abs().max())
        low, high = float(clean.min()), float(clean.max())
        self._span = 1.0 if 0 <= low <= high <= 1 else high - low
        self._extent, self._moved = float(sizes.max()), sizes > self._noise
        self._tops = as_channels(by_channel(sizes).amax(1), sizes)
        self.has_moved, steps = bool(self._moved.any()), 1 / motion.step if motion.step else 1
        is_whole = abs(steps - round(steps)) < _WHOLE_STEPS * steps and motion.step > 0
        # Whether each of its steps went outwards, so that no bound has stopped it.
        self.is_unmet = is_whole and 0 <= motion.steps - round(steps) <= 1

    def reaches(self, ball: Ball) -> bool:
        longest = float(self._lengths(ball.p).max())
        return math.isclose(longest, highest(ball.eps), rel_tol=_AT_EPS)

    def is_lone_on(self, ball: Ball) -> bool:
        """Whether one of many reaches it, as may happen by chance."""
        lengths = self._lengths(ball.p)
        near = int((lengths >= (1 - _ROUNDED) * highest(ball.eps)).sum())
        return ball.p < math.inf and near == 1 and len(lengths) >= _FEW_SAMPLES

    def ball(self, p: float | None = None) -> Ball | None:
        """None if they lie in no ball that shows."""
        if not self.has_moved:
            eps = next((it for it in self._numbers.passed if _LEAST_EPS < it < self._span), None)
            return Ball(p or math.inf, eps, stated=True) if eps else None
        found = self._cube() if p in (None, math.inf) else None
        for norm in (it for it in (2.0, 1.0) if p in (None, it)):
            found = found or self._sphere(norm, p is not None)
        return found

    def minimum_norm(self, p: float | None = None) -> Ball | None:
        """What they are the smallest in, if they are. A patch is not."""
        if self._is_patch():
            return None
        if p is None and self._is_level(
            flat(self._sizes).amax(1).reshape(-1, *[1] * (self._sizes.ndim - 1))
        ):
            p = math.inf if self._extent < _SAME_IN_CHANNELS * self._span else None
        return Ball(p or (1.0 if self._share_moved() < _SPARSE else 2.0), math.inf)

    def _lengths(self, p: float) -> Tensor:
        return norms(flat(self._sizes), p)

    def _share_moved(self) -> float:
        shares = flat(self._moved).float().mean(1)
        return float(shares[shares > 0].mean())

    def _is_level(self, tops: Tensor) -> bool:
        level = int(((self._sizes >= tops - self._noise) & self._moved).sum())
        return level >= max(_LEVEL_FEATURES, _LEVEL_SHARE * int(self._moved.sum()))

    def _is_patch(self) -> bool:
        if self._moved.ndim != 4 or not self._moved.any():
            return False
        pixels = self._moved.any(1)[flat(self._moved).any(1)]
        areas = torch.ones(len(pixels), device=pixels.device)
        for lines in (pixels.any(1), pixels.any(2)):
            areas *= ((lines.cumsum(1) > 0) & (lines.flip(1).cumsum(1) > 0).flip(1)).sum(1)
        is_small = areas.mean() < _PATCH_AREA * pixels[0].numel()
        inner = (self._clean > self._clean.min()) & (self._clean < self._clean.max())
        is_masked = (inner & ~self._moved).sum() > _DENSE * inner.sum()  # and not just clipped
        return bool(is_small and is_masked and pixels.sum() > _PATCH_FILL * areas.sum())

    def _stated(self, length: float) -> float | None:
        """The program's number that equals the length, maybe in an 8-bit image's levels."""
        numbers, error = self._numbers, _AT_EPS + self._noise / length
        known = [*numbers.passed, *numbers.holds, *numbers.constants]
        known += [each / 255 for each in known]
        return next((each for each in known if abs(length / each - 1) <= error), None)

    def _above(self, length: float, share: float, constants: bool = True) -> float | None:
        """The program's smallest number of which the length is this share or more."""
        numbers = self._numbers
        passed = [it for it in numbers.passed if it not in numbers.counts or it <= _LARGEST_WHOLE]
        others = [*numbers.holds, *(numbers.constants if constants else ())]
        for values in (passed, [each for each in others if each not in numbers.counts]):
            if fitting := [
                each for each in values if share * each <= length <= each * (1 + _AT_EPS)
            ]:
                return min(fitting)
        return None

    def _cube(self) -> Ball | None:
        motion, extent, numbers, unmet = self._motion, self._extent, self._numbers, self.is_unmet
        for bound in filter(self._is_reached, numbers.tensors):
            return Ball(math.inf, bound.to(self._clean).expand_as(self._clean), True, not unmet)
        is_level, stated = self._is_level(self._tops), self._stated(extent)
        if extent >= _SAME_IN_CHANNELS * self._span:  # nothing but the box has stopped it
            first = next(iter(numbers.passed), 0)
            covers = (
                is_level and self._share_moved() > _DENSE and first >= _SAME_IN_CHANNELS * extent
            )
            return Ball(math.inf, first, True, True) if covers and first != motion.steps else None
        if not is_level:
            at_top = int((self._sizes >= extent - self._noise).sum())
            if stated and at_top >= _LEVEL_FEATURES:
                return Ball(math.inf, stated, True, True)
            # Without a gradient, an attack stays at its random start, which nearly fills the cube.
            eps = self._above(extent, _NEAR_EPS)
            near_top = flat(self._sizes > _NEAR_EPS * (eps or math.inf)).sum(1).max()
            fills = near_top >= max(_LEVEL_FEATURES, (1 - _NEAR_EPS) / 4 * self._sizes[0].numel())
            if eps and fills:
                return Ball(math.inf, eps, True)
            rounded = int((self._sizes >= max(extent - self._span / 255, _NEAR_EPS * extent)).sum())
            is_cube = rounded > _DENSE * int(self._moved.sum()) > _LEVEL_FEATURES
            return Ball(math.inf, float(f"{extent:.5g}")) if is_cube else None
        if stated:
            return Ball(math.inf, stated, True, not unmet)
        if unmet and self._is_patch():
            return None
        if unmet and motion.steps > 1 and (eps := self._unmet_bound()):
            return Ball(math.inf, eps, True)
        met = not unmet and len(self._clean) >= _FEW_SAMPLES
        if self._tops.min() < _SAME_IN_CHANNELS * extent:
            return Ball(math.inf, self._tops.expand_as(self._clean), met=met)
        return Ball(math.inf, float(f"{extent:.5g}"), met=met)

    def _is_reached(self, eps: Tensor) -> bool:
        try:
            eps = eps.to(self._sizes).expand_as(self._sizes)
        except RuntimeError:
            return False
        at_top = (self._sizes - eps).abs() <= _AT_EPS * eps + self._noise
        inside = (eps > _LEAST_EPS) & (at_top | (self._sizes < eps))
        is_everywhere = inside.all() and by_channel(at_top).any(1).all()
        return bool(is_everywhere) and int(at_top.sum()) >= max(
            _LEVEL_FEATURES, _LEVEL_SHARE * int(self._moved.sum())
        )

    def _unmet_bound(self) -> float | None:
        """Every step went outwards. So the bound is larger, or the attack forgets to project."""
        eps = self._above(self._extent, 1 / _OTHER_UNITS)
        if eps and eps <= _LARGEST_UNMET * self._span:
            return eps
        first = next(iter(self._numbers.passed), 0)
        in_pixels = self._clean.min() >= 0 and self._clean.max() <= 1
        is_passed = (1 + _WHOLE_STEPS) * self._motion.step < first / self._extent < 1
        return first if in_pixels and is_passed else None

    def _sphere(self, p: float, is_given: bool) -> Ball | None:
        lengths = self._lengths(p)
        longest = float(lengths.max())
        at_top = int((lengths >= longest * (1 - _AT_LONGEST)).sum())
        if eps := self._stated(longest):
            return Ball(p, eps, True, True)
        if at_top >= _LEVEL_FEATURES or (at_top == 2 and not self._above(longest, _NEAR_EPS)):
            return Ball(p, float(f"{longest:.5g}"), met=True)
        crowd = int((lengths >= longest * (1 - _ROUNDED)).sum())
        is_rounded = p == 2 and crowd >= max(_LEVEL_FEATURES, _CROWD * len(lengths))
        if is_rounded and (eps := self._above(longest * (1 - _ROUNDED), _NEAR_EPS)):
            return Ball(p, max(eps, float(f"{longest:.5g}")), eps >= longest, True)
        is_crowded = (lengths > _NEAR_EPS * longest).float().mean() > 0.5
        is_clipped = p == 2 and is_crowded and not self._is_patch()
        if is_clipped and (eps := self._above(longest, _NEAR_EPS, len(lengths) >= _FEW_SAMPLES)):
            return Ball(p, eps, True)
        return Ball(p, float(f"{longest:.5g}")) if is_given else None
