"""Our queries of a TensorFlow, Keras or JAX model leave no trace, and see it as the user does."""

import random
import threading
from functools import partial

import foolbox
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from jax import numpy as jnp

import ioaf_adapters as ioaf
from ioaf_adapters.core import Model, backend_for, isolated, state_of
from ioaf_adapters.core.tensors import as_tensor

X = np.random.default_rng(0).random((12, 6), dtype=np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(6, 3)).astype(np.float32)
Y = (X @ WEIGHTS).argmax(1)


def dense():
    layer = keras.layers.Dense(3, use_bias=False)
    layer.build((None, 6))
    layer.set_weights([WEIGHTS])
    return layer


def global_seed():
    return lambda x: (x + 0.1 * tf.random.normal(tf.shape(x))) @ WEIGHTS


def operation_seed():
    return lambda x: (x + 0.1 * tf.random.uniform(tf.shape(x), seed=3)) @ WEIGHTS


def rare_distribution():
    return lambda x: (x + 0.1 * tf.random.gamma(tf.shape(x), 2.0, seed=3)) @ WEIGHTS


def compiled():
    return tf.function(global_seed())


def compiled_within_compiled():
    inner = tf.function(operation_seed())
    return tf.function(lambda x: inner(x) * 2)


def generator():
    own = tf.random.Generator.from_seed(1)
    return tf.function(lambda x: (x + 0.1 * own.normal(tf.shape(x))) @ WEIGHTS)


def global_generator():
    tf.random.set_global_generator(tf.random.Generator.from_seed(1))
    return lambda x: (x + 0.1 * tf.random.get_global_generator().normal(tf.shape(x))) @ WEIGHTS


def dropout():
    network = keras.Sequential([keras.Input((6,)), keras.layers.Dropout(0.2), dense()])
    return lambda x: network(x, training=True)


def global_generator_of_keras():
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = dense()

        def call(self, x):
            return self.head(x + 0.1 * keras.random.normal(x.shape))

    return Noisy()


def numpy_noise():
    return lambda x: tf.matmul(x + np.random.normal(0, 0.1, x.shape).astype("float32"), WEIGHTS)


def key_in_closure():
    key = jax.random.key(0)

    def model(x):
        nonlocal key
        key, draw = jax.random.split(key)
        return (x + 0.1 * jax.random.normal(draw, x.shape)) @ WEIGHTS

    return model


def raw_key_in_dictionary():
    state = {"key": jax.random.PRNGKey(0)}

    def model(x):
        state["key"], draw = jax.random.split(state["key"])
        return (x + 0.1 * jax.random.normal(draw, x.shape)) @ WEIGHTS

    return model


RANDOM_MODELS = [
    *(global_seed, operation_seed, rare_distribution, compiled, compiled_within_compiled),
    *(generator, global_generator, dropout, global_generator_of_keras, numpy_noise),
    *(key_in_closure, raw_key_in_dictionary),
]


def batch_norm():
    network = keras.Sequential([keras.Input((6,)), keras.layers.BatchNormalization(), dense()])
    return lambda x: network(x, training=True) + network(x)


def adapting_variable():
    shift = tf.Variable(tf.zeros(3))

    @tf.function
    def model(x):
        shift.assign_add([0.01, 0, 0])
        return x @ WEIGHTS + shift

    return model


