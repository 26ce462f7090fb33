"""Checks that share no code with the product: they keep every query, and go through them."""

import math

import torch
from torch import nn


class Observer(nn.Module):
    """Wraps a model, and keeps each input with the label that the model gave it.

    It does so in a hook, since what `forward` records of our own passes is undone.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.queries = []
        self.train(model.training).register_forward_hook(Observer._keep)

    def forward(self, x):
        return self.model(x)

    def _keep(self, inputs, scores):
        self.queries.append((inputs[0].detach().clone(), scores.detach().argmax(1)))

    def saw_broken(self, x, y, eps, p=math.inf, box=(0, 1), targeted=False):
        """The samples whose ball and box hold a query that was classified as the attack wants."""
        broken = torch.zeros_like(y, dtype=torch.bool)
        for points, labels in self.queries:
            if points.shape[1:] == x.shape[1:] and len(points):
                distances = torch.cdist(points.flatten(1).double(), x.flatten(1).double(), p)
                inside = (distances <= eps * (1 + 2e-6)) & in_box(points, box)[:, None]
                broken |= (inside & ((labels[:, None] == y) == targeted)).any(0)
        return broken


class Counter(nn.Module):
    """Wraps a model, and keeps the size of each batch."""

    def __init__(self, model):
        super().__init__()
        self.model, self.batches = model, []
        self.eval().register_forward_pre_hook(Counter._keep)

    def forward(self, x):
        return self.model(x)

    def _keep(self, inputs):
        self.batches.append(len(inputs[0]))


def linear_robust(layer, x, y, eps):
    """Exactly which samples a linear layer keeps under Linf in [0, 1]."""
    x = x.flatten(1)[:, None]
    slopes = (layer.weight[y][:, None] - layer.weight).detach()
    worst = (x - eps * slopes.sign()).clamp(0, 1)
    leads = (slopes * worst).sum(2) + (layer.bias[y][:, None] - layer.bias).detach()
    return (leads >= 0).all(1)


def distance(points, x, p=math.inf):
    return torch.linalg.vector_norm((points.double() - x.double()).flatten(1), p, dim=1)


def in_box(points, box=(0, 1)):
    low, high = box or (-math.inf, math.inf)
    return ((points >= low - 1e-6) & (points <= high + 1e-6)).flatten(1).all(1)


def valid(points, x, eps, p=math.inf, box=(0, 1)):
    return (distance(points, x, p) <= eps * (1 + 1e-4) + 1e-6) & in_box(points, box)


def broken(model, points, y, targeted=False):
    with torch.no_grad():
        return (model(points).argmax(1) == y) == targeted


def share(flags):
    return int(flags.sum()) / len(flags)
