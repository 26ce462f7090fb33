"""Runs pins in their own processes, and keeps the recorded results."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import environments
from .environments import HERE, Pin

Results = dict[str, dict[str, dict[str, Any]]]  # pin, then library

RESULTS = HERE / "results"


def worker(
    package: str, cache: Path, device: str, only: str, output: Path, stand_ins: Sequence[str] = ()
) -> list[str]:
    """An interpreter's arguments for running one library's cells."""
    arguments = [package, cache.resolve(), device, only, output, *stand_ins]
    return ["-m", "compat_matrix.worker", *map(str, arguments)]


def run(
    pin: Pin, cache: Path, device: str, only: str, sources: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    """`only` is "all", "quick" or one attack's name."""
    from . import subject  # imports torch

    folder = environments.prepare(pin, cache, sources)
    subject.prepare(cache)
    python, packages = str(environments.interpreter(pin, folder)), [] if pin.python else [folder]
    results = {}
    for package in pin.libraries:
        with tempfile.TemporaryDirectory() as scratch, environments.checkout(packages) as env:
            output = Path(scratch) / "cells.json"
            command = [python, *worker(package, cache, device, only, output, pin.stand_ins)]
            done = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{pin.name} crashed in {package}:\n{done.stderr[-3000:]}")
            results[package] = json.loads(output.read_text())
    return results


def recorded(device: str) -> Results:
    path = RESULTS / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(device: str, name: str, libraries: dict[str, dict[str, Any]]) -> None:
    results = recorded(device) | {name: libraries}
    ordered = {pin: results[pin] for pin in environments.pins() if pin in results}
    (RESULTS / f"{device}.json").write_text(as_json(ordered, depth=4))


def as_json(document: Any, depth: int) -> str:
    """One line for each value at that depth, so that a diff shows which cells or tests changed."""

    def text(value: Any, level: int) -> str:
        if not isinstance(value, dict) or level == depth:
            return json.dumps(value)
        indent = "\n" + " " * level
        items = (f"{indent} {json.dumps(key)}: {text(value[key], level + 1)}" for key in value)
        return "{" + ",".join(items) + indent + "}"

    return text(document, 0) + "\n"
