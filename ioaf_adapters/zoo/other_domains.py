"""Three small problems that are not images. Their data is made up, from a fixed seed."""

import torch
from torch import Tensor, nn

_SAMPLES = 2000
_LENGTH = 64


def _start(classes: int) -> tuple[torch.Generator, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return generator, torch.randint(classes, (_SAMPLES,), generator=generator)


def byte_strings() -> tuple[Tensor, Tensor]:
    """Random bytes, divided by 255. Class 1 holds a short run of high ones, its signature."""
    generator, y = _start(2)
    x = torch.randint(190, (_SAMPLES, _LENGTH), generator=generator)
    start = torch.randint(_LENGTH - 8, (_SAMPLES, 1), generator=generator)
    signature = torch.randint(200, 256, (_SAMPLES, 8), generator=generator)
    return x.scatter(1, start + torch.arange(8), signature).where(y[:, None] == 1, x) / 255, y


def binary_features() -> tuple[Tensor, Tensor]:
    """Sparse flags, a few of which are commoner in each class."""
    generator, y = _start(2)
    rates = torch.full((2, 200), 0.05)
    rates[0, :20] = rates[1, 20:40] = 0.35
    return (torch.rand(_SAMPLES, 200, generator=generator) < rates[y]).float(), y


def spectrograms() -> tuple[Tensor, Tensor]:
    """Log magnitudes of a noisy tone that rises, falls, stays low or stays high."""
    generator, y = _start(4)
    time = torch.linspace(0, 1, 1024)
    pitch = torch.tensor([100, 300, 130, 270])[y] + 25 * torch.randn(_SAMPLES, generator=generator)
    slide = torch.tensor([100, -100, 0, 0])[y]
    waves = torch.sin(2 * torch.pi * (pitch[:, None] * time + slide[:, None] * time**2))
    waves += torch.randn(waves.shape, generator=generator)
    spectra = torch.stft(waves, 64, 32, window=torch.hann_window(64), return_complex=True)
    return spectra.abs().log1p()[:, None], y


class ByteEmbedding(nn.Module):
    """A table look-up, as in MalConv (Raff et al., 2018). It has no input gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.table((x * 255).round().clamp(0, 255).long())


class GatedConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(8, 32, 8, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.glu(self.convolution(x.transpose(1, 2)), dim=1).amax(2)


def byte_model() -> nn.Module:
    return nn.Sequential(ByteEmbedding(), GatedConvolution(), nn.Linear(16, 2))


def spectrogram_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 4))
