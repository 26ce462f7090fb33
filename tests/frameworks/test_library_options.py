"""The options of `audit`, and the checks, under the libraries' attacks on TensorFlow and JAX."""

import functools

import drivers
import foolbox
import framework_drivers
import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.postprocessor import Rounded
from art.defences.preprocessor import FeatureSqueezing
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent
from framework_drivers import PAIRS, art_classifier, tensor
from running import ioaf_run
from torch import nn

import ioaf_adapters as ioaf

SHAPE = (1, 4, 4)
EPS = 0.05
WEIGHTS = np.random.RandomState(0).randn(16, 10).astype(np.float32)
OTHER_WEIGHTS = WEIGHTS + 0.2 * np.random.RandomState(2).randn(16, 10).astype(np.float32)
X = torch.from_numpy(np.random.RandomState(1).rand(32, *SHAPE).astype(np.float32))


@functools.cache
def linear(framework, is_other=False):
    weights = OTHER_WEIGHTS if is_other else WEIGHTS
    if framework == "jax":
        from jax import numpy as jnp

        return lambda x: jnp.reshape(x, (len(x), -1)) @ weights
    if framework == "torch":
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 10)).eval()
        model[1].load_state_dict({"weight": torch.from_numpy(weights.T), "bias": torch.zeros(10)})
        return model
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), keras.layers.Dense(10)])
    model.set_weights([weights, np.zeros(10)])
    return model


Y = linear("torch")(X).argmax(1)
OPTIMUM = oracle.share(oracle.linear_robust(linear("torch")[1], X, Y, EPS))


def audited_pgd(library, framework, **options):
    attack = framework_drivers.prepared_pgd(library, framework, linear(framework), X, Y, EPS, 6)
    points, evaluation = drivers.audited(attack, probes=False, **options)
    return tensor(points), evaluation


@pytest.mark.parametrize(("library", "framework"), PAIRS)
def test_a_target_in_any_framework_decides_success(library, framework):
    for target in (linear(framework, is_other=True), linear("torch", is_other=True)):
        points, evaluation = audited_pgd(library, framework, target=target)
        is_robust = ~oracle.broken(linear("torch", is_other=True), points, Y)
        assert evaluation["accuracy"]["best_point"] == oracle.share(is_robust)


@pytest.mark.parametrize(("library", "framework"), PAIRS)
def test_a_detector_and_a_margin_get_the_frameworks_arrays(library, framework):
    def detector(scores):
        assert not isinstance(scores, torch.Tensor)
        return scores[:, 0] - 1

    points, evaluation = audited_pgd(library, framework, reject=detector)
    is_broken = oracle.broken(linear("torch"), points, Y) & (linear("torch")(points)[:, 0] <= 1)
    assert evaluation["accuracy"]["best_point"] == oracle.share(~is_broken)

    def margin(scores, _):
        assert not isinstance(scores, torch.Tensor)
        return scores[:, 0] - scores[:, 1] + 3

    points, evaluation = audited_pgd(library, framework, margin=margin, fix=False)
    scores = linear("torch")(points)
    assert evaluation["accuracy"]["reported"] == oracle.share(scores[:, 0] - scores[:, 1] + 3 >= 0)


@pytest.mark.parametrize(("library", "framework"), PAIRS)
def test_early_stop_says_that_it_is_off(library, framework):
    _, evaluation = audited_pgd(library, framework, early_stop=True)
    assert "PyTorch" in drivers.message(evaluation, "early-stop-off")


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
@pytest.mark.parametrize("defence", ["standardisation", "squeezing", "rounded scores"])
def test_arts_defences_are_measured_as_its_predict_scores_them(framework, defence):
    options = {
        "standardisation": {"preprocessing": (0.1, 0.5)},
        "squeezing": {"preprocessing_defences": FeatureSqueezing((0, 1), bit_depth=5)},
        "rounded scores": {"postprocessing_defences": Rounded(decimals=1)},
    }[defence]
    classifier = art_classifier(framework, linear(framework), SHAPE, **options)
    attack = ProjectedGradientDescent(
        classifier, eps=EPS, eps_step=EPS / 10, max_iter=2, verbose=False
    )
    labels = classifier.predict(X.numpy()).argmax(1)
    points, evaluation = drivers.audited(lambda: attack.generate(X.numpy(), labels))
    accuracy = (classifier.predict(points).argmax(1) == labels).mean()
    assert evaluation["accuracy"]["best_point"] == accuracy
    assert evaluation["indicators"]["I1"]["status"] == "clear"
    assert 0 in evaluation["records"]["counter_attack"]  # It found what two short steps missed.


