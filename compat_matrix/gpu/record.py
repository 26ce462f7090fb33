"""A run as plain data, and how one that was made on a GPU is kept in the checkout."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import environments, runner
from .processes import Entry

Run = dict[str, Any]  # docs/hardware.md lists its keys

PARTS = ("matrix", "speed", "tests")
UNSOUND = ("failed", "cut short")


def counts(entries: Iterable[Entry]) -> str:
    found = Counter(entry["status"] for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in found.most_common()) or "not run"


def is_sound(run: Run) -> bool:
    return not any(entry["status"] in UNSOUND for part in PARTS for entry in run[part].values())


def save(run: Run, path: Path) -> None:
    path.write_text(runner.as_json(run, depth=2))


def kept() -> Run | None:
    return json.loads(_home().read_text()) if _home().exists() else None


def keep(run: Run) -> None:
    """Makes it the checkout's last run, and gives its cells to the pins of the same releases."""
    if not isinstance(run, dict) or not {"device", "machine", *PARTS} <= run.keys():
        raise ValueError("it is not the run.json of a run")
    if run["device"] != "cuda":
        raise ValueError(f"it ran on the {run['device']}, and only a run on a GPU is recorded")
    for package, entry in run["matrix"].items():
        row = entry.get("row")
        if row and (pin := f"{package}-{row['version']}") in environments.pins():
            earlier = runner.recorded("cuda").get(pin, {}).get(package, {}).get("cells", {})
            if row["cells"] and len(row["cells"]) >= len(earlier):  # a slice displaces no full run
                runner.record("cuda", pin, {package: row})
    save(run, _home())


def _home() -> Path:
    return runner.RESULTS / "gpu-run.json"
