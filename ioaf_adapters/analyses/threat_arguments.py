"""Checks the arguments that say what an attacker may do, and makes a `Threat` of them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapters import reading
from ..core import Bound, Feed, Threat, as_tensor, flat, per_row, precise
from ..core.threat import highest
from ..evaluation.options import parse_norm

_BOX_SLACK = 1e-5  # of the input range
_FARTHEST = 4  # times eps, for a manipulation's perturbation: the checks go so far


def threat_of(
    inputs: Tensor,
    dtype: torch.dtype,
    *,
    eps: Any,
    norm: Any,
    bounds: Any,
    mask: Any,
    integer: Any,
    args: Any,
    manipulation: Any,
    shape: Any,
) -> Threat:
    """Integer `inputs` are attacked as this `dtype`."""
    p, is_whole = parse_norm(norm), not inputs.is_floating_point()
    values = inputs.to(dtype) if is_whole else inputs
    threat = _boxed(values, p, bounds)
    args = _further(args, inputs)
    apart = frozenset(place for place, each in enumerate(args) if each.device != inputs.device)
    feed = Feed(args, dtype=inputs.dtype if is_whole else None, unmoved=apart)
    if manipulation is not None:
        if not callable(manipulation):
            raise TypeError(
                f"manipulation must be a function of (x, delta), not {manipulation!r:.60}"
            )
        feed = Feed(args, manipulation, inputs, threat.low, threat.high, unmoved=apart)
        threat = replace(threat, clean=values.new_zeros(len(values), *_shape(shape, inputs)))
    elif shape is not None:
        raise ValueError("shape is that of a manipulation's delta, and no manipulation was given")
    elif is_whole:
        integer = True
    if p == 0 and not threat.boxed:
        raise ValueError("L0 needs finite bounds, which say how far a changed feature may go")
    clean = threat.clean
    threat = replace(threat, eps=_eps(eps, clean, p), mask=_flags("mask", mask, clean))
    if threat.mask is not None and not threat.mask.any():
        raise ValueError("mask allows no change: it is to be True where a feature may be changed")
    if manipulation is not None:
        far = highest(threat.high - threat.low) if p == 0 else _FARTHEST * threat.largest_eps or 1
        threat = replace(threat, low=-far, high=far)
    if (whole := _flags("integer", integer, clean)) is not None and whole.any():
        if (whole & (clean != clean.round())).any():
            raise ValueError("some features that integer names are no whole numbers in x")
        threat = replace(threat, integer=whole)
    return replace(threat, feed=feed) if feed.args or feed.manipulation or feed.dtype else threat


def _boxed(clean: Tensor, p: float, bounds: Any) -> Threat:
    if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
        raise ValueError(f"bounds must be (low, high) or None, not {bounds!r}")
    low, high = (
        _fitted("bounds", it, clean) if getattr(it, "ndim", 0) or isinstance(it, list) else it
        for it in bounds or (None, None)
    )
    threat = Threat(clean, p, 0.0, *reading.box(low, high, clean))
    if (threat.confine(clean) - clean).abs().max() > _BOX_SLACK * abs(threat.span):
        raise ValueError(
            f"x ranges from {clean.min():.3g} to {clean.max():.3g}, outside bounds={bounds!r:.60}. "
            "Pass its real range, or None, or normalise inside the model."
        )
    return threat


def _fitted(name: str, value: Any, clean: Tensor) -> Tensor:
    """In the shape of `clean`."""
    try:
        values = as_tensor(value).to(clean.device, copy=True)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a tensor or an array, not {value!r:.60}") from None
    try:
        return values.expand_as(clean)
    except RuntimeError:
        given, wanted = tuple(values.shape), tuple(clean.shape)
        raise ValueError(
            f"{name} has shape {given}, which does not broadcast to {wanted}"
        ) from None


def _eps(eps: Any, clean: Tensor, p: float) -> Bound:
    if not isinstance(eps, list | tuple) and math.prod(getattr(eps, "shape", ())) == 1:
        if isinstance(eps, bool | str) or not hasattr(eps, "__float__") or not 0 <= eps < math.inf:
            raise ValueError(f"eps must be a number, 0 or more, not {eps!r}")
        radii = as_tensor(eps).double().reshape(())
    else:
        radii = _radii(eps, clean)
    if p == 0 and (radii != radii.round()).any():
        raise ValueError("under L0, eps is a whole number: that of the features that may change")
    if radii.min() == radii.max():
        return float(radii.max())
    if p == 0 and (flat(radii) != flat(radii)[:, :1]).any():
        raise ValueError("under L0, eps counts features, and cannot vary by feature. Use a mask")
    return radii


def _radii(eps: Any, clean: Tensor) -> Tensor:
    shape = (len(eps),) if isinstance(eps, list | tuple) and not hasattr(eps[0], "__len__") else ()
    if tuple(getattr(eps, "shape", shape)) == (len(clean),):
        if clean.shape[1:] == (len(clean),):
            raise ValueError(
                f"eps could be for the {len(clean)} samples or for as many features: give it the "
                f"shape ({len(clean)}, 1) or (1, {len(clean)})"
            )
        eps = per_row(as_tensor(eps), clean)
    radii = _fitted("eps", eps, clean).to(precise(clean[:0]).dtype)
    if not ((radii >= 0) & radii.isfinite()).all():
        raise ValueError("each value of eps must be a finite number, 0 or more")
    return radii


def _flags(name: str, value: Any, clean: Tensor) -> Tensor | None:
    if value is None:
        return None
    flags = _fitted(name, value, clean)
    if ((flags != 0) & (flags != 1)).any():
        raise ValueError(f"{name} must hold True or False for each feature, not other values")
    return flags.bool()


def _shape(shape: Any, inputs: Tensor) -> tuple[int, ...]:
    if shape is None:
        return tuple(inputs.shape[1:])
    sides = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not sides or not all(hasattr(each, "__index__") and each > 0 for each in sides):
        raise ValueError(
            f"shape must be that of one sample's delta, such as (3, 8, 8), not {shape!r}"
        )
    return sides


def _further(args: Any, inputs: Tensor) -> tuple[Tensor, ...]:
    if not isinstance(args, tuple | list | None):
        raise TypeError("args must be a tuple of the model's further inputs, such as (lengths,)")
    for number, each in enumerate(args or ()):
        if (shape := tuple(getattr(each, "shape", ())))[:1] != (len(inputs),):
            found = f"has shape {shape}" if hasattr(each, "shape") else f"is {each!r:.40}"
            raise ValueError(
                f"args[{number}] {found}, and needs a row for each of {len(inputs)} samples. "
                "Bind what all samples share with functools.partial"
            )
    return tuple(as_tensor(each).clone() for each in args or ())
