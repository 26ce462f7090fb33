"""Writes a line of progress on stderr, in the way that suits the stream.

| stream | the line |
| --- | --- |
| a terminal | It is redrawn below the cursor and any tqdm bars, and the cursor is put back. |
| a notebook's | It is redrawn after a carriage return, the only control code that these know. |
| any other | It is written anew now and then, with no control code. |

Each write holds our prefix, by which `ioaf run` tells our numbers from those that the program
prints.
"""

import math
import os
import sys
from functools import cached_property
from typing import Any, ClassVar

from .._interruptions import ignoring
from .notices import Stderr, encodable, printable

_PREFIX = "ioaf: "
_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 30.0
_USUAL_COLUMNS = 80

# These are the codes of the VT100. Unlike a newline, `_DOWN` keeps the cursor's column.
_DOWN = "\x1bD"
_UP = "\x1bM"
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_ERASE_REST = "\x1b[K"


class StatusLine:
    """The line of one piece of work, on this stream."""

    # All pieces of work share this, so that a loop over many slow calls does not flood a log.
    _latest_plain_line: ClassVar[float] = -math.inf

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._stderr = Stderr(stream)
        self._latest_redraw = -math.inf
        self._drawn_length = 0

    def is_due(self, now: float) -> bool:
        """Return whether it is time to `draw` again."""
        if self._is_terminal or self._is_notebook:
            return now - self._latest_redraw >= _SECONDS_BETWEEN_REDRAWS
        return now - StatusLine._latest_plain_line >= _SECONDS_BETWEEN_LINES

    def draw(self, text: str, now: float) -> None:
        """Show this text in the place of the earlier one."""
        if not (self._is_terminal or self._is_notebook):
            StatusLine._latest_plain_line = now
            self.tell(text)
            return
        line = encodable(_PREFIX + printable(text), self._stderr)
        length_before = self._drawn_length
        self._latest_redraw = now
        self._drawn_length = len(line)
        if self._is_terminal:
            self._write_below(line[: self._columns() - 1])
        else:
            self._stderr.write(f"\r{line.ljust(length_before)}")

    def erase(self) -> None:
        """Remove the line, if one was drawn that can be removed."""
        length = self._drawn_length
        if not length:
            return
        self._drawn_length = 0
        if self._is_terminal:
            self._write_below(f"{_PREFIX}\r")
        else:
            self._stderr.write(f"\r{' ' * length}\r")

    def tell(self, message: str) -> None:
        """Erase the line, and print a message that stays, on a line of its own."""
        self.erase()
        # A terminal has echoed the user's keys, and tqdm never ends its line.
        start = "\n" if self._is_terminal or _open_tqdm_bars() else ""
        self._stderr.write(f"{start}{_PREFIX}{printable(message)}\n")

    @cached_property
    def _is_terminal(self) -> bool:
        """Whether the stream is a terminal that knows our codes. Windows' old console does not."""
        is_old_console = os.name == "nt" and "WT_SESSION" not in os.environ
        is_dumb = os.environ.get("TERM") == "dumb" or is_old_console
        return self._stderr.isatty() and not is_dumb and not self._is_notebook

    @cached_property
    def _is_notebook(self) -> bool:
        return type(self._stream).__module__.startswith("ipykernel.")

    def _columns(self) -> int:
        with ignoring(Exception):
            return os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        return _USUAL_COLUMNS

    def _write_below(self, text: str) -> None:
        lines = max(1, _open_tqdm_bars())
        make_room = _DOWN * lines + _UP * lines  # At the bottom of the screen, this scrolls.
        go_below = f"{_SAVE_CURSOR}{_DOWN * lines}\r"
        self._stderr.write(f"{make_room}{go_below}{text}{_ERASE_REST}{_RESTORE_CURSOR}")


def _open_tqdm_bars() -> int:
    """Return the number of the program's tqdm bars. They begin on the cursor's line."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return len(getattr(tqdm, "_instances", ()))
