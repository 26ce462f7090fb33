"""Defines the zoo's defences that block the gradient inside their own `forward` method.

Papers often write a defence so, with no layer of its own that an attack could replace. These models
test whether repair and the search get past such a step. recipes.py builds and trains them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .networks import cnn


class Vote(nn.Module):
    """Returns each class's share of the votes of noisy copies (after Cohen et al., 2019)."""

    def __init__(self, sigma: float, copies: int) -> None:
        super().__init__()
        self.network = cnn(width=8)
        self.sigma = sigma
        self.copies = copies

    def forward(self, x: Tensor) -> Tensor:
        copies = x.repeat_interleave(self.copies, 0)
        labels = self.network(copies + self.sigma * torch.randn_like(copies)).argmax(1)
        return functional.one_hot(labels, 10).view(len(x), self.copies, 10).to(x).mean(1)


class Purifier(nn.Module):
    """Adds noise and removes it again, with no graph (after Nie et al., 2022)."""

    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.network = cnn(width=8)
        self.sigma = sigma
        self.denoiser = nn.Sequential(
            nn.Flatten(),
            nn.Linear(28 * 28, 128),
            nn.ReLU(),
            nn.Linear(128, 28 * 28),
            nn.Unflatten(1, (1, 28, 28)),
        )

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            x = self.denoiser(x + self.sigma * torch.randn_like(x))
        return self.network(x)


class _Squeeze(torch.autograd.Function):
    """Rounds pixels to a few levels. Its backward pass swaps rows and columns, on purpose."""

    @staticmethod
    def forward(context: Any, x: Tensor, levels: int) -> Tensor:
        pixels = np.round(x.detach().float().cpu().numpy() * levels) / levels
        return torch.from_numpy(pixels).to(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.transpose(2, 3), None


class Squeezed(nn.Module):
    """Keeps fewer bits per pixel, in NumPy (Xu et al., 2018), behind a wrong backward pass."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.network = cnn()
        self.levels = 2**bits - 1

    def forward(self, x: Tensor) -> Tensor:
        return self.network(_Squeeze.apply(x, self.levels))


class TotalVariation(nn.Module):
    """Denoises by an inner gradient descent on the total variation (after Guo et al., 2018)."""

    def __init__(self, weight: float, steps: int) -> None:
        super().__init__()
        self.network = cnn()
        self.weight = weight
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach()
        denoised = x
        for _ in range(self.steps):
            with torch.enable_grad():
                denoised = denoised.clone().requires_grad_()
                differences = (denoised.diff(dim=dim) for dim in (2, 3))
                variation = sum((step.square() + 0.01).sqrt().sum() for step in differences)
                loss = (denoised - x).square().sum() / 2 + self.weight * variation
                (gradient,) = torch.autograd.grad(loss, denoised)
            denoised = denoised.detach() - 0.25 * gradient
        return self.network(denoised)
