"""Reads the stack of a thread, and the variables of a running function, without leaving a trace."""

import inspect
import sys
from types import FrameType
from typing import Any

from .instructions import locals_of

# Inside `variables_of`, the frame, our variable and `getrefcount` refer to the frame's dictionary.
_OUR_REFERENCES = 3


def stack_from(frame: FrameType | None) -> list[FrameType]:
    """Return this frame and all its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the frame's variables.

    Before Python 3.13 the frame keeps a copy too, which would hold on to the tensors that the
    program deletes. We empty that, unless the program or a tracer may be using it.
    """
    of_frame = frame.f_locals
    variables = dict(of_frame)
    code = frame.f_code
    is_copy = type(of_frame) is dict and code.co_flags & inspect.CO_OPTIMIZED
    is_traced = sys.gettrace() or sys.getprofile()
    if is_copy and not is_traced and sys.getrefcount(of_frame) <= _OUR_REFERENCES:
        for name in (*locals_of(code), *code.co_freevars):
            of_frame.pop(name, None)
    return variables
