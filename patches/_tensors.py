"""The write-back for a tensor."""

import torch
from torch import Tensor

from ioaf_adapters.core import per_row
from ioaf_adapters.core.tensors import chunks
from ioaf_adapters.recording import Fix


def replace_rows(original: Tensor, values: Tensor, changed: Tensor) -> Tensor:
    """A new tensor with the original's type, device, layout and place in the graph."""
    with torch.set_grad_enabled(original.requires_grad):
        result, changed = original.clone(), per_row(changed, original)
        for part in chunks(original):  # a whole test set is never copied to its device
            result[part] = torch.where(changed[part], values[part].to(original), original[part])
        return result


def write_back(result: Tensor, fixes: list[Fix]) -> Tensor:
    (fix,) = fixes
    return replace_rows(result, fix.points, fix.changed)
