"""A pytest plugin that writes each outcome down at once, so that a kill loses none."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import pytest

from .processes import Outcome, failure


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="a file for lines of JSON: [test, outcome]")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to this process
        config.pluginmanager.register(_Writer(config.getoption("--outcomes")))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Should the time run out, let it take the slow tests, and not those of the hardware."""
    items.sort(key=_turn)


def _turn(item: pytest.Item) -> int:
    if item.path.name == "test_accelerator.py":
        return 0
    if item.name.startswith("test_every_attack_of_"):  # Each would hold a worker for minutes.
        return 3
    return 2 if "slow" in item.keywords else 1


class _Writer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._collected = False

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self._collected:
            self._collected = True
            for test in ids:
                self._write(test, {"status": "cut short"})  # until a later line says otherwise

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            text = report.longreprtext
            print(f"\n{report.nodeid}\n{text}")  # pytest itself would wait until the end
            errors = re.findall(r"^E +([\w.]+(?:Error|Exception): .*|assert .*)", text, re.M)
            self._write(report.nodeid, failure(errors[-1] if errors else text.strip()))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is to fail"
            self._write(report.nodeid, {"status": "skipped", "note": reason})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.pytest_collectreport(report)
        if report.passed and report.when == "call":
            self._write(report.nodeid, {"status": "passed", "seconds": round(report.duration, 1)})

    def _write(self, test: str, outcome: Outcome) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([test, outcome]) + "\n")
