"""Defines the zoo's ensemble, its two detectors and its JPEG defence.

Each is a small version, for MNIST, of a published defence whose first evaluation was too
optimistic. recipes.py builds and trains them. A detector has an eleventh output, which wins where
it rejects an input.
"""

import io

import numpy as np
import torch
from torch import Tensor, nn

from .networks import cnn


class Ensemble(nn.Module):
    """Returns the log of its members' mean probabilities (Pang et al., 2019)."""

    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(cnn(width=8) for _ in range(3))

    def member_probabilities(self, x: Tensor) -> Tensor:
        """Return each member's probabilities, of shape (n, members, classes)."""
        return torch.stack([member(x).softmax(1) for member in self.members], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.member_probabilities(x).mean(1) + 1e-20).log()


class NoiseDetector(nn.Module):
    """Rejects, as class 10, an input whose probabilities move under noise (Yu et al., 2019)."""

    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.network = cnn()
        self.sigma = sigma
        self.threshold: Tensor
        self.register_buffer("threshold", torch.zeros(()))

    def instability(self, x: Tensor, scores: Tensor) -> Tensor:
        """Return how far fresh noise moves these scores' probabilities, in L1, shape (n, 1)."""
        noisy = self.network(x + self.sigma * torch.randn_like(x))
        return (scores.softmax(1) - noisy.softmax(1)).abs().sum(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.network(x)
        with torch.no_grad():
            flagged = self.instability(x, scores) > self.threshold
            reject_score = (scores.amax(1, keepdim=True) + 1).where(
                flagged, scores.amin(1, keepdim=True) - 1
            )
        return torch.cat([scores, reject_score], dim=1)


class Jpeg(nn.Module):
    """Compresses grey images as real JPEG files, through Pillow (Das et al., 2018)."""

    def __init__(self, quality: int) -> None:
        super().__init__()
        self.quality = quality

    def forward(self, x: Tensor) -> Tensor:
        from PIL import Image

        # JPEG codes each 8-by-8 block alone, so padded images can share one file.
        height, width = x.shape[-2:]
        pixels = (x.detach().nan_to_num(0).clamp(0, 1) * 255).round().byte().cpu().numpy()[:, 0]
        padded = np.pad(pixels, ((0, 0), (0, -height % 8), (0, -width % 8)), mode="edge")
        parts = []
        for part in np.array_split(padded, len(padded) // 1000 + 1):
            sheet = Image.fromarray(part.reshape(-1, part.shape[2]))
            file = io.BytesIO()
            sheet.save(file, "JPEG", quality=self.quality)
            parts.append(np.array(Image.open(file)).reshape(part.shape))
        return torch.from_numpy(np.concatenate(parts)[:, None, :height, :width]).to(x) / 255


class ReverseSigmoid(nn.Module):
    """Bends the probabilities so that their gradients mislead (Lee et al., 2019)."""

    def forward(self, scores: Tensor) -> Tensor:
        probabilities = scores.softmax(1)
        bend = 0.7 * (torch.sigmoid(0.2 * torch.logit(probabilities, 1e-7)) - 0.5)
        bent = probabilities - bend
        return (bent / bent.sum(1, keepdim=True)).log()


class Kernels(nn.Module):
    """Scores each class against the rest, as a least-squares SVM with an RBF kernel."""

    def __init__(self, features: int, centres: int = 200) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(centres, features))
        self.weights = nn.Parameter(torch.zeros(centres, 10))
        self.gamma = nn.Parameter(torch.ones(()))

    def _squares(self, x: Tensor) -> Tensor:
        """Return the squared distance of each row from each centre."""
        lengths = x.square().sum(1, keepdim=True) + self.centres.square().sum(1)
        return lengths - 2 * x @ self.centres.T

    def fit(self, x: Tensor, y: Tensor) -> None:
        """Take the first rows as the centres, and solve for the weights."""
        self.centres.copy_(x[: len(self.centres)])
        self.gamma.copy_(4 / self._squares(x).median())
        kernel = torch.exp(-self.gamma * self._squares(x))
        gram = kernel.T @ kernel + 0.1 * torch.eye(len(self.centres))
        self.weights.copy_(torch.linalg.solve(gram, kernel.T @ torch.eye(10)[y]))

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(-self.gamma * self._squares(x)) @ self.weights


class NeuralRejection(nn.Module):
    """Classifies by SVMs on three layers, and one on their scores (Sotgiu et al., 2020).

    Class 10 has a constant score, so it wins wherever no class is confident.
    """

    def __init__(self) -> None:
        super().__init__()
        self.network = cnn()
        self.layers = nn.ModuleList(Kernels(size) for size in (32 * 7 * 7, 64, 10))
        self.combiner = Kernels(30)
        self.threshold: Tensor
        self.register_buffer("threshold", torch.zeros(()))

    def features(self, x: Tensor) -> list[Tensor]:
        """Return the outputs of the last convolution, the hidden layer and the last layer."""
        outputs = []
        for layer in self.network:
            x = layer(x)
            outputs.append(x)
        return [outputs[4], outputs[6], outputs[7]]

    def opinions(self, x: Tensor) -> Tensor:
        """Return the class scores of the three layers' SVMs side by side, shape (n, 30)."""
        pairs = zip(self.layers, self.features(x), strict=True)
        return torch.cat([svm(features) for svm, features in pairs], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.combiner(self.opinions(x))
        return torch.cat([scores, self.threshold.expand(len(x), 1)], dim=1)
