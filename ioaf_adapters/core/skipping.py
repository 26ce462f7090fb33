"""Lets Ctrl-C skip our work on a finished attack, so that the program keeps the attack's result.

Within `on_ctrl_c`, the first Ctrl-C only says so and leaves a request. The next pass through a
model then raises `Skipped`, if it is in a part of the work that `may_stop`. So nothing is cut off
between two statements: the totals stay whole, and the isolation block restores the model.

A second Ctrl-C soon afterwards raises KeyboardInterrupt as usual. We leave the signal alone if the
program has a handler of its own, and in a worker process, whose parent is being interrupted too.
"""

import _signal  # type: ignore[import-not-found]  # `ioaf run` wraps the functions of `signal`.
import math
import multiprocessing
import threading
from time import monotonic
from types import FrameType

from . import progress
from .restoring import assigned, restoring

_SECONDS_TO_REPEAT = 5.0  # A further Ctrl-C within this time is meant for the program.


class Skipped(BaseException):
    """The user has skipped our work. It is no `Exception`, so no guard takes it for a fault."""


class _Thread(threading.local):
    request: type[BaseException] | None = None  # Our next pass is to raise this.
    may_stop = False
    latest_request = -math.inf


_thread = _Thread()


class on_ctrl_c(restoring):
    """A block in which Ctrl-C asks to skip the `work`. It must be inside a `progress.bar`."""

    def __init__(self, work: str) -> None:
        self._work = work
        self._request_before = _thread.request

    def __enter__(self) -> None:
        super().__enter__()
        is_main_thread = threading.current_thread() is threading.main_thread()
        is_worker = multiprocessing.parent_process() is not None
        has_pythons_handler = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
        if is_main_thread and has_pythons_handler and not is_worker:
            _signal.signal(_signal.SIGINT, self._handle)

    def restore(self) -> None:
        if _signal.getsignal(_signal.SIGINT) == self._handle:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        _thread.request = self._request_before

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = monotonic()
        if _thread.request or now - _thread.latest_request < _SECONDS_TO_REPEAT:
            # An attack of ours may query as it unwinds, and `Skipped` must not replace this there.
            _thread.request = KeyboardInterrupt
            raise KeyboardInterrupt
        _thread.request = Skipped
        _thread.latest_request = now
        progress.end_with(f"Ctrl-C skips {self._work}. Press it again to stop the program.")


def is_requested() -> bool:
    """Return whether the user has pressed Ctrl-C in the open `on_ctrl_c` block."""
    return _thread.request is not None


def may_stop() -> assigned:
    """Return a block whose passes raise `Skipped` once the user has asked for that."""
    return assigned(_thread, "may_stop", value=True)


def must_finish() -> assigned:
    """Return a block whose passes are all made, since half of its work would be false."""
    return assigned(_thread, "may_stop", value=False)


def stop_if_requested() -> None:
    """Raise what Ctrl-C has asked for, if anything, provided that the present work may stop."""
    if _thread.request and _thread.may_stop:
        raise _thread.request
