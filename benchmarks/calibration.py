"""Measures what the thresholds of two probes rest on: `python benchmarks/calibration.py`.

Indicator I2 (unstable predictions) flags a sample whose predictions vary near it, or whose gradient
does not describe the loss along a step. The test of the backward pass compares a gradient with
finite differences. Both should stay quiet on sound models, and speak up on flawed ones.

The ImageNet model needs timm, which downloads its weights.
"""

import argparse
import math
import sys
from pathlib import Path

import record
import torch
from networks import first_digits

from ioaf_adapters import zoo
from ioaf_adapters.core.goals import Goal
from ioaf_adapters.core.model import Model
from ioaf_adapters.core.threat import Threat
from ioaf_adapters.indicators.causes import SAMPLES, Slope
from ioaf_adapters.indicators.unstable_predictions import infidelity, variability
from ioaf_adapters.reporting.thresholds import Thresholds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import real_networks
from flawed import Autocast, flawed

DIGITS = 300
GROUPS = 5  # The backward pass is tested on so many groups of samples.
# Each ball is a norm and a radius.
MNIST_BALLS = [(math.inf, 0.1), (math.inf, 0.3), (2, 1.5), (1, 10)]
CIFAR_BALLS = [(math.inf, 8 / 255), (math.inf, 16 / 255), (2, 0.5), (1, 12)]
IMAGENET_BALLS = [(math.inf, 4 / 255), (math.inf, 16 / 255), (2, 3), (1, 60)]

TABLE = record.Table(
    "Samples that I2 flags",
    "The columns count the samples that I2 flags with seed 0: by their variability in the first "
    "ball, and by the fidelity of their gradient in each of four balls. The last column is the "
    f"least of {GROUPS} cosines in the test of the backward pass, where 1 also means that the "
    "model has no slope to compare with. The two flawed models are `standard` behind a custom "
    "backward pass, and with half of its input detached.",
    ["model", "samples", "variability", "small Linf", "large Linf", "L2", "L1", "least cosine"],
)


def table_row(name, network, x, y, balls, rounding=None):
    """Probe one network. `rounding` is the machine epsilon of one that runs in half precision."""
    model = Model(network, network)
    limits = Thresholds()
    threats = [Threat(x, p, eps, 0.0, 1.0) for p, eps in balls]
    torch.manual_seed(0)
    is_variable = variability(model, threats[0], limits, rounding) > limits.variability_limit
    row = [name, len(x), int(is_variable.sum())]
    for threat in threats:
        is_unfaithful = infidelity(model, threat, Goal(y), limits, rounding) > limits.fidelity_limit
        row.append(f"{int(is_unfaithful.sum())} (eps {threat.eps:.3g})")
    if rounding or name == "random":  # Noise would hide the finite differences.
        row.append("not run")
    else:
        row.append(f"{min(cosines(network, x, y, balls[0])):.2f}")
    return row


def row_in_bfloat16(name, network, x, y, balls):
    network = Autocast(network, torch.bfloat16)
    rounding = torch.finfo(torch.bfloat16).eps
    return table_row(f"{name}, bfloat16", network, x, y, balls, rounding)


def cosines(network, x, y, ball):
    """Yield how well the backward pass agrees with finite differences, on each group of samples."""
    for rows in torch.arange(GROUPS * SAMPLES).split(SAMPLES):
        threat = Threat(x[rows], *ball, 0.0, 1.0)
        yield Slope(Model(network, network), threat, Goal(y[rows])).agreement()


def table_rows():
    x, y = first_digits(DIGITS)
    for name in ("standard", "adversarial", "distilled", "kwta", "random"):
        yield table_row(name, zoo.load(name), x, y, MNIST_BALLS)
    for flaw in ("wrong backward", "half detached"):
        yield table_row(flaw, flawed(flaw, zoo.load("standard")), x, y, MNIST_BALLS)
    yield table_row("CIFAR-10 ResNet-18", *real_networks.cifar10(), CIFAR_BALLS)
    yield table_row("ImageNet ResNet-18", *real_networks.imagenet(), IMAGENET_BALLS)
    for name in ("standard", "adversarial", "kwta"):
        yield row_in_bfloat16(name, zoo.load(name), x, y, MNIST_BALLS)
    yield row_in_bfloat16("ImageNet ResNet-18", *real_networks.imagenet(), IMAGENET_BALLS)


def main():
    options = record.parse_options(argparse.ArgumentParser(description=__doc__))
    results = record.Results("calibration", "Calibration", options)
    for row in table_rows():
        results.add_row(TABLE, row)
    results.finish()


if __name__ == "__main__":
    main()
