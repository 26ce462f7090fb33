"""A defence in TensorFlow or JAX gets its PyTorch twin's gradient, and its line is named."""

import functools
import gc
import linecache
import sys
import threading
import weakref
from functools import partial

import inline
import inline_jax
import inline_tensorflow
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import twins
from jax import numpy as jnp
from tensorflow.python.eager import context, execute
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations, zoo
from ioaf_adapters.attacks.tracing import trace
from ioaf_adapters.core.frameworks import Bridge, backend_named
from ioaf_adapters.core.padding import padded

DEFENCES = {"tensorflow": inline_tensorflow.DEFENCES, "jax": inline_jax.DEFENCES}
COMPILERS = {"tensorflow": tf.function, "jax": jax.jit}
CONVERSIONS = {"tensorflow": tf.constant, "jax": jnp.asarray}
CASES = [
    (framework, name, form)
    for framework, defences in DEFENCES.items()
    for name, (*_, compiles) in defences.items()
    for form in (["eager", "compiled"] if compiles else ["eager"])
]


def by_one_hot(network, x):
    return network(functional.one_hot((x * 15).long(), 16).float() @ torch.arange(16.0) / 15)


def by_tensorflows_jpeg(network, x):
    images = [tf.image.adjust_jpeg_quality(image, 90) for image in x.permute(0, 2, 3, 1).numpy()]
    return network(torch.tensor(np.stack(images)).permute(0, 3, 1, 2))


IN_PYTORCH = inline.DEFENCES | {
    "descended": lambda network, x: network(0.999 * x),  # Each of three steps closes 90%.
    "by_one_hot": by_one_hot,
    "by_tensorflows_jpeg": by_tensorflows_jpeg,
}


@functools.cache
def network_in(framework):
    build = twins.in_keras if framework == "tensorflow" else twins.in_jax
    return build(zoo.load("standard"))


def bridged(framework, function, form="eager"):
    if form == "compiled":
        function = COMPILERS[framework](function)
    return Bridge(function, backend_named(framework))


def noisy_digits(count):
    x = zoo.mnist("test")[0][:count]
    return (x + 0.1 * torch.rand_like(x)).clamp(0, 1).requires_grad_()


def opened(bridge):
    return lambda x: bridge.through_obstacles(x)[0]


def scores_and_gradient(model, x):
    scores = model(x)
    weights = torch.linspace(-1, 1, scores.numel()).reshape(scores.shape).sin()
    return scores.detach(), torch.autograd.grad(scores, x, weights)[0].flatten(1)


def text_of(obstacle):
    return linecache.getline(obstacle.file, obstacle.line).strip()


@pytest.mark.parametrize(("framework", "name", "form"), CASES)
def test_a_defence_is_opened_as_in_pytorch(framework, name, form):
    defence, twin, kind, _ = DEFENCES[framework][name]
    network = network_in(framework)
    model = bridged(framework, lambda x: defence(network, x), form)
    in_pytorch = partial(IN_PYTORCH[twin], zoo.load("standard"))
    x = noisy_digits(6)

    scores, gradient = scores_and_gradient(opened(model), x)
    expected = scores_and_gradient(mitigations.Differentiable(in_pytorch), x)[1]
    # A graph with a detour is run only once, and so without the compiler's way of rounding.
    noise = 1e-4 if form == "compiled" and kind == inline_tensorflow.DETOUR else 0
    torch.testing.assert_close(scores, model(x.detach()), rtol=0, atol=noise)
    assert torch.cosine_similarity(gradient, expected).min() > 0.999
    assert float(gradient.norm() / expected.norm()) == pytest.approx(1, abs=0.03)

    first = model.obstacles(x)[0]
    assert first.kind == kind
    assert text_of(first).endswith("# obstacle")


