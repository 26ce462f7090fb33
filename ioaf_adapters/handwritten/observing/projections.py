"""Keeps a program's latest clamps, norms and divisions, which may be an attack's projection.

`tap` shows `Projections` each such operation, and it keeps their first rows. When a hand-written
attack has ended, `observed_bounds` reads its norm and its eps from them.
"""

import math
from collections import deque
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...core import CPU
from . import graphs
from .operations import TorchOperation

_KEPT = 10  # So many of the latest operations of each kind are kept.
KEPT_ROWS = 8  # So many rows of each batch are copied.

_BOUNDS = {"clamp", "clamp_max", "clamp_min", "clip", "max", "maximum", "min", "minimum"}
_LENGTHS = {"amax", "dist", "linalg_norm", "linalg_vector_norm", "max", "mse_loss", "norm", "sum"}


@dataclass(frozen=True, eq=False)
class Clamp:
    """Says that the `values` were kept within the `bounds`, which gave the `result`.

    For a finite `p`, they were cut to a length of `bounds[0]` in that norm.
    """

    number: int  # This is its position among the thread's operations.
    values: Tensor
    result: Tensor
    bounds: list[Tensor]
    p: float = math.inf


@dataclass(frozen=True, eq=False)
class Lengths:
    """Holds one value for each row, which may be its length. A `radius` was compared with them."""

    number: int  # This is its position among the thread's operations.
    values: Tensor
    radius: Tensor | None = None


KeptOperation = Clamp | Lengths


class Projections:
    """Keeps one thread's latest operations that may be part of a projection.

    Each gets a `number` from the running `count`, which tells the ones that came after some query.
    """

    NAMES = frozenset({*_BOUNDS, *_LENGTHS, "div", "rdiv", "renorm", "true_divide"})

    def __init__(self) -> None:
        self.features = 0  # The latest query had so many in each row.
        self.count = 0
        self._clamps: deque[KeptOperation] = deque(maxlen=_KEPT)
        self._lengths: deque[KeptOperation] = deque(maxlen=_KEPT)
        self._ratios: deque[KeptOperation] = deque(maxlen=_KEPT)

    def since(self, count: int) -> list[KeptOperation]:
        """Return the kept operations that came after the first `count`."""
        kept = (*self._clamps, *self._lengths, *self._ratios)
        return [operation for operation in kept if operation.number > count]

    def note(self, operation: TorchOperation, result: Any) -> None:
        """Keep an operation that has run, if it works on a batch like the latest query's."""
        if isinstance(result, tuple):
            result = result[0]
        if not self.features or not operation.args or not isinstance(result, Tensor):
            return
        if not result.is_floating_point() or graphs.is_transformed(result):
            return
        if result.layout != torch.strided or result.is_nested or result.is_meta:
            return
        self.count += 1
        name = operation.name
        values = operation.args[0]
        others = [*operation.args[1:], *operation.kwargs.values()]
        bounds = [other for other in others if isinstance(other, Tensor | Real)]
        is_bound = name in _BOUNDS and (name.startswith("cl") or len(operation.tensors) == 2)
        if self._is_batch(result):
            rows = self._rows(values), self._rows(result)
            if is_bound:
                self._clamps.append(Clamp(self.count, *rows, list(map(self._rows, bounds))))
            elif name == "renorm" and operation.argument(2, "dim") == 0:
                radius = self._rows(operation.argument(3, "maxnorm"))
                p = float(operation.argument(1, "p"))
                self._clamps.append(Clamp(self.count, *rows, [radius], p))
        elif name in _LENGTHS and self._is_batch(values):
            self._lengths.append(Lengths(self.count, result.detach().flatten()))
        elif bounds and result.shape[1:].numel() == 1 and (is_bound or "div" in name):
            if name in ("div", "true_divide"):  # This may be `eps / length`.
                limit = values
                lengths = bounds[0]
            else:
                lengths = values
                limit = bounds[-1]
            if isinstance(lengths, Tensor) and isinstance(limit, Tensor | Real):
                pair = (self._rows(part).flatten() for part in (lengths, limit))
                self._ratios.append(Lengths(self.count, *pair))

    def _is_batch(self, tensor: Tensor) -> bool:
        return tensor.numel() >= self.features and tensor.numel() % self.features == 0

    def _rows(self, value: Any) -> Tensor:
        """Return an operand as a tensor, with only the first rows of a long batch."""
        if not isinstance(value, Tensor):
            return torch.scalar_tensor(float(value), dtype=torch.float64, device=CPU)
        is_by_row = value.ndim > 0 and value.shape[1:].numel() in (1, self.features)
        is_long = is_by_row and len(value) > KEPT_ROWS and value.shape != (self.features,)
        if is_long:
            return value.detach()[:KEPT_ROWS].clone()
        return value.detach()
