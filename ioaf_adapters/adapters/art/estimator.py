"""Presents an ART estimator as a `Model` of ours, and reads its defences and its loss.

An estimator is ART's wrapper around a PyTorch network or a scikit-learn classifier. It adds
preprocessing and postprocessing defences, some of which run in NumPy, outside any graph. We measure
the estimator as its `predict` scores it, and take gradients as its `loss_gradient` does.
`bridged.py` does the same for the estimators of TensorFlow and JAX.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...attacks.bpda import bpda
from ...core import Goal, Model, NoGradient, as_tensor, losses
from ...core.errors import differentiating
from ...recording import ChannelAxis
from .. import reading
from ..hooks import NotCovered
from . import bridged
from .formats import as_art_labels, first_draws

_NAMED_LOSSES = {"cross_entropy": losses.CROSS_ENTROPY, "difference_logits_ratio": losses.DLR}
_CLASSIFIERS = ("PyTorchClassifier", *bridged.FRAMEWORKS)
_BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
_TRAINING_DEFENCES = ("LabelSmoothing", "Mixup", "CutMix", "Cutout")  # These begin their names.


def model_of(estimator: Any, batch_size: int) -> Model:
    """Return the estimator as a `Model`, or raise `NotCovered`."""
    if _is_scikit(estimator):
        return ScikitModel(estimator)
    if bridged.backend_of(estimator):
        return bridged.model_of(estimator, batch_size, by_predict=predicts_otherwise(estimator))
    if reading.is_a(estimator, "art", "KerasClassifier"):
        raise NotCovered(
            "ART's KerasClassifier does not run on Keras 3. Use its TensorFlowV2Classifier, or "
            "pass the results to ioaf.check_examples"
        )
    if not isinstance(estimator, _pytorch_classifier()):
        name = type(estimator).__name__
        raise NotCovered(
            f"its estimator, {name}, is no classifier of PyTorch, TensorFlow 2, JAX or scikit-learn"
        )
    return EstimatorModel(estimator, batch_size)


def _runs_in_torch(estimator: Any) -> bool:
    """Return whether `torch_forward` gives the same scores as the estimator's `predict`."""
    return estimator.all_framework_preprocessing and not predicts_otherwise(estimator)


def torch_forward(estimator: Any, points: Tensor) -> Any:
    """Return the scores after the estimator's preprocessing and its network, on the graph."""
    inputs, _ = estimator._apply_preprocessing(points, None, fit=False, no_grad=False)
    return first_draws(estimator._model(inputs)[-1], len(points))


class _ByLossGradient(torch.autograd.Function):
    """Gives the scores of `predict`, and the gradient that ART passes through NumPy defences."""

    @staticmethod
    def forward(context: Any, model: Model, points: Tensor) -> Tensor:
        context.model = model
        context.points = points.detach().cpu()
        return model.as_part(context.points)

    @staticmethod
    def backward(context: Any, score_gradient: Tensor) -> tuple[None, Tensor]:
        def weighted(scores: Tensor) -> Tensor:
            return scores * score_gradient.to(scores)

        return None, context.model.gradient(context.points, weighted)


