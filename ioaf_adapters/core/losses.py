"""Defines the losses that attacks descend, both the libraries' and our own.

Each loss maps class scores of shape (n, classes) and a `Goal` to values of shape (n,). An attack
always lowers the value, whether its goal is targeted or not. A `Loss` names the function that a
watched attack uses, so that the recorder and the indicators can compute the same one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .goals import Goal
from .goals.segmentation import Column
from .model import Model
from .precision import precise
from .scores import as_logits

LossFunction = Callable[[Tensor, Goal], Tensor]


@dataclass(frozen=True)
class Loss:
    """Describes an attack's own loss, whose values `of(scores, goal)` gives.

    Where `of` only stands in for it, `gradient(points, goal)` gives the attack's real input
    gradient. The loss needs a model with at least `classes` outputs. With `wants_logits`, it is a
    mistake to give it probabilities.
    """

    name: str
    of: LossFunction
    gradient: Callable[[Tensor, Goal], Tensor] | None = None
    classes: int = 2
    wants_logits: bool = True

    def input_gradient(self, model: Model, goal: Goal, points: Tensor) -> Tensor:
        """Return the gradient that the attack would get at these points, in their shape."""
        if self.gradient is None:
            return model.gradient(points, lambda scores: self.of(scores, goal))
        real_gradient = self.gradient
        rows = torch.arange(len(points), device=points.device)

        def of_batch(batch: Tensor, part: slice) -> Tensor:
            return real_gradient(batch, goal.select(rows[part]))

        return model.gradient_by(of_batch, points)


def _on_classes(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a loss on one label per sample take any goal, such as that of a multi-label task."""

    @wraps(loss)
    def wrapped(scores: Tensor, goal: Goal, *args: Any, **kwargs: Any) -> Tensor:
        return loss(*goal.as_classes(scores), *args, **kwargs)

    return wrapped


def signed(values: Tensor, goal: Goal) -> Tensor:
    """Turn a training loss on the goal's labels into one that the attack lowers."""
    return values if goal.targeted else -values


def score_of(scores: Tensor, classes: Tensor) -> Tensor:
    """Return each row's score for its own entry of `classes`."""
    return scores.gather(1, classes.to(scores.device)[:, None])[:, 0]


def cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    """Return the task's training loss, which for tags is the binary cross-entropy.

    A stated margin stands for itself: it has the user's units, in which a softmax may saturate.
    """
    if goal.is_by_pixel:
        return by_pixel(scores, goal, Column.CROSS_ENTROPY)
    if not goal.is_classification:
        return margin(scores, goal)
    if not goal.has_tags:
        return softmax_cross_entropy(scores, goal)
    table, _ = goal.as_classes(precise(scores))
    tag_errors = table[:, 1:]
    return signed(functional.softplus(tag_errors).sum(1), goal)


def by_pixel(scores: Tensor, goal: Goal, column: Column) -> Tensor:
    """Return one of a segmentation's losses, which its table holds already."""
    return scores[:, column]


def softmax_cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    """Return cross-entropy as the libraries take it, which read tags as weights of classes."""
    labels = goal.labels.to(scores.device)
    return signed(functional.cross_entropy(scores, labels, reduction="none"), goal)


@_on_classes
def log_odds(scores: Tensor, goal: Goal, temperature: float = 1.0) -> Tensor:
    """Return the label's log-odds, whose gradient has cross-entropy's direction and never vanishes.

    The logits are divided by `temperature` first.
    """
    scores = goal.without_reject(as_logits(scores) / temperature)
    others = scores.scatter(1, goal.labels[:, None], -math.inf).logsumexp(1)
    return signed(others - score_of(scores, goal.labels), goal)


def chance_of_failure(scores: Tensor, goal: Goal, temperature: float = 1.0) -> Tensor:
    """Return a smooth count of failures. Averaged over draws, it heeds those near the boundary."""
    return torch.sigmoid(log_odds(scores, goal, temperature))


def margin(scores: Tensor, goal: Goal) -> Tensor:
    """Return the margin as the libraries take it, with no regard to a reject class."""
    return replace(goal, reject=None).margin(scores)


def hinge(scores: Tensor, goal: Goal) -> Tensor:
    """Return the `margin` until the point is a success, and then zero."""
    return margin(scores, goal).clamp(min=0)


@_on_classes
def logit_margin(scores: Tensor, goal: Goal) -> Tensor:
    """Return the margin on logits, with the reject class as one more class to beat."""
    return goal.margin(as_logits(scores))


@_on_classes
def lead(scores: Tensor, goal: Goal) -> Tensor:
    """Return the label's lead over each sample's rival, or the `margin` if the goal has none."""
    if goal.rivals is None:
        return margin(scores, goal)
    return score_of(scores, goal.labels) - score_of(scores, goal.rivals)


@_on_classes
def logit_lead(scores: Tensor, goal: Goal, *, past_reject: bool = False) -> Tensor:
    """Return the `lead` on logits. With `past_reject`, the rival must beat the reject class too."""
    scores = as_logits(scores)
    if past_reject and goal.reject is not None:
        score_to_beat = score_of(scores, goal.labels).maximum(scores[:, goal.reject])
        scores = scores.scatter(1, goal.labels[:, None], score_to_beat[:, None])
    return lead(scores, goal)


@_on_classes
def dlr(scores: Tensor, goal: Goal) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein, 2020)."""
    top = scores.topk(3).values
    return margin(scores, goal) / (top[:, 0] - top[:, 2] + 1e-12)


@_on_classes
def targeted_dlr(scores: Tensor, goal: Goal) -> Tensor:
    """Return the same paper's ratio towards each sample's rival."""
    top = scores.topk(4).values
    return lead(scores, goal) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def aimed_at(rivals: Callable[[], Tensor]) -> Loss:
    """Return the loss of one run of APGD-T, whose rival classes `rivals()` gives."""

    def towards_rivals(scores: Tensor, goal: Goal) -> Tensor:
        return targeted_dlr(scores, replace(goal, rivals=rivals()))

    return replace(TARGETED_DLR, of=towards_rivals)


CROSS_ENTROPY = Loss("cross-entropy", softmax_cross_entropy)
BINARY_CROSS_ENTROPY = Loss("binary cross-entropy", cross_entropy, wants_logits=False)
PIXEL_CROSS_ENTROPY = Loss("cross-entropy", cross_entropy, wants_logits=False)
DLR = Loss("DLR", dlr, classes=3)
TARGETED_DLR = Loss("targeted DLR", targeted_dlr, classes=4)
MARGIN = Loss("margin", margin)
HINGE = Loss("hinge", hinge)
UNKNOWN = Loss("margin (the attack's own loss could not be had)", margin, wants_logits=False)
