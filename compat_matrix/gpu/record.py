"""Saves the outcome of a GPU run as JSON, and keeps the latest real one in the checkout."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import environments, runner
from .processes import Outcome

Run = dict[str, Any]  # docs/hardware.md lists its keys

PARTS = ("matrix", "speed", "tests")
UNSOUND = ("failed", "cut short")


def counts(results: Iterable[Outcome]) -> str:
    """Return a text such as "12 passed, 1 failed"."""
    statuses = Counter(outcome["status"] for outcome in results).most_common()
    return ", ".join(f"{count} {status}" for status, count in statuses) or "not run"


def is_sound(run: Run) -> bool:
    return not any(outcome["status"] in UNSOUND for part in PARTS for outcome in run[part].values())


def save(run: Run, path: Path) -> None:
    path.write_text(runner.as_json(run, depth=2))


def kept() -> Run | None:
    """Return the checkout's latest run, or None if nothing has run on a GPU."""
    if not _kept_file().exists():
        return None
    return json.loads(_kept_file().read_text())


def keep(run: Run) -> None:
    """Make it the checkout's latest run, and give its cells to the pins of the same releases."""
    if not isinstance(run, dict) or not {"device", "machine", *PARTS} <= run.keys():
        raise ValueError("it is not the run.json of a run")
    if run["device"] != "cuda":
        raise ValueError(f"it ran on the {run['device']}, and only a run on a GPU is recorded")
    for package, outcome in run["matrix"].items():
        row = outcome.get("row")
        if not row:
            continue
        pin = f"{package}-{row['version']}"
        if pin in environments.pins():
            earlier = runner.recorded("cuda").get(pin, {}).get(package, {}).get("cells", {})
            if row["cells"] and len(row["cells"]) >= len(earlier):  # a slice displaces no full run
                runner.record("cuda", pin, {package: row})
    save(run, _kept_file())


def _kept_file() -> Path:
    return runner.RESULTS / "gpu-run.json"