class EstimatorModel(Model):
    """A `PyTorchClassifier` with its defences. It takes points on the host, as ART does."""

    def __init__(self, estimator: Any, batch_size: int) -> None:
        def predict(points: Tensor) -> Any:
            # We avoid `predict` if we can: it builds a DataLoader, which draws a random number.
            if _runs_in_torch(estimator):
                estimator._model.eval()
                return torch_forward(estimator, points.to(estimator.device)).float()
            scores = estimator.predict(points.numpy(), batch_size=batch_size)
            return first_draws(scores, len(points))

        super().__init__(predict, estimator, torch.device("cpu"), batch_size)
        if type(estimator.loss) in _BINARY_LOSSES:
            self.readout.is_probability = type(estimator.loss) is nn.BCELoss

    def differentiable(self) -> Model:
        estimator = self.source
        if not _runs_in_torch(estimator):
            forward = partial(_ByLossGradient.apply, self)
            return Model(forward, estimator, self.device, self.batch_size)
        return self.through(partial(torch_forward, estimator), estimator.device)

    def _gradient_of_batch(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Give our loss to `loss_gradient`, which knows how to pass the preprocessing defences."""

        def total_loss(scores: Tensor, _: Tensor) -> Tensor:
            return loss(self._scores_in(first_draws(scores, len(points)), len(points))).sum()

        estimator = reading.shallow_copy(self.source, _loss=total_loss)
        self.count(len(points))
        with torch.enable_grad(), differentiating():
            unused_labels = points.new_zeros(len(points)).long()
            gradient = _loss_gradient(estimator, points, unused_labels)
        return gradient.clone()  # The next batch may reuse its memory.


class ScikitModel(Model):
    """A scikit-learn classifier.

    Its scores are its decision values where it has them, since an SVM's `predict` is only one-hot.
    """

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._scores, estimator, torch.device("cpu"))
        self.closed_form = not estimator.preprocessing_defences

    def _scores(self, points: Tensor) -> Any:
        estimator = self.source
        inputs = points.detach().numpy()
        predicted = estimator.predict(inputs)
        if not hasattr(estimator.model, "decision_function"):
            return predicted
        features, _ = estimator._apply_preprocessing(inputs, y=None, fit=False)
        values = estimator.model.decision_function(features)
        if values.ndim == 1:  # A binary classifier has one value, which favours class 1.
            values = np.stack([-values, values], axis=1) / 2
        if values.shape != predicted.shape:
            return predicted
        agree = Goal.predicted(as_tensor(values)) == Goal.predicted(as_tensor(predicted))
        return np.where(agree.numpy()[:, None], values, predicted)

    def differentiable(self) -> Model:
        """Give a linear classifier the gradient of its coefficients. Others have no gradient."""
        estimator = self.source
        weights = getattr(estimator.model, "coef_", None)
        if not isinstance(weights, np.ndarray):
            return self
        if len(weights) == 1:
            weights = np.concatenate([-weights, weights]) / 2
        if len(weights) != estimator.nb_classes:
            return self
        slopes = as_tensor(weights)

        def linear(points: Tensor) -> Tensor:
            return points @ slopes.to(points).T

        def forward(points: Tensor) -> Tensor:
            return bpda(self._scores, points, substitute=linear)

        return Model(forward, estimator, self.device)

    def _gradient_of_batch(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        raise NoGradient("a scikit-learn estimator gives the gradient of its own loss only")


def _is_scikit(estimator: Any) -> bool:
    scikit = reading.module("art", "estimators.classification.scikitlearn")
    return isinstance(estimator, scikit.ScikitlearnClassifier)


def _pytorch_classifier() -> Any:
    return reading.module("art", "estimators.classification.pytorch").PyTorchClassifier


def _defences(estimator: Any) -> list[Any]:
    before = estimator.preprocessing_defences or ()
    after = estimator.postprocessing_defences or ()
    return [*before, *after]


def is_alike(estimator: Any, other: Any) -> bool:
    """Return whether both give the same scores. APGD rebuilds its estimator to change the loss."""
    if estimator is other:
        return True
    return hasattr(other, "model") and _stages(estimator) == _stages(other)


def _stages(estimator: Any) -> list[Any]:
    """Return the identities of the estimator's model and defences, and its standardisation."""
    stages: list[Any] = [id(estimator.model), *map(id, _defences(estimator))]
    if estimator.preprocessing:
        for name in ("mean", "std"):
            values: Any = vars(estimator.preprocessing).get(name)
            stages.append(np.ravel(values).tolist())
    return stages


def _loss_gradient(estimator: Any, points: Tensor, labels: Tensor) -> Tensor:
    gradient = estimator.loss_gradient(points.cpu().numpy(), as_art_labels(estimator, labels))
    return as_tensor(gradient)


def idle_defences(estimator: Any) -> tuple[str, ...]:
    """Name the defences that are set not to run at prediction, unless they are for training."""
    names = []
    for defence in _defences(estimator):
        name = type(defence).__name__
        is_training = getattr(defence, "augmentation", False) or name.startswith(_TRAINING_DEFENCES)
        if not defence.apply_predict and not is_training:
            names.append(name)
    return tuple(names)


def channel_axes(estimator: Any, *, is_read: bool) -> tuple[ChannelAxis, ...]:
    """Return the channel axis of the estimator, and that of each defence which runs and has one.

    `is_read` says that the attack depends on the estimator's.
    """
    defences = [defence for defence in _defences(estimator) if defence.apply_predict]
    axes = []
    for owner in (estimator, *defences):
        is_first = getattr(owner, "channels_first", None)
        if isinstance(is_first, bool):
            axes.append(
                ChannelAxis(
                    is_first,
                    declaration=f"{type(owner).__name__} has channels_first={is_first}",
                    cure=f"Build it with channels_first={not is_first}.",
                    is_read=is_read or owner is not estimator,
                )
            )
    return tuple(axes)


def predicts_otherwise(estimator: Any) -> bool:
    """Return whether `predict` gives other scores than the forward pass inside `loss_gradient`."""
    if _is_scikit(estimator):
        return False
    postprocessors = estimator.postprocessing_defences or ()
    is_postprocessed = any(defence.apply_predict for defence in postprocessors)
    bases = type(estimator).__mro__
    classifier = next((base for base in bases if base.__name__ in _CLASSIFIERS), None)
    return is_postprocessed or type(estimator).predict is not getattr(classifier, "predict", None)


def loss_of(attack: Any) -> losses.Loss:
    """Return the loss that the attack names, or else that of its estimator.

    If we cannot compute the estimator's loss ourselves, its gradient comes from `loss_gradient`.
    """
    estimator = attack.estimator
    loss_type = getattr(attack, "loss_type", None)
    if bridged.backend_of(estimator) and loss_type != "difference_logits_ratio":
        return bridged.loss_of(estimator)
    if loss_type in _NAMED_LOSSES:
        return _NAMED_LOSSES[loss_type]
    criterion: Any = getattr(estimator, "loss", None)
    if reading.is_plain_cross_entropy(criterion):
        return losses.CROSS_ENTROPY
    if type(criterion) in _BINARY_LOSSES and _is_unweighted(criterion):
        return losses.BINARY_CROSS_ENTROPY
    if type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss):
        return _loss_per_sample(criterion, estimator)
    is_logistic = type(estimator).__name__ == "ScikitlearnLogisticRegression"
    loss = losses.CROSS_ENTROPY if is_logistic else losses.UNKNOWN
    return replace(loss, gradient=lambda x, goal: _loss_gradient(estimator, x, goal.labels))


def _is_unweighted(criterion: Any) -> bool:
    return criterion.weight is None and getattr(criterion, "pos_weight", None) is None


def _loss_per_sample(criterion: Any, estimator: Any) -> losses.Loss:
    """Return one of PyTorch's loss modules as a loss of ours, with one value for each sample."""
    unreduced = reading.shallow_copy(criterion, reduction="none")

    def per_sample(scores: Tensor, goal: Goal) -> Tensor:
        scores = scores.to(estimator.device)
        return losses.signed(unreduced.forward(scores, goal.labels.to(scores.device)), goal)

    wants_logits = type(criterion) is not nn.NLLLoss
    return losses.Loss(type(criterion).__name__, per_sample, wants_logits=wants_logits)
