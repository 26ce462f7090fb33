"""One branch of a model that takes hard decisions, as a surrogate that an attack can descend.

Behind a gate or a vote, a point is adversarial if the decisions go a certain way, and the model is
wrong when they do. A `Branch` forces that way, and so has several terms that must all fall below
zero: the margin of the forced model, and how far each decision is from going that way by itself.
The terms come from different networks and have different units. So each is divided by what a step
of eps would gain on it, and the branch's margin is the largest of these distances.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ..core import Goal, Model, Obstacle, Threat, as_logits, losses, per_row, precise
from .bpda import with_gradient_of
from .problem import Batch
from .steps import gain_of_step
from .tracing import Bracket, Decision, Overruled, overrule

RIVAL = -1
"""This outcome of a vote is the class that the attack aims at, or else the voter's runner-up."""

# Steps on the largest term alone would undo each other, so the gradient mixes all terms by a
# softmax. Its temperature is the size of the largest term, and at least this.
_LEAST_TEMPERATURE = 1e-6
_FARTHEST = 20  # steps of eps; a term without a gradient is this far from zero


@dataclass(frozen=True)
class Branch:
    """The `outcomes` that some decisions are forced to have. The others are left to the model.

    `brackets` has the thresholds of those that are taken outside PyTorch.
    """

    outcomes: dict[Decision, int] = field(hash=False)
    brackets: dict[Decision, Bracket] = field(compare=False)

    kind: ClassVar[str] = "branch"

    def __str__(self) -> str:
        return "each branch of the model, with a term in the loss that holds its decisions there"

    @property
    def obstacles(self) -> list[Obstacle]:
        """The lines at which the model takes these decisions."""
        return [Obstacle("decision", *decision.line) for decision in self.outcomes]

    def forced_pass(self, model: Model, points: Tensor, goal: Goal) -> Overruled:
        """Run the model with the outcomes forced."""
        rivals = goal.labels if goal.targeted else goal.rivals

        def ruling(decision: Decision, merits: Tensor, rows: slice) -> Tensor | None:
            outcome = self.outcomes.get(decision)
            if outcome is None:
                return None
            if outcome != RIVAL:
                return goal.labels.new_full((len(merits),), outcome)
            if rivals is not None:
                return rivals[rows]
            return Goal(goal.labels[rows].to(merits.device)).likeliest_rivals(merits.detach(), 1)[0]

        return overrule(model, points, ruling, self.brackets, goal.reject)

    def scores(self, model: Model, points: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return logits that have the branch's margin, and a detached copy of them."""
        goal = batch.goal
        with Model.with_gradients():
            leaf = points.detach().requires_grad_()
            overruled = self.forced_pass(model, leaf, goal)
            traced = overruled.trace
            logits = as_logits(traced.output.detach() if traced.through is None else traced.through)
            if goal.rivals is None:
                forced_margin = losses.logit_margin(logits, goal)
            else:
                forced_margin = losses.logit_lead(logits, goal, past_reject=True)
            terms = [forced_margin, *overruled.shortfalls.values()]
            measured = [_as_distance(term, leaf, batch.threat) for term in terms]
        distances, gradients = map(torch.stack, zip(*measured, strict=True))
        largest = distances.amax(0)
        shares = ((distances - largest) / (largest.abs() + _LEAST_TEMPERATURE)).softmax(0)
        linearised = (gradients * points).flatten(2).sum(2)
        margin = with_gradient_of((shares * linearised).sum(0), largest)
        scores = goal.with_margin(logits.detach(), margin)
        return scores, scores.detach()


def _as_distance(term: Tensor, leaf: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """Return a term, shape (n,), and its gradient, in units of what a step of eps gains on it."""
    gradient = None
    if term.requires_grad:
        (gradient,) = torch.autograd.grad(term.sum(), leaf, retain_graph=True, allow_unused=True)
    if gradient is None:
        gradient = torch.zeros_like(leaf)
    gradient = precise(gradient).nan_to_num(0, 0, 0)
    gain = gain_of_step(gradient, threat).clamp(min=1e-30)
    distance = (term.detach().to(gain) / gain).clamp(-_FARTHEST, _FARTHEST)
    return distance.nan_to_num(_FARTHEST), gradient / per_row(gain, gradient)
