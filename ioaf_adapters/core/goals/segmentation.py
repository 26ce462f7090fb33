"""The goal of a segmentation: as few pixels as possible keep their labels.

The model gives scores of shape (n, classes, ...), and the labels are masks of shape (n, ...). Those
scores are too large to keep, so `Segmentation` sums each image up in one row of a table. The row
has the `Column`s below, and then two shares of the image's pixels for each class: those that are
rightly predicted as that class, and all that are predicted as it. The mIoU is computed from those.

An image is seldom broken as a whole. Its rank is its pixel accuracy, so that of two points the one
with fewer right pixels is the better. Only the *counted* pixels matter, which are those whose label
is a class of the model and not `ignore_index`.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..precision import precise
from ..references import References
from ..scores import EXCLUDED, Criterion, Readout, as_logits, as_one_operation
from ..tensors import as_tensor, flat, on_host
from .classes import Goal
from .margin import MarginGoal

NO_LABEL = -100  # PyTorch's losses leave out this label by default, and so do we.

_TINY = 1e-30
# The smooth counts of right pixels have these widths, as shares of an image's mean margin.
_WIDE = 0.6
_MEDIUM = 0.2
_NARROW = 0.05


class Column(IntEnum):
    """The first columns of the table. Each is a mean over pixels, which an attack lowers."""

    HOLDS = 0  # These two are scores whose difference is the label's lead over the best rival.
    IS_BROKEN = 1
    ACCURACY = 2  # It has no gradient.
    CROSS_ENTROPY = 3
    MASKED_CROSS_ENTROPY = 4  # Only the pixels that are still right pull (Croce et al., 2024).
    WIDE_COUNT = 5  # These three count the right pixels through a sigmoid of their margins.
    MEDIUM_COUNT = 6
    NARROW_COUNT = 7


@dataclass(frozen=True)
class PixelGoal(MarginGoal):
    """The attacker wants a low pixel accuracy on each image. Only zero is a whole success."""

    @property
    def is_by_pixel(self) -> bool:
        return True

    def as_classes(self, scores: Tensor) -> tuple[Tensor, Goal]:
        return scores[..., : Column.ACCURACY], MarginGoal(self.labels, rivals=self.rivals)

    def rank(self, scores: Tensor) -> Tensor:
        accuracy = scores[..., Column.ACCURACY].detach()
        return accuracy.where(accuracy != 0, -1).nan_to_num(math.inf)

    def is_correct(self, scores: Tensor) -> Tensor:
        return scores[:, Column.ACCURACY] > 0


class Segmentation(Criterion):
    """Scores a model's output against masks.

    `classes` is the number of the model's classes, once it has given an output.
    """

    scale = 8.0  # Its margins are those of logits.

    def __init__(self, ignore_index: int | None) -> None:
        self.ignore_index = ignore_index
        self._class_weights: Tensor | None = None
        self.classes = 0
        self._single_output = Readout()  # It learns whether such an output is a probability.

    def with_class_weights(self, weights: Tensor) -> "Segmentation":
        """Return a criterion whose `Column`s weigh each pixel by the class of its label."""
        weighted = copy.copy(self)
        weighted._class_weights = weights
        return weighted

    def __call__(self, output: Any, references: References, rows: int) -> Tensor:
        scores = pixel_scores_in(output, references.y.shape)
        return self._table(scores, references.y.to(scores.device))

    @as_one_operation
    def _table(self, scores: Tensor, masks: Tensor) -> Tensor:
        logits = self._logits(scores)
        self.classes = logits.shape[1]
        labels, is_counted = self._labels(masks)
        predicted = logits.argmax(1)
        is_right = predicted == labels

        label_logits = logits.gather(1, labels[:, None])[:, 0]
        margins = label_logits - logits.scatter(1, labels[:, None], EXCLUDED).amax(1)
        log_chances = label_logits - logits.logsumexp(1)

        shares = is_counted / is_counted.sum(1, keepdim=True).clamp(min=1)
        weights = shares
        if self._class_weights is not None:
            weights = shares * self._class_weights.to(shares)[labels]
            weights = weights / weights.sum(1, keepdim=True).clamp(min=_TINY)

        def mean(values: Tensor) -> Tensor:
            return (weights * values).sum(1)

        lead = mean(margins)
        nan_unless_finite = (lead - lead).detach()
        scaled_margins = margins / mean(margins.detach().abs()).clamp(min=_TINY)[:, None]
        columns = [
            lead / 2,
            -lead / 2,
            mean(is_right) + nan_unless_finite,
            mean(log_chances),
            mean(log_chances * is_right),
            *(mean((scaled_margins / width).sigmoid()) for width in (_WIDE, _MEDIUM, _NARROW)),
        ]
        right_shares = self._shares_by_class(predicted, is_counted, is_right)
        predicted_shares = self._shares_by_class(predicted, is_counted, is_counted)
        return torch.cat([torch.stack(columns, 1), right_shares, predicted_shares], 1)

    def counts(self, scores: Tensor, references: References) -> np.ndarray:
        """Return each image's labelled, right and predicted pixels, shape (n, 3, classes)."""
        right_and_predicted = scores[:, len(Column) :].unflatten(1, (2, self.classes))
        counts = []
        for mask, shares in zip(references.y, on_host(right_and_predicted), strict=True):
            labels, is_counted = self._labels(mask[None])
            labelled = np.bincount(on_host(labels[is_counted]), minlength=self.classes)
            counts.append([labelled, *(shares.astype(float) * labelled.sum()).round()])
        return np.array(counts, float)

    def counted_pixels(self, references: References) -> Tensor:
        """Return the number of each image's counted pixels, shape (n,)."""
        return torch.cat([self._labels(mask[None])[1].sum(1) for mask in references.y])

    def check(self, references: References) -> None:
        masks = references.y
        uncounted = (self.ignore_index, NO_LABEL)
        labels = [label for label in masks.unique().tolist() if label not in uncounted]
        unknown = [label for label in labels if not 0 <= label < self.classes]
        if unknown:
            raise ValueError(
                f"the masks hold the label {unknown[-1]}, but the model has {self.classes} "
                f"classes. If that label marks pixels that do not count, pass "
                f"ignore_index={unknown[-1]}"
            )
        if not labels:
            raise ValueError(f"every pixel has the label ignore_index={self.ignore_index}")

    def _logits(self, scores: Tensor) -> Tensor:
        """Return logits of shape (n, classes, pixels). A single output becomes two classes."""
        scores = scores.flatten(2)
        if scores.shape[1] > 1:
            return as_logits(scores)
        logit = precise(self._single_output.logits_of_flags(scores))
        return functional.pad(logit, (0, 0, 1, 0))

    def _labels(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return a class for every pixel, and whether it is counted. Both are (n, pixels)."""
        labels = flat(masks).long()
        is_counted = (labels >= 0) & (labels < self.classes)
        if self.ignore_index is not None:
            is_counted &= labels != self.ignore_index
        return labels.where(is_counted, 0), is_counted

    def _shares_by_class(self, predicted: Tensor, is_counted: Tensor, is_taken: Tensor) -> Tensor:
        """Return the taken pixels of each class as a share of the counted ones, (n, classes)."""
        counts = predicted.new_zeros(len(predicted), self.classes)
        counts.scatter_add_(1, predicted, (is_counted & is_taken).long())
        return counts / is_counted.sum(1, keepdim=True).clamp(min=1)


def as_masks(labels: Any) -> Tensor | None:
    """Return the labels as masks of shape (n, ...), or None if they have no axes of pixels.

    An axis of one channel is dropped. One-hot masks become classes, and a pixel with no class does
    not count.
    """
    masks = as_tensor(labels)
    if masks.ndim < 2 or masks.shape[1:].numel() < 2 or masks.is_complex():
        return None
    if masks.is_floating_point() and (masks != masks.round()).any():
        return None
    if masks.ndim > 2 and masks.shape[1] == 1:
        masks = masks[:, 0]
    if masks.ndim > 3 and not _is_one_hot(masks) and _is_one_hot_in_last_axis(masks):
        masks = masks.movedim(-1, 1)
    if masks.ndim > 3 and _is_one_hot(masks):
        return masks.byte().argmax(1).where(masks.any(1).bool(), NO_LABEL)
    if masks.is_floating_point() or masks.dtype == torch.bool:
        return masks.long()
    return masks


def _is_one_hot(masks: Tensor) -> bool:
    """Return whether the second axis has at most one flag for each pixel."""
    return bool(((masks == 0) | (masks == 1)).all() and masks.sum(1).max() == 1)


def _is_one_hot_in_last_axis(masks: Tensor) -> bool:
    """Return whether most pixels have a class there, as in Keras, unlike in a thin binary mask."""
    has_class = masks.any(-1).float()
    return (
        masks.shape[-1] > 1 and _is_one_hot(masks.movedim(-1, 1)) and bool(has_class.mean() > 0.5)
    )


def pixel_scores_in(output: Any, mask_shape: torch.Size) -> Tensor:
    """Return the scores for masks of this shape within a model's output, as (n, classes, ...)."""
    tensors = dense_tensors_in(output)
    for tensor in tensors:
        if tensor.shape == mask_shape:  # It is a single output for each pixel.
            return tensor[:, None]
        if tensor.shape[:1] + tensor.shape[2:] == mask_shape:
            return tensor
        if mask_shape in (tensor.shape[:-1], (*tensor.shape[:-1], 1)):  # The classes come last.
            return tensor.movedim(-1, 1)
    given = f"shape {tuple(tensors[0].shape)}" if tensors else f"a {type(output).__name__}"
    wanted = ", ".join(map(str, [mask_shape[0], "classes", *mask_shape[1:]]))
    raise ValueError(
        f"labels of shape {tuple(mask_shape)} are a segmentation's, which needs scores of shape "
        f"({wanted}), and the model returned {given}. Resize its scores within the model, or pass "
        "margin= for another task"
    )


def dense_tensors_in(output: Any) -> list[Tensor]:
    """Return the tensors of floats in an output. The likeliest to be its main scores is first."""
    output = getattr(output, "logits", output)
    parts = [output]
    if isinstance(output, Mapping):  # torchvision's networks give their main scores under "out".
        parts = [output.get("out"), output.get("logits"), *output.values()]
    elif isinstance(output, tuple | list):
        parts = list(output)
    tensors = [as_tensor(part) if isinstance(part, np.ndarray) else part for part in parts]
    return [part for part in tensors if isinstance(part, Tensor) and part.is_floating_point()]
