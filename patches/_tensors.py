"""Writes better points into an array of any framework, for the libraries' patches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioaf_adapters.adapters import arrays
from ioaf_adapters.core import backend_of_array, on_host, per_row
from ioaf_adapters.core.tensors import chunks
from ioaf_adapters.recording import Fix


def replace_rows(original: Any, values: Tensor, changed: Tensor) -> Any:
    """Return a copy of `original` with the rows of `values` where `changed`, shape (n,), is set.

    The copy has the original's type, device and layout, and is on the graph if the original is.
    """
    if isinstance(original, np.ndarray):
        result = original.copy(order="K")  # It may be the user's own input array.
        is_changed = on_host(changed)
        result[is_changed] = on_host(values)[is_changed]
        return result
    backend = backend_of_array(original)
    if backend:
        return arrays.with_rows(backend, original, values, changed)
    with torch.set_grad_enabled(original.requires_grad):
        copy = original.clone()
        changed = per_row(changed, original)
        for part in chunks(original):  # A whole test set is never copied to its device at once.
            copy[part] = torch.where(changed[part], values[part].to(original), original[part])
        return copy


def write_back(result: Any, fixes: list[Fix]) -> Any:
    """Return a result that is one batch of points, with its fix applied."""
    (fix,) = fixes
    return replace_rows(result, fix.points, fix.changed)