@pytest.mark.parametrize("outputs", ["softmax", "sigmoid"])
def test_art_on_a_keras_model_that_ends_in_probabilities(outputs):
    classes = 10 if outputs == "softmax" else 1
    head = keras.layers.Dense(classes, activation=outputs)
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), head])
    weights = WEIGHTS[:, :classes]
    head.set_weights([weights, -weights.sum(0) / 2])
    losses = {
        "softmax": keras.losses.SparseCategoricalCrossentropy,
        "sigmoid": keras.losses.BinaryCrossentropy,
    }
    classifier = art_classifier(
        "tensorflow", model, SHAPE, max(2, classes), loss_object=losses[outputs]()
    )

    def predicted(points):
        scores = classifier.predict(points)
        return scores.argmax(1) if classes > 1 else (scores > 0.5).astype(np.float32)

    labels = predicted(X.numpy())
    attack = ProjectedGradientDescent(
        classifier, eps=EPS, eps_step=EPS / 4, max_iter=30, verbose=False
    )
    points, evaluation = drivers.audited(lambda: attack.generate(X.numpy()))
    assert 0 < evaluation["accuracy"]["best_point"] == (predicted(points) == labels).mean() < 1
    assert "cross-entropy" in evaluation["loss"]
    assert drivers.findings(evaluation) == {"labels-from-predictions"}
    assert not drivers.triggered(evaluation)


def test_a_loss_of_jax_that_is_not_cross_entropy_is_not_called_so():
    classifier = art_classifier("jax", linear("jax"), SHAPE)
    classifier._loss_func = lambda _, x, y: -(linear("jax")(x) * y).sum()
    attack = ProjectedGradientDescent(classifier, eps=EPS, max_iter=2, verbose=False)
    _, evaluation = drivers.audited(lambda: attack.generate(X.numpy(), Y.numpy()), probes=False)
    assert "could not be had" in evaluation["loss"]


def test_square_is_seen_on_an_adapter_that_it_got_before_we_came():
    from pyautoattack.square import SquareAttack

    adapter = framework_drivers.autoattack_adapter(linear("tensorflow"))
    square = SquareAttack(adapter.predict, eps=EPS, n_queries=20)
    with framework_drivers.without_cuda():
        points, evaluation = drivers.audited(lambda: square.perturb(X, Y), probes=False)
    assert evaluation["passes"] >= 20
    assert evaluation["accuracy"]["best_point"] == oracle.share(
        ~oracle.broken(linear("torch"), points, Y)
    )


def fgsm(model, x, y, eps):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
    return tf.clip_by_value(x + eps * tf.sign(tape.gradient(loss, x)), 0, 1)


@pytest.mark.costly_except("function")
@pytest.mark.usefixtures("short_convergence")
@pytest.mark.parametrize("library", ["foolbox", "art", "cleverhans", "function"])
def test_the_sanity_checks_run_an_attack_on_a_keras_model(library):
    model = linear("tensorflow")
    attack = {
        "foolbox": foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=6),
        "art": ProjectedGradientDescent(
            art_classifier("tensorflow", model, SHAPE), eps=EPS, eps_step=EPS / 4, max_iter=6
        ),
        "cleverhans": functools.partial(projected_gradient_descent, nb_iter=6),
        "function": fgsm,
    }[library]
    x = tf.constant(X[:8].numpy())
    checked = ioaf.sanity_checks(model, x, Y[:8].numpy(), eps=EPS, attack=attack, progress=False)
    statuses = {name: check["status"] for name, check in checked.to_dict().items()}
    assert "not_measured" not in statuses.values(), checked
    assert "clear" in statuses.values()


SCRIPT = """
import keras, numpy as np
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(10)])
model.set_weights([np.random.RandomState(0).randn(16, 10), np.zeros(10)])
x = np.random.RandomState(1).rand(32, 16).astype("float32")
y = np.argmax(model(x), 1)
points = projected_gradient_descent(model, x, 0.05, 0.005, 2, np.inf, clip_min=0, clip_max=1, y=y)
print("accuracy", np.mean(np.argmax(model(points), 1) == y))
"""


@pytest.mark.costly
def test_ioaf_run_repairs_and_checks_a_cleverhans_script(tmp_path):
    done, report = ioaf_run(tmp_path, "--repair", "--checks", "script.py", script=SCRIPT)
    (evaluation,) = report["evaluations"]
    assert evaluation["accuracy"]["reported"] == float(done.stdout.split()[1]) > OPTIMUM
    assert evaluation["accuracy"]["repaired"] == OPTIMUM
    assert "not-measured" not in drivers.findings(evaluation)
    assert evaluation["checks"]
