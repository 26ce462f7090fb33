"""The losses of Yao et al. (2021): five formulas and three aims, on logits or probabilities.

Each formula measures how well the scores support a class. An "untargeted" loss lowers the support
for the label, a "targeted" one raises that for a wrong class, and a "difference" does both.

A stated margin leaves nothing to choose: it is itself the loss, in whatever units it has.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core import Goal, LossFunction, as_logits, losses

AIMS = ("untargeted", "targeted", "difference")
FORMULAS = ("cross-entropy", "hinge", "L1", "DLR", "logit matching")

_LOWEST_LOGIT = -1e4  # so that its square stays finite


@dataclass(frozen=True)
class LossChoice:
    """One loss of the space. The names of the fields are keys in saved attacks.

    `targets` is how many of the likeliest wrong classes are aimed at, in one run each.
    """

    formula: str = "cross-entropy"
    aim: str = "untargeted"
    targets: int = 1
    probabilities: bool = False

    def __str__(self) -> str:
        if self == STATED_MARGIN:
            return "on the margin"
        aim = self.aim
        if aim == "targeted":
            aim = f"at the top {self.targets}"
        elif aim == "difference":
            aim = f"at the top {self.targets} less untargeted"
        scores = "probabilities" if self.probabilities else "logits"
        return f"{self.formula} {aim} on {scores}"

    def function(self, clean_logits: Tensor | None) -> LossFunction:
        """Return the loss, which an attack lowers.

        Logit matching draws an example of each class from `clean_logits`, of shape (n, classes).
        """
        if self == STATED_MARGIN:
            return losses.margin
        examples = None if clean_logits is None else _random_examples(clean_logits)

        def loss(scores: Tensor, goal: Goal) -> Tensor:
            scores, goal = goal.as_classes(scores)
            logits = as_logits(scores)
            example_logits = logits if examples is None else examples.to(logits)
            logits = goal.without_reject(logits).clamp(min=_LOWEST_LOGIT)
            example_logits = goal.without_reject(example_logits).clamp(min=_LOWEST_LOGIT)
            if goal.rivals is None:
                return losses.signed(-self._support(logits, example_logits, goal.labels), goal)
            towards_rival = -self._support(logits, example_logits, goal.rivals)
            if self.aim == "difference":
                return towards_rival + self._support(logits, example_logits, goal.labels)
            return towards_rival

        return loss

    def _support(self, scores: Tensor, examples: Tensor, classes: Tensor) -> Tensor:
        """Return how well each row supports its class. The paper's hinge has an infinite kappa."""
        if self.formula == "cross-entropy":
            return losses.cross_entropy(scores, Goal(classes))
        if self.probabilities:
            scores = scores.softmax(1)
            examples = examples.softmax(1)
        if self.formula == "logit matching":
            return -(scores - examples[classes]).square().sum(1)
        if self.formula == "L1":
            return losses.score_of(scores, classes)
        if self.formula == "DLR" and Goal.class_count(scores) >= losses.DLR.classes:
            return losses.dlr(scores, Goal(classes))
        return losses.margin(scores, Goal(classes))


STATED_MARGIN = LossChoice("stated margin")


def _random_examples(logits: Tensor) -> Tensor:
    """Return the logits of a random sample of each class, with shape (classes, classes).

    Where no sample is of a class, the one that comes nearest to it is taken.
    """
    behind_top = logits - logits.amax(1, keepdim=True)
    preference = behind_top.where(behind_top < 0, torch.rand_like(behind_top))
    return logits[preference.argmax(0)]
