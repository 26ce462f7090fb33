"""What a stage differentiates: the attack's changed layers, or a way into an inline defence."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...attacks import Batch, Change, Problem, Surrogate
from ...attacks.surrogate import Opening, OpeningKind
from ...core import as_logits


@dataclass(frozen=True)
class SurrogateChoice:
    """Without an `opening` it has the attack's changes, less its removals unless it `removes`.

    `layer` is the opening's, and `inset` is as in `Surrogate`.
    """

    opening: OpeningKind | None = None
    layer: str = ""
    removes: bool = True
    inset: bool = False

    def words(self) -> list[str]:
        found = [str(Opening(self.opening, self.layer))] if self.opening else []
        found += ["with no layer removed"] * (not self.removes)
        return found + ["just inside the box"] * self.inset


class Surrogates:
    """Those of one attack on one problem."""

    def __init__(self, problem: Problem, changes: Sequence[Change]) -> None:
        self.problem, self.changes = problem, tuple(changes)
        self._logits: dict[SurrogateChoice, Tensor] = {}

    def of(self, choice: SurrogateChoice) -> Surrogate:
        if choice.opening:
            return Surrogate(self.problem, (), choice.inset, Opening(choice.opening, choice.layer))
        changes = [each for each in self.changes if choice.removes or each.kind != "remove"]
        return Surrogate(self.problem, changes, choice.inset)

    def clean_logits(self, choice: SurrogateChoice) -> Tensor:
        """Shape (n, classes), with tags as classes. A vote or a squash would hide the rivals."""
        problem, surrogate = self.problem, self.of(choice)

        def of_batch(batch: Batch) -> Tensor:
            scores = surrogate.under(batch.threat)(batch.threat.clean.clone())[0]
            return as_logits(batch.goal.as_classes(scores)[0]).to(problem.threat.clean.device)

        if choice not in self._logits:
            self._logits[choice] = torch.cat(problem.in_batches(of_batch, problem.all_rows))
        return self._logits[choice]
