"""A training in Keras or JAX ends as it does without us, and a test is still fixed."""

import foolbox
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import TensorFlowV2Classifier
from evaluating import linear_layer
from jax import numpy as jnp

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

X, Y = (part[:48].numpy() for part in zoo.mnist("test"))
X = X.reshape(-1, 784)
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in range(0, 48, 16)]
WEIGHTS = [linear_layer().weight.numpy().T, linear_layer().bias.numpy()]
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# Its steps overshoot, so that the last point is often not the best, and a fix would show.
PGD = foolbox.attacks.LinfPGD(rel_stepsize=2, steps=2, random_start=False)


def trained_network():
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(10)])
    model.set_weights(WEIGHTS)
    return model


def compiled_network():
    model = trained_network()
    model.compile(keras.optimizers.SGD(0.001), CROSS_ENTROPY, metrics=["accuracy"])
    return model


def attack(model, x, y):
    wrapped = foolbox.TensorFlowModel(model, (0, 1), device="/CPU:0")
    return PGD(wrapped, tf.constant(x), tf.constant(y), epsilons=0.03)[1]


def predict(params, x):
    return x @ params[0] + params[1]


def loss(params, x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(predict(params, x)), y[:, None], 1).mean()


def attack_in_jax(params, x, y):
    wrapped = foolbox.JAXModel(lambda x: predict(params, x), (0, 1))
    return PGD(wrapped, jnp.asarray(x), jnp.asarray(y), epsilons=0.03)[1]


@jax.jit
def update(params, x, y):
    return [w - 0.001 * g for w, g in zip(params, jax.grad(loss)(params, x, y), strict=True)]


def tape_in_the_loop():
    model = trained_network()
    optimiser = keras.optimizers.SGD(0.001)
    for x, y in BATCHES:
        points = attack(model, x, y)
        with tf.GradientTape() as tape:
            value = CROSS_ENTROPY(y, model(points))
        gradients = tape.gradient(value, model.trainable_variables)
        optimiser.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return model.get_weights()


class Trainer:
    def __init__(self):
        self.model = trained_network()

    @tf.function
    def descend(self, x, y):
        with tf.GradientTape() as tape:
            value = CROSS_ENTROPY(y, self.model(x))
        variables = self.model.trainable_variables
        for variable, gradient in zip(variables, tape.gradient(value, variables)):  # noqa: B905
            variable.assign_sub(0.001 * gradient)


def compiled_method_with_its_own_update():
    trainer = Trainer()
    for x, y in BATCHES:
        trainer.descend(attack(trainer.model, x, y), y)
    return trainer.model.get_weights()


def on_each_batch():
    model = compiled_network()
    for x, y in BATCHES:
        model.train_on_batch(attack(model, x, y), y)
    return model.get_weights()


def another_model_on_each_batch():
    attacked = trained_network()
    model = compiled_network()
    for x, y in BATCHES:
        model.train_on_batch(attack(attacked, x, y), y)
    return model.get_weights()


def fit_on_the_results():
    model = compiled_network()
    data = tf.data.Dataset.from_tensor_slices((attack(model, X, Y), Y)).batch(16)
    model.fit(data, shuffle=False, verbose=0)
    return model.get_weights()


def fit_on_a_generator():
    attacked = trained_network()
    model = compiled_network()

    def batches():
        for x, y in BATCHES:
            yield attack(attacked, x, y), y

    model.fit(batches(), steps_per_epoch=3, shuffle=False, verbose=0)
    return model.get_weights()


def art_parts():
    classifier = TensorFlowV2Classifier(
        trained_network(),
        10,
        (784,),
        keras.losses.CategoricalCrossentropy(from_logits=True),
        keras.optimizers.SGD(0.001),
        clip_values=(0, 1),
    )
    pgd = ProjectedGradientDescent(classifier, eps=0.03, eps_step=0.06, max_iter=2, verbose=False)
    return classifier, pgd


def adversarial_trainer_of_art():
    classifier, pgd = art_parts()
    AdversarialTrainer(classifier, pgd, ratio=1).fit(X, np.eye(10)[Y], batch_size=16, nb_epochs=1)
    return classifier.model.get_weights()


def fit_of_art():
    classifier, pgd = art_parts()
    points = pgd.generate(X, Y)
    classifier.fit(points, np.eye(10)[Y], batch_size=48, nb_epochs=1)
    return classifier.model.get_weights()


def compiled_update_in_jax():
    params = list(map(jnp.asarray, WEIGHTS))
    for x, y in BATCHES:
        params = update(params, attack_in_jax(params, x, y), y)
    return params


def gradient_function_in_jax():
    layers = list(map(jnp.asarray, WEIGHTS))
    slopes_of = jax.jit(jax.value_and_grad(loss))
    for x, y in BATCHES:
        points = attack_in_jax(layers, x, y)
        _, slopes = slopes_of(layers, points, y)
        layers = [layers[0] - 0.001 * slopes[0], layers[1] - 0.001 * slopes[1]]
    return layers


