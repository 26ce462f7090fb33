"""Keeps what we know of each thread of the program, and pauses its observation.

Attacks in different threads must not mix. So all that the observation of a program remembers is in
`thread`, which has other values in each thread. That includes the thread's *listener*, which
receives its model's forward passes. A forked child starts with none of it.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

from ...core import stream_positions
from . import operations
from .latest_passes import LatestPasses
from .projections import Projections
from .query import Backward


class _ObservedThread(threading.local):
    depth = 0  # It is above 0 inside a model, and in our own work.
    listener: Any = None  # This is a `tap.Listener`, which is defined on top of this module.
    loaded: Any = None  # This is a data loader's latest batch.
    streams: Any = None  # The random streams stood here when an attack was last at work.
    inner_gradients = 0  # So many backward passes ran inside a module.

    def __init__(self) -> None:
        self.reached: set[Backward] = set()  # The backward pass in progress has reached these.
        self.projections = Projections()
        self.latest_passes = LatestPasses()


thread = _ObservedThread()
listener_factories: list[Callable[[], Any]] = []  # It has one while we follow the whole program.
_inherited: list[dict[str, Any]] = []


def is_always_listening() -> bool:
    """Return whether we follow the whole program, as under `ioaf run`, and not one function."""
    return bool(listener_factories)


class paused(operations.suspended):
    """Observes nothing in a block, such as a model's own forward pass or our own work."""

    def __enter__(self) -> None:
        self._depth = thread.depth
        super().__enter__()
        thread.depth += 1
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=True)

    def restore(self) -> None:
        super().restore()
        thread.depth = self._depth
        if thread.listener:
            thread.listener.tap.returns.pause(is_paused=thread.depth > 0)


def note_streams() -> None:
    """Remember where the random streams stand, for `has_drawn`."""
    thread.streams = stream_positions()


def has_drawn() -> bool:
    """Return whether the program may have drawn random numbers since an attack was last at work."""
    return thread.streams is None or stream_positions() != thread.streams


def _start_anew() -> None:
    """Begin a forked child with none of its parent's observations, whose tensors may be on a GPU.

    The child cannot use those tensors, and even freeing one may call CUDA, so they are kept.
    """
    if thread.listener:
        thread.listener.tap.returns.pause(is_paused=True)
    _inherited.append(dict(vars(thread)))
    thread.listener = None
    thread.loaded = None
    thread.streams = None
    thread.reached = set()
    thread.projections = Projections()
    thread.latest_passes = LatestPasses()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
