"""Fills batches up to a few sizes, for a framework that compiles a model anew for each size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .references import map_tensors

_LEAST_ROWS = 8


def padded(forward: Callable[..., Any], usual_sizes: set[int]) -> Callable[..., Any]:
    """Return `forward`, which then gets only batches of these sizes or of a power of two.

    The filling repeats the batch's rows, so no row's output may depend on the others.
    """

    def on_padded_batch(*arguments: Tensor) -> Any:
        rows = len(arguments[0])
        power_of_two = max(_LEAST_ROWS, 1 << (rows - 1).bit_length())
        size = min(size for size in (power_of_two, *usual_sizes) if size >= rows)
        if size == rows:
            return forward(*arguments)

        def filled(batch: Tensor) -> Tensor:
            return batch[torch.arange(size, device=batch.device) % rows]

        def without_filling(part: Tensor) -> Tensor:
            return part[:rows] if part.shape[:1] == (size,) else part

        return map_tensors(without_filling, forward(*map(filled, arguments)))

    return on_padded_batch
