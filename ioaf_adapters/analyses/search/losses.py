"""The paper's space of losses: five formulas, three aims, on logits or on probabilities."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...core import Goal, LossFunction, as_logits, losses

AIMS = ("untargeted", "targeted", "difference")
FORMULAS = ("cross-entropy", "hinge", "L1", "DLR", "logit matching")

_LOWEST = -1e4  # logit, so that its square stays finite


@dataclass(frozen=True)
class LossChoice:
    """`targets` is how many of the likeliest wrong classes are aimed at, one run each."""

    formula: str = "cross-entropy"
    aim: str = "untargeted"
    targets: int = 1
    probabilities: bool = False

    def __str__(self) -> str:
        aim = {"targeted": "at the top {}", "difference": "at the top {} less untargeted"}
        scores = "probabilities" if self.probabilities else "logits"
        return f"{self.formula} {aim.get(self.aim, self.aim).format(self.targets)} on {scores}"

    def function(self, clean_logits: Tensor | None) -> LossFunction:
        """Logit matching draws an example of each class from `clean_logits`, (n, classes)."""
        examples = None if clean_logits is None else _random_examples(clean_logits)

        def loss(scores: Tensor, goal: Goal) -> Tensor:
            scores, goal = goal.as_classes(scores)
            logits = as_logits(scores)
            given = logits, logits if examples is None else examples
            own, others = (goal.without_reject(it.to(logits)) for it in given)
            support = partial(self._support, own.clamp(min=_LOWEST), others.clamp(min=_LOWEST))
            if goal.rivals is None:
                return losses.signed(-support(goal.labels), goal)
            towards = -support(goal.rivals)
            return towards + support(goal.labels) if self.aim == "difference" else towards

        return loss

    def _support(self, scores: Tensor, examples: Tensor, classes: Tensor) -> Tensor:
        """How well the scores support these classes. The paper's hinge has an infinite kappa."""
        if self.formula == "cross-entropy":
            return losses.cross_entropy(scores, Goal(classes))
        if self.probabilities:
            scores, examples = scores.softmax(1), examples.softmax(1)
        if self.formula == "logit matching":
            return -(scores - examples[classes]).square().sum(1)
        if self.formula == "L1":
            return losses.score_of(scores, classes)
        is_ratio = self.formula == "DLR" and scores.shape[1] >= losses.DLR.classes
        return (losses.dlr if is_ratio else losses.margin)(scores, Goal(classes))


def _random_examples(logits: Tensor) -> Tensor:
    """Shape (classes, classes). Where no sample is of a class, it is the one that comes nearest."""
    lag = logits - logits.amax(1, keepdim=True)
    return logits[lag.where(lag < 0, torch.rand_like(lag)).argmax(0)]
