"""Relates the units that an attack works in to the normalised inputs that its model takes.

Many programs step in pixels, and call `model(normalise(x + delta))`. We observe only the model's
inputs, but eps is meant in pixels. An `InputSpace` converts between the two. `fitted` finds one
from the same points in both units, and `of_pixels` guesses one from the model's inputs alone.

A normalisation is a rising line for each channel, fitted by least squares. If the inputs are noisy,
only a scale far from 1 counts, since noise or a blur explains the others as well.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import precise
from ..core.pixels import as_channels, by_channel, range_by_levels
from ..core.tensors import extremes, first_rows, in_rows_of

_ROUND_TRIP = 2e-6  # A normalisation and its inverse err by this much.
_EXACT = 2e-4  # An exact fit errs by at most this share of a channel's deviation.
_EXPANDS = 1.5  # Dividing pixels by their deviation scales them by at least this much.
_NEGLIGIBLE = 0.02  # A tanh and its inverse scale and shift the inputs by less than this.
_FITTED_VALUES = 20_000  # A line is fitted to about this many values.
_FEW_VALUES = 4  # A line may fit a channel with so few values by chance.


@dataclass(frozen=True)
class InputSpace:
    """Says that the model's input is `scale * point + shift`, reshaped to `model_shape`.

    `scale` and `shift` have one value for each channel, or are None if nothing is normalised. The
    shapes are those of one sample. A space that was fitted to noisy inputs is not exact.
    """

    shape: torch.Size
    model_shape: torch.Size
    scale: Tensor | None = None
    shift: Tensor | None = None
    is_exact: bool = True

    @classmethod
    def of(cls, inputs: Tensor) -> "InputSpace":
        """Return the model's own space, in which points are passed unchanged."""
        return cls(inputs.shape[1:], inputs.shape[1:])

    def to_model(self, points: Tensor) -> Tensor:
        """Return the model's inputs for these points of the attack."""
        if self.scale is not None and self.shift is not None:
            points = (in_rows_of(points, self.shape) * self.scale + self.shift).to(points.dtype)
        return in_rows_of(points, self.model_shape)

    def from_model(self, inputs: Tensor) -> Tensor:
        """Return the attack's points for these inputs of the model."""
        points = in_rows_of(inputs, self.shape)
        if self.scale is None or self.shift is None:
            return points
        points = ((points - self.shift) / self.scale).to(points.dtype)
        # Undoing the normalisation must not put a clipped value outside the box.
        return points.round().where((points - points.round()).abs() < _ROUND_TRIP, points)

    @staticmethod
    def confined(clean: Tensor, points: Tensor) -> Tensor:
        """Return the clean inputs, clipped to [0, 1] if the attack has clipped its points so."""
        is_clamped = extremes(points.nan_to_num(0)) == (0, 1)
        return clean.clamp(0, 1) if is_clamped else clean


def fitted(points: Tensor, inputs: Tensor, exact: bool = True) -> InputSpace | None:
    """Return the normalisation that turns the points into these model inputs, if there is one.

    Unless it must be `exact`, the inputs may also be perturbed or noisy.
    """
    if points.numel() != inputs.numel():
        return None
    rows = math.ceil(_FITTED_VALUES / points.shape[1:].numel())
    x = by_channel(precise(first_rows(points, rows)))
    y = by_channel(precise(first_rows(in_rows_of(inputs, points.shape[1:]), rows)))
    if x.shape[1] <= _FEW_VALUES:
        return None
    x_std, x_mean = torch.std_mean(x, 1, keepdim=True)
    y_std, y_mean = torch.std_mean(y, 1, keepdim=True)
    scale = ((x - x_mean) * (y - y_mean)).sum(1, keepdim=True) / (x.shape[1] - 1) / x_std**2
    scales = [value for (value,) in scale.tolist()]
    if not all(0 < value < math.inf for value in scales):
        return None
    if not exact and min(scales) <= _EXPANDS and max(scales) >= _NEGLIGIBLE:
        return None
    shift = y_mean - scale * x_mean
    if exact and ((scale * x + shift - y).abs_() > _EXACT * y_std).any():
        return None
    shapes = points.shape[1:], inputs.shape[1:]
    keeps_scale = all(abs(value - 1) < _NEGLIGIBLE for value in scales)
    if keeps_scale and (shift.abs() < _NEGLIGIBLE * y_std).all():
        return InputSpace(*shapes)
    return InputSpace(
        *shapes, as_channels(scale, points), as_channels(shift, points), is_exact=exact
    )


def of_pixels(clean: Tensor, points: Tensor) -> InputSpace | None:
    """Guess how inputs were normalised, from their 8-bit levels or from where the points end."""
    if clean.min() >= 0 and clean.max() <= 1:
        return None
    scales = []
    shifts = []
    for data, moved in zip(by_channel(precise(clean)), by_channel(precise(points)), strict=True):
        low = float(moved.min())
        high = float(moved.max())
        black = min(low, float(data.min()))
        scale = range_by_levels(data) or max(high, float(data.max())) - black
        if not scale > 0:
            return None
        is_clipped_at_top_only = high == float(data.max()) and low != float(data.min())
        scales.append(scale)
        if is_clipped_at_top_only:
            black = high - scale
        shifts.append(black)
    lines = torch.tensor([scales, shifts], device=clean.device)
    shape = clean.shape[1:]
    return InputSpace(shape, shape, as_channels(lines[0], clean), as_channels(lines[1], clean))
