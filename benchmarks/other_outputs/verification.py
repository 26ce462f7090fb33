"""Gives a pretrained embedding model under verification, and a tailored attack on it.

The model is timm's `resnet18.a1_in1k` without its head. Each of the 20 photos from ImageNet that
Foolbox ships stands for one identity, and a genuine pair is two random views of one photo. The
first view is enrolled. The attacker changes the second, so that the cosine of the two embeddings
falls below the threshold. That is called dodging.
"""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import transforms  # type: ignore[import-untyped]

from . import ball
from .apgd import Values, apgd
from .cache import cached

PAIRS = 32
SIDE = 64
EPS = 1 / 255
FALSE_ACCEPT_RATE = 0.01
STEPS = 300
RESTARTS = 3
_CALIBRATION_PAIRS = 100


class Embedder(nn.Module):
    """Maps images in [0, 1] to embeddings of shape (n, 512), which are not of unit length."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.register_buffer("mean", torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer(
            "deviation", torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self.mean) / self.deviation)


@dataclass
class Verification:
    """An embedding model with the genuine pairs and the Linf radius to attack it on.

    Attributes:
        x: The images that the attacker may change.
        y: The enrolled embedding of each pair.
        threshold: A pair is verified if its cosine is at least this.
    """

    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float
    threshold: float

    def margin(self, output: Tensor, y: Tensor) -> Tensor:
        """Return a number for each pair, which is below zero once the pair is rejected."""
        return functional.cosine_similarity(output, y) - self.threshold

    @torch.no_grad()
    def margins(self, points: Tensor) -> Tensor:
        """Return the margins of points that the threat model allows."""
        ball.require_inside(points, self.x, self.eps)
        return self.margin(self.model(points), self.y)

    def score(self, points: Tensor) -> float:
        """Return the share of the pairs that are still verified."""
        return float((self.margins(points) >= 0).float().mean())


def _photos() -> list[Image.Image]:
    files = (resources.files("foolbox") / "data").iterdir()
    paths = sorted(str(file) for file in files if file.name.startswith("imagenet_"))
    return [Image.open(path).convert("RGB") for path in paths]


def _views(photos: list[Image.Image], identities: Tensor) -> Tensor:
    """Return a new random view of the photo of each identity."""
    view = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIDE, scale=(0.6, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )
    return torch.stack([view(photos[identity]) for identity in identities.tolist()])


def _calibrate(model: nn.Module, photos: list[Image.Image]) -> float:
    """Return the threshold that has our false accept rate."""
    identities = torch.arange(_CALIBRATION_PAIRS) % len(photos)
    enrolled = functional.normalize(model(_views(photos, identities)))
    probes = functional.normalize(model(_views(photos, identities)))
    cosines = enrolled @ probes.T
    is_genuine = identities[:, None] == identities
    return round(float(cosines[~is_genuine].quantile(1 - FALSE_ACCEPT_RATE)), 2)


def load() -> Verification:
    """Return the task, which is the same at each call. Other views than its own calibrate it."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = Embedder().eval()
        photos = _photos()
        torch.manual_seed(0)
        threshold = _calibrate(model, photos)
        identities = torch.arange(PAIRS) % len(photos)
        y = model(_views(photos, identities))
        x = _views(photos, identities)
    return Verification("resnet18_verification", model, x, y, EPS, threshold)


def attack(task: Verification, steps: int = STEPS, restarts: int = RESTARTS) -> tuple[Tensor, int]:
    """Return the points of APGD on the cosine, and the number of images sent through the model.

    Each run starts at a random point, and attacks only the pairs that are still verified.
    """
    best_points = task.x.clone()
    margins = task.margins(best_points)
    queries = len(task.x)

    def objective(points: Tensor) -> Values:
        nonlocal queries
        queries += len(points)
        loss = -task.margin(task.model(points), task.y[is_verified])
        return Values(loss=loss, progress=loss, robustness=-loss)

    for _ in range(restarts):
        is_verified = margins >= 0
        if not is_verified.any():
            break
        x = task.x[is_verified]
        points = best_points.clone()
        points[is_verified] = apgd(objective, ball.random_point(x, task.eps), x, task.eps, steps)
        new_margins = task.margins(points)
        queries += len(points)
        is_better = new_margins < margins
        best_points[is_better] = points[is_better]
        margins = margins.minimum(new_margins)
    return best_points, queries


def tailored(folder: str | Path, task: Verification) -> tuple[Tensor, int]:
    """Return the result of `attack`, which the cache `folder` keeps."""

    def run() -> dict[str, Any]:
        points, queries = attack(task)
        return {"points": points, "queries": queries}

    entry = cached(folder, f"{task.name}-Linf-{task.eps:.3g}-{len(task.x)}-apgd", run)
    return entry["points"], entry["queries"]
