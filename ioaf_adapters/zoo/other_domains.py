"""Three small problems that are not images. Their data is made up, from a fixed seed."""

from typing import Any

import torch
from torch import Tensor, nn

_SAMPLES = 2000
_LENGTH, _APPENDED, _WIDTH = 64, 16, 8  # bytes, and the numbers in one's embedding
_WINDOW, _HOP, _PHASE_STEPS = 64, 32, 4
_SOFT_PHASE = 1e-3  # a magnitude, below which a phase is only noise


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
    return _spectra(waves).abs().log1p()[:, None], y


def _spectra(waves: Tensor) -> Tensor:
    window = torch.hann_window(_WINDOW, device=waves.device)
    return torch.stft(waves, _WINDOW, _HOP, window=window, return_complex=True)


def to_audio(spectrogram: Tensor) -> Tensor:
    """Waves with about these log magnitudes, by Griffin and Lim's iteration (1984)."""
    size, window = spectrogram[:, 0].expm1(), torch.hann_window(_WINDOW, device=spectrogram.device)
    waves = torch.istft(torch.complex(size, 0 * size), _WINDOW, _HOP, window=window)
    for _ in range(_PHASE_STEPS):
        phase = (spectra := _spectra(waves)) / (spectra.abs() + _SOFT_PHASE)
        waves = torch.istft(size * phase, _WINDOW, _HOP, window=window)
    return waves


def through_audio(x: Tensor, delta: Tensor) -> Tensor:
    """Not every table of magnitudes is a sound's, so the model hears the nearest that is."""
    return _spectra(to_audio((x + delta).clamp(min=0))).abs().log1p()[:, None]


def with_added_flags(x: Tensor, delta: Tensor) -> Tensor:
    """To remove a flag might break the program that it describes."""
    return x + (1 - x) * delta.clamp(0, 1)


class ByteEmbedding(nn.Module):
    """A table look-up, as in MalConv (Raff et al., 2018). It has no input gradient.

    Bytes that are embedded already pass as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 3 else self.table((x * 255).round().clamp(0, 255).long())

    def bytes_of(self, embedded: Tensor) -> Tensor:
        """The nearest ones, divided by 255."""
        table = self.table.weight.detach().to(embedded)
        return (table.square().sum(1) - 2 * embedded.detach() @ table.T).argmin(2) / 255

    def with_appended(self, x: Tensor, delta: Tensor) -> Tensor:
        """The embeddings of `x`, then of the bytes nearest to `delta` (Kreuk et al., 2018)."""
        table, wanted = (
            self.table.weight.detach().to(delta),
            torch.cat([x, self.bytes_of(delta)], 1),
        )
        slope = nn.functional.pad(delta - delta.detach(), (0, 0, x.shape[1], 0))
        return table[(wanted * 255).round().long()] + slope


def appending(model: nn.Module) -> dict[str, Any]:
    """The threat model in which any bytes may follow the file."""
    (embedding,) = (each for each in model.modules() if isinstance(each, ByteEmbedding))
    eps = float(embedding.table.weight.detach().abs().max())
    found = {"manipulation": embedding.with_appended, "shape": (_APPENDED, _WIDTH)}
    return found | {"eps": eps, "bounds": None}


class GatedConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(_WIDTH, 32, 8, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.glu(self.convolution(x.transpose(1, 2)), dim=1).amax(2)


def byte_model() -> nn.Module:
    return nn.Sequential(ByteEmbedding(), GatedConvolution(), nn.Linear(16, 2))


def spectrogram_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 4))
