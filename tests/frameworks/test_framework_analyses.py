"""Each analysis takes a model of Keras or JAX, and returns that framework's arrays."""

import functools
import json
import re
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
import tensorflow as tf
import twins
from jax import numpy as jnp

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

EPS = 0.1
ARRAYS = {"keras": (tf.constant, tf.Tensor), "jax": (jnp.asarray, jax.Array)}
SHORT = {"length": 1, "trials": 4, "samples": 8, "queries": 300}
QUIET = {"progress": False}


@functools.cache
def twin(framework):
    return {"keras": twins.in_keras, "jax": twins.in_jax}[framework](zoo.load("standard"))


def samples(count):
    return tuple(part[:count].numpy() for part in zoo.mnist("test"))


def accuracy_within_ball(model, points, x, y):
    """Score the points in their own framework."""
    assert np.abs(np.asarray(points) - x).max() <= EPS + 1e-6
    return np.mean(np.asarray(model(points)).argmax(1) == y)


@pytest.fixture(params=ARRAYS)
def framework(request):
    return request.param


def test_repair_gives_the_accuracy_of_its_examples(framework):
    convert, array_type = ARRAYS[framework]
    x, y = samples(24)
    result = ioaf.repair(twin(framework), convert(x), convert(y), eps=EPS, budget=300, **QUIET)
    assert isinstance(result.adversarials, array_type)
    expected = accuracy_within_ball(twin(framework), result.adversarials, x, y)
    assert result.robust_accuracy == pytest.approx(expected)
    assert result.robust_accuracy < 0.7
    assert result.obstacles == []


def test_arrays_of_numpy_come_back_as_such(framework):
    x, y = samples(8)
    model = twin(framework)
    result = ioaf.repair(lambda x: model(x), x.astype(float), y, eps=EPS, budget=50, **QUIET)
    assert type(result.adversarials) is np.ndarray
    expected = accuracy_within_ball(model, result.adversarials, x, y)
    assert result.robust_accuracy == pytest.approx(expected)


def test_a_dataset_gives_the_samples():
    x, y = samples(8)
    dataset = tf.data.Dataset.from_tensor_slices((x, tf.one_hot(y, 10))).batch(3)
    result = ioaf.repair(twin("keras"), dataset, eps=EPS, budget=50, **QUIET)
    assert isinstance(result.adversarials, tf.Tensor)
    expected = accuracy_within_ball(twin("keras"), result.adversarials, x, y)
    assert result.robust_accuracy == pytest.approx(expected)


def test_a_model_without_gradients_is_attacked_without_them():
    x, y = samples(4)
    model = twin("keras")
    result = ioaf.repair(model.predict_on_batch, x, y, eps=EPS, budget=100, **QUIET)
    expected = accuracy_within_ball(model, result.adversarials, x, y)
    assert result.robust_accuracy == pytest.approx(expected)


def test_check_examples_finds_what_random_noise_missed(framework):
    convert, array_type = ARRAYS[framework]
    x, y = samples(32)
    noisy = (x + EPS * np.sign(np.random.randn(*x.shape))).clip(0, 1).astype("float32")
    result = ioaf.check_examples(twin(framework), convert(x), y, convert(noisy), eps=EPS, **QUIET)
    assert result.verdict == "unreliable"
    assert isinstance(result.adversarials, array_type)
    assert result.reported_accuracy == accuracy_within_ball(twin(framework), noisy, x, y)
    assert result.robust_accuracy == accuracy_within_ball(
        twin(framework), result.adversarials, x, y
    )


@pytest.mark.parametrize("library", [tf.experimental.numpy, jnp], ids=["tensorflow", "jax"])
def test_the_curve_of_a_linear_model_is_its_closed_form(library):
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(6, 2)).astype("float32")
    x = generator.normal(size=(8, 6)).astype("float32")
    direction = weights[:, 0] - weights[:, 1]
    exact = np.abs(x @ direction) / np.linalg.norm(direction)
    given = library.asarray(x)
    curve = ioaf.robustness_curve(
        lambda x: x @ weights, given, (x @ weights).argmax(1), norm="L2", bounds=None, **QUIET
    )
    assert type(curve.distances) is type(curve.adversarials) is type(given)
    assert np.asarray(curve.distances) == pytest.approx(exact, rel=0.02)
    assert curve.accuracy(np.median(exact)) == 0.5
    assert json.dumps(curve.to_dict())


@pytest.mark.parametrize("library", [tf.experimental.numpy, jnp], ids=["tensorflow", "jax"])
def test_a_margin_a_mask_and_further_inputs_are_in_the_framework_of_the_model(library):
    x = library.asarray(np.linspace(0.2, 0.8, 24, dtype="float32").reshape(6, 4))
    scales = library.asarray(np.arange(1, 7, dtype="float32"))

    def model(x, scales):
        return {"price": library.sum(x, 1) * scales}

    def margin(output, y):
        assert not type(output["price"]).__module__.startswith("torch")
        return 0.7 - library.abs(output["price"] - y)

    result = ioaf.repair(
        model,
        x,
        model(x, scales)["price"],
        eps=library.asarray(np.full((1, 4), 0.1, "float32")),
        mask=library.asarray([True, True, False, False]),
        args=(scales,),
        margin=margin,
        budget=200,
        **QUIET,
    )
    # Two features move the price by 0.2 times the scale, which passes 0.7 from a scale of 4 on.
    assert result.robust_accuracy == 0.5


