"""The counter-attack: a short, strong attack on some of the samples that survived the user's.

An indicator only suggests that an accuracy is too high. Each success here is proof of it. The
counter-attack runs after each call of the user's attack, within the evaluation's budget.
`survey.py` chooses its surrogates, `schedule.py` says how much to spend and on which survivors,
`rounds.py` which moves to play, and `threat.py` in which threat model. `survivors.py` holds the
samples, some of which wait for a later call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...attacks import Batch, Problem, Surrogate
from ...core import Cost, Judge, Model, Threat, on_host
from ..budget import QueryBudget
from . import in_batch, screening
from .rounds import play_rounds, queries_per_sample
from .schedule import CounterAttackSchedule
from .side_by_side import LEAST_PASSES, QUERIES_PER_EASY_SAMPLE
from .survey import Survey
from .survivors import CounteredCall, Survivors, Waiting, margins_of

_SURVEYED_SAMPLES = 6  # on which the surrogate is chosen
_SURVEY_QUERIES = 10  # for each of them, apart from trials
_SCREENING_PASSES = 2 * LEAST_PASSES
_MOST_WAITING = 32
_SCREENING_SHARE = 0.5  # of what is available


@dataclass(frozen=True)
class Countered:
    """An evaluation's `rows`, their best `points`, and the share of passes that each survives.

    `broken` flags the points that beat the attack's own. It is on the CPU, as `rows` is.
    `threat` is that of the rows, and `predicted` the classes of their points.
    """

    rows: Tensor
    points: Tensor
    robust: Tensor
    broken: Tensor
    threat: Threat
    predicted: Tensor

    def select(self, kept: Tensor) -> "Countered":
        """Return some of the rows, which are given by their positions or by a mask."""
        return Countered(
            self.rows[kept],
            self.points[kept],
            self.robust[kept],
            self.broken[kept],
            self.threat.select(kept),
            self.predicted[kept],
        )


class CounterAttack:
    """One evaluation's counter-attack. It surveys the model once, and uses that for every call.

    `steps` has the steps to the boundary of the latest call's survivors, by their rows in the
    evaluation, where we have ranked them by those (see `screening.py`).
    """

    def __init__(self, budget: QueryBudget) -> None:
        self._budget = budget
        self._schedule = CounterAttackSchedule(budget)
        self._waiting = Waiting()
        self._screens = False
        self.survey: Survey | None = None
        self.steps: dict[int, float] = {}

    def run(self, call: CounteredCall) -> Iterator[Countered]:
        """Attack some survivors of this call or of earlier ones, and yield each group's result."""
        return self._attack(call, self._begin_call(call), may_wait=True)

    def _attack(
        self, call: CounteredCall, rows: np.ndarray, *, may_wait: bool
    ) -> Iterator[Countered]:
        if self.survey is None and self._affordable_samples(call, len(rows)) > 0:
            self._survey(call, rows)
        survey = self.survey
        if survey is None:
            return
        if not self._screens:
            may_wait &= not survey.is_hindered and not call.evidence.random
            yield from self._attack_by_margins(survey, call, rows, may_wait=may_wait)
        else:
            yield from self._attack_after_screening(survey, call, rows)

    def _attack_by_margins(
        self, survey: Survey, call: CounteredCall, rows: np.ndarray, *, may_wait: bool
    ) -> Iterator[Countered]:
        """Attack the lowest margins among these rows and the waiting samples, or let them wait."""
        schedule = self._schedule
        waiting = self._waiting
        margins = margins_of(call.evidence)[rows]
        schedule.note_margins(margins)
        waiting.begin_call(call)
        margins = np.concatenate([waiting.margins, margins])
        schedule.share_out_passes(self._least_passes(call))
        if may_wait and not self._affordable_samples(call, len(margins)):
            waiting.add(call, rows, most=min(call.batch_size, _MOST_WAITING))
            return
        order = margins.argsort(kind="stable")
        for chosen, others_wait in self._groups(call, margins[order]):
            survivors = waiting.with_rows(call, rows, order[chosen])
            countered = self._attack_group(survey, call, survivors, None, others_wait=others_wait)
            if countered is None:
                break
            yield countered
        waiting.clear()

    def _attack_after_screening(
        self, survey: Survey, call: CounteredCall, rows: np.ndarray
    ) -> Iterator[Countered]:
        """Screen some of these rows, and attack those that this leaves closest to breaking."""
        self._schedule.expect_success()
        self._schedule.share_out_passes(self._least_passes(call) + _SCREENING_PASSES)
        rows = self._rows_to_screen(survey, call, rows)
        if not len(rows):
            return
        survivors = call.survivors(rows)
        with self._charged(survivors.problem(call.evidence)) as problem:
            progress = screening.screen(survey.landscapes_on(problem)[0], problem)
            screened = _confirmed(problem, survivors)
        self.steps = dict(zip(survivors.rows.tolist(), progress.steps.tolist(), strict=True))
        yield screened.select(screened.broken)  # The others have not had a real attack yet.

        closest_first = progress.steps.argsort(stable=True)
        left = closest_first[~screened.broken[closest_first]]
        steps = on_host(progress.steps[left])
        self._schedule.note_margins(steps)
        for chosen, others_wait in self._groups(call, steps):
            group = survivors.select(on_host(left[chosen]))
            countered = self._attack_group(
                survey, call, group, progress.select(left[chosen]), others_wait=others_wait
            )
            if countered is None:
                break
            yield countered

    def _groups(
        self, call: CounteredCall, margins: np.ndarray
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield the positions to attack next among ascending margins, and whether others are left.

        Samples that break at once leave queries for a further group, and earn it passes.
        """
        left = np.arange(len(margins))
        while True:
            count = self._affordable_samples(call, len(left))
            is_chosen = self._schedule.choose(margins[left], count)
            if not is_chosen.any():
                return
            yield left[is_chosen], not is_chosen.all()
            left = left[~is_chosen]
            if self._schedule.is_easy:
                self._schedule.share_out_passes(self._least_passes(call))

    def _attack_group(
        self,
        survey: Survey,
        call: CounteredCall,
        survivors: Survivors,
        progress: screening.Progress | None,
        *,
        others_wait: bool,
    ) -> Countered | None:
        """Play the rounds on these survivors, and return None if that reached none of them."""
        schedule = self._schedule
        with self._charged(survivors.problem(call.evidence)) as problem:
            allowance = schedule.available - Cost(len(survivors), passes=1) * problem.draws
            landscapes = survey.landscapes_on(problem)
            scores = None
            if landscapes[0].has_gradients and not problem.random:
                scores = _scores_at_best(landscapes[0].surrogate)
                has_waited = survivors.rows.min() < call.first_row
                if has_waited and not survivors.are_scored_alike(scores, problem.model.noise):
                    self._waiting.forbid()
                    return None
            attacked = play_rounds(
                landscapes,
                progress,
                scores,
                allowance - problem.model.cost,
                misleading=call.misleading,
                others_wait=others_wait,
            )
            countered = _confirmed(problem, survivors).select(attacked)
        if not len(attacked):
            return None
        schedule.note_results(len(attacked), int(countered.broken.sum()))
        return countered

    def run_in_batch(self, call: CounteredCall, *, has_gradients: bool) -> Iterator[Countered]:
        """Do what `run` does, on a model whose rows depend on their batch.

        Where we cannot descend on the call's whole batch, we attack some survivors apart from it.
        Either way, only the examples that hold in that batch count.
        """
        schedule = self._schedule
        samples = len(call.threat.clean)
        rows = torch.from_numpy(self._begin_call(call))
        schedule.expect_success()
        checking = Cost(samples, passes=1) * in_batch.CHECKS
        if not len(rows) or call.evidence.random or not schedule.available.covers(checking * 2):
            return
        problem = call.survivors(np.arange(samples)).problem(call.evidence)
        problem.mixes_rows = True
        attacked = None
        if has_gradients:
            with self._charged(problem):
                attacked = in_batch.descend_on_batch(problem, schedule.available - checking)
        if attacked is None:
            schedule.reserve(checking)
            groups = list(self._attack(call, on_host(rows), may_wait=False))
            schedule.reserve(Cost())
            rows = torch.cat([rows[:0], *(group.rows - call.first_row for group in groups)])
            attacked = problem.best.points.clone()
            for group in groups:
                attacked[group.rows - call.first_row] = group.points
        with self._charged(problem):
            held = in_batch.examples_that_hold(problem, attacked)
        robust = 1 - held.counts[rows].float()
        schedule.note_results(len(rows), int(held.counts.sum()))
        is_example = held.is_example.cpu()[rows]
        threat = problem.threat.select(rows)
        yield Countered(
            call.first_row + rows,
            held.points[rows],
            robust,
            is_example,
            threat,
            held.predicted[rows],
        )

    def _begin_call(self, call: CounteredCall) -> np.ndarray:
        """Return the call's survivors, those with the lowest margins first."""
        outcome = call.evidence.outcome
        (rows,) = outcome.unbroken.nonzero()
        margins = margins_of(call.evidence)[rows]
        self._schedule.begin_call(margins, outcome.clean_margin)
        self.steps = {}
        return rows[margins.argsort(kind="stable")]

    @contextmanager
    def _charged(self, problem: Problem) -> Iterator[Problem]:
        """Open a block for queries on the problem, which are charged even if it raises."""
        try:
            with Model.without_gradients():
                yield problem
        finally:
            self._schedule.spend(problem.model.take_cost())

    def _queries_per_sample(self, call: CounteredCall) -> int:
        """Return what it takes to attack one sample, and to confirm the result."""
        is_random = call.evidence.random
        draws = Judge.draws_for(is_random=is_random)
        return draws + queries_per_sample(
            draws,
            is_random=is_random,
            has_gradients=self.survey is None or self.survey.strongest.has_gradients,
            is_easy=self._schedule.is_easy,
        )

    def _least_passes(self, call: CounteredCall) -> int:
        """Return the passes of the shortest attack. Only descents can run side by side."""
        lacks_gradients = self.survey is not None and not self.survey.strongest.has_gradients
        if call.evidence.random or lacks_gradients:
            return self._queries_per_sample(call)
        return LEAST_PASSES

    def _affordable_samples(self, call: CounteredCall, survivors: int) -> int:
        available = self._schedule.available
        per_sample = self._queries_per_sample(call)
        if self.survey is None:
            surveying = _SURVEY_QUERIES * min(_SURVEYED_SAMPLES, survivors)
            return min(survivors, (available.queries - surveying) // per_sample)
        if available.passes < LEAST_PASSES:
            return 0
        rows_in_passes = available.passes * call.batch_size
        by_passes = max(1, rows_in_passes // min(per_sample, QUERIES_PER_EASY_SAMPLE))
        return min(survivors, available.queries // per_sample, by_passes)

    def _survey(self, call: CounteredCall, rows: np.ndarray) -> None:
        """Survey the model on survivors at ever wider gaps. The first are the closest."""
        count = min(_SURVEYED_SAMPLES, self._affordable_samples(call, len(rows)))
        numbers = np.arange(count)
        positions = (len(rows) ** (numbers / count)).astype(int) - 1
        survivors = call.survivors(rows[np.maximum(positions, numbers)])
        passes = (self._budget.raised_limit - self._budget.spent).passes
        queries = min(self._schedule.available.queries, passes * count)
        with self._charged(survivors.problem(call.evidence)) as problem:
            self.survey = Survey.of(problem, queries, misleading=call.misleading)
        self._budget.is_raised |= self.survey.is_hindered
        # Where few passes are left, they go to the attack itself. This holds for all later calls
        # too, since the report ranks an evaluation's survivors in only one way.
        can_screen = self._budget.left.passes >= _SCREENING_PASSES + LEAST_PASSES
        self._screens = can_screen and not self.survey.trusts_margins

    def _rows_to_screen(self, survey: Survey, call: CounteredCall, rows: np.ndarray) -> np.ndarray:
        """Return as many survivors as we can screen. They are spread evenly over all."""
        if self._affordable_samples(call, len(rows)) < 1:
            return rows[:0]
        problem = call.survivors(rows[:1]).problem(call.evidence)
        per_sample = screening.queries_per_sample(survey.landscapes_on(problem)[0].surrogate)
        available = self._schedule.available
        if available.passes < min(per_sample, _SCREENING_PASSES):
            return rows[:0]
        allowance = available * _SCREENING_SHARE
        batches = max(1, allowance.passes // per_sample)
        count = min(allowance.queries // per_sample, batches * call.batch_size, len(rows))
        return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]


def _scores_at_best(surrogate: Surrogate) -> Tensor:
    """Return the scores that a loss is taken on, for each best point of the problem."""
    problem = surrogate.problem
    points = problem.best.points

    def of_batch(batch: Batch) -> Tensor:
        return surrogate.on(batch)(points[batch.rows].to(batch.threat.clean))[0]

    scores = torch.cat(problem.in_batches(of_batch, problem.model.padded(problem.all_rows)))
    return scores[: len(problem)].to(points.device)


def _confirmed(problem: Problem, survivors: Survivors) -> Countered:
    """Return what an attack on these survivors has gained, as far as further passes hold."""
    start = survivors.best
    robust = problem.make_judge().confirm_gains(problem.best, start.points, start.robust)
    broken = (robust < start.robust).cpu()
    rows = torch.from_numpy(survivors.rows)
    best = problem.best
    return Countered(rows, best.points, robust, broken, survivors.threat, best.predicted)
