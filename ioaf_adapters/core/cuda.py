"""Keeps our work on a GPU from disturbing the program that we watch.

We must not touch a tensor while a CUDA graph is being recorded, nor in a process that was forked
after CUDA started. A graph that is replayed reuses its memory, so a query of ours can overwrite the
outputs of the program's latest pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._interruptions import ignoring
from .tensors import count_changed_rows


def is_capturing() -> bool:
    """Return whether this thread records a CUDA graph.

    Reading a tensor would then void the capture, and a copy of ours would become part of the graph.
    """
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_out_of_reach(tensor: Tensor) -> bool:
    """Return whether the tensor is on a GPU, in a process that was forked after CUDA started."""
    return tensor.is_cuda and bool(torch.cuda._is_in_bad_fork())


@contextmanager
def outputs_kept(outputs: Sequence[Tensor], repeat: Callable[[], object]) -> Iterator[None]:
    """Put the outputs of the program's pass back, if our queries in this block overwrite them.

    A CUDA graph writes each pass into the same memory, and that includes the activations which its
    backward pass will read. So `repeat` is then called, to make the program's pass once more.
    """
    copies = []
    for output in outputs:
        with ignoring(RuntimeError):  # `torch.compile` locks an output that it has overwritten.
            copies.append((output, output.detach().clone()))
    try:
        yield
    finally:
        overwritten = [(output, copy) for output, copy in copies if _differs(output, copy)]
        try:
            if overwritten:
                repeat()
        finally:
            for output, copy in overwritten:
                with torch.inference_mode(output.is_inference()):
                    output.data.copy_(copy)  # Autograd does not count a write through `data`.


def _differs(output: Tensor, copy: Tensor) -> bool:
    return output.numel() > 0 and count_changed_rows(output.detach(), copy) > 0
