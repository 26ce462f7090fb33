"""Attacks whose steps, or whose whole calls, are compiled by TensorFlow or JAX."""

import drivers
import eagerpy
import foolbox
import jax
import numpy as np
import oracle
import pytest
import tensorflow as tf
import torch
from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent
from framework_drivers import array, foolbox_model, tensor

import ioaf_adapters as ioaf

WEIGHTS = np.random.RandomState(0).randn(16, 10).astype(np.float32)
X = torch.from_numpy(np.random.RandomState(1).rand(40, 16).astype(np.float32))
LINEAR = torch.nn.Linear(16, 10)
LINEAR.load_state_dict({"weight": torch.from_numpy(WEIGHTS.T), "bias": torch.zeros(10)})
Y = LINEAR(X).argmax(1)
EPS = 0.05
BOX = {"clip_min": 0.0, "clip_max": 1.0}


def linear(x):
    return x @ WEIGHTS


def cleverhans_pgd(model, x, y, steps=10, **options):
    return projected_gradient_descent(model, x, EPS, EPS / 4, steps, np.inf, y=y, **BOX, **options)


def test_cleverhans_keeps_its_one_trace_and_we_make_no_pass_for_a_step():
    traces = []

    def model(x):
        if not tf.executing_eagerly():
            traces.append(x.shape)
        return linear(x)

    x, y = (array("tensorflow", values) for values in (X, Y))
    bare = cleverhans_pgd(model, x, y, steps=40)
    with ioaf.audit(strict=True, fix=False, probes=False) as run:
        results = [cleverhans_pgd(model, x, y, steps=40) for _ in range(3)]
    assert len(traces) == 1
    np.testing.assert_equal([result.numpy() for result in results], [bare.numpy()] * 3)
    (evaluation,) = run.report.to_dict()["evaluations"]
    assert evaluation["passes"] == 120
    assert evaluation["own_passes"] < 40


@pytest.mark.parametrize(
    "variant", ["numpy", "no labels", "one-hot", "own loss", "jit_compile", "eager", "in a tape"]
)
def test_the_steps_of_cleverhans_are_seen(variant):
    model = linear
    x, y = (array("tensorflow", values) for values in (X, Y))
    options = {}
    if variant == "numpy":
        x, y = X.numpy(), Y.numpy()
    elif variant == "no labels":
        y = None
    elif variant == "one-hot":
        y = tf.one_hot(y, 10)
        options["loss_fn"] = tf.nn.softmax_cross_entropy_with_logits
    elif variant == "own loss":
        y = tf.one_hot(y, 10)
        options["loss_fn"] = lambda labels, logits: -tf.reduce_sum(labels * logits, 1)
    elif variant == "jit_compile":
        model = tf.function(linear, jit_compile=True)

    def attack():
        if variant != "in a tape":
            return cleverhans_pgd(model, x, y, **options)
        with tf.GradientTape() as tape:
            tape.watch(x)
            points = cleverhans_pgd(model, x, y)
        assert tape.gradient(points, x) is not None
        return points

    tf.config.run_functions_eagerly(variant == "eager")
    try:
        bare = attack()
        points, evaluation = drivers.audited(attack, fix=False)
        fixed, _ = drivers.audited(attack, probes=False)
    finally:
        tf.config.run_functions_eagerly(False)
    np.testing.assert_equal(points.numpy(), bare.numpy())
    assert evaluation["passes"] == 10
    statuses = {evaluation["indicators"][code]["status"] for code in ("I1", "I3", "I4", "I6")}
    assert statuses <= {"clear", "triggered"}
    is_robust = ~oracle.broken(LINEAR, tensor(fixed), Y)
    assert 0 < evaluation["accuracy"]["best_point"] == oracle.share(is_robust) < 1


def test_successes_under_an_outdated_trace_do_not_count():
    """CleverHans goes on attacking the model as it was when its gradient was traced."""
    offsets = [np.float32(0)]

    def model(x):
        return linear(x) + offsets[0]

    x, y = (array("tensorflow", values) for values in (X, Y))
    assert oracle.broken(LINEAR, tensor(cleverhans_pgd(model, x, y)), Y).any()
    offsets[0] = 100 * np.eye(10, dtype=np.float32)[Y[0]]
    _, evaluation = drivers.audited(lambda: cleverhans_pgd(model, x, y), probes=False)
    assert evaluation["accuracy"]["best_point"] == oracle.share(Y.eq(Y[0]))


