"""Small tasks that are no classification, with plain scorings and closed forms to test against."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from ioaf_adapters import zoo

IGNORED = 255
CLASSES = 11  # The background, and then the ten digits.


@dataclass
class LinearTask:
    """`robust` flags the samples whose margin no point of the ball makes negative."""

    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    margin: object
    eps: float
    norm: str
    robust: torch.Tensor

    @property
    def arguments(self):
        return {"eps": self.eps, "norm": self.norm, "bounds": None, "margin": self.margin}

    def holds(self, points):
        with torch.no_grad():
            return self.margin(self.model(points), self.y) >= 0


def regression(norm="Linf", unit=1.0, samples=64):
    """Every one of three outputs must stay within a tolerance. All are in this `unit`."""
    torch.manual_seed(0)
    model = nn.Linear(20, 3).requires_grad_(False).eval()
    model.weight *= unit
    model.bias *= unit
    x = torch.rand(samples, 20)
    y = model(x) + 0.06 * unit * torch.randn(samples, 3)
    tolerance = 0.2 * unit
    eps, dual = {"Linf": (0.05, 1), "L2": (0.2, 2), "L1": (0.5, math.inf)}[norm]
    worst_error = (model(x) - y).abs() + eps * model.weight.norm(dual, dim=1)

    def within_tolerance(output, y):
        return tolerance - (output - y).abs().amax(1)

    return LinearTask(model, x, y, within_tolerance, eps, norm, worst_error.amax(1) <= tolerance)


def verification(measure, samples=64):
    """The embedding has orthonormal rows, so it maps an L2 ball onto a ball of the same radius."""
    torch.manual_seed(0)
    model = nn.Linear(24, 8, bias=False).requires_grad_(False).eval()
    model.weight.copy_(torch.linalg.qr(torch.randn(24, 8)).Q.T)
    x = torch.randn(samples, 24)
    embeddings = model(x)
    y = embeddings + 0.4 * torch.randn(samples, 8)
    eps = 0.5
    if measure == "distance":
        robust = (embeddings - y).norm(dim=1) + eps <= 1.6
        return LinearTask(
            model, x, y, lambda out, y: 1.6 - (out - y).norm(dim=1), eps, "L2", robust
        )
    angles = functional.cosine_similarity(embeddings, y).acos()
    widest_angles = angles + (eps / embeddings.norm(dim=1)).asin()

    def same_person(output, y):
        return functional.cosine_similarity(output, y) - 0.83

    return LinearTask(model, x, y, same_person, eps, "L2", widest_angles.cos() >= 0.83)


def digit_masks(split, count):
    """Return real digits with a class for each pixel. Only the strokes and their rims count."""
    x, digits = (part[:count] for part in zoo.mnist(split))
    x = functional.avg_pool2d(x, 2)
    masks = (digits[:, None, None] + 1) * (x[:, 0] > 0.4)
    is_far_from_strokes = functional.max_pool2d(x, 3, 1, 1)[:, 0] <= 0.4
    return x, masks.masked_fill(is_far_from_strokes, IGNORED)


@functools.cache
def segmenter():
    """Return a network that was trained on `digit_masks`. Copy it before changing it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()]
        for dilation in (2, 3, 2):
            layers += [nn.Conv2d(16, 16, 3, padding=dilation, dilation=dilation), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Conv2d(16, CLASSES, 1))
        x, masks = digit_masks("train", 2000)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(400):
            rows = torch.randint(len(x), (32,))
            optimiser.zero_grad()
            functional.cross_entropy(model(x[rows]), masks[rows], ignore_index=IGNORED).backward()
            optimiser.step()
    return model.requires_grad_(False).eval()


def pixel_scores(model, points, masks, ignored=IGNORED):
    """Return the pixel accuracy and the mIoU, from the confusion matrix of all images."""
    with torch.no_grad():
        logits = model(points)
    classes = logits.shape[1]
    counts = masks != ignored
    pairs = masks[counts] * classes + logits.argmax(1)[counts]
    confusion = pairs.bincount(minlength=classes**2).view(classes, classes).double()
    right = confusion.diag()
    unions = confusion.sum(0) + confusion.sum(1) - right
    return float(right.sum() / confusion.sum()), float((right / unions).nanmean())
