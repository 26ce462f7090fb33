"""How each model of the zoo is built and trained."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .networks import KWinners, RandomAffine, Scale, cnn

_TEMPERATURE = 100.0
_TRAINING_EPS = 0.1

BatchLoss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def _plain_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(model(x), y)


def _adversarial_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """PGD training (Madry et al., 2018) at Linf 0.1."""
    point = (x + torch.empty_like(x).uniform_(-_TRAINING_EPS, _TRAINING_EPS)).clamp(0, 1)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(_plain_loss(model, point.requires_grad_(), y), point)
        point = point.detach() + _TRAINING_EPS / 2 * gradient.sign()
        point = point.clamp(x - _TRAINING_EPS, x + _TRAINING_EPS).clamp(0, 1)
    return _plain_loss(model, point, y)


def _distillation_loss(model: nn.Module, x: Tensor, soft_labels: Tensor) -> Tensor:
    """Defensive distillation (Papernot et al., 2016): trained hot, used at temperature 1."""
    return functional.cross_entropy(model(x) / _TEMPERATURE, soft_labels)


@dataclass(frozen=True)
class Recipe:
    """With a `teacher`, the labels are the predicted probabilities of that zoo model."""

    build: Callable[[], nn.Module]
    epochs: int
    loss: BatchLoss = _plain_loss
    teacher: str | None = None


RECIPES = {
    "standard": Recipe(cnn, epochs=5),
    "adversarial": Recipe(cnn, epochs=8, loss=_adversarial_loss),
    # The last layer's gain gives the student in five epochs the logits that it would grow to.
    "distilled": Recipe(
        lambda: cnn().append(Scale(_TEMPERATURE)), 5, _distillation_loss, teacher="standard"
    ),
    "kwta": Recipe(lambda: cnn(lambda: KWinners(0.1)), epochs=5),
    "random": Recipe(lambda: nn.Sequential(RandomAffine(30, 0.15), *cnn()), epochs=8),
}


def train(
    model: nn.Module, recipe: Recipe, x: Tensor, y: Tensor, after_epoch: Callable[[], None]
) -> None:
    batch_size = 50
    optimiser = torch.optim.Adam(model.parameters())
    steps = recipe.epochs * (len(x) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(recipe.epochs):
        for batch in torch.randperm(len(x)).split(batch_size):
            loss = recipe.loss(model, x[batch], y[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        after_epoch()
    optimiser.zero_grad()
