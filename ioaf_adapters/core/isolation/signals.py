"""Holds back the program's signal handlers while we query, so that nothing they do is undone.

A cluster sends SIGTERM, and the program's handler sets `model.stop = True` and saves a checkpoint.
In the middle of our queries it would save the state that they have left, and we would afterwards
put the flag back. So we only note the signal, and run its handler when the block ends. A block that
goes on for long pauses between two queries, and hands the state back for the handler's sake.
"""

import _signal  # type: ignore[import-not-found]  # `ioaf run` wraps the functions of `signal`.
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ..._interruptions import SIGNAL_NUMBERS
from ..origins import is_ours

_PATIENCE_SECONDS = 0.5  # After so long, a signal no longer waits for the block to end.


class HandlerRaised(BaseException):
    """Carries a handler's exception, which is its cause, past the guards around our queries."""


class DeferredSignals:
    """Collects the signals that arrive until `undo` closes, and then runs their handlers.

    Python's own handler for Ctrl-C writes nothing, so it stays in place.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: deque[int] = deque()
        self._first_arrival = 0.0
        if threading.current_thread() is threading.main_thread():
            undo.callback(self.deliver)
            undo.callback(self._put_back)
            self._take_over()

    @property
    def is_overdue(self) -> bool:
        """Whether a signal has waited so long that our queries should pause for it."""
        return bool(self._pending) and time.monotonic() - self._first_arrival > _PATIENCE_SECONDS

    def deliver(self) -> None:
        """Run the handlers of the signals that have arrived, in order. They may raise."""
        if self._pending:
            number = self._pending.popleft()
            with ExitStack() as later:  # One handler's exception must not cost another its signal.
                while self._pending:
                    later.callback(self._run, self._pending.pop())
                self._run(number)

    def _run(self, number: int) -> None:
        """Run the program's handler, which an earlier handler may just have replaced."""
        handler = _signal.getsignal(number)
        if handler == self._record or not callable(handler):
            handler = self._handlers[number]
        handler(number, sys._getframe())

    def _take_over(self) -> None:
        for number in SIGNAL_NUMBERS:
            handler = _signal.getsignal(number)
            if _is_of_the_program(handler):
                self._handlers[number] = handler
                _signal.signal(number, self._record)

    def _record(self, number: int, frame: FrameType | None) -> None:
        if not self._pending:
            self._first_arrival = time.monotonic()
        self._pending.append(number)

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._record:
                _signal.signal(number, handler)


def _is_of_the_program(handler: Any) -> bool:
    if not callable(handler) or handler is _signal.default_int_handler:
        return False
    return not is_ours(str(getattr(handler, "__module__", "")))
