"""Loads the networks that other people trained, from a folder that the user has filled.

A benchmark's `--published` folder holds these files:

- wong_mnist.pt (Wong et al., 2020) is `MNIST/models/fgsm.pth` in locuslab/fast_adversarial.
- trades_mnist.pt (Zhang et al., 2019) is `model_mnist_smallcnn.pt` in
  liuye6666/adaptive_auto_attack.
- wong_kolter_mnist.pt (Wong and Kolter, 2018) is `WK17a/linf0.1` in vtjeng/MIPVerify_data, as a
  state dict. That it is the network of Tjeng et al. (2019) is inferred from its folder.
- cnn_a_adv_cifar.pt is `cifar_cnn_a_adv.model` in Verified-Intelligence/alpha-beta-CROWN.
- mnist_test.npz has the MNIST test digits (LeCun, Cortes and Burges), as `x` (uint8) and `y`.
- cifar_200_x.npy and cifar_200_y.npy have alpha-beta-CROWN's 200 CIFAR-10 test images (Krizhevsky),
  with channels last, and their labels.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

# Each network was trained for this radius under Linf.
EPS = {"trades_mnist": 0.3, "wong_kolter_mnist": 0.1, "cnn_a_adv_cifar": 2 / 255, "wong_mnist": 0.3}
# A full run needs these. The file of `wong_mnist` has no licence, so a run may do without it.
REQUIRED = ("trades_mnist", "wong_kolter_mnist", "cnn_a_adv_cifar")


def add_folder_argument(parser):
    parser.add_argument("--published", help="the folder with the files that published.py lists")


def is_present(folder, name):
    return folder is not None and (Path(folder) / f"{name}.pt").exists()


def require(parser, folder):
    """Refuse to record a run that would leave out one of the required networks."""
    for name in REQUIRED:
        if not is_present(folder, name):
            parser.error(f"only a full run is recorded: give --published a folder with {name}.pt")


class Normalise(nn.Module):
    """Normalises CIFAR-10 images, as the network `cnn_a_adv_cifar` expects."""

    def forward(self, x):
        mean = x.new_tensor([125.3, 123.0, 113.9]) / 255
        deviation = x.new_tensor([63.0, 62.1, 66.7]) / 255
        return (x - mean[:, None, None]) / deviation[:, None, None]


def strided_layers(channels, side):
    """Return the layers of Wong and Kolter's small network, for square images of this side."""
    return [
        nn.Conv2d(channels, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (side // 4) ** 2, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    ]


def _trades_layers():
    def block(channels, width):
        return [
            nn.Conv2d(channels, width, 3),
            nn.ReLU(),
            nn.Conv2d(width, width, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    return [*block(1, 32), *block(32, 64), nn.Flatten(), *head]


def load(folder, name):
    """Return the named network in eval mode, its test images in [0, 1], and their labels."""
    folder = Path(folder)
    is_trades = name.startswith("trades")
    if name.endswith("cifar"):
        layers = [Normalise(), *strided_layers(channels=3, side=32)]
        x = torch.from_numpy(np.load(folder / "cifar_200_x.npy")).permute(0, 3, 1, 2)
        y = np.load(folder / "cifar_200_y.npy")
    else:
        layers = _trades_layers() if is_trades else strided_layers(channels=1, side=28)
        digits = np.load(folder / "mnist_test.npz")
        x = torch.from_numpy(digits["x"]).reshape(-1, 1, 28, 28) / 255
        y = digits["y"]
    model = nn.Sequential(*layers)
    weights = torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True)
    if "state_dict" in weights:
        weights = weights["state_dict"][0]
    # The files name their layers in other ways, but keep them in the same order.
    model.load_state_dict(dict(zip(model.state_dict(), weights.values(), strict=True)))
    if is_trades:  # This halves the time of its pooling on a CPU.
        model = model.to(memory_format=torch.channels_last)
    return model.eval(), x.float().contiguous(), torch.from_numpy(y).long()
