"""Defines a U-Net (Ronneberger et al., 2015) that is small enough to train on one CPU core."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolution(channels: int, width: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, stride, padding=dilation, dilation=dilation, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
    )


def _joined(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([functional.interpolate(coarse, size=fine.shape[2:]), fine], dim=1)


class UNet(nn.Module):
    """Maps photos in [0, 1], shape (n, 3, h, w), to logits, shape (n, classes, h, w)."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down_full = _convolution(3, 16)
        self.down_half = nn.Sequential(_convolution(16, 32, stride=2), _convolution(32, 32))
        self.quarter = nn.Sequential(
            _convolution(32, 48, stride=2),
            _convolution(48, 48, dilation=2),
            _convolution(48, 32, dilation=4),
        )
        self.up_half = _convolution(64, 16)
        self.up_full = _convolution(32, 16)
        self.classifier = nn.Conv2d(16, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        full = self.down_full(4 * (x - 0.5))
        half = self.down_half(full)
        half = self.up_half(_joined(self.quarter(half), half))
        return self.classifier(self.up_full(_joined(half, full)))
