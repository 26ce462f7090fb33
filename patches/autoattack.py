"""The patch for AutoAttack, which writes the best points back.

AutoAttack returns the clean input where it failed. Its result is one tensor of points or, if the
user asks for labels too, those points and the classes that the model predicts for them.
"""

from typing import Any

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.indicators.defects import DefectLog
from ioaf_adapters.recording import Fix

from . import _tensors


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Do nothing: AutoAttack's known defects raise, or show as findings about the set-up."""


def write_back(result: Any, fixes: list[Fix]) -> Any:
    """Return the result with the fixed rows replaced, in its predictions too."""
    if not isinstance(result, tuple):
        return _tensors.write_back(result, fixes)
    points, predicted = result
    (fix,) = fixes
    predicted = _tensors.replace_rows(predicted, fix.predicted, fix.changed)
    return _tensors.write_back(points, fixes), predicted
