"""Records how far a repair has come. With the best points, that is all it takes to resume."""

from dataclasses import dataclass, field, replace

import numpy as np

from ...reporting import Evaluation, Step
from ...reporting.combine import leading_to


@dataclass
class State:
    """A repair's progress. The names of its fields and arrays are those in a stored repair.

    Attributes:
        baseline: The first attack's evaluation of each part of the samples so far.
        steps: The steps of the report, with their cost. Their gains come from `results`.
        tries: How often each remedy has attacked each sample, by the remedy's name.
        arrays: These are missing until the attacks begin. "surveyed" has the rows on which the
            model was diagnosed. The others have one entry for each sample:

            - "before": its robustness after the first attack, on fresh draws.
            - "miss": its lowest margin so far on the surrogate.
            - "rivals": its nearest wrong classes, and "leads" its lowest margin to each.
            - These three again for each supplement, as in "miss of supplement 1".
            - "gain": its largest fall in robustness, and "credit" the step that made it.
            - "first margin": its margin after the first descent, or NaN before that.
            - "improving": whether the latest long run on it was about to break it.
            - In a segmentation, "first points": its point after the first attack, and "turn": the
              latest turn that it has had.
        turn: Counts the turns that the remedies have taken.
        batches: Counts the batches that were attacked, and seeds the next one.
        spent: The queries so far.
        spent_at_success: The queries up to the latest success.
    """

    baseline: list[Evaluation] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    tries: dict[str, np.ndarray] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    turn: int = 0
    batches: int = 0
    spent: int = 0
    spent_at_success: int = 0

    def results(self, robust: np.ndarray) -> list[Step]:
        """Return the steps with their gains, given each sample's final robustness."""
        if not self.steps:
            return []
        gains = self.arrays["before"] - robust
        steps = []
        for number, step in enumerate(self.steps):
            gain = float(gains[self.arrays["credit"] == number].sum())
            steps.append(replace(step, gain=round(max(0.0, gain), 2)))
        return leading_to(float(robust.mean(dtype=float)), steps, len(robust))
