"""Says what counts as adversarial for a classifier, and how close its scores are to that.

This module, with `losses.py` and the readout in `scores.py`, is the one place that knows that a
model's outputs are class scores. Other code asks a `Goal` for margins, predictions and rivals, and
does not take an argmax or count the classes itself.

"Tags" are the labels of a multi-label task. A "reject class" is the output by which a defence
refuses an input: an attack that lands there has not succeeded.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..precision import precise
from ..scores import EXCLUDED, Detector, Readout, as_logits

_UNSATURATED_LOGIT = 4


@dataclass(frozen=True)
class Goal:
    """The attacker wants to leave `labels`, or reach them if `targeted`, and not be rejected.

    `reject` is the number of the reject class. `rivals` are the classes that a loss aims at, and
    success does not depend on them. Labels and rivals have shape (n,), scores (n, classes), and
    results (n,) unless a method says otherwise.

    Labels of shape (n, tags) are a multi-label task's zeros and ones, and its scores are logits.
    One wrong tag leaves them, and it takes every tag to reach them.
    """

    labels: Tensor
    targeted: bool = False
    reject: int | None = None
    rivals: Tensor | None = None

    # These methods read scores, and need no labels.

    @staticmethod
    def predicted(scores: Tensor) -> Tensor:
        """Return the top class of each row."""
        return scores.argmax(1)

    @staticmethod
    def predicted_unless_tied(scores: Tensor) -> Tensor:
        """Return the top class of each row, or -1 if two classes tie or its score is not finite."""
        top = scores.topk(2)
        is_tied = top.values[:, 0] == top.values[:, 1]
        return top.indices[:, 0].where(~is_tied & top.values[:, 0].isfinite(), -1)

    @staticmethod
    def top_classes(scores: Tensor, count: int) -> Tensor:
        """Return the classes with the highest scores, best first, shape (n, at most count)."""
        return scores.topk(min(count, scores.shape[1])).indices

    @staticmethod
    def class_count(scores: Tensor) -> int:
        """Return the number of outputs for each row, which includes a reject class."""
        return scores.shape[1]

    @staticmethod
    def top_gap(scores: Tensor) -> Tensor:
        """Return the lead of each row's top class over its runner-up."""
        return -scores.topk(2).values.diff()[:, 0]

    @staticmethod
    def runner_up_score(scores: Tensor) -> Tensor:
        return scores.topk(2).values[:, 1]

    @staticmethod
    def score_range(scores: Tensor) -> Tensor:
        """Return the distance from each row's lowest score to its highest."""
        return scores.amax(1) - scores.amin(1)

    # These methods make one goal from scores or from another goal.

    @classmethod
    def from_predictions(cls, scores: Tensor, *, tags: bool = False) -> "Goal":
        """Return the goal of leaving the classes, or the `tags`, that these scores predict."""
        if tags:
            return cls((scores > 0).float())
        return cls(cls.predicted(scores))

    def with_reject(self, reject: int | Detector | None) -> "Goal":
        """Return the goal with a reject class. A detector's is the last, as `Readout` adds it."""
        if self.has_tags and reject is not None:
            raise ValueError("reject needs one label per sample, and these labels are tags")
        if not self.is_classification and reject is not None:
            raise ValueError("reject needs class scores. With margin=, let the margin say it")
        if callable(reject):
            return replace(self, reject=-1)
        return replace(self, reject=reject)

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Goal":
        """Return the goal of some samples, on another `device` if one is given."""

        def part(classes: Tensor) -> Tensor:
            return classes[samples.to(classes.device)].to(device)

        rivals = None if self.rivals is None else part(self.rivals)
        return replace(self, labels=part(self.labels), rivals=rivals)

    def towards_runner_up(self, scores: Tensor) -> "Goal":
        """Return the goal with the best-scoring other class as each row's rival.

        That class is chosen alike for a targeted goal, and may be the reject class.
        """
        table, _ = self.as_classes(scores)
        return replace(self, rivals=Goal(self.classes).likeliest_rivals(table, 1)[0])

    def as_classes(self, scores: Tensor) -> tuple[Tensor, "Goal"]:
        """Return scores and a goal with one label per sample, on which the same points succeed.

        For tags, class 0 stands for "all tags are right", and class k for "tag k is wrong".
        """
        if not self.has_tags:
            return scores, self
        tag_count = self.labels.shape[1]
        if scores.shape[-1] != tag_count:
            raise ValueError(
                f"the labels have {tag_count} tags, and the model {scores.shape[-1]} outputs"
            )
        errors = precise(scores) * (1 - 2 * self.labels.to(scores.device))
        return functional.pad(errors, (1, 0)), replace(self, labels=self.classes)

    # These methods describe the labels.

    @property
    def is_classification(self) -> bool:
        """This says that the scores are the model's own, for its classes or its tags."""
        return True

    @property
    def is_by_pixel(self) -> bool:
        """This says that a sample is robust by degrees, and that its rank is its pixel accuracy."""
        return False

    @property
    def has_tags(self) -> bool:
        return self.labels.ndim == 2

    @property
    def has_one_label(self) -> bool:
        """This says that the model has classes, and that each sample is in one of them."""
        return self.is_classification and not self.has_tags

    @property
    def classes(self) -> Tensor:
        """These are the labels, as columns of the scores that `as_classes` gives."""
        if self.has_tags:
            return self.labels.new_zeros(len(self.labels)).long()
        return self.labels

    @property
    def names(self) -> list[int] | list[str]:
        """This is each sample's label for a report: its class, or its tags as in "0110"."""
        if self.has_tags:
            return ["".join(map(str, row)) for row in self.labels.int().tolist()]
        return self.labels.tolist()

    def fits(self, scores: Tensor) -> bool:
        """Return whether the scores have a column for each label, or exactly one for each tag."""
        if self.has_tags:
            return scores.shape[1] == self.labels.shape[1]
        return int(self.labels.max()) < scores.shape[1]

    def check_labels(self, scores: Tensor, readout: Readout) -> None:
        """Raise a `ValueError` if a label is no class of the model that gave these scores."""
        class_count = scores.shape[1]
        if readout.detector:
            class_count -= 1
        lowest = int(self.classes.min())
        highest = int(self.classes.max())
        if 0 <= lowest <= highest < class_count:
            return
        outputs = "one output, for 0 or 1" if readout.is_single else f"{class_count} outputs"
        raise ValueError(f"the labels run from {lowest} to {highest}, but the model has {outputs}")

    def chance(self, class_count: int) -> float:
        """Return how often a blind guess at an untargeted goal's label, or at one tag, is right."""
        if self.has_tags:
            return 1 / 2
        return 1 / (1 + self.rival_count(class_count))

    # These methods say whether scores meet the goal.

    def class_of(self, scores: Tensor) -> Tensor:
        """Return each row's top class, among the columns that `as_classes` gives."""
        return self.predicted(self.as_classes(scores)[0])

    def agreeing_tags(self, scores: Tensor) -> Tensor:
        """Return which of the predicted tags are those of the labels, shape (n, tags)."""
        return (scores > 0) == (self.labels.to(scores.device) > 0)

    def decides_alike(self, scores: Tensor, other_scores: Tensor) -> bool:
        """Return whether two tables of scores predict the same classes or tags on every row."""
        if self.has_tags:
            return torch.equal(self.agreeing_tags(scores), self.agreeing_tags(other_scores))
        return torch.equal(self.predicted(scores), self.predicted(other_scores))

    def met_by(self, predicted: Tensor) -> Tensor:
        """Return success as the libraries derive it, from each row's `class_of` alone."""
        labels = self.classes.to(predicted.device)
        if self.targeted:
            return predicted == labels
        return predicted != labels

    def margin(self, scores: Tensor) -> Tensor:
        """Return the lead of the best class that is no success over the best class that is one."""
        scores, goal = self.as_classes(scores)
        return _lead(precise(scores), goal._successful_classes(scores))

    def rank(self, scores: Tensor) -> Tensor:
        """Return the margin, negative exactly where adversarial, and infinite for unusable scores.

        Scores of shape (k, n, classes) give shape (k, n).
        """
        if self.has_tags:
            return self._rank_by_tags(scores)
        scores = precise(scores)
        top_score, predicted = scores.max(-1)
        margin = _lead(scores, self._successful_classes(scores))
        is_adversarial = self.met_by(predicted)
        if self.reject is not None:
            is_adversarial &= predicted != self.reject % scores.shape[-1]
        # A tie that the argmax decides for the attacker gets the negative number nearest to zero.
        rank = margin.add(is_adversarial, alpha=-torch.finfo(margin.dtype).tiny)
        nan_unless_finite = top_score - top_score
        return (rank + nan_unless_finite).nan_to_num(math.inf)

    def _rank_by_tags(self, scores: Tensor) -> Tensor:
        """Among points with tags that differ from the labels, the number of such tags decides."""
        table, goal = self.as_classes(scores)
        rank = goal.rank(table)
        differing = (table > 0).sum(-1)
        whole_part = differing - 1 if self.targeted else 1 - differing
        rank_by_count = whole_part + functional.softsign(rank)
        return rank_by_count.where((differing > 0) & rank.isfinite(), rank)

    def is_adversarial(self, scores: Tensor) -> Tensor:
        return self.rank(scores) < 0

    def is_correct(self, scores: Tensor) -> Tensor:
        """Return whether each clean input is handled correctly.

        A clean input that is rejected is not, although an attacked one that is rejected is robust.
        """
        top_score, predicted = self.as_classes(scores)[0].max(1)
        return ~self.met_by(predicted) & (top_score.abs() < math.inf)

    def is_accepted(self, scores: Tensor) -> Tensor:
        """Return whether each row's top class is another one than the reject class."""
        assert self.reject is not None
        return self.predicted(scores) != self.reject % scores.shape[1]

    def _successful_classes(self, scores: Tensor) -> Tensor:
        """Return a mask of the classes whose prediction would be a success, shape (n, classes)."""
        class_count = scores.shape[-1]
        classes = torch.arange(class_count, device=scores.device)
        labels = self.labels.to(scores.device).unsqueeze(1)
        is_success = classes == labels if self.targeted else classes != labels
        if self.reject is None:
            return is_success
        if not -class_count <= self.reject < class_count:
            raise ValueError(f"reject={self.reject}, but the model has only {class_count} outputs")
        return is_success & (classes != self.reject % class_count)

    # These methods find the wrong classes that an attack may aim at.

    def rival_count(self, width: int) -> int:
        """Return how many wrong classes a model with `width` outputs has: none if targeted."""
        if self.targeted:
            return 0
        count = width if self.has_tags else width - 1
        if self.reject is not None:
            count -= 1
        return count

    def likeliest_rivals(self, scores: Tensor, count: int) -> Tensor:
        """Return the best-scoring wrong classes, best first, shape (at most count, n)."""
        count = min(count, self.rival_count(scores.shape[1]))
        scores, goal = self.as_classes(scores)
        others = goal.without_reject(precise(scores)).scatter(1, goal.labels[:, None], -math.inf)
        return others.nan_to_num(0, neginf=-math.inf).topk(count).indices.T

    def class_logits(self, scores: Tensor) -> Tensor:
        """Return the scores as logits, in the columns that `as_classes` gives."""
        return as_logits(self.as_classes(scores)[0])

    def lags(self, scores: Tensor) -> Tensor:
        """Return how far each of the `class_logits` is below the label's, shape (n, classes)."""
        logits = self.class_logits(scores)
        return logits.gather(1, self.classes.to(logits.device)[:, None]) - logits

    # These methods change scores.

    def without_reject(self, scores: Tensor) -> Tensor:
        """Return the scores with that of the reject class so low that it never leads."""
        if self.reject is None:
            return scores
        column = self.labels.new_full((1,), self.reject % scores.shape[1])
        return scores.index_fill(1, column, EXCLUDED)

    def with_margin(self, logits: Tensor, margin: Tensor) -> Tensor:
        """Return logits that have this margin, and keep the order of the classes beside the label.

        Where the goal has rivals, the rival is put first among those.
        """
        labels = self.labels[:, None]
        others = self.without_reject(logits).scatter(1, labels, EXCLUDED)
        if self.rivals is not None:
            others = others.minimum(others.gather(1, self.rivals[:, None]))
        others = others - others.amax(1, keepdim=True) - 1  # This cannot pass for probabilities.
        label_logit = -margin if self.targeted else margin
        return others.scatter(1, labels, label_logit[:, None].to(others) - 1)

    def with_rejection_inverted(self, scores: Tensor) -> Tensor:
        """Return scores that reject the rows which these accept, and accept those they reject."""
        assert self.reject is not None
        classes = torch.arange(scores.shape[1], device=scores.device)
        is_reject = classes == self.reject % scores.shape[1]
        top_score = scores.masked_fill(is_reject, -math.inf).amax(1, keepdim=True)
        return scores.where(~is_reject, 2 * top_score - scores)

    def with_other_decisions(self, logits: Tensor) -> Tensor:
        """Return logits of a like size whose decisions are changed, in another way on each row.

        Put in the place of a layer's output, they show whether the model's decisions follow it.
        """
        class_count = logits.shape[1]
        shifts = torch.arange(len(logits), device=logits.device) + 1
        if class_count == 1 or self.has_tags:  # Each output decides for itself.
            turns = shifts[:, None] + torch.arange(class_count, device=logits.device)
            signs = turns % 2 * 2 - 1
            return (signs * (1 + logits.abs().clamp(max=_UNSATURATED_LOGIT))).to(logits)
        winners = (self.predicted(logits) + shifts) % class_count
        return (functional.one_hot(winners, class_count) * logits.abs().max()).to(logits)


def _lead(scores: Tensor, is_success: Tensor) -> Tensor:
    failing = scores.masked_fill(is_success, -math.inf)
    succeeding = scores.masked_fill(~is_success, -math.inf)
    return failing.amax(-1) - succeeding.amax(-1)
