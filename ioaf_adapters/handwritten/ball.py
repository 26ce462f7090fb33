"""Finds the ball of a hand-written attack whose projection we did not see, and its inputs' box.

The *ball* is the norm and the eps that bound a perturbation, and the *box* is the range of valid
inputs. A ball counts only if the attack's results lie exactly on its surface, and the program holds
its radius as a number. Either alone is often so by chance. `threat_model` tries this last, after
what the user has stated and what the program's own projection shows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .._interruptions import raise_if_interruption
from ..core import Bound, flat, precise, rounding
from ..core.pixels import as_channels, by_channel
from ..core.tensors import extremes, norms

_BOXES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))  # These are the usual input ranges.
_AT_EDGE = 1e-4  # A value is at the box's edge within this share of its width.
_AT_EPS = 3e-4  # A length is eps within this share, if several samples have it.
_AT_EPS_ALONE = 2e-5  # One sample comes near some number by chance, so it must come nearer.
_LEVEL_FEATURES = 3  # Under Linf, at least so many features go equally far.
_WHOLE_RANGE = 0.99  # Nothing but the box has stopped a change of this share of the input range.


@dataclass(frozen=True)
class HeldNumbers:
    """Holds the numbers in the program's variables and code, any of which may be its eps.

    `integers` are those `values` that are plain ints. `tensors` may hold an eps for each channel or
    sample.
    """

    values: Sequence[float] = ()
    integers: frozenset[float] = frozenset()
    tensors: Sequence[Tensor] = ()

    def equal_to(self, length: float, error: float = _AT_EPS) -> float | None:
        """Return the number that equals this length, maybe after dividing it by 255."""
        values = [*self.values, *(value / 255 for value in self.values)]
        return next((value for value in values if abs(length - value) <= error * length), None)


@dataclass(frozen=True)
class Ball:
    """Bounds a perturbation by `eps` in norm `p`. `source` says how we know that.

    An infinite eps stands for an attack that seeks the smallest perturbation.
    """

    p: float
    eps: Bound
    source: Literal["stated", "projection", "number"]

    @property
    def is_minimal(self) -> bool:
        return not isinstance(self.eps, Tensor) and self.eps == math.inf


def box(clean: Tensor, iterate: Tensor) -> tuple[Bound, Bound]:
    """Return the lowest and highest valid input, from where an `iterate` of the attack stops.

    That is one of the usual ranges, or else an edge for each channel. An unknown edge is infinite.
    """
    least, most = extremes(iterate)
    if not math.isfinite(most - least):
        iterate = iterate.where(iterate.isfinite(), clean)
        least, most = extremes(iterate)
    least_clean, most_clean = extremes(clean)
    for low, high in _BOXES:
        slack = _AT_EDGE * (high - low)
        holds_data = low - slack <= least_clean and most_clean <= high + slack
        clamps = abs(least - low) <= slack and abs(most - high) <= slack
        if holds_data or clamps:
            fills = most_clean - least_clean > 0.5 * (high - low)
            if low - slack <= least and most <= high + slack and (clamps or fills):
                return low, high
            break
    if clean.ndim < 3:
        return -math.inf, math.inf
    return _channel_edges(clean, iterate, sign=-1), _channel_edges(clean, iterate, sign=1)


def _channel_edges(clean: Tensor, iterate: Tensor, sign: int) -> Tensor:
    """Return each channel's lower edge if `sign` is -1, or its upper edge if that is 1.

    With normalised inputs, a channel has an edge where the data and the attack both stop.
    """
    slack = _AT_EDGE * float(clean.abs().max())
    data_extreme = by_channel(sign * clean).amax(1)
    attack_extreme = by_channel(sign * iterate).amax(1)
    edge = data_extreme.where((attack_extreme - data_extreme).abs() <= slack, math.inf)
    return sign * as_channels(edge, clean)


def ball_reached(
    clean: Tensor,
    points: Tensor,
    unclipped: Sequence[Tensor],
    numbers: HeldNumbers,
    p: float | None,
) -> Ball | None:
    """Return the ball that the points lie on, in norm `p` if that is stated.

    Clipping to the box takes a point off its sphere, so `unclipped` perturbations count too.
    """
    sizes = precise(points - clean).nan_to_num(0, 0, 0).abs()
    noise = 2 * rounding(clean.dtype) * float(clean.abs().max())
    if sizes.max() <= noise:
        return None
    if p in (None, math.inf):
        ball = _cube(clean, sizes, noise, numbers)
        if ball:
            return ball
    for norm in (2.0, 1.0):
        if p not in (None, norm):
            continue
        for change in (sizes, *unclipped):
            ball = _sphere(change.abs(), norm, noise, numbers)
            if ball:
                return ball
    return None


def _cube(clean: Tensor, sizes: Tensor, noise: float, numbers: HeldNumbers) -> Ball | None:
    """Return the Linf ball that several of these absolute changes reach, if its eps is held."""
    for tensor in numbers.tensors:
        if clean.ndim > 2 and tensor.numel() >= clean[0].numel():
            continue  # It is an image, and no eps for each channel or sample.
        try:
            radii = tensor.to(sizes).expand_as(sizes)
        except RuntimeError as error:
            raise_if_interruption(error)
            continue
        at_top = (sizes - radii).abs() <= _AT_EPS * radii + noise
        is_inside = (radii > noise) & (at_top | (sizes < radii))
        if is_inside.all() and by_channel(at_top).any(1).all() and at_top.sum() >= _LEVEL_FEATURES:
            return Ball(math.inf, radii.to(clean), "number")
    extent = float(sizes.max())
    span = float(clean.max() - clean.min())
    if extent >= _WHOLE_RANGE * span or (sizes >= extent - noise).sum() < _LEVEL_FEATURES:
        return None
    eps = numbers.equal_to(extent, _AT_EPS + noise / extent)
    return Ball(math.inf, eps, "number") if eps else None


def _sphere(sizes: Tensor, p: float, noise: float, numbers: HeldNumbers) -> Ball | None:
    """Return the ball in norm `p` that the longest perturbation reaches, if its eps is held."""
    lengths = norms(flat(sizes), p)
    longest = float(lengths.max())
    is_shared = (lengths >= longest * (1 - _AT_EPS)).sum() > 1
    tolerance = _AT_EPS if is_shared else _AT_EPS_ALONE
    eps = numbers.equal_to(longest, tolerance)
    # The length of k whole steps, or of k flipped pixels, is a round number by itself.
    steps = flat(sizes)[lengths.argmax()]
    is_counted = len((steps[steps > noise] / longest).round(decimals=4).unique()) == 1
    if not eps or is_counted or (p == 1 and eps in numbers.integers and not is_shared):
        return None
    return Ball(p, eps, "number")
