"""Passes what the program prints or logs to the transcript, in which we look for its accuracy.

`evaluation/statements.py` keeps the transcript. The program's output itself is not changed.
"""

import logging
import sys
from contextlib import suppress
from typing import Any

from ..evaluation.statements import TRANSCRIPT


def listen() -> None:
    """Listen to stdout, stderr and all log handlers, for the rest of the process."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):  # There may be no stream, or one that takes no attribute.
            _listen_to_stream(stream)
    _listen_to_logging()


def _listen_to_stream(stream: Any) -> None:
    """Wrap its `write`. The stream stays the same object, since programs test its type."""
    original_write = stream.write

    def write(text: str) -> Any:
        written = original_write(text)
        _note(text)
        return written

    stream.write = write


def _listen_to_logging() -> None:
    """Note each record's bare message, since its time and its line number are no statements."""
    original_format = logging.Handler.format

    def format(handler: logging.Handler, record: logging.LogRecord) -> str:
        text = original_format(handler, record)
        _note(f"{getattr(record, 'message', '')}\n")
        return text

    logging.Handler.format = format  # type: ignore[method-assign, assignment]


def _note(text: str) -> None:
    is_our_message = "ioaf: " in text
    if not is_our_message:
        TRANSCRIPT.note_written(text)