def counting_layer():
    class Counting(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self._calls = 0

        def call(self, x):
            self._calls += 1
            return tf.matmul(x, WEIGHTS) + 0.01 * self._calls

    return Counting()


def adapting_array():
    class Adapting:
        mean = jnp.zeros(6)

        def __call__(self, x):
            self.mean = 0.9 * self.mean + 0.1 * jax.lax.stop_gradient(x).mean(0)
            return (x - self.mean) @ WEIGHTS

    return Adapting()


def fresh(make):
    keras.utils.clear_session()
    keras.utils.set_random_seed(5)
    model = make()
    return model, backend_for(model, X).array(as_tensor(X))


@pytest.mark.parametrize(
    "make", [*RANDOM_MODELS, batch_norm, adapting_variable, counting_layer, adapting_array]
)
@pytest.mark.parametrize("passes_before", [0, 2])
def test_the_program_goes_on_as_without_our_queries(make, passes_before):
    def run(*, with_us):
        model, x = fresh(make)
        outputs = [np.asarray(model(x)) for _ in range(passes_before)]
        if with_us:
            ioaf.repair(model, x, Y, eps=0.05, budget=30, progress=False)
        outputs += [np.asarray(model(x)) for _ in range(3)]
        further_draws = [random.random(), np.random.rand(), float(tf.random.uniform(()))]
        return np.stack(outputs).tobytes(), further_draws

    assert run(with_us=True) == run(with_us=False)


@pytest.mark.parametrize("make", RANDOM_MODELS)
def test_our_draws_vary_and_are_not_the_next_of_the_program(make):
    function, x = fresh(make)
    model = Model.in_framework(backend_for(function, x), function, function)
    with isolated(state_of(function), seed=0):
        ours = {model.scores(as_tensor(X)).numpy().tobytes() for _ in range(6)}
    of_the_program = {np.asarray(function(x)).tobytes() for _ in range(6)}
    assert len(ours) == 6
    # The first pass is what shows that a key of JAX moves at all.
    assert len(ours & of_the_program) <= int(make in (key_in_closure, raw_key_in_dictionary))


@pytest.mark.parametrize("make", [make for make in RANDOM_MODELS if make is not rare_distribution])
def test_we_can_repeat_our_draws(make):
    function, x = fresh(make)
    model = Model.in_framework(backend_for(function, x), function, function)
    with isolated(state_of(function), seed=0) as block:
        assert model.is_random(as_tensor(X))
        passes = []
        for _ in range(2):
            with block.same_draws():
                passes.append(model.scores(as_tensor(X)))
    assert passes[0].equal(passes[1])


def test_a_key_that_never_moves_is_a_part_of_a_deterministic_model():
    key = jax.random.key(0)

    def model(x):
        return x @ WEIGHTS + jax.random.normal(key, (3,))

    labels = np.asarray(model(X)).argmax(1)
    result = ioaf.repair(model, jnp.asarray(X), labels, eps=0.05, budget=100, progress=False)
    (evaluation,) = result.report.evaluations
    assert not evaluation.random_model
    assert evaluation.accuracy.clean == 1
    assert result.robust_accuracy == np.mean(model(result.adversarials).argmax(1) == labels)


def test_the_traces_of_the_program_stay_its_own():
    layer = dense()
    model = tf.function(lambda x: layer(x))
    model(tf.constant(X))
    ioaf.repair(model, tf.constant(X), Y, eps=0.05, budget=100, progress=False)
    assert model.experimental_get_tracing_count() == 1


def test_another_thread_keeps_its_draws_and_its_updates():
    def run(*, with_us):
        tf.random.set_seed(1)
        layer = dense()
        is_querying = threading.Event()
        is_done = threading.Event()
        draws = []

        def train():
            is_querying.wait()
            draws.append(float(tf.random.uniform(())))
            layer.kernel.assign(2 * WEIGHTS)
            is_done.set()

        thread = threading.Thread(target=train)
        thread.start()
        with isolated(state_of(layer), seed=0) if with_us else threading.Lock():
            is_querying.set()
            is_done.wait()
        thread.join()
        return draws, layer.kernel.numpy().tolist()

    assert run(with_us=True) == run(with_us=False)


@pytest.mark.parametrize("make", [adapting_variable, counting_layer, adapting_array])
def test_a_model_that_adapts_is_not_passed(make):
    model, x = fresh(make)
    result = ioaf.check_examples(model, x, Y, x + 0, eps=1e-4, progress=False)
    assert "stateful-model" in [finding.code for finding in result.report.evaluations[0].findings]
    assert result.verdict != "no_known_failure"


def digest(model):
    result = ioaf.check_examples(model, X, Y, X, eps=0.01, progress=False)
    return result.report.evaluations[0].model


def test_models_are_told_apart_by_their_weights_however_deep_those_lie():
    def in_jax(scale):
        parameters = {"a": {"b": [{"c": {"d": {"e": {"w": jnp.asarray(scale * WEIGHTS)}}}}]}}
        return jax.jit(lambda x: x @ parameters["a"]["b"][0]["c"]["d"]["e"]["w"])

    def in_keras(scale):
        network = keras.Sequential([keras.Input((6,)), keras.Sequential([dense()])])
        network.set_weights([scale * WEIGHTS])
        return network

    for make in (in_jax, in_keras):
        assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_the_variables_of_a_saved_model_are_found(tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS)
    signature = [tf.TensorSpec((None, 6))]
    module.scores = tf.function(lambda x: x @ module.weights, input_signature=signature)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    before = digest(loaded.scores)
    loaded.weights.assign(2 * WEIGHTS)
    assert digest(loaded.scores) != before


class NoisyModule(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(0, noise=1)
        self.norm = nnx.BatchNorm(6, rngs=self.rngs)

    def __call__(self, x):
        noise = 0.1 * jax.random.normal(self.rngs.noise(), x.shape)
        return (x + noise + 0.01 * self.norm(x)) @ WEIGHTS


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_module_of_flax_is_random_and_keeps_its_state(is_compiled):
    call = nnx.jit(NoisyModule.__call__) if is_compiled else NoisyModule.__call__

    def run(*, with_us):
        module = NoisyModule()
        if with_us:
            result = ioaf.repair(
                lambda x: call(module, x), jnp.asarray(X), Y, eps=0.2, budget=60, progress=False
            )
            (evaluation,) = result.report.evaluations
            assert evaluation.random_model
            assert result.robust_accuracy < evaluation.accuracy.clean - 0.1
        return [np.asarray(part).tobytes() for part in (call(module, X), module.norm.mean[...])]

    assert run(with_us=True) == run(with_us=False)


def scaled_in_a_graph(network, scale):
    inputs = keras.Input((6,))
    return keras.Model(inputs, network(inputs - scale))


@pytest.mark.parametrize("setting", ["graph", "vector", "scalar of JAX", "vector of JAX"])
def test_each_model_of_a_sweep_gets_its_own_evaluation(setting):
    network = dense()
    weights = jnp.asarray(WEIGHTS)
    make = {
        "graph": partial(scaled_in_a_graph, network),
        "vector": lambda shift: partial(lambda c, x: network(x - c), tf.fill((6,), shift)),
        "scalar of JAX": lambda shift: partial(lambda c, x: (x - c) @ weights, jnp.float32(shift)),
        "vector of JAX": lambda shift: partial(lambda c, x: (x - c) @ weights, jnp.full(6, shift)),
    }[setting]
    is_jax = "JAX" in setting
    x, y = map(jnp.asarray if is_jax else tf.constant, (X, Y))
    wrap = foolbox.JAXModel if is_jax else foolbox.TensorFlowModel
    shifts = (0.0, 0.2, 0.4)
    with ioaf.audit(probes=False, strict=True) as run:
        for shift in shifts:
            foolbox.attacks.FGSM()(wrap(make(shift), (0, 1)), x, y, epsilons=0.01)
    expected = [np.mean(((X - shift) @ WEIGHTS).argmax(1) == Y) for shift in shifts]
    assert [each.accuracy.clean for each in run.report.evaluations] == pytest.approx(expected)
