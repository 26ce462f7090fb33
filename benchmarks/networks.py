"""A network with its samples and threat model, and how plain code judges points on it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import published
import torch
from scipy import ndimage

from ioaf_adapters import zoo
from ioaf_adapters.zoo.networks import cnn
from ioaf_adapters.zoo.recipes import RECIPES, train

LAYERED = [
    "standard",
    "adversarial",
    "distilled",
    "kwta",
    "random",
    "ensemble",
    "tws",
    "jpeg",
    "dnr",
]
INLINE = ["vote", "purifier", "squeezed", "variation"]
_RANDOM = {"random", "tws", "vote", "purifier"}
_DRAWS = 100


@dataclass
class Network:
    name: str
    model: torch.nn.Module
    x: torch.Tensor
    y: torch.Tensor
    eps: float
    norm: str = "Linf"
    reject: int | None = None

    def __str__(self):
        return f"{self.name}, {self.eps:.2g}"

    @property
    def threat(self):
        return {"eps": self.eps, "norm": self.norm, "reject": self.reject}

    @property
    def is_random(self):
        return self.name in _RANDOM

    def select(self, rows):
        return replace(self, x=self.x[rows], y=self.y[rows])

    @torch.no_grad()
    def robust(self, points):
        """Shape (n,). A rejection counts for the defence. A random model gets 100 draws."""
        distance = (points - self.x).flatten(1).norm(math.inf if self.norm == "Linf" else 2, 1)
        assert distance.max() <= self.eps * 1.001 and 0 <= points.min() <= points.max() <= 1
        draws = range(_DRAWS if self.is_random else 1)
        labels = torch.stack([self.model(points).argmax(1) for _ in draws])
        return ((labels == self.y) | (labels == (self.reject or -1))).float().mean(0)


def of_zoo(name, samples, eps=None, norm="Linf"):
    threat, (x, y) = zoo.threat(name), (part[:samples] for part in zoo.mnist())
    return Network(name, zoo.load(name), x, y, eps or threat["eps"], norm, threat["reject"])


class Edges(torch.nn.Module):
    """Sobel edge maps, made by SciPy. The identity is no BPDA for them."""

    def forward(self, x):
        pixels = x.detach().numpy()
        across = np.outer([1, 2, 1], [1, 0, -1])[None, None]
        slopes = (ndimage.correlate(pixels, each) for each in (across, across.swapaxes(2, 3)))
        return torch.from_numpy(np.hypot(*slopes)) / 4


def on_edges(samples):
    """A defence for which `repair` has no recipe."""
    torch.manual_seed(0)
    model, recipe = torch.nn.Sequential(Edges(), cnn()), RECIPES["standard"]
    train(model, recipe, *zoo.mnist("train"), lambda: None)
    return Network("edges", model.eval(), *(part[:samples] for part in zoo.mnist()), 0.1)


def of_paper(folder, name, samples, eps, norm="Linf"):
    model, x, y = published.load(folder, name)
    return Network(name, model, x[:samples], y[:samples], eps, norm)
