"""`ioaf evaluate` and `ioaf verify` on a linear model of digits, whose truth is known exactly."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from evaluating import evaluations, linear_layer, set_up, truly_robust, without_times
from subjects import everything, opened, save_digits, write

import ioaf_adapters as ioaf
from ioaf_adapters import cli
from ioaf_adapters.sources import SourceError, function_named

EPS = 0.03
SAMPLES = 30
MODELS = """
    import os, signal
    import jax, jax.numpy as jnp, keras, numpy as np, tensorflow as tf
    from keras import layers

    kernel, bias = np.load("linear.npz").values()

    def built(*first, activation=None):
        dense = layers.Dense(10, activation=activation)
        model = keras.Sequential([keras.Input((28, 28, 1)), *first, layers.Flatten(), dense])
        dense.set_weights([kernel, bias])
        return model

    def softmax():
        return built(layers.Dropout(0.5), activation="softmax")

    ready = built()

    def tensorflow_function():
        return tf.function(lambda x: {"logits": ready(x)})

    def jax_function():
        return jax.jit(lambda x: x.reshape(len(x), -1) @ kernel + bias)

    def rounded_in_tensorflow():
        return lambda x: ready(tf.round(x * 255) / 255)  # tensorflow obstacle

    def rounded_in_jax():
        network = jax_function()
        return lambda x: network(jnp.round(x * 255) / 255)  # jax obstacle

    def for_bytes():
        shifted = built(layers.Rescaling(1 / 255))
        shifted.layers[-1].set_weights([kernel, bias + np.arange(10) / 100])
        return shifted

    def for_normalised_colours():
        mean, std = np.float32([0.1, 0.5, 0.9]), np.float32([0.2, 0.4, 0.8])
        return lambda x: ready(tf.reduce_mean(x * std + mean, -1, keepdims=True))

    def interrupted():
        def forward(x):
            if os.path.exists("interrupt") and os.path.exists("ioaf-report.json.progress/0.json"):
                os.remove("interrupt")
                signal.raise_signal(signal.SIGINT)
            return ready(x)
        return forward

    def tensorflow_detector(scores):
        return 0.3 - tf.reduce_max(scores, axis=1)

    def jax_detector(scores):
        return 0.3 - jax.lax.top_k(scores, 1)[0][:, 0]

    def jax_margin(scores, y):
        return jnp.take_along_axis(scores, y[:, None], 1)[:, 0] - 0.3

    def _digits():
        x, y = np.load("digits.npz").values()
        return x[..., None], y

    def samples():
        return tf.data.Dataset.from_tensor_slices(_digits())

    def batches():
        return samples().map(lambda x, y: {"image": x, "label": tf.one_hot(y, 10)}).batch(7)

    def shuffled():
        return samples().shuffle(30).batch(10, drop_remainder=True).take(2)

    def endless():
        return samples().repeat()

    def tensors():
        return tuple(map(tf.constant, _digits()))

    def jax_arrays():
        return tuple(map(jnp.asarray, _digits()))
