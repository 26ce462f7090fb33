"""An eps that was meant for pixels, and is applied in other units."""

import math

from torch import Tensor

from ..core import precise
from ..core.pixels import LEVELS, by_channel, range_by_levels
from ..recording import Call
from ..reporting import Finding, Verdict

CODE = "normalised-units"

_VALUES = 200_000  # in which levels are looked for
_EXACT, _NEARLY = 1e-3, 0.01  # relative errors: of a computed eps, and of one that was rounded
_WIDE = 1.05  # times the range from black to white, for a box
_DECIMAL = 51  # so many levels are 0.2, which is no sign of pixels
_STANDARD = 0.5, 1.6  # the deviation of normalised images
_INSIDE = "Attack images in [0, 1], and normalise inside the model."


def finding(call: Call, returned: Tensor) -> Finding | None:
    threat, clean = call.threat, call.threat.clean
    is_radius = call.has_ball and threat.p > 0 and not isinstance(threat.eps, Tensor)
    if not is_radius or not 0 < threat.largest_eps < math.inf or threat.is_manipulated:
        return None
    if clean.ndim != 4 or not {clean.shape[1], clean.shape[3]} & {1, 3}:
        return None
    some = slice(math.ceil(_VALUES / clean[0].numel()))
    if call.to_user and call.stage is None:
        return _declared(call, precise(clean[some]))
    values, moved = (_channels(each[some]) for each in (clean, returned.to(clean)))
    if 0 <= values.min() <= values.max() <= 1:
        return _in_levels(call, values)
    return _normalised(call, values, moved) if values.min() < 0 else None


def _channels(images: Tensor) -> Tensor:
    return by_channel(precise(images if images.shape[1] in (1, 3) else images.movedim(3, 1)))


def _ranges(values: Tensor) -> list[float] | None:
    """Each channel's, from black to white."""
    found = [range_by_levels(each) for each in values]
    return None if None in found else [each for each in found if each]


def _is(value: float, wanted: float, error: float = _EXACT) -> bool:
    return math.isclose(value, wanted, rel_tol=error)


def _in_255ths(eps: float) -> bool:
    return _is(eps * LEVELS, levels := round(eps * LEVELS)) and levels % _DECIMAL > 0


def _is_round(eps: float) -> bool:
    """As people type it."""
    return _in_255ths(eps) or _is(eps, float(f"{eps:.2g}"), _EXACT / 10)


def _in_pixels(radii: list[float]) -> str:
    low, high = (f"{each * LEVELS:.3g}" for each in (min(radii), max(radii)))
    if low != high:
        return f"{low}/255 to {high}/255, by channel"
    return f"{radii[0]:.3g}, or {low}/255"


def _declared(call: Call, clean: Tensor) -> Finding | None:
    """The library has undone a normalisation, and these are its inputs after that."""
    given, black, white = map(call.as_given, (clean, clean[:1] * 0, clean[:1] * 0 + 1))
    scales, values = _channels(white - black)[:, 0].tolist(), _channels(given)
    if all(_is(each, 1, _NEARLY) for each in scales):
        return None
    if not -_EXACT <= values.min() <= values.max() <= 1 + _EXACT:
        return None
    ranges, eps = _ranges(values), call.threat.largest_eps
    if ranges and not all(_is(each, 1, _NEARLY) for each in ranges):
        return None
    message = (
        "The attack was told that its inputs are normalised, and they lie in [0, 1], as plain "
        f"images do. On them eps={eps:.4g} is a radius of "
        f"{_in_pixels([eps * it for it in scales])}. Pass normalised inputs, or declare no "
        "normalisation."
    )
    return Finding(CODE, message, "invalid" if ranges else "not_checked")


def _in_levels(call: Call, values: Tensor) -> Finding | None:
    threat, eps = call.threat, call.threat.largest_eps
    if not _is(threat.edges[1], LEVELS) or eps < (1 if threat.p == math.inf else threat.corner):
        return None
    if not (ranges := _ranges(values)) or not all(_is(each, 1, _NEARLY) for each in ranges):
        return None
    message = (
        f"The box is for images from 0 to 255, and the inputs are images in [0, 1]. On them "
        f"eps={eps:.4g} is a radius of {eps * LEVELS:.4g}/255. Divide eps and the box by 255."
    )
    return Finding(CODE, message, "invalid")


def _normalised(call: Call, values: Tensor, moved: Tensor) -> Finding | None:
    """A round eps that is no round radius in pixels was not converted."""
    threat, eps = call.threat, call.threat.largest_eps
    if not _is_round(eps):
        return None
    if (ranges := _ranges(values)) is None:
        is_standard = _STANDARD[0] < values.std() < _STANDARD[1] and values.mean().abs() < 1
        message = (
            f"The inputs seem normalised, and eps={eps * LEVELS:.0f}/255 is applied to them as "
            f"they are, so the radius in pixels is smaller by their deviation. {_INSIDE}"
        )
        return Finding(CODE, message, "not_checked") if is_standard and _in_255ths(eps) else None
    radii = [eps / each for each in ranges]
    is_converted = all(map(_is_round, radii)) or (
        not _in_255ths(eps)
        and any(_is(it * LEVELS, 2**k, _NEARLY) for it in radii for k in range(6))
    )
    is_wide = threat.span > _WIDE * max(ranges) or not threat.boxed
    if all(_is(each, 1, _NEARLY) for each in ranges) or (is_converted and not is_wide):
        return None
    spread = moved.nan_to_num(0, 0, 0).amax(1) - moved.nan_to_num(0, 0, 0).amin(1)
    leaves = is_wide and any(
        it > (1 + _EXACT) * far for it, far in zip(spread, ranges, strict=True)
    )
    effect: Verdict | None = "not_checked" if is_wide and not is_converted else None
    if not is_converted and (_in_255ths(eps) or (leaves and threat.boxed)):
        effect = "invalid"
    message = (
        f"The inputs are normalised images, so eps={eps:.4g} is a radius in pixels of "
        f"{_in_pixels(radii)}{', and the results go beyond black and white' * leaves}. {_INSIDE}"
    )
    return Finding(CODE, message, effect)
