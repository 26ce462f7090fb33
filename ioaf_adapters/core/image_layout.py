"""Tells from the shape of a batch of images at which end their channels are.

PyTorch has them first, as in (n, 3, 32, 32), and TensorFlow and JAX usually last. A shape shows
this if the axis at one end has one, three or four colours, and the two other axes can be the sides
of a picture. Our attacks that work on windows and patches see every image with its channels first.
"""

from collections.abc import Sequence

from torch import Tensor

_COLOURS = (1, 3, 4)
_SHORTEST_SIDE = 8
_WIDEST_ASPECT = 4  # Longer shapes are signals, such as (electrodes, time, 1), and no pictures.


def has_channels_first(shape: Sequence[int]) -> bool:
    """Return whether this is surely the shape of pictures as (n, channels, height, width)."""
    return len(shape) == 4 and _is_picture(shape[1], shape[2:])


def has_channels_last(shape: Sequence[int]) -> bool:
    """Return whether this is surely the shape of pictures as (n, height, width, channels)."""
    return len(shape) == 4 and _is_picture(shape[3], shape[1:3])


def _is_picture(channels: int, sides: Sequence[int]) -> bool:
    shorter, longer = sorted(sides)
    return channels in _COLOURS and shorter >= _SHORTEST_SIDE and longer <= _WIDEST_ASPECT * shorter


def with_channels_first(batch: Tensor) -> Tensor:
    """Return a view of the batch. Its shape is another only if its channels were last."""
    return batch.movedim(3, 1) if has_channels_last(batch.shape) else batch


def in_layout_of(batch: Tensor, values: Tensor) -> Tensor:
    """Undo `with_channels_first(batch)` on values that were computed from its result."""
    return values.movedim(1, 3) if has_channels_last(batch.shape) else values
