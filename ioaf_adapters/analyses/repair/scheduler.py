"""Spends a repair's queries where they pay: on every survivor once, and then on the closest misses.

After that first pass, the remedies of `plan.py` take turns. Each gets one full batch, and goes
again while it breaks enough of it. A batch holds several tries of the samples that are closest to
breaking. Those that are plainly far from it are left out (`far_samples.py`). The repair ends when
many queries have gone by without a success.

No choice depends on the budget, which only says when to stop. So a larger one does all that a
smaller one does, and then more. The constants were set on the networks of benchmarks/repair.py.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...attacks import Descent, RandomSearch
from ...attacks.whole_batches import whole_batches
from ...core import Cost, current_isolation, on_host, precise, rounding
from ...core.judge import DECIDING_DRAWS
from ...core.progress import Show
from ...indicators.incomplete_optimisation import is_improving
from ...reporting import Step, Thresholds
from .. import baseline
from .certified import in_doubt
from .closeness import Closeness
from .diagnosis import Diagnosis
from .far_samples import FarSamples
from .plan import Remedy, plan
from .state import State
from .wording import for_framework

# The p-th closest sample gets tries in proportion to (p + offset) ** -focus. The offset is a
# constant plus a share of the survivors.
_FOCUS = 1.5
_OFFSET = 4
_OFFSET_SHARE = 0.03

# This share of the survivors, and at least so many, get a try at each rival in the first pass.
_SWEPT_SHARE = 0.4
_LEAST_SWEPT = 48

_MOST_COPIES = 16  # of one sample in a batch
# A turn has at least so many rows, so that a few survivors get many restarts. It has fewer, down to
# the second number, as far as the survivors are far from breaking.
_LEAST_BATCH = 32
_SMALLEST_BATCH = 4
_PAYING_SHARE = 0.02  # of its batch, which a remedy has to break to go again
_SHARE_BY_CHANCE = 0.05  # of a batch, which a random model may seem to lose for no reason

# We stop after so many queries per survivor without a success, or that share of the budget.
_PATIENCE = 250
_PATIENCE_SHARE = 1 / 40
_PATIENCE_IF_DISCONTINUOUS = 4  # times as long
_PATIENCE_IF_BLIND = 8  # times as long, on a random model, on whole batches, or with no gradient
_LEAST_PATIENCE = 50  # for a verdict; it is about what the counter-attack spends on a sample
_MANY_SURVIVORS = 400  # Beyond these, the sweep and the patience grow with their square root.

_SCORINGS = 3  # of a batch's results, apart from fresh draws
_MIXTURES = 2  # of old and new points, which are scored if rows depend on their batch
_LAST_PART = 4  # The pace of a run is that of its last quarter.
_MOST_EXTENSIONS = 8  # of one run, so that a sample that gains for ever leaves queries for others


class Scheduler:
    """Runs the remedies for a diagnosis, and records their progress in `state`.

    `budget` is in queries per sample. `after_batch` is called whenever the state can be stored.
    The samples that `certified` flags get only the unaimed remedies of the first pass.
    """

    def __init__(
        self,
        diagnosis: Diagnosis,
        state: State,
        budget: int,
        show: Show,
        after_batch: Callable[[], None],
        certified: Tensor | None = None,
    ) -> None:
        self._certified = certified
        self._diagnosis = diagnosis
        self._problem = diagnosis.problem
        self._state = state
        self._show = show
        self._after_batch = after_batch
        self._first_pass, self._turns = plan(diagnosis)
        self._patience = _patience(diagnosis, budget)
        samples = len(self._problem)
        self._limit = budget * samples
        state.arrays.setdefault("credit", np.full(samples, -1))
        state.arrays.setdefault("gain", np.zeros(samples, np.float32))
        state.arrays.setdefault("improving", np.zeros(samples, bool))
        self._far = FarSamples(diagnosis, state)
        self._closeness = [
            Closeness(landscape, state, supplement)
            for supplement, landscape in enumerate([diagnosis.strongest, *diagnosis.supplements])
        ]

    def run(self) -> bool:
        """Attack until nothing more breaks. Return False if the budget ran out while it gained."""
        state = self._state
        while True:
            survivors = in_doubt(self._problem, self._certified)
            next_batch = self._owed_batch(survivors)
            if next_batch is None and not len(survivors):
                return True
            remedy, rows, tries = next_batch or self._next_turn(survivors)
            patience = self._patience * _damped(self._turn_size(survivors))
            patience_left = state.spent_at_success + patience - state.spent
            if patience_left <= 0 and not remedy.is_first_pass:
                return True
            current_isolation().reseed(state.batches)
            if remedy.is_first_pass and not state.turn:
                patience_left = patience
            self._show(f"{len(survivors)} left. {remedy.action}", self._share_done(patience_left))
            gain = self._play(remedy, rows, tries)
            if gain is None:
                return state.spent - state.spent_at_success >= _LEAST_PATIENCE * len(survivors)
            gain += self._extend(remedy, rows)
            self._end_batch(remedy, rows, gain)

    def _turn_size(self, survivors: np.ndarray) -> int:
        """Return how many rows a remedy's turn should have, if they all fit into a batch."""
        if self._problem.mixes_rows:
            return max(len(self._problem), _LEAST_BATCH)
        if not len(survivors):  # Only certified samples are left.
            return _SMALLEST_BATCH
        near = len(self._near(survivors, supplement=0))
        return max(near, _LEAST_BATCH * near // len(survivors), _SMALLEST_BATCH)

    def _near(self, survivors: np.ndarray, supplement: int) -> np.ndarray:
        """Return the survivors that are not far from breaking, the closest first."""
        return self._far.without_far(self._closeness[supplement].closest_first(survivors))

    def _share_done(self, patience_left: float) -> float:
        """Return the share of the queries that is done, if nothing more breaks."""
        spent = self._state.spent
        done = baseline.STEPS * len(self._problem) + spent
        return done / (done + max(0, min(patience_left, self._limit - spent)))

    def _end_batch(self, remedy: Remedy, rows: np.ndarray, gain: float) -> None:
        state = self._state
        gain_by_chance = _SHARE_BY_CHANCE * len(rows) if self._problem.random else 0.0
        # The wait starts after the first pass. A sweep that is taken up again later is part of it.
        if gain > gain_by_chance or (remedy.is_first_pass and not state.turn):
            state.spent_at_success = state.spent
        has_paid = gain > max(gain_by_chance, _PAYING_SHARE * len(rows))
        if not remedy.is_first_pass and not has_paid:
            state.turn += 1
        if remedy is self._first_pass[0]:
            self._far.note_first_descent(rows)
        state.batches += 1
        np.add.at(self._tries(remedy), rows, 1)
        self._after_batch()

    def _tries(self, remedy: Remedy) -> np.ndarray:
        """Return how often the remedy has attacked each sample."""
        return self._state.tries.setdefault(remedy.name, np.zeros(len(self._problem), np.int32))

    def _owed_batch(self, survivors: np.ndarray) -> tuple[Remedy, np.ndarray, np.ndarray] | None:
        """Return the next remedy of the first pass, its rows and their tries, if any is owed."""
        with_certified = on_host(self._problem.unbroken)
        size = self._problem.model.batch_size or len(with_certified)
        for remedy in self._first_pass:
            candidates = survivors if remedy.is_aimed else with_certified
            if len(candidates):
                rows, tries = self._owed_tries(remedy, candidates)
                if len(rows):
                    return remedy, rows[:size], tries[:size]
        return None

    def _next_turn(self, survivors: np.ndarray) -> tuple[Remedy, np.ndarray, np.ndarray]:
        """Return a remedy, a full batch of rows for it, and the number of each row's try."""
        size = self._problem.model.batch_size or len(survivors)
        remedy = self._turns[self._state.turn % len(self._turns)]
        if self._problem.mixes_rows:
            return remedy, *self._least_tried_batch(remedy, survivors)
        closest = self._near(survivors, remedy.supplement)
        copies = _MOST_COPIES
        if _starts_at_best(remedy.make_attack()) or self._problem.random:
            copies = 1
        tries = self._tries(remedy)[closest, None] + np.arange(copies)
        positions = np.arange(len(closest)) + _OFFSET + _OFFSET_SHARE * len(closest)
        due_times = positions[:, None] ** _FOCUS * (tries + 1)
        size = min(size, self._turn_size(survivors), due_times.size)
        if not self._problem.random:
            size = self._problem.model.nearest_size(size)
        chosen = np.resize(due_times.argsort(None, kind="stable"), size)
        return remedy, closest[chosen // copies], tries.ravel()[chosen]

    def _owed_tries(self, remedy: Remedy, survivors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that a remedy of the first pass still owes a try, and those tries."""
        closeness = self._closeness[remedy.supplement]
        wanted_tries = closeness.rivals.count if remedy.sweeps_rivals else 1
        if self._problem.mixes_rows:
            rows, tries = self._least_tried_batch(remedy, survivors)
            return rows[tries < wanted_tries], tries[tries < wanted_tries]
        rows = closeness.closest_first(survivors)
        if remedy.sweeps_rivals:
            swept = max(_LEAST_SWEPT, int(_SWEPT_SHARE * _damped(len(rows))))
            rows = self._far.without_far(rows)[:swept]
        owed, tries = (self._tries(remedy)[rows, None] <= np.arange(wanted_tries)).nonzero()
        # Samples that have come among the closest since the first pass wait until they fill a turn.
        is_late = remedy.sweeps_rivals and self._state.turn > 0
        if is_late and len(owed) < min(self._turn_size(survivors), _LEAST_BATCH):
            return rows[:0], tries[:0]
        return rows[owed], tries

    def _least_tried_batch(
        self, remedy: Remedy, survivors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return all rows of one of the fixed batches that have a survivor, and their tries."""
        tries = self._tries(remedy)
        least_tried = survivors[tries[survivors].argmin()]
        batches = whole_batches(len(self._problem), self._problem.model.batch_size)
        rows = next(on_host(batch) for batch in batches if least_tried <= batch[-1])
        return rows, tries[rows]

    def _play(self, remedy: Remedy, rows: np.ndarray, tries: np.ndarray) -> float | None:
        """Run the remedy on these rows. Return how many broke, or None if the budget ran out."""
        problem = self._problem
        model = problem.model
        attack = remedy.make_attack()
        closeness = self._closeness[remedy.supplement]
        is_aimed = remedy.is_aimed and closeness.rivals.count > 0
        reserve = len(rows) * self._closing_queries(remedy, attack)
        queries_left = self._limit - self._state.spent - reserve
        ranking_queries = closeness.rivals.queries(rows) if is_aimed else 0
        if queries_left <= ranking_queries:
            return None
        began = time.monotonic()
        cost_before = model.cost
        robust_before = problem.accuracies.clone()
        problem.last_query = cost_before.queries + queries_left
        try:
            rivals = None
            if is_aimed:
                rivals = closeness.rivals.choose(rows, tries, in_turn=remedy.is_first_pass)

            def attack_part(part: slice) -> None:
                batch = problem.batch(torch.from_numpy(rows[part]))
                part_rivals = None if rivals is None else torch.from_numpy(rivals[part])
                batch = batch.towards(part_rivals)
                points = attack(batch)
                verified = problem.verify_feasible(batch.rows, points)
                problem.keep(batch.rows, verified, careful=not remedy.is_first_pass)
                closeness.note(batch, points)

            model.in_batches(attack_part, len(rows))
            is_cut_short = model.queries >= problem.last_query
        finally:  # Even if the repair is stopped, what was found is credited to this remedy.
            problem.last_query = math.inf
            gains = on_host(robust_before - problem.accuracies)
            self._account(remedy, gains, time.monotonic() - began, model.cost - cost_before)
        if isinstance(attack, Descent) and _starts_at_best(attack):
            self._note_progress(attack)
        return None if is_cut_short else float(gains.sum())

    def _closing_queries(self, remedy: Remedy, attack: Descent | RandomSearch) -> int:
        """Return what it takes for one row to finish a step that has begun, and to judge it."""
        last_step = attack.queries // attack.steps if isinstance(attack, Descent) else 1
        scorings = _SCORINGS + 2 * (attack.surrogate.queries - 1)
        if self._problem.mixes_rows:
            scorings += _MIXTURES * self._problem.draws
        if not self._problem.random:
            return last_step + scorings
        draws = self._problem.draws
        if not remedy.is_first_pass:
            draws += DECIDING_DRAWS
        return last_step + scorings + 2 * draws

    def _extend(self, remedy: Remedy, rows: np.ndarray) -> float:
        """Run the remedy again on the rows that it was about to break, and return how many broke.

        Its next turn may never come. I4 would then remain, although there were queries to spare.
        """
        if not _starts_at_best(remedy.make_attack()) or self._problem.mixes_rows:
            return 0.0
        total_gain = 0.0
        for _ in range(_MOST_EXTENSIONS):
            rows = np.intersect1d(rows, on_host(self._problem.unbroken))
            rows = rows[self._state.arrays["improving"][rows]]
            if not len(rows):
                break
            rows = np.resize(rows, self._problem.model.usual_size(len(rows)))
            gain = self._play(remedy, rows, self._tries(remedy)[rows])
            if gain is None:
                break
            total_gain += gain
        return total_gain

    def _account(self, remedy: Remedy, gains: np.ndarray, seconds: float, cost: Cost) -> None:
        """Add the cost to the remedy's step, and credit it with its largest gains."""
        state = self._state
        number = self._step_number(remedy)
        step = state.steps[number]
        state.spent += cost.queries
        state.steps[number] = replace(
            step,
            seconds=round(step.seconds + seconds, 2),
            queries=step.queries + cost.queries,
            passes=(step.passes or 0) + cost.passes,
        )
        is_largest = gains > state.arrays["gain"]
        state.arrays["credit"][is_largest] = number
        state.arrays["gain"][is_largest] = gains[is_largest]

    def _step_number(self, remedy: Remedy) -> int:
        """Return the number of the report's step for this remedy, which is added if it is new."""
        steps = self._state.steps
        for number, step in enumerate(steps):
            if step.action == remedy.action:
                return number
        triggered = self._diagnosis.triggered
        answered = [indicator.code for indicator in remedy.answers if indicator in triggered]
        code = answered[0] if answered else None
        how = for_framework(remedy.how, self._problem.model.framework)
        steps.append(Step(code, remedy.mitigation, remedy.action, how, 0, 0, 0, 0))
        return len(steps) - 1

    def _note_progress(self, descent: Descent) -> None:
        """Flag the survivors that would break in as many steps again, at their latest pace."""
        for rows, curve in descent.curves:
            loss_by_step = on_host(precise(curve))
            is_falling = is_improving(loss_by_step, rounding(curve.dtype), Thresholds())
            lowest = np.fmin.accumulate(loss_by_step)
            recent_fall = lowest[-len(lowest) // _LAST_PART] - lowest[-1]
            would_break = _LAST_PART * recent_fall >= lowest[-1]
            self._state.arrays["improving"][on_host(rows)] = is_falling & would_break


def _patience(diagnosis: Diagnosis, budget: int) -> float:
    """Return how many queries per survivor may go by without a success."""
    patience = max(_PATIENCE, _PATIENCE_SHARE * budget)
    if diagnosis.problem.random or diagnosis.may_be_blind or diagnosis.problem.mixes_rows:
        return _PATIENCE_IF_BLIND * patience
    if diagnosis.is_discontinuous:
        return _PATIENCE_IF_DISCONTINUOUS * patience
    return patience


def _starts_at_best(attack: Descent | RandomSearch) -> bool:
    """Return whether the attack is a descent that goes on from the best points so far."""
    return isinstance(attack, Descent) and isinstance(attack.start, Tensor)


def _damped(survivors: int) -> float:
    return min(survivors, math.sqrt(_MANY_SURVIVORS * survivors))
