"""Uses the 256 levels of an 8-bit image to learn about inputs that may have been normalised.

Normalising an image shifts and scales each channel, but its values still lie on an even grid. The
spacing of that grid tells how far black is from white, and so what an eps means in pixels.
"""

import numpy as np
import torch
from torch import Tensor

from .tensors import on_host

LEVELS = 255

_OFF_LEVEL = 0.02  # A value may miss its level by this share of the spacing.
_WIDEST_GAP = 3  # The two closest values may be so many levels apart.
_FEW_LEVELS = 4  # Any grid may fit so few values.
_ROUND_TRIP = 1e-3  # A normalisation and its inverse err by this share of a level.


def by_channel(values: Tensor) -> Tensor:
    """Return a batch in the shape (channels, the rest). Only images have several channels."""
    if values.ndim > 3:
        return values.transpose(0, 1).flatten(1)
    return values.reshape(1, -1)


def as_channels(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts against the batch `like`."""
    return values.reshape(1, -1, *[1] * (like.ndim - 2))


def range_by_levels(values: Tensor) -> float | None:
    """Return the distance from black to white, if these are one channel's values of 8-bit images.

    The values need not include black or white.
    """
    distinct = values.unique()
    if not _FEW_LEVELS < len(distinct) <= LEVELS + 1:
        return None
    width = float(distinct[-1] - distinct[0])
    smallest_gap = float(distinct.diff().min())
    for levels_in_gap in range(1, _WIDEST_GAP + 1):
        levels_in_width = round(levels_in_gap * width / smallest_gap)
        levels = (distinct - distinct[0]) * levels_in_width / width
        if levels_in_width <= LEVELS and (levels - levels.round()).abs().max() < _OFF_LEVEL:
            return LEVELS * width / levels_in_width
    return None


def on_levels(inputs: Tensor) -> Tensor:
    """Return the inputs, with each 8-bit image in [0, 1] exactly as a data loader would give it.

    That removes the rounding of a normalisation and its inverse. Other rows stay as they are.
    """
    if inputs.dtype not in (torch.float32, torch.float64) or inputs.ndim < 3:
        return inputs
    values = on_host(inputs.detach())
    with np.errstate(all="ignore"):  # A row that is not finite is no image.
        scaled = values * LEVELS
        levels = np.abs(scaled.round())
        errors = np.abs(scaled - levels).reshape(len(values), -1).max(1)
    levels /= LEVELS
    is_other = ~(errors < _ROUND_TRIP)
    levels[is_other] = values[is_other]
    return torch.from_numpy(levels)
