"""The lock that lets several processes append to one search's file.

Optuna keeps a search as a journal, to which processes append lines. state.py gives it this lock.
"""

import os
import time
from pathlib import Path

from ..._interruptions import ignoring

ABANDONED_SECONDS = 5.0  # A process holds the lock only while it appends one line.
_POLL_SECONDS = 0.005
_REMOVAL_SECONDS = 1.0  # Windows denies access to a file while another process removes it.


class JournalLock:
    """A file beside the journal, which only one process can create.

    Optuna's default lock is a symbolic link, which needs a privilege on Windows. Its other lock
    waits for ever if a killed process has left such a link, and the link leads nowhere.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._path = Path(f"{journal}.lock")
        self._held: tuple[int, int] | None = None

    def acquire(self) -> bool:
        """Wait for the lock. One that stays unchanged for `ABANDONED_SECONDS` is taken over."""
        seen = None
        seen_since = time.monotonic()
        while not self._create():
            stamp = self._stamp()
            if stamp != seen:
                seen = stamp
                seen_since = time.monotonic()  # The file's own time may be another host's.
            elif time.monotonic() - seen_since > ABANDONED_SECONDS:
                self._path.unlink(missing_ok=True)
            time.sleep(_POLL_SECONDS)
        self._held = self._stamp()
        try:
            self._drop_unfinished_line()
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        """Remove the lock, unless another process has taken it over."""
        if self._stamp() == self._held:
            self._path.unlink(missing_ok=True)

    def _create(self) -> bool:
        """Return False if the lock is taken."""
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while True:
            try:
                self._path.touch(exist_ok=False)
                return True
            except FileExistsError:
                return False
            except PermissionError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)

    def _stamp(self) -> tuple[int, int] | None:
        """Return what tells this lock file from the next one, or None if there is none."""
        with ignoring(OSError):
            status = self._path.lstat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _drop_unfinished_line(self) -> None:
        """A killed process may have left half a line, which would spoil the line after it."""
        with self._journal.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
