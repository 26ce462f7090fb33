"""`ioaf run` on programs for TensorFlow 1, which are in tf1_programs/.

Their model has the weights of a network of the zoo, so PyTorch can score their results by itself.
"""

import ast
import gzip
import json
import os
import re
import struct
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from manual import ROOT, examples
from running import ENVIRONMENT, IOAF

from compat_matrix import environments
from ioaf_adapters import zoo

PROGRAMS = Path(__file__).parent / "tf1_programs"
NETWORK = zoo.load("standard")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A working folder with the digits and the network's weights."""
    folder = tmp_path_factory.mktemp("tf1")
    x, y = zoo.mnist("test")
    weights = {}
    for name, layer in NETWORK.named_children():
        if hasattr(layer, "weight"):
            kernel = layer.weight.detach().numpy()
            weights[f"kernel{name}"] = (
                kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T
            )
            weights[f"bias{name}"] = layer.bias.detach().numpy()
    np.savez(folder / "digits.npz", images=x.permute(0, 2, 3, 1), labels=y, **weights)
    return folder


@pytest.fixture(scope="module")
def old_packages():
    """The folder of CleverHans 3.1, tf-keras and tf-slim."""
    (distribution, *_) = metadata.packages_distributions()["tensorflow"]
    major, minor, *_ = metadata.version(distribution).split(".")
    wanted = ["cleverhans==3.1.0", f"tf-keras=={major}.{minor}.*", "tf-slim==1.1.0"]
    pin = environments.Pin("tensorflow-1", ["cleverhans"], wanted)
    return environments.prepare(pin, environments.default_cache())


def call(folder, *command, packages=None):
    search_path = os.pathsep.join(map(str, filter(None, [packages, ENVIRONMENT["PYTHONPATH"]])))
    environment = ENVIRONMENT | {"PYTHONPATH": search_path}
    command = list(map(str, command))
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def audit(folder, *arguments, packages=None):
    """Return the program's stdout, and the report's evaluations."""
    (folder / "report.json").unlink(missing_ok=True)
    done = call(folder, *IOAF, "run", "-o", "report.json", *arguments, packages=packages)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout, json.loads((folder / "report.json").read_text())["evaluations"]


def printed_accuracy(stdout, name=""):
    return float(re.search(rf"{name} ?accuracy: ([\d.]+)%", stdout)[1]) / 100


def eight_levels(x):
    return (x * 7).round() / 7


def independent_accuracies(folder, name, defence=lambda x: x):
    """Return the accuracies on the saved inputs and results, as PyTorch scores them."""
    saved = np.load(folder / f"{name}.npz")
    accuracies = []
    for part in ("clean", "results"):
        points = torch.tensor(saved[part], dtype=torch.float32).permute(0, 3, 1, 2)
        predicted = NETWORK(defence(points)).argmax(1).numpy()
        accuracies.append(np.mean(predicted == saved["labels"]))
    return accuracies


def accuracies_of(evaluation):
    return [evaluation["accuracy"]["clean"], evaluation["accuracy"]["reported"]]


def findings_of(evaluation):
    return {finding["code"]: finding["message"] for finding in evaluation["findings"]}


def audit_each(folder, program, names, *flags, packages=None):
    """Run these functions of the program, each of which must give exactly one evaluation."""
    stdout, evaluations = audit(folder, "--legacy", *flags, program, *names, packages=packages)
    return stdout, dict(zip(names, evaluations, strict=True))


LOOPS = {
    "fed_steps": (0.08, lambda x: x),
    "behind_rounding": (0.08, eight_levels),
    "bytes_through_control_flow": (0.08 * 255, lambda x: x),
    "step_in_the_graph": (0.08, lambda x: x),
    "variable_and_separate_defence": (0.08, eight_levels),
}
UNFOLLOWED = {"loop_in_the_graph": "inside a loop", "saliency": "no query or result"}


@pytest.fixture(scope="module")
def loops(folder):
    return audit_each(folder, PROGRAMS / "loops.py", [*LOOPS, "minimum_norm", *UNFOLLOWED])


@pytest.mark.parametrize("name", LOOPS)
def test_a_hand_written_attack_gets_its_threat_model_and_its_accuracy(name, loops, folder):
    stdout, evaluations = loops
    evaluation = evaluations[name]
    eps, defence = LOOPS[name]
    assert (evaluation["norm"], evaluation["eps"]) == ("Linf", pytest.approx(eps))
    assert evaluation["bounds"] == [0, pytest.approx(eps / 0.08)]
    assert (evaluation["samples"], evaluation["scored_by"]) == (32, "program")
    assert accuracies_of(evaluation) == independent_accuracies(folder, name, defence)
    assert accuracies_of(evaluation)[1] == pytest.approx(printed_accuracy(stdout, name), abs=1e-4)
    assert evaluation["verdict"] in ("no_known_failure", "unreliable")


