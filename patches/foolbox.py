"""Foolbox returns (raw, clipped, success), as lists if it got several epsilons."""

from typing import Any

import eagerpy
import torch
from torch import Tensor

from ioaf_adapters.tracing.best_point import Fix

from ._tensors import replace_rows


def write_back(result: Any, fixes: list[Fix]) -> Any:
    if not isinstance(result, tuple):  # from run()
        return _points(result, fixes)
    raw, clipped, success = result
    flags, changed = (
        torch.cat([getattr(fix, name) for fix in fixes]) for name in ("success", "changed")
    )
    success = _replace_rows(success.flatten(), flags, changed).reshape(success.shape)
    return _points(raw, fixes), _points(clipped, fixes), success


def _points(points: Any, fixes: list[Fix]) -> Any:
    if isinstance(points, list):
        return [_points(each, [fix]) for each, fix in zip(points, fixes, strict=True)]
    return _replace_rows(points, fixes[0].points, fixes[0].changed)


def _replace_rows(original: Any, values: Tensor, changed: Tensor) -> Any:
    tensor, restore_type = eagerpy.astensor_(original)
    return restore_type(eagerpy.astensor(replace_rows(tensor.raw, values, changed)))
