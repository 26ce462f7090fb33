"""Tells which survivors are plainly far from breaking, so that a repair spends no more on them.

A repair's first strong descent leaves each sample at some margin. On a smooth model, all later
attacks lower those margins only a little. A sample is far if its margin is several times the most
that they have lowered any. On a rough model some restart soon gains much, and then few are far. A
later gain brings samples back, and the closest ones are never left out.
"""

import math

import numpy as np

from ...core import on_host, precise
from ...reporting import Indicator
from .diagnosis import Diagnosis
from .state import State

# A far margin is so many times the largest gain, plus the second number over the samples that could
# have shown one.
_TIMES_LARGEST_GAIN = 2
_DOUBT_OF_FEW = 8
_CLOSEST_SHARE = 0.125  # of the survivors
_FAILED_GRADIENT = {Indicator.UNAVAILABLE_GRADIENTS, Indicator.UNCONSTRAINED_FAILURE}


class FarSamples:
    """Keeps the margins after the first descent in the repair's `state`."""

    def __init__(self, diagnosis: Diagnosis, state: State) -> None:
        self._problem = diagnosis.problem
        self._applies = _margins_tell(diagnosis)
        unknown = np.full(len(self._problem), math.nan, np.float32)
        self._first_margins = state.arrays.setdefault("first margin", unknown)

    def note_first_descent(self, rows: np.ndarray) -> None:
        self._first_margins[rows] = self._margins()[rows]

    def without_far(self, closest_first: np.ndarray) -> np.ndarray:
        """Return those of these survivors that are worth further attacks, in the same order."""
        first_margins = self._first_margins
        if not self._applies or np.isnan(first_margins[closest_first]).any():
            return closest_first
        margins = self._margins()
        has_survived = first_margins >= 0
        largest_gain = (first_margins - margins.clip(min=0))[has_survived].max(initial=0)
        factor = _TIMES_LARGEST_GAIN + _DOUBT_OF_FEW / max(1, has_survived.sum())
        near = np.count_nonzero(margins[closest_first] <= factor * largest_gain)
        return closest_first[: max(near, math.ceil(_CLOSEST_SHARE * len(closest_first)))]

    def _margins(self) -> np.ndarray:
        return on_host(precise(self._problem.best.rank))


def _margins_tell(diagnosis: Diagnosis) -> bool:
    """Return whether the model's own gradient works, and its margins show how close a sample is."""
    problem = diagnosis.problem
    if problem.random or problem.mixes_rows or problem.goal.reject is not None:
        return False
    if diagnosis.is_discontinuous or diagnosis.may_be_blind or diagnosis.supplements:
        return False
    surrogate = diagnosis.strongest.surrogate
    is_plain = len(diagnosis.landscapes) == 1 and not surrogate.changes and not surrogate.inline
    return is_plain and problem.is_plain and _FAILED_GRADIENT.isdisjoint(diagnosis.triggered)
