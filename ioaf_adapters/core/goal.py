"""What counts as adversarial, and how close a point is to it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .precision import precise

EXCLUDED = -1e30  # a score that no class falls below, and that leaves sums finite


@dataclass(frozen=True)
class Goal:
    """Leave `labels`, or reach them if `targeted`, without landing in the `reject` class.

    `rivals` are the classes that a loss aims at; success does not depend on them. Labels and
    rivals have shape (n,), scores (n, classes), and results (n,) unless a method says otherwise.
    """

    labels: Tensor
    targeted: bool = False
    reject: int | None = None
    rivals: Tensor | None = None

    @staticmethod
    def predicted(scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Goal":
        def part(classes: Tensor) -> Tensor:
            return classes[samples.to(classes.device)].to(device)

        rivals = None if self.rivals is None else part(self.rivals)
        return replace(self, labels=part(self.labels), rivals=rivals)

    def met_by(self, predicted: Tensor) -> Tensor:
        """Success as the libraries derive it, from the predicted labels alone."""
        labels = self.labels.to(predicted.device)
        return predicted == labels if self.targeted else predicted != labels

    def margin(self, scores: Tensor) -> Tensor:
        """The lead of the best class that is no success over the best class that is one."""
        return _lead(precise(scores), self._wins(scores))

    def rank(self, scores: Tensor) -> Tensor:
        """The margin, negative exactly where adversarial, and infinite for unusable scores.

        Scores of shape (k, n, classes) give shape (k, n).
        """
        top, predicted = (scores := precise(scores)).max(-1)
        margin, adversarial = _lead(scores, self._wins(scores)), self.met_by(predicted)
        if self.reject is not None:
            adversarial &= predicted != self.reject % scores.shape[-1]
        rank = margin.add(adversarial, alpha=-torch.finfo(margin.dtype).tiny)  # for a tie
        return (rank + (top - top)).nan_to_num(math.inf)  # NaN unless the top score is finite

    def is_adversarial(self, scores: Tensor) -> Tensor:
        return self.rank(scores) < 0

    def is_correct(self, scores: Tensor) -> Tensor:
        """Whether a clean input is handled correctly. Unlike an attacked one, not if rejected."""
        top, predicted = scores.max(1)
        return ~self.met_by(predicted) & (top.abs() < math.inf)

    def is_accepted(self, scores: Tensor) -> Tensor:
        assert self.reject is not None
        return self.predicted(scores) != self.reject % scores.shape[1]

    def without_reject(self, scores: Tensor) -> Tensor:
        """The scores, with the reject class out of the running."""
        if self.reject is None:
            return scores
        column = self.labels.new_full((1,), self.reject % scores.shape[1])
        return scores.index_fill(1, column, EXCLUDED)

    def likeliest_rivals(self, scores: Tensor, count: int) -> Tensor:
        """The best-scoring wrong classes, shape (at most count, n). A targeted goal has none."""
        if self.targeted:
            return self.labels[None][:0]
        others = self.without_reject(precise(scores)).scatter(1, self.labels[:, None], -math.inf)
        count = min(count, scores.shape[1] - 1 - (self.reject is not None))
        return others.nan_to_num(0, neginf=-math.inf).topk(count).indices.T

    def _wins(self, scores: Tensor) -> Tensor:
        width = scores.shape[-1]
        classes = torch.arange(width, device=scores.device)
        labels = self.labels.to(scores.device).unsqueeze(1)
        wins = classes == labels if self.targeted else classes != labels
        if self.reject is None:
            return wins
        if not -width <= self.reject < width:
            raise ValueError(f"reject={self.reject}, but the model has only {width} outputs")
        return wins & (classes != self.reject % width)


def _lead(scores: Tensor, wins: Tensor) -> Tensor:
    losing, winning = scores.masked_fill(wins, -math.inf), scores.masked_fill(~wins, -math.inf)
    return losing.amax(-1) - winning.amax(-1)
