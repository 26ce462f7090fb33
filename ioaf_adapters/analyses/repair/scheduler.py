"""Spends a repair's queries where they pay: on everyone once, and then on the closest misses.

No choice depends on the budget, which only says when to stop. So a larger one does all that a
smaller one does, and then more.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...attacks import Batch, Descent, RandomSearch
from ...attacks.soft_relu import SOFT
from ...core import current_isolation, losses, on_host, precise, rounding
from ...indicators.incomplete_optimisation import is_improving
from ...reporting import Step, Thresholds
from ..progress import Show
from .diagnosis import Diagnosis
from .moves import Move, plan
from .rival_order import RivalOrder
from .state import State

# The numbers in this file were set on the networks of benchmarks/repair.py.
# The sample in place p among the closest misses gets tries in proportion to (p + head) ** -focus.
_FOCUS, _HEAD, _HEAD_SHARE = 1.5, 4, 0.03
_SWEPT, _LEAST_SWEPT = 0.4, 48  # the survivors that get a try at each rival: a share, and a count
_MOST_COPIES = 16  # of one sample in a batch
_LEAST_WIDTH = 32  # rows of a batch; a pass over fewer takes no less time
# A move goes again if it broke this share of its batch. On a random model, less may be chance.
_PAYS, _BY_CHANCE = 0.02, 0.05
# We stop after so many queries per survivor without a success, or that share of the budget.
_PATIENCE, _PATIENCE_SHARE = 250, 1 / 40
_LEAST_PATIENCE = 50  # for a verdict: about what the counter-attack spends on a sample
_MANY = 400  # survivors, beyond which sweep and patience grow with their square root
# So many times as long on a discontinuous model, and on a random one or with no gradient.
_WHEN_ROUGH, _WHEN_BLIND = 4, 8
_SCORINGS = 3  # of a batch's results, apart from fresh draws
_CLOSE, _DECIDING_DRAWS = 0.3, 64  # shares of 16 draws differ by the first by chance
_LAST_PART = 4  # the pace of a run is that of its last quarter
_MOST_EXTENSIONS = 8  # of one run, so that a sample that gains for ever leaves queries for others


class Scheduler:
    """`budget` is in queries per sample. `after_batch` is called whenever `state` is whole."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        state: State,
        budget: int,
        show: Show,
        after_batch: Callable[[], None],
    ) -> None:
        self._diagnosis, self._problem, self._state = diagnosis, diagnosis.problem, state
        self._show, self._after_batch = show, after_batch
        self._lead, self._limit = diagnosis.landscapes[0], budget * len(self._problem)
        self._opening, self._turns = plan(diagnosis)
        is_blind = self._problem.random or not self._lead.has_gradients
        factor = _WHEN_BLIND if is_blind else _WHEN_ROUGH if diagnosis.is_discontinuous else 1
        self._patience = factor * max(_PATIENCE, _PATIENCE_SHARE * budget)
        samples, arrays = len(self._problem), state.arrays
        arrays.setdefault("miss", np.full(samples, math.inf, np.float32))
        arrays.setdefault("credit", np.full(samples, -1))
        arrays.setdefault("gain", np.zeros(samples, np.float32))
        arrays.setdefault("improving", np.zeros(samples, bool))
        self._rivals = RivalOrder(self._lead.surrogate, SOFT * self._lead.softens, state)

    def run(self) -> bool:
        """Whether it has finished, and was not cut short by the budget while it was gaining."""
        problem, state = self._problem, self._state
        while len(survivors := on_host(problem.unbroken)):
            patience = self._patience * max(_weight(len(survivors)), _LEAST_WIDTH)
            waited = (state.spent - state.spent_at_success) / patience
            move, rows, tries = self._next(survivors)
            if waited >= 1 and not move.everyone:
                return True
            current_isolation().reseed(state.batches)
            done = max(waited, state.spent / self._limit)
            self._show(f"{len(survivors)} left. {move.action}", done)
            if (gain := self._play(move, rows, tries)) is None:
                return state.spent - state.spent_at_success >= _LEAST_PATIENCE * len(survivors)
            gain += self._extend(move, rows)
            noise = _BY_CHANCE * len(rows) * problem.random
            if gain > noise or (move.everyone and not state.turn):  # a sweep may be taken up again
                state.spent_at_success = state.spent
            state.turn += not move.everyone and gain <= max(noise, _PAYS * len(rows))
            state.batches += 1
            np.add.at(self._tries(move), rows, 1)
            self._after_batch()
        return True

    def _tries(self, move: Move) -> np.ndarray:
        return self._state.tries.setdefault(move.name, np.zeros(len(self._problem), np.int32))

    def _next(self, survivors: np.ndarray) -> tuple[Move, np.ndarray, np.ndarray]:
        """A move, a full batch of rows for it, and the number of each row's try."""
        size = self._problem.model.batch_size or len(survivors)
        closest = survivors[self._misses()[survivors].argsort(kind="stable")]
        for move in self._opening:
            swept = max(_LEAST_SWEPT, int(_SWEPT * _weight(len(closest))))
            rows, wanted = (closest[:swept], self._rivals.count) if move.sweeps else (closest, 1)
            owed, tries = (self._tries(move)[rows, None] <= np.arange(wanted)).nonzero()
            if len(owed):
                return move, rows[owed[:size]], tries[:size]
        move = self._turns[self._state.turn % len(self._turns)]
        copies = 1 if _starts_at_best(move.attack()) or self._problem.random else _MOST_COPIES
        tries = self._tries(move)[closest, None] + np.arange(copies)
        places = np.arange(len(closest)) + _HEAD + _HEAD_SHARE * len(closest)
        cost = places[:, None] ** _FOCUS * (tries + 1)
        chosen = cost.argsort(None, kind="stable")[: min(size, max(len(closest), _LEAST_WIDTH))]
        return move, closest[chosen // copies], tries.ravel()[chosen]

    def _misses(self) -> np.ndarray:
        """How far each sample is from breaking. A squashed or hard output cannot tell."""
        is_hidden = self._lead.surrogate.rescores
        return self._state.arrays["miss"] if is_hidden else on_host(self._problem.best.rank)

    def _play(self, move: Move, rows: np.ndarray, tries: np.ndarray) -> float | None:
        """How many samples it broke, or None if the budget ran out."""
        problem, state, model = self._problem, self._state, self._problem.model
        attack, is_aimed = move.attack(), move.aimed and self._rivals.count > 0
        per_step = attack.queries // attack.steps if isinstance(attack, Descent) else 1
        draws = 2 * (problem.draws + _DECIDING_DRAWS * (not move.everyone)) * problem.random
        reserve = len(rows) * (per_step + _SCORINGS + draws)
        left = self._limit - state.spent - reserve
        if left <= (self._rivals.queries(rows) if is_aimed else 0):
            return None
        began, queries, robust = time.monotonic(), model.queries, problem.best.robust.clone()
        problem.last_query = queries + left
        try:
            rivals = self._rivals.choose(rows, tries, move.everyone) if is_aimed else None

            def on_batch(part: slice) -> None:
                batch = problem.batch(torch.from_numpy(rows[part]))
                batch = batch.towards(None if rivals is None else torch.from_numpy(rivals[part]))
                self._keep(batch, attack(batch), careful=problem.random and not move.everyone)

            model.in_batches(on_batch, len(rows))
            is_cut = model.queries >= problem.last_query
        finally:  # Ctrl-C too leaves points that are this move's
            problem.last_query = math.inf
            gains = on_host(robust - problem.best.robust)
            self._account(move, gains, time.monotonic() - began, model.queries - queries)
        if isinstance(attack, Descent) and _starts_at_best(attack):
            self._note_progress(attack)
        return None if is_cut else float(gains.sum())

    def _extend(self, move: Move, rows: np.ndarray) -> float:
        """Run the move again on the rows that it was about to break, and return how many broke.

        Its next turn may never come. I4 would then remain, although there were queries to spare.
        """
        if not _starts_at_best(move.attack()):
            return 0.0
        total_gain = 0.0
        for _ in range(_MOST_EXTENSIONS):
            rows = np.intersect1d(rows, on_host(self._problem.unbroken))
            rows = rows[self._state.arrays["improving"][rows]]
            if not len(rows):
                break
            gain = self._play(move, rows, self._tries(move)[rows])
            if gain is None:
                break
            total_gain += gain
        return total_gain

    def _keep(self, batch: Batch, points: Tensor, careful: bool) -> None:
        """If `careful`, more draws decide between a new point and an old one that are close."""
        problem, surrogate, rows = self._problem, self._lead.surrogate, batch.rows
        found = problem.judge(rows, points)
        new, old = found.robust, problem.best.robust[rows]
        is_close = (((new - old).abs() < _CLOSE) & (new.minimum(old) < 1) & careful).cpu()
        problem.keep(rows[~is_close], found.select(~is_close))
        if len(rows := rows[is_close]):
            rivals = problem.best.points[rows], found.select(is_close).points
            known, other = (problem.verify(rows, each, _DECIDING_DRAWS) for each in rivals)
            problem.best.put(rows, known)
            problem.best.offer(other, rows)
        if surrogate.rescores or batch.goal.rivals is not None:
            scores = surrogate.under(batch.threat)(points.clone())[0]
            margins = on_host(losses.logit_margin(scores, batch.goal))
            np.fmin.at(self._state.arrays["miss"], on_host(batch.rows), margins)
            if batch.goal.rivals is not None:
                self._rivals.note(batch, scores)

    def _account(self, move: Move, gains: np.ndarray, seconds: float, queries: int) -> None:
        state, steps = self._state, self._state.steps
        if move.action not in (actions := [each.action for each in steps]):
            answered = next(
                (it.code for it in move.answers if it in self._diagnosis.triggered), None
            )
            steps.append(Step(answered, move.mitigation, move.action, move.how, 0, 0, 0, 0))
            actions.append(move.action)
        step = steps[number := actions.index(move.action)]
        seconds, state.spent = round(step.seconds + seconds, 2), state.spent + queries
        steps[number] = replace(step, seconds=seconds, queries=step.queries + queries)
        is_largest = gains > state.arrays["gain"]
        state.arrays["credit"][is_largest] = number
        state.arrays["gain"][is_largest] = gains[is_largest]

    def _note_progress(self, descent: Descent) -> None:
        for rows, curve in descent.curves:
            falling = is_improving(on_host(precise(curve)), rounding(curve.dtype), Thresholds())
            lowest = np.fmin.accumulate(on_host(precise(curve)))
            pace = lowest[-len(lowest) // _LAST_PART] - lowest[-1]
            would_break = _LAST_PART * pace >= lowest[-1]  # in as many steps again
            self._state.arrays["improving"][on_host(rows)] = falling & would_break


def _starts_at_best(attack: Descent | RandomSearch) -> bool:
    """Whether the attack is a descent that goes on from the best points so far."""
    return isinstance(attack, Descent) and isinstance(attack.start, Tensor)


def _weight(survivors: int) -> float:
    return min(survivors, math.sqrt(_MANY * survivors))