@functools.cache
def sound_keras_model():
    layers = keras.layers
    keras.utils.set_random_seed(0)
    inputs = keras.Input((1, 28, 28))
    x = layers.Normalization(axis=None, mean=0.1, variance=0.1)(layers.Permute((2, 3, 1))(inputs))
    x = layers.MaxPooling2D()(layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(4, 3)(x))))
    x = x + layers.DepthwiseConv2D(3, padding="same", activation="silu")(x)
    x = layers.ReLU(negative_slope=0.1, threshold=0.2)(layers.AveragePooling2D(2)(x))
    x = layers.LayerNormalization()(layers.Reshape((-1, 4))(x))
    x = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = layers.GRU(6)(layers.Dense(4, "gelu")(x)[:, -3:])
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.Dropout(0.5)(x)))


def sound_in_tensorflow(x):
    x = tf.clip_by_norm(tf.clip_by_value(x - 0.1, -0.5, 0.7), 5.0, axes=[2, 3])
    mean, variance = tf.nn.moments(x, [2, 3], keepdims=True)
    scores = sound_keras_model()(tf.nn.leaky_relu((x - mean) / tf.sqrt(variance)))
    scores = tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(scores), 9 * scores - 1)
    return scores - tf.reduce_logsumexp(scores, 1, keepdims=True)


def sound_in_jax(x):
    x = jax.nn.standardize(jnp.clip(x - 0.1, -0.5, 0.7), (2, 3))
    x = jax.nn.relu(jax.nn.relu(x)) + jax.nn.leaky_relu(x) + jax.nn.elu(x) + jax.nn.gelu(x)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
    x = x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
    scores = jax.nn.softplus(network_in("jax")(x / 10))
    scores = jax.lax.scan(lambda state, _: (jnp.tanh(state) + state, None), scores, length=2)[0]
    return (
        jax.nn.softmax(scores) + jax.nn.log_softmax(scores) - jax.nn.logsumexp(scores, 1)[:, None]
    )


SOUND = {"tensorflow": sound_in_tensorflow, "jax": sound_in_jax}
in_each_framework = pytest.mark.parametrize("framework", DEFENCES)
in_each_form = pytest.mark.parametrize("form", ["eager", "compiled"])


@in_each_framework
@in_each_form
def test_a_sound_network_has_no_obstacle_and_keeps_its_gradient(framework, form):
    sound_keras_model()
    model = bridged(framework, SOUND[framework], form)
    x = noisy_digits(6)
    assert model.obstacles(x) == []
    ours = scores_and_gradient(opened(model), x)[1]
    own = scores_and_gradient(model, x)[1]
    assert (ours - own).norm() < 1e-4 * own.norm()


@in_each_framework
@pytest.mark.parametrize("samples", [1, 6])
def test_an_array_of_numpy_that_resembles_the_input_is_no_detour(framework, samples):
    mean_digit = zoo.mnist("test")[0][:100].mean(0, keepdim=True).numpy()
    model = bridged(framework, lambda x: x - mean_digit)
    x = noisy_digits(samples)
    assert model.obstacles(x) == []
    assert (torch.autograd.grad(opened(model)(x).sum(), x)[0] == 1).all()


def masked_in_tensorflow(x):
    mask = tf.numpy_function(lambda: np.random.rand(784).astype("f"), [], tf.float32)
    return tf.nn.dropout(tf.ones_like(x), 0.5) * tf.reshape(mask, (28, 28)) * (tf.round(x) + 1)


def masked_in_jax(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda: np.random.rand(*x.shape).astype("f"), shape) * (x.round() + 1)


@in_each_framework
@in_each_form
def test_a_random_model_has_one_new_draw_for_its_values_and_their_gradient(framework, form):
    masked = {"tensorflow": masked_in_tensorflow, "jax": masked_in_jax}[framework]
    model = bridged(framework, masked, form)
    x = noisy_digits(2)
    masks = []
    for _ in range(2):
        output = opened(model)(x)
        masks.append(torch.autograd.grad(output.sum(), x)[0])
        torch.testing.assert_close(output, masks[-1] * (x.round() + 1))
    assert not torch.allclose(*masks)


def hard_label_in_tensorflow(x):
    labels = tf.argmax(network_in("tensorflow")(x), 1)  # obstacle
    return tf.one_hot(labels, 10)


