"""Observes how an attack projects its points, in NumPy between two runs or in the graph.

A clip shows the attack's eps and its box, and a sum of squares the norm that it minimises. We pass
them on as the same operations of PyTorch (see `handwritten/observing/projections.py`).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._interruptions import ignoring
from ..core import as_tensor
from ..core.restoring import restoring
from ..handwritten.matching import is_near
from ..handwritten.observing import queries, threads
from ..handwritten.observing.operations import TorchOperation
from . import roles
from .wiring import GraphTensor, Operation, Wiring

_POWERS = ("Square", "SquaredDifference", "Abs")


@dataclass(frozen=True)
class GraphProjection:
    """Says that the graph clips the first of the `operands` to the others, or sums the only one.

    If that is the difference between the attack's points and other ones, those are its `centre`.
    """

    operands: list[GraphTensor]
    result: GraphTensor
    centre: GraphTensor | None

    def tensors(self) -> list[GraphTensor]:
        tensors = [*self.operands, self.result, self.centre]
        return [tensor for tensor in tensors if tensor is not None]

    def offer_centre(self, value_of: Callable[[GraphTensor], np.ndarray]) -> None:
        """Make the centre the first guess at the clean inputs, as a data loader's batch is."""
        if self.centre is not None:
            threads.thread.loaded = _copy(value_of(self.centre))

    def note(self, value_of: Callable[[GraphTensor], np.ndarray]) -> None:
        function = torch.sum if len(self.operands) == 1 else torch.clamp
        copies = [_copy(value_of(operand)) for operand in self.operands]
        _note(function, copies, value_of(self.result))


def in_graph(
    operations: list[Operation], attacked: set[GraphTensor], wiring: Wiring
) -> list[GraphProjection]:
    """Return the operations that clip or measure a batch like one of the `attacked` tensors."""
    widths = set(map(roles.width, attacked)) - {None}
    found = []
    for operation in operations:
        operands = _operands(operation)
        if operands and operands[0].dtype.is_floating and roles.width(operands[0]) in widths:
            centre = _centre(operands[0], attacked, wiring)
            found.append(GraphProjection(operands, operation.outputs[0], centre))
    return found


def is_around_centre(points: Tensor) -> bool:
    """Return whether the points are perturbed copies of the latest centre."""
    centre = threads.thread.loaded
    return isinstance(centre, Tensor) and is_near(points, centre)


def _centre(change: GraphTensor, attacked: set[GraphTensor], wiring: Wiring) -> GraphTensor | None:
    """Return the side of a difference that the attack does not move, if it moves the other."""
    difference = roles.source_of(change, ("Square", "Abs")).op
    if difference.type not in ("Sub", "SquaredDifference"):
        return None
    fixed = [side for side in difference.inputs if attacked.isdisjoint(wiring.upstream(side))]
    is_batch = len(fixed) == 1 and roles.is_data(fixed[0], like=change, wiring=wiring)
    return fixed[0] if is_batch else None


def _operands(operation: Operation) -> list[GraphTensor]:
    inputs = list(operation.inputs)
    if operation.type == "Maximum" and inputs[0].op.type == "Minimum":  # This is `clip_by_value`.
        values, high = inputs[0].op.inputs
        return [values, inputs[1], high]
    if operation.type == "ClipByValue":
        return inputs
    if operation.type == "Sum" and inputs[0].op.type in _POWERS:
        return inputs[:1]
    return []


@functools.cache
def observe_numpy() -> None:
    """Replace `numpy.clip` for good, with a function that also notes what it did."""
    original = np.clip

    @functools.wraps(original)
    def clip(*args: Any, **kwargs: Any) -> Any:
        operands = [*args[:3], *(kwargs[name] for name in ("a_min", "a_max") if name in kwargs)]
        if not _may_be_projection(operands):
            return original(*args, **kwargs)
        with restoring(), threads.paused():
            copies = list(map(_copy, operands))  # It may be told to write into its input.
            result = original(*args, **kwargs)
            with ignoring(Exception):  # The threat model is then unknown, as the report will say.
                _note(torch.clamp, copies, result)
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


def _note(function: Any, operands: list[Any], result: np.ndarray) -> None:
    operation = TorchOperation(function, function.__name__, operands, {})
    threads.thread.projections.note(operation, as_tensor(np.array(result, np.float32)))


def _copy(operand: Any) -> Any:
    return as_tensor(np.array(operand, np.float32)) if np.ndim(operand) else float(operand)
