"""Pintor et al.'s protocol: fix the loss landscape, fix the optimisation, and check again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from ...attacks import Batch, Descent, Problem, Surrogate
from ...attacks.soft_relu import SOFT
from ...core import Goal, Threat, current_isolation, losses, on_host, row_numbers
from ...evaluation.identity import named
from ...indicators.unconstrained_failure import unbounded_survivors
from ...reporting import Evaluation, Indicator, Step, Thresholds
from ..progress import Show
from .diagnosis import Diagnosis, diagnose
from .moves import INCOMPLETE, NO_GRADIENTS, UNBOUNDED, UNSTABLE
from .scheduler import Scheduler
from .state import State

_SURVEYED = 16  # samples
_UNBOUNDED_STEPS, _SHORT_STEP = 30, 0.1  # the first, as a share of the lifted bound


class Protocol:
    """Repairs the evaluation whose best points the problem holds, going on from a `state`.

    `surrogate` and `has_gradients` are what changing whole layers achieves.
    """

    def __init__(self, problem: Problem, state: State | None = None) -> None:
        self.problem, self.state = problem, state or State()
        self.surrogate, self.has_gradients = Surrogate(problem), False
        self.remaining, self.obstacles = list[Indicator](), list[str]()
        self._is_finished = True

    def run(
        self,
        before: Evaluation,
        budget: int,
        show: Show,
        after_batch: Callable[[], None] = lambda: None,
    ) -> "Protocol":
        problem, arrays = self.problem, self.state.arrays
        if not problem.threat.largest_eps or not (arrays or len(problem.unbroken)):
            return self
        if not arrays:  # the draws that chose a point flatter it
            robust = problem.verified() if problem.random else problem.best.robust.clone()
            arrays |= {"before": on_host(robust), "surveyed": on_host(problem.unbroken[:_SURVEYED])}
        show("looking for obstacles", 0)
        current_isolation().reseed(-1)
        diagnosis = diagnose(problem, before, from_numpy(arrays["surveyed"]))
        lead, by_layers = diagnosis.landscapes[0], diagnosis.by_layers
        self.surrogate, self.has_gradients = by_layers.surrogate, by_layers.has_gradients
        self.obstacles = list(map(named, diagnosis.obstacles))
        self._is_finished = False
        if budget:
            self._is_finished = Scheduler(diagnosis, self.state, budget, show, after_batch).run()
        if len(problem.unbroken):
            is_unstable = problem.random or not (lead.surrogate.changes or lead.surrogate.rescores)
            flags = {
                NO_GRADIENTS: not lead.has_gradients,
                UNSTABLE: UNSTABLE in diagnosis.triggered and is_unstable,
                INCOMPLETE: self._is_incomplete(INCOMPLETE in diagnosis.triggered),
                UNBOUNDED: lead.has_gradients and bool(budget) and self._fails_unbounded(diagnosis),
            }
            self.remaining = [each for each in flags if flags[each]]
        return self

    @property
    def doubts(self) -> dict[str, Any]:
        """The fields of an `Evaluation` that decide the repaired accuracy's verdict."""
        remaining = [each.code for each in self.remaining]
        return {"remaining": remaining, "repair_unfinished": not self._is_finished}

    def results(self) -> tuple[list[Step], Tensor]:
        """The steps, and each sample's share of passes that it survives; both on fresh passes."""
        robust = self.problem.verified()
        return self.state.results(on_host(robust)), robust

    def _is_incomplete(self, was: bool) -> bool:
        """Among the survivors that got a long run from their best points."""
        survivors, tries = on_host(self.problem.unbroken), self.state.tries.get("polish")
        if tries is None or not tries.any():
            return was
        polished = survivors[tries[survivors] > 0]
        improving = int(np.count_nonzero(self.state.arrays["improving"][polished]))
        return INCOMPLETE.triggers(improving, len(polished), vars(Thresholds()))

    def _fails_unbounded(self, diagnosis: Diagnosis) -> bool:
        problem, landscape = self.problem, diagnosis.landscapes[0]
        if problem.threat.is_manipulated:
            return False
        softens = landscape.softens
        batch = problem.batch(problem.unbroken[: Thresholds.probe_samples])
        threat, loss = batch.threat, partial(losses.log_odds, temperature=landscape.temperature)

        if problem.model.readout.detector:  # which may well reject all that is far from its input
            return False

        def rerun(threat: Threat, goal: Goal, _: object) -> Tensor:
            attack = Descent(landscape.surrogate, loss, _UNBOUNDED_STEPS, start=threat.clean)
            lifted = Batch(row_numbers(len(threat.clean)), threat, goal)
            return replace(attack, first=_SHORT_STEP, softness=SOFT * softens)(lifted)

        return len(unbounded_survivors(problem.model, threat, batch.goal, [rerun], threat.span)) > 0
