"""This module says how far a pixel accuracy might move on other images.

The pixels of one image are far from independent, so Wilson's interval does not apply. The images
are the independent draws, and the pixel accuracy is a ratio of two sums over them: the right pixels
and the counted ones. We use the usual variance of such a ratio estimator, with Student's t.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from .chance import SHARE_ROUNDING, Z_OF_95
from .data import PIXELS, Records

# These are the 97.5% quantiles of Student's t, for 1 to 4 degrees of freedom.
_FIRST_QUANTILES = (12.706, 4.303, 3.182, 2.776)


def half_width(records: Records, shares: Sequence[Any]) -> float:
    """Return half the width of the 95% interval of the shares' pixel-weighted mean.

    `shares` has a value for each row, or None to leave the row out. The repeats of an image count
    as one draw. With fewer than two images, the width is infinite.
    """
    pixels: Any = records[PIXELS]
    counted_by_image: defaultdict[Hashable, float] = defaultdict(float)
    right_by_image: defaultdict[Hashable, float] = defaultdict(float)
    for image, share, count in zip(records["id"], shares, pixels, strict=True):
        if count and share is not None:
            counted_by_image[image] += count
            right_by_image[image] += share * count
    images = len(counted_by_image)
    if images < 2:
        return math.inf
    total = sum(counted_by_image.values())
    mean = sum(right_by_image.values()) / total
    residuals = [right_by_image[image] - mean * count for image, count in counted_by_image.items()]
    standard_error = math.sqrt(images / (images - 1)) * math.hypot(*residuals) / total
    return _quantile_of_t(images - 1) * standard_error


def around(mean: float, records: Records, shares: Sequence[Any]) -> list[float]:
    """Return the two ends of the 95% interval of `mean`, which is that of these shares."""
    half = half_width(records, shares)
    if half < SHARE_ROUNDING:  # All images agree, and yet so large a share of others may not.
        unseen = 1 - 0.025 ** (1 / len(set(records["id"])))
        return [mean - unseen * mean, mean + unseen * (1 - mean)]
    return [max(0.0, mean - half), min(1.0, mean + half)]


def _quantile_of_t(degrees: int) -> float:
    if degrees <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[degrees - 1]
    # These are the first terms of its series in 1 / degrees.
    return Z_OF_95 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3
