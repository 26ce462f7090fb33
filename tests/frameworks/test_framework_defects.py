"""The entry points that do not run on today's frameworks fail as before, and are listed."""

import importlib
import sys
import types

import drivers
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from art.attacks.evasion import FastGradientMethod
from art.estimators.classification import KerasClassifier

import ioaf_adapters as ioaf

X = np.random.RandomState(0).rand(8, 1, 4, 4).astype(np.float32)
Y = np.arange(8)


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential(
        [keras.Input((1, 4, 4)), keras.layers.Flatten(), keras.layers.Dense(10)]
    )
    model.compile(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    return model


def evaluation_of_failing(attack, error, message):
    with pytest.raises(error, match=message):
        attack()
    with ioaf.audit(strict=True) as run, pytest.raises(error, match=message):
        attack()
    (evaluation,) = run.report.to_dict()["evaluations"]
    assert evaluation["verdict"] == "not_checked"
    return evaluation


def test_arts_keras_classifier_raises_and_is_not_covered(model):
    attack = FastGradientMethod(KerasClassifier(model, clip_values=(0, 1)))
    evaluation = evaluation_of_failing(lambda: attack.generate(X), TypeError, "batch_size")
    assert "TensorFlowV2Classifier" in drivers.message(evaluation, "not-covered")


def test_cleverhans_for_jax_cannot_be_imported_and_is_not_covered(monkeypatch):
    name = "cleverhans.jax.attacks.fast_gradient_method"
    with pytest.raises(ImportError, match="stax"):
        importlib.import_module(name)
    stax = types.SimpleNamespace(logsoftmax=jax.nn.log_softmax)
    monkeypatch.setitem(sys.modules, "jax.experimental.stax", stax)
    attack = importlib.import_module(name).fast_gradient_method

    def linear(x):
        return x.reshape(len(x), -1)[:, :10]

    _, evaluation = drivers.audited(lambda: attack(linear, X, 0.1, np.inf))
    assert "ioaf.check_examples" in drivers.message(evaluation, "not-covered")


def test_cleverhans_carlini_wagner_and_spsa_raise_on_keras_3(model):
    from cleverhans.tf2.attacks.carlini_wagner_l2 import carlini_wagner_l2
    from cleverhans.tf2.attacks.spsa import spsa

    x = tf.constant(X[:1])
    failures = [
        (lambda: carlini_wagner_l2(model, x), TypeError, "not callable"),
        (lambda: spsa(model, x, tf.constant(Y[:1]), 0.1, 2, 0.0, 1.0), ValueError, "lr"),
    ]
    for failure in failures:
        assert "attack-raised" in drivers.findings(evaluation_of_failing(*failure))
