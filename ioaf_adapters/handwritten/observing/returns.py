"""Shows what the program's functions return.

The result of a hand-written attack is the value that its function returns, and a program's accuracy
often is one too. Python shows return values only to a profile function (`sys.setprofile`), which
slows every call. So each thread's `QueryTap` has one `Returns`, which sets that function only while
some return is awaited, and not inside a model or during our own work.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...core.bytecode.instructions import running_opname
from ...core.restoring import restoring
from .query import is_plumbing


class Returns:
    """Calls `on_return` with the frame and the value whenever a function of the program ends."""

    def __init__(self, on_return: Callable[[FrameType, Any], None]) -> None:
        self._on_return = on_return
        self._reasons: set[str] = set()
        self._returns_left = 0
        self._is_paused = False

    @property
    def is_available(self) -> bool:
        """Whether we can see returns, which we cannot while the program runs its own profiler."""
        return sys.getprofile() in (None, self._on_event)

    def set_reason(self, reason: str, is_wanted: bool) -> None:
        """Add or withdraw one reason to watch. We watch for as long as any reason is left."""
        if is_wanted:
            self._reasons.add(reason)
        else:
            self._reasons.discard(reason)
        self.pause(self._is_paused)

    def watch_next(self, returns: int) -> None:
        """Watch the next so many returns, even if there is no other reason to."""
        self._returns_left = returns
        self.set_reason("glance", is_wanted=True)

    def pause(self, is_paused: bool) -> None:
        """Stop or resume watching, and keep the reasons."""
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
            self._returns_left -= 1
            if self._returns_left == 0:
                self.set_reason("glance", is_wanted=False)


def is_returning(frame: FrameType) -> bool:
    """Return whether a frame is left by a `return`, and not by an exception or a `yield`."""
    return running_opname(frame).startswith("RETURN")
