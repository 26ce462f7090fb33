"""What counts as adversarial, and how close a point is to it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .threat import precise


@dataclass(frozen=True)
class Goal:
    """Leave `labels`, or reach them if `targeted`, without landing in the `reject` class."""

    labels: Tensor
    targeted: bool = False
    reject: int | None = None

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Goal":
        return replace(self, labels=self.labels[samples.to(self.labels.device)].to(device))

    def met_by(self, predicted: Tensor) -> Tensor:
        """Success as the libraries derive it, from the predicted labels alone."""
        return (predicted == self.labels.to(predicted.device)) == self.targeted

    def margin(self, scores: Tensor) -> Tensor:
        """The lead of the best class that is no success over the best class that is one."""
        return _lead(precise(scores), self._wins(scores))

    def rank(self, scores: Tensor) -> Tensor:
        """The margin, negative exactly where adversarial, and infinite for unusable scores."""
        (top, predicted), wins = scores.max(1), self._wins(scores)
        adversarial = wins.gather(1, predicted[:, None])[:, 0]
        margin = _lead(precise(scores), wins)
        limits = torch.finfo(margin.dtype)
        margin = margin.clamp(limits.min, limits.max)
        rank = torch.where(adversarial, margin.clamp(max=-limits.tiny), margin)
        return rank.where(top.isfinite(), math.inf)  # max() hands on any NaN

    def holds(self, scores: Tensor) -> Tensor:
        """Whether a clean input is handled correctly. Unlike an attacked one, not if rejected."""
        top, predicted = scores.max(1)
        return ~self.met_by(predicted) & top.isfinite()

    def _wins(self, scores: Tensor) -> Tensor:
        width = scores.shape[1]
        classes = torch.arange(width, device=scores.device)
        wins = (classes == self.labels.to(scores.device)[:, None]) == self.targeted
        if self.reject is None:
            return wins
        if not -width <= self.reject < width:
            raise ValueError(f"reject={self.reject}, but the model has only {width} outputs")
        return wins & (classes != self.reject % width)


def _lead(scores: Tensor, wins: Tensor) -> Tensor:
    return scores.masked_fill(wins, -math.inf).amax(1) - scores.where(wins, -math.inf).amax(1)
