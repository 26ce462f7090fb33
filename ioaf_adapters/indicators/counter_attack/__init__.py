"""The counter-attack: a short, strong attack on some of the samples that survived the user's.

An indicator only suggests that an accuracy is too high. Each success here is proof of it. The
counter-attack runs after each call of the user's attack, within the evaluation's budget of queries.
`survey.py` chooses its surrogates, `schedule.py` says how much to spend and on which survivors,
`rounds.py` which moves to play, and `threat.py` in which threat model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem
from ...core import BestPoints, Cost, Goal, Judge, Model, Threat, beside, on_host, row_numbers
from ..budget import QueryBudget
from ..rule import Evidence
from . import in_batch, screening
from .rounds import play_rounds, queries_per_sample
from .schedule import CounterAttackSchedule
from .side_by_side import LEAST_PASSES
from .survey import Survey

_SURVEYED_SAMPLES = 6  # on which the surrogate is chosen
_SURVEY_QUERIES = 10  # for each of them, apart from trials
_SURVEY_PASSES = 1600  # over them, for trials
_SCREENING_SHARE = 0.5  # of what is available


@dataclass(frozen=True)
class Countered:
    """Some `rows` of a call, their best `points`, and the share of passes that each survives.

    `broken` flags the points that beat the call's own. It is on the CPU, as `rows` is.
    """

    rows: Tensor
    points: Tensor
    robust: Tensor
    broken: Tensor

    def select(self, kept: Tensor) -> "Countered":
        """Return some of the rows, which are given by their positions or by a mask."""
        return Countered(self.rows[kept], self.points[kept], self.robust[kept], self.broken[kept])


class CounterAttack:
    """One evaluation's counter-attack. It surveys the model once, and uses that for every call.

    `steps` has the steps to the boundary of the latest call's survivors, by their rows, where we
    have ranked them by those (see `screening.py`).
    """

    def __init__(self, budget: QueryBudget) -> None:
        self._budget = budget
        self._schedule = CounterAttackSchedule(budget)
        self.survey: Survey | None = None
        self.steps: dict[int, float] = {}

    def run(self, evidence: Evidence, threat: Threat, *, misleading: bool) -> Iterator[Countered]:
        """Attack some survivors of one call, and yield the result for each group of them.

        If the model's gradients are `misleading`, it looks for others and adds a random search.
        """
        return self._attack(evidence, threat, self._begin_call(evidence), misleading=misleading)

    def _attack(
        self, evidence: Evidence, threat: Threat, survivors: np.ndarray, *, misleading: bool
    ) -> Iterator[Countered]:
        if self.survey is None and self._affordable_samples(evidence, len(survivors)) > 0:
            self._survey(evidence, threat, survivors, misleading=misleading)
        survey = self.survey
        if survey is None:
            return
        attack_closest = partial(self._attack_closest, survey, evidence, threat, misleading)
        if not survey.trusts_margins:
            self._schedule.expect_success()
        self._schedule.share_out_passes()
        if survey.trusts_margins:
            yield from attack_closest(torch.from_numpy(survivors), progress=None)
            return

        rows = self._rows_to_screen(survey, evidence, threat, survivors)
        if not len(rows):
            return
        with self._charged(_problem(evidence, threat, rows)) as problem:
            start = problem.best.select(problem.all_rows)
            progress = screening.screen(survey.landscapes_on(problem)[0], problem)
            screened = _confirmed(problem, start, rows)
        self.steps = dict(zip(rows.tolist(), progress.steps.tolist(), strict=True))
        yield screened.select(screened.broken)  # The others have not had a real attack yet.
        closest_first = progress.steps.argsort(stable=True)
        left = closest_first[~screened.broken[closest_first]]
        yield from attack_closest(rows[left], progress.select(left))

    def _attack_closest(
        self,
        survey: Survey,
        evidence: Evidence,
        threat: Threat,
        misleading: bool,
        survivors: Tensor,
        progress: screening.Progress | None,
    ) -> Iterator[Countered]:
        """Play the rounds on groups of these survivors, which come closest first.

        `progress` is that of their screening, if they had one.
        """
        schedule = self._schedule
        margins = on_host(progress.steps) if progress else _margins(evidence)[on_host(survivors)]
        schedule.rank(margins)
        waiting = np.arange(len(survivors))
        while True:  # Samples that break at once leave queries for further ones.
            count = self._affordable_samples(evidence, len(waiting))
            is_chosen = schedule.choose(margins[waiting], count)
            if not is_chosen.any():
                return
            chosen = torch.from_numpy(waiting[is_chosen])
            waiting = waiting[~is_chosen]
            with self._charged(_problem(evidence, threat, survivors[chosen])) as problem:
                start = problem.best.select(problem.all_rows)
                confirming = Cost(len(chosen), passes=1) * problem.draws
                attacked = play_rounds(
                    survey.landscapes_on(problem),
                    progress.select(chosen) if progress else None,
                    schedule.available - confirming,
                    misleading=misleading,
                    others_wait=len(waiting) > 0,
                )
                countered = _confirmed(problem, start, survivors[chosen]).select(attacked)
            if not len(attacked):
                return
            schedule.count(len(countered.rows), int(countered.broken.sum()))
            yield countered

    def run_in_batch(
        self, evidence: Evidence, threat: Threat, *, has_gradients: bool
    ) -> Iterator[Countered]:
        """Do what `run` does, on a model whose rows depend on their batch.

        Where we cannot descend on the call's whole batch, we attack some survivors apart from it.
        Either way, only the examples that hold in that batch count.
        """
        schedule = self._schedule
        rows = torch.from_numpy(self._begin_call(evidence))
        schedule.expect_success()
        checking = Cost(len(threat.clean), passes=1) * in_batch.CHECKS
        if not len(rows) or evidence.random or not schedule.available.covers(checking * 2):
            return
        problem = _problem(evidence, threat, row_numbers(len(threat.clean)))
        problem.mixes_rows = True
        attacked = None
        if has_gradients:
            with self._charged(problem):
                attacked = in_batch.descend_on_batch(problem, schedule.available - checking)
        if attacked is None:
            schedule.reserve(checking)
            groups = list(self._attack(evidence, threat, on_host(rows), misleading=False))
            schedule.reserve(Cost())
            rows = torch.cat([rows[:0], *(group.rows for group in groups)])
            attacked = problem.best.points.clone()
            for group in groups:
                attacked[group.rows] = group.points
        with self._charged(problem):
            held = in_batch.examples_that_hold(problem, attacked)
        robust = 1 - held.counts[rows].float()
        schedule.count(len(rows), int(held.counts.sum()))
        yield Countered(rows, held.points[rows], robust, held.is_example.cpu()[rows])

    def _begin_call(self, evidence: Evidence) -> np.ndarray:
        """Return the call's survivors, those with the lowest margins first."""
        (survivors,) = evidence.outcome.unbroken.nonzero()
        margins = _margins(evidence)[survivors]
        self._schedule.begin_call(margins, evidence.outcome.clean_margin)
        self.steps = {}
        return survivors[margins.argsort(kind="stable")]

    @contextmanager
    def _charged(self, problem: Problem) -> Iterator[Problem]:
        """Open a block for queries on the problem, which are charged even if it raises."""
        try:
            with Model.without_gradients():
                yield problem
        finally:
            self._schedule.spend(problem.model.take_cost())

    def _affordable_samples(self, evidence: Evidence, survivors: int) -> int:
        survey = self.survey
        available = self._schedule.available
        queries = available.queries
        if survey is None:
            queries -= _SURVEY_QUERIES * min(_SURVEYED_SAMPLES, survivors)
        elif available.passes < LEAST_PASSES:
            return 0
        draws = Judge.draws_for(is_random=evidence.random)
        per_sample = draws + queries_per_sample(
            draws,
            is_random=evidence.random,
            has_gradients=survey is None or survey.strongest.has_gradients,
            is_easy=self._schedule.is_easy,
        )
        count = min(survivors, queries // per_sample)
        if survey is None:
            return count
        return min(count, max(1, _rows_in(available.passes, evidence) // per_sample))

    def _survey(
        self, evidence: Evidence, threat: Threat, survivors: np.ndarray, *, misleading: bool
    ) -> None:
        """Survey the model on survivors at ever wider gaps. The first are the closest."""
        count = min(_SURVEYED_SAMPLES, self._affordable_samples(evidence, len(survivors)))
        numbers = np.arange(count)
        positions = (len(survivors) ** (numbers / count)).astype(int) - 1
        rows = survivors[np.maximum(positions, numbers)]
        queries = min(self._schedule.available.queries, _SURVEY_PASSES * count)
        with self._charged(_problem(evidence, threat, torch.from_numpy(rows))) as problem:
            self.survey = Survey.of(problem, queries, misleading=misleading)
        self._budget.is_raised |= self.survey.is_hindered

    def _rows_to_screen(
        self, survey: Survey, evidence: Evidence, threat: Threat, survivors: np.ndarray
    ) -> Tensor:
        """Return as many survivors as we can screen. They are spread evenly over all."""
        if self._affordable_samples(evidence, len(survivors)) < 1:
            return row_numbers(0)
        problem = _problem(evidence, threat, row_numbers(1))
        per_sample = screening.queries_per_sample(survey.landscapes_on(problem)[0].surrogate)
        allowance = self._schedule.available * _SCREENING_SHARE
        batches = max(1, allowance.passes // per_sample)
        count = min(allowance.queries // per_sample, _rows_in(batches, evidence), len(survivors))
        return torch.from_numpy(
            survivors[(2 * np.arange(count) + 1) * len(survivors) // (2 * count)]
        )


def _rows_in(passes: int, evidence: Evidence) -> int:
    """Return how many rows fit into so many passes over the model that decides success."""
    call = evidence.recording.call
    batch_size = (evidence.target or call.model).batch_size or len(call.threat.clean)
    return passes * batch_size


def _confirmed(problem: Problem, start: BestPoints, rows: Tensor) -> Countered:
    """Return what an attack on these rows of the call has gained, as far as further passes hold."""
    robust = problem.make_judge().confirm_gains(problem.best, start.points, start.robust)
    return Countered(rows, problem.best.points, robust, broken=(robust < start.robust).cpu())


def _margins(evidence: Evidence) -> np.ndarray:
    """Return how far each sample is from breaking."""
    if evidence.recording.call.threat.minimal:  # A minimum-norm attack's failures do not show it.
        return evidence.outcome.clean_margin
    return evidence.outcome.margin


def _problem(evidence: Evidence, threat: Threat, rows: Tensor) -> Problem:
    """Return these rows of the call, on the model that decides success, at their best points."""
    outcome = evidence.outcome
    deciding_model = evidence.target or evidence.recording.call.model
    model = deciding_model.differentiable().apart()
    model.noise = deciding_model.noise
    problem = Problem(model, threat.select(rows), evidence.recording.goal.select(rows), seed=0)
    points = problem.threat.rounded(problem.threat.project(outcome.fix.points[rows]))
    rank = beside(_margins(evidence), points)[rows].nan_to_num(math.inf)
    robust = beside(1 - outcome.broken_at_best, points)[rows]
    problem.best = BestPoints(points, rank, outcome.fix.predicted[rows], robust)
    problem.random = evidence.random
    if evidence.target is None:
        problem.classes = Goal.class_count(outcome.returned_scores)
    return problem
