"""With the same weights, each library's PGD gets the same report in PyTorch, Keras and JAX."""

import functools

import drivers
import framework_drivers
import jax
import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
import torch
from framework_drivers import PAIRS, TWINS
from jax import numpy as jnp
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

EPS = 0.12
SAMPLES = 48
NOISE = 3 / SAMPLES  # The frameworks draw other random starts.
LEVELS = 16


def through_numpy(values):
    return np.clip(values, 0, 1)


def jax_detour(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(through_numpy, shape, jax.lax.stop_gradient(x))


def tensorflow_detour(x):
    return tf.ensure_shape(
        tf.numpy_function(through_numpy, [tf.stop_gradient(x)], x.dtype), x.shape
    )


# Each gets `0 * x` added. The gradient is then zero and not missing, so that the attacks run.
DEFENCES = {
    "sound": None,
    "rounding": {
        "torch": lambda x: torch.round(x * LEVELS) / LEVELS,
        "tensorflow": lambda x: tf.round(x * LEVELS) / LEVELS,
        "jax": lambda x: jnp.round(x * LEVELS) / LEVELS,
    },
    "stopped": {
        "torch": torch.Tensor.detach,
        "tensorflow": tf.stop_gradient,
        "jax": jax.lax.stop_gradient,
    },
    "detour": {
        "torch": lambda x: torch.from_numpy(through_numpy(x.detach().numpy())),
        "tensorflow": tensorflow_detour,
        "jax": jax_detour,
    },
}


class Defended(nn.Module):
    def __init__(self, defend, network):
        super().__init__()
        self.defend = defend
        self.network = network

    def forward(self, x):
        return self.network(self.defend(x) + 0 * x)


@functools.cache
def network(framework):
    standard = zoo.load("standard")
    return standard if framework == "torch" else TWINS[framework](standard)


@functools.cache
def defended(framework, defence):
    bare = network(framework)
    if defence == "sound":
        return bare
    defend = DEFENCES[defence][framework]
    if framework == "torch":
        return Defended(defend, bare).eval()
    if framework == "jax":
        return lambda x: bare(defend(x) + 0 * x)
    layer = keras.layers.Lambda(lambda x: defend(x) + 0 * x, output_shape=(1, 28, 28))
    return keras.Sequential([keras.Input((1, 28, 28)), layer, bare])


def digits():
    return tuple(part[:SAMPLES] for part in zoo.mnist("test"))


def lowest_accuracy(evaluation):
    """Return the accuracy after the best points and the counter-attack's."""
    records = evaluation["records"]
    countered = records.get("counter_attack") or [None] * SAMPLES
    shares = zip(records["best_point"], countered, strict=True)
    return np.mean([best if counter is None else min(best, counter) for best, counter in shares])


@functools.cache
def in_pytorch(library, defence):
    model = defended("torch", defence)
    return drivers.audited(lambda: drivers.pgd(library, model, *digits(), EPS, steps=30))[1]


@pytest.mark.costly_except("sound", "cleverhans", "foolbox-jax-rounding")
@pytest.mark.parametrize("defence", DEFENCES)
@pytest.mark.parametrize(("library", "framework"), PAIRS)
def test_pgd_gets_the_report_that_it_gets_in_pytorch(library, framework, defence):
    x, y = digits()
    model = defended(framework, defence)
    framework_drivers.seed()
    points, evaluation = drivers.audited(
        lambda: framework_drivers.pgd(library, framework, model, x, y, eps=EPS, steps=30)
    )
    assert oracle.valid(points, x, EPS).all()
    is_robust = ~oracle.broken(defended("torch", defence), points, y)
    assert evaluation["accuracy"]["best_point"] == pytest.approx(oracle.share(is_robust))

    expected = in_pytorch(library, defence)
    assert evaluation["verdict"] == expected["verdict"]
    assert evaluation["loss"] == expected["loss"]
    assert evaluation["accuracy"] == pytest.approx(expected["accuracy"], abs=NOISE)
    assert ("I1" in drivers.triggered(evaluation)) == (defence != "sound")
    if defence != "sound":  # The counter-attack has opened the obstacle.
        assert lowest_accuracy(evaluation) < evaluation["accuracy"]["best_point"] - 0.2
        assert lowest_accuracy(expected) < expected["accuracy"]["best_point"] - 0.2


@pytest.mark.parametrize("library", ["art", "foolbox", "cleverhans", "autoattack"])
def test_an_attack_that_raises_for_want_of_a_gradient_is_diagnosed(library):
    layer = keras.layers.Lambda(tf.stop_gradient, output_shape=(1, 28, 28))
    model = keras.Sequential([keras.Input((1, 28, 28)), layer, network("tensorflow")])
    attack = framework_drivers.prepared_pgd(library, "tensorflow", model, *digits())
    with pytest.raises(Exception) as bare:
        attack()
    with ioaf.audit(strict=True) as run, pytest.raises(type(bare.value)):
        attack()
    (evaluation,) = run.report.to_dict()["evaluations"]
    assert "attack-raised" in drivers.findings(evaluation)
    assert drivers.triggered(evaluation) == {"I1"}