def test_a_penalty_on_the_distance_shows_the_norm_and_the_clean_inputs(loops, folder):
    evaluation = loops[1]["minimum_norm"]
    assert (evaluation["norm"], evaluation["minimum_norm"]) == ("L2", True)
    assert evaluation["bounds"] == [0, 1]
    assert accuracies_of(evaluation) == independent_accuracies(folder, "minimum_norm")
    assert evaluation["verdict"] in ("no_known_failure", "unreliable")


def test_an_obstacle_is_named_at_the_line_that_built_it(loops):
    evaluation = loops[1]["behind_rounding"]
    source = (PROGRAMS / "digits_model.py").read_text().splitlines()
    (line,) = [number for number, text in enumerate(source, 1) if "return tf.round" in text]
    assert f"round at digits_model.py:{line}" in findings_of(evaluation)["obstacle"]
    assert evaluation["indicators"]["I1"]["status"] == "triggered"
    assert evaluation["verdict"] == "unreliable"
    assert evaluation["framework"] == "TensorFlow 1"
    assert "mitigations" not in json.dumps(evaluation)


def test_an_attack_that_feeds_the_defence_to_its_approximation_has_a_gradient(loops):
    evaluation = loops[1]["variable_and_separate_defence"]
    assert evaluation["indicators"]["I1"]["status"] == "clear"
    assert not evaluation["on_target"]


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_any_other_input_gradient_is_listed(name, loops):
    evaluation = loops[1][name]
    assert (evaluation["attack"], evaluation["verdict"]) == (name, "not_checked")
    assert UNFOLLOWED[name] in evaluation["reason"]


@pytest.mark.parametrize(
    "control_flow", ["old", pytest.param("functional", marks=pytest.mark.costly)]
)
def test_a_seeded_random_model_with_state_runs_bit_for_bit(control_flow, folder):
    program = PROGRAMS / "random_model.py", control_flow
    expected = call(folder, sys.executable, *program)
    stdout, (evaluation, _) = audit(folder, *program)
    assert stdout == expected.stdout
    assert evaluation["random_model"] and evaluation["own_queries"] > 1000
    assert accuracies_of(evaluation)[1] == pytest.approx(printed_accuracy(stdout), abs=1e-4)


def test_the_manuals_example_is_repaired(tmp_path):
    (example,) = examples(ROOT / "docs" / "tensorflow1.md")
    (tmp_path / "evaluate.py").write_text(example)
    stdout, (evaluation,) = audit(tmp_path, "--legacy", "--repair", "evaluate.py")
    assert evaluation["accuracy"]["reported"] == printed_accuracy(stdout)
    assert evaluation["accuracy"]["repaired"] < evaluation["accuracy"]["reported"] - 0.3
    assert "sign at evaluate.py:9" in findings_of(evaluation)["obstacle"]


WITH_CLEVERHANS = {
    "symbolic_without_labels": ("FastGradientMethod", "Linf", 0.08),
    "on_arrays": ("MadryEtAl", "Linf", 0.08),
    "too_few_steps": ("BasicIterativeMethod", "L2", 2),
    "minimum_norm": ("CarliniWagnerL2", "L2", None),
}


@pytest.fixture(scope="module")
def cleverhans(folder, old_packages):
    names = [*WITH_CLEVERHANS, "unknown_threat", "trained_on"]
    return audit_each(folder, PROGRAMS / "with_cleverhans.py", names, packages=old_packages)


@pytest.mark.costly
@pytest.mark.parametrize("name", WITH_CLEVERHANS)
def test_an_attack_of_cleverhans_has_its_stated_threat_model(name, cleverhans, folder):
    stdout, evaluations = cleverhans
    evaluation = evaluations[name]
    assert (evaluation["attack"], evaluation["norm"], evaluation["eps"]) == WITH_CLEVERHANS[name]
    assert (evaluation["library"], evaluation["library_version"]) == ("cleverhans", "3.1.0")
    assert (evaluation["samples"], evaluation["scored_by"]) == (32, "program")
    assert not evaluation["inferred"] and "path-not-seen" in findings_of(evaluation)
    assert accuracies_of(evaluation) == independent_accuracies(folder, name)
    assert accuracies_of(evaluation)[1] == pytest.approx(printed_accuracy(stdout, name), abs=1e-4)


