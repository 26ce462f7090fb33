"""Keeps the progress of `ioaf evaluate` in a folder beside its report, until it has finished.

    run.json          what is being evaluated, and where the chunks begin
    3.json            the report of chunk 3, once it is done
    3.examples.npz    its adversarial examples, if there is to be a proof
    4.0.npz           the repair of chunk 4 at the first eps, while that chunk is not done

The folder holds points that are close to the inputs, so only its owner may open it.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..reporting import files
from .request import Refusal

if sys.platform != "win32":
    import fcntl

_RUN = "run.json"
_LOCK = "lock"
# The margins on clean inputs may differ by this share of the largest, as on another device.
_SAME_MARGIN = 5e-3


class ProgressFolder:
    """The folder of the run whose report is to be saved at this path."""

    def __init__(self, report: Path) -> None:
        if files.is_special(report):  # It is a device or a pipe.
            report = Path(report.name)
        self.path = report.with_name(f"{report.name}.progress")

    def report_of(self, chunk: int) -> Path:
        return self.path / f"{chunk}.json"

    def examples_of(self, chunk: int) -> Path:
        return self.path / f"{chunk}.examples.npz"

    def repair_of(self, chunk: int, eps_number: int) -> Path:
        return self.path / f"{chunk}.{eps_number}.npz"

    @property
    def has_progress(self) -> bool:
        """Whether any attack has stored its results."""
        return any(self.path.glob("[0-9]*"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of the folder. It is removed afterwards if it has no progress."""
        is_ours = (self.path / _LOCK).exists()
        if self.path.exists() and not is_ours and any(self.path.iterdir()):
            raise Refusal(
                f"{self.path} is not ours, and is in the way: move it, or give another -o"
            )
        self.path.mkdir(mode=0o700, exist_ok=True)
        with (self.path / _LOCK).open("w") as lock:
            self._lock(lock)
            try:
                yield
            finally:
                if not self.has_progress:
                    lock.close()  # Windows and NFS remove no folder that has an open file.
                    shutil.rmtree(self.path, ignore_errors=True)

    def _lock(self, file: Any) -> None:
        if sys.platform == "win32":
            return
        with suppress(OSError):  # The file system may have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(
                    f"another ioaf evaluate is working in {self.path}: give this one another -o"
                ) from None

    def clear(self) -> None:
        """Remove all progress."""
        (self.path / _RUN).unlink(missing_ok=True)  # No run trusts what is left after a kill here.
        for file in self.path.glob("[0-9]*"):
            file.unlink()

    def begin(self, identity: dict[str, Any], margins: list[float], starts: list[int]) -> list[int]:
        """Return where the chunks begin: as in the stored run if there is one, or else at `starts`.

        The stored run must have this `identity`, whose keys are words for the user. It must also
        have these `margins` on some clean inputs, since no digest shows a change in a model's code.
        """
        if not (self.has_progress and (self.path / _RUN).exists()):
            self.clear()
            run = {"identity": identity, "margins": margins, "starts": starts}
            files.write(json.dumps(run), self.path / _RUN)
            return starts
        try:
            stored = json.loads((self.path / _RUN).read_bytes())
            differing = [key for key in identity if identity[key] != stored["identity"].get(key)]
            if not differing and not _are_same(margins, stored["margins"]):
                differing = ["model"]
            stored_starts: list[int] = stored["starts"]
        except (ValueError, KeyError, TypeError):
            raise Refusal(f"{self.path / _RUN} is damaged: give --restart to begin anew") from None
        if differing:
            raise Refusal(
                f"{self.path} holds an unfinished evaluation that differs in its "
                f"{' and '.join(differing)}. Give --restart to discard that, or another -o to "
                "keep it"
            )
        return stored_starts


def _are_same(margins: list[float], stored: list[float]) -> bool:
    tolerance = _SAME_MARGIN * max(map(abs, margins))
    return bool(np.allclose(margins, stored, rtol=0, atol=tolerance))
