"""Repairs a segmentation's evaluation, in pixel accuracy and in mIoU.

Every image can lose further pixels, so each remedy runs on all images in turn, and a sample's gain
is a share of its pixels. The repair ends when the remedies have long lowered the accuracy no more.

The mIoU weighs a pixel by how rare its class is, so the point with the fewest right pixels need not
give the lowest mIoU. `lowest_miou` therefore goes on from those points with the pixels so weighted,
and then chooses one point for each image.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem, moves
from ...attacks.surrogates import Landscape
from ...core import Cost, Segmentation, beside, per_row
from ...reporting.segmentation import mean_iou
from .plan import Remedy
from .scheduler import Scheduler

_LEAST_GAIN = 0.001  # A turn pays if it lowers its images' mean pixel accuracy by so much.
_WEIGHTED_MOVES = (moves.PIXEL_WIDE, moves.PIXEL_POLISH, moves.PIXEL_FINISH)
_WEIGHTED_STEPS = 60

QUERIES_FOR_MIOU = len(_WEIGHTED_MOVES) * (_WEIGHTED_STEPS + 4)
"""`lowest_miou` takes about so many queries for each image."""


class PixelScheduler(Scheduler):
    """Gives each remedy's turn to all the images that still have a right pixel."""

    @cached_property
    def _latest_turns(self) -> np.ndarray:
        """This is the latest turn that each image has had."""
        return self._state.arrays.setdefault("turn", np.full(len(self._problem), -1))

    def _turn_size(self, survivors: np.ndarray) -> int:
        return len(survivors)

    def _owed_batch(self, survivors: np.ndarray) -> tuple[Remedy, np.ndarray, np.ndarray] | None:
        size = self._problem.model.batch_size or len(survivors)
        for remedy in self._first_pass:
            rows = survivors[self._tries(remedy)[survivors] == 0][:size]
            if len(rows):
                return remedy, rows, self._tries(remedy)[rows]
        return None

    def _next_turn(self, survivors: np.ndarray) -> tuple[Remedy, np.ndarray, np.ndarray]:
        size = self._problem.model.batch_size or len(survivors)
        state = self._state
        if (self._latest_turns[survivors] == state.turn).all():
            state.turn += 1
        remedy = self._turns[state.turn % len(self._turns)]
        rows = survivors[self._latest_turns[survivors] < state.turn][:size]
        return remedy, rows, self._tries(remedy)[rows]

    def _end_batch(self, remedy: Remedy, rows: np.ndarray, gain: float) -> None:
        state = self._state
        if remedy.is_first_pass or gain > _LEAST_GAIN * len(rows):
            state.spent_at_success = state.spent
        if not remedy.is_first_pass:
            self._latest_turns[rows] = state.turn
        state.batches += 1
        np.add.at(self._tries(remedy), rows, 1)
        self._after_batch()

    def _account(self, remedy: Remedy, gains: np.ndarray, seconds: float, cost: Cost) -> None:
        """Several remedies gain on one image, so each step keeps the pixels that it has won."""
        super()._account(remedy, gains, seconds, cost)
        steps = self._state.steps
        number = self._step_number(remedy)
        gain = self._problem.accuracy_of(torch.from_numpy(gains))
        steps[number] = replace(steps[number], gain=steps[number].gain + gain)

    def _note_progress(self, descent: object) -> None:
        """No image is about to break. The turns' gains show whether the accuracy still falls."""


def lowest_miou(landscape: Landscape, others: Sequence[Tensor], *, attacks: bool) -> Tensor:
    """Return a point for each image, which together give the lowest mIoU that we find.

    The landscape's problem holds the points with the lowest pixel accuracy, and keeps them. The
    result is no worse than those, or than any of the `others`. Unless it `attacks`, it only
    chooses among them.
    """
    problem = landscape.surrogate.problem
    judge = problem.make_judge()
    known = [(points, judge.pixel_counts(points)) for points in (problem.best.points, *others)]
    points, counts = min(known, key=lambda pair: mean_iou(*pair[1].sum(0)))
    counts = counts.copy()

    def with_better(candidates: Tensor, candidate_counts: np.ndarray) -> Tensor:
        is_better = beside(_switch_where_lower(counts, candidate_counts), points)
        return torch.where(per_row(is_better, points), candidates, points)

    for candidates, candidate_counts in known:
        points = with_better(candidates, candidate_counts)
    if not attacks:
        return points
    for move in _WEIGHTED_MOVES:
        weighted = _with_class_weights(problem, counts.sum(0), points)
        attack = moves.on_pixels(move, landscape.on(weighted), _WEIGHTED_STEPS)
        try:
            candidates = weighted.attempt(attack, weighted.all_rows).points
        finally:
            problem.model.charge(weighted.model.take_cost())
        points = with_better(candidates, judge.pixel_counts(candidates))
    return points


def _with_class_weights(problem: Problem, totals: np.ndarray, points: Tensor) -> Problem:
    """Return the problem at these points, with each right pixel weighted by its effect on the mIoU.

    A class's IoU is its right pixels over the union of its labelled and predicted ones.
    """
    labelled, right, predicted = totals
    unions = labelled + predicted - right
    criterion = problem.model.readout.criterion
    assert isinstance(criterion, Segmentation)
    model = problem.model.apart()
    weights = torch.from_numpy(1 / unions.clip(min=1)).float()
    model.readout = replace(model.readout, criterion=criterion.with_class_weights(weights))
    weighted = Problem(model, problem.threat, problem.goal, problem.seed)
    weighted.random = problem.random
    weighted.best.points = points
    return weighted


def _switch_where_lower(counts: np.ndarray, other_counts: np.ndarray) -> np.ndarray:
    """Give each image its other counts if that lowers the set's mIoU, and flag those images."""
    totals = counts.sum(0)
    is_switched = np.zeros(len(counts), bool)
    for image in range(len(counts)):
        other_totals = totals - counts[image] + other_counts[image]
        if mean_iou(*other_totals) < mean_iou(*totals):
            totals = other_totals
            counts[image] = other_counts[image]
            is_switched[image] = True
    return is_switched
