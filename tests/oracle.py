"""Checks that share no code with the product: they keep every query, and go through them."""

import math
import weakref

import torch
from torch import nn

# What a model records of the product's own passes is undone, but a weak dictionary is out of reach.
_RECORDS = weakref.WeakKeyDictionary()


class Observer(nn.Module):
    """Wraps a model, and keeps each input with the label that the model gave it."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.train(model.training)

    @property
    def queries(self):
        return _RECORDS.setdefault(self, [])

    def forward(self, x):
        scores = self.model(x)
        self.queries.append((x.detach().clone(), scores.detach().argmax(1)))
        return scores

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
        self.model = model
        self.eval()

    @property
    def batches(self):
        return _RECORDS.setdefault(self, [])

    def forward(self, x):
        self.batches.append(len(x))
        return self.model(x)


class Calling(nn.Module):
    """Wraps a model, and calls a function before each pass. Nothing that it does is undone."""

    def __init__(self, model, function):
        super().__init__()
        self.model = model
        _RECORDS[self] = function
        self.train(model.training)

    def forward(self, x):
        _RECORDS[self](x)
        return self.model(x)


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


def with_keys_of(stored, loaded):
    """Return the loaded JSON value without the keys, at any depth, that the stored one lacks."""
    if isinstance(stored, dict):
        return {key: with_keys_of(value, loaded[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [with_keys_of(*pair) for pair in zip(stored, loaded, strict=True)]
    return loaded
