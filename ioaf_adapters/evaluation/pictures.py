"""Makes the small PNG pictures of a sample that a report can show.

`samples.py` keeps them for a few samples, if the user asks for pictures. Pillow is no dependency of
ours, and little of it would be needed, so this module writes the PNG format itself.
"""

import base64
import struct
import zlib

import torch
from torch import Tensor
from torch.nn import functional

from ..core import Threat

_LARGEST_SIDE = 64  # A larger image is shrunk to this many pixels.
_SMALLEST_SIDE = 4  # An input with a shorter side is not taken for an image.
_TINY = 1e-30  # This keeps a flat image from being divided by zero.

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH = 8
_PNG_COLOUR_TYPES = {1: 0, 3: 2}  # One channel is grey, and three are RGB.


def pictures_of(clean: Tensor, point: Tensor, threat: Threat) -> tuple[str, str, str] | None:
    """Return pictures of one clean input, of its adversarial point and of their difference.

    Each is a PNG in base64, and the difference is stretched to full contrast. The result is None if
    the input is no image.
    """
    pair = torch.stack([clean, point]).float().nan_to_num(0, 0, 0).cpu()
    if pair.ndim != 4:
        return None
    if pair.shape[1] not in _PNG_COLOUR_TYPES:  # The channels may come last.
        pair = pair.permute(0, 3, 1, 2)
    if pair.shape[1] not in _PNG_COLOUR_TYPES or min(pair.shape[2:]) < _SMALLEST_SIDE:
        return None

    black = pair.min()
    white = pair.max()
    if threat.boxed and isinstance(threat.low, float) and isinstance(threat.high, float):
        black = black.clamp(max=threat.low)
        white = white.clamp(min=threat.high)
    clean_image, point_image = (pair - black) / (white - black).clamp(min=_TINY)

    change = pair[1] - pair[0]
    change_image = 0.5 + change / (2 * change.abs().max() + _TINY)
    return _png(clean_image), _png(point_image), _png(change_image)


def _png(image: Tensor) -> str:
    """Encode an image in [0, 1], of shape (channels, height, width)."""
    image = _shrunk(image)
    channels, height, width = image.shape
    levels = (image * 255).round().clamp(0, 255).byte()
    lines = levels.permute(1, 2, 0).reshape(height, -1)
    lines = functional.pad(lines, (1, 0))  # A zero at the start of a line says: not filtered.

    # The three zeros choose the standard compression, the standard filters and no interlacing.
    colour_type = _PNG_COLOUR_TYPES[channels]
    header = struct.pack(">IIBBBBB", width, height, _PNG_BIT_DEPTH, colour_type, 0, 0, 0)
    content = (
        _PNG_SIGNATURE
        + _png_chunk(b"IHDR", header)
        + _png_chunk(b"IDAT", zlib.compress(lines.numpy().tobytes()))
        + _png_chunk(b"IEND", b"")
    )
    return base64.b64encode(content).decode()


def _shrunk(image: Tensor) -> Tensor:
    factor = max(image.shape[1:]) / _LARGEST_SIDE
    if factor <= 1:
        return image
    size = [max(1, round(side / factor)) for side in image.shape[1:]]
    return functional.interpolate(image[None], size, mode="area")[0]


def _png_chunk(name: bytes, data: bytes) -> bytes:
    length = struct.pack(">I", len(data))
    checksum = struct.pack(">I", zlib.crc32(name + data))
    return length + name + data + checksum
