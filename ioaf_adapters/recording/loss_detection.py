"""Recognises an attack's loss from the gradient that it sends back into the scores."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..core import Goal, Loss, input_gradient, losses, precise

_KNOWN = (losses.CROSS_ENTROPY, losses.MARGIN, losses.HINGE, losses.DLR)
_PARALLEL = 0.999  # the least cosine
_AGREEING_SHARE = 0.9  # of the rows: rounding bends the gradient of a few confident ones


def identify(scores: Tensor, sent: Tensor, goal: Goal) -> Loss:
    """The known loss whose gradient is parallel to `sent`, shape (n, classes), and zero with it."""
    sent = _scaled(precise(sent))

    def gradient(loss: Loss) -> Tensor:
        with torch.inference_mode(False):
            return _scaled(input_gradient(lambda it: loss.of(it, goal), precise(scores)))

    known = (losses.BINARY_CROSS_ENTROPY, *_KNOWN) if goal.has_tags else _KNOWN
    for loss in (each for each in known if each.classes <= scores.shape[1]):
        own = gradient(loss)
        parallel = functional.cosine_similarity(own, sent, dim=1).abs() > _PARALLEL
        both_zero = (own == 0).all(1) & (sent == 0).all(1)
        if (parallel | both_zero).float().mean() >= _AGREEING_SHARE:
            return loss
    return losses.UNKNOWN


def _scaled(rows: Tensor) -> Tensor:
    return rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-38)


class LossDetector:
    """Observes one backward pass. Until then, the loss is unknown."""

    def __init__(self) -> None:
        self._observed: tuple[Tensor, Tensor, Goal] | None = None
        self._loss: Loss | None = None

    def await_gradient(self, scores: Tensor, goal: Goal) -> None:
        if self._observed is None and scores.requires_grad:
            scores.register_hook(partial(self.observe, scores.detach().clone(), goal=goal))

    def observe(self, scores: Tensor, sent: Tensor | None, goal: Goal) -> None:
        if sent is not None:
            self._observed = self._observed or (scores, sent.detach().clone(), goal)

    @property
    def loss(self) -> Loss:
        if self._loss is None and self._observed:
            self._loss = identify(*self._observed)
        return self._loss or losses.UNKNOWN
