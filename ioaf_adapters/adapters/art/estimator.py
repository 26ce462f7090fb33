"""An ART estimator as a model of ours, with its defences and its own loss."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...tracing import losses
from ...tracing.goal import Goal
from ...tracing.model import Model, Objective, as_tensor
from .. import reading

_NAMED_LOSSES = {"cross_entropy": losses.CROSS_ENTROPY, "difference_logits_ratio": losses.DLR}


def first_draws(scores: Any, rows: int) -> Any:
    """EOT preprocessors turn each input into several consecutive rows."""
    return (
        scores[:: len(scores) // rows] if len(scores) > rows and not len(scores) % rows else scores
    )


def one_hot(estimator: Any, labels: Tensor) -> np.ndarray:
    return nn.functional.one_hot(labels.cpu(), estimator.nb_classes).float().numpy()


class EstimatorModel(Model):
    def __init__(self, estimator: Any, batch_size: int) -> None:
        def predict(points: Tensor) -> Any:
            return first_draws(
                estimator.predict(points.numpy(), batch_size=batch_size), len(points)
            )

        super().__init__(predict, estimator, torch.device("cpu"), batch_size)

    def gradient(self, points: Tensor, objective: Objective) -> Tensor:
        """Through `loss_gradient`, which knows how to pass the preprocessing defences."""

        def loss(scores: Tensor, _: Tensor) -> Tensor:
            return objective(first_draws(scores, len(points))).sum()

        estimator = reading.twin(self.source, _loss=loss)
        with torch.enable_grad():
            return _loss_gradient(estimator, points, torch.zeros(len(points), dtype=torch.long))


def _loss_gradient(estimator: Any, points: Tensor, labels: Tensor) -> Tensor:
    return as_tensor(estimator.loss_gradient(points.cpu().numpy(), one_hot(estimator, labels)))


def predicts_otherwise(estimator: Any) -> bool:
    """Whether `predict` gives other scores than the forward pass inside `loss_gradient`."""
    from art.estimators.classification.pytorch import PyTorchClassifier

    postprocessed = any(each.apply_predict for each in estimator.postprocessing_defences or ())
    return postprocessed or type(estimator).predict is not PyTorchClassifier.predict


def loss_of(attack: Any) -> losses.Loss:
    estimator = attack.estimator
    if named := _NAMED_LOSSES.get(getattr(attack, "loss_type", None) or ""):
        return named
    own = estimator.loss
    if type(own) is nn.CrossEntropyLoss and own.weight is None and not own.label_smoothing:
        return losses.CROSS_ENTROPY
    if type(own) in (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss):
        unreduced = reading.twin(own, reduction="none")

        def of(scores: Tensor, goal: Goal) -> Tensor:
            scores = scores.to(estimator.device)
            return losses.signed(unreduced.forward(scores, goal.labels.to(scores.device)), goal)

        return losses.Loss(type(own).__name__, of)
    return replace(
        losses.UNKNOWN, gradient=lambda x, goal: _loss_gradient(estimator, x, goal.labels)
    )
