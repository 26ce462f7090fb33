"""Runs SEA, the ensemble of attacks on segmentation by Croce, Singh and Hein (2024).

APGD runs once for each of four losses, at a radius that shrinks to eps. Each image then gets the
worst of its four points, which is chosen once for the pixel accuracy and once for the mIoU.

The authors' repository runs three of these losses, without the spherical one. As there, the plain
cross-entropy steers the step size, and a run returns its point of lowest pixel accuracy. Our class
weights are the inverse pixel counts of the attacked images. On our two models, the authors'
own code leaves figures that are 0.2 to 0.7 points higher than this module's.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import ball
from .apgd import Values, apgd
from .camvid import CLASSES, VOID
from .pixel_scores import cross_entropy, miou, one_hot

STEPS = 300
# Each stage has its radius as a multiple of eps, and its share of the steps.
STAGES = [(2, 0.3), (1.5, 0.3), (1, 0.4)]

# A loss takes the logits and the labels, and gives a value for each pixel, shape (n, h, w).
PixelLoss = Callable[[Tensor, Tensor], Tensor]


def _is_right(logits: Tensor, y: Tensor) -> Tensor:
    return logits.max(1).indices == y


def masked_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(logits, y).where(_is_right(logits, y), 0)


def balanced_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Weigh the masked cross-entropy so that each class counts alike, as it does in the mIoU."""
    counts = y[y != VOID].bincount(minlength=CLASSES).clamp(min=1)
    weights = counts.sum() / counts
    losses = functional.cross_entropy(logits, y, weights, ignore_index=VOID, reduction="none")
    return losses.where(_is_right(logits, y), 0)


def jensen_shannon(logits: Tensor, y: Tensor) -> Tensor:
    """Return the Jensen-Shannon divergence between the softmax and the one-hot label.

    It depends only on the label's probability p, as log 2 + (p log p - (1 + p) log(1 + p)) / 2.
    """
    log_p = -cross_entropy(logits, y)
    p = log_p.exp()
    return torch.tensor(2).log() + (p * log_p - (1 + p) * p.log1p()) / 2


def masked_spherical(logits: Tensor, y: Tensor) -> Tensor:
    """Return minus the label's logit, after each pixel's logits are scaled to unit length."""
    lengths = logits.square().sum(1).sqrt()
    losses = -(logits * one_hot(y)).sum(1) / lengths
    return losses.where(_is_right(logits, y), 0)


LOSSES: dict[str, PixelLoss] = {
    "masked": masked_cross_entropy,
    "balanced": balanced_cross_entropy,
    "jensen-shannon": jensen_shannon,
    "spherical": masked_spherical,
}


def attack(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, loss: PixelLoss, steps: int = STEPS
) -> tuple[Tensor, int]:
    """Return the points that one loss leads to, and the number of images sent through the model."""
    queries = 0

    def objective(points: Tensor) -> Values:
        nonlocal queries
        queries += len(points)
        logits = model(points)
        return Values(
            loss=loss(logits, y).mean((1, 2)),
            progress=cross_entropy(logits.detach(), y).mean((1, 2)),
            robustness=_is_right(logits, y).sum((1, 2)),
        )

    points = ball.random_point(x, STAGES[0][0] * eps)
    for multiple, share in STAGES:
        points = apgd(objective, points, x, multiple * eps, round(share * steps))
    return points, queries


def worst_for_accuracy(confusions: Tensor) -> Tensor:
    """Return the attack that leaves each image the fewest right pixels, shape (n,).

    The `confusions` have the shape (attacks, n, classes, classes).
    """
    return confusions.diagonal(dim1=2, dim2=3).sum(2).argmin(0)


def worst_for_miou(confusions: Tensor) -> Tensor:
    """Return an attack for each image, shape (n,), such that the set's mIoU is low.

    The mIoU is no mean over images, so the choice is greedy. It starts from the attack with the
    lowest mIoU. It then visits the images in a random order, and gives one another attack whenever
    that lowers the mIoU, until a whole round changes nothing.
    """
    attacks, images = confusions.shape[:2]
    first = min(range(attacks), key=lambda number: miou(confusions[number].sum(0)))
    choices = torch.full((images,), first)
    total = confusions[first].sum(0)
    generator = torch.Generator().manual_seed(0)
    has_changed = True
    while has_changed:
        has_changed = False
        for image in torch.randperm(images, generator=generator):
            for other in range(attacks):
                changed_total = total - confusions[choices[image], image] + confusions[other, image]
                if miou(changed_total) < miou(total):
                    choices[image] = other
                    total = changed_total
                    has_changed = True
    return choices