"""


@pytest.fixture
def digits(project):
    """The digits of digits.npz, beside nets.py and its weights."""
    layer = linear_layer()
    np.savez("linear.npz", kernel=layer.weight.numpy().T, bias=layer.bias.numpy())
    write(project / "nets.py", MODELS)
    return set_up(project, range(SAMPLES))


def evaluate(model, *options, data="digits.npz", eps=EPS):
    command = ["evaluate", model, data, "--eps", eps, "--budget", 300, "--no-progress", *options]
    return cli.main(list(map(str, command)))


def verify(model, *options):
    return cli.main(["verify", "proof.npz", model, "digits.npz", *options])


@pytest.mark.parametrize("model", ["softmax", "ready", "tensorflow_function", "jax_function"])
def test_each_kind_of_model_gets_the_true_accuracy_and_a_proof(model, digits, capsys):
    assert evaluate(f"nets.py:{model}", "--proof", "proof.npz") == 0
    (evaluation,) = evaluations()
    truth = truly_robust(*digits, EPS)
    assert evaluation.records["repaired"] == truth and 0 < sum(truth) < sum(
        truly_robust(*digits, 0)
    )
    assert evaluation.verdict == "no_known_failure" and not evaluation.random_model
    assert ("in JAX" if "jax" in model else "in TensorFlow") in capsys.readouterr().err

    assert verify(f"nets.py:{model}") == 0
    assert f"robust accuracy at most {np.mean(truth):.1%}" in capsys.readouterr().out
    assert verify("models.py:standard") == 1


def test_a_keras_file_is_evaluated_on_a_folder_of_images(digits, project):
    opened("nets.py:ready", "digits.npz").model.function.save("linear.keras")
    save_digits(project / "folder", SAMPLES)
    assert evaluate("linear.keras", "--proof", "proof.npz", data="folder") == 0
    (evaluation,) = evaluations()
    assert evaluation.accuracy.repaired == pytest.approx(np.mean(truly_robust(*digits, EPS)))

    # Keras itself scores the proof's examples.
    model = keras.saving.load_model("linear.keras")
    proof = np.load("proof.npz")
    points = np.stack([proof[name] for name in proof if name != "header"]).reshape(-1, 28, 28, 1)
    x, y = (values.numpy() for values in digits)
    distances = np.abs(points.reshape(-1, 1, 784) - x.reshape(1, -1, 784)).max(2)
    assert distances.min(1).max() <= EPS + 1e-6
    assert (model(points).numpy().argmax(1) != y[distances.argmin(1)]).all()
    accuracy = evaluation.accuracy
    assert len(points) == round(SAMPLES * (accuracy.clean - accuracy.repaired))


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_an_obstacle_is_opened_and_named_at_its_line(framework, digits):
    assert evaluate(f"nets.py:rounded_in_{framework}", eps="8/255") == 0
    (evaluation,) = evaluations()
    assert evaluation.records["repaired"] == truly_robust(*digits, 8 / 255)
    lines = Path("nets.py").read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {framework} obstacle")]
    assert f"round at nets.py:{number}" in Path("ioaf-report.json").read_text()


def test_a_model_for_bytes_is_stopped_until_it_gets_them(digits, capsys):
    assert evaluate("nets.py:for_bytes") == 2
    assert "give --std 1/255" in capsys.readouterr().err
    assert evaluate("nets.py:for_bytes", "--std", "1/255") == 0
    (in_the_model,) = evaluations()
    assert evaluate("nets.py:for_bytes", "--divide-by", 1, "--bounds", "0,255", eps=255 * EPS) == 0
    assert evaluations()[0].records["repaired"] == in_the_model.records["repaired"]
    assert 0 < in_the_model.accuracy.repaired < in_the_model.accuracy.clean


def test_mean_and_std_apply_to_the_last_axis(digits):
    x, y = digits
    np.savez("colours.npz", x=x[..., None].expand(-1, -1, -1, 3).numpy(), y=y.numpy())
    options = ["--mean", "0.1,0.5,0.9", "--std", "0.2,0.4,0.8"]
    assert evaluate("nets.py:for_normalised_colours", *options, data="colours.npz") == 0
    assert evaluations()[0].records["repaired"] == truly_robust(x, y, EPS)


@pytest.mark.parametrize(("model", "framework"), [("ready", "tensorflow"), ("jax_function", "jax")])
def test_a_detector_is_written_in_the_models_framework(model, framework, digits):
    reject = ["--reject", f"nets.py:{framework}_detector"]
    assert evaluate(f"nets.py:{model}", *reject, "--proof", "proof.npz") == 0
    (evaluation,) = evaluations()
    x, y = digits
    top, predicted = linear_layer()(x.flatten(1)).max(1)
    assert evaluation.records["clean"] == ((predicted == y) & (top >= 0.3)).tolist()
    assert evaluation.accuracy.repaired > np.mean(truly_robust(x, y, EPS))
    assert verify(f"nets.py:{model}", *reject) == 0


def test_a_proof_is_verified_under_a_margin_in_jax(digits, capsys):

    x, y = (values.numpy() for values in digits)
    model = function_named("nets.py:jax_function")()
    margin = function_named("nets.py:jax_margin")
    points = jax.numpy.asarray(x)
    result = ioaf.repair(model, points, y, eps=EPS, margin=margin, budget=100, progress=False)
    result.report.save_proof("proof.npz")
    held = np.mean(margin(model(result.adversarials), y) >= 0)
    assert verify("nets.py:jax_function", "--margin", "nets.py:jax_margin") == 0
    assert f"at most {held:.1%}" in capsys.readouterr().out and 0 < held < 1


@pytest.mark.parametrize("data", ["samples", "batches", "tensors", "jax_arrays"])
def test_data_comes_in_the_frameworks_own_forms(data, digits):
    x, y = everything(opened("nets.py:ready", f"nets.py:{data}"))
    assert torch.equal(x[..., 0], digits[0])
    assert torch.equal(y.argmax(1) if data == "batches" else y, digits[1])


def test_a_shuffled_dataset_gives_the_same_samples_in_another_process(digits):
    code = (
        "from subjects import *; print(everything(opened('nets.py:ready', 'nets.py:shuffled'))[1])"
    )
    path = os.pathsep.join(filter(None, sys.path))
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    _, y = everything(opened("nets.py:ready", "nets.py:shuffled"))
    assert done.stdout.strip() == str(y) and not torch.equal(y, digits[1][:20])
    assert tf.compat.v1.get_seed(None) == (None, None)


def test_bad_models_and_data_are_explained(digits):
    with pytest.raises(SourceError, match="never ends"):
        opened("nets.py:ready", "nets.py:endless")
    with pytest.raises(SourceError, match=r"there is no file lost\.keras"):
        opened("lost.keras", "digits.npz")
    Path("damaged.keras").write_text("no archive")
    with pytest.raises(SourceError, match=r"damaged\.keras cannot be loaded"):
        opened("damaged.keras", "digits.npz")
    np.savez("small.npz", x=np.zeros((4, 8, 8), "f"), y=np.arange(4))
    with pytest.raises(SourceError, match=r"JAX's inputs of shape \(2, 8, 8\).* \(at nets\.py:"):
        opened("nets.py:jax_function", "small.npz")
    np.savez("first.npz", x=np.zeros((4, 4, 14, 14), "f"), y=np.arange(4))
    with pytest.raises(SourceError, match="has its channels first, and the model accepts them"):
        opened("nets.py:jax_function", "first.npz")


def test_an_interrupted_run_resumes_only_on_the_same_weights(digits, capsys):
    options = ["--chunk-size", 15]
    assert evaluate("nets.py:interrupted", *options) == 0
    (whole,) = evaluations()
    Path("interrupt").touch()
    assert evaluate("nets.py:interrupted", *options) == 130

    kernel = sys.modules["nets"].ready.layers[-1].kernel
    trained = kernel.numpy()
    kernel.assign(trained + 1e-4 * (np.arange(784) == 1)[:, None])  # No digit has this pixel.
    assert evaluate("nets.py:interrupted", *options) == 2
    assert "differs in its model" in capsys.readouterr().err

    kernel.assign(trained)
    assert evaluate("nets.py:interrupted", *options) == 0
    assert "15 samples are finished" in capsys.readouterr().err
    assert without_times(evaluations()[0]) == without_times(whole)


def test_the_doctor_names_the_frameworks_and_no_library_fails_for_their_sake(capsys):
    assert cli.main(["doctor"]) == 0
    assert f"keras {keras.__version__}, jax {jax.__version__}" in capsys.readouterr().out
