"""Under `ioaf run`, no input gradient of TensorFlow or JAX vanishes, and training is no alarm."""

import re
import sys

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from running import SCRIPTS, call, ioaf_run

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation.options import Options
from ioaf_adapters.evaluation.session import Session, report_of
from ioaf_adapters.runner import gradient_hooks


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_each_input_gradient_is_listed_at_its_line_and_nothing_changes(framework, tmp_path):
    script = SCRIPTS / f"gradients_in_{framework}.py"
    bare = call(tmp_path, sys.executable, script, "--attack")
    done, report = ioaf_run(tmp_path, script, "--attack")
    assert done.returncode == bare.returncode == 0, done.stderr[-3000:]
    assert done.stdout == bare.stdout  # It says too that the training has not imported torch.

    lines = enumerate(script.read_text().splitlines(), 1)
    marks = ((number, re.search(r"# (not-covered|training-loop)$", line)) for number, line in lines)
    expected = [(f"{script.name}:{number}", mark[1]) for number, mark in marks if mark]
    listed = [(entry["site"], entry["findings"][0]["code"]) for entry in report["evaluations"]]
    assert sorted(listed) == sorted(expected)
    assert {entry["verdict"] for entry in report["evaluations"]} == {"not_checked"}
    assert "ioaf.check_examples" in done.stderr and "no attack was seen" not in done.stderr


@pytest.fixture
def session():
    """A session that lists this process's input gradients."""
    session = Session()
    gradient_hooks.install((session, Options(strict=True)))
    yield session
    gradient_hooks.remove()


def test_the_hooks_are_undone(session):
    hooked = jax.grad, tf.GradientTape.gradient
    gradient = jax.grad(lambda x: (x**2).sum())
    gradient_hooks.remove()
    assert (jax.grad, tf.GradientTape.gradient) == tuple(hook.__wrapped__ for hook in hooked)
    assert gradient(jax.numpy.ones((2, 2))).sum() == 8 and not session.calls


def test_our_own_gradients_and_a_watched_librarys_are_not_listed(session):
    from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    x = tf.random.uniform((6, 4))
    y = tf.argmax(model(x), 1)
    ioaf.repair(model, x, y, eps=0.01, budget=20, progress=False)
    with ioaf.audit(strict=True) as run:
        fast_gradient_method(model, x, 0.01, np.inf, y=y)
    assert len(run.report.evaluations) == 1 and not session.calls


def test_a_wrong_call_raises_the_frameworks_own_error(session):
    with pytest.raises(TypeError, match="requires at least 3 positional arguments"):
        jax.grad(lambda x: x, argnums=2)(1.0)
    with pytest.raises(TypeError, match="primal and tangent arguments"):
        jax.jvp(lambda x: x, 1.0, 1.0)
    with tf.GradientTape() as tape:
        loss = tf.constant(1.0)
    with pytest.raises(TypeError, match="sources"):
        tape.gradient(loss)


def halved_in_tensorflow(x):
    for _ in tf.range(2):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(x**2)
        if tf.reduce_sum(x) > 0:
            x = x - tape.gradient(loss, x) / 4
    return x


def halved_in_jax(x):
    return x - 3 * jax.grad(lambda x: (x**2).sum())(x) / 8


@pytest.mark.parametrize(
    ("attack", "around", "array", "title"),
    [
        (halved_in_tensorflow, lambda function: function, tf.constant, "TensorFlow"),
        (halved_in_tensorflow, tf.function, tf.constant, "TensorFlow"),
        (halved_in_jax, jax.jit, jax.numpy.asarray, "JAX"),
        (halved_in_jax, lambda function: function, np.asarray, "JAX"),
    ],
)
def test_watch_says_what_it_cannot_do(attack, around, array, title, session):
    with ioaf.audit(strict=True) as run:
        result = around(ioaf.watch(attack, eps=0.1))(array(np.ones((2, 3), "f")))
    assert (np.asarray(result) == 0.25).all()
    (evaluation,) = run.report.evaluations
    assert evaluation.verdict == "not_checked" and evaluation.site.startswith("tests/frameworks")
    assert f"works in {title}" in evaluation.reason and "check_examples" in evaluation.reason
    assert not report_of(session).evaluations
