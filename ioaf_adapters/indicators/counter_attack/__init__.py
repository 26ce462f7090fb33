"""A short, strong attack on some of an evaluation's survivors, whose successes are proof."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...attacks import Change, Problem, Surrogate
from ...attacks.landscape import TRIAL_QUERIES, Landscape, plain_landscape, survey
from ...attacks.race import queries_per_row, race
from ...core import BestPoints, Threat, beside, is_safe_success
from ...reporting import Thresholds
from ...reporting.overstatement import CLEAR_GAIN
from ..budget import Budget
from ..rule import Evidence
from .schedule import Schedule

_SURVEYED, _SURVEY_QUERIES = 6, 10  # samples; and rows for each, apart from trials


@dataclass(frozen=True)
class Countered:
    """Some `rows` of a call, their best `points`, and the share of passes that each survives.

    `broken` flags those that beat the call's own. It is on the CPU, as `rows` is.
    """

    rows: Tensor
    points: Tensor
    robust: Tensor
    broken: Tensor


class CounterAttack:
    """One evaluation's. It holds nothing of the model from one call to the next."""

    def __init__(self, budget: Budget) -> None:
        self._schedule = Schedule(budget)
        self._changes: tuple[Change, ...] | None = None
        self._temperature, self.inset, self.has_gradients = 1.0, False, True

    def run(self, evidence: Evidence, threat: Threat, misleading: bool) -> Iterator[Countered]:
        """On one call. With `misleading` gradients, it tries other ones and a random search."""
        (survivors,), margins = evidence.outcome.unbroken.nonzero(), _margins(evidence)
        survivors = survivors[margins[survivors].argsort(kind="stable")]
        margins, schedule = margins[survivors], self._schedule
        schedule.begin_call(margins, evidence.outcome.clean_margin)
        draws = Thresholds.fresh_draws if evidence.random else 1
        while True:  # samples that break at once leave queries for further ones
            left, surveyed = schedule.rows, min(_SURVEYED, len(margins)) * (self._changes is None)
            each = queries_per_row(evidence.random, draws, self.has_gradients) + draws
            count = (left - _SURVEY_QUERIES * surveyed) // each
            if misleading and surveyed:  # the survey may show that the margins mislead too
                count = min(count, 2 * surveyed)
            is_squashed = any(change.kind == "logits" for change in self._changes or ())
            chosen = schedule.choose(margins, count, evenly=is_squashed)
            if not chosen.any():
                return
            problem = _problem(evidence, threat, rows := torch.from_numpy(survivors[chosen]))
            survivors, margins = survivors[~chosen], margins[~chosen]
            start, before = evidence.outcome.fix.points[rows], problem.best.robust.clone()
            try:
                with torch.no_grad():
                    landscape = self._landscape(problem, misleading, left)
                    left -= problem.model.queries + len(rows) * draws
                    attacked = race(landscape, misleading, left, one_lap=len(survivors) > 0)
                    robust = _confirmed(problem, start, before)
            finally:
                schedule.spend(problem.model.queries)
            found = rows, problem.best.points, robust, (robust < before).cpu()
            countered = Countered(*(each[attacked] for each in found))
            schedule.count(len(attacked), int(countered.broken.sum()))
            yield countered

    def _landscape(self, problem: Problem, misleading: bool, allowance: int) -> Landscape:
        if self._changes is not None:
            surrogate = Surrogate(problem, self._changes, self.inset)
            return Landscape(surrogate, self.has_gradients, self._temperature)
        found = plain_landscape(problem, _SURVEYED)
        if misleading or not found.has_gradients:
            trials = 0 if problem.random else min(_SURVEYED, allowance // (2 * TRIAL_QUERIES))
            found = survey(problem, misleading, problem.unbroken[: trials or _SURVEYED], trials > 1)
        self._changes, self.inset = found.surrogate.changes, found.surrogate.inset
        self.has_gradients, self._temperature = found.has_gradients, found.temperature
        return found


def _margins(evidence: Evidence) -> np.ndarray:
    """How far each sample is from breaking. A minimum-norm attack's failures say nothing of it."""
    outcome = evidence.outcome
    return outcome.clean_margin if evidence.recording.call.threat.minimal else outcome.margin


def _problem(evidence: Evidence, threat: Threat, rows: Tensor) -> Problem:
    """These rows of the call, on the model that decides success, from the call's best points."""
    outcome, judge = evidence.outcome, evidence.target or evidence.recording.call.model
    model = judge.differentiable().apart()
    model.noise = judge.noise
    problem = Problem(model, threat.select(rows), evidence.recording.goal.select(rows), 0)
    points = problem.threat.project(outcome.fix.points[rows])
    rank, predicted = beside(_margins(evidence), points)[rows], outcome.fix.predicted[rows]
    robust = beside(1 - outcome.broken_at_best, points)[rows]
    problem.best = BestPoints(points, rank.nan_to_num(math.inf), predicted, robust)
    problem.random = evidence.random
    return problem


def _confirmed(problem: Problem, start: Tensor, before: Tensor) -> Tensor:
    """`before`, less each gain that holds on passes that played no part in finding it; (rows,)."""
    robust, after = before.clone(), problem.best.robust
    if len(rows := (before - after >= CLEAR_GAIN).nonzero()[:, 0]):
        if problem.random:  # the user's point was chosen for its low margin, so it is drawn again
            gain = problem.verify(rows, start[rows]).robust - after[rows]
        else:
            scores = problem.model.scores(problem.best.points[rows])
            rank = problem.goal.select(rows).rank(scores)
            gain = is_safe_success(rank, scores, problem.model.noise).to(robust)
        robust[rows] = (before[rows] - gain * (gain >= CLEAR_GAIN)).clamp(min=0)
    return robust
