"""Finds the lines at which a model hands values to NumPy.

No operation of the framework runs there, so only a profile function sees them. That is slow, and we
use it only to name a line. It cannot see the arguments of `np.asarray`, so any such call counts.
"""

import sys
from collections.abc import Callable, Sized
from types import FrameType
from typing import Any

from ...origins import is_plumbing
from ...restoring import restoring
from .stacks import Stack

_CONVERSIONS = (
    *("array", "asarray", "asanyarray", "ascontiguousarray", "__array__"),
    *("numpy", "device_get", "tolist", "py_func_common"),
)


class Escapes(restoring):
    """Watches this thread for the length of a block. `steps` is the growing list of the tape."""

    def __init__(
        self, steps: Sized, stack: Callable[[], Stack], on_return: Callable[[FrameType], None]
    ) -> None:
        self._steps = steps
        self._stack = stack
        self._on_return = on_return
        self._stacks: dict[int, Stack] = {}  # The key is the number of steps before the call.

    def __enter__(self) -> None:
        self._profiler = sys.getprofile()
        super().__enter__()
        if self._can_restore:
            sys.setprofile(self._on_event)

    def restore(self) -> None:
        if self._can_restore:
            sys.setprofile(self._profiler)

    @property
    def _can_restore(self) -> bool:
        """Whether we could put the program's profiler back. We cannot do that for cProfile."""
        return self._profiler is None or callable(self._profiler)

    def before(self, position: float) -> Stack:
        """Return where values last left before the step at this position, if they did."""
        earlier = [known for known in self._stacks if known <= position]
        return self._stacks[max(earlier)] if earlier else ()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self._note_call(getattr(function, "__name__", ""), frame)
        elif event == "call" and frame.f_back:
            self._note_call(frame.f_code.co_name, frame.f_back)
        elif event == "return":
            self._on_return(frame)

    def _note_call(self, name: str, caller: FrameType) -> None:
        if name not in _CONVERSIONS:
            return
        # In eager code, `tf.numpy_function` is no operation either.
        if name == "py_func_common" or not is_plumbing(caller.f_globals.get("__name__", "")):
            self._stacks.setdefault(len(self._steps), self._stack())
