"""The files that a run writes. No other run's report is lost to them without a word."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._interruptions import ignoring, raise_if_interruption
from ..reporting import files


def own_path(output: Path) -> Path:
    """Ranks that a launcher started with the same command must not overwrite one another."""
    for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"):
        if os.environ.get(name, "0").isdigit() and (rank := int(os.environ.get(name, "0"))):
            return tagged(output, f"rank{rank}")
    return output


def tagged(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def _stamp(path: Path) -> str | None:
    """Differs once the file has been replaced. None if there is none."""
    with ignoring(OSError):
        found = path.stat()
        return f"{found.st_ino} {found.st_mtime_ns} {found.st_size}"
    return None


@dataclass
class Output:
    """One file. What was there is set aside by the first write, and another run that writes to
    the same name meanwhile keeps it. The fields are plain data, to be handed over at an exec."""

    name: str
    run: str
    stamp: str | None = None  # of the file as we found it, or last left it
    is_written: bool = False
    is_taken: bool = False

    @classmethod
    def at(cls, name: str, run: str) -> "Output":
        if files.is_special(Path(name)):
            return cls(name, run)
        return cls(os.path.realpath(name), run, _stamp(Path(name)))

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def spare(self) -> Path:
        """Where ours stays if the name is taken."""
        return tagged(self.path, self.run)

    @property
    def earlier(self) -> Path:
        return tagged(self.path, f"before-{self.run}")

    @property
    def holds_another(self) -> bool:
        """Whether the file is there, and is not ours."""
        return self.path.is_file() and not (self.is_written and _stamp(self.path) == self.stamp)

    def write(self, save: Callable[[Path], None]) -> None:
        if files.is_special(self.path):
            save(self.path)
            return
        try:
            save(self.spare)  # the slow part, so that the check and the renaming are one moment
        except OSError as error:
            raise_if_interruption(error)
            raise OSError(error.errno, error.strerror or str(error), self.name) from None
        found = _stamp(self.path)
        self.is_taken |= found not in (None, self.stamp)
        if not self.is_taken:
            if found and not self.is_written:
                os.replace(self.path, self.earlier)
            self.stamp, self.is_written = _stamp(self.spare), True
            os.replace(self.spare, self.path)
