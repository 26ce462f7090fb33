"""The three parts of the GPU run: a slice of the matrix, the speed benchmarks and the tests.

Each part stops at a deadline, and returns an outcome for each library, benchmark or test.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import environments, runner
from ..environments import ROOT
from .processes import Ended, Launcher, Outcome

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
    "photos": "passes.py",
    "counts": "passes.py",
    "repair": "passes.py",
    "memory": "costs.py",
    "call": "costs.py",
    "handwritten": "costs.py",
    "cnn": "speed.py",
    "robust": "speed.py",
    "many": "speed.py",
    "resnet": "speed.py",
}
_SCRIPT_OPTIONS = {
    # The machine has no network, so this takes the ResNet-18 that pyautoattack ships.
    "passes.py": ["--photos=cifar10"],
    "costs.py": ["--first-calls=50", "--rounds=1"],
    "speed.py": ["--samples=1024", "--rounds=3"],
}


@dataclass(frozen=True)
class Plan:
    """What is to run. `libraries` says of each chosen library whether it is installed."""

    launcher: Launcher
    device: str
    libraries: Mapping[str, bool]
    benchmarks: Sequence[str]
    tests: Sequence[str]
    jobs: int

    @property
    def installed(self) -> list[str]:
        return [library for library, present in self.libraries.items() if present]


def matrix(plan: Plan, deadline: float) -> dict[str, Outcome]:
    """Run the quick slice of each library. An outcome's `row` is as in the matrix's results."""
    absent = {"status": "not run", "note": "it is not installed"}
    results = {PACKAGES[library]: absent for library in plan.libraries}
    files = {PACKAGES[name]: plan.launcher.folder / f"{name}.json" for name in plan.installed}
    cache = environments.default_cache()
    commands = [
        runner.worker(package, cache, plan.device, "quick", file) for package, file in files.items()
    ]
    endings = []
    for first in range(0, len(commands), plan.jobs):
        endings += plan.launcher.run(commands[first : first + plan.jobs], deadline)
    for package, ended in zip(files, endings, strict=True):
        outcome = results[package] = ended.outcome()
        for row in _lines(files[package]):
            outcome["row"] = row
            failed = [name for name, cell in row["cells"].items() if cell["status"] == "failed"]
            if failed:
                outcome.update(status="failed", note=", ".join(failed))
    return results


def speed(plan: Plan, deadline: float) -> dict[str, Outcome]:
    """Run one benchmark at a time. A missed target is in its `rows`, and is no failure."""
    if not plan.installed:
        note = "there is no library"
        return {case: {"status": "not run", "note": note} for case in plan.benchmarks}
    results: dict[str, Outcome] = {}
    waiting = list(dict.fromkeys(plan.benchmarks))
    while waiting:
        # The cases of a script share a process, since starting one takes as long as a case.
        script = BENCHMARKS[waiting[0]]
        cases = [case for case in waiting if BENCHMARKS[case] == script]
        file = plan.launcher.folder / f"{cases[0]}.jsonl"
        options = [f"--device={plan.device}", f"--json={file}", *_SCRIPT_OPTIONS[script]]
        command = [str(ROOT / "benchmarks" / script), *cases, *options, "--libraries"]
        (ended,) = plan.launcher.run([[*command, *plan.installed]], deadline)
        results |= case_outcomes(cases, _lines(file), ended)
        waiting = [case for case in waiting if case not in results]
    return results


def case_outcomes(cases: Sequence[str], lines: Sequence[Any], ended: Ended) -> dict[str, Outcome]:
    """Return the outcomes of the cases that a process reached. The last gets the process's own."""
    results: dict[str, Outcome] = {}
    remaining_lines = iter(lines)
    for case in cases:
        outcome = results[case] = {"status": "passed", "rows": []}
        for line in remaining_lines:
            if "finished" in line:
                outcome["seconds"] = line["seconds"]
                break
            outcome["rows"].append(line)
        if "seconds" not in outcome:
            break
    outcome.update(ended.outcome())
    return results


def tests(plan: Plan, deadline: float) -> dict[str, Outcome]:
    """Run the tests that take the `device` fixture, and need no network."""
    file = plan.launcher.folder / "outcomes.jsonl"
    command = [
        *("-m", "pytest", *(str(ROOT / test) for test in plan.tests), f"--device={plan.device}"),
        *("-m", "device and not download", "--costly", "--continue-on-collection-errors"),
        *("--quiet", "--tb=short", "--no-summary"),
        *(f"--numprocesses={plan.jobs}", "--dist=load", "--maxschedchunk=2"),
        *("-p", f"{__package__}.plugin", f"--outcomes={file}", "-p", "no:cacheprovider"),
    ]
    (ended,) = plan.launcher.run([command], deadline)
    return outcomes(_lines(file), ended)


def outcomes(lines: Sequence[Any], ended: Ended) -> dict[str, Outcome]:
    """Return each test's last outcome, and one for pytest unless those explain how it ended."""
    results: dict[str, Outcome] = dict(lines)
    is_explained = ended.code == 0 or (ended.code == 1 and results)
    if not is_explained:
        results["pytest"] = ended.outcome()
    return results


def _lines(path: Path) -> list[Any]:
    """Return the JSON values in a file, which a killed process may have cut short or never made."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]
