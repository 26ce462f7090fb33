"""The order in which the counter-attack plays the moves of `attacks/moves.py`.

A round runs one move on some share of the chosen samples, those closest to breaking first. A cycle
is a fixed list of rounds: short descents on all samples, and then more on ever fewer. Later cycles
take more steps, and aim at further rival classes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...attacks import Descent, RandomSearch, moves
from ...attacks.surrogates import Landscape


@dataclass(frozen=True)
class _Round:
    """A move on this `share` of the samples. It aims at the `rival`-th likeliest wrong class."""

    move: moves.DescentMove
    share: float
    steps: int
    rival: int = 0


# This was set on benchmarks/verdicts.py, where several rivals for a few steps beat two for many.
_CYCLE = (
    _Round(moves.SOFT_CONTINUE, share=1, steps=10),
    _Round(moves.RIVAL, share=0.7, steps=10, rival=1),
    _Round(moves.RIVAL, share=0.5, steps=10, rival=2),
    _Round(moves.SOFT_RIVAL, share=0.5, steps=10, rival=0),
    _Round(moves.RIVAL, share=0.4, steps=8, rival=3),
    _Round(moves.FIRM_CONTINUE, share=0.3, steps=30),
    _Round(moves.RIVAL, share=0.25, steps=8, rival=4),
)
_MOST_CYCLES = 3
_RIVALS_PER_CYCLE = 4
_MOST_RIVALS = 9

# On a random model, a cycle is one descent.
_RANDOM_MODEL_STEPS = 15
_RANDOM_MODEL_DRAWS = 4

_SEARCHED_SHARE = 0.25  # of the samples, if the gradients mislead
_SEARCH_QUERIES = 100
_NES_STEPS = 8
_SCORINGS = 2  # of each descent's result: by the surrogate, and on the untouched model

_ShareAndAttack = tuple[float, Descent | RandomSearch]


def queries_per_cycle(draws: int, *, is_random: bool, has_gradients: bool) -> int:
    """Return what one cycle takes for each sample, if a result is verified on `draws` passes."""
    if not has_gradients:
        return _SEARCH_QUERIES + _NES_STEPS + 2 * draws + _SCORINGS
    if is_random:
        return _RANDOM_MODEL_STEPS * _RANDOM_MODEL_DRAWS + 2 * draws + _SCORINGS
    return math.ceil(1 + sum(round_.share * (round_.steps + _SCORINGS) for round_ in _CYCLE))


def play_rounds(landscape: Landscape, queries: int, *, misleading: bool, one_cycle: bool) -> Tensor:
    """Attack the landscape's problem with at most so many queries, and return the rows attacked.

    If the gradients are `misleading`, the samples closest to breaking get a random search too.
    """
    problem = landscape.surrogate.problem
    last_query = problem.model.queries + queries
    cycles = 1 if one_cycle else _MOST_CYCLES
    attacked = problem.all_rows[:0]
    for share, attack in _attacks(landscape, cycles, misleading=misleading):
        queries_per_row = attack.queries + _SCORINGS
        if problem.random:  # A result is verified once to choose it, and again to count it.
            queries_per_row += 2 * problem.draws
        affordable = (last_query - problem.model.queries) // queries_per_row
        count = min(math.ceil(share * len(problem)), affordable)
        if count < 1:
            break
        rows = problem.closest(count)
        if not len(rows):
            break
        problem.attack(attack, rows)
        attacked = torch.cat([attacked, rows])
    return attacked.unique()


def _attacks(landscape: Landscape, cycles: int, *, misleading: bool) -> Iterator[_ShareAndAttack]:
    if not landscape.has_gradients:
        for cycle in range(cycles):
            search = moves.FINE_SEARCH if cycle % 2 else moves.COARSE_SEARCH
            yield 1, _without_gradients(landscape, search)
    elif landscape.surrogate.problem.random:
        for _ in range(cycles):
            move = moves.CONTINUE_ODDS
            yield 1, move.attack(landscape, _RANDOM_MODEL_STEPS, draws=_RANDOM_MODEL_DRAWS)
    else:
        rivals = _likeliest_rivals(landscape)
        for cycle in range(cycles):
            for round_ in _CYCLE:
                yield round_.share, _descent(landscape, round_, cycle, rivals)
                if misleading and round_ is _CYCLE[0]:
                    yield _SEARCHED_SHARE, _without_gradients(landscape, moves.FINE_SEARCH)


def _likeliest_rivals(landscape: Landscape) -> Tensor:
    """Return the wrong classes with the highest clean scores, with shape (rivals, samples)."""
    problem = landscape.surrogate.problem
    scores = torch.cat(problem.in_batches(landscape.surrogate.clean_scores, problem.all_rows))
    return problem.goal.likeliest_rivals(scores.to(problem.best.points.device), _MOST_RIVALS)


def _descent(landscape: Landscape, round_: _Round, cycle: int, rivals: Tensor) -> Descent:
    steps = round_.steps * (cycle + 1)
    if not round_.move.is_aimed:
        return round_.move.attack(landscape, steps)
    if not len(rivals):  # A targeted goal has none.
        return moves.unaimed(round_.move).attack(landscape, steps)
    rival = rivals[(round_.rival + cycle * _RIVALS_PER_CYCLE) % len(rivals)]
    return moves.past_reject(round_.move).attack(landscape, steps, rivals=rival)


def _without_gradients(landscape: Landscape, search: moves.SearchMove) -> Descent | RandomSearch:
    """Return the random search where it works, and otherwise NES."""
    problem = landscape.surrogate.problem
    if problem.threat.p in (0, math.inf) and not problem.random:
        return search.attack(landscape, _SEARCH_QUERIES)
    return moves.QUICK_NES.attack(landscape, _NES_STEPS)
