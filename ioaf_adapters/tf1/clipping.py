"""Observes `numpy.clip`, with which a loop around a session projects its points.

That shows the attack's eps and its box, as `torch.clamp` does in PyTorch (see
`handwritten/observing/projections.py`). We begin to look at the first input gradient of a session.
"""

import functools
from numbers import Real
from typing import Any

import numpy as np
import torch

from .._interruptions import ignoring
from ..core import as_tensor
from ..core.restoring import restoring
from ..handwritten.observing import queries, threads
from ..handwritten.observing.operations import TorchOperation


@functools.cache
def observe() -> None:
    """Replace `numpy.clip` for good, with a function that also notes what it did."""
    original = np.clip

    @functools.wraps(original)
    def clip(*args: Any, **kwargs: Any) -> Any:
        operands = [*args[:3], *(kwargs[name] for name in ("a_min", "a_max") if name in kwargs)]
        if not _may_be_projection(operands):
            return original(*args, **kwargs)
        with restoring(), threads.paused():
            copies = tuple(map(_copy, operands))  # It may be told to write into its input.
            result = original(*args, **kwargs)
            with ignoring(Exception):  # The threat model is then unknown, as the report will say.
                operation = TorchOperation(torch.clamp, "clamp", copies, {})
                threads.thread.projections.note(operation, _copy(result))
        return result

    vars(np)["clip"] = clip


def _may_be_projection(operands: list[Any]) -> bool:
    """Return whether the program clips a batch like that of its latest query, on both sides."""
    if len(operands) != 3 or type(operands[0]) is not np.ndarray:
        return False
    features = threads.thread.projections.features
    if not features or operands[0].size % features or not threads.thread.listener:
        return False
    is_numeric = all(isinstance(operand, Real) or _has_floats(operand) for operand in operands)
    return is_numeric and queries.active_listener() is not None


def _has_floats(operand: Any) -> bool:
    return type(operand) is np.ndarray and operand.dtype in (np.float32, np.float64)


def _copy(operand: Any) -> Any:
    return as_tensor(np.array(operand, np.float32)) if np.ndim(operand) else float(operand)
