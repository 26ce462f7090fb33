"""Ends a piece of our work when its time is up, whichever attack is running.

The next pass through a model then raises `OutOfTime`, so nothing that was cut off can pass for a
finished result. This also stops attacks that are not ours, which know no `Problem.deadline`.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from .restoring import assigned


class OutOfTime(BaseException):
    """The time is up. This is no `Exception`, so no guard takes it for a fault."""


class _Thread(threading.local):
    deadline = math.inf


_thread = _Thread()


class TimeLimit:
    """So many `seconds` from now, or no limit if they are None.

    `was_reached` says whether the limit has ended any work.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self.was_reached = False
        self._deadline = monotonic() + self.seconds

    def __str__(self) -> str:
        return f"the limit of {self.seconds:g} s"

    @contextmanager
    def enforced(self, share: float = 1.0) -> Iterator[None]:
        """Leave this block at its first pass after this share of the time that is left."""
        now = monotonic()
        deadline = now + share * (self._deadline - now)
        try:
            with assigned(_thread, "deadline", min(deadline, _thread.deadline)):
                yield
        except OutOfTime:
            stop_if_late()  # It may be the limit of an outer block that has run out.
            self.was_reached = True


def unlimited() -> assigned:
    """Return a block in which no limit is enforced, for verifying what stopped work has found."""
    return assigned(_thread, "deadline", math.inf)


def stop_if_late() -> None:
    """Raise `OutOfTime` if a limit is being enforced, and has run out."""
    if _thread.deadline < math.inf and monotonic() > _thread.deadline:
        raise OutOfTime
