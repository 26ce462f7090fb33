"""Keeps a process's part of the report on disk while it runs."""

import glob
import os
import socket
import time
import uuid
from dataclasses import replace
from pathlib import Path

from ..evaluation.session import LOCK, Session, report_of
from ..reporting import Report
from .plan import Plan

# A report that takes longer than this to write is written after only some of the calls.
_CHEAP_SECONDS = 0.05
_SHARE_OF_TIME = 0.03


def own_path(output: Path) -> Path:
    """Ranks that a launcher started with the same command must not overwrite one another."""
    for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"):
        if os.environ.get(name, "0").isdigit() and (rank := int(os.environ.get(name, "0"))):
            return output.with_name(f"{output.stem}.rank{rank}{output.suffix}")
    return output


def child_path(output: Path, run: str) -> Path:
    name = f"{output.stem}.{run}-{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
    return output.with_name(name + output.suffix)


def examples_path(part: Path) -> Path:
    """Where a child leaves the examples that go with its part of the report."""
    return part.with_name(f".{part.name}.npz")


def child_paths(output: Path, run: str) -> list[Path]:
    return sorted(output.parent.glob(f"{glob.escape(output.stem)}.{run}-*"))


class Journal:
    def __init__(self, session: Session, plan: Plan, path: Path) -> None:
        self.path = path
        self._session, self._plan = session, plan
        self._next = 0.0

    def report(self, ended_by: str | None, partial: bool) -> Report:
        seen = report_of(self._session)
        known = {"command": self._plan.command, "options": self._plan.options()}
        seen.run = replace(seen.run, partial=partial, ended_by=ended_by, **known)  # type: ignore[arg-type]
        return seen

    def save(self, report: Report, is_child: bool) -> None:
        report.save(self.path)
        if is_child and self._plan.examples and report.evaluations:
            report.save_examples(examples_path(self.path))

    def update(self, is_child: bool = False) -> None:
        """Until the run ends and says otherwise, the file says that it is partial."""
        start = time.monotonic()
        if start >= self._next:
            with LOCK:
                self.save(self.report(None, partial=True), is_child)
            spent = time.monotonic() - start
            self._next = start + spent / _SHARE_OF_TIME * (spent > _CHEAP_SECONDS)