@pytest.mark.costly
def test_cleverhans_gets_a_verdict_or_a_reason(cleverhans):
    _, evaluations = cleverhans
    assert evaluations["too_few_steps"]["verdict"] == "unreliable"
    assert "threat model" in evaluations["unknown_threat"]["reason"]
    training = evaluations["trained_on"]
    assert (training["calls"], training["own_queries"]) == (3, 0)
    assert list(findings_of(training)) == ["training-loop"]


@pytest.mark.costly
def test_keras_2_is_audited_and_fixed(folder, old_packages):
    arguments = "--legacy", "--fix", PROGRAMS / "old_keras.py"
    stdout, evaluations = audit(folder, *arguments, packages=old_packages)
    for name, evaluation in zip(("by_hand", "wrapped"), evaluations, strict=True):
        clean, robust = independent_accuracies(folder, name)
        assert robust == pytest.approx(printed_accuracy(stdout, name), abs=1e-4)
        assert [evaluation["accuracy"]["clean"], evaluation["accuracy"]["best_point"]] == [
            clean,
            robust,
        ]
        assert evaluation["fixed"] and evaluation["eps"] == pytest.approx(0.08)


def write_mnist(folder):
    folder.mkdir()
    for part, split in (("train", "train"), ("t10k", "test")):
        x, y = zoo.mnist(split)
        for name, values in (("images-idx3", (255 * x[:, 0]).round()), ("labels-idx1", y)):
            header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            content = gzip.compress(header + values.byte().numpy().tobytes(), 1)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(content)


@pytest.mark.costly
def test_an_attack_that_is_trained_on_is_neither_fixed_nor_probed(tmp_path, old_packages):
    write_mnist(tmp_path / "mnist")
    program = PROGRAMS / "training.py", "--epsilon", "0.05"
    unfixed, _ = audit(tmp_path, "--legacy", "--no-probes", *program, packages=old_packages)
    stdout, (training, final) = audit(
        tmp_path, "--legacy", "--fix", *program, packages=old_packages
    )
    assert stdout.splitlines()[0] == unfixed.splitlines()[0]
    assert (training["calls"], training["fixed"]) == (60, False)
    assert "training-loop" in findings_of(training)
    assert training["own_queries"] <= 4 * 50  # The first call is only scored.
    assert (final["eps"], final["fixed"], final["samples"]) == (0.05, True, 40)
    assert final["accuracy"]["best_point"] == printed_accuracy(stdout)


def test_what_is_missing_is_named(tmp_path):
    (tmp_path / "script.py").write_text(MISSING)
    done = call(tmp_path, *IOAF, "run", "--legacy", "script.py")
    percentile, batch_norm, rnn, layers, mnist = done.stdout.splitlines()
    assert percentile.startswith("tf.contrib.distributions is not in today's TensorFlow")
    assert "tf.contrib.layers.batch_norm" in batch_norm and "pip install tf-slim" in batch_norm
    assert rnn.startswith("tf.contrib.rnn is not in today's TensorFlow")
    assert "tf.layers" in layers and "tf-keras" in layers
    assert "train-images-idx3-ubyte.gz is missing" in mnist


MISSING = """
import tensorflow as tf
from tensorflow.examples.tutorials.mnist import input_data

tf.contrib.framework.get_or_create_global_step()
for statement in [
    "tf.contrib.distributions.percentile",
    "tf.contrib.layers.batch_norm",
    "from tensorflow.contrib import rnn",
    "tf.layers.dense",
    "input_data.read_data_sets('nowhere')",
]:
    try:
        exec(statement)
    except (AttributeError, ImportError, FileNotFoundError) as error:
        print(error)
"""


@pytest.mark.costly
def test_a_program_for_todays_tensorflow_keeps_it(tmp_path, old_packages):
    (tmp_path / "script.py").write_text(
        "import keras, tensorflow as tf  # It used to have a tf.Session.\n"
        "tf.compat.v1.ConfigProto()\n"
        "print((int(tf.ones(()) + 1), keras.__version__[0], hasattr(tf, 'Session')))\n"
    )
    done = call(tmp_path, *IOAF, "run", "--legacy", "script.py", packages=old_packages)
    assert ast.literal_eval(done.stdout) == (2, "3", False)
