"""Defines the zoo's three problems that are not images: bytes, binary features and audio.

They stand in for the malware and audio cases of Pintor et al. Their data is made up from a fixed
seed, so they show only that our tools run in those domains. Each has a function for its data, and a
*manipulation* `f(x, delta)`, which says what the model gets for an attacker's change `delta`.
recipes.py joins those with a model and a threat model.
"""

from typing import Any

import torch
from torch import Tensor, nn

_SAMPLES = 2000
_LENGTH = 64  # A file has so many bytes.
_APPENDED = 16  # An attacker may append so many.
_WIDTH = 8  # The embedding of a byte has so many numbers.
_WINDOW = 64  # Each column of a spectrogram covers so many audio samples.
_HOP = 32  # Two columns lie so many audio samples apart.
_PHASE_STEPS = 4  # The phases of a spectrogram are estimated in so many steps.
_SOFT_PHASE = 1e-3  # Below this magnitude, a phase is only noise.


def _generator_and_labels(classes: int) -> tuple[torch.Generator, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return generator, torch.randint(classes, (_SAMPLES,), generator=generator)


def byte_strings() -> tuple[Tensor, Tensor]:
    """Return files of random bytes, divided by 255, and their labels.

    A file of class 1 holds a short run of high bytes, which is its signature.
    """
    generator, y = _generator_and_labels(2)
    x = torch.randint(190, (_SAMPLES, _LENGTH), generator=generator)
    start = torch.randint(_LENGTH - 8, (_SAMPLES, 1), generator=generator)
    signature = torch.randint(200, 256, (_SAMPLES, 8), generator=generator)
    with_signature = x.scatter(1, start + torch.arange(8), signature)
    return with_signature.where(y[:, None] == 1, x) / 255, y


def binary_features() -> tuple[Tensor, Tensor]:
    """Return rows of sparse flags, a few of which are commoner in each class, and their labels."""
    generator, y = _generator_and_labels(2)
    rates = torch.full((2, 200), 0.05)
    rates[0, :20] = 0.35
    rates[1, 20:40] = 0.35
    return (torch.rand(_SAMPLES, 200, generator=generator) < rates[y]).float(), y


def spectrograms() -> tuple[Tensor, Tensor]:
    """Return log spectrograms of noisy tones, and their labels.

    The class says whether the tone rises, falls, stays low or stays high.
    """
    generator, y = _generator_and_labels(4)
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
    """Return waves with about these log magnitudes, by Griffin and Lim's iteration (1984)."""
    magnitudes = spectrogram[:, 0].expm1()
    window = torch.hann_window(_WINDOW, device=spectrogram.device)
    waves = torch.istft(torch.complex(magnitudes, 0 * magnitudes), _WINDOW, _HOP, window=window)
    for _ in range(_PHASE_STEPS):
        spectra = _spectra(waves)
        phase = spectra / (spectra.abs() + _SOFT_PHASE)
        waves = torch.istft(magnitudes * phase, _WINDOW, _HOP, window=window)
    return waves


def through_audio(x: Tensor, delta: Tensor) -> Tensor:
    """Return the spectrogram of the audio that the changed spectrogram leads to.

    Not every table of magnitudes is a sound's, so the model hears the nearest that is.
    """
    return _spectra(to_audio((x + delta).clamp(min=0))).abs().log1p()[:, None]


def with_added_flags(x: Tensor, delta: Tensor) -> Tensor:
    """Add flags, and remove none, since that might break the program that they describe."""
    return x + (1 - x) * delta.clamp(0, 1)


class ByteEmbedding(nn.Module):
    """Looks bytes up in a table, as MalConv does (Raff et al., 2018). It has no input gradient.

    Bytes that are embedded already pass as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x
        return self.table((x * 255).round().clamp(0, 255).long())

    def bytes_of(self, embedded: Tensor) -> Tensor:
        """Return the bytes whose embeddings are nearest to these, divided by 255."""
        table = self.table.weight.detach().to(embedded)
        return (table.square().sum(1) - 2 * embedded.detach() @ table.T).argmin(2) / 255

    def with_appended(self, x: Tensor, delta: Tensor) -> Tensor:
        """Return the embeddings of `x`, and then those of the bytes nearest to `delta`.

        This is how Kreuk et al. (2018) attack a model of bytes.
        """
        table = self.table.weight.detach().to(delta)
        longer_file = torch.cat([x, self.bytes_of(delta)], 1)
        # This is zero, but passes the gradient of the appended embeddings on to `delta`.
        straight_through = nn.functional.pad(delta - delta.detach(), (0, 0, x.shape[1], 0))
        return table[(longer_file * 255).round().long()] + straight_through


def appending(model: nn.Module) -> dict[str, Any]:
    """Return the threat model in which any bytes may follow the file, for this trained model."""
    (embedding,) = (layer for layer in model.modules() if isinstance(layer, ByteEmbedding))
    eps = float(embedding.table.weight.detach().abs().max())
    return {
        "manipulation": embedding.with_appended,
        "shape": (_APPENDED, _WIDTH),
        "eps": eps,
        "bounds": None,
    }


class GatedConvolution(nn.Module):
    """Convolves embedded bytes, and keeps each channel's largest gated value over the file."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(_WIDTH, 32, 8, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.glu(self.convolution(x.transpose(1, 2)), dim=1).amax(2)


def byte_model() -> nn.Module:
    return nn.Sequential(ByteEmbedding(), GatedConvolution(), nn.Linear(16, 2))


def spectrogram_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 4))
