"""How often I2 fires, and how backward passes agree: `python benchmarks/calibration.py`."""

import math
import sys
from pathlib import Path

import torch

from ioaf_adapters import zoo
from ioaf_adapters.core.goal import Goal
from ioaf_adapters.core.model import Model
from ioaf_adapters.core.threat import Threat
from ioaf_adapters.indicators.causes import SAMPLES, Slope
from ioaf_adapters.indicators.unstable_predictions import infidelity, variability
from ioaf_adapters.reporting.thresholds import Thresholds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import real_networks
from flawed import Autocast, flawed

INF = math.inf
MNIST = [(INF, 0.1), (INF, 0.3), (2, 1.5), (1, 10)]
CIFAR = [(INF, 8 / 255), (INF, 16 / 255), (2, 0.5), (1, 12)]
IMAGENET = [(INF, 4 / 255), (INF, 16 / 255), (2, 3), (1, 60)]


def row(name, network, x, y, balls, step=None):
    model, limits = Model(network, network), Thresholds()
    torch.manual_seed(0)
    changes = variability(model, Threat(x, *balls[0], 0.0, 1.0), limits, step)
    cells = [f"{int((changes > limits.variability_limit).sum())}"]
    for p, eps in balls:
        threat = Threat(x, p, eps, 0.0, 1.0)
        unfaithful = infidelity(model, threat, Goal(y), limits, step) > limits.fidelity_limit
        cells.append(f"{int(unfaithful.sum())} ({threat.norm} {eps:.3g})")
    is_noisy = step or name == "random"
    cosine = "not run" if is_noisy else f"{min(cosines(network, x, y, balls[0])):.2f}"
    print(f"| {name} | {len(x)} | {' | '.join(cells)} | {cosine} |", flush=True)


def in_bfloat16(name, network, *rest):
    half = torch.bfloat16
    row(f"{name}, bfloat16", Autocast(network, half), *rest, torch.finfo(half).eps)


def cosines(network, x, y, ball):
    """The test of the backward pass on five groups of samples."""
    for rows in torch.arange(5 * SAMPLES).split(SAMPLES):
        threat = Threat(x[rows], *ball, 0.0, 1.0)
        yield Slope(Model(network, network), threat, Goal(y[rows])).agreement()


if __name__ == "__main__":
    print("| model | samples | V | fidelity | | | | least cosine |\n" + "| --- " * 8 + "|")
    digits = [part[:300] for part in zoo.mnist("test")]
    for name in ("standard", "adversarial", "distilled", "kwta", "random"):
        row(name, zoo.load(name), *digits, MNIST)
    for flaw in ("wrong backward", "half detached"):
        row(flaw, flawed(flaw, zoo.load("standard")), *digits, MNIST)
    row("CIFAR-10 ResNet-18", *real_networks.cifar10(), CIFAR)
    row("ImageNet ResNet-18", *real_networks.imagenet(), IMAGENET)
    for name in ("standard", "adversarial", "kwta"):
        in_bfloat16(name, zoo.load(name), *digits, MNIST)
    in_bfloat16("ImageNet ResNet-18", *real_networks.imagenet(), IMAGENET)
