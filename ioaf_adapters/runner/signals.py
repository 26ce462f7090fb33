"""Lets a process of `ioaf run` save its report before SIGTERM or SIGHUP ends it.

Our handler stands in for the default action, and the program must not be able to tell: programs
test for the default, chain to it and restore it. So `signal.signal` and `signal.getsignal` are
wrapped to show our handler as `SIG_DFL`. A handler of the program's own takes the place of ours.

The report is saved inside the handler, and the process then dies of the signal. If we raised an
exception instead, the program's `except:` could swallow it.
"""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, cast

from ..evaluation.session import LOCK
from . import workers
from .ending import Ending

# A signal waits this long for a call that is being measured, whose totals are half updated.
PATIENCE_SECONDS = 2.0

_CAUGHT = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_original_signal = signal.signal
_original_getsignal = signal.getsignal


def die_of(number: int) -> None:
    """End this process by the default action of the signal, so that its parent sees the cause."""
    if number != getattr(signal, "SIGKILL", None):
        _original_signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _PendingSignal(NamedTuple):
    number: int
    deadline: float  # At this time we stop waiting for a measurement.


class EndingSignals:
    """Calls `finish` when a signal is about to end the process."""

    def __init__(self, finish: Callable[[Ending], object]) -> None:
        self._finish = finish
        self._is_catching = False
        self._pending: _PendingSignal | None = None
        self._deferrals = 0  # This many `deferred` blocks are open.

    def disguise(self) -> None:
        """Wrap the functions of `signal`, so that to the program our handler is `SIG_DFL`."""

        def as_shown(handler: Any) -> Any:
            return signal.SIG_DFL if handler == self._handle else handler

        @functools.wraps(_original_signal)
        def set_handler(signalnum: Any, handler: Any) -> Any:
            if self._is_catching and signalnum in _CAUGHT and handler == signal.SIG_DFL:
                handler = self._handle
            return as_shown(_original_signal(signalnum, handler))

        @functools.wraps(_original_getsignal)
        def get_handler(signalnum: Any) -> Any:
            return as_shown(_original_getsignal(signalnum))

        vars(signal).update(signal=set_handler, getsignal=get_handler)

    def catch(self) -> None:
        """Install our handler where the program has none. Only the main thread can do that."""
        if self._is_catching or not _is_main_thread():
            return
        self._is_catching = True
        for number in _CAUGHT:
            if _original_getsignal(number) == signal.SIG_DFL:
                _original_signal(number, self._handle)
        workers.insist_on_sigterm(self._has_handler_yet_to_run)

    def after_fork(self) -> None:
        """Uninstall our handler. A child that runs no attack has nothing to save."""
        self._is_catching = False
        self._pending = None
        self._deferrals = 0
        for number in _CAUGHT:
            if _original_getsignal(number) == self._handle:
                _original_signal(number, signal.SIG_DFL)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let a signal that came before this block, or comes within it, take effect after it."""
        self._deferrals += 1
        try:
            yield
        finally:
            self._deferrals -= 1
            if self._pending and not self._deferrals:
                if _is_main_thread():
                    self._handle(self._pending.number, None)
                else:
                    os.kill(os.getpid(), self._pending.number)

    def _has_handler_yet_to_run(self) -> bool:
        return self._pending is None and _original_getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first = self._pending is None
        if self._pending is None:
            self._pending = _PendingSignal(number, time.monotonic() + PATIENCE_SECONDS)
        number, deadline = self._pending
        if self._deferrals:
            return

        interrupts_measurement = cast(Any, LOCK)._is_owned()
        if interrupts_measurement and time.monotonic() < deadline:
            # The journal's next write takes the signal up. The timer is for a write that is late.
            if is_first:
                reminder = threading.Timer(PATIENCE_SECONDS, os.kill, (os.getpid(), number))
                reminder.daemon = True
                reminder.start()
            return

        self._deferrals += 1  # The command `timeout` sends its signal twice.
        try:
            if number == signal.SIGTERM and workers.is_idle_worker(frame):
                self._finish(Ending())  # This is how a pool dismisses its workers.
            else:
                self._finish(Ending.by_signal(number))
        finally:
            die_of(number)
