"""Defines the small CNN that most of the zoo's models use, and the layers that defend it.

recipes.py puts these together. Each layer hides or spoils the gradient in its own way.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class KWinners(nn.Module):
    """Keeps a `share` of each sample's activations, the largest (k-WTA, Xiao et al., 2020)."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach().flatten(1)
        kept = max(1, int(self.share * values.shape[1]))
        cut = values.topk(kept, sorted=False).values.amin(1, keepdim=True)
        return x * (values >= cut).view(x.shape)


class RandomAffine(nn.Module):
    """Rotates and shifts each image anew at every pass (after Guo et al., 2018)."""

    def __init__(self, degrees: float, shift: float) -> None:
        super().__init__()
        self.degrees = degrees
        self.shift = shift

    def forward(self, x: Tensor) -> Tensor:
        turn, right, down = 2 * torch.rand(3, len(x), device=x.device, dtype=x.dtype) - 1
        angle = turn * math.radians(self.degrees)
        cos = angle.cos()
        sin = angle.sin()
        matrix = torch.stack([cos, -sin, right * self.shift, sin, cos, down * self.shift], dim=1)
        grid = functional.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
        return functional.grid_sample(x, grid, align_corners=False)


class Scale(nn.Module):
    """Multiplies by a constant. On logits, a large one saturates the softmax."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


def cnn(activation: Callable[[], nn.Module] = nn.ReLU, width: int = 16) -> nn.Sequential:
    """Return an untrained network for 28 x 28 digits.

    `activation` makes the layer after each convolution, and `width` is the first one's number of
    channels.
    """
    return nn.Sequential(
        nn.Conv2d(1, width, 5, stride=2, padding=2),
        activation(),
        nn.Conv2d(width, 2 * width, 5, stride=2, padding=2),
        activation(),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
