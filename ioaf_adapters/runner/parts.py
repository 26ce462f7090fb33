"""Saves and gathers the parts of the report that child processes leave beside it.

Each child process that runs an attack saves a report of its own, whose name has the run's id. At
the end of the run, `conclusion.py` gathers these parts, joins them and deletes their files.
"""

import glob
import os
import socket
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..reporting import Report, describe_error, examples_file, files
from ..reporting.data import Run
from ..reporting.examples import Examples
from .output import tagged
from .plan import Plan


def new_path(plan: Plan, run_id: str) -> Path:
    """Return a path for this process's part, which no process on any host shares."""
    process = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
    return tagged(Path(plan.output), f"{run_id}-{process}")


def save(part: Report, path: Path, plan: Plan) -> None:
    """Save a part, and its examples if the run asks for them."""
    part.save(path, permissions_from=plan.output)
    destination = plan.examples or plan.proof
    if destination and part.evaluations:
        examples_file.store(part.evaluations, _examples_path(path, plan), destination)


def gather(plan: Plan, run_id: str) -> tuple[list[Report], list[Path]]:
    """Return the run's parts, and the files that may be deleted once those have been saved.

    A part that cannot be read becomes an empty one that says so, and its file is not listed.
    """
    output = Path(plan.output)
    pattern = f"{glob.escape(output.stem)}.{run_id}-*"
    parts = []
    read_files = []
    for path in sorted(output.parent.glob(pattern)):
        try:
            parts.append(_load(path, plan))
            read_files += [path, _examples_path(path, plan)]
        except Exception as error:
            cause = f"a child process's part is left out ({describe_error(error)})"
            parts.append(Report((), Run(partial=True, ended_by=cause)))
    return parts, read_files


def _examples_path(part: Path, plan: Plan) -> Path:
    """Return the path of a part's examples.

    A killed run leaves this file behind. So it is not hidden, and lies where the user wanted the
    examples to go.
    """
    name = f"examples-of-{part.name}.npz"
    destination = plan.examples or plan.proof
    if destination and not files.is_special(Path(destination)):
        return Path(destination).with_name(name)
    return part.with_name(name)


def _load(path: Path, plan: Plan) -> Report:
    part = Report.load(path)
    examples_path = _examples_path(path, plan)
    evaluations = [replace(evaluation, examples=Examples()) for evaluation in part.evaluations]
    with suppress(FileNotFoundError, ValueError):  # The process may have died before it saved them.
        evaluations = examples_file.restored(evaluations, examples_path)
    return Report(evaluations, part.run)
