"""How far a repair has come. With the problem's best points, it is all that a resumed one needs."""

from dataclasses import dataclass, field, replace

import numpy as np

from ...reporting import Evaluation, Step
from ...reporting.combine import leading_to


@dataclass
class State:
    """Its arrays have one entry for each sample, or are empty until the attacks begin."""

    baseline: list[Evaluation] = field(default_factory=list)  # of each part of the samples so far
    steps: list[Step] = field(default_factory=list)  # with their cost; gains come from `credit`
    tries: dict[str, np.ndarray] = field(default_factory=dict)  # by the move's name
    # `surveyed` are the rows of the diagnosis, and `before` the baseline's shares on fresh draws.
    # `miss` is the lowest margin so far, `rivals` the nearest wrong classes, `leads` the lowest
    # margin to each, `credit` the step that made the largest `gain`, and `improving` whether the
    # latest long run still made progress.
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    turn: int = 0  # among the moves
    batches: int = 0
    spent: int = 0  # queries
    spent_at_success: int = 0

    def results(self, robust: np.ndarray) -> list[Step]:
        """The steps, with gains by each sample's final share of passes, shape (n,)."""
        if not self.steps:
            return []
        gains, credit = self.arrays["before"] - robust, self.arrays["credit"]
        steps = [
            replace(step, gain=round(max(0.0, float(gains[credit == number].sum())), 2))
            for number, step in enumerate(self.steps)
        ]
        return leading_to(float(robust.mean(dtype=float)), steps, len(robust))
