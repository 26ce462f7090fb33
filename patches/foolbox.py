"""The patch for Foolbox: it writes the best points back, and notes known defects.

A call of an attack returns (raw, clipped, success). With several epsilons, the first two are lists
and the flags have one row for each. Every tensor is native or EagerPy's, as the user's inputs were.
"""

from typing import Any

import eagerpy
import torch
from torch import Tensor

from ioaf_adapters.adapters import reading
from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.core import flat
from ioaf_adapters.indicators.defects import Defect, DefectLog
from ioaf_adapters.recording import Fix

from ._tensors import replace_rows

_ZEROS = Defect(
    "Where it fails, this Foolbox attack returns an input of all zeros, which then counts as a "
    "success.",
    voids=True,
)
_NAN = Defect(
    "Foolbox's NewtonFool divides by a vanishing gradient, and the NaN counts as a success.",
    voids=True,
)
_NO_PROJECTION = Defect(
    "Foolbox's L2FMNAttack never projects onto its shrinking ball, so its distances are too large.",
    cure="Use DDNAttack as well.",  # We do not add the projection: it fails on other samples.
    releases=("3.3.2", "3.3.4"),
)


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Note the known defects of this attack. Two of them show only in its results."""
    attack = invocation.args[0]
    method = invocation.function.__qualname__
    if method in ("L2CarliniWagnerAttack.run", "EADAttack.run"):
        defects.test_results(_ZEROS, _became_zeros)
    elif method == "NewtonFoolAttack.run":
        defects.test_results(_NAN, _has_nan)
    elif method == "FMNAttackLp.run" and attack.project.__qualname__ == "L2FMNAttack.project":
        # We name Foolbox's release, since the watched library may be one that only uses Foolbox.
        defects.note(_NO_PROJECTION, reading.module("foolbox").__version__)


def _became_zeros(clean: Tensor, points: Tensor) -> Tensor:
    return ~flat(points).any(1) & flat(clean).any(1)


def _has_nan(_: Tensor, points: Tensor) -> Tensor:
    return flat(points).isnan().any(1)


def write_back(result: Any, fixes: list[Fix]) -> Any:
    """Return the result with the fixed rows replaced, in its success flags too."""
    if not isinstance(result, tuple):  # The method `run` returns only points.
        return _fixed_points(result, fixes)
    raw, clipped, success = result
    flags = torch.cat([fix.success for fix in fixes])
    changed = torch.cat([fix.changed for fix in fixes])
    table, restore_type = eagerpy.astensor_(success)
    success = restore_type(_replace_rows(table.flatten(), flags, changed).reshape(table.shape))
    return _fixed_points(raw, fixes), _fixed_points(clipped, fixes), success


def _fixed_points(points: Any, fixes: list[Fix]) -> Any:
    if isinstance(points, list):
        return [_fixed_points(batch, [fix]) for batch, fix in zip(points, fixes, strict=True)]
    return _replace_rows(points, fixes[0].points, fixes[0].changed)


def _replace_rows(original: Any, values: Tensor, changed: Tensor) -> Any:
    """Replace rows in a tensor that may be EagerPy's, and return the same kind."""
    tensor, restore_type = eagerpy.astensor_(original)
    return restore_type(eagerpy.astensor(replace_rows(tensor.raw, values, changed)))
