"""The promises to the program hold under the libraries' attacks on TensorFlow and JAX."""

import random

import drivers
import framework_drivers
import jax
import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
import torch
from framework_drivers import PAIRS, array, prepared_pgd
from jax import numpy as jnp

import ioaf_adapters as ioaf

SHAPE = (1, 4, 4)
BRIEF = {"probe_samples": 2, "variability_draws": 8, "query_floor": 600}
WEIGHTS = np.random.RandomState(0).randn(16, 10).astype(np.float32)
X = torch.from_numpy(np.random.RandomState(1).rand(12, *SHAPE).astype(np.float32))
Y = (X.flatten(1) @ torch.from_numpy(WEIGHTS)).argmax(1)


class Noisy(keras.layers.Layer):
    """Draws from each of TensorFlow's kinds of stream."""

    def __init__(self):
        super().__init__()
        self.generator = tf.random.Generator.from_seed(3)
        self.seeds = keras.random.SeedGenerator(4)

    def call(self, x):
        shape = tf.shape(x)
        noise = tf.random.normal(shape) + tf.random.uniform(shape, seed=7)
        noise += self.generator.normal(shape) + keras.random.normal(shape, seed=self.seeds)
        return x + 0.01 * noise


class Training(keras.layers.Layer):
    """BatchNorm that stays in training mode, whatever the library asks for."""

    def __init__(self):
        super().__init__()
        self.normalise = keras.layers.BatchNormalization(axis=1)

    def build(self, shape):
        self.normalise.build(shape)

    def call(self, x):
        return self.normalise(x, training=True)


def keras_model(first_layer):
    linear = keras.layers.Dense(10, use_bias=False)
    model = keras.Sequential([keras.Input(SHAPE), first_layer, keras.layers.Flatten(), linear])
    linear.set_weights([WEIGHTS])
    return model


class JaxNoisy:
    def __init__(self):
        self.key = jax.random.PRNGKey(5)
        self.variables = []

    def __call__(self, x):
        self.key, key = jax.random.split(self.key)
        noise = jax.random.normal(key, x.shape) + np.random.randn(*x.shape).astype(np.float32)
        return (x + 0.01 * noise).reshape(len(x), -1) @ WEIGHTS


MODELS = {
    "random": lambda: keras_model(Noisy()),
    "batch-norm": lambda: keras_model(keras.layers.BatchNormalization(axis=1)),
    "batch-norm in training": lambda: keras_model(Training()),
    "jax": JaxNoisy,
}


def all_that_the_program_gets(library, framework, kind, options):
    """Attack in a block, and then again outside it, and go on to draw from each stream."""
    keras.utils.set_random_seed(0)
    framework_drivers.seed()
    model = MODELS[kind]()
    attack = prepared_pgd(library, framework, model, X, Y, eps=0.05, steps=4, art_batch=8)
    if options is None:
        results = [attack(), attack()]
    else:
        with ioaf.audit(**options) as run:
            results = [attack(), attack()]
        assert all(
            evaluation.accuracy.reported is not None for evaluation in run.report.evaluations
        )
        assert run.report.evaluations
    results += [attack(), model(array(framework, X)), *model.variables]
    draws = [random.random(), np.random.rand(), tf.random.normal(()), keras.random.normal(())]
    return [type(result) for result in results], [np.array(values) for values in results + draws]


@pytest.mark.filterwarnings("ignore:ioaf")
@pytest.mark.parametrize(
    ("library", "framework", "kind"),
    [
        (library, framework, kind)
        for library, framework in PAIRS
        for kind in MODELS
        if (kind == "jax") == (framework == "jax")
    ],
)
def test_without_the_fix_nothing_changes(library, framework, kind):
    options = {"fix": False, "strict": True, "thresholds": BRIEF}
    types, values = all_that_the_program_gets(library, framework, kind, options)
    expected_types, expected_values = all_that_the_program_gets(library, framework, kind, None)
    assert types == expected_types
    np.testing.assert_equal(values, expected_values)


def ripples(framework):
    """Return a model on which large steps leave successes behind."""
    if framework == "torch":
        return lambda x: torch.sin(9 * x).flatten(1) @ torch.from_numpy(WEIGHTS)
    if framework == "jax":
        return lambda x: jnp.sin(9 * x).reshape(len(x), -1) @ WEIGHTS
    return keras_model(keras.layers.Lambda(lambda x: tf.sin(9 * x), output_shape=SHAPE))


@pytest.mark.parametrize(("library", "framework"), PAIRS)
def test_the_fix_recovers_successes_in_the_librarys_own_type(library, framework):
    x = torch.rand(200, *SHAPE)
    judge = ripples("torch")
    y = judge(x).argmax(1)
    attack = prepared_pgd(library, framework, ripples(framework), x, y, eps=0.3, steps=6, step=0.3)
    framework_drivers.seed()
    bare = attack()
    framework_drivers.seed()
    fixed, evaluation = drivers.audited(attack, probes=False)
    assert (type(fixed), fixed.dtype) == (type(bare), bare.dtype)
    bare, fixed = map(framework_drivers.tensor, (bare, fixed))
    assert oracle.valid(fixed, x, 0.3).all()
    was_broken = oracle.broken(judge, bare, y)
    is_broken = oracle.broken(judge, fixed, y)
    assert (is_broken | ~was_broken).all()
    assert evaluation["accuracy"]["reported"] == pytest.approx(oracle.share(~was_broken))
    assert evaluation["accuracy"]["best_point"] == pytest.approx(oracle.share(~is_broken))
    if library != "autoattack":  # APGD keeps its successes by itself.
        assert is_broken.sum() > was_broken.sum()


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_foolbox_gets_flags_that_match_the_fixed_points(framework):
    import eagerpy
    import foolbox

    x = torch.rand(200, *SHAPE)
    y = ripples("torch")(x).argmax(1)
    wrapped = framework_drivers.foolbox_model(framework, ripples(framework))
    inputs, labels = eagerpy.astensors(array(framework, x), array(framework, y))
    attack = foolbox.attacks.LinfPGD(abs_stepsize=0.3, steps=2)
    with ioaf.audit(strict=True, probes=False) as run:
        _, clipped, flags = attack(wrapped, inputs, labels, epsilons=[0.3, 0.5])
    assert type(flags) is type(clipped[0]) is type(inputs)
    for points, successes, evaluation in zip(clipped, flags, run.report.evaluations, strict=True):
        is_broken = oracle.broken(ripples("torch"), framework_drivers.tensor(points.raw), y)
        assert successes.numpy().tolist() == is_broken.tolist()
        assert evaluation.accuracy.best_point < evaluation.accuracy.reported


@pytest.mark.parametrize("library", ["foolbox", "cleverhans"])
def test_the_first_call_of_a_keras_training_is_not_fixed(library):
    def trained():
        framework_drivers.seed()
        model = ripples("tensorflow")
        optimiser = keras.optimizers.SGD(0.01)
        y = ripples("torch")(X).argmax(1)
        attack = prepared_pgd(library, "tensorflow", model, X, y, eps=0.3, steps=6, step=0.3)
        for _ in range(4):
            points = attack()
            with tf.GradientTape() as tape:
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y.numpy(), model(points))
            gradients = tape.gradient(loss, model.trainable_weights)
            optimiser.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return model.get_weights()

    with ioaf.audit(strict=True) as run:
        weights = trained()
    np.testing.assert_equal(weights, trained())
    assert "training-loop" in drivers.findings(run.report.to_dict()["evaluations"][-1])
