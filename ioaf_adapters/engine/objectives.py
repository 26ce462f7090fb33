"""Losses for our own attacks: one value per sample, which the attack lowers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..tracing.goal import Goal
from ..tracing.threat import precise
from .arena import Task

Objective = Callable[[Tensor, Task], Tensor]


def as_logits(scores: Tensor) -> Tensor:
    """Probabilities go back through the log. Minus infinity becomes merely low."""
    scores = precise(scores)
    is_probability = (scores >= 0).all(1, True) & ((scores.sum(1, True) - 1).abs() < 1e-3)
    return torch.where(is_probability, scores.clamp(min=1e-37).log(), scores).clamp(min=-1e30)


def without_reject(scores: Tensor, goal: Goal) -> Tensor:
    if goal.reject is None:
        return scores
    return scores.index_fill(1, goal.labels.new_tensor([goal.reject % scores.shape[1]]), -1e30)


def cross_entropy(scores: Tensor, task: Task, temperature: float = 1.0) -> Tensor:
    """In the form of log odds, whose gradient points the same way and never vanishes."""
    scores = without_reject(as_logits(scores) / temperature, task.goal)
    labels = task.goal.labels[:, None]
    odds = scores.gather(1, labels)[:, 0] - scores.scatter(1, labels, -math.inf).logsumexp(1)
    return -odds if task.goal.targeted else odds


def margin(scores: Tensor, task: Task) -> Tensor:
    """The reject class is one more rival to beat."""
    return task.goal.margin(as_logits(scores))


def towards(rivals: Tensor, avoid_reject: bool) -> Objective:
    """The lead over each sample's rival class. `rivals` has one for each row of the arena."""

    def objective(scores: Tensor, task: Task) -> Tensor:
        scores, goal = as_logits(scores), task.goal
        own = scores.gather(1, goal.labels[:, None])[:, 0]
        if avoid_reject and goal.reject is not None:
            own = own.maximum(scores[:, goal.reject])
        return own - scores.gather(1, rivals[task.rows].to(scores.device)[:, None])[:, 0]

    return objective


def rivals_of(scores: Tensor, goal: Goal, count: int) -> Tensor:
    """Each sample's likeliest wrong classes, one row per place."""
    if goal.targeted:
        return goal.labels[None][:0]
    others = without_reject(precise(scores), goal).scatter(1, goal.labels[:, None], -math.inf)
    count = min(count, scores.shape[1] - 1 - (goal.reject is not None))
    return others.nan_to_num(0, neginf=-math.inf).topk(count).indices.T.cpu()