def closure_and_tree_in_jax():
    layers = list(map(jnp.asarray, WEIGHTS))
    for x, y in BATCHES:
        points = attack_in_jax(layers, x, y)
        grads = jax.grad(lambda tree: loss(tree, points, y))(layers)  # noqa: B023
        layers = jax.tree.map(lambda old, slope: old - 0.001 * slope, layers, grads)
    return layers


TRAININGS = [
    tape_in_the_loop,
    compiled_method_with_its_own_update,
    on_each_batch,
    another_model_on_each_batch,
    fit_on_the_results,
    fit_on_a_generator,
    adversarial_trainer_of_art,
    fit_of_art,
    compiled_update_in_jax,
    gradient_function_in_jax,
    closure_and_tree_in_jax,
]


def bare_and_watched(program):
    """Return whether the program gives the same arrays under an audit, and the evaluations."""
    keras.utils.set_random_seed(0)
    expected = program()
    keras.utils.set_random_seed(0)
    with ioaf.audit(strict=True, progress=False) as run:
        arrays = program()
    return all(map(np.array_equal, arrays, expected)), run.report.evaluations


def was_probed(evaluation):
    probe = evaluation.indicators.get("I1")
    return probe is not None and probe.status in ("clear", "triggered")


@pytest.mark.parametrize("training", TRAININGS)
def test_a_training_is_neither_fixed_nor_probed(training):
    is_same, evaluations = bare_and_watched(training)
    assert is_same and evaluations
    for evaluation in evaluations:
        assert not evaluation.fixed and not was_probed(evaluation)
        assert {"training-loop", "not-fixed"} & set(evaluation.finding_codes)
    if "fit_" not in training.__name__:
        assert [evaluation.finding_codes[0] for evaluation in evaluations] == ["training-loop"]


def test_after_a_training():
    def in_keras():
        model = compiled_network()
        model.fit(X, Y, verbose=0)
        points = attack(model, X, Y)
        model.evaluate(points, Y, verbose=0)
        return [points]

    def in_jax():
        params = update(list(map(jnp.asarray, WEIGHTS)), X, Y)
        points = attack_in_jax(params, X, Y)
        print(jnp.abs(jax.grad(loss, argnums=1)(params, points, Y)).mean())
        return [points]

    for program in (in_keras, in_jax):
        is_same, (evaluation,) = bare_and_watched(program)
        assert evaluation.fixed and was_probed(evaluation) and not is_same


def validation_in_a_loop():
    model = compiled_network()
    accuracies = []
    for _ in range(3):
        for x, y in BATCHES:
            model.train_on_batch(attack(model, x, y), y)
        accuracies.append(model.evaluate(attack(model, X, Y), Y, verbose=0)[1])
    return accuracies


def validation_in_a_callback():
    model = compiled_network()
    accuracies = []

    def validate(*_):
        accuracies.append(np.mean(np.argmax(model(attack(model, X, Y)), 1) == Y))

    callback = keras.callbacks.LambdaCallback(on_epoch_end=validate)
    model.fit(X, Y, batch_size=16, epochs=3, verbose=0, callbacks=[callback])
    return accuracies


def validation_in_jax():
    params = list(map(jnp.asarray, WEIGHTS))
    accuracies = []
    for _ in range(3):
        for x, y in BATCHES:
            params = update(params, attack_in_jax(params, x, y), y)
        points = attack_in_jax(params, X, Y)
        accuracies.append(float((predict(params, points).argmax(1) == Y).mean()))
    return accuracies


@pytest.mark.parametrize(
    "training", [validation_in_a_loop, validation_in_a_callback, validation_in_jax]
)
def test_each_epochs_validation_is_measured(training):
    is_same, evaluations = bare_and_watched(training)
    epochs = [evaluation for evaluation in evaluations if evaluation.records]
    assert is_same and [evaluation.epoch for evaluation in epochs] == [1, 2, 3]
    assert [evaluation.accuracy.reported for evaluation in epochs] == pytest.approx(training())


@pytest.mark.parametrize("framework", ["keras", "jax"])
def test_several_models_at_one_line_are_no_training(framework):
    with ioaf.audit(strict=True, probes=False) as run:
        for scale, (x, y) in enumerate(BATCHES, 1):
            weights = [scale * weight for weight in WEIGHTS]
            if framework == "jax":
                attack_in_jax(list(map(jnp.asarray, weights)), x, y)
            else:
                model = trained_network()
                model.set_weights(weights)
                attack(model, x, y)
    assert [evaluation.fixed for evaluation in run.report.evaluations] == [True] * 3


def test_an_unforeseen_step_after_a_fix_is_admitted():
    model = compiled_network()
    model.train_on_batch(X, Y)
    kept = {}
    with ioaf.audit(strict=True, probes=False) as run:
        np.copyto(kept.setdefault("points", X.copy()), attack(model, X, Y))
        eval("model.train_on_batch(kept['points'], Y)")
        assert "fixed-before-training" in run.report.evaluations[0].finding_codes
