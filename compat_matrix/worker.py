"""Runs one library's cells inside a pin's environment, and writes them as JSON."""

import argparse
import importlib
import json
import platform
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from .machine import hardware, installed_version


def run(
    package: str, cache: Path, device: str, only: str, framework: str
) -> Iterator[dict[str, Any]]:
    """Yield the library's row before the first cell and after each, so that a kill loses none."""
    import numpy
    import torch

    from . import catalogue, cell, subject

    torch.backends.cudnn.deterministic = True
    model, x, y = subject.load(subject.prepare(cache), device)
    entries = catalogue.inventory(package, framework)
    chosen = {
        name: entry
        for name, entry in entries.items()
        if only in ("all", name) or (only == "quick" and name in catalogue.QUICK)
    }
    cells: dict[str, cell.Cell] = {}
    row = {
        "version": installed_version(package),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "hardware": hardware(device),
        "inventory": list(entries),
        "cells": cells,
    }
    if framework != "torch":
        row["framework"] = f"{framework} {importlib.import_module(framework).__version__}"
    yield row
    for name, entry in chosen.items():
        cells[name] = cell.test(entry, model, x, y)
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("package", "cache", "device", "only", "output"):
        parser.add_argument(name)
    parser.add_argument("stand_ins", nargs="*")
    parser.add_argument("--framework", default="torch")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.modules.update({name: mock.MagicMock() for name in given.stand_ins})
    draft = Path(f"{given.output}.draft")  # so that a kill leaves a whole file
    for so_far in run(given.package, Path(given.cache), given.device, given.only, given.framework):
        draft.write_text(json.dumps(so_far) + "\n")
        draft.replace(given.output)
