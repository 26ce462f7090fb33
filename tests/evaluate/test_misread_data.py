"""`ioaf evaluate` names a mistake before it attacks anything."""

import sys

import numpy as np
import pytest
import torch
from evaluating import evaluate, evaluations, gradient_passes, set_up
from running import IOAF, call
from subjects import digits_as_bytes, save_digits, write

SWAPPED = np.array([0, 7, 2, 3, 4, 5, 6, 1, 8, 9])
MISTAKES = {
    "shuffled labels": (
        lambda x, y: (x, np.random.permutation(y)),
        "A blind guess would get 10.0%",
    ),
    "two classes swapped": (lambda x, y: (x, SWAPPED[y]), "takes label 1 as 7, label 7 as 1"),
    "labels from 1": (lambda x, y: (x, y + 1), "the labels run from 1 to 10"),
    "inverted": (lambda x, y: (255 - x, y), "black and white are exchanged"),
    "transposed": (lambda x, y: (x.transpose(0, 2, 1), y), "rows and columns are exchanged"),
    "floats up to 255": (lambda x, y: (x.astype(float), y), "--divide-by 255"),
    "normalised": (
        lambda x, y: (x / 80 - 0.4, y),
        "outside the bounds [0, 1]. If they are normalised",
    ),
    "blank": (lambda x, y: (0 * x, y), "for every input"),
    "regression": (lambda x, y: (x, y + 0.5), "no whole numbers"),
    "NaN": (lambda x, y: (np.where(y[:, None, None] == y[9], np.nan, x), y), "NaN or infinity in"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_misread_data_stops_the_run_and_leaves_the_earlier_report(project, capsys, mistake):
    change, message = MISTAKES[mistake]
    x, y = change(*digits_as_bytes(200))
    np.savez("digits.npz", x=x, y=y)
    (project / "ioaf-report.json").write_text("earlier")
    command = ["evaluate", "models.py:standard", "digits.npz", "--device", "cpu"]
    assert evaluate("--eps", 0.1, command=command) == 2
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert not printed.out
    assert (project / "ioaf-report.json").read_text() == "earlier"
    assert not list(project.glob("*.progress"))


def test_a_missing_normalisation_and_reversed_colours_are_named(project, capsys):
    source = """
        from ioaf_adapters import zoo
        network = zoo.load("standard")
        normalising = lambda: lambda x: network(0.3081 * x[:, :1] + 0.1307) * (x.amin() < 0)
        red = lambda: lambda x: network(x[:, :1])
    """
    write(project / "nets.py", source)
    x, y = digits_as_bytes(60)
    np.savez("rgb.npz", x=np.stack([x, 0 * x, 0 * x], 1), y=y)
    np.savez("bgr.npz", x=np.stack([0 * x, 0 * x, x], 1), y=y)
    assert evaluate("nets.py:normalising", "rgb.npz", "--eps", 0.1, command=["evaluate"]) == 2
    assert "if they are normalised" in capsys.readouterr().err
    assert evaluate("nets.py:red", "bgr.npz", "--eps", 0.1, command=["evaluate"]) == 2
    assert "red and blue are exchanged" in capsys.readouterr().err


def test_folders_in_another_order_than_the_models_are_named(project, capsys):
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    save_digits(project / "digits", 100, words)
    assert evaluate("models.py:standard", "digits", "--eps", 0.1, command=["evaluate"]) == 2
    assert "--classes FILE" in capsys.readouterr().err


def test_bytes_of_a_small_range_are_not_taken_for_dark_pixels(project, capsys):
    x, y = set_up(project, range(100))
    np.savez("levels.npz", x=(16 * x).round().byte(), y=y)
    arguments = "models.py:adversarial", "levels.npz", "--eps"
    assert evaluate(*arguments, 0.1, command=["evaluate"]) == 2
    assert "range only from 0 to 0.06275" in capsys.readouterr().err
    assert evaluate(*arguments, 0.01, command=["evaluate"]) == 2
    assert "give --divide-by 16" in capsys.readouterr().err


def test_a_weak_model_is_no_mistake(project):
    x, y = set_up(project, range(200))
    np.savez("digits.npz", x=x, y=torch.where(torch.rand(200) < 0.7, torch.randint(10, (200,)), y))
    assert evaluate("--eps", 0.01, "--budget", 0) == 0
    assert evaluations()[0].accuracy.clean < 0.4


def test_the_check_can_be_overruled_and_the_verdict_then_speaks_of_all_samples(project, capsys):
    x, y = set_up(project, range(90))
    np.savez("digits.npz", x=x, y=(y + 1) % 10)
    assert evaluate("--eps", 0.01, "--no-clean-check", "--chunk-size", 30, "--proof", "p.npz") == 2
    assert "the proof was not saved" in capsys.readouterr().err
    (evaluation,) = evaluations()
    assert evaluation.verdict == "invalid"
    assert any("of 90 inputs are classified" in finding.message for finding in evaluation.findings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "8"], "give --eps 8/255"),
        (["--eps", "128", "--norm", "L2"], "give --eps 128/255"),
        (["-o", "missing/report.json"], "cannot be written: there is no folder"),
        (["--proof", "."], "cannot be written: it is a folder"),
        (["--proof", "digits.npz"], "digits.npz is an input"),
        (["-o", "exact.py"], "exact.py is an input"),
        (["--proof", "ioaf-report.json"], "is the report"),
        (["--certified", "radii.npy"], "radii >= eps"),
        (["--certified", "few.npy"], "needs a flag for each of the 8 samples"),
        (["--certified", "exact.py"], "no array from numpy.save"),
        (["--reject", "11"], "reject"),
        (["--reject", "inspect:getcoroutinestate"], "the model or its detector failed"),
        (["--device", "gpu"], "--device gpu cannot be used"),
    ],
)
def test_a_bad_option_is_refused_before_the_attack(project, capsys, arguments, message):
    set_up(project, range(8))
    np.save("radii.npy", np.full(8, 0.3))
    np.save("few.npy", np.ones(3, bool))
    assert evaluate("--eps", 0.01, *arguments) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert gradient_passes() < 10


def test_the_help_needs_no_torch(tmp_path):
    done = call(tmp_path, sys.executable, "-X", "importtime", *IOAF[1:], "evaluate", "--help")
    assert "--eps" in done.stdout
    assert "| torch" not in " ".join(done.stderr.split())
