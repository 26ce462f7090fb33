"""Keeps what we know of each thread of the program, and pauses its observation."""

import threading
from collections.abc import Callable
from typing import Any

from ...core import stream_positions
from . import operations
from .projections import Projections
from .query import Backward


class _Thread(threading.local):
    depth = 0  # It is above 0 inside a model, and in our own work.
    listener: Any = None  # This is a `tap.Listener`, which is defined on top of this module.
    loaded: Any = None  # This is a data loader's latest batch.
    streams: Any = None  # The random streams stood here when an attack was last at work.
    inner_gradients = 0  # So many backward passes ran inside a module.

    def __init__(self) -> None:
        self.reached: set[Backward] = set()  # The backward pass in progress has reached these.
        self.projections = Projections()


thread = _Thread()
listener_factories: list[Callable[[], Any]] = []  # It has one while we follow the whole program.


def is_always_listening() -> bool:
    """Return whether we follow the whole program, as under `ioaf run`, and not one function."""
    return bool(listener_factories)


class paused(operations.suspended):
    """Nothing is observed in this block."""

    def __enter__(self) -> None:
        thread.depth += 1
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=True)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        thread.depth -= 1
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=thread.depth > 0)


def note_streams() -> None:
    thread.streams = stream_positions()
