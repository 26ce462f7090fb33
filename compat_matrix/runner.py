"""Runs pins in their own processes, and keeps the recorded results."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import environments
from .environments import HERE, Pin

Results = dict[str, dict[str, dict[str, Any]]]  # pin, then library


def run(
    pin: Pin, cache: Path, device: str, only: str, sources: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    """`only` is "all", "quick" or one attack's name."""
    from . import subject  # imports torch

    folder, subject_file = environments.prepare(pin, cache, sources), subject.prepare(cache)
    settings = {
        "PYTHONPATH": environments.search_path(pin, folder),
        "OMP_NUM_THREADS": "1",
    }
    results = {}
    for package in pin.libraries:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "cells.json"
            arguments = [package, subject_file, device, only, output, *pin.stand_ins]
            python = environments.interpreter(pin, folder)
            command = list(map(str, [python, "-m", "compat_matrix.worker", *arguments]))
            done = subprocess.run(
                command, env=os.environ | settings, cwd=scratch, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{pin.name} crashed in {package}:\n{done.stderr[-3000:]}")
            results[package] = json.loads(output.read_text())
    return results


def recorded(device: str) -> Results:
    path = HERE / "results" / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(device: str, name: str, libraries: dict[str, dict[str, Any]]) -> None:
    """One line per cell, so that a diff shows which cells changed."""
    results = recorded(device) | {name: libraries}

    def text(value: Any, depth: int) -> str:
        if not isinstance(value, dict) or depth == 4:
            return json.dumps(value)
        indent = "\n" + " " * depth
        items = (f"{indent} {json.dumps(key)}: {text(value[key], depth + 1)}" for key in value)
        return "{" + ",".join(items) + indent + "}"

    ordered = {pin: results[pin] for pin in environments.pins() if pin in results}
    (HERE / "results" / f"{device}.json").write_text(text(ordered, 0) + "\n")
