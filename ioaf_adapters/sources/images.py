"""Reads image files, and resizes images. Pillow is imported only when there is an image."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import SourceError, explained, imported
from .networks import Resizing

_LARGEST_16_BIT = 2**16 - 1


def pillow(module: str = "Image") -> Any:
    """Return one of Pillow's modules."""
    return imported(f"PIL.{module}", package="pillow", purpose="reading images")


def is_image(value: Any) -> bool:
    """Return whether the value is a Pillow image."""
    return hasattr(value, "getbands")


def read_image(path: Path) -> Any:
    """Return the image in a file, turned as its EXIF tag says."""
    failure = f"the image {path} cannot be read, so mend it or remove it"
    with explained(failure), pillow().open(path) as image:
        image.load()
        return _in_8_bits(pillow("ImageOps").exif_transpose(image))


def _in_8_bits(image: Any) -> Any:
    """Pillow's `convert` would clip deeper values at 255, which leaves a white image."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if values.min() < 0 or values.max() > _LARGEST_16_BIT:
        raise ValueError("its pixels have more than 16 bits")
    return pillow().fromarray(np.round(values / _LARGEST_16_BIT * 255).astype(np.uint8))


def in_mode(image: Any, mode: str) -> Any:
    """Return the image as "RGB" or as "L", which is grey. Transparency is dropped."""
    if image.mode == "P":  # Pillow warns if a palette's transparency is dropped in one step.
        image = image.convert("RGBA")
    return image.convert(mode)


def pixels_of(image: Any) -> Tensor:
    """Return an RGB or grey image as uint8, shape (channels, h, w)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def image_of(pixels: Tensor) -> Any:
    """Return the image with these uint8 pixels, shape (channels, h, w)."""
    return pillow().fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def resizing_to(shorter_side: int | None, crop: int) -> Resizing:
    """Return what torchvision's `Resize(shorter_side)` and `CenterCrop(crop)` would do."""

    def resized(image: Any) -> Tensor:
        if shorter_side:
            size = [int(shorter_side * side / min(image.size)) for side in image.size]
            image = image.resize(size, pillow().Resampling.BILINEAR)
        if min(image.size) < crop:
            raise SourceError(
                f"--crop {crop} is more than an image of {image.height}x{image.width} has: "
                f"give --resize {crop} or more"
            )
        left = round((image.width - crop) / 2)
        top = round((image.height - crop) / 2)
        return pixels_of(image.crop((left, top, left + crop, top + crop)))

    return resized
