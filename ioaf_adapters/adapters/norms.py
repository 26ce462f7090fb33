"""Infers the norm of an attack that states an eps and no norm, such as a user's own subclass.

The adapter records the call once under each of Linf, L2 and L1. When the attack has returned, the
norm is the first under which the farthest result lies on the surface of the ball.

If there is none, the attack stalled or stopped early, and Linf is likeliest. But an eps as wide as
the box is a mistake under Linf and usual under L2. There we take L2 if the results lie in its ball,
unless they look like sign steps.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..core import Threat, flat
from ..recording import Call

_NORMS = (math.inf, 2, 1)
_LINF = _NORMS.index(math.inf)
_L2 = _NORMS.index(2)
_SURFACE_TOLERANCE = 0.01  # This is a share of eps.


def guesses(call: Call) -> list[Call]:
    """Return a copy of the call for each norm that it may have."""
    threats = (replace(call.threat, p=p) for p in _NORMS)
    return [replace(call, threat=threat, inferred=("norm",)) for threat in threats]


def fitting(threats: Sequence[Threat], returned: Tensor) -> int:
    """Return the index of the guess whose threat model fits the returned points best."""
    linf = threats[_LINF]
    eps = linf.largest_eps
    perturbations = (returned.to(linf.clean) - linf.clean).nan_to_num(0)
    farthest = [float(threat.length(perturbations).max()) for threat in threats]
    for index, distance in enumerate(farthest):
        if math.isclose(distance, eps, rel_tol=_SURFACE_TOLERANCE):
            return index
    if eps >= linf.span and farthest[_L2] < eps and not _are_sign_steps(perturbations):
        return _L2
    return _LINF


def _are_sign_steps(perturbations: Tensor) -> bool:
    """Return whether most changed features moved over half as far as their sample's farthest.

    Sign steps move features about equally far. Steps along a gradient move a few much farther.
    """
    sizes = flat(perturbations).abs()
    is_large = 2 * sizes > sizes.amax(1, keepdim=True)
    return bool(2 * is_large.sum() > sizes.count_nonzero())
