"""The counter-attack: a short, strong attack on some of the samples that survived the user's.

An indicator only suggests that an accuracy is too high. Each success here is proof of it. The
counter-attack runs after each call of the user's attack, within the evaluation's budget of queries.
`schedule.py` says how much to spend and on which survivors, `rounds.py` which moves to play, and
`threat.py` in which threat model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...attacks import LayerChange, Problem, Surrogate
from ...attacks.surrogate import InlineMethod
from ...attacks.surrogates import Effort, Landscape, choose_surrogates, obstacles_in
from ...attacks.tracing import Obstacle
from ...core import BestPoints, Judge, Model, Threat, beside
from ..budget import QueryBudget
from ..rule import Evidence
from .rounds import play_rounds, queries_per_cycle
from .schedule import CounterAttackSchedule

_SURVEYED_SAMPLES = 6  # on which the surrogate is chosen
_SURVEY_QUERIES = 10  # for each of them, apart from trials


@dataclass(frozen=True)
class Countered:
    """Some `rows` of a call, their best `points`, and the share of passes that each survives.

    `broken` flags the points that beat the call's own. It is on the CPU, as `rows` is.
    """

    rows: Tensor
    points: Tensor
    robust: Tensor
    broken: Tensor


@dataclass(frozen=True)
class _ChosenSurrogate:
    """A `Landscape` without its problem, so that it does not keep the user's model alive."""

    changes: tuple[LayerChange, ...]
    inline: InlineMethod | None
    inset: bool
    rescores: bool
    has_gradients: bool
    temperature: float
    softens: bool

    @classmethod
    def of(cls, landscape: Landscape) -> "_ChosenSurrogate":
        surrogate = landscape.surrogate
        return cls(
            changes=surrogate.changes,
            inline=surrogate.inline,
            inset=surrogate.inset,
            rescores=surrogate.rescores,
            has_gradients=landscape.has_gradients,
            temperature=landscape.temperature,
            softens=landscape.softens,
        )

    def on(self, problem: Problem) -> Landscape:
        surrogate = Surrogate(problem, self.changes, self.inline, inset=self.inset)
        return Landscape(surrogate, self.has_gradients, self.temperature, self.softens)


class CounterAttack:
    """One evaluation's counter-attack. It chooses a surrogate once, and uses it for every call."""

    def __init__(self, budget: QueryBudget) -> None:
        self._schedule = CounterAttackSchedule(budget)
        self._chosen: _ChosenSurrogate | None = None
        self.obstacles: list[Obstacle] = []  # that its surrogate gets past

    @property
    def inset(self) -> bool:
        """Whether it found a clamp, and so takes its gradients just inside the box."""
        return self._chosen is not None and self._chosen.inset

    @property
    def has_gradients(self) -> bool:
        """False if it has looked for a gradient and found none."""
        return self._chosen is None or self._chosen.has_gradients

    def run(self, evidence: Evidence, threat: Threat, *, misleading: bool) -> Iterator[Countered]:
        """Attack some survivors of one call, and yield the result for each group of them.

        If the model's gradients are `misleading`, it looks for others and adds a random search.
        """
        schedule = self._schedule
        (survivors,) = evidence.outcome.unbroken.nonzero()
        margins = _margins(evidence)
        survivors = survivors[margins[survivors].argsort(kind="stable")]
        schedule.begin_call(margins[survivors], evidence.outcome.clean_margin)
        while True:  # Samples that break at once leave queries for further ones.
            queries = schedule.available_queries
            count = self._affordable_samples(evidence, queries, len(survivors), misleading)
            # Margins behind a squash or a vote do not tell which samples are close to breaking.
            margins_mislead = self._chosen is not None and self._chosen.rescores
            is_chosen = schedule.choose(margins[survivors], count, evenly=margins_mislead)
            if not is_chosen.any():
                return
            rows = torch.from_numpy(survivors[is_chosen])
            survivors = survivors[~is_chosen]
            countered = self._attack(
                evidence, threat, rows, queries, misleading=misleading, is_last=not len(survivors)
            )
            schedule.count(len(countered.rows), int(countered.broken.sum()))
            yield countered

    def _affordable_samples(
        self, evidence: Evidence, queries: int, survivors: int, misleading: bool
    ) -> int:
        draws = Judge.draws_for(is_random=evidence.random)
        per_sample = draws + queries_per_cycle(
            draws, is_random=evidence.random, has_gradients=self.has_gradients
        )
        surveyed = 0 if self._chosen else min(_SURVEYED_SAMPLES, survivors)
        count = (queries - _SURVEY_QUERIES * surveyed) // per_sample
        if misleading and surveyed:  # The surrogate may show that the margins mislead too.
            count = min(count, 2 * surveyed)
        return count

    def _attack(
        self,
        evidence: Evidence,
        threat: Threat,
        rows: Tensor,
        queries: int,
        *,
        misleading: bool,
        is_last: bool,
    ) -> Countered:
        """Attack these rows of the call. Only the last group gets more than one cycle of rounds."""
        problem = _problem(evidence, threat, rows)
        start = evidence.outcome.fix.points[rows]
        robust_before = problem.best.robust.clone()
        try:
            with Model.without_gradients():
                landscape = self._landscape(problem, queries, misleading)
                confirming_queries = len(rows) * problem.draws
                queries -= problem.model.queries + confirming_queries
                attacked = play_rounds(
                    landscape, queries, misleading=misleading, one_cycle=not is_last
                )
                robust = problem.make_judge().confirm_gains(problem.best, start, robust_before)
        finally:
            self._schedule.spend(problem.model.queries)
        broken = (robust < robust_before).cpu()
        points = problem.best.points
        return Countered(rows[attacked], points[attacked], robust[attacked], broken[attacked])

    def _landscape(self, problem: Problem, queries: int, misleading: bool) -> Landscape:
        """Return the surrogate to attack. Choosing it may take half of the queries, once."""
        if self._chosen:
            return self._chosen.on(problem)
        rows = problem.unbroken[:_SURVEYED_SAMPLES]
        choice = choose_surrogates(
            problem, rows, Effort.LOW, queries=queries // 2, misleading=misleading
        )
        self._chosen = _ChosenSurrogate.of(choice.best)
        if choice.best.surrogate.inline:
            self.obstacles = obstacles_in(problem)
        return choice.best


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
    return problem
