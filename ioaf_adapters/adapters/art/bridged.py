"""Presents ART's `TensorFlowV2Classifier` and `JaxClassifier` as a `Model`, and reads their losses.

The network runs through our back end for its framework, and so do the preprocessing defences that
are written in TensorFlow. Those that run in NumPy get the gradient that ART estimates for them.
"""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._interruptions import ignoring
from ...attacks.bpda import bpda
from ...core import CPU, Goal, Model, NoGradient, as_tensor, isolated, losses, state_of
from ...core.frameworks import Backend, Bridge, backend_named
from ...core.scores import as_logits, as_one_operation
from ...core.tensors import as_array
from .. import reading
from .formats import as_art_labels, first_draws

FRAMEWORKS = {"TensorFlowV2Classifier": "tensorflow", "JaxClassifier": "jax"}
# The last of these is the one that APGD and its relatives define for themselves.
_CROSS_ENTROPIES = (
    "CategoricalCrossentropy",
    "SparseCategoricalCrossentropy",
    "CrossEntropyLossV2",
)

# To recognise a loss of JAX, we compute it at so many random points, for at most so many classes.
_TRIED_POINTS = 3
_TRIED_CLASSES = 3
_LEAST_CORRELATION = 1 - 1e-6
_IS_CROSS_ENTROPY = weakref.WeakKeyDictionary[Any, bool]()  # This has an entry for each estimator.


def backend_of(estimator: Any) -> Backend | None:
    """Return the back end of the estimator's framework, if it is one of these two classifiers."""
    framework = reading.known_as(estimator, "art", FRAMEWORKS)
    return backend_named(framework) if framework else None


def has_binary_loss(estimator: Any) -> bool:
    """Return whether its loss is Keras's binary cross-entropy, for one output or for tags."""
    return type(getattr(estimator, "loss_object", None)).__name__ == "BinaryCrossentropy"


def model_of(estimator: Any, batch_size: int, *, by_predict: bool) -> Model:
    """Return the estimator as a `Model`. With `by_predict`, only `predict` has its true scores."""
    backend = backend_of(estimator)
    assert backend is not None

    def predict(points: Tensor) -> Tensor:
        scores = estimator.predict(as_array(points), batch_size=batch_size)
        return as_tensor(first_draws(scores, len(points)))

    forward = partial(_network_scores, estimator, backend)
    if by_predict:
        forward = partial(bpda, predict, substitute=forward)
    model = Model(forward, estimator, CPU, batch_size, backend=backend)
    if has_binary_loss(estimator) and not estimator.loss_object.from_logits:
        model.readout.is_probability = True
    return model


def _network_scores(estimator: Any, backend: Backend, points: Tensor) -> Tensor:
    """Return the scores after the estimator's preprocessing and its network, on the graph."""
    if backend.name == "tensorflow" and estimator.all_framework_preprocessing:
        return first_draws(Bridge(estimator._predict_framework, backend)(points), len(points))
    if backend.name == "jax":
        network = partial(estimator.predict_func, estimator.model)
    else:
        network = partial(estimator.model, training=False)
    return first_draws(Bridge(network, backend)(_preprocessed(estimator, points)), len(points))


@as_one_operation
def _preprocessed(estimator: Any, points: Tensor) -> Tensor:
    """The tracer sees this as one operation, and so follows the inputs on into the network."""
    return _NumpyPreprocessing.apply(estimator, points)


class _NumpyPreprocessing(torch.autograd.Function):
    """Gives the estimator's preprocessed inputs, with the gradient that ART estimates for them."""

    @staticmethod
    def forward(context: Any, estimator: Any, points: Tensor) -> Tensor:
        context.estimator = estimator
        context.points = as_array(points)
        inputs, _ = estimator._apply_preprocessing(as_array(points), y=None, fit=False)
        return as_tensor(inputs)

    @staticmethod
    def backward(context: Any, of_inputs: Tensor) -> tuple[None, Tensor]:
        estimate = context.estimator._apply_preprocessing_gradient
        return None, as_tensor(estimate(context.points, as_array(of_inputs)))


def loss_of(estimator: Any) -> losses.Loss:
    """Return the estimator's loss, whose gradient comes from its `loss_gradient`."""
    loss = losses.UNKNOWN
    criterion = getattr(estimator, "loss_object", None)
    is_smoothed = bool(getattr(criterion, "label_smoothing", 0))
    if reading.is_a(estimator, "art", "JaxClassifier"):
        if _computes_cross_entropy(estimator):
            loss = _CROSS_ENTROPY
    elif type(criterion).__name__ in _CROSS_ENTROPIES and not is_smoothed:
        loss = _CROSS_ENTROPY
    elif has_binary_loss(estimator) and not is_smoothed:
        loss = losses.BINARY_CROSS_ENTROPY
    elif criterion is None:  # It has no `loss_gradient`, but the attack may use `class_gradient`.
        return loss
    return replace(loss, gradient=partial(_loss_gradient, estimator))


def _cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    return losses.softmax_cross_entropy(as_logits(scores), goal)


# Probabilities are no mistake here: Keras finds the logits behind a softmax by itself.
_CROSS_ENTROPY = replace(losses.CROSS_ENTROPY, of=_cross_entropy, wants_logits=False)


def _loss_gradient(estimator: Any, points: Tensor, goal: Goal) -> Tensor:
    may_have_one_output = has_binary_loss(estimator) and not goal.has_tags
    if may_have_one_output and estimator.predict(as_array(points[:1])).shape[1] == 1:
        labels = as_array(goal.labels.float().reshape(-1, 1))
    else:
        labels = as_art_labels(estimator, goal.labels)
    try:
        gradient = estimator.loss_gradient(as_array(points), labels)
    except AttributeError as error:
        if error.obj is not None:
            raise
        raise NoGradient("TensorFlow gives None for the gradient of the loss") from error
    return losses.signed(as_tensor(gradient), goal)


def _computes_cross_entropy(estimator: Any) -> bool:
    """Return whether the user's loss for JAX is cross-entropy, up to a factor and a constant.

    That loss is a function of the parameters and the inputs, so only its values can show this.
    """
    if estimator not in _IS_CROSS_ENTROPY:
        _IS_CROSS_ENTROPY[estimator] = False
        # The user's functions may fail on a single row, and the loss is then simply unknown.
        with isolated(state_of(estimator), seed=0), ignoring(Exception):
            _IS_CROSS_ENTROPY[estimator] = (
                _correlation_with_cross_entropy(estimator) > _LEAST_CORRELATION
            )
    return _IS_CROSS_ENTROPY[estimator]


def _correlation_with_cross_entropy(estimator: Any) -> float:
    low, high = (0, 1) if estimator.clip_values is None else estimator.clip_values
    labels = np.eye(estimator.nb_classes, dtype=np.float32)[:_TRIED_CLASSES]
    theirs: list[float] = []
    ours: list[float] = []
    for _ in range(_TRIED_POINTS):
        point = np.random.uniform(low, high, (1, *estimator.input_shape)).astype(np.float32)
        inputs, _ = estimator._apply_preprocessing(point, y=None, fit=False)
        logits = as_logits(as_tensor(estimator.predict_func(estimator.model, inputs)))
        ours += (-logits.log_softmax(1))[0, :_TRIED_CLASSES].tolist()
        theirs += [
            float(estimator.loss_func(estimator.model, inputs, label[None])) for label in labels
        ]
    if len(ours) != len(theirs):  # The model has a single output.
        return 0.0
    return float(torch.tensor([ours, theirs], dtype=torch.float64, device=CPU).corrcoef()[0, 1])
