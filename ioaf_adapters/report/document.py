"""The public `Report`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from . import storage
from .data import Evaluation


class Report:
    """What was seen of some evaluations. `print(report)` gives it as plain text."""

    def __init__(self, evaluations: Iterable[Evaluation] = ()) -> None:
        self.evaluations: tuple[Evaluation, ...] = tuple(evaluations)

    def to_dict(self) -> dict[str, Any]:
        """The report in its stored format."""
        return storage.encode(self.evaluations)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. The file is replaced whole or not at all."""
        storage.write(self.to_dict(), Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a saved report. Raises `ReportError` if the file is not one."""
        return cls(storage.read(Path(path)))

    def show(self, file: IO[str] | None = None) -> None:
        """Print the report, in colour if `file` (stdout by default) is a terminal."""
        from . import terminal  # rich is slow to import, and most runs need it only at exit

        terminal.show(self.evaluations, file)

    def __str__(self) -> str:
        from . import terminal

        return terminal.plain(self.evaluations)

    def __repr__(self) -> str:
        return f"<Report of {len(self.evaluations)} evaluation(s)>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.evaluations == other.evaluations
