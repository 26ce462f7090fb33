"""Gives the two segmentation networks with their test images, and the points of SEA on them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import ball, camvid, pixel_scores, sea, training
from .cache import cached
from .unet import UNet

SAMPLES = 24
# At these radii, SEA leaves a pixel accuracy that is far from both zero and the clean one.
EPS = {"standard": 4 / 255, "adversarial": 16 / 255}


@dataclass
class Segmentation:
    """A network with the images, the label maps and the Linf radius to attack it on."""

    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float

    @torch.no_grad()
    def predict(self, points: Tensor) -> Tensor:
        """Return the class of each pixel, for points that the threat model allows."""
        ball.require_inside(points, self.x, self.eps)
        return self.model(points).argmax(1)

    def score(self, points: Tensor) -> pixel_scores.Scores:
        return pixel_scores.score(self.predict(points), self.y)


@dataclass
class Tailored:
    """SEA gives one set of points for each measure.

    Attributes:
        for_accuracy: The worst case over the losses in pixel accuracy.
        for_miou: The greedy worst case over the losses in mIoU.
        queries: The images that all runs sent through the model, each forwards and backwards.
    """

    for_accuracy: Tensor
    for_miou: Tensor
    queries: int


def load(folder: str | Path, camvid_folder: str | Path, name: str) -> Segmentation:
    """Return the network that is named in `EPS`. It is trained unless the cache `folder` has it."""

    def train() -> dict[str, Any]:
        x, y = camvid.load(camvid_folder, "train")
        return training.train(training.RECIPES[name], x, y).state_dict()

    model = UNet(camvid.CLASSES)
    model.load_state_dict(cached(folder, f"camvid_{name}", train))
    x, y = camvid.load(camvid_folder, "test", SAMPLES)
    return Segmentation(f"camvid_{name}", model.eval(), x, y, EPS[name])


def tailored(folder: str | Path, task: Segmentation) -> Tailored:
    """Return the result of SEA. The cache `folder` keeps the run of each loss."""

    def run(loss: sea.PixelLoss) -> dict[str, Any]:
        points, queries = sea.attack(task.model, task.x, task.y, task.eps, loss)
        return {"points": points, "queries": queries}

    points_by_loss = []
    queries = 0
    for name, loss in sea.LOSSES.items():
        entry_name = f"{task.name}-Linf-{task.eps:.3g}-{len(task.x)}-sea-{name}"
        entry = cached(folder, entry_name, partial(run, loss))
        points_by_loss.append(entry["points"])
        queries += entry["queries"]

    candidates = torch.stack(points_by_loss)
    confusions = torch.stack(
        [pixel_scores.confusions(task.predict(points), task.y) for points in candidates]
    )
    images = torch.arange(len(task.x))
    return Tailored(
        for_accuracy=candidates[sea.worst_for_accuracy(confusions), images],
        for_miou=candidates[sea.worst_for_miou(confusions), images],
        queries=queries,
    )
