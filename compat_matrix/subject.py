"""The model that every cell attacks: a small k-winners-take-all network on MNIST.

Its loss is rough, so attacks do pass through successes that they then fail to return.
The digits are shrunk and given three channels, which some attacks insist on.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ioaf_adapters import zoo
from ioaf_adapters.zoo.networks import KWinners
from ioaf_adapters.zoo.recipes import Recipe, train

SIDE = 12
SAMPLES = 48


class Threshold(nn.Module):
    """Makes the inputs binary, for the one attack that needs such a model."""

    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0.5).to(x.dtype)


def _network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        KWinners(0.1),
        nn.Flatten(),
        nn.Linear(8 * (SIDE // 2) ** 2, 48),
        KWinners(0.15),
        nn.Linear(48, 10),
    )


def _digits(split: str) -> tuple[Tensor, Tensor]:
    x, y = zoo.mnist(split)
    return functional.adaptive_avg_pool2d(x, SIDE).repeat(1, 3, 1, 1), y


def prepare(cache: Path) -> Path:
    """Train the model once and return its file, so that no pin's environment needs the data."""
    path = cache.resolve() / "subject.npz"
    if not path.exists():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = _network()
            train(network, Recipe(_network, epochs=6), *_digits("train"), lambda: None)
        x, y = (part[:SAMPLES] for part in _digits("test"))
        arrays = {key: value.numpy() for key, value in network.state_dict().items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{torch.Generator().seed()}.npz")
        np.savez(draft, x=x.numpy(), y=y.numpy(), **arrays)
        draft.replace(path)
    return path


def load(path: Path, device: str) -> tuple[nn.Module, Tensor, Tensor]:
    with np.load(path) as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file}
    x = arrays.pop("x")
    y = arrays.pop("y")
    network = _network()
    network.load_state_dict(arrays)
    return network.eval().to(device), x.to(device), y.to(device)
