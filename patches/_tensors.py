"""Writes better points into a result that is a PyTorch tensor, for the libraries' patches."""

import torch
from torch import Tensor

from ioaf_adapters.core import per_row
from ioaf_adapters.core.tensors import chunks
from ioaf_adapters.recording import Fix


def replace_rows(original: Tensor, values: Tensor, changed: Tensor) -> Tensor:
    """Return a copy of `original` with the rows of `values` where `changed`, shape (n,), is set.

    The copy has the original's type, device and layout, and is on the graph if the original is.
    """
    with torch.set_grad_enabled(original.requires_grad):
        result = original.clone()
        changed = per_row(changed, original)
        for part in chunks(original):  # A whole test set is never copied to its device at once.
            result[part] = torch.where(changed[part], values[part].to(original), original[part])
        return result


def write_back(result: Tensor, fixes: list[Fix]) -> Tensor:
    """Return a result that is one batch of points, with its fix applied."""
    (fix,) = fixes
    return replace_rows(result, fix.points, fix.changed)
