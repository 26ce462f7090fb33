"""The three parts of a run. Each gives an entry for each library, benchmark or test."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import environments, runner
from ..environments import ROOT
from .processes import Ended, Entry, Launcher

# Each library by its name in the benchmarks, and the package that the tests import for it.
PACKAGES = {
    "foolbox": "foolbox",
    "art": "art",
    "torchattacks": "torchattacks",
    "cleverhans": "cleverhans",
    "autoattack": "pyautoattack",
    "secmlt": "secmlt",
}
# The cases that need only the installed packages and seconds, with their scripts.
BENCHMARKS = {
    "cnn": ["speed.py"],
    "resnet": ["speed.py"],
    "robust": ["speed.py"],
    "many": ["speed.py", "--samples=1024"],
    "memory": ["costs.py"],
    "call": ["costs.py"],
}


@dataclass(frozen=True)
class Plan:
    """`libraries` says of each chosen one whether it is installed."""

    launcher: Launcher
    device: str
    libraries: Mapping[str, bool]
    benchmarks: Sequence[str]
    tests: Sequence[str]
    jobs: int

    @property
    def installed(self) -> list[str]:
        return [library for library, present in self.libraries.items() if present]


def matrix(plan: Plan, deadline: float) -> dict[str, Entry]:
    """The quick slice of each library. An entry's `row` is as in the matrix's results."""
    absent = {"status": "not run", "note": "it is not installed"}
    entries = {PACKAGES[library]: absent for library in plan.libraries}
    files = {PACKAGES[it]: plan.launcher.folder / f"{it}.json" for it in plan.installed}
    cache = environments.default_cache()
    commands = [runner.worker(it, cache, plan.device, "quick", file) for it, file in files.items()]
    groups = (commands[first : first + plan.jobs] for first in range(0, len(commands), plan.jobs))
    endings = [ended for group in groups for ended in plan.launcher.run(group, deadline)]
    for package, ended in zip(files, endings, strict=True):
        entry = entries[package] = ended.entry()
        for row in _lines(files[package]):
            entry["row"] = row
            if failed := [name for name, it in row["cells"].items() if it["status"] == "failed"]:
                entry.update(status="failed", note=", ".join(failed))
    return entries


def speed(plan: Plan, deadline: float) -> dict[str, Entry]:
    """One benchmark at a time. A missed target is in its `rows`, and is no failure."""
    if not plan.installed:
        return {it: {"status": "not run", "note": "there is no library"} for it in plan.benchmarks}
    entries = {}
    for case in plan.benchmarks:
        (script, *own), file = BENCHMARKS[case], plan.launcher.folder / f"{case}.jsonl"
        options = [f"--device={plan.device}", f"--json={file}", "--rounds=3", *own]
        command = [str(ROOT / "benchmarks" / script), case, *options, "--libraries"]
        (ended,) = plan.launcher.run([[*command, *plan.installed]], deadline)
        entries[case] = ended.entry() | {"rows": _lines(file)}
    return entries


def tests(plan: Plan, deadline: float) -> dict[str, Entry]:
    """Those that take the `device` fixture, and need no network."""
    file = plan.launcher.folder / "outcomes.jsonl"
    command = [
        *("-m", "pytest", *(str(ROOT / each) for each in plan.tests), f"--device={plan.device}"),
        *("-m", "device and not download", "--continue-on-collection-errors"),
        *("--quiet", "--tb=short", "--no-summary"),
        *(f"--numprocesses={plan.jobs}", "--dist=load", "--maxschedchunk=2"),
        *("-p", f"{__package__}.plugin", f"--outcomes={file}", "-p", "no:cacheprovider"),
    ]
    (ended,) = plan.launcher.run([command], deadline)
    return outcomes(_lines(file), ended)


def outcomes(lines: Sequence[Any], ended: Ended) -> dict[str, Entry]:
    """Each test's last entry, and one for pytest itself unless those explain how it ended."""
    entries: dict[str, Entry] = dict(lines)
    is_explained = ended.code == 0 or (ended.code == 1 and entries)
    return entries if is_explained else entries | {"pytest": ended.entry()}


def _lines(path: Path) -> list[Any]:
    """The JSON values in a file, which a killed process may have left half written or unmade."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(True) if line.endswith("\n")]