def test_cleverhans_short_l2_steps_are_corrected():
    def faint(x):
        return 1e-9 * linear(x)

    def step_lengths(**options):
        x = array("tensorflow", X)
        points, evaluation = drivers.audited(
            lambda: fast_gradient_method(faint, x, 0.5, 2, y=Y.numpy()), probes=False, **options
        )
        assert "known-defect" in drivers.findings(evaluation)
        return oracle.distance(tensor(points), X, 2)

    assert step_lengths(fix=False).max() < 0.01
    assert step_lengths(fix=True).median() == pytest.approx(0.5, rel=1e-3)


def branching(x):
    """This runs in a `tf.function` only once AutoGraph has rewritten it."""
    if tf.reduce_max(x) > 2:
        x = x / 255
    return linear(x)


@pytest.mark.parametrize(
    "case", ["cleverhans", "cleverhans itself", "foolbox in tf", "foolbox in jax"]
)
def test_a_call_inside_compiled_code_runs_unchanged_and_is_listed(case):
    def compiled_attack():
        if case == "cleverhans":
            x = array("tensorflow", X)
            return tf.function(lambda x, steps: cleverhans_pgd(branching, x, Y.numpy(), steps))(
                x, tf.constant(3)
            )
        if case == "cleverhans itself":
            compiled = tf.function(projected_gradient_descent)
            return compiled(linear, array("tensorflow", X), EPS, EPS, tf.constant(3), np.inf)
        framework = "jax" if case == "foolbox in jax" else "tensorflow"
        wrapped = foolbox_model(framework, linear)
        labels = array(framework, Y)
        compile = jax.jit if framework == "jax" else tf.function
        return compile(lambda x: SignStep().run(wrapped, x, labels, epsilon=EPS))(
            array(framework, X)
        )

    bare = compiled_attack()
    points, evaluation = drivers.audited(compiled_attack)
    np.testing.assert_equal(np.array(points), np.array(bare))
    np.testing.assert_equal(np.array(compiled_attack()), np.array(bare))
    assert evaluation["verdict"] == "not_checked"
    assert "ioaf.check_examples" in drivers.message(evaluation, "not-covered")


def sign_step(model, x, y, epsilon):
    x, y = eagerpy.astensors(x, y)
    _, gradient = eagerpy.value_and_grad(lambda x: eagerpy.crossentropy(model(x), y).sum(), x)
    return (x + epsilon * gradient.sign()).clip(0, 1).raw


class SignStep(foolbox.attacks.base.FixedEpsilonAttack):
    """A user's own attack, whose one step may be compiled."""

    distance = foolbox.distances.linf

    def __init__(self, step=sign_step):
        self.step = step

    def run(self, model, inputs, criterion, *, epsilon):
        x, restore_type = eagerpy.astensor_(inputs)
        labels = eagerpy.astensor(getattr(criterion, "labels", criterion)).raw
        return restore_type(eagerpy.astensor(self.step(model, x.raw, labels, epsilon / 4)))


@pytest.mark.parametrize(
    "how", ["tf.function", "tf.function in each call", "jit_compile", "jax.jit"]
)
def test_results_of_compiled_steps_get_the_counter_attack(how):
    framework = "jax" if how == "jax.jit" else "tensorflow"
    traces = []

    def counted_step(*arguments):
        traces.append(None)
        return sign_step(*arguments)

    def in_closure(model, x, y, epsilon):
        return tf.function(lambda x: counted_step(model, x, y, epsilon))(x)

    steps = {
        "tf.function": tf.function(counted_step),
        "tf.function in each call": in_closure,
        "jit_compile": tf.function(counted_step, jit_compile=True),
        "jax.jit": jax.jit(counted_step, static_argnums=(0, 3)),
    }
    attack = SignStep(steps[how])
    wrapped = foolbox_model(framework, linear)
    with ioaf.audit(strict=True) as run:
        results = [
            attack(wrapped, array(framework, X[rows]), array(framework, Y[rows]), epsilons=EPS)[1]
            for rows in (slice(0, 20), slice(20, 40))
        ]
    assert len(traces) == (2 if how == "tf.function in each call" else 1)
    (evaluation,) = run.report.to_dict()["evaluations"]
    is_robust = ~oracle.broken(LINEAR, torch.cat(list(map(tensor, results))), Y)
    assert evaluation["accuracy"]["reported"] == oracle.share(is_robust)
    assert oracle.share(is_robust) > oracle.share(oracle.linear_robust(LINEAR, X, Y, EPS)) + 0.2
    assert evaluation["verdict"] == "unreliable"
    assert "path-not-seen" in drivers.findings(evaluation)
    assert evaluation["indicators"]["I3"]["reason"] == "the attack's path was not seen"
