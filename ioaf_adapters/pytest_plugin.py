"""Our pytest plugin, which provides the option `pytest --ioaf` and the fixture `ioaf_audit`.

With `--ioaf`, each test runs inside an `audit` that only watches, and the summary lists the
evaluations that failed. With the fixture, a test can make assertions about its own attacks. pytest
loads this plugin into every project that has our package installed, so unless one of the two is
used, no hook of ours runs for any test.
"""

from __future__ import annotations  # pytest 6 lacks most of the types that are named below.

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from .patching.api import Audit, audit
from .reporting import Report, ReportError, storage, suite
from .reporting.notices import explain, printable
from .reporting.privacy import public_text, stand_in

_LONGEST_PARAMETERS = 100  # Longer parameters in a test's id are data, and no description.

# This has the audits of each test. pytest 6 has no stash to keep them in.
_AUDITS: WeakKeyDictionary[pytest.Item, list[Audit]] = WeakKeyDictionary()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ioaf", "indicators of attack failure")
    group.addoption(
        "--ioaf",
        action="store_true",
        help="watch the attacks of each test, and sum up their failures at the end",
    )
    group.addoption(
        "--ioaf-report",
        metavar="FILE",
        help="also save the report of all tests to FILE; this implies --ioaf",
    )
    group.addoption(
        "--ioaf-all",
        action="store_true",
        help="also list the verdict of every evaluation; this implies --ioaf",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ioaf(**options): options for the ioaf_audit fixture")
    if any(map(config.getoption, ("--ioaf", "--ioaf-report", "--ioaf-all"))):
        config.pluginmanager.register(_SuiteWatcher(config), "ioaf-watcher")


@pytest.fixture
def ioaf_audit(request: pytest.FixtureRequest) -> Iterator[Audit]:
    """Watch this test's attacks without changing them. `.report` has what was seen so far.

    The marker `@pytest.mark.ioaf(...)` passes further options to `ioaf_adapters.audit`.
    """
    options: dict[str, Any] = {"fix": False}
    marker = request.node.get_closest_marker("ioaf")
    if marker:
        options.update(marker.kwargs)
    with audit(**options) as test_audit:
        _AUDITS.setdefault(request.node, []).append(test_audit)
        yield test_audit


class _SuiteWatcher:
    """Has the hooks of `--ioaf`. Under xdist, workers watch and the controller sums up."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports_by_test: dict[str, Report] = {}
        self._why_unsaved: str | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        """Run a test, with its set-up and teardown, inside an audit."""
        with audit(fix=False) as test_audit:
            _AUDITS[item] = [test_audit]
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        """Attach our report to pytest's, as plain data that xdist can send between processes."""
        outcome = yield
        if call.when == "teardown":
            evaluations: list[Any] = []
            for test_audit in _AUDITS.get(item, []):
                evaluations += test_audit.report.evaluations
            outcome.get_result().ioaf = Report(evaluations).to_dict()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Collect the report that is attached to pytest's."""
        document = getattr(report, "ioaf", None)
        if document and document["evaluations"]:
            self._reports_by_test[report.nodeid] = Report(*storage.decode(document, report.nodeid))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Save the report of all tests, if `--ioaf-report` asks for it."""
        name = self._config.getoption("--ioaf-report")
        is_xdist_worker = hasattr(self._config, "workerinput")
        if not name or is_xdist_worker:
            return
        report = self._report_of_all_tests()
        path = self._config.invocation_params.dir / name
        if session.exitstatus and not report.evaluations and path.is_file():
            self._why_unsaved = f"{name} is an earlier run's, and was left as it is"
            return
        try:
            report.save(path)
        except (OSError, ReportError) as error:
            self._why_unsaved = f"the report was not saved: {explain(error)}"
            if not session.exitstatus:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ioaf")
        reports = sorted(self._reports_by_test.items())
        evaluations_by_test = {test: report.evaluations for test, report in reports}
        lines: list[str] = []
        if self._config.getoption("--ioaf-all"):
            lines += suite.verdicts(evaluations_by_test)
        lines += suite.faults(evaluations_by_test)
        for line in lines:
            terminalreporter.line(line)
        if self._why_unsaved:
            terminalreporter.line(f"ioaf: {printable(self._why_unsaved)}", red=True)

    def _report_of_all_tests(self) -> Report:
        """Join the reports. Each evaluation gets the name of its test, unless it was given one."""
        evaluations = []
        for test, report in self._reports_by_test.items():
            for evaluation in report.evaluations:
                name = evaluation.given_name or _public_name(test)
                evaluations.append(replace(evaluation, name=name))
        return Report(evaluations)


def _public_name(test: str) -> str:
    """Return a test's id for the report. It spells out the test's parameters, which may be data."""
    function, _, rest = test.partition("[")
    parameters = rest.removesuffix("]")
    if len(parameters) <= _LONGEST_PARAMETERS and public_text(parameters) == parameters:
        return test
    return f"{function}[{stand_in(parameters)}]"
