"""Recognises an attack's loss from the gradient that it sends back into the scores."""

import torch
from torch import Tensor
from torch.nn import functional

from . import losses
from .goal import Goal
from .losses import Loss
from .threat import precise

_KNOWN = (losses.CROSS_ENTROPY, losses.MARGIN, losses.HINGE, losses.DLR)
_AGREEING_SHARE = 0.9


def slope(loss: Loss, scores: Tensor, goal: Goal) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = precise(scores).clone().requires_grad_()
        return torch.autograd.grad(loss.of(leaf, goal).sum(), leaf)[0]


def identify(scores: Tensor, sent: Tensor, goal: Goal) -> Loss:
    """The known loss whose gradient is parallel to `sent`, and zero on the same rows."""
    sent = _scaled(precise(sent))
    for loss in _KNOWN:
        if loss is not losses.DLR or scores.shape[1] > 2:
            own = _scaled(slope(loss, scores, goal))
            parallel = functional.cosine_similarity(own, sent, dim=1).abs() > 0.999
            both_zero = (own == 0).all(1) & (sent == 0).all(1)
            if (parallel | both_zero).float().mean() >= _AGREEING_SHARE:
                return loss
    return losses.UNKNOWN


def _scaled(rows: Tensor) -> Tensor:
    return rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-38)


class Sniffer:
    """Listens to one backward pass. Until it has heard one, the loss is unknown."""

    def __init__(self) -> None:
        self._heard: tuple[Tensor, Tensor, Goal] | None = None
        self._loss: Loss | None = None

    def listen(self, scores: Tensor, goal: Goal) -> None:
        if self._heard is None and scores.requires_grad:
            values = scores.detach().clone()

            scores.register_hook(lambda sent: self.hear(values, sent, goal))

    def hear(self, scores: Tensor, sent: Tensor | None, goal: Goal) -> None:
        if sent is not None:
            self._heard = self._heard or (scores, sent.detach().clone(), goal)

    @property
    def loss(self) -> Loss:
        if self._loss is None and self._heard:
            self._loss = identify(*self._heard)
        return self._loss or losses.UNKNOWN
