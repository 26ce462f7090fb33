"""Return values show only to a profile function, which is set only while one is awaited."""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class Returns:
    """It slows all Python code down, so it is `paused` inside a model and in our own work."""

    def __init__(self, on_return: Callable[[FrameType, Any], None]) -> None:
        self._on_return, self._is_wanted, self._is_paused = on_return, False, False

    def await_them(self, wanted: bool) -> None:
        self._is_wanted = wanted
        self.pause(self._is_paused)

    def pause(self, paused: bool) -> None:
        self._is_paused, wanted = paused, self._is_wanted and not paused
        if wanted and sys.getprofile() is None:
            sys.setprofile(self._on_event)
        elif not wanted and sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return":
            self._on_return(frame, value)


def is_returning(frame: FrameType) -> bool:
    """An exception also ends a frame, and a generator leaves its own at each `yield`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
