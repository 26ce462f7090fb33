"""The counter-attack's schedule: short descents on all rows, and more on the closest misses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..core import losses
from .descent import Descent
from .landscape import Landscape
from .random_search import RandomSearch
from .soft_relu import FIRM, SOFT


@dataclass(frozen=True)
class _Round:
    """On this `share` of the rows: afresh towards a `rival`, or else on from the best points."""

    share: float
    steps: int
    rival: int | None = None
    softness: float = 0.0


# Set on benchmarks/verdicts.py, where several rivals for a few steps beat two for many.
_LAP = (
    *(_Round(1, 10, None, SOFT), _Round(0.7, 10, 1), _Round(0.5, 10, 2), _Round(0.5, 10, 0, SOFT)),
    *(_Round(0.4, 8, 3), _Round(0.3, 30, None, FIRM), _Round(0.25, 8, 4)),
)
_LAPS, _RIVALS_PER_LAP, _RIVALS = 3, 4, 9
_RANDOM_STEPS, _DRAWS = 15, 4
_SEARCHED_SHARE, _SEARCH_QUERIES, _WINDOW, _BLIND_WINDOW = 0.25, 100, 0.02, 0.3
_NES_STEPS, _PAIRS = 8, 6
_SCORINGS = 2  # of each descent's result: by the surrogate, and on the original model


def queries_per_row(random: bool, draws: int, has_gradients: bool = True) -> int:
    """What one lap takes. On a random model, a result is verified on `draws` passes twice."""
    if random or not has_gradients:
        steps = _RANDOM_STEPS * _DRAWS if has_gradients else _SEARCH_QUERIES + _NES_STEPS
        return steps + 2 * draws + _SCORINGS
    return math.ceil(1 + sum(each.share * (each.steps + _SCORINGS) for each in _LAP))


def race(landscape: Landscape, misleading: bool, queries: int, one_lap: bool) -> Tensor:
    """Attack the surrogate's problem with at most so many queries. Returns the rows attacked.

    With `misleading` gradients, the closest misses get a random search too.
    """
    problem = landscape.surrogate.problem
    last_query, attacked = problem.model.queries + queries, problem.all_rows[:0]
    for share, attack in _attacks(landscape, misleading, range(1 if one_lap else _LAPS)):
        cost = attack.queries + _SCORINGS + 2 * problem.draws * problem.random
        count = min(math.ceil(share * len(problem)), (last_query - problem.model.queries) // cost)
        if count < 1 or not len(rows := problem.closest(count)):
            break
        problem.attack(attack, rows)
        attacked = torch.cat([attacked, rows])
    return attacked.unique()


def _attacks(
    landscape: Landscape, misleading: bool, laps: range
) -> Iterator[tuple[float, Descent | RandomSearch]]:
    surrogate, problem = landscape.surrogate, landscape.surrogate.problem
    best, descent = problem.best.points, partial(Descent, surrogate)  # `best` is kept up to date

    def search(window: float) -> Descent | RandomSearch:
        if problem.threat.p in (0, math.inf) and not problem.random:
            return RandomSearch(surrogate, losses.logit_margin, _SEARCH_QUERIES, best, window)
        return descent(losses.logit_margin, _NES_STEPS, estimates=_PAIRS, start=best)

    if not landscape.has_gradients:
        yield from ((1, search(_WINDOW if lap % 2 else _BLIND_WINDOW)) for lap in laps)
        return
    if problem.random:
        loss = partial(losses.log_odds, temperature=landscape.temperature)
        yield from ((1, descent(loss, _RANDOM_STEPS, _DRAWS, start=best)) for _ in laps)
        return
    scores = problem.in_batches(
        lambda it: surrogate.under(it.threat)(it.threat.clean.clone())[0], problem.all_rows
    )
    rivals = problem.goal.likeliest_rivals(torch.cat(scores).to(best.device), _RIVALS)
    aimed = partial(losses.logit_lead, past_reject=True)
    for lap in laps:
        for each in _LAP:
            steps = each.steps * (lap + 1)
            descent = partial(descent, softness=each.softness * landscape.softens)
            if each.rival is None:
                yield each.share, descent(losses.logit_margin, steps, first=1, start=best)
                if misleading and each is _LAP[0]:
                    yield _SEARCHED_SHARE, search(_WINDOW)
            elif len(rivals):
                rival = rivals[(each.rival + lap * _RIVALS_PER_LAP) % len(rivals)]
                yield each.share, descent(aimed, steps, rivals=rival)
            else:
                yield each.share, descent(losses.logit_margin, steps)
