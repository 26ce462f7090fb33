"""Recognises an unknown attack's loss from the gradient that it sends back into the scores.

The recorder needs the loss to draw the attack's loss curves, and the indicators to take its
gradient. We compute the gradient of each common loss with respect to the same scores, and take the
first one that is parallel to the attack's on nearly all rows.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core import Goal, Loss, input_gradient, losses, precise

_COMMON_LOSSES = (losses.CROSS_ENTROPY, losses.MARGIN, losses.HINGE, losses.DLR)
_PARALLEL_COSINE = 0.999
_AGREEING_SHARE = 0.9  # Not all rows agree: rounding bends the gradient of a few confident ones.


def identify(scores: Tensor, sent: Tensor, goal: Goal) -> Loss:
    """Return the loss whose gradient is parallel to `sent`, shape (n, classes), or zero with it."""
    sent = _scaled(precise(sent))
    candidates = list(_COMMON_LOSSES)
    if goal.has_tags:
        candidates.insert(0, losses.BINARY_CROSS_ENTROPY)
    for loss in candidates:
        if loss.classes > Goal.class_count(scores):
            continue
        expected = _gradient(loss, scores, goal)
        is_parallel = functional.cosine_similarity(expected, sent, dim=1).abs() > _PARALLEL_COSINE
        are_both_zero = (expected == 0).all(1) & (sent == 0).all(1)
        if (is_parallel | are_both_zero).float().mean() >= _AGREEING_SHARE:
            return loss
    return losses.UNKNOWN


def _gradient(loss: Loss, scores: Tensor, goal: Goal) -> Tensor:
    with torch.inference_mode(False):
        return _scaled(input_gradient(lambda values: loss.of(values, goal), precise(scores)))


def _scaled(rows: Tensor) -> Tensor:
    """Bring each row's largest value to one, so that the cosine of tiny rows is exact too."""
    return rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-38)


class LossDetector:
    """Observes one backward pass of the attack. Until then, the loss is unknown."""

    def __init__(self) -> None:
        self._observed: tuple[Tensor, Tensor, Goal] | None = None
        self._loss: Loss | None = None

    def await_gradient(self, scores: Tensor, goal: Goal) -> None:
        """Observe the gradient that the attack is about to send into these scores."""
        if self._observed is None and scores.requires_grad:
            scores.register_hook(partial(self.observe, scores.detach().clone(), goal=goal))

    def observe(self, scores: Tensor, sent: Tensor | None, goal: Goal) -> None:
        """Keep the gradient that was `sent` into these scores, if it is the first."""
        if sent is not None and self._observed is None:
            self._observed = (scores, sent.detach().clone(), goal)

    @property
    def loss(self) -> Loss:
        if self._loss is None and self._observed:
            self._loss = identify(*self._observed)
        return self._loss or losses.UNKNOWN
