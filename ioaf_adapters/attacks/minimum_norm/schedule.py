"""Decides which moves a search for the nearest adversarial examples makes, and for how long.

1. One descent gives most samples a first success. Its distances show at which radius the surrogates
   should be chosen, and the surrogate that comes nearest leads from then on.
2. Each near rival class gets a short trial, and the best few a longer run.
3. Restarts and the other surrogates take turns. Where a random search on a few samples beats the
   gradients, it gets turns too.
4. Short steps on the exact gradient polish the nearest successes.

Every part works on all samples before the next begins, so a search that is stopped early has
treated them alike. The shares of the steps were set on the networks of benchmarks/curves.py, with
other samples than those that it records.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from torch import Tensor

from ...core.progress import Show
from .. import moves
from ..rivals import rival_count
from ..surrogates import Effort, Landscape, choose_surrogates, draws_needed
from .effort import BRIEF, SearchEffort
from .nearest import Nearest
from .runs import LEAST_STEPS, Runs
from .without_gradients import (
    pull_towards_inputs,
    search_within,
    step_back_from_boundary,
    try_other_samples,
)

# These are shares of the search's steps.
_FIRST_RUN = 0.05
_TRIALS = 0.2
_FINALS = 0.2
_TURN = 0.08
_POLISH = 0.1
_LAST_TURNS = 0.25

_FINALISTS = 3  # among a sample's rivals
_SURVEYED_SAMPLES = 16  # on which the surrogates are chosen, and the random search is tried
_SHARE_FOR_CHOOSING = 0.25  # of the queries that are left
_OTHER_SCALE = 2  # The surrogates are chosen again if eps is off the distances by this factor.
_HALVINGS = 10
_PROBE_QUERIES = 40
_PROBE_SHRINKAGE = 0.95
_OUTDONE_SHARE = 0.25  # of the probed samples
_STILL_FALLING = 0.02  # This is the mean share that the last turns take off a distance.

_Turn = Callable[[], object]


class Shortfall(Enum):
    """A reason to think that nearer successes exist than those that were found."""

    NO_GRADIENT = auto()
    INDIRECT_GRADIENT = auto()  # It was that of a network inside the model, or of an imitation.
    OUTDONE = auto()  # A random search came nearer than the gradients.
    UNFINISHED = auto()  # The distances were still falling, or the queries ran out.


def minimise(nearest: Nearest, effort: SearchEffort, show: Show | None = None) -> Shortfall | None:
    """Bring each sample's nearest success as close as this effort can, and return any doubt.

    The eps of the problem is only a first guess at the distances.
    """
    if not len(nearest.open_rows):
        return None
    problem = nearest.problem
    last_query = problem.last_query
    if effort.queries is not None:
        problem.last_query = problem.model.queries + effort.queries * len(problem)
    try:
        return _Search(nearest, effort, show).run()
    finally:
        problem.last_query = last_query


class _Search:
    def __init__(self, nearest: Nearest, effort: SearchEffort, show: Show | None) -> None:
        self._nearest = nearest
        self._problem = nearest.problem
        self._effort = effort
        self._runs = Runs(nearest, show)
        self._rows = nearest.open_rows
        self._choose_surrogates()

    @property
    def _is_over(self) -> bool:
        return bool(self._problem.spent()) or not len(self._nearest.open_rows)

    def run(self) -> Shortfall | None:
        self._find_first_successes()
        median = self._nearest.median_of(self._rows)
        if median and not 1 / _OTHER_SCALE < median / self._runs.scale < _OTHER_SCALE:
            self._runs.scale = median
            self._choose_surrogates()
        self._rank_surrogates()
        is_outdone = False
        rivals = None
        if self._choice.best.has_gradients:
            rivals = self._try_rivals()
            self._polish(_POLISH / 2)
            is_outdone = self._effort.probes and self._is_outdone()
        is_falling = self._take_turns(self._turns(rivals, is_outdone=is_outdone))
        shortfall = self._shortfall(is_outdone=is_outdone, is_falling=is_falling)
        self._finish()
        return shortfall

    def _choose_surrogates(self) -> None:
        """Choose them on a few samples, in a ball of the size that the distances seem to have."""
        problem = self._problem
        runs = self._runs
        eps = runs.scale if problem.threat.p else max(1, math.floor(runs.scale))
        survey = problem.fork(self._rows[:_SURVEYED_SAMPLES], problem.threat.with_largest_eps(eps))
        queries = _SHARE_FOR_CHOOSING * (problem.last_query - problem.model.queries)
        choice = choose_surrogates(survey, survey.all_rows, Effort.MEDIUM, queries=queries)
        self._choice = replace(
            choice,
            landscapes=[landscape.on(problem) for landscape in choice.landscapes],
            supplements=[landscape.on(problem) for landscape in choice.supplements],
        )
        if choice.best.has_gradients:
            needed = draws_needed(choice.best.surrogate, survey.all_rows)
            runs.draws = min(needed, self._effort.most_draws)
        runs.steps = self._effort.steps_on(choice, runs.draws)

    def _find_first_successes(self) -> None:
        if self._choice.best.has_gradients:
            self._runs.descend(moves.OUTWARDS, self._choice.best, _FIRST_RUN)
        unbroken = self._nearest.unbroken_among(self._rows)
        if not self._problem.threat.is_manipulated and not self._problem.spent():
            try_other_samples(self._nearest, unbroken)
            pull_towards_inputs(self._nearest, unbroken, _HALVINGS)

    def _rank_surrogates(self) -> None:
        """Order them by the distances that they reach, which a trial at one eps shows poorly."""
        if len(self._choice.landscapes) < 2 or self._is_over:
            return
        rows = self._nearest.open_rows
        known = self._runs.radii()[rows].cpu()

        def mean_ratio(landscape: Landscape) -> float:
            (reached,) = self._runs.descend(moves.OUTWARDS, landscape, _FIRST_RUN / 2)
            return float((reached[rows] / known).clamp(max=_OTHER_SCALE).mean())

        ranked = sorted(self._choice.landscapes, key=mean_ratio)
        self._choice = replace(self._choice, landscapes=ranked)

    def _try_rivals(self) -> Tensor | None:
        """Aim at the near rivals, and return them with the best first, shape (rivals, n)."""
        best = self._choice.best
        if rival_count(best.surrogate) < 2 or self._is_over:
            return None
        affordable = max(2, int(_TRIALS * self._runs.steps / LEAST_STEPS))
        rivals = self._runs.rank_rivals(best)[:affordable]
        distances = self._runs.descend(moves.OUTWARDS_TO_RIVAL, best, _TRIALS, rivals)
        rivals = rivals.gather(0, distances.argsort(dim=0, stable=True))
        self._runs.descend(moves.FIRM_RIVAL, best, _FINALS, rivals[:_FINALISTS])
        return rivals

    @property
    def _polishing_moves(self) -> tuple[moves.DescentMove, ...]:
        """Steps by the gradient's sign would stall where a goal needs several things at once."""
        goal = self._problem.goal
        if goal.targeted or goal.reject is not None or not goal.is_classification:
            return moves.ALONG_RIDGES, moves.FINE_RIDGES
        return (moves.POLISH,)

    def _polish(self, share_of_each_move: float) -> None:
        for move in self._polishing_moves:
            self._runs.descend(move, self._choice.best, share_of_each_move)

    def _is_outdone(self) -> bool:
        """Return whether a short random search comes nearer on many of a few samples."""
        rows = self._nearest.broken_among(self._nearest.open_rows)[:_SURVEYED_SAMPLES]
        if not len(rows) or self._problem.random or self._is_over:
            return False
        search = moves.FINE_SEARCH.attack(self._choice.best, _PROBE_QUERIES)
        radii = _PROBE_SHRINKAGE * self._runs.radii()
        nearer = int(search_within(self._nearest, rows, search, radii).sum())
        return nearer > max(1, _OUTDONE_SHARE * len(rows))

    def _turns(self, rivals: Tensor | None, *, is_outdone: bool) -> Iterator[_Turn]:
        """Yield the restarts, without end. Each round aims at the next rival."""
        best, *runners_up = self._choice.landscapes
        descend = self._runs.descend
        searches = [
            partial(self._runs.search, move, best)
            for move in (moves.MEDIUM_SEARCH, moves.FINE_SEARCH)
        ]
        for number in itertools.count():
            rival = None if rivals is None else rivals[number % len(rivals)][None]
            for landscape in (*self._choice.supplements, *runners_up):
                yield partial(descend, moves.FIRM_RIVAL, landscape, _TURN, rival)
            if not best.has_gradients:
                yield from searches
                yield partial(descend, moves.QUICK_NES, best, _TURN)
                continue
            if is_outdone:
                yield partial(descend, moves.SMOOTHED, best, _TURN)
                yield from searches
            if not number:
                yield partial(descend, moves.EXACT_OUTWARDS, best, _TURN / 2)
            yield partial(descend, moves.SOFT_CONTINUE, best, _TURN)
            yield partial(descend, moves.SOFT_RIVAL, best, _TURN, rival)
            yield partial(descend, moves.CONTINUE, best, _TURN)

    def _take_turns(self, turns: Iterator[_Turn]) -> bool:
        """Take turns until only the polish is left. Return whether the last ones gained much."""
        last_start = 1 - _POLISH * len(self._polishing_moves) - _TURN / 2
        least_turns = len(self._choice.supplements)  # Each breaks samples that nothing else does.
        earlier = None
        for number, turn in enumerate(turns):
            share_done = self._runs.share_done
            if self._is_over or (share_done > last_start and number >= least_turns):
                break
            if earlier is None and share_done > last_start - _LAST_TURNS:
                earlier = self._nearest.distances[self._rows]
            turn()
        if earlier is None:
            return True
        gains = 1 - self._nearest.distances[self._rows] / earlier
        return float(gains.nan_to_num(0).mean()) > _STILL_FALLING

    def _shortfall(self, *, is_outdone: bool, is_falling: bool) -> Shortfall | None:
        best = self._choice.best
        if not len(self._nearest.open_rows):  # Under L0, one feature breaks each sample.
            return None
        if not best.has_gradients:
            return Shortfall.NO_GRADIENT
        if is_outdone:
            return Shortfall.OUTDONE
        is_imitation = any(change.network is not None for change in best.surrogate.changes)
        if best.surrogate.is_of_a_part or is_imitation:
            return Shortfall.INDIRECT_GRADIENT
        if is_falling or self._problem.spent() or self._runs.steps < BRIEF.steps:
            return Shortfall.UNFINISHED
        return None

    def _finish(self) -> None:
        problem = self._problem
        if self._choice.best.has_gradients:
            self._polish(_POLISH)
        if not problem.spent():
            halvings = _HALVINGS // 2 if problem.random else _HALVINGS
            pull_towards_inputs(self._nearest, self._nearest.open_rows, halvings)
        if problem.threat.p and not problem.random:
            step_back_from_boundary(self._nearest, self._rows)
