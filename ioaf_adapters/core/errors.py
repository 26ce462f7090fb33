"""Tells a missing gradient, which is a diagnosis, from running out of memory and other errors.

PyTorch raises a `RuntimeError` for all of these, so we read its message. A missing gradient is
evidence about the model. After running out of memory we try a smaller batch. Any other error must
never become a diagnosis.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..reporting import describe_error

# These are the words of CUDA's libraries, of MPS, of JAX and of the CPU's allocator.
_NO_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|can't allocate memory|not enough memory", re.I)
_NO_GRADIENT = re.compile(r"grad|derivative|differentia|backward", re.I)
_OTHER_TROUBLE = re.compile(r"deterministic|(CUDA|cuDNN|HIP|MPS) error|device", re.I)


class NoGradient(RuntimeError):
    """The model cannot be differentiated. The message quotes the error that showed it."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    if type(error).__name__ == "ResourceExhaustedError":  # It is TensorFlow's.
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


@contextmanager
def differentiating() -> Iterator[None]:
    """Turn an error in this block that is about the gradient into `NoGradient`."""
    try:
        yield
    except NoGradient:
        raise
    except Exception as error:
        if is_out_of_memory(error) or not _is_about_gradient(error):
            raise
        raise NoGradient(describe_error(error)) from error


@contextmanager
def on_our_graph() -> Iterator[None]:
    """Switch gradients on for work beside the model's, and ignore its errors unless memory ran out.

    A smooth gradient that cannot be had is left out: the model's own pass must not suffer.
    """
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def _is_about_gradient(error: Exception) -> bool:
    lines = str(error).strip().splitlines()
    if not lines:  # A bare assertion has no message, so we read its line of code.
        lines = [traceback.extract_tb(error.__traceback__)[-1].line or ""]
    # DataParallel quotes the traceback of a replica, whose last line is the real message.
    words = lines[-1] if lines[0].startswith("Caught ") else lines[0]
    if _OTHER_TROUBLE.search(words):
        return False
    return isinstance(error, NotImplementedError) or bool(_NO_GRADIENT.search(words))
