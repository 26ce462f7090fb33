"""The paper's space of losses: five formulas, three aims, on logits or on probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.arena import Task
from ..engine.objectives import Objective, as_logits, without_reject
from ..tracing.goal import Goal

AIMS = ("untargeted", "targeted", "difference")
FORMULAS = ("cross-entropy", "hinge", "L1", "DLR", "logit matching")

Formula = Callable[[Tensor, Tensor], Tensor]
"""How well the scores support these classes. An attack lowers it for the true class."""


def _own(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def _hinge(scores: Tensor, classes: Tensor) -> Tensor:
    return Goal(classes).margin(scores)  # kappa is infinite, as in the paper


def _ratio(scores: Tensor, classes: Tensor) -> Tensor:
    top = scores.topk(min(3, scores.shape[1])).values
    spread = top[:, 0] - top[:, -1] if scores.shape[1] > 2 else torch.ones_like(top[:, 0])
    return _hinge(scores, classes) / (spread + 1e-12)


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

    def objective(self, rivals: Tensor | None, examples: Tensor) -> Objective:
        """`rivals` has a class per row of the arena, and `examples` clean scores per class."""

        def objective(scores: Tensor, task: Task) -> Tensor:
            scores = without_reject(as_logits(scores), task.goal).clamp(min=-1e4)
            support = self._support(
                scores, without_reject(examples.to(scores), task.goal).clamp(min=-1e4)
            )
            if rivals is None:
                return support(task.goal.labels)
            towards = -support(rivals[task.rows].to(scores.device))
            return towards + support(task.goal.labels) if self.aim == "difference" else towards

        return objective

    def _support(self, scores: Tensor, examples: Tensor) -> Callable[[Tensor], Tensor]:
        if self.formula == "cross-entropy":
            return lambda classes: _own(scores.log_softmax(1), classes)
        if self.probabilities:
            scores, examples = scores.softmax(1), examples.softmax(1)
        if self.formula == "logit matching":
            return lambda classes: -(scores - examples[classes]).square().sum(1)
        formula: Formula = {"hinge": _hinge, "L1": _own, "DLR": _ratio}[self.formula]
        return lambda classes: formula(scores, classes)
