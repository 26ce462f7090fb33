"""Finds an eps that was meant for pixels in [0, 1], and is applied in other units.

The values of 8-bit images lie on an even grid, whatever their normalisation. From its spacing we
get each channel's range from black to white, and so the radius that eps has in pixels. We look for
three mistakes:

- The library was told that the inputs are normalised, and they are plain images.
- The box and eps are for values up to 255, and the inputs lie in [0, 1].
- The inputs are normalised, and eps was not converted. We believe that if eps is a round number,
  such as 8/255, and the radius in pixels is not.

Where the inputs show no grid, the finding is a suspicion, and the evaluation is not checked.
"""

import math

from torch import Tensor

from ..core import precise
from ..core.pixels import LEVELS, by_channel, range_by_levels
from ..recording import Call
from ..reporting import Finding, Verdict

CODE = "normalised-units"

_EXAMINED_VALUES = 200_000
_EXACT = 1e-3  # An eps that was computed has at most this relative error.
_NEARLY = 0.01  # An eps that a person rounded has at most this one.
_WIDE_BOX = 1.05  # A box is too wide beyond so many times the range from black to white.
_DECIMAL_LEVELS = 51  # So many levels are 0.2, whose multiples are no sign of pixels.
_USUAL_RADII = (1, 2, 4, 8, 16, 32)  # These are in levels.
# The standard deviation of normalised images lies between these two.
_LEAST_DEVIATION = 0.5
_MOST_DEVIATION = 1.6
_CURE = "Attack images in [0, 1], and normalise inside the model."


def finding(call: Call, returned: Tensor) -> Finding | None:
    """Return a finding if the eps of a call that `returned` these points is in the wrong units."""
    threat = call.threat
    clean = threat.clean
    is_radius = call.has_ball and threat.p > 0 and not isinstance(threat.eps, Tensor)
    if not is_radius or not 0 < threat.largest_eps < math.inf or threat.is_manipulated:
        return None
    are_images = clean.ndim == 4 and (clean.shape[1] in (1, 3) or clean.shape[3] in (1, 3))
    if not are_images:
        return None
    examined = slice(math.ceil(_EXAMINED_VALUES / clean[0].numel()))
    if call.to_user and call.stage is None:
        return _wrongly_declared(call, precise(clean[examined]))
    values = _channels(clean[examined])
    if 0 <= values.min() <= values.max() <= 1:
        return _eps_in_levels(call, values)
    if values.min() < 0:
        return _eps_not_converted(call, values, _channels(returned.to(clean)[examined]))
    return None


def _channels(images: Tensor) -> Tensor:
    """Return the values in the shape (channels, the rest), wherever their channel axis is."""
    if images.shape[1] not in (1, 3):
        images = images.movedim(3, 1)
    return by_channel(precise(images))


def _ranges(channels: Tensor) -> list[float] | None:
    """Return each channel's range from black to white, or None unless all show their levels."""
    ranges = []
    for values in channels:
        channel_range = range_by_levels(values)
        if channel_range is None:
            return None
        ranges.append(channel_range)
    return ranges


def _is_close(value: float, wanted: float, error: float = _EXACT) -> bool:
    return math.isclose(value, wanted, rel_tol=error)


def _are_all_one(values: list[float]) -> bool:
    return all(_is_close(value, 1, _NEARLY) for value in values)


def _is_in_255ths(eps: float) -> bool:
    levels = round(eps * LEVELS)
    return _is_close(eps * LEVELS, levels) and levels % _DECIMAL_LEVELS > 0


def _is_round(eps: float) -> bool:
    """Return whether people would type this number: in 255ths, or with two digits."""
    return _is_in_255ths(eps) or _is_close(eps, float(f"{eps:.2g}"), _EXACT / 10)


def _is_usual(radius: float) -> bool:
    return any(_is_close(radius * LEVELS, levels, _NEARLY) for levels in _USUAL_RADII)


def _in_pixels(radii: list[float]) -> str:
    """Word the radii that the channels have on images in [0, 1]."""
    low = f"{min(radii) * LEVELS:.3g}"
    high = f"{max(radii) * LEVELS:.3g}"
    if low != high:
        return f"{low}/255 to {high}/255, by channel"
    return f"{radii[0]:.3g}, or {low}/255"


