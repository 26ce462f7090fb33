"""Programs that replace their streams, swallow exceptions, or leave by a side door."""

import signal
import subprocess
import sys

import pytest
from running import ENVIRONMENT, IOAF, call, ioaf_run

HEAD = "import os, signal, sys\nfrom untidy import NET, Logger, attack\n"
TERM = "os.kill(os.getpid(), signal.SIGTERM)"


def run(folder, script, *flags):
    return ioaf_run(folder, *flags, "script.py", script=script)


def samples(report):
    return [each["samples"] for each in report["evaluations"]]


def names(folder):
    return sorted(each.name for each in folder.iterdir() if each.name != "__pycache__")


@pytest.mark.costly
@pytest.mark.slow
def test_a_logger_changes_nothing_and_the_last_quick_calls_are_saved(tmp_path):
    script = f"""{HEAD}
import atexit
sys.stdout = sys.stderr = Logger(sys.stdout)
atexit.register(attack, 0)
print("mine")
for number in range(1, 80):
    attack(number)
"""
    done, report = run(tmp_path, script, "--no-probes")
    assert (done.returncode, done.stdout) == (0, "mine\n") and "verdict" in done.stderr
    assert sum(samples(report)) == 480 and not report["partial"]


@pytest.mark.parametrize(
    "damage",
    ["sys.stderr.close()", "sys.stderr = sys.stdout = None", "sys.stderr = io.StringIO()"],
)
def test_the_summary_outlives_the_programs_stderr(damage, tmp_path):
    script = f"import io, sys, ioaf_adapters\nioaf_adapters.patch_all()\n{damage}"
    watched, _ = run(tmp_path, script)
    plain = call(tmp_path, sys.executable, "script.py")
    assert (watched.returncode, plain.returncode) == (3, 0)
    assert all(each.stderr.startswith("ioaf: no attack was seen") for each in (watched, plain))


def test_a_full_stderr_keeps_the_exit_status(tmp_path):
    (tmp_path / "script.py").write_text(
        "import ioaf_adapters\n"
        "ioaf_adapters.patch_all()\n"
        "ioaf_adapters.reporting.warn('a notice')\n"
    )
    with open("/dev/full", "w") as full:
        statuses = [
            subprocess.call([*command, "script.py"], cwd=tmp_path, stderr=full, env=ENVIRONMENT)
            for command in ([sys.executable], [*IOAF, "run"])
        ]
    assert statuses == [0, 3]


@pytest.mark.slow
def test_sigterm_in_a_measurement_passes_a_bare_except(tmp_path):
    script = f"""{HEAD}
attack(0)
def terminate(module, inputs, output):
    if sys.stdout is not sys.__stdout__:  # the pass is one of ours
        {TERM}
    return output + 0
NET.register_forward_hook(terminate)
for number in range(1, 9):
    try:
        attack(number)
    except:
        print("swallowed", flush=True)
"""
    done, report = run(tmp_path, script)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "")
    assert "partial: the program was terminated" in done.stderr and "verdict" in done.stderr
    assert report["partial"] and 6 <= sum(samples(report)) <= 12
    assert names(tmp_path) == ["report.json", "script.py"]


@pytest.mark.slow
def test_sigterm_in_a_repair_says_that_it_was_not_done(tmp_path):
    script = f"{HEAD}attack(0)\nNET.register_forward_pre_hook(lambda *_: {TERM})"
    done, report = run(tmp_path, script, "--repair")
    assert done.returncode == -signal.SIGTERM and "--repair was not done" in done.stderr
    assert report["partial"] and samples(report) == [6]


def test_the_programs_own_handler_finds_the_default_and_can_return_to_it(tmp_path):
    script = f"""
import os, signal
def handler(*_):
    print("mine", before == signal.SIG_DFL, flush=True)
    signal.signal(signal.SIGTERM, before)
print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
before = signal.signal(signal.SIGTERM, handler)
{TERM}
{TERM}
"""
    done, report = run(tmp_path, script)
    expected = call(tmp_path, sys.executable, "script.py")
    assert (done.stdout, done.returncode) == (expected.stdout, -signal.SIGTERM)
    assert report["ended_by"] == "the program was terminated"


@pytest.mark.slow
def test_max_samples_ends_a_program_that_swallows_the_exception(tmp_path):
    script = f"""{HEAD}
for number in range(80):
    try:
        attack(number)
        print(number)
    except:
        pass
print("went on")
"""
    done, report = run(tmp_path, script, "--max-samples", "12")
    assert (done.returncode, done.stdout) == (0, "0\n1\n") and samples(report) == [12]
    assert "--max-samples" in report["ended_by"]


