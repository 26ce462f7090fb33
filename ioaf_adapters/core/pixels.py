"""What the 256 levels of an 8-bit image tell about inputs that may have been normalised."""

import torch
from torch import Tensor

LEVELS = 255

_OFF_LEVEL, _WIDEST_GAP = 0.02, 3  # the gap is that of the two closest levels
_FEW_LEVELS = 4  # which any grid may fit
_ROUND_TRIP = 1e-3  # of a level: the error of a normalisation and its inverse


def by_channel(values: Tensor) -> Tensor:
    """Shape (channels, the rest). Only images have more than one."""
    return values.transpose(0, 1).flatten(1) if values.ndim > 3 else values.reshape(1, -1)


def as_channels(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts against the batch `like`."""
    return values.reshape(1, -1, *[1] * (like.ndim - 2))


def range_by_levels(values: Tensor) -> float | None:
    """From black to white, if these are one channel's values of 8-bit images."""
    levels = values.unique()
    if not _FEW_LEVELS < len(levels) <= LEVELS + 1:
        return None
    width = float(levels[-1] - levels[0])
    for gap in range(1, _WIDEST_GAP + 1):
        count = round(gap * width / float(levels.diff().min()))
        places = (levels - levels[0]) * count / width
        if count <= LEVELS and (places - places.round()).abs().max() < _OFF_LEVEL:
            return LEVELS * width / count
    return None


def on_levels(inputs: Tensor) -> Tensor:
    """Each row that is an 8-bit image in [0, 1] but for rounding, exactly as a loader gives it."""
    if inputs.dtype not in (torch.float32, torch.float64) or inputs.ndim < 3:
        return inputs
    levels = (scaled := inputs.cpu() * LEVELS).round().abs()
    is_image = scaled.sub_(levels).abs_().flatten(1).amax(1) < _ROUND_TRIP
    exact = levels.div_(LEVELS)
    return (
        exact
        if is_image.all()
        else exact.where(is_image.reshape(-1, *[1] * (inputs.ndim - 1)), inputs.cpu())
    )
