"""Follows Pintor et al.'s protocol: fix the loss landscape, fix the optimisation, and check again.

`diagnosis.py` does the first part and `scheduler.py` the second. This module runs them, and then
works out which indicators still trigger. `repair`, `ioaf run --repair` and the search all use it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attacks import Batch, Problem, Surrogate, moves
from ...attacks.surrogates import Landscape
from ...core import Goal, Threat, beside, current_isolation, on_host, precise, row_numbers
from ...core.progress import Show, name_activity
from ...evaluation.identity import named
from ...indicators.unconstrained_failure import unbounded_survivors
from ...reporting import Accuracy, Evaluation, Indicator, Step, Thresholds
from ...reporting.combine import leading_to
from ...reporting.data import Records
from ...reporting.segmentation import columns_of
from . import pixels
from .certified import in_doubt
from .diagnosis import Diagnosis, diagnose
from .plan import GRADIENT_FREE, POLISH
from .scheduler import Scheduler
from .state import State

_SURVEYED_SAMPLES = 16
_UNBOUNDED_STEPS = 30


class Protocol:
    """Repairs the evaluation whose best points the problem holds, going on from a stored `state`.

    After `run`, `surrogate` is the best one that changes whole layers, `obstacles` names what stops
    or bends the model's gradient, and `remaining` has the indicators that still trigger.
    `certified` flags the samples that need little attack.
    """

    def __init__(
        self, problem: Problem, state: State | None = None, certified: Tensor | None = None
    ) -> None:
        self.problem = problem
        self.state = state or State()
        self._certified = certified
        self.surrogate = Surrogate(problem)
        self.obstacles: list[str] = []
        self.remaining: list[Indicator] = []
        self.returned: list[Tensor] = []  # The user's attack has returned these valid points.
        self.miou_points: Tensor | None = None  # In a segmentation, these give the lowest mIoU.
        self._is_finished = True

    def run(
        self,
        before: Evaluation,
        budget: int,
        show: Show,
        after_batch: Callable[[], None] = lambda: None,
    ) -> "Protocol":
        """Repair the evaluation `before` with at most `budget` queries per sample, and return self.

        `show` reports progress, and `after_batch` is called whenever the state can be stored.
        """
        problem = self.problem
        arrays = self.state.arrays
        is_resumed = bool(arrays)
        if not problem.threat.largest_eps or not (is_resumed or len(problem.unbroken)):
            return self
        if not is_resumed:
            # The draws that chose a point flatter it, so a random model is scored afresh.
            robust = problem.verified() if problem.random else problem.best.robust.clone()
            arrays.update(
                before=on_host(robust), surveyed=on_host(problem.unbroken[:_SURVEYED_SAMPLES])
            )
        name_activity("looking for obstacles")
        current_isolation().reseed(-1)
        diagnosis = diagnose(problem, before, torch.from_numpy(arrays["surveyed"]))
        self.surrogate = diagnosis.by_layers.surrogate
        self.obstacles = [named(obstacle) for obstacle in diagnosis.obstacles]
        self._is_finished = False
        if problem.goal.is_by_pixel:
            self._attack_pixels(diagnosis, budget, show, after_batch)
        elif budget:
            scheduler = Scheduler(diagnosis, self.state, budget, show, after_batch, self._certified)
            self._is_finished = scheduler.run()
        if len(in_doubt(problem, self._certified)):
            may_query = budget > 0 and self._affords_unbounded_test(diagnosis, budget)
            self._is_finished &= may_query
            self.remaining = self._remaining(diagnosis, may_query=may_query)
        return self

    def _attack_pixels(
        self, diagnosis: Diagnosis, budget: int, show: Show, after_batch: Callable[[], None]
    ) -> None:
        """Lower the pixel accuracy, and then the mIoU if the budget has room for both."""
        problem = self.problem
        first_points = on_host(precise(problem.best.points)).copy()
        first_points = self.state.arrays.setdefault("first points", first_points)
        affords_miou = budget >= 2 * pixels.QUERIES_FOR_MIOU
        if affords_miou:
            budget -= pixels.QUERIES_FOR_MIOU
        if budget:
            scheduler = pixels.PixelScheduler(diagnosis, self.state, budget, show, after_batch)
            self._is_finished = scheduler.run() and affords_miou
        show("Lower the mIoU", 1.0)
        current_isolation().reseed(-1)
        others = [beside(first_points, problem.best.points).to(problem.best.points), *self.returned]
        self.miou_points = pixels.lowest_miou(diagnosis.strongest, others, attacks=affords_miou)
        # Such a point may happen to have the fewest right pixels too.
        problem.keep(problem.all_rows, problem.verify(problem.all_rows, self.miou_points))

    @property
    def doubts(self) -> dict[str, Any]:
        """The fields of an `Evaluation` that decide the repaired accuracy's verdict."""
        codes = [indicator.code for indicator in self.remaining]
        return {"remaining": codes, "repair_unfinished": not self._is_finished}

    def results(self) -> tuple[list[Step], Records]:
        """Return the report's steps and its records of each sample, both from fresh passes."""
        problem = self.problem
        if not problem.goal.is_by_pixel:
            robust = problem.verified()
            return self.state.results(on_host(robust)), {"repaired": robust.tolist()}
        judge = problem.make_judge()
        columns = columns_of("repaired", judge.pixel_counts(problem.best.points).tolist())
        columns["counts_lowest_miou"] = columns["counts_repaired"]
        if self.miou_points is not None:
            lowest = columns_of("lowest_miou", judge.pixel_counts(self.miou_points).tolist())
            columns["counts_lowest_miou"] = lowest["counts_lowest_miou"]
        accuracy = Accuracy.of(columns).repaired or 0.0
        return leading_to(accuracy, self.state.steps, samples=1), columns

    def _affords_unbounded_test(self, diagnosis: Diagnosis, budget: int) -> bool:
        """That test comes on top of the budget, unless each of its gradients takes many queries."""
        queries_per_step = diagnosis.strongest.surrogate.queries
        queries = Thresholds.probe_samples * _UNBOUNDED_STEPS * queries_per_step
        return queries_per_step == 1 or self.state.spent + queries <= budget * len(self.problem)

    def _remaining(self, diagnosis: Diagnosis, *, may_query: bool) -> list[Indicator]:
        landscape = diagnosis.strongest
        surrogate = landscape.surrogate
        remaining = []
        if not landscape.has_gradients or self._is_learned_gradient_outdone(diagnosis):
            remaining.append(Indicator.UNAVAILABLE_GRADIENTS)
        may_be_smoothed = bool(surrogate.changes) or surrogate.rescores
        is_still_unstable = self.problem.random or not may_be_smoothed
        if Indicator.UNSTABLE_PREDICTIONS in diagnosis.triggered and is_still_unstable:
            remaining.append(Indicator.UNSTABLE_PREDICTIONS)
        if self._is_incomplete(diagnosis):
            remaining.append(Indicator.INCOMPLETE_OPTIMISATION)
        if diagnosis.follows_only_parts and not self._part_decides(surrogate):
            remaining.append(Indicator.TRANSFER_FAILURE)
        if landscape.has_gradients and may_query and self._fails_unbounded(diagnosis):
            remaining.append(Indicator.UNCONSTRAINED_FAILURE)
        return remaining

    def _part_decides(self, surrogate: Surrogate) -> bool:
        """Return whether the model does what the networks inside it say, on all best points.

        The broken samples' points lie close to the boundary, so any other rule shows on them. A
        network that we call by itself may be one that the model never asks. On a random model two
        passes differ anyway, and I2 remains for that.
        """
        problem = self.problem
        if problem.random:
            return True
        if not surrogate.faithful:
            return False

        def agrees_on(batch: Batch) -> bool:
            points = problem.best.points[batch.rows].to(batch.threat.clean)
            scores, output = surrogate.on(batch)(points)
            return torch.equal(batch.goal.is_adversarial(scores), batch.goal.is_adversarial(output))

        return all(problem.in_batches(agrees_on, problem.all_rows))

    def _is_learned_gradient_outdone(self, diagnosis: Diagnosis) -> bool:
        """Return whether a search without gradients has broken what a learned gradient missed."""
        if not diagnosis.follows_learned_gradient:
            return False
        steps = self.state.results(on_host(self.problem.best.robust))
        return any(step.gain > 0 for step in steps if step.action.startswith(GRADIENT_FREE))

    def _is_incomplete(self, diagnosis: Diagnosis) -> bool:
        """Decide I4 on the survivors that got a long run from their best points, if any did."""
        indicator = Indicator.INCOMPLETE_OPTIMISATION
        if self.problem.goal.is_by_pixel:  # Its scheduler ends only when the losses have settled.
            return not self._is_finished and indicator in diagnosis.triggered
        tries = self.state.tries.get(POLISH)
        if tries is None or not tries.any():
            return indicator in diagnosis.triggered
        survivors = on_host(self.problem.unbroken)
        polished = survivors[tries[survivors] > 0]
        improving = int(np.count_nonzero(self.state.arrays["improving"][polished]))
        return indicator.triggers(improving, len(polished), vars(Thresholds()))

    def _fails_unbounded(self, diagnosis: Diagnosis) -> bool:
        """Decide I6: whether a descent on the surrogate fails even with the bound lifted."""
        problem = self.problem
        if problem.threat.is_manipulated:  # The manipulation bounds the attack at any eps.
            return False
        if problem.goal.is_by_pixel:  # An image has no single success.
            return False
        if problem.model.readout.detector:  # It may well reject all that is far from its input.
            return False

        def rerun(landscape: Landscape, lifted: Threat, goal: Goal, _visit: object) -> Tensor:
            attack = moves.UNBOUNDED.attack(landscape, _UNBOUNDED_STEPS)
            batch = Batch(row_numbers(len(lifted.clean)), lifted, goal)
            return replace(attack, start=lifted.start_of_descent())(batch)

        batch = problem.batch(problem.unbroken[: Thresholds.probe_samples])
        threat = batch.threat
        reruns = [partial(rerun, tried) for tried in (diagnosis.strongest, *diagnosis.supplements)]
        return len(unbounded_survivors(problem.model, threat, batch.goal, reruns, threat.span)) > 0
