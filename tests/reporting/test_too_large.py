"""A report that does not fit in memory is refused in one line."""

import subprocess
import sys
from pathlib import Path

import pytest
from running import IOAF

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.runner.conclusion import Conclusion
from ioaf_adapters.runner.plan import Plan

SAMPLE = str(Path(__file__).parents[1] / "formats" / "report-1.json")
MEGABYTE = 2**20
LOAD = """
import sys, ioaf_adapters as ioaf
try:
    ioaf.Report.load(sys.argv[1])
except ioaf.ReportError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
"""


def out_of_memory(*_):
    raise MemoryError


@pytest.mark.costly_except("report")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("stage", ["reading", "parsing"])
@pytest.mark.parametrize(
    "command",
    [[*IOAF, "report"], [*IOAF, "compare", SAMPLE], [sys.executable, "-c", LOAD]],
    ids=["report", "compare", "load"],
)
def test_under_a_real_limit(command, stage, tmp_path):
    def limit():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (200 * MEGABYTE, 200 * MEGABYTE))

    path = tmp_path / "report.json"
    with path.open("w") as file:
        if stage == "reading":
            file.truncate(900 * MEGABYTE)
        else:
            file.write('{"format": 1, "evaluations": [], "x": [' + "0.5," * 8_000_000 + "0]}")
    done = subprocess.run([*command, path], preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.removeprefix("ioaf: ") == f"{path} does not fit in memory\n"


@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        ("reporting.storage.decode", ["report", SAMPLE]),
        ("reporting.document.named", ["report", SAMPLE]),
        ("reporting.document.combine", ["report", SAMPLE, SAMPLE]),
        ("reporting.document.Overview", ["report", SAMPLE, "--csv"]),
        ("cli.compare.between", ["compare", SAMPLE, SAMPLE]),
    ],
)
def test_at_any_later_step_of_a_command(step, arguments, monkeypatch, capfd):
    monkeypatch.setattr(f"ioaf_adapters.{step}", out_of_memory)
    assert main(arguments) == 2
    assert capfd.readouterr().err.endswith("does not fit in memory\n")


@pytest.mark.parametrize("step", ["document.combine", "storage.encode", "storage.as_json"])
@pytest.mark.parametrize(("status", "expected"), [(0, 2), (7, 7)])
def test_at_the_end_of_a_run(step, status, expected, tmp_path, monkeypatch, capfd):
    report = ioaf.Report.load(SAMPLE)
    path = tmp_path / "report.json"
    path.write_text("earlier")
    monkeypatch.setattr(f"ioaf_adapters.reporting.{step}", out_of_memory)
    assert Conclusion.of(Plan(str(path), ["eval.py"]), "run").conclude(report, status) == expected
    assert capfd.readouterr().err.endswith("does not fit in memory.\n")
    assert path.read_text() == "earlier"