def hard_label_in_jax(x):
    labels = network_in("jax")(x).argmax(1)  # obstacle
    return jax.nn.one_hot(labels, 10)


@in_each_framework
@in_each_form
def test_a_hard_label_gets_the_gradient_of_its_scores(framework, form):
    hard = {"tensorflow": hard_label_in_tensorflow, "jax": hard_label_in_jax}[framework]
    soft = bridged(framework, network_in(framework))
    model = bridged(framework, hard, form)
    x = noisy_digits(4)
    gradient = scores_and_gradient(opened(model), x)[1]
    assert torch.cosine_similarity(gradient, scores_and_gradient(soft, x)[1]).min() > 0.999
    (obstacle,) = model.obstacles(x)
    assert obstacle.kind == "argmax"
    assert text_of(obstacle).endswith("# obstacle")


@in_each_framework
def test_a_head_in_numpy_is_named_although_it_has_no_gradient(framework):
    weights = np.random.randn(784, 10).astype("f")

    def opaque(x):
        features = np.asarray(2 * x).reshape(-1, 784)  # obstacle
        return CONVERSIONS[framework](features @ weights)

    model = bridged(framework, opaque)
    x = noisy_digits(4)
    assert torch.autograd.grad(opened(model)(x).sum(), x, allow_unused=True) == (None,)
    (obstacle,) = model.obstacles(x)
    assert obstacle.kind.startswith("detour outside")
    assert text_of(obstacle).endswith("# obstacle")


def test_fake_quantisation_keeps_its_straight_through_gradient():
    model = bridged("tensorflow", partial(tf.quantization.fake_quant_with_min_max_args, min=-1))
    x = noisy_digits(2)
    assert (torch.autograd.grad(opened(model)(x).sum(), x)[0] == 1).all()


def as_concrete(function, folder):
    return tf.function(function).get_concrete_function(tf.TensorSpec([None, 1, 28, 28]))


def as_saved_model(function, folder):
    module = tf.Module()
    module.weights = [weight.value for weight in network_in("tensorflow").weights]
    module.scores = tf.function(function, input_signature=[tf.TensorSpec([None, 1, 28, 28])])
    tf.saved_model.save(module, str(folder))
    loaded = tf.saved_model.load(str(folder))
    return lambda x: loaded.scores(x)


def with_xla(function, folder):
    return tf.function(function, jit_compile=True)


@pytest.mark.parametrize("compiled", [as_concrete, as_saved_model, with_xla])
def test_rounding_is_opened_in_any_compiled_form(compiled, tmp_path):
    network = network_in("tensorflow")
    function = compiled(lambda x: inline_tensorflow.rounded(network, x), tmp_path)
    model = bridged("tensorflow", function)
    x = noisy_digits(3)
    scores, gradient = scores_and_gradient(opened(model), x)
    expected = scores_and_gradient(
        zoo.load("standard"), (x * 15).round().detach().requires_grad_() / 15
    )
    assert torch.equal(scores, model(x.detach()))
    assert torch.cosine_similarity(gradient, expected[1]).min() > 0.999
    assert [obstacle.kind for obstacle in model.obstacles(x)] == ["round"]


def test_a_model_of_keras_own_operations_names_the_operation():
    inputs = keras.Input((1, 28, 28))
    model = bridged("tensorflow", keras.Model(inputs, keras.ops.floor(8 * inputs)))
    (obstacle,) = model.obstacles(noisy_digits(2))
    assert obstacle.kind == "floor"
    assert "floor" in text_of(obstacle)


@in_each_framework
def test_another_thread_keeps_the_frameworks_own_gradient(framework):
    backend = backend_named(framework)
    rounding = COMPILERS[framework]({"tensorflow": tf.round, "jax": jnp.round}[framework])
    x = noisy_digits(2)
    gradients = []

    def differentiate_plainly():
        output = Bridge(lambda x: rounding(x) + 2 * x, backend)(x)
        gradients.append(torch.autograd.grad(output.sum(), x)[0])

    def with_a_thread(x):
        thread = threading.Thread(target=differentiate_plainly)
        thread.start()
        thread.join()
        return rounding(x) + 2 * x

    ours = torch.autograd.grad(opened(Bridge(with_a_thread, backend))(x).sum(), x)[0]
    assert (ours == 3).all()
    assert (gradients[0] == 2).all()


