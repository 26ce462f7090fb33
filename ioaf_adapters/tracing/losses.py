"""The losses that attacks optimise, per sample, signed so that the attack wants them low."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .goal import Goal


@dataclass(frozen=True)
class Loss:
    """`gradient` takes inputs to the attack's own gradient, where `of` is only a stand-in.

    `classes` is the least number of outputs that it works on.
    """

    name: str
    of: Callable[[Tensor, Goal], Tensor]
    gradient: Callable[[Tensor, Goal], Tensor] | None = None
    classes: int = 2
    wants_logits: bool = True


def signed(values: Tensor, goal: Goal) -> Tensor:
    """Turn a training loss on the goal's labels into one that the attack minimises."""
    return values if goal.targeted else -values


def _cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    labels = goal.labels.to(scores.device)
    return signed(functional.cross_entropy(scores, labels, reduction="none"), goal)


def _margin(scores: Tensor, goal: Goal) -> Tensor:
    return Goal(goal.labels, goal.targeted).margin(scores)


def _logit_ratio(scores: Tensor, goal: Goal) -> Tensor:
    top = scores.topk(3).values
    return _margin(scores, goal) / (top[:, 0] - top[:, 2] + 1e-12)


def targeted_dlr(rivals: Tensor | None = None) -> Loss:
    """APGD-T's loss, which pushes each sample to its rival class (by default the runner-up)."""

    def of(scores: Tensor, goal: Goal) -> Tensor:
        if rivals is None:
            lead = _margin(scores, goal)
        else:
            pair = torch.stack([goal.labels.to(scores.device), rivals.to(scores.device)], dim=1)
            own, rival = scores.gather(1, pair).unbind(1)
            lead = own - rival
        top = scores.topk(4).values
        return lead / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)

    return Loss("targeted DLR", of, classes=4)


CROSS_ENTROPY = Loss("cross-entropy", _cross_entropy)
DLR = Loss("DLR", _logit_ratio, classes=3)
MARGIN = Loss("margin", _margin)
HINGE = Loss("hinge", lambda scores, goal: _margin(scores, goal).clamp(min=0))
UNKNOWN = Loss("margin (the attack's own loss could not be had)", _margin, wants_logits=False)
