"""Each sample's robustness under the union of `repair` and a tailored attack."""

from pathlib import Path

import numpy as np
import published
import torch
from networks import LAYERED, of_paper, of_zoo
from repair import METHODS

SAMPLES = 200
_PAPERS = ("trades_mnist", "wong_kolter_mnist", "cnn_a_adv_cifar")


def networks(published_folder):
    for name in _PAPERS if published_folder else ():
        yield of_paper(published_folder, name, SAMPLES, published.EPS[name])
    yield from (of_zoo(name, SAMPLES) for name in [*LAYERED, "fgsm"])
    yield of_zoo("adversarial", SAMPLES, 0.16)


def union(network, folder):
    """Each attack gets what the earlier ones left. Its points are cached in the folder."""
    torch.manual_seed(0)
    best, lowest = network.x.clone(), network.robust(network.x)
    for method in ("repair", "tailored"):
        path = Path(folder) / f"{network.name}-{network.eps:.2g}-{method}.npy"
        if not path.exists():
            points, left = network.x.clone(), lowest > 0
            if left.any():
                found = METHODS[method](network.select(left), 0)
                points[left] = getattr(found, "adversarials", found).detach()
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, points.numpy())
        points = torch.from_numpy(np.load(path))
        robust = network.robust(points)
        best[robust < lowest], lowest = points[robust < lowest], lowest.minimum(robust)
    return network.robust(best)  # on a random model, the draws that chose a point flatter it
