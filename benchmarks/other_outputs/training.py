"""Trains the U-Net on CamVid, either plainly or adversarially (Madry et al., 2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from . import loops
from .camvid import CLASSES, VOID
from .unet import UNet

_BATCH_SIZE = 8
_LEARNING_RATE = 5e-3
_ATTACK_STEPS = 2


@dataclass(frozen=True)
class Recipe:
    """The clean epochs come first. The adversarial ones train on the points of PGD at `eps`."""

    clean_epochs: int
    adversarial_epochs: int = 0
    eps: float = 0


RECIPES = {
    "standard": Recipe(clean_epochs=30),
    "adversarial": Recipe(clean_epochs=5, adversarial_epochs=20, eps=8 / 255),
}


def train(recipe: Recipe, x: Tensor, y: Tensor) -> UNet:
    """Return a new network that is trained from a fixed seed."""
    torch.manual_seed(0)
    model = UNet(CLASSES)
    epochs = recipe.clean_epochs + recipe.adversarial_epochs
    optimiser = torch.optim.AdamW(model.parameters())
    updates = epochs * math.ceil(len(x) / _BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, updates)
    weights = _class_weights(y)
    for epoch in range(epochs):
        for rows in torch.randperm(len(x)).split(_BATCH_SIZE):
            photos, labels = _augmented(x[rows], y[rows])
            if epoch >= recipe.clean_epochs:
                model.eval()
                photos = loops.pgd(model, photos, labels, recipe.eps, _ATTACK_STEPS, recipe.eps)
            model.train()
            # Convolutions on a CPU are faster in this layout.
            logits = model(photos.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(logits, labels, weights, ignore_index=VOID)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def _class_weights(y: Tensor) -> Tensor:
    """Favour the rare classes a little, since so small a network would never predict them."""
    return y[y != VOID].bincount(minlength=CLASSES) ** -0.25


def _augmented(photos: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the batch with a random brightness for each photo, and mirrored half the time."""
    brightness = torch.empty(len(photos), 1, 1, 1).uniform_(0.7, 1.3)
    photos = (photos * brightness).clamp(0, 1)
    if torch.rand(()) < 0.5:
        return photos.flip(-1), labels.flip(-1)
    return photos, labels
