"""Says which points the attacker may use for a sample."""

import math

import numpy as np

from .proof import ORDERS, Claim, Sample

# Attacks compute in floating point. So a point may exceed eps by the first share of it, and each
# feature may be off by the second share of its size, or of 1 if it is smaller.
EPS_TOLERANCE = 1e-3
ROUNDING = 1e-6


def why_not_allowed(
    claim: Claim, sample: Sample, limits: dict[str, np.ndarray], x: np.ndarray, point: np.ndarray
) -> str | None:
    """Say how a point of the same shape as the input `x` leaves the threat model, if it does.

    `limits` are the sample's own. They can only narrow what the claim states.
    """
    limits = {name: np.broadcast_to(limit, x.shape) for name, limit in limits.items()}
    slack = ROUNDING * np.maximum(1, np.abs(x))
    if not np.isfinite(point).all():
        return "is not finite"
    low = np.fmax(claim.low, limits.get("low", -math.inf))
    high = np.fmin(claim.high, limits.get("high", math.inf))
    if (point < low - slack).any() or (point > high + slack).any():
        return "lies outside the bounds"
    if (limits.get("integer", 0) * (point - point.round())).any():
        return "has a fraction in an integer feature"

    eps = (sample.distance or 0) if claim.eps is None else claim.eps
    change = (np.abs(point - x) - slack).clip(min=0)
    radius = np.fmin(eps, limits.get("eps", math.inf)) * (limits.get("mask", 1) != 0)
    if ((change > 0) & (radius <= 0)).any():
        return "changes a feature that may not change"
    in_radii = np.divide(change, radius, out=np.zeros_like(change), where=change > 0)
    if claim.norm == "L0":
        is_too_far = np.count_nonzero(change) > radius.max()
    else:
        is_too_far = np.linalg.norm(in_radii.ravel(), ORDERS[claim.norm]) > 1 + EPS_TOLERANCE
    return "lies farther than eps from its input" if is_too_far else None
