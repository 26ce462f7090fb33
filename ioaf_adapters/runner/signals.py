"""Lets a process save its report before a signal ends it. To the program nothing is installed."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, cast

from ..evaluation.session import LOCK
from . import workers
from .ending import Ending

PATIENCE_SECONDS = 2.0  # for a call that is being measured, whose totals are half updated

_CAUGHT = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_set_handler, _get_handler = signal.signal, signal.getsignal


def die_of(number: int) -> None:
    if number != getattr(signal, "SIGKILL", None):
        _set_handler(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Signals:
    """`end` runs inside the handler. An exception could be swallowed by the program's `except:`."""

    def __init__(self, end: Callable[[Ending], object]) -> None:
        self._end = end
        self._is_catching = False
        self._pending: tuple[int, float] | None = None  # a signal, and when our patience ends
        self._holds = 0

    def disguise(self) -> None:
        """Ours stands in for the default: programs test for that, chain to it and restore it."""

        def shown(handler: Any) -> Any:
            return signal.SIG_DFL if handler == self._handle else handler

        @functools.wraps(_set_handler)
        def set_handler(signalnum: Any, handler: Any) -> Any:
            is_ours = self._is_catching and signalnum in _CAUGHT and handler == signal.SIG_DFL
            return shown(_set_handler(signalnum, self._handle if is_ours else handler))

        @functools.wraps(_get_handler)
        def get_handler(signalnum: Any) -> Any:
            return shown(_get_handler(signalnum))

        vars(signal).update(signal=set_handler, getsignal=get_handler)

    def catch(self) -> None:
        if not self._is_catching and _in_main_thread():
            self._is_catching = True
            for number in _CAUGHT:
                if _get_handler(number) == signal.SIG_DFL:
                    _set_handler(number, self._handle)
            workers.insist_on_sigterm(self._is_unanswered)

    def forked(self) -> None:
        """A child that runs no attack has nothing to save, and dies at once."""
        self._is_catching, self._pending, self._holds = False, None, 0
        for number in _CAUGHT:
            if _get_handler(number) == self._handle:
                _set_handler(number, signal.SIG_DFL)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal that came before or comes meanwhile ends the process after this block."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if self._pending and not self._holds:
                if _in_main_thread():
                    self._handle(self._pending[0], None)
                else:
                    os.kill(os.getpid(), self._pending[0])

    def _is_unanswered(self) -> bool:
        return self._pending is None and _get_handler(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, lock = self._pending is None, cast(Any, LOCK)
        self._pending = self._pending or (number, time.monotonic() + PATIENCE_SECONDS)
        number, deadline = self._pending
        if self._holds:
            return
        if lock._is_owned() and time.monotonic() < deadline:
            if is_first:
                again = threading.Timer(PATIENCE_SECONDS, os.kill, (os.getpid(), number))
                again.daemon = True
                again.start()
            return
        self._holds += 1  # `timeout` sends it twice
        try:
            is_routine = number == signal.SIGTERM and workers.awaits_work(frame)
            self._end(Ending() if is_routine else Ending.by_signal(number))
        finally:
            die_of(number)
