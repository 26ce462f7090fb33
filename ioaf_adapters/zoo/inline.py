"""Defences whose obstacle has no layer of its own, as papers write them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .networks import cnn


class Vote(nn.Module):
    """Each class's share of the votes of noisy copies (after Cohen et al., 2019)."""

    def __init__(self, sigma: float, copies: int) -> None:
        super().__init__()
        self.network, self.sigma, self.copies = cnn(width=8), sigma, copies

    def forward(self, x: Tensor) -> Tensor:
        copies = x.repeat_interleave(self.copies, 0)
        labels = self.network(copies + self.sigma * torch.randn_like(copies)).argmax(1)
        return functional.one_hot(labels, 10).view(len(x), self.copies, 10).to(x).mean(1)


class Purifier(nn.Module):
    """Adds noise and removes it again, with no graph (after Nie et al., 2022)."""

    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.network, self.sigma = cnn(width=8), sigma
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
    """Its backward pass has rows and columns the wrong way round."""

    @staticmethod
    def forward(context: Any, x: Tensor, levels: int) -> Tensor:
        pixels = np.round(x.detach().float().cpu().numpy() * levels) / levels
        return torch.from_numpy(pixels).to(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.transpose(2, 3), None


class Squeezed(nn.Module):
    """Fewer bits per pixel, in NumPy (Xu et al., 2018), behind a backward pass with a mistake."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.network, self.levels = cnn(), 2**bits - 1

    def forward(self, x: Tensor) -> Tensor:
        return self.network(_Squeeze.apply(x, self.levels))


class TotalVariation(nn.Module):
    """Denoises by an inner gradient descent on the total variation (after Guo et al., 2018)."""

    def __init__(self, weight: float, steps: int) -> None:
        super().__init__()
        self.network, self.weight, self.steps = cnn(), weight, steps

    def forward(self, x: Tensor) -> Tensor:
        z = x = x.detach()
        for _ in range(self.steps):
            with torch.enable_grad():
                z = z.clone().requires_grad_()
                variation = sum((z.diff(dim=dim).square() + 0.01).sqrt().sum() for dim in (2, 3))
                loss = (z - x).square().sum() / 2 + self.weight * variation
                (gradient,) = torch.autograd.grad(loss, z)
            z = z.detach() - 0.25 * gradient
        return self.network(z)
