"""This module prints our messages while the user's program runs, and words the errors we quote.

A message of ours never raises into the program and never changes its exit status, whatever the
program has put in the place of `sys.stderr`.
"""

import os
import sys
import warnings
from typing import Any

from .._interruptions import ignoring, raise_if_interruption
from .privacy import public_text, without_arguments

_QUOTED_LENGTH = 300
_EXAMINED_LENGTH = 2000  # A secret that is cut off at the end could not be recognised.


def printable(words: object) -> str:
    """Replace control codes with spaces. Names and messages come from the user's program."""
    return "".join(char if char.isprintable() else " " for char in str(words))


def encodable(text: str, stream: object = None) -> str:
    """Return the text with escapes for what the stream cannot encode, or by default as ASCII."""
    encoding = getattr(stream, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Stderr:
    """This writes to `stream`, or to the process's own stderr if that is None or fails."""

    def __init__(self, stream: Any = None) -> None:
        self._stream: Any = sys.__stderr__ if stream is None else stream

    @property
    def encoding(self) -> str:
        return getattr(self._stream, "encoding", None) or "ascii"

    def isatty(self) -> bool:
        with ignoring(Exception):
            return bool(self._stream.isatty())
        return False

    def write(self, text: str) -> int:
        try:
            self._stream.write(encodable(text, self._stream))
            self._stream.flush()
        except Exception as error:
            raise_if_interruption(error)
            drop_unwritten(self._stream)
            drop_unwritten(sys.__stderr__)  # The failed stream may be a logger that writes to it.
            if sys.__stderr__ is not None:  # Otherwise descriptor 2 may be a file of the program's.
                with ignoring(OSError):
                    os.write(2, encodable(text).encode())
        return len(text)

    def flush(self) -> None:
        """Do nothing, since each write has been flushed."""


def tell(message: str) -> None:
    """Print one line on the program's stderr."""
    Stderr(sys.stderr).write(f"ioaf: {printable(message)}\n")


def warn(message: str) -> None:
    """Give the message as a RuntimeWarning, which the program can filter."""
    try:
        line = encodable(f"ioaf: {printable(message)}", sys.stderr)
        warnings.warn(line, RuntimeWarning, stacklevel=2)
        sys.stderr.flush()
    except Exception as error:  # The program turns warnings into errors, or its stderr is broken.
        raise_if_interruption(error)
        tell(message)


def ipython() -> Any:
    """Return the running IPython shell, or None. This never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def drop_unwritten(stream: Any) -> None:
    """Discard any text that the stream holds and cannot write, by flushing it to the null device.

    Python would exit with status 120 if a standard stream still held such text.
    """
    with ignoring(Exception):
        try:
            stream.flush()
        except OSError as error:
            raise_if_interruption(error)
            descriptor = stream.fileno()
            is_inheritable = os.get_inheritable(descriptor)
            original = os.dup(descriptor)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
            os.dup2(original, descriptor, inheritable=is_inheritable)
            os.close(original)


def describe_error(error: BaseException) -> str:
    """Return the error's type and first line as a report may hold them, without private data."""
    kind = printable(type(error).__name__)
    first_line = str(error).strip().partition("\n")[0][:_EXAMINED_LENGTH]
    quoted = public_text(printable(without_arguments(first_line)))[:_QUOTED_LENGTH]
    return f"{kind}: {quoted}" if quoted else kind


def explain(error: Exception) -> str:
    """Return one line for the user on a file that could not be read or written."""
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(error)
