"""What a repair learns about the model before it attacks: which surrogates to follow, and why."""

from dataclasses import dataclass

from torch import Tensor

from ...attacks import Problem
from ...attacks.surrogates import (
    Effort,
    Landscape,
    choose_surrogates,
    draws_needed,
    has_few_outcomes,
    obstacles_in,
)
from ...core import Obstacle
from ...reporting import BY_CODE, Evaluation, Indicator


@dataclass(frozen=True)
class Diagnosis:
    """The findings from which a repair plans its attacks.

    Attributes:
        triggered: The indicators that the evaluation under repair triggered.
        on_target: Whether that evaluation attacked one model and was scored on another.
        by_layers: The best surrogate that changes whole layers and nothing else.
        landscapes: The surrogates to follow, the strongest first.
        supplements: Further surrogates, each of which every survivor is attacked on.
        obstacles: The lines of the model at which its gradient stops or bends.
        draws: How many gradients a step should average, for each landscape that has gradients.
        has_few_outcomes: Whether the model is random, and picks among a few functions.
    """

    problem: Problem
    triggered: frozenset[Indicator]
    on_target: bool
    by_layers: Landscape
    landscapes: list[Landscape]
    supplements: list[Landscape]
    obstacles: list[Obstacle]
    draws: dict[Landscape, int]
    has_few_outcomes: bool

    @property
    def strongest(self) -> Landscape:
        return self.landscapes[0]

    @property
    def follows_learned_gradient(self) -> bool:
        """Whether the strongest surrogate's gradient is that of a network that imitates a layer."""
        return any(change.network is not None for change in self.strongest.surrogate.changes)

    @property
    def follows_only_parts(self) -> bool:
        """Whether no survivor is sure to be attacked with a gradient of the whole model."""
        landscapes = (self.strongest, *self.supplements)
        return all(landscape.surrogate.is_of_a_part for landscape in landscapes)

    @property
    def may_be_blind(self) -> bool:
        """Whether descents have no gradient, or only an imitation, which may miss much."""
        return not self.strongest.has_gradients or self.follows_learned_gradient

    @property
    def is_discontinuous(self) -> bool:
        """Whether the model's scores seem to jump, although it is not random."""
        is_rough = Indicator.UNSTABLE_PREDICTIONS in self.triggered or bool(self.obstacles)
        return is_rough and not self.problem.random


def diagnose(problem: Problem, before: Evaluation, rows: Tensor) -> Diagnosis:
    """Diagnose the model from the evaluation to repair, and from short trials on these rows.

    The repair's budget plays no part, so that a larger one makes the same choices as a smaller one.
    """
    triggered = frozenset(BY_CODE[code] for code in before.triggered)
    is_rough = Indicator.UNSTABLE_PREDICTIONS in triggered and not problem.random
    misleading = is_rough or Indicator.UNCONSTRAINED_FAILURE in triggered
    choice = choose_surrogates(problem, rows, Effort.MEDIUM, misleading=misleading)
    obstacles = obstacles_in(problem, choice.supplements) if choice.is_hindered else []
    landscapes = list(choice.landscapes)
    supplements = list(choice.supplements)
    if choice.best.surrogate.is_of_a_part and not problem.random:
        # That part may not be what decides, so a gradient of the whole model gets its full share.
        for landscape in (*landscapes, choice.by_layers):
            if landscape.has_gradients and not landscape.surrogate.is_of_a_part:
                supplements.insert(0, landscape)
                landscapes = [other for other in landscapes if other is not landscape]
                break
    draws = {
        landscape: draws_needed(landscape.surrogate, rows)
        for landscape in landscapes + supplements
        if landscape.has_gradients
    }
    return Diagnosis(
        problem,
        triggered,
        before.on_target,
        choice.by_layers,
        landscapes,
        supplements,
        obstacles,
        draws,
        has_few_outcomes(choice.best.surrogate, rows),
    )
