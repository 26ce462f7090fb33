"""Scores a segmentation of CamVid with plain code. Void pixels count nowhere."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .camvid import CLASSES, VOID


@dataclass(frozen=True)
class Scores:
    """Both scores are those of a whole set of images, and lie between 0 and 1."""

    pixel_accuracy: float
    miou: float


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return each pixel's cross-entropy, shape (n, h, w). A void pixel has zero."""
    return functional.cross_entropy(logits, y, ignore_index=VOID, reduction="none")


def one_hot(y: Tensor) -> Tensor:
    """Return the labels in the shape of the logits. A void pixel has only zeros."""
    return (y[:, None] == torch.arange(CLASSES)[:, None, None]).float()


def confusions(predictions: Tensor, y: Tensor) -> Tensor:
    """Return each image's counts of pixels, shape (n, labelled class, predicted class)."""
    matrices = []
    for predicted, labels in zip(predictions, y, strict=True):
        is_counted = labels != VOID
        pairs = labels[is_counted] * CLASSES + predicted[is_counted]
        matrices.append(pairs.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES))
    return torch.stack(matrices)


def pixel_accuracy(confusion: Tensor) -> float:
    """Return the share of right pixels in a confusion matrix that is summed over the set."""
    return int(confusion.trace()) / int(confusion.sum())


def miou(confusion: Tensor) -> float:
    """Return the mean IoU of the classes that occur in the labels or in the predictions."""
    intersections = confusion.diagonal().double()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    occurs = unions > 0
    return float((intersections[occurs] / unions[occurs]).mean())


def score(predictions: Tensor, y: Tensor) -> Scores:
    """Score the predicted classes of a set of images, shape (n, h, w)."""
    confusion = confusions(predictions, y).sum(0)
    return Scores(pixel_accuracy(confusion), miou(confusion))
