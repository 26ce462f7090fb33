"""The outermost attack call that each thread is in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..adapters.hooks import PACKAGE
from ..adapters.watch import Watch
from .libraries import Origin

if TYPE_CHECKING:
    from .case import Case


class _Thread(threading.local):
    origin: Origin | None = None
    watch: Watch | None = None
    muted = False
    case: "Case | None" = None

    def listening_to(self, origin: Origin) -> Watch | None:
        mine = (
            self.watch
            and self.origin
            and self.origin.library is origin.library
            and self.watch.listening
        )
        return self.watch if mine else None


current = _Thread()


def is_busy() -> bool:
    """Whether this thread is in a library's attack, or in our own work on one."""
    return current.case is not None or current.muted


@contextmanager
def inside(origin: Origin, case: "Case") -> Iterator[None]:
    current.origin, current.case, current.watch = origin, case, case.watch
    token = PACKAGE.set(origin.package.name)
    try:
        yield
    finally:
        PACKAGE.reset(token)
        current.origin = current.case = current.watch = None


@contextmanager
def muted() -> Iterator[None]:
    """The attacks that we run ourselves are no evaluations of the user's."""
    before, current.muted = current.muted, True
    try:
        yield
    finally:
        current.muted = before
