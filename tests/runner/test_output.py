"""What becomes of earlier reports, of overlapping runs, and of a report that cannot be saved."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from running import IOAF, call, ioaf_run

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation.session import Session
from ioaf_adapters.runner import journal
from ioaf_adapters.runner.conclusion import Conclusion
from ioaf_adapters.runner.plan import Plan

SAMPLE = Path(__file__).parents[1] / "formats" / "report-1.json"


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.suffix != ".py"}


def test_a_run_that_fails_at_once_leaves_the_earlier_files(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "report.json")
    (tmp_path / "found.npz").write_bytes(b"earlier")
    before = contents(tmp_path)
    done, _ = ioaf_run(tmp_path, "--examples", "found.npz", "script.py", script="import nothing_")
    assert done.returncode == 1 and "left as it is" in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_run_that_fails_later_sets_the_earlier_report_aside(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "report.json")
    script = "import untidy\nuntidy.attack(0)\n1 / 0"
    done, report = ioaf_run(tmp_path, "script.py", script=script)
    (kept,) = tmp_path.glob("report.*.json")
    assert report["partial"] and kept.read_bytes() == SAMPLE.read_bytes()
    assert done.returncode == 1 and kept.name in done.stderr


def begin(folder, name):
    return Conclusion.of(Plan(str(folder / "report.json"), [name]), name)


def seen(count):
    return ioaf.Report(ioaf.Report.load(SAMPLE).evaluations[:count])


def test_a_rerun_replaces_the_report_and_leaves_nothing_else(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "report.json")
    rerun = begin(tmp_path, "rerun")
    rerun.save_so_far(seen(1))
    assert rerun.conclude(seen(1), 0) == 0 and list(contents(tmp_path)) == ["report.json"]
    assert ioaf.Report.load(tmp_path / "report.json") == seen(1)


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_runs_keep_both_reports(order, tmp_path, capfd):
    runs = []
    for count in (1, 2):
        runs.append((run := begin(tmp_path, f"run{count}"), seen(count)))
        run.save_so_far(seen(1))
    for run, report in runs[::order]:
        run.conclude(report, 0)
    saved = {each.name: len(ioaf.Report.load(each).evaluations) for each in tmp_path.iterdir()}
    assert saved == {"report.json": 2, "report.run1.json": 1}
    assert "another run has written" in capfd.readouterr().err


@pytest.mark.parametrize(("status", "expected"), [(0, 2), (7, 7)])
def test_a_full_disk_costs_one_line(status, expected, tmp_path, capfd, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "report.json").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    assert begin(tmp_path, "run").conclude(seen(1), status) == expected
    *summary, last = capfd.readouterr().err.splitlines()
    assert (
        last == f"ioaf: the report was not saved: {tmp_path}/report.json: No space left on device."
    )
    assert "verdict" in summary[2] and contents(tmp_path) == {"report.json": b"earlier"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-o", "/dev/full", "script.py"],
        ["run", "--examples", "/dev/full", "script.py"],
        ["run", "--examples", "x" * 300, "script.py"],
        ["report", SAMPLE, "--html", "/dev/full"],
        ["report", SAMPLE, "--html", "nowhere/page.html"],
        ["demo", "-o", "nowhere/report.json"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments))[-40:],
)
def test_no_command_answers_a_bad_output_with_a_traceback(arguments, tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(2)")
    done = call(tmp_path, *IOAF, *arguments)
    (path,) = (each for each in map(str, arguments) if each.startswith(("/dev", "x", "nowhere")))
    assert done.returncode == 2 and path in done.stderr.splitlines()[-1]
    assert all(line.startswith("ioaf: ") for line in done.stderr.splitlines() if line)


def test_the_pytest_plugin_reports_a_full_disk(pytester):
    pytester.makepyfile("def test_nothing(): assert True")
    result = pytester.runpytest_subprocess("--ioaf-report=/dev/full")
    result.stdout.fnmatch_lines(["ioaf: the report was not saved: /dev/full: No space left*"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR and not result.errlines


def test_the_journal_takes_a_fixed_share_of_a_long_run(monkeypatch):
    """On a simulated clock: a call takes 10 ms, and a write 3 ms plus 20 microseconds a call."""
    now, calls, writing, written = 0.0, 0, [0.0] * 5, []

    def save(_):
        nonlocal now
        now += (cost := 0.003 + 2e-5 * calls)
        writing[(calls - 1) // 10_000] += cost
        written.append(calls)

    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda: now))
    kept = journal.Journal(Session(), Plan("report.json", []), save)
    for _ in range(50_000):
        now, calls = now + 0.01, calls + 1
        kept.update()
    assert max(writing) / 10_000 < 0.0003 and written[:50] == list(range(1, 51))
    kept.catch_up()
    assert written[-1] == 50_000
