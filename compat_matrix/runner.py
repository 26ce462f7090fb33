"""Runs the cells of a pin in processes of their own, and keeps the recorded results.

A pin is one set of installed releases. Each of its libraries gives one row, which holds the
versions, the names of all attacks (`inventory`) and a cell for each attack that was run.
"""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import environments
from .environments import HERE, Pin

Row = dict[str, Any]
Results = dict[str, dict[str, Row]]  # by pin, and then by library

RESULTS = HERE / "results"


def worker(
    package: str, cache: Path, device: str, only: str, output: Path, stand_ins: Sequence[str] = ()
) -> list[str]:
    """Return an interpreter's arguments for running one library's cells."""
    arguments = [package, cache.resolve(), device, only, output, *stand_ins]
    return ["-m", "compat_matrix.worker", *map(str, arguments)]


def run(
    pin: Pin, cache: Path, device: str, only: str, sources: Mapping[str, str] | None = None
) -> dict[str, Row]:
    """Install the pin if need be, and return the row of each of its libraries.

    `only` is "all", "quick" or one attack's name. `sources` is as in `environments.prepare`.
    """
    from . import subject  # imports torch

    folder = environments.prepare(pin, cache, sources)
    subject.prepare(cache)
    python = str(environments.interpreter(pin, folder))
    packages = [] if pin.python else [folder]
    results = {}
    for package in pin.libraries:
        with tempfile.TemporaryDirectory() as scratch, environments.checkout(packages) as env:
            output = Path(scratch) / "cells.json"
            command = [python, *worker(package, cache, device, only, output, pin.stand_ins)]
            command.append(f"--framework={pin.framework}")
            done = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{pin.name} crashed in {package}:\n{done.stderr[-3000:]}")
            results[package] = json.loads(output.read_text())
    return results


def recorded(device: str) -> Results:
    """Return the committed results for "cpu" or "cuda"."""
    path = RESULTS / f"{device}.json"
    if not path.exists():
        return {}
    return json.loads(path.read_text())


def record(device: str, name: str, libraries: dict[str, Row]) -> None:
    """Replace the recorded rows of the pin with this name."""
    results = recorded(device) | {name: libraries}
    ordered = {pin: results[pin] for pin in environments.pins() if pin in results}
    (RESULTS / f"{device}.json").write_text(as_json(ordered, depth=4))


def as_json(document: Any, depth: int) -> str:
    """Return JSON with a line for each value at that depth, so that a diff shows what changed."""

    def text(value: Any, level: int) -> str:
        if not isinstance(value, dict) or level == depth:
            return json.dumps(value)
        indent = "\n" + " " * level
        items = (f"{indent} {json.dumps(key)}: {text(value[key], level + 1)}" for key in value)
        return "{" + ",".join(items) + indent + "}"

    return text(document, 0) + "\n"