def test_a_found_attack_runs_on_further_samples(framework, tmp_path):
    convert, array_type = ARRAYS[framework]
    x, y = samples(16)
    found = ioaf.search(twin(framework), convert(x[:8]), y[:8], eps=EPS, budget=SHORT, **QUIET)
    assert isinstance(found.adversarials, array_type)
    found.attack.save(tmp_path / "attack.json")
    attack = ioaf.adaptive.AdaptiveAttack.load(tmp_path / "attack.json")
    result = attack.run(twin(framework), convert(x[8:]), y[8:], **QUIET)
    expected = accuracy_within_ball(twin(framework), result.adversarials, x[8:], y[8:])
    assert result.robust_accuracy == pytest.approx(expected)


def test_the_checks_agree_with_those_in_pytorch(framework, short_convergence):
    convert, array_type = ARRAYS[framework]
    x, y = samples(4)
    source = zoo.load("adversarial")
    in_torch = ioaf.sanity_checks(zoo.load("standard"), x, y, eps=EPS, sources=[source], **QUIET)
    checked = ioaf.sanity_checks(twin(framework), convert(x), y, eps=EPS, sources=[source], **QUIET)
    assert isinstance(checked.adversarials, array_type)
    statuses = {name: check.status for name, check in checked.checks.items()}
    assert statuses == {name: check.status for name, check in in_torch.checks.items()}


def test_the_metrics_agree_with_those_in_pytorch(framework):
    x, y = samples(8)
    measured = ioaf.masking_metrics(
        twin(framework), x, y, eps=EPS, reference=zoo.load("standard"), **QUIET
    )
    for metric in measured.metrics.values():
        assert metric.mean == pytest.approx(metric.reference, rel=0.02, abs=0.01)


def test_a_program_in_pytorch_imports_no_other_framework():
    program = """
import sys, ioaf_adapters as ioaf, torchattacks
ioaf.patch_all()
model = ioaf.zoo.load("standard")
x, y = (part[:4] for part in ioaf.zoo.mnist("test"))
torchattacks.PGD(model, eps=0.1)(x, y)
ioaf.repair(model, x.numpy(), y, eps=0.1, budget=50)
assert not {"tensorflow", "keras", "jax"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_single_sigmoid_is_read_as_a_probability_on_few_samples():
    x = tf.constant([[0.1], [0.3], [0.45], [0.9]])
    result = ioaf.repair(lambda x: tf.sigmoid(4 * x - 2), x, [0, 0, 0, 1], eps=0.1, **QUIET)
    assert result.report.evaluations[0].accuracy.clean == 1
    assert result.robust_accuracy == 0.75


@pytest.mark.parametrize("form", ["classes", "one channel", "one-hot"])
def test_a_segmentation_may_have_its_classes_last(form):
    x = np.random.default_rng(0).random((2, 9, 10, 3), dtype=np.float32)
    masks = x.argmax(3)
    y = {"classes": masks, "one channel": masks[..., None], "one-hot": np.eye(3)[masks]}[form]
    result = ioaf.repair(lambda x: 5 * x, tf.constant(x), y, eps=0.1, bounds=None, **QUIET)
    leads = np.diff(np.sort(x), axis=3)[..., -1]
    assert result.robust_accuracy == pytest.approx(np.mean(leads > 0.2), abs=0.02)


def test_jax_compiles_for_few_batch_sizes():
    apply, parameters = twins.jax_parts(zoo.load("standard"))
    sizes = weakref.WeakKeyDictionary()  # What a model records elsewhere would be undone.

    def model(x):
        sizes.setdefault(apply, set()).add(len(x))
        return apply(parameters, x)

    x, y = samples(24)
    ioaf.repair(jax.jit(model), x, y, eps=EPS, budget=500, **QUIET)
    assert {8, 24} <= sizes[apply] <= {2, 3, 8, 16, 24, 32, 64, 128, 256}


def test_a_model_that_mixes_its_rows_gets_no_filling():
    def model(x):
        lead = x[:, 0] - x[:, 0].mean()
        return jnp.stack([lead, -lead], 1)

    x = jnp.linspace(0, 1, 11)[:, None] ** 3
    y = model(x).argmax(1)
    result = ioaf.repair(model, x, y, eps=0.05, budget=200, **QUIET)
    assert result.robust_accuracy == pytest.approx(
        np.mean(model(result.adversarials).argmax(1) == y)
    )


def test_a_report_names_the_framework_and_advises_no_mitigation_of_pytorch():
    model = twin("keras")
    x, y = samples(16)

    def defended(x):
        return 100 * model(tf.round(16 * x) / 16)

    checked = ioaf.check_examples(defended, tf.constant(x), y, x, eps=EPS, **QUIET)
    repaired = ioaf.repair(defended, tf.constant(x), y, eps=EPS, budget=200, **QUIET)
    for report in (checked.report, repaired.report):
        assert report.to_dict()["evaluations"][0]["framework"] == "TensorFlow"
        assert f"TensorFlow {tf.__version__}" in report.to_paragraph()
        assert not re.search(r"mitigations\.[A-Z]", json.dumps(report.to_dict()) + str(report))