def _wrongly_declared(call: Call, clean: Tensor) -> Finding | None:
    """The library has undone a normalisation, and `clean` are its inputs after that."""
    values = _channels(call.as_given(clean))
    black = call.as_given(clean[:1] * 0)
    white = call.as_given(clean[:1] * 0 + 1)
    scales = _channels(white - black)[:, 0].tolist()
    if _are_all_one(scales):
        return None
    if not -_EXACT <= values.min() <= values.max() <= 1 + _EXACT:
        return None
    ranges = _ranges(values)
    if ranges and not _are_all_one(ranges):
        return None
    eps = call.threat.largest_eps
    radii = [eps * scale for scale in scales]
    message = (
        "The attack was told that its inputs are normalised, and they lie in [0, 1], as plain "
        f"images do. On them eps={eps:.4g} is a radius of {_in_pixels(radii)}. Pass normalised "
        "inputs, or declare no normalisation."
    )
    effect: Verdict = "invalid" if ranges else "not_checked"
    return Finding(CODE, message, effect)


def _eps_in_levels(call: Call, values: Tensor) -> Finding | None:
    threat = call.threat
    eps = threat.largest_eps
    _, box_top = threat.edges
    if not _is_close(box_top, LEVELS) or eps < threat.corner:  # That is less than one level each.
        return None
    ranges = _ranges(values)
    if not ranges or not _are_all_one(ranges):
        return None
    message = (
        f"The box is for images from 0 to 255, and the inputs are images in [0, 1]. On them "
        f"eps={eps:.4g} is a radius of {eps * LEVELS:.4g}/255. Divide eps and the box by 255."
    )
    return Finding(CODE, message, "invalid")


def _eps_not_converted(call: Call, values: Tensor, returned_values: Tensor) -> Finding | None:
    threat = call.threat
    eps = threat.largest_eps
    if not _is_round(eps):
        return None
    ranges = _ranges(values)
    if ranges is None:
        return _seems_not_converted(eps, values)
    radii = [eps / channel_range for channel_range in ranges]
    is_converted = all(map(_is_round, radii))
    if not _is_in_255ths(eps) and any(map(_is_usual, radii)):
        is_converted = True
    is_box_wide = threat.span > _WIDE_BOX * max(ranges) or not threat.boxed
    if _are_all_one(ranges) or (is_converted and not is_box_wide):
        return None

    leaves_range = is_box_wide and _exceed_ranges(returned_values, ranges)
    effect: Verdict | None = None
    if not is_converted and (_is_in_255ths(eps) or (leaves_range and threat.boxed)):
        effect = "invalid"
    elif not is_converted and is_box_wide:
        effect = "not_checked"
    message = (
        f"The inputs are normalised images, so eps={eps:.4g} is a radius in pixels of "
        f"{_in_pixels(radii)}"
    )
    if leaves_range:
        message += ", and the results go beyond black and white"
    return Finding(CODE, f"{message}. {_CURE}", effect)


def _exceed_ranges(channels: Tensor, ranges: list[float]) -> bool:
    """Return whether any channel's values spread further than from black to white."""
    channels = channels.nan_to_num(0, 0, 0)
    spreads = channels.amax(1) - channels.amin(1)
    pairs = zip(spreads, ranges, strict=True)
    return any(spread > (1 + _EXACT) * channel_range for spread, channel_range in pairs)


def _seems_not_converted(eps: float, values: Tensor) -> Finding | None:
    """Without levels, only the inputs' mean and deviation suggest that they are normalised."""
    is_standardised = _LEAST_DEVIATION < values.std() < _MOST_DEVIATION and values.mean().abs() < 1
    if not is_standardised or not _is_in_255ths(eps):
        return None
    message = (
        f"The inputs seem normalised, and eps={eps * LEVELS:.0f}/255 is applied to them as "
        f"they are, so the radius in pixels is smaller by their deviation. {_CURE}"
    )
    return Finding(CODE, message, "not_checked")
