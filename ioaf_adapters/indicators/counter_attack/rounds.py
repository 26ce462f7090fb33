"""The order in which the counter-attack plays the moves of `attacks/moves.py`.

On a deterministic model with a gradient, most of the work is in `side_by_side.py`. The other
attacks are *rounds*. A round runs one move on some share of the chosen samples, those closest to
breaking first.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...attacks import Descent, RandomSearch, moves
from ...attacks.branch import Branch
from ...attacks.surrogates import Landscape
from ...core import Cost
from . import side_by_side
from .screening import Progress

_GENTLE_STEPS = 20  # on a branch of a gate
_RUNNER_UP_STEPS = 15  # on a second surrogate, such as the other branch of a gate
_RUNNER_UP_SHARE = 0.6  # of the samples
_FURTHER_ROUNDS_SHARE = 0.5  # of the allowance, for those two and for a search beside a gradient

_RANDOM_MODEL_STEPS = 15
_RANDOM_MODEL_DRAWS = 4

_SEARCHED_SHARE = 0.25  # of the samples, if the gradients mislead
_SEARCH_QUERIES = 100
_NES_STEPS = 8
_MOST_REPEATS = 3  # of the rounds on a random model, or on one without a gradient
_SCORINGS = 2  # of each descent's result: by the surrogate, and on the untouched model

_Round = tuple[float, Descent | RandomSearch]


def queries_per_sample(draws: int, *, is_random: bool, has_gradients: bool, is_easy: bool) -> int:
    """Return what an attack takes for each sample, if a result is verified on `draws` passes.

    `is_easy` says that most samples so far have broken.
    """
    if not has_gradients:
        return _SEARCH_QUERIES + _NES_STEPS + 2 * draws + _SCORINGS
    if is_random:
        return _RANDOM_MODEL_STEPS * _RANDOM_MODEL_DRAWS + 2 * draws + _SCORINGS
    if is_easy:
        return side_by_side.QUERIES_PER_EASY_SAMPLE
    return side_by_side.QUERIES_PER_SAMPLE


def play_rounds(
    landscapes: list[Landscape],
    progress: Progress | None,
    scores: Tensor | None,
    allowance: Cost,
    *,
    misleading: bool,
    others_wait: bool,
) -> Tensor:
    """Attack the landscapes' problem within the allowance, and return the rows attacked.

    `landscapes` has the strongest, and may have a runner-up. `progress` says which samples are
    closest to breaking, if the model's margins do not. `scores` are the strongest landscape's at
    the best points, or None on a model that is random or has no gradient. If the gradients are
    `misleading`, and we have traced no better ones, the closest samples get a random search too.
    If `others_wait`, further samples can use what these do not need.
    """
    strongest = landscapes[0]
    problem = strongest.surrogate.problem
    if scores is None:
        repeats = 1 if others_wait else _MOST_REPEATS
        return _play(_only_rounds(landscapes, repeats), strongest, progress, allowance)

    end = problem.model.cost + allowance
    further_rounds = list(_further_rounds(landscapes, misleading=misleading))
    if further_rounds:
        allowance *= 1 - _FURTHER_ROUNDS_SHARE
    runs = side_by_side.SideBySide(strongest, progress, scores)
    attacked = runs.attack(_closest_first(strongest, progress), allowance, others_wait=others_wait)
    further = _play(further_rounds, strongest, progress, end - problem.model.cost)
    return torch.cat([attacked, further]).unique()


def _closest_first(landscape: Landscape, progress: Progress | None) -> Tensor:
    """Return the unbroken rows of the landscape's problem."""
    problem = landscape.surrogate.problem
    if progress is None:
        return problem.closest(len(problem))
    rows = problem.unbroken
    return rows[progress.steps[rows].argsort(stable=True)]


def _play(
    rounds: Iterable[_Round], strongest: Landscape, progress: Progress | None, allowance: Cost
) -> Tensor:
    """Play each round on as many samples as the allowance pays for, and return all their rows."""
    problem = strongest.surrogate.problem
    model = problem.model
    end = model.cost + allowance
    attacked = problem.all_rows[:0]
    for share, attack in rounds:
        passes_per_batch = attack.queries + _SCORINGS
        if progress:
            passes_per_batch += 1
        if problem.random:  # A result is verified once to choose it, and again to count it.
            passes_per_batch += 2 * problem.draws
        left = end - model.cost
        batches = left.passes // passes_per_batch
        affordable = min(
            left.queries // passes_per_batch, batches * (model.batch_size or len(problem))
        )
        count = max(0, min(math.ceil(share * len(problem)), affordable))
        rows = _closest_first(strongest, progress)[:count]
        problem.attack(progress.noting(attack, strongest) if progress else attack, rows)
        attacked = torch.cat([attacked, rows])
    return attacked.unique()


def _only_rounds(landscapes: list[Landscape], repeats: int) -> Iterator[_Round]:
    """Yield the whole attack on a model that is random, or has no gradient."""
    for repeat in range(repeats):
        if not landscapes[0].has_gradients:
            search = moves.FINE_SEARCH if repeat % 2 else moves.COARSE_SEARCH
            yield 1, _without_gradients(landscapes[0], search)
            continue
        for landscape in landscapes:
            move = moves.CONTINUE_ODDS
            yield 1, move.attack(landscape, _RANDOM_MODEL_STEPS, draws=_RANDOM_MODEL_DRAWS)


def _further_rounds(landscapes: list[Landscape], *, misleading: bool) -> Iterator[_Round]:
    """Yield what a model with a gate or a misleading gradient gets beside the usual descents."""
    strongest, *runners_up = landscapes
    if isinstance(strongest.surrogate.inline, Branch):
        yield 1, moves.GENTLE.attack(strongest, _GENTLE_STEPS)
    for runner_up in runners_up:
        yield _RUNNER_UP_SHARE, moves.SOFT_ODDS.attack(runner_up, _RUNNER_UP_STEPS)
    if misleading and not strongest.surrogate.inline:
        yield _SEARCHED_SHARE, _without_gradients(strongest, moves.FINE_SEARCH)


def _without_gradients(landscape: Landscape, search: moves.SearchMove) -> Descent | RandomSearch:
    """Return the random search where it works, and otherwise NES."""
    problem = landscape.surrogate.problem
    if problem.threat.p in (0, math.inf) and not problem.random:
        return search.attack(landscape, _SEARCH_QUERIES)
    return moves.QUICK_NES.attack(landscape, _NES_STEPS)
