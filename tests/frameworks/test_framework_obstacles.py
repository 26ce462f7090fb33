"""A defence in TensorFlow or JAX gets its PyTorch twin's gradient, and its line is named."""

import functools
import linecache
from functools import partial

import inline
import inline_jax
import inline_tensorflow
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
import twins
from torch.nn import functional

from ioaf_adapters import mitigations, zoo
from ioaf_adapters.core.frameworks import Bridge, backend_named

DEFENCES = {"tensorflow": inline_tensorflow.DEFENCES, "jax": inline_jax.DEFENCES}
COMPILERS = {"tensorflow": tf.function, "jax": jax.jit}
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

    scores, gradient = scores_and_gradient(model.through_obstacles, x)
    expected = scores_and_gradient(mitigations.Differentiable(in_pytorch), x)[1]
    # A graph with a detour is run only once, and so without the compiler's way of rounding.
    noise = 1e-4 if form == "compiled" and kind == inline_tensorflow.DETOUR else 0
    torch.testing.assert_close(scores, model(x.detach()), rtol=0, atol=noise)
    assert torch.cosine_similarity(gradient, expected).min() > 0.999
    assert float(gradient.norm() / expected.norm()) == pytest.approx(1, abs=0.03)

    first = model.obstacles(x)[0]
    assert first.kind == kind
    assert text_of(first).endswith("# obstacle")
