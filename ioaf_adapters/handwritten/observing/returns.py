"""Shows what the program's functions return. That takes a profile function, which is slow."""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...core.restoring import restoring
from .query import is_plumbing


class Returns:
    """It is set only while a return is awaited, and not inside a model or in our own work.

    After each `glance` it also stays for a bounded number of events.
    """

    def __init__(self, on_return: Callable[[FrameType, Any], None]) -> None:
        self._on_return = on_return
        self._reasons: set[str] = set()
        self._events_left = 0
        self._is_paused = False

    @property
    def is_available(self) -> bool:
        """This is false while the program runs a profiler of its own."""
        return sys.getprofile() in (None, self._on_event)

    def await_them(self, reason: str, is_wanted: bool) -> None:
        if is_wanted:
            self._reasons.add(reason)
        else:
            self._reasons.discard(reason)
        self.pause(self._is_paused)

    def glance(self, events: int) -> None:
        self._events_left = events
        self.await_them("glance", is_wanted=True)

    def pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        is_wanted = bool(self._reasons) and not is_paused
        if is_wanted and sys.getprofile() is None:
            sys.setprofile(self._on_event)
        elif not is_wanted and sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and (frame.f_code.co_name == "forward" or not is_plumbing(frame)):
            with restoring():
                self._on_return(frame, value)
            self._events_left -= 1
            if self._events_left == 0:
                self.await_them("glance", is_wanted=False)


def is_returning(frame: FrameType) -> bool:
    """An exception also ends a frame, and a generator leaves its own at each `yield`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
