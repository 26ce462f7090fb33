"""The parts of the report that child processes leave beside it."""

import glob
import os
import socket
import uuid
from pathlib import Path

from ..reporting import Report, describe_error, examples, files
from ..reporting.data import Run
from .output import tagged
from .plan import Plan


def new_path(plan: Plan, run: str) -> Path:
    process = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
    return tagged(Path(plan.output), f"{run}-{process}")


def save(part: Report, path: Path, plan: Plan) -> None:
    part.save(path, permissions_from=plan.output)
    if plan.examples and part.evaluations:
        part.save_examples(_examples_path(path, plan), permissions_from=plan.examples)


def gather(plan: Plan, run: str) -> tuple[list[Report], list[Path]]:
    """The run's parts, and the files that they make needless. One that is unreadable is empty."""
    output, parts, read = Path(plan.output), [], list[Path]()
    for path in sorted(output.parent.glob(f"{glob.escape(output.stem)}.{run}-*")):
        try:
            parts.append(_load(path, plan))
            read += path, _examples_path(path, plan)
        except Exception as error:
            cause = f"a child process's part is left out ({describe_error(error)})"
            parts.append(Report((), Run(partial=True, ended_by=cause), []))
    return parts, read


def _examples_path(part: Path, plan: Plan) -> Path:
    """A killed run leaves this file, so it is visible, and lies where the examples were to go."""
    name = f"examples-of-{part.name}.npz"
    if plan.examples and not files.is_special(Path(plan.examples)):
        return Path(plan.examples).with_name(name)
    return part.with_name(name)


def _load(path: Path, plan: Plan) -> Report:
    part = Report.load(path)
    kept = _examples_path(path, plan)
    count = len(part.evaluations)
    found = examples.read(kept, count) if kept.exists() else [{}] * count
    return Report(part.evaluations, part.run, found)
