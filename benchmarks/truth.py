"""Estimates which samples are truly robust, so that verdicts.py can judge our verdicts.

A sample counts as robust if it survives both `repair` and an attack that is tailored to the model.
"""

from functools import partial
from pathlib import Path

import cells
import numpy as np
import published
import record
import torch
from methods import METHODS
from networks import LAYERED, of_paper, of_zoo

SAMPLES = 200


def networks(published_folder):
    """Yield the benchmark's networks. The published ones are left out if there is no folder."""
    if published_folder:
        for name in published.REQUIRED:
            yield of_paper(published_folder, name, SAMPLES, published.EPS[name])
    for name in [*LAYERED, "fgsm"]:
        yield of_zoo(name, SAMPLES)
    yield of_zoo("adversarial", SAMPLES, eps=0.16)


def union(network, folder):
    """Return each sample's robustness under the better point of the two attacks, shape (n,).

    The second attack gets the samples that the first has left. The folder caches their points.
    """
    torch.manual_seed(0)
    best = network.x.clone()
    lowest = network.robust(network.x)
    for method in ("repair", "tailored"):
        path = Path(folder) / f"{network.name}-{network.eps:.2g}-{method}.npy"
        record.fill_cache(path, partial(_attack_survivors, network, method, lowest > 0))
        points = torch.from_numpy(np.load(path))
        robust = network.robust(points)
        is_better = robust < lowest
        best[is_better] = points[is_better]
        lowest = lowest.minimum(robust)
    # On a random model, the draws that chose a point flatter it, so it is scored again.
    return network.robust(best)


def _attack_survivors(network, method, survives, path):
    points = network.x.clone()
    if survives.any():
        result = METHODS[method](network.select(survives), 0)
        points[survives] = cells.points_of(result)
    np.save(path, points.numpy())