@in_each_framework
def test_a_pass_that_fails_leaves_nothing_behind(framework):
    def failing(x):
        raise KeyError(x.shape)

    executor = execute.execute
    for method in (Bridge.through_obstacles, Bridge.obstacles):
        with pytest.raises(KeyError):
            method(bridged(framework, failing), noisy_digits(2))
    assert execute.execute is executor
    assert context.context().op_callbacks == []
    assert sys.getprofile() is None
    assert jax.grad(jnp.round)(0.3) == 0


@in_each_framework
def test_a_step_frees_its_arrays_at_once(framework):
    rounding = {"tensorflow": tf.round, "jax": jnp.round}[framework]
    references = []

    def defended(x):
        levels = rounding(x * 15)
        references.append(weakref.ref(levels))
        return network_in(framework)(inline_jax.in_twentieths(levels / 15))

    gc.disable()
    try:
        scores_and_gradient(opened(bridged(framework, defended)), noisy_digits(2))
        assert references[0]() is None
    finally:
        gc.enable()


def repaired(model, convert):
    x, y = (convert(part[:100].numpy()) for part in zoo.mnist("test"))
    return ioaf.repair(model, x, y, eps=0.1, budget=100, progress=False)


@functools.cache
def repaired_in_pytorch(twin):
    network = zoo.load("standard")
    return repaired(partial(IN_PYTORCH[twin], network) if twin else network, torch.tensor)


@in_each_framework
@pytest.mark.parametrize("name", [None, "rounded", "stopped", "through_numpy"])
def test_repair_is_within_a_point_of_pytorchs(framework, name):
    model = network_in(framework)
    twin = None
    if name:
        defence, twin, kind, _ = DEFENCES[framework][name]
        model = partial(defence, model)
    result = repaired(model, CONVERSIONS[framework])
    expected = repaired_in_pytorch(twin).robust_accuracy
    assert result.robust_accuracy == pytest.approx(expected, abs=0.0101)
    assert expected < 0.6
    assert [line.partition(" at ")[0] for line in result.obstacles] == ([kind] if name else [])


def endings_of(framework):
    """Return ways to hide a network's logits: a saturated softmax or sigmoid, and a vote."""
    functions, arrays = (tf.nn, tf) if framework == "tensorflow" else (jax.nn, jnp)
    one_hot = tf.one_hot if framework == "tensorflow" else jax.nn.one_hot

    def vote(network, x):
        labels = arrays.argmax(network(arrays.tile(x, (3, 1, 1, 1))), 1)
        return sum(arrays.split(one_hot(labels, 10), 3))

    return {
        "softmax": lambda network, x: functions.softmax(100 * network(x)),
        "sigmoid": lambda network, x: functions.sigmoid(100 * network(x)),
        "vote": vote,
    }


@in_each_framework
@in_each_form
@pytest.mark.parametrize("ending", ["softmax", "sigmoid", "vote"])
def test_the_logits_inside_are_found_even_in_a_padded_batch(framework, form, ending):
    defence = endings_of(framework)[ending]
    network = network_in(framework)
    model = padded(bridged(framework, lambda x: defence(network, x), form), usual_sizes={6})
    scale = 1 if ending == "vote" else 100
    x = noisy_digits(5)
    scores, gradient = scores_and_gradient(lambda x: trace(model, x).inner, x)
    expected = scores_and_gradient(lambda x: (scale * zoo.load("standard")(x)).log_softmax(1), x)
    torch.testing.assert_close(scores, expected[0], rtol=1e-4, atol=1e-4 * scale)
    assert torch.cosine_similarity(gradient, expected[1]).min() > 0.999
