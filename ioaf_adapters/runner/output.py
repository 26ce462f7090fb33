"""Writes the files of a run in such a way that no other run's file is lost without a word.

A run rewrites its report many times. The first write sets aside the file that was there, and
`conclusion.py` decides at the end whether to keep that. If another run writes to the same name
meanwhile, that run keeps the name, and our file stays under a spare one.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._interruptions import ignoring, raise_if_interruption
from ..reporting import files

# Launchers of distributed jobs put a process's rank into one of these variables.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def path_for_this_rank(path: Path) -> Path:
    """Tag the path on every rank but the first, since a launcher gives all the same command."""
    for variable in _RANK_VARIABLES:
        rank = os.environ.get(variable, "0")
        if rank.isdigit() and int(rank) > 0:
            return tagged(path, f"rank{int(rank)}")
    return path


def tagged(path: Path, tag: str) -> Path:
    """Return the path with the tag before its suffix, as in `report.TAG.json`."""
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def _stamp(path: Path) -> str | None:
    """Return a text that differs once the file has been replaced, or None if there is no file."""
    with ignoring(OSError):
        status = path.stat()
        return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"
    return None


@dataclass
class OutputFile:
    """One file that a run writes. The fields are plain data, to be handed over at an exec."""

    name: str
    run_id: str
    stamp: str | None = None  # The file had this stamp when we found it, or last wrote it.
    is_written: bool = False  # We have written the file at least once.
    is_taken: bool = False  # Another run has written to this name since we began.

    @classmethod
    def at(cls, name: str, run_id: str) -> "OutputFile":
        """Return the output with this name, and note what is there now."""
        if files.is_special(Path(name)):  # It is a device or a pipe, which is simply written to.
            return cls(name, run_id)
        return cls(os.path.realpath(name), run_id, _stamp(Path(name)))

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def spare(self) -> Path:
        """Return where our file is first written, and where it stays if the name is taken."""
        return tagged(self.path, self.run_id)

    @property
    def earlier(self) -> Path:
        """Return where the file that we found is set aside."""
        return tagged(self.path, f"before-{self.run_id}")

    @property
    def holds_another(self) -> bool:
        """Return whether there is a file at this name that is not ours."""
        if not self.path.is_file():
            return False
        return not self.is_written or _stamp(self.path) != self.stamp

    def write(self, save: Callable[[Path], None]) -> None:
        """Write the file by calling `save` with a path."""
        if files.is_special(self.path):
            save(self.path)
            return
        try:
            # The slow part comes first, so that the check and the renaming are one moment.
            save(self.spare)
        except OSError as error:
            raise_if_interruption(error)
            raise OSError(error.errno, error.strerror or str(error), self.name) from None

        present_stamp = _stamp(self.path)
        if present_stamp not in (None, self.stamp):
            self.is_taken = True
        if self.is_taken:
            return
        if present_stamp and not self.is_written:
            os.replace(self.path, self.earlier)
        self.stamp = _stamp(self.spare)
        self.is_written = True
        os.replace(self.spare, self.path)
