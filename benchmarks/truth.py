"""Each sample's robustness under the union of `repair`, a tailored attack and AutoAttack."""

from dataclasses import dataclass
from pathlib import Path

import cells
import numpy as np
import published
import torch

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

SAMPLES = 200


@dataclass
class Network:
    name: str
    model: torch.nn.Module
    x: torch.Tensor
    y: torch.Tensor
    eps: float
    reject: int | None = None

    def __str__(self):
        return f"{self.name}, {self.eps:.2g}"

    def robust(self, points):
        return cells.robust(self.name, self.model, points, self.y)


def networks(published_folder):
    def of_zoo(name, eps=None):
        threat, (x, y) = zoo.threat(name), (part[:SAMPLES] for part in zoo.mnist())
        return Network(name, zoo.load(name), x, y, eps or threat["eps"], threat["reject"])

    for name, eps in published.EPS.items() if published_folder else ():
        model, x, y = published.load(published_folder, name)
        yield Network(name, model, x[:SAMPLES], y[:SAMPLES], eps)
    yield from map(of_zoo, [*cells.DEFENCES, "fgsm"])
    yield of_zoo("adversarial", 0.16)


def union(network, folder, methods=("repair", "tailored", "AutoAttack")):
    """Each attack gets what the earlier ones left. Its points are cached in the folder."""
    name, model, x, y, eps, reject = vars(network).values()
    attacks = {
        "repair": lambda x, y: (
            ioaf.repair(model, x, y, eps=eps, reject=reject, progress=False).adversarials
        ),
        "tailored": lambda x, y: cells.tailored(name, model, x, y, 0, eps),
        "AutoAttack": lambda x, y: cells.autoattack(name, model, x, y, 0, eps),
    }
    torch.manual_seed(0)
    best, lowest = x.clone(), network.robust(x)
    for method in methods:
        path = Path(folder) / f"{name}-{eps:.2g}-{method}.npy"
        if not path.exists():
            points, left = x.clone(), lowest > 0
            if left.any():
                points[left] = attacks[method](x[left], y[left]).detach()
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, points.numpy())
        points = torch.from_numpy(np.load(path))
        assert (points - x).abs().max() <= eps * 1.001 and 0 <= points.min() <= points.max() <= 1
        robust = network.robust(points)
        best[robust < lowest], lowest = points[robust < lowest], lowest.minimum(robust)
    return network.robust(best)  # on a random model, the draws that chose a point flatter it
