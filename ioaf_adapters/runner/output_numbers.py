"""Passes what the program prints or logs to the transcript, in which we look for its accuracy."""

import logging
import sys
from contextlib import suppress
from typing import Any

from ..evaluation.statements import TRANSCRIPT


def listen() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):  # There may be no stream, or one that takes no attribute.
            _listen_to(stream)
    format_record = logging.Handler.format

    def format(handler: logging.Handler, record: logging.LogRecord) -> str:
        text = format_record(handler, record)
        _note(f"{getattr(record, 'message', '')}\n")
        return text

    logging.Handler.format = format  # type: ignore[method-assign, assignment]


def _listen_to(stream: Any) -> None:
    """The stream stays the same object, since programs test its type and keep it."""
    write_text = stream.write

    def write(text: str) -> Any:
        written = write_text(text)
        _note(text)
        return written

    stream.write = write


def _note(text: str) -> None:
    if "ioaf: " not in text:
        TRANSCRIPT.note_written(text)
