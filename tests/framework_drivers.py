"""Runs a library's PGD on a model of TensorFlow or JAX as a user would, taking and giving tensors.

`drivers.py` does the same in PyTorch, and `twins.py` builds the models.
"""

import contextlib
import io
import math
import sys
from unittest import mock

import drivers
import numpy as np
import torch
import twins

# AutoAttack stands for its APGD on the cross-entropy.
PAIRS = [
    ("art", "tensorflow"),
    ("art", "jax"),
    ("foolbox", "tensorflow"),
    ("foolbox", "jax"),
    ("cleverhans", "tensorflow"),
    ("autoattack", "tensorflow"),
]
TWINS = {"tensorflow": twins.in_keras, "jax": twins.in_jax}


def seed(value=0):
    """Seed the streams of `drivers.seed`, and those of TensorFlow and of Foolbox under JAX."""
    drivers.seed(value)
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].random.set_seed(value)
    if "jax" in sys.modules:
        import eagerpy

        eagerpy.JAXTensor.key = sys.modules["jax"].random.PRNGKey(value)


def array(framework, values):
    if framework == "jax":
        from jax import numpy as jnp

        return jnp.asarray(values.numpy())
    import tensorflow as tf

    return tf.constant(values.numpy())


def tensor(values):
    return torch.from_numpy(np.array(values))


def foolbox_model(framework, model):
    import foolbox

    if framework == "jax":
        return foolbox.JAXModel(model, (0, 1), data_format="channels_first")
    return foolbox.TensorFlowModel(model, (0, 1), device="/CPU:0")


def art_classifier(framework, model, shape, classes=10, **options):
    """A JAX `model` is a function of the inputs alone, so ART gets no parameters for it."""
    options = {"clip_values": (0, 1), "channels_first": True} | options
    if framework == "tensorflow":
        import keras
        from art.estimators.classification import TensorFlowV2Classifier

        options.setdefault("loss_object", keras.losses.CategoricalCrossentropy(from_logits=True))
        return TensorFlowV2Classifier(model, classes, shape, **options)
    import jax
    from art.experimental.estimators.classification import JaxClassifier

    def loss(_, x, y):
        return -(jax.nn.log_softmax(model(x)) * y).sum(1).mean()

    return JaxClassifier([], lambda _, x: model(x), loss, None, shape, classes, **options)


def autoattack_adapter(model, classes=10):
    """Run its attacks inside `without_cuda()`."""
    from pyautoattack.utils_tf2 import ModelAdapter

    with contextlib.redirect_stdout(io.StringIO()):
        adapter = ModelAdapter(model, classes)
    adapter.data_format = "channels_first"  # It goes by the first convolution, and not the input.
    return adapter


@contextlib.contextmanager
def without_cuda():
    """AutoAttack's adapter moves its results to a GPU, and takes no tensor on the graph."""
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor), torch.no_grad():
        yield


def prepared_pgd(library, framework, model, x, y, eps=0.1, steps=20, step=None, art_batch=32):
    """Return a function without arguments that runs Linf PGD in [0, 1] from a random start.

    It returns the library's own type of array, and its calls share what has been compiled.
    """
    step = step or eps / 4
    if library == "art":
        from art.attacks.evasion import ProjectedGradientDescent

        classifier = art_classifier(framework, model, tuple(x.shape[1:]))
        options = {"max_iter": steps, "num_random_init": 1, "batch_size": art_batch}
        attack = ProjectedGradientDescent(classifier, math.inf, eps, step, verbose=False, **options)
        return lambda: attack.generate(x.numpy(), y.numpy())
    if library == "autoattack":
        from pyautoattack.autopgd_base import APGDAttack

        apgd = APGDAttack(autoattack_adapter(model), steps, eps=eps, is_tf_model=True)
        return without_cuda()(lambda: apgd.perturb(x, y))
    inputs = array(framework, x)
    labels = array(framework, y)
    if library == "foolbox":
        import foolbox

        wrapped = foolbox_model(framework, model)
        attack = foolbox.attacks.LinfPGD(abs_stepsize=step, steps=steps)
        return lambda: attack(wrapped, inputs, labels, epsilons=eps)[1]
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    options = {"clip_min": 0.0, "clip_max": 1.0, "y": labels, "rand_init": True}
    return lambda: projected_gradient_descent(model, inputs, eps, step, steps, np.inf, **options)


def pgd(library, framework, model, x, y, **options):
    """Run `prepared_pgd` once, and return its points as a tensor."""
    return tensor(prepared_pgd(library, framework, model, x, y, **options)())
