"""A short, strong attack on some of an evaluation's survivors, whose successes are proof."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem, Surrogate, openings
from ...attacks.landscape import TRIAL_QUERIES, TRIAL_STEPS, Landscape, plain_landscape, survey
from ...attacks.race import queries_per_row, race
from ...attacks.tracing import Obstacle
from ...core import BestPoints, Threat, beside, is_safe_success
from ...reporting import Thresholds
from ...reporting.overstatement import CLEAR_GAIN
from ..budget import Budget
from ..rule import Evidence
from .schedule import Schedule

_SURVEYED, _SURVEY_QUERIES = 6, 10  # samples; and rows for each, apart from trials
_COMPARED = 3  # samples, on which we look for a reversed gradient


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
        self._surrogate_of: Callable[[Problem], Surrogate] | None = None
        self._temperature, self._softens, self._rescores = 1.0, False, False
        self.inset, self.has_gradients = False, True
        self.obstacles: list[Obstacle] = []  # that its surrogate gets past

    def run(self, evidence: Evidence, threat: Threat, misleading: bool) -> Iterator[Countered]:
        """On one call. With `misleading` gradients, it tries other ones and a random search."""
        (survivors,), margins = evidence.outcome.unbroken.nonzero(), _margins(evidence)
        survivors = survivors[margins[survivors].argsort(kind="stable")]
        margins, schedule = margins[survivors], self._schedule
        schedule.begin_call(margins, evidence.outcome.clean_margin)
        draws = Thresholds.fresh_draws if evidence.random else 1
        while True:  # samples that break at once leave queries for further ones
            left, surveyed = schedule.rows, min(_SURVEYED, len(margins)) * (not self._surrogate_of)
            each = queries_per_row(evidence.random, draws, self.has_gradients) + draws
            count = (left - _SURVEY_QUERIES * surveyed) // each
            if misleading and surveyed:  # the survey may show that the margins mislead too
                count = min(count, 2 * surveyed)
            chosen = schedule.choose(margins, count, evenly=self._rescores)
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
        if self._surrogate_of:
            known = self.has_gradients, self._temperature, self._softens
            return Landscape(self._surrogate_of(problem), *known)
        found, rows = plain_landscape(problem, _SURVEYED), problem.unbroken[:_SURVEYED]
        misleading = misleading or openings.is_reversed(found.surrogate, rows[:_COMPARED])
        if misleading or not found.has_gradients:
            trials = 0 if problem.random else min(_SURVEYED, allowance // (2 * TRIAL_QUERIES))
            found = survey(problem, misleading, rows[: trials or _SURVEYED], trials > 1)
            found = _opened(found, rows, allowance // 2 - problem.model.queries)
        found = found if problem.random else openings.softened(found)
        chosen, self._softens = found.surrogate, found.softens
        self._surrogate_of = partial(
            Surrogate, changes=chosen.changes, inset=chosen.inset, opening=chosen.opening
        )
        self.has_gradients, self._temperature = found.has_gradients, found.temperature
        self.inset, self._rescores = chosen.inset, chosen.rescores
        self.obstacles = openings.obstacles_in(problem) if chosen.opening else []
        return found


def _opened(landscape: Landscape, rows: Tensor, allowance: int) -> Landscape:
    """The strongest way into the model, by as long a trial as so many queries allow."""
    others, draws = openings.candidates(landscape, rows), landscape.surrogate.problem.draws
    steps = allowance // ((len(others) + 1) * len(rows)) - draws - _SURVEY_QUERIES // 2
    if steps < 1 and landscape.surrogate.changes and landscape.has_gradients:
        return landscape
    return openings.strongest(landscape, others, rows, min(max(steps, 0), TRIAL_STEPS), 1)[0]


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
    points = problem.threat.rounded(problem.threat.project(outcome.fix.points[rows]))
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
            scores = problem.model_of(rows).scores(problem.best.points[rows])
            rank = problem.goal.select(rows).rank(scores)
            gain = is_safe_success(rank, scores, problem.model.noise).to(robust)
        robust[rows] = (before[rows] - gain * (gain >= CLEAR_GAIN)).clamp(min=0)
    return robust
