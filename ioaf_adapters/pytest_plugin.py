"""`pytest --ioaf`, and the fixture `ioaf_audit`. Unless one is used, no hook runs for any test."""

from __future__ import annotations  # pytest 6 lacks most of the types that are named below

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from .patching.api import Audit, audit
from .reporting import Report, ReportError, storage, suite
from .reporting.notices import explain, printable
from .reporting.privacy import public_text, stand_in

_LONGEST_PARAMETERS = 100  # Longer ones in a test's id are data, and no description.
_AUDITS: WeakKeyDictionary[pytest.Item, list[Audit]] = WeakKeyDictionary()  # pytest 6 has no stash


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ioaf", "indicators of attack failure")
    group.addoption("--ioaf", action="store_true", help="watch each test's attacks, and sum up")
    group.addoption("--ioaf-report", metavar="FILE", help="also save the report; implies --ioaf")
    group.addoption("--ioaf-all", action="store_true", help="list every verdict; implies --ioaf")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ioaf(**options): options for the ioaf_audit fixture")
    if any(map(config.getoption, ("--ioaf", "--ioaf-report", "--ioaf-all"))):
        config.pluginmanager.register(_Watcher(config), "ioaf-watcher")


@pytest.fixture
def ioaf_audit(request: pytest.FixtureRequest) -> Iterator[Audit]:
    """Watches the test's attacks without changing them. `.report` has what was seen so far."""
    marker = request.node.get_closest_marker("ioaf")
    with audit(**{"fix": False, **(marker.kwargs if marker else {})}) as run:
        _AUDITS.setdefault(request.node, []).append(run)
        yield run


class _Watcher:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: dict[str, Report] = {}
        self._unsaved: str | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        with audit(fix=False) as run:
            _AUDITS[item] = [run]
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        if call.when == "teardown":  # as plain data, which xdist can send between processes
            runs = _AUDITS.get(item, [])
            seen = Report(each for run in runs for each in run.report.evaluations)
            outcome.get_result().ioaf = seen.to_dict()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        document = getattr(report, "ioaf", None)
        if document and document["evaluations"]:
            self._reports[report.nodeid] = Report(*storage.decode(document, report.nodeid))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        path, is_worker = (
            self._config.getoption("--ioaf-report"),
            hasattr(self._config, "workerinput"),
        )
        if not path or is_worker:
            return
        whole, target = self._whole(), self._config.invocation_params.dir / path
        if session.exitstatus and not whole.evaluations and target.is_file():
            self._unsaved = f"{path} is an earlier run's, and was left as it is"
            return
        try:
            whole.save(target)
        except (OSError, ReportError) as error:
            self._unsaved = f"the report was not saved: {explain(error)}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ioaf")
        seen = {test: report.evaluations for test, report in sorted(self._reports.items())}
        lines = suite.verdicts(seen) if self._config.getoption("--ioaf-all") else ()
        for line in (*lines, *suite.faults(seen)):
            terminalreporter.line(line)
        if self._unsaved:
            terminalreporter.line(f"ioaf: {printable(self._unsaved)}", red=True)

    def _whole(self) -> Report:
        """Each evaluation has the name of its test, unless it was given one."""
        return Report(
            replace(each, name=each.given_name or _public_name(test))
            for test, report in self._reports.items()
            for each in report.evaluations
        )


def _public_name(test: str) -> str:
    """Return a test's id. It spells out the test's parameters, so it may need some hidden."""
    function, _, rest = test.partition("[")
    parameters = rest.removesuffix("]")
    if len(parameters) <= _LONGEST_PARAMETERS and public_text(parameters) == parameters:
        return test
    return f"{function}[{stand_in(parameters)}]"
