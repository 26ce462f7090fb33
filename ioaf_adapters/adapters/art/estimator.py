"""An ART estimator as a model of ours, with its defences and its own loss."""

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
from .. import reading
from ..hooks import NotCovered

_NAMED_LOSSES = {"cross_entropy": losses.CROSS_ENTROPY, "difference_logits_ratio": losses.DLR}
_FOR_TRAINING = ("LabelSmoothing", "Mixup", "CutMix", "Cutout")
_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)


def first_draws(scores: Any, rows: int) -> Any:
    """EOT preprocessors turn each input into several consecutive rows."""
    is_tiled = len(scores) > rows and not len(scores) % rows
    return scores[:: len(scores) // rows] if is_tiled else scores


def as_art_labels(estimator: Any, labels: Tensor) -> np.ndarray:
    table = labels if labels.ndim == 2 else nn.functional.one_hot(labels, estimator.nb_classes)
    return table.float().cpu().numpy()


def _is_plain(estimator: Any) -> bool:
    return estimator.all_framework_preprocessing and not predicts_otherwise(estimator)


def _through(estimator: Any, points: Tensor) -> Any:
    inputs, _ = estimator._apply_preprocessing(points, None, fit=False, no_grad=False)
    return first_draws(estimator._model(inputs)[-1], len(points))


class _ByLossGradient(torch.autograd.Function):
    """The scores of `predict`, with the gradient that ART passes through its NumPy defences."""

    @staticmethod
    def forward(context: Any, model: Model, points: Tensor) -> Tensor:
        context.model, context.points = model, points.detach().cpu()
        return model.readout(model.forward(context.points), len(points))

    @staticmethod
    def backward(context: Any, sent: Tensor) -> tuple[None, Tensor]:
        return None, context.model.gradient(context.points, lambda it: it * sent.to(it))


class EstimatorModel(Model):
    def __init__(self, estimator: Any, batch_size: int) -> None:
        def predict(points: Tensor) -> Any:
            if _is_plain(estimator):  # predict() builds a DataLoader, which draws a random number
                estimator._model.eval()
                return _through(estimator, points.to(estimator.device)).float()
            scores = estimator.predict(points.numpy(), batch_size=batch_size)
            return first_draws(scores, len(points))

        super().__init__(predict, estimator, torch.device("cpu"), batch_size)
        if type(estimator.loss) in _BINARY:
            self.readout.is_probability = type(estimator.loss) is nn.BCELoss

    def differentiable(self) -> Model:
        estimator = self.source
        if not _is_plain(estimator):
            forward = partial(_ByLossGradient.apply, self)
            return Model(forward, estimator, self.device, self.batch_size)
        return self.through(partial(_through, estimator), estimator.device)

    def _gradient_of_batch(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Through `loss_gradient`, which knows how to pass the preprocessing defences."""

        def total(scores: Tensor, _: Tensor) -> Tensor:
            return loss(self._scores_in(first_draws(scores, len(points)), len(points))).sum()

        estimator = reading.shallow_copy(self.source, _loss=total)
        self.count(len(points))
        with torch.enable_grad(), differentiating():
            gradient = _loss_gradient(estimator, points, points.new_zeros(len(points)).long())
        return gradient.clone()  # The next batch may reuse its memory.


class ScikitModel(Model):
    """Scores are decision values where it has them: an SVM's `predict` is only one-hot."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._scores, estimator, torch.device("cpu"))
        self.closed_form = not estimator.preprocessing_defences

    def _scores(self, points: Tensor) -> Any:
        estimator, points = self.source, points.detach()
        predicted = estimator.predict(points.numpy())
        if not hasattr(estimator.model, "decision_function"):
            return predicted
        features, _ = estimator._apply_preprocessing(points.numpy(), y=None, fit=False)
        values = estimator.model.decision_function(features)
        values = np.stack([-values, values], axis=1) / 2 if values.ndim == 1 else values
        if values.shape != predicted.shape:
            return predicted
        agree = Goal.predicted(as_tensor(values)) == Goal.predicted(as_tensor(predicted))
        return np.where(agree.numpy()[:, None], values, predicted)

    def differentiable(self) -> Model:
        """A linear model lends its coefficients to the backward pass."""
        estimator, weights = self.source, getattr(self.source.model, "coef_", None)
        if not isinstance(weights, np.ndarray):
            return self
        slopes = as_tensor(
            np.concatenate([-weights, weights]) / 2 if len(weights) == 1 else weights
        )

        def forward(points: Tensor) -> Tensor:
            return bpda(self._scores, points, lambda it: it @ slopes.to(it).T)

        is_one_per_class = len(slopes) == estimator.nb_classes
        return Model(forward, estimator, self.device) if is_one_per_class else self

    def _gradient_of_batch(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        raise NoGradient("a scikit-learn estimator gives the gradient of its own loss only")


def _is_scikit(estimator: Any) -> bool:
    scikit = reading.module("art", "estimators.classification.scikitlearn")
    return isinstance(estimator, scikit.ScikitlearnClassifier)


def _pytorch_classifier() -> Any:
    return reading.module("art", "estimators.classification.pytorch").PyTorchClassifier


def model_of(estimator: Any, batch_size: int) -> Model:
    if _is_scikit(estimator):
        return ScikitModel(estimator)
    if not isinstance(estimator, _pytorch_classifier()):
        name = type(estimator).__name__
        raise NotCovered(f"its estimator, {name}, is no PyTorch or scikit-learn classifier")
    return EstimatorModel(estimator, batch_size)


def is_alike(estimator: Any, other: Any) -> bool:
    """Whether both give the same scores. APGD rebuilds its estimator to change the loss."""

    def stages(each: Any) -> list[Any]:
        scaler = each.preprocessing
        scaling = [vars(scaler).get(key) for key in ("mean", "std") if scaler]
        defences = [*(each.preprocessing_defences or ()), *(each.postprocessing_defences or ())]
        return [id(each.model), *map(id, defences), *(np.ravel(part).tolist() for part in scaling)]

    return estimator is other or (hasattr(other, "model") and stages(estimator) == stages(other))


def _loss_gradient(estimator: Any, points: Tensor, labels: Tensor) -> Tensor:
    return as_tensor(
        estimator.loss_gradient(points.cpu().numpy(), as_art_labels(estimator, labels))
    )


def idle_defences(estimator: Any) -> tuple[str, ...]:
    """Those that are set not to run at prediction, and are not meant for training alone."""
    defences = *(estimator.preprocessing_defences or ()), *(estimator.postprocessing_defences or ())
    idle = (
        it for it in defences if not it.apply_predict and not getattr(it, "augmentation", False)
    )
    names = (type(each).__name__ for each in idle)
    return tuple(name for name in names if not name.startswith(_FOR_TRAINING))


def predicts_otherwise(estimator: Any) -> bool:
    """Whether `predict` gives other scores than the forward pass inside `loss_gradient`."""
    if _is_scikit(estimator):
        return False
    postprocessed = any(each.apply_predict for each in estimator.postprocessing_defences or ())
    return postprocessed or type(estimator).predict is not _pytorch_classifier().predict


def loss_of(attack: Any) -> losses.Loss:
    estimator = attack.estimator
    if named := _NAMED_LOSSES.get(getattr(attack, "loss_type", None) or ""):
        return named
    own: Any = getattr(estimator, "loss", None)
    if type(own) is nn.CrossEntropyLoss and own.weight is None and not own.label_smoothing:
        return losses.CROSS_ENTROPY
    if type(own) in _BINARY and own.weight is None and getattr(own, "pos_weight", None) is None:
        return losses.BINARY_CROSS_ENTROPY
    if type(own) in (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss):
        unreduced = reading.shallow_copy(own, reduction="none")

        def of(scores: Tensor, goal: Goal) -> Tensor:
            scores = scores.to(estimator.device)
            return losses.signed(unreduced.forward(scores, goal.labels.to(scores.device)), goal)

        return losses.Loss(type(own).__name__, of, wants_logits=type(own) is not nn.NLLLoss)
    is_logistic = type(estimator).__name__ == "ScikitlearnLogisticRegression"
    loss = losses.CROSS_ENTROPY if is_logistic else losses.UNKNOWN
    return replace(loss, gradient=lambda x, goal: _loss_gradient(estimator, x, goal.labels))
