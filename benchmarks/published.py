"""Networks that other people trained. docs/strength.md says where each file comes from."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

EPS = {"trades_mnist": 0.3, "wong_kolter_mnist": 0.1, "cnn_a_adv_cifar": 2 / 255, "wong_mnist": 0.3}


class Normalise(nn.Module):
    def forward(self, x):
        mean, deviation = x.new_tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
        return (x - mean[:, None, None]) / deviation[:, None, None]


def _strided(channels, side):
    layers = [nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    head = [nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10)]
    return [*layers, nn.Flatten(), *head]


def _pooled():
    def block(given, width):
        first = nn.Conv2d(given, width, 3), nn.ReLU()
        return [*first, nn.Conv2d(width, width, 3), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    return [*block(1, 32), *block(32, 64), nn.Flatten(), *head]


def load(folder, name):
    """The network in eval mode, its test images in [0, 1], and their labels."""
    folder = Path(folder)
    if name.endswith("cifar"):
        model = nn.Sequential(Normalise(), *_strided(3, 32))
        x = torch.from_numpy(np.load(folder / "cifar_200_x.npy")).permute(0, 3, 1, 2)
        y = np.load(folder / "cifar_200_y.npy")
    else:
        model = nn.Sequential(*(_pooled() if name.startswith("trades") else _strided(1, 28)))
        digits = np.load(folder / "mnist_test.npz")
        x, y = torch.from_numpy(digits["x"]).reshape(-1, 1, 28, 28) / 255, digits["y"]
    weights = torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True)
    weights = weights["state_dict"][0] if "state_dict" in weights else weights
    model.load_state_dict(dict(zip(model.state_dict(), weights.values(), strict=True)))
    if name.startswith("trades"):  # whose pooling then takes half the time on a CPU
        model = model.to(memory_format=torch.channels_last)
    return model.eval(), x.float().contiguous(), torch.from_numpy(y).long()
