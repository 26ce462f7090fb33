"""AutoAttack returns the clean input where it failed, alone or with the predicted labels."""

from typing import Any

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.indicators.defects import Dossier
from ioaf_adapters.tracing.best_point import Fix

from . import _tensors


def examine(invocation: Invocation, dossier: Dossier) -> None:
    """Its defects raise, or show as findings about the set-up."""


def write_back(result: Any, fixes: list[Fix]) -> Any:
    if not isinstance(result, tuple):
        return _tensors.write_back(result, fixes)
    (points, predicted), (fix,) = result, fixes
    return (
        _tensors.write_back(points, fixes),
        _tensors.replace_rows(predicted, fix.predicted, fix.changed),
    )