@pytest.mark.costly
@pytest.mark.slow
def test_check_sees_both_sides_of_an_exec_and_an_os_exit(tmp_path):
    script = f"""{HEAD}
attack(len(sys.argv))
if len(sys.argv) == 1:
    os.execlp(sys.executable, sys.executable, "script.py", "again")
os._exit(0)
"""
    done, report = run(tmp_path, script, "--check")
    assert done.returncode == 1 and done.stderr.count("verdict   unreliable") == 1
    assert samples(report) == [12] and not report["partial"]
    assert names(tmp_path) == ["report.json", "script.py"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(0)", 3), ("os._exit(9)", 9), ("os.execlp('sh', 'sh', '-c', 'exit 5')", 5)],
)
def test_a_side_door_keeps_the_status_and_the_summary(ending, status, tmp_path):
    done, report = run(tmp_path, f"import os\nprint('never flushed', end='')\n{ending}")
    assert (done.returncode, report["partial"]) == (status, status != 3)
    assert "no attack was seen" in done.stderr
    assert done.stdout == call(tmp_path, sys.executable, "script.py").stdout


@pytest.mark.costly
@pytest.mark.slow
def test_pools_of_every_kind_are_repaired(tmp_path):
    script = f"""{HEAD}
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
if __name__ == "__main__":
    fork, spawn = map(multiprocessing.get_context, ("fork", "spawn"))
    with fork.Pool(2) as pool:
        pool.map(attack, range(4), 1)
    with spawn.Pool(1) as pool:
        pool.map(attack, range(4, 6))
    left_open = ProcessPoolExecutor(1, fork), fork.Pool(1)
    left_open[0].submit(attack, 6)
    left_open[1].apply(attack, [7])
"""
    done, report = run(tmp_path, script, "--repair")
    assert done.returncode == 0 and not report["partial"] and sum(samples(report)) == 48
    for each in report["evaluations"]:
        accuracy = each["accuracy"]
        assert accuracy["repaired"] == pytest.approx(each["repair"][-1]["accuracy"])
        assert accuracy["repaired"] < accuracy["best_point"]
    assert names(tmp_path) == ["report.json", "script.py"]


@pytest.mark.costly_except("True")
@pytest.mark.slow
@pytest.mark.parametrize("in_task", [False, True])
def test_a_terminated_worker_makes_the_report_partial_only_in_its_task(in_task, tmp_path):
    script = f"""{HEAD}
import multiprocessing.util
def terminate():
    {TERM}
def work():
    attack(0)
    terminate() if {in_task} else multiprocessing.util.Finalize(None, terminate, exitpriority=999)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
"""
    _, report = run(tmp_path, script)
    assert samples(report) == [6] and report["partial"] == in_task


def test_an_error_in_the_shutdown_of_threads_is_only_printed(tmp_path):
    script = """
import atexit, threading
atexit.register(print, "last")
threading._register_atexit(int, "no number")
"""
    done, report = run(tmp_path, script)
    plain = call(tmp_path, sys.executable, "script.py")
    assert (done.returncode, done.stdout) == (3, plain.stdout) and not report["partial"]
    assert all(each.stderr.count("ValueError: invalid literal") == 1 for each in (done, plain))


@pytest.mark.slow
def test_a_killed_child_is_not_repaired_and_fails_the_check(tmp_path):
    script = f"""{HEAD}
if not os.fork():
    attack(0)
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
"""
    done, report = run(tmp_path, script, "--repair", "--check")
    findings = {each["code"]: each["message"] for each in report["evaluations"][0]["findings"]}
    assert findings["not-measured"].startswith("--repair was not done: a child process was killed")
    assert done.returncode == 1 and "--check fails, since the report is partial" in done.stderr


@pytest.mark.slow
def test_under_patch_all_workers_speak_for_themselves(tmp_path):
    (tmp_path / "script.py").write_text(f"""{HEAD}
import ioaf_adapters, multiprocessing
ioaf_adapters.patch_all()
sys.stderr = Logger(sys.stderr)
worker = multiprocessing.get_context("fork").Process(target=attack, args=[0])
worker.start()
worker.join()
""")
    done = call(tmp_path, sys.executable, "script.py")
    assert done.returncode == 0 and done.stderr.count("6 samples)") == 1
    assert "runs attacks" in done.stderr and "worker processes are not counted" in done.stderr
    assert names(tmp_path) == ["script.py"]
