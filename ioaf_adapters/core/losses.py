"""Losses: each maps scores (n, classes) and a goal to values (n,) that an attack lowers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .errors import differentiating
from .goal import Goal
from .model import Model
from .precision import precise
from .scores import as_logits

LossFunction = Callable[[Tensor, Goal], Tensor]


@dataclass(frozen=True)
class Loss:
    """An attack's own loss. It needs `classes` outputs or more.

    Where `of` only stands in for it, `gradient` maps inputs to the attack's real input gradient.
    """

    name: str
    of: LossFunction
    gradient: Callable[[Tensor, Goal], Tensor] | None = None
    classes: int = 2
    wants_logits: bool = True

    def input_gradient(self, model: Model, goal: Goal, points: Tensor) -> Tensor:
        if self.gradient is None:
            return model.gradient(points, lambda scores: self.of(scores, goal))
        own, rows = self.gradient, torch.arange(len(points), device=points.device)

        def of_batch(part: slice) -> Tensor:
            model.count(len(rows[part]))
            with torch.enable_grad(), differentiating():
                gradient = own(points[part].clone(), goal.select(rows[part]))
            return gradient.to(points.device, copy=True)  # The next batch may reuse its memory.

        return torch.cat(model.in_batches(of_batch, len(points)))


def _on_classes(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss on one label per sample, made to take tags too."""

    @wraps(loss)
    def wrapped(scores: Tensor, goal: Goal, *args: Any, **kwargs: Any) -> Tensor:
        return loss(*goal.as_classes(scores), *args, **kwargs)

    return wrapped


def signed(values: Tensor, goal: Goal) -> Tensor:
    """Turn a training loss on the goal's labels into one that the attack lowers."""
    return values if goal.targeted else -values


def score_of(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes.to(scores.device)[:, None])[:, 0]


def cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    """The task's training loss, which is binary for tags."""
    if not goal.has_tags:
        return softmax_cross_entropy(scores, goal)
    return signed(functional.softplus(goal.as_classes(precise(scores))[0][:, 1:]).sum(1), goal)


def softmax_cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    """As the libraries take it, who read tags as weights of classes."""
    labels = goal.labels.to(scores.device)
    return signed(functional.cross_entropy(scores, labels, reduction="none"), goal)


@_on_classes
def log_odds(scores: Tensor, goal: Goal, temperature: float = 1.0) -> Tensor:
    """Its gradient points the way of cross-entropy's, and never vanishes."""
    scores = goal.without_reject(as_logits(scores) / temperature)
    others = scores.scatter(1, goal.labels[:, None], -math.inf).logsumexp(1)
    return signed(others - score_of(scores, goal.labels), goal)


def chance_of_failure(scores: Tensor, goal: Goal, temperature: float = 1.0) -> Tensor:
    """A smooth count of failures. Averaged over draws, it heeds those near the boundary."""
    return torch.sigmoid(log_odds(scores, goal, temperature))


def margin(scores: Tensor, goal: Goal) -> Tensor:
    """As the libraries take it, with no regard to a reject class."""
    return Goal(goal.labels, goal.targeted).margin(scores)


@_on_classes
def logit_margin(scores: Tensor, goal: Goal) -> Tensor:
    """On logits, and with the reject class as one more to beat."""
    return goal.margin(as_logits(scores))


@_on_classes
def lead(scores: Tensor, goal: Goal) -> Tensor:
    """The margin to each sample's rival class, or without one to its runner-up."""
    if goal.rivals is None:
        return margin(scores, goal)
    return score_of(scores, goal.labels) - score_of(scores, goal.rivals)


@_on_classes
def logit_lead(scores: Tensor, goal: Goal, past_reject: bool = False) -> Tensor:
    """`lead` on logits. With `past_reject`, the rival has to beat the reject class too."""
    scores = as_logits(scores)
    if past_reject and goal.reject is not None:
        own = score_of(scores, goal.labels).maximum(scores[:, goal.reject])
        scores = scores.scatter(1, goal.labels[:, None], own[:, None])
    return lead(scores, goal)


@_on_classes
def dlr(scores: Tensor, goal: Goal) -> Tensor:
    """The difference of logits ratio (Croce and Hein, 2020)."""
    top = scores.topk(3).values
    return margin(scores, goal) / (top[:, 0] - top[:, 2] + 1e-12)


@_on_classes
def targeted_dlr(scores: Tensor, goal: Goal) -> Tensor:
    top = scores.topk(4).values
    return lead(scores, goal) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def aimed_at(rivals: Callable[[], Tensor]) -> Loss:
    """APGD-T's loss in one run, whose rival classes `rivals()` gives."""
    return replace(
        TARGETED_DLR, of=lambda it, goal: targeted_dlr(it, replace(goal, rivals=rivals()))
    )


CROSS_ENTROPY = Loss("cross-entropy", softmax_cross_entropy)
BINARY_CROSS_ENTROPY = Loss("binary cross-entropy", cross_entropy, wants_logits=False)
DLR = Loss("DLR", dlr, classes=3)
TARGETED_DLR = Loss("targeted DLR", targeted_dlr, classes=4)
MARGIN = Loss("margin", margin)
HINGE = Loss("hinge", lambda scores, goal: margin(scores, goal).clamp(min=0))
UNKNOWN = Loss("margin (the attack's own loss could not be had)", margin, wants_logits=False)
