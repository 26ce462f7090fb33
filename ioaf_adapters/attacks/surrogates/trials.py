"""Compares surrogates by trials, so that `chooser.py` can pick the one to attack.

A surrogate is a version of the model with another gradient. A trial is a short descent on it. Its
points are scored on the untouched model, so it shows whether the surrogate's gradient leads to real
adversarial examples. A trial in which the model raises counts as failed.

A `Landscape` is a surrogate with what we have measured of its gradients. The *layered* one changes
only whole layers, or nothing. Its alternatives get past a defence that has no layer of its own.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...core import current_isolation, losses
from ..descent import Descent
from ..problem import Batch
from ..surrogate import LayerChange, Surrogate
from .landscape import Landscape, landscape_on, unless_refused

STEPS = 15  # set on the zoo's nine defences (benchmarks/tables.py)

_FEWER_SURVIVORS = 0.5  # one sample, or on a random model half of one sample's draws
_LOWER_MARGIN = 0.9  # of the margin that was left before


class TrialResult(NamedTuple):
    """How many samples survived a trial, and the sum of their margins. Lower is better."""

    survivors: float
    margin: float


FAILED = TrialResult(math.inf, 0)


def run_trial(surrogate: Surrogate, steps: int, batch: Batch) -> TrialResult:
    """Descend on the surrogate, and score the points on the untouched model."""
    loss = losses.log_odds if batch.goal.reject is None else losses.logit_margin
    problem = surrogate.problem
    with problem.time_limit(problem.trial_seconds, len(batch.rows)):
        points = Descent(surrogate, loss, steps)(batch)
    verified = problem.verify_feasible(batch.rows, points)
    return TrialResult(float(verified.robust.sum()), float(verified.rank.clamp(min=0).sum()))


def improve_greedily(
    surrogate: Surrogate, options: Sequence[Sequence[LayerChange]], batch: Batch, queries: float
) -> Surrogate:
    """Try each group of changes in turn, and keep those that make the trial go better.

    All trials start from the same points. They end when `queries` cannot pay for another.
    """
    problem = surrogate.problem
    options = [changes for changes in options if not set(changes) <= set(surrogate.changes)]
    trial_queries = len(batch.rows) * (STEPS + 1 + problem.draws)
    last_start = problem.model.queries + queries - trial_queries
    if not options or queries < 2 * trial_queries:
        return surrogate

    def result_of(candidate: Surrogate) -> TrialResult:
        with current_isolation().same_draws():
            return unless_refused(partial(run_trial, candidate, STEPS, batch)) or FAILED

    best_result = result_of(surrogate)
    for changes in options:
        if not best_result.survivors or problem.model.queries > last_start:
            break
        candidate = surrogate.with_changes(changes)
        result = result_of(candidate)
        if _is_improvement(result, best_result):
            surrogate = candidate
            best_result = result
    return surrogate


def _is_improvement(result: TrialResult, before: TrialResult) -> bool:
    if result == FAILED or result.survivors > before.survivors:
        return False
    if result.survivors <= before.survivors - _FEWER_SURVIVORS:
        return True
    return result.margin < _LOWER_MARGIN * before.margin


def strongest(
    layered: Landscape,
    alternatives: list[Surrogate],
    rows: Tensor,
    *,
    steps: int,
    count: int,
    least_lead: float,
) -> list[Landscape]:
    """Return the best `count` of the `layered` landscape and its alternatives, the best first.

    Each gets a trial of so many `steps`. To come before `layered`, an alternative has to break a
    further share `least_lead` of the rows. One without gradients is returned only if all lack them.
    """
    if alternatives and steps:
        order = _order_by_trials(layered, alternatives, rows, steps, least_lead)
    else:
        order = _order_by_guess(layered, alternatives)
    landscapes = []
    for surrogate in order[:count]:
        landscape = layered if surrogate is layered.surrogate else landscape_on(surrogate, rows)
        if landscape.has_gradients:
            landscapes.append(landscape)
    return landscapes or [layered]


def _order_by_trials(
    layered: Landscape, alternatives: list[Surrogate], rows: Tensor, steps: int, least_lead: float
) -> list[Surrogate]:
    problem = layered.surrogate.problem
    contenders = list(alternatives)
    if layered.has_gradients:
        contenders.insert(0, layered.surrogate)
    results: dict[Surrogate, TrialResult] = {}
    for surrogate in contenders:
        trial = partial(run_trial, surrogate, steps)
        result = unless_refused(partial(problem.on_one_batch, trial, rows))
        if result is None:
            continue
        if surrogate is layered.surrogate:
            result = TrialResult(result.survivors - least_lead * len(rows), result.margin)
        results[surrogate] = result
    return sorted(results, key=results.__getitem__)


def _order_by_guess(layered: Landscape, alternatives: list[Surrogate]) -> list[Surrogate]:
    """Without trials, trust changed layers first, and a model's own gradient last."""
    if not layered.has_gradients:
        return alternatives
    if layered.surrogate.changes:
        return [layered.surrogate, *alternatives]
    return [*alternatives, layered.surrogate]
