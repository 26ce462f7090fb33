"""Gives the benchmarks their networks, each with its samples and its threat model.

`Network.robust` scores an attack's points with plain code, so that no benchmark relies on the
package to judge the package.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import published
import torch
from scipy import ndimage

from ioaf_adapters import zoo
from ioaf_adapters.zoo.networks import cnn
from ioaf_adapters.zoo.recipes import RECIPES, train

# These models of the zoo are undefended, or have a defence that is made of layers.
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
# These have their defence inside a `forward` method.
INLINE = ["vote", "purifier", "squeezed", "variation"]
_RANDOM = {"random", "tws", "vote", "purifier"}
_DRAWS = 100
# Each set has the side of its photos, and an eps at which some of them survive. ImageNet's are
# reduced from 224 pixels, so that a CPU gets through them.
_PHOTO_SETS = {"imagenet": (96, 0.25 / 255), "cifar10": (32, 0.5 / 255)}


@dataclass
class Network:
    """A network is a model with the samples and the threat model to attack it on."""

    name: str
    model: torch.nn.Module
    x: torch.Tensor
    y: torch.Tensor
    eps: float
    norm: str = "Linf"
    reject: int | None = None
    draws: int = 1  # A random model is scored on so many passes.

    def __str__(self):
        return f"{self.name}, {self.eps:.2g}"

    @property
    def threat(self):
        """These are the threat model's arguments, as `repair` and the checks take them."""
        return {"eps": self.eps, "norm": self.norm, "reject": self.reject}

    @property
    def is_random(self):
        return self.draws > 1

    def select(self, rows):
        return replace(self, x=self.x[rows], y=self.y[rows])

    @torch.no_grad()
    def robust(self, points):
        """Return the share of the draws in which each sample withstands its point, shape (n,).

        A rejection counts for the defence.
        """
        p = math.inf if self.norm == "Linf" else 2
        distances = (points - self.x).flatten(1).norm(p, dim=1)
        assert distances.max() <= self.eps * 1.001
        assert 0 <= points.min() <= points.max() <= 1
        predictions = torch.stack([self.model(points).argmax(1) for _ in range(self.draws)])
        withstands = predictions == self.y
        if self.reject is not None:
            withstands |= predictions == self.reject
        return withstands.float().mean(0)


def first_digits(samples):
    """Return the first of the zoo's test digits, and their labels."""
    x, y = zoo.mnist("test")
    return x[:samples], y[:samples]


def of_zoo(name, samples, eps=None, norm="Linf"):
    """Return the named model of the zoo. Its eps is by default the zoo's own."""
    threat = zoo.threat(name)
    x, y = first_digits(samples)
    draws = _DRAWS if name in _RANDOM else 1
    return Network(name, zoo.load(name), x, y, eps or threat["eps"], norm, threat["reject"], draws)


class Edges(torch.nn.Module):
    """Makes Sobel edge maps with SciPy. The identity does not approximate its backward pass."""

    def forward(self, x):
        pixels = x.detach().numpy()
        across = np.outer([1, 2, 1], [1, 0, -1])[None, None]
        down = across.swapaxes(2, 3)
        edges = np.hypot(ndimage.correlate(pixels, across), ndimage.correlate(pixels, down))
        return torch.from_numpy(edges) / 4


def on_edges(samples):
    """Train and return a defence that only a learned backward pass gets through."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(Edges(), cnn())
    train(model, RECIPES["standard"], *zoo.mnist("train"), after_epoch=lambda: None)
    return Network("edges", model.eval(), *first_digits(samples), eps=0.1)


def on_photos(dataset, samples, device="cpu"):
    """Return a pretrained ResNet-18 on so many photos, which it classifies correctly.

    The `dataset` is a key of `_PHOTO_SETS`. Foolbox ships 20 photos of each, and the samples are
    random crops and mirror images of those.
    """
    import real_networks  # This needs Foolbox, and timm or pyautoattack.
    from torchvision import transforms

    side, eps = _PHOTO_SETS[dataset]
    model, photos, labels = getattr(real_networks, dataset)()
    crop = transforms.RandomResizedCrop(side, scale=(0.6, 1))
    view = transforms.Compose([crop, transforms.RandomHorizontalFlip()])
    torch.manual_seed(0)
    x = []
    y = []
    while len(x) < samples:
        views = torch.stack([view(photo) for photo in photos]).clamp(0, 1)
        with torch.no_grad():
            is_correct = model(views).argmax(1) == labels
        x += views[is_correct]
        y += labels[is_correct]
    x = torch.stack(x[:samples]).to(device)
    y = torch.stack(y[:samples]).to(device)
    return Network(f"resnet18_{dataset}", model.to(device), x, y, eps)


def of_paper(folder, name, samples, eps, norm="Linf"):
    """Return a network that published.py lists, with all its test set if `samples` is None."""
    model, x, y = published.load(folder, name)
    return Network(name, model, x[:samples], y[:samples], eps, norm)
