"""What a repair learns about the model before it attacks: which surrogates to follow, and why."""

from dataclasses import dataclass

from torch import Tensor

from ...attacks import Problem, openings
from ...attacks.landscape import TRIAL_STEPS, Landscape, survey
from ...attacks.tracing import Obstacle
from ...reporting import BY_CODE, Evaluation, Indicator

_KEPT_LANDSCAPES = 3


@dataclass(frozen=True)
class Diagnosis:
    """`landscapes` has the strongest first. That `by_layers` changes whole layers and no more.

    `draws` has, for each landscape, how many gradients a step averages.
    """

    problem: Problem
    triggered: frozenset[Indicator]
    on_target: bool
    by_layers: Landscape
    landscapes: list[Landscape]
    obstacles: list[Obstacle]
    draws: dict[Landscape, int]

    @property
    def is_discontinuous(self) -> bool:
        is_rough = Indicator.UNSTABLE_PREDICTIONS in self.triggered or bool(self.obstacles)
        return is_rough and not self.problem.random


def diagnose(problem: Problem, before: Evaluation, rows: Tensor) -> Diagnosis:
    """From the evaluation to repair, and short trials on these rows."""
    triggered = frozenset(BY_CODE[code] for code in before.triggered)
    is_rough = Indicator.UNSTABLE_PREDICTIONS in triggered and not problem.random
    by_layers = survey(problem, is_rough or Indicator.UNCONSTRAINED_FAILURE in triggered, rows)
    others = openings.candidates(by_layers, rows)
    kept = openings.strongest(by_layers, others, rows, TRIAL_STEPS, _KEPT_LANDSCAPES)
    found = list(map(openings.softened, kept))
    is_hindered = others or by_layers.surrogate.changes or not by_layers.has_gradients
    usable = [each for each in found if each.has_gradients]
    return Diagnosis(
        problem,
        triggered,
        before.on_target,
        by_layers,
        found,
        openings.obstacles_in(problem) if is_hindered else [],
        {each: openings.draws_needed(each.surrogate, rows) for each in usable},
    )
