"""The counter-attack on a segmentation, which lowers the pixel accuracy of some images further.

No image is closer to breaking than another, so there is nothing to rank. We take images that are
spread evenly over the call, and go on from their best points. The first calls get what the budget
has. Later ones get an attack whenever the budget has grown enough for one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem, moves
from ...core import Cost, Model
from ..budget import QueryBudget
from .survey import Survey
from .survivors import CounteredCall

_STEPS = 30
_LEAST_FIRST_STEPS = 10  # The first call is attacked even if only so few steps are left.
_SURVEYED_IMAGES = 2
_SURVEY_QUERIES = 60
_CLOSING_PASSES = 3  # for each draw: to verify a point, to score it afresh, and to count its pixels


@dataclass(frozen=True)
class CounteredImages:
    """An evaluation's `rows`, their best `points`, and the pixel `counts` of those."""

    rows: Tensor
    points: Tensor
    counts: np.ndarray


class PixelCounterAttack:
    """One evaluation's counter-attack. It surveys the model once, and uses that for every call."""

    def __init__(self, budget: QueryBudget) -> None:
        self._budget = budget
        self._has_begun = False
        self.survey: Survey | None = None

    def run(self, call: CounteredCall) -> Iterator[CounteredImages]:
        """Attack some images of this call, and yield their result if the budget allowed that."""
        (rows,) = call.evidence.outcome.unbroken.nonzero()
        if not len(rows):
            return
        if self.survey is None:
            self._survey(call, rows[:_SURVEYED_IMAGES])
        assert self.survey is not None
        problem = call.survivors(rows).problem(call.evidence)
        left = self._budget.left
        closing = _CLOSING_PASSES * problem.draws + 1
        strongest = self.survey.landscapes_on(problem)[0]
        passes_per_step = moves.on_pixels(moves.PIXEL_POLISH, strongest, steps=1).queries
        steps = min(_STEPS, (min(left.passes, left.queries) - closing) // passes_per_step)
        if steps < (_STEPS if self._has_begun else _LEAST_FIRST_STEPS):
            return
        self._has_begun = True

        cost = steps * passes_per_step + closing
        count = min(len(rows), left.queries // cost, left.passes // cost * call.batch_size)
        chosen = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
        problem = call.survivors(chosen).problem(call.evidence)
        try:
            counts = self._attack(self.survey, problem, steps)
        finally:
            self._budget.spent += problem.model.take_cost()
        yield CounteredImages(
            call.first_row + torch.from_numpy(chosen), problem.best.points, counts
        )

    def _attack(self, survey: Survey, problem: Problem, steps: int) -> np.ndarray:
        with Model.without_gradients():
            strongest = survey.landscapes_on(problem)[0]
            problem.attack(moves.on_pixels(moves.PIXEL_POLISH, strongest, steps))
            return problem.make_judge().pixel_counts(problem.best.points)

    def _survey(self, call: CounteredCall, rows: np.ndarray) -> None:
        problem = call.survivors(rows).problem(call.evidence)
        try:
            with Model.without_gradients():
                self.survey = Survey.of(problem, _SURVEY_QUERIES, misleading=call.misleading)
        finally:
            self._budget.spent += problem.model.take_cost()
        is_short_of_passes = not self._budget.left.covers(Cost(_STEPS, _STEPS))
        self._budget.is_raised |= self.survey.is_hindered or is_short_of_passes
