"""The parts of the report that child processes leave beside it."""

import glob
import os
import socket
import uuid
from pathlib import Path

from ..reporting import Report, describe_error, examples
from ..reporting.data import Run
from .output import tagged
from .plan import Plan


def new_path(plan: Plan, run: str) -> Path:
    process = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
    return tagged(Path(plan.output), f"{run}-{process}")


def save(part: Report, path: Path, plan: Plan) -> None:
    part.save(path)
    if plan.examples and part.evaluations:
        part.save_examples(_examples_path(path))


def gather(plan: Plan, run: str) -> tuple[list[Report], list[Path]]:
    """The run's parts, and the files that they make needless. One that is unreadable is empty."""
    output, parts, read = Path(plan.output), [], list[Path]()
    for path in sorted(output.parent.glob(f"{glob.escape(output.stem)}.{run}-*")):
        try:
            parts.append(_load(path))
            read += path, _examples_path(path)
        except Exception as error:
            cause = f"a child process's part is left out ({describe_error(error)})"
            parts.append(Report((), Run(partial=True, ended_by=cause), []))
    return parts, read


def _examples_path(part: Path) -> Path:
    return part.with_name(f".{part.name}.npz")


def _load(path: Path) -> Report:
    part, kept = Report.load(path), _examples_path(path)
    count = len(part.evaluations)
    found = examples.read(kept, count) if kept.exists() else [{}] * count
    return Report(part.evaluations, part.run, found)
