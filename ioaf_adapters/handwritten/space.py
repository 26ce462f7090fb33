"""The space that an attack works in, where the model takes normalised inputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import precise
from ..core.pixels import by_channel, range_by_levels

_ROUND_TRIP = 2e-6  # the error of a normalisation and its inverse
_EXACT = 2e-4  # of a channel's deviation
_EXPANDS = 1.5  # a division by the deviation does so at the least
_IDENTITY = 0.02  # a tanh and its inverse shrink the box by less
_ENOUGH = 20_000  # values, to fit a line to
_FEW_FEATURES = 4  # of a channel, which any line may fit


@dataclass(frozen=True)
class Space:
    """The model's input is `scale * point + shift`, reshaped. Both have one value per channel."""

    shape: torch.Size
    model_shape: torch.Size
    scale: Tensor | None = None
    shift: Tensor | None = None
    is_exact: bool = True

    @classmethod
    def of(cls, inputs: Tensor) -> "Space":
        """That of the model itself."""
        return cls(inputs.shape[1:], inputs.shape[1:])

    def to_model(self, points: Tensor) -> Tensor:
        if self.scale is not None and self.shift is not None:
            points = (points.reshape(-1, *self.shape) * self.scale + self.shift).to(points.dtype)
        return points.reshape(-1, *self.model_shape)

    def from_model(self, inputs: Tensor) -> Tensor:
        points = inputs.reshape(-1, *self.shape)
        if self.scale is None or self.shift is None:
            return points
        points = ((points - self.shift) / self.scale).to(points.dtype)
        # Undoing the normalisation must not put a clipped value outside the box.
        return points.round().where((points - points.round()).abs() < _ROUND_TRIP, points)

    @staticmethod
    def confined(clean: Tensor, points: Tensor) -> Tensor:
        """The inputs, clipped if the attack clips them to a box that they do not fit in."""
        is_clamped = points.nan_to_num(0).min() == 0 and points.nan_to_num(0).max() == 1
        return clean.clamp(0, 1) if is_clamped else clean


def as_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (like.ndim - 2))


def fitted(points: Tensor, inputs: Tensor, exact: bool = True) -> Space | None:
    """The normalisation that makes these model inputs of these points, if there is one."""
    if points.numel() != inputs.numel():
        return None
    plain = Space(points.shape[1:], inputs.shape[1:])
    some = slice(math.ceil(_ENOUGH / points[0].numel()))
    source, image = (by_channel(precise(it.reshape(points.shape)[some])) for it in (points, inputs))
    (deviation, centre), (spread, middle) = (
        torch.std_mean(it, 1, keepdim=True) for it in (source, image)
    )
    scale = (
        ((source - centre) * (image - middle)).sum(1, True) / (source.shape[1] - 1) / deviation**2
    )
    shift = middle - scale * centre
    if source.shape[1] <= _FEW_FEATURES or not (scale > 0).all() or not scale.isfinite().all():
        return None
    if exact and ((scale * source + shift - image).abs() > _EXACT * spread).any():
        return None
    if not exact and not ((scale > _EXPANDS).all() or (scale < _IDENTITY).all()):
        return None  # noise or a blur explains as much
    if ((scale - 1).abs() < _IDENTITY).all() and (shift.abs() < _IDENTITY * spread).all():
        return plain
    scale, shift = as_channels(scale, points), as_channels(shift, points)
    return Space(plain.shape, plain.model_shape, scale, shift, exact)


def of_pixels(clean: Tensor, points: Tensor) -> Space | None:
    """For normalised inputs: from the levels of an 8-bit image, or else from where points end."""
    if clean.min() >= 0 and clean.max() <= 1:
        return None
    scales, shifts = [], []
    for data, moved in zip(*(by_channel(precise(it)) for it in (clean, points)), strict=True):
        low, high = float(moved.min()), float(moved.max())
        scale = range_by_levels(data) or max(high, float(data.max())) - min(low, float(data.min()))
        is_top = high == float(data.max()) and low != float(data.min())
        scales.append(scale)
        shifts.append(high - scale if is_top else min(low, float(data.min())))
    if not all(each > 0 for each in scales):
        return None
    scale_of, shift_of = (
        as_channels(torch.tensor(each, device=clean.device), clean) for each in (scales, shifts)
    )
    return Space(clean.shape[1:], clean.shape[1:], scale_of, shift_of)
