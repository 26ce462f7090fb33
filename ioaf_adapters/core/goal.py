"""What counts as adversarial, and how close a point is to it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from .precision import precise
from .scores import EXCLUDED, Detector


@dataclass(frozen=True)
class Goal:
    """Leave `labels`, or reach them if `targeted`, without landing in the `reject` class.

    `rivals` are the classes that a loss aims at; success does not depend on them. Labels and
    rivals have shape (n,), scores (n, classes), and results (n,) unless a method says otherwise.

    Labels of shape (n, tags) are a multi-label task's zeros and ones, and its scores are logits.
    One wrong tag leaves them, and it takes every tag to reach them.
    """

    labels: Tensor
    targeted: bool = False
    reject: int | None = None
    rivals: Tensor | None = None

    @staticmethod
    def predicted(scores: Tensor) -> Tensor:
        return scores.argmax(1)

    @property
    def has_tags(self) -> bool:
        return self.labels.ndim == 2

    @property
    def classes(self) -> Tensor:
        """The labels, among the columns of `as_classes`."""
        return self.labels.new_zeros(len(self.labels)).long() if self.has_tags else self.labels

    @property
    def names(self) -> list[int] | list[str]:
        """Each sample's label for a report: its class, or its tags as in "0110"."""
        if self.has_tags:
            return ["".join(map(str, row)) for row in self.labels.int().tolist()]
        return self.labels.tolist()

    def with_reject(self, reject: int | Detector | None) -> "Goal":
        """A detector's column is the last, as its `Readout` adds it."""
        if self.has_tags and reject is not None:
            raise ValueError("reject needs one label per sample, and these labels are tags")
        return replace(self, reject=-1 if callable(reject) else reject)

    def as_classes(self, scores: Tensor) -> tuple[Tensor, "Goal"]:
        """The same contest with one label: tags become the classes "all right" and "k is wrong"."""
        if not self.has_tags:
            return scores, self
        if scores.shape[-1] != (tags := self.labels.shape[1]):
            raise ValueError(
                f"the labels have {tags} tags, and the model {scores.shape[-1]} outputs"
            )
        errors = precise(scores) * (1 - 2 * self.labels.to(scores.device))
        return functional.pad(errors, (1, 0)), replace(self, labels=self.classes)

    def class_of(self, scores: Tensor) -> Tensor:
        return self.predicted(self.as_classes(scores)[0])

    def agreeing_tags(self, scores: Tensor) -> Tensor:
        """Which of the predicted tags are the labels', shape (n, tags)."""
        return (scores > 0) == (self.labels.to(scores.device) > 0)

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Goal":
        def part(classes: Tensor) -> Tensor:
            return classes[samples.to(classes.device)].to(device)

        rivals = None if self.rivals is None else part(self.rivals)
        return replace(self, labels=part(self.labels), rivals=rivals)

    def met_by(self, predicted: Tensor) -> Tensor:
        """Success as the libraries derive it, from each row's `class_of` alone."""
        labels = self.classes.to(predicted.device)
        return predicted == labels if self.targeted else predicted != labels

    def margin(self, scores: Tensor) -> Tensor:
        """The lead of the best class that is no success over the best class that is one."""
        scores, goal = self.as_classes(scores)
        return _lead(precise(scores), goal._wins(scores))

    def rank(self, scores: Tensor) -> Tensor:
        """The margin, negative exactly where adversarial, and infinite for unusable scores.

        Scores of shape (k, n, classes) give shape (k, n).
        """
        if self.has_tags:
            return self._rank_by_tags(scores)
        top, predicted = (scores := precise(scores)).max(-1)
        margin, adversarial = _lead(scores, self._wins(scores)), self.met_by(predicted)
        if self.reject is not None:
            adversarial &= predicted != self.reject % scores.shape[-1]
        rank = margin.add(adversarial, alpha=-torch.finfo(margin.dtype).tiny)  # for a tie
        return (rank + (top - top)).nan_to_num(math.inf)  # NaN unless the top score is finite

    def _rank_by_tags(self, scores: Tensor) -> Tensor:
        """Of two points with tags that differ from the labels, their number decides."""
        table, goal = self.as_classes(scores)
        rank, differing = goal.rank(table), (table > 0).sum(-1)
        further = (differing - 1) * (1 if self.targeted else -1)
        return (further + functional.softsign(rank)).where((differing > 0) & rank.isfinite(), rank)

    def is_adversarial(self, scores: Tensor) -> Tensor:
        return self.rank(scores) < 0

    def is_correct(self, scores: Tensor) -> Tensor:
        """Whether a clean input is handled correctly. Unlike an attacked one, not if rejected."""
        top, predicted = self.as_classes(scores)[0].max(1)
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

    def rival_count(self, width: int) -> int:
        """The wrong classes of a model with so many outputs. A targeted goal has none."""
        return 0 if self.targeted else width + self.has_tags - 1 - (self.reject is not None)

    def likeliest_rivals(self, scores: Tensor, count: int) -> Tensor:
        """The best-scoring wrong classes, shape (at most count, n)."""
        count = min(count, self.rival_count(scores.shape[1]))
        scores, goal = self.as_classes(scores)
        others = goal.without_reject(precise(scores)).scatter(1, goal.labels[:, None], -math.inf)
        return others.nan_to_num(0, neginf=-math.inf).topk(count).indices.T

    def towards_runner_up(self, scores: Tensor) -> "Goal":
        """With the best-scoring other class as each row's rival, whatever the goal."""
        return replace(self, rivals=Goal(self.labels).likeliest_rivals(scores, 1)[0])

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
