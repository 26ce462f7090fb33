"""`ioaf evaluate` resumes after a kill, and shares its work under torchrun."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluating import (
    COMMAND,
    evaluate,
    evaluations,
    gradient_passes,
    set_up,
    truly_robust,
    without_times,
)
from running import IOAF, call

from ioaf_adapters import cli
from ioaf_adapters.evaluator.progress_folder import ProgressFolder

OPTIONS = ["--eps", "0.01", "0.03", "--chunk-size", "10", "--proof", "proof.npz"]
PROGRESS = Path("ioaf-report.json.progress")


def stop_after(passes, number):
    Path("signal.txt").write_text(f"{number} {gradient_passes() + passes}")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_resumes_with_the_same_result(project, number):
    set_up(project, range(30))
    assert evaluate(*OPTIONS, "-o", "whole.json") == 0
    whole_run = gradient_passes()
    Path("proof.npz").unlink()

    stop_after(whole_run * 6 // 10, number)
    stopped = call(project, *IOAF, *COMMAND, *OPTIONS)
    if number == signal.SIGINT:
        assert stopped.returncode == 130
        assert stopped.stderr.endswith("To resume, run the same command again\n")
    assert not stopped.stdout
    assert not Path("ioaf-report.json").exists()
    assert not Path("proof.npz").exists()
    assert PROGRESS.stat().st_mode & 0o077 == 0

    before = gradient_passes()
    assert evaluate(*OPTIONS) == 0
    assert gradient_passes() - before < 0.7 * whole_run
    assert [*map(without_times, evaluations())] == [*map(without_times, evaluations("whole.json"))]
    assert cli.main(["verify", "proof.npz", *COMMAND[1:5]]) == 0
    assert not PROGRESS.exists()


def other_weights():
    weights = torch.load("linear.pt")
    weights["weight"][3, 401] += 1e-2
    torch.save(weights, "linear.pt")


def other_code():
    model = sys.modules["exact"].Linear
    forward = model.forward
    model.forward = lambda self, x: forward(self, x.sqrt())


def other_last_sample():
    data = dict(np.load("digits.npz"))
    data["x"][-1, 0, 0] += 1
    np.savez("digits.npz", **data)


@pytest.mark.parametrize(
    ("change", "arguments", "part"),
    [
        (other_weights, [], "model"),
        (other_code, [], "model"),
        (other_last_sample, [], "data"),
        (None, ["--eps", "0.02", "--seed", "1"], "--eps and --seed"),
    ],
)
def test_the_progress_of_another_evaluation_is_refused(project, capsys, change, arguments, part):
    set_up(project, range(12))
    stop_after(200, signal.SIGINT)
    assert evaluate(*OPTIONS) == 130
    stored = sorted(PROGRESS.iterdir())
    if change:
        change()
    assert evaluate(*OPTIONS, *arguments) == 2
    assert f"differs in its {part}. Give --restart" in capsys.readouterr().err
    assert sorted(PROGRESS.iterdir()) == stored
    assert evaluate(*OPTIONS, *arguments, "--budget", 0, "--restart") == 0
    assert not PROGRESS.exists()


def test_a_folder_in_use_or_of_the_users_is_left_alone(project, capsys):
    set_up(project, range(4))
    with ProgressFolder(project / "ioaf-report.json").held():
        assert evaluate(*OPTIONS) == 2
        assert "another ioaf evaluate is working" in capsys.readouterr().err
        assert PROGRESS.exists()
    PROGRESS.mkdir()
    (PROGRESS / "1.json").write_text("mine")
    assert evaluate(*OPTIONS, "--restart") == 2
    assert (PROGRESS / "1.json").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.costly_except("30")
@pytest.mark.parametrize("samples", [30, 1])
def test_ranks_share_the_samples_and_one_writes_the_result(project, samples):
    x, y = set_up(project, range(samples))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--eps", "0.03", "--proof", "proof.npz"]
    done = call(project, *torchrun, "-m", "ioaf_adapters", *COMMAND, *options)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the clean accuracy is") == done.stderr.count("the report is in") == 1
    assert "each rank repairs" not in done.stderr
    (evaluation,) = evaluations()
    assert evaluation.records["repaired"] == truly_robust(x, y, 0.03)
    assert (gradient_passes(rank=1) > 50) == (samples > 1)
    assert cli.main(["verify", "proof.npz", *COMMAND[1:5]]) == 0
    assert not PROGRESS.exists()
