"""Drops what the model prints or logs during our queries.

The program's output must be the same as without us, so a `print` in `forward` must not appear once
more for each of our passes. What the program's other threads write meanwhile gets through.
"""

import logging
import sys
from contextlib import ExitStack
from typing import Any

from .threads import Threads, substitute


class _MutedStream:
    """A stream that drops what our queries write."""

    def __init__(self, stream: Any, threads: Threads) -> None:
        self._stream = stream
        self._threads = threads

    def write(self, text: str) -> int:
        return len(text) if self._threads.is_ours() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def silence(undo: ExitStack, threads: Threads) -> None:
    """Mute the standard streams and the loggers for our queries, until `undo` closes."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None:
            substitute(undo, vars(sys), name, _MutedStream(stream, threads))
    original = logging.Logger.callHandlers

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not threads.is_ours():
            original(logger, record)

    undo.callback(setattr, logging.Logger, "callHandlers", original)
    setattr(logging.Logger, "callHandlers", call_handlers)  # noqa: B010
