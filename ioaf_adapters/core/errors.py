"""Tells a missing gradient, which is a diagnosis, from running out of memory and other errors."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..reporting import describe_error

# As CUDA's libraries, MPS and the CPU's allocator say it.
_NO_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|can't allocate memory|not enough memory", re.I)
_NO_GRADIENT = re.compile(r"grad|derivative|differentia|backward", re.I)
_OTHER_TROUBLE = re.compile(r"deterministic|(CUDA|cuDNN|HIP|MPS) error|device", re.I)


class NoGradient(RuntimeError):
    """The model cannot be differentiated. The message quotes the error that showed it."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


@contextmanager
def differentiating() -> Iterator[None]:
    """An error that is about the gradient leaves this block as `NoGradient`."""
    try:
        yield
    except NoGradient:
        raise
    except Exception as error:
        if is_out_of_memory(error) or not _is_about_gradient(error):
            raise
        raise NoGradient(describe_error(error)) from error


def _is_about_gradient(error: Exception) -> bool:
    lines = str(error).strip().splitlines()
    if not lines:  # a bare assertion
        lines = [traceback.extract_tb(error.__traceback__)[-1].line or ""]
    words = lines[-1] if lines[0].startswith("Caught ") else lines[0]  # as DataParallel quotes it
    if _OTHER_TROUBLE.search(words):
        return False
    return isinstance(error, NotImplementedError) or bool(_NO_GRADIENT.search(words))
