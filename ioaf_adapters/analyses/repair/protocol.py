"""Pintor et al.'s protocol: fix the loss landscape, attack, fix the optimisation, and repeat."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ...attacks import Batch, Descent, Problem, RandomSearch, Surrogate, accuracy_of
from ...attacks.landscape import survey
from ...core import Goal, LossFunction, Threat, losses, on_host, precise, rounding, row_numbers
from ...indicators.incomplete_optimisation import is_improving
from ...indicators.unconstrained_failure import unbounded_survivors
from ...reporting import BY_CODE, Evaluation, Indicator, Step, Thresholds
from ..progress import Show

NO_GRADIENTS, UNSTABLE = Indicator.UNAVAILABLE_GRADIENTS, Indicator.UNSTABLE_PREDICTIONS
SILENT, INCOMPLETE = Indicator.SILENT_SUCCESS, Indicator.INCOMPLETE_OPTIMISATION
TRANSFER, UNBOUNDED = Indicator.TRANSFER_FAILURE, Indicator.UNCONSTRAINED_FAILURE


@dataclass(frozen=True)
class _Effort:
    """All of these were set on the zoo's nine defences (benchmarks/tables.py)."""

    draws: int  # gradients per step
    first_steps: int
    rivals: int
    reject_rivals: int
    long_steps: int
    rounds: int  # of going on from the best points, each twice as long


_DETERMINISTIC, _RANDOM = _Effort(1, 50, 9, 9, 100, 3), _Effort(8, 30, 3, 1, 60, 1)
_RIVAL_STEPS, _SMOOTHED_STEPS, _NES_STEPS, _PAIRS = 30, 40, 40, 25
# Of the random search: after gradients, on a discontinuous model, and with no gradient at all.
_FEW_QUERIES, _MORE_QUERIES, _MOST_QUERIES = 300, 1000, 2000
_FINE_WINDOW, _COARSE_WINDOW = 0.02, 0.3
_SHORT_STEP, _LONG_STEP = 0.1, 4.0  # the first, in eps: in a lifted ball, and under NES
_LIMITS = Thresholds()
_Answers = list[Indicator]  # that a step answers: the first of them that triggered
_MORE_STEPS = "Use mitigations.more_steps(attack)"
_USUAL_STEPS = 7  # of a repair, for the progress bar

_HOW = {
    "identity": "Replace the layer {layer!r} with mitigations.BPDA(layer).",
    "secant": "Replace the layer {layer!r} with mitigations.BPDA(layer, width={width:.3g}).",
    "logits": "Attack mitigations.Logits(model, {layer!r}).",
}


class Protocol:
    """`before` is the evaluation to repair, whose best points the problem holds."""

    def __init__(self, problem: Problem, before: Evaluation, budget: int, show: Show) -> None:
        self.problem, self.surrogate, self.has_gradients = problem, Surrogate(problem), False
        self.steps, self.remaining = list[Step](), list[Indicator]()
        self._triggered = {BY_CODE[code] for code in before.triggered}
        self._on_target, self._show = before.on_target, show
        self._last_query = problem.model.queries + budget * len(problem)
        self._effort = _RANDOM if problem.random else _DETERMINISTIC
        self._discontinuous = UNSTABLE in self._triggered and not problem.random
        self._improving: set[int] = set()  # rows, in the latest descent on each

    def run(self) -> "Protocol":
        problem = self.problem
        if not len(problem.unbroken) or not problem.threat.largest_eps:
            return self
        landscape = survey(problem, misleading=self._discontinuous or UNBOUNDED in self._triggered)
        self.surrogate, self.has_gradients = landscape.surrogate, landscape.has_gradients
        self._loss = partial(losses.log_odds, temperature=landscape.temperature)
        if self.has_gradients:
            self._fix_landscape(landscape.temperature)
            self._fix_optimisation()
        stuck = self.has_gradients and self._fails_unbounded()
        if stuck or self._discontinuous or not self.has_gradients:
            self._go_without_gradients(stuck)
        flags = {
            NO_GRADIENTS: not self.has_gradients,
            UNSTABLE: UNSTABLE in self._triggered
            and (problem.random or not self.surrogate.changes),
            INCOMPLETE: self._is_incomplete(),
            UNBOUNDED: stuck,
        }
        self.remaining = [each for each in flags if flags[each] and len(problem.unbroken)]
        return self

    @property
    def _queries_left(self) -> int:
        return max(0, self._last_query - self.problem.model.queries)

    def _do(self, answers: _Answers, mitigation: str, action: str, how: str, *runs: Any) -> float:
        """Run each attack on the samples that the budget allows, and return how many more broke."""
        problem, gain = self.problem, 0.0
        began, before = time.monotonic(), problem.model.queries
        for attack in runs:
            self._show(action, min(0.95, len(self.steps) / _USUAL_STEPS))
            rows, affordable = problem.unbroken, self._queries_left // attack.queries
            rows = problem.closest(affordable) if affordable < len(rows) else rows
            gain += problem.attack(attack, rows)
            if isinstance(attack, Descent):
                self._improving -= set(rows.tolist())
                for unbroken, curve in attack.curves:
                    falling = is_improving(on_host(precise(curve)), rounding(curve.dtype), _LIMITS)
                    self._improving.update(on_host(unbroken)[falling].tolist())
        if queries := problem.model.queries - before:
            answered = next((each.code for each in answers if each in self._triggered), None)
            seconds = round(time.monotonic() - began, 2)
            result = round(gain, 2), accuracy_of(problem.best.robust), seconds
            self.steps.append(Step(answered, mitigation, action, how, *result, queries))
        return gain

    def _descent(self, loss: LossFunction, steps: int, **options: Any) -> Descent:
        return Descent(self.surrogate, loss, steps, **{"draws": self._effort.draws, **options})

    def _fix_landscape(self, temperature: float) -> None:
        changes, effort = self.surrogate.changes, self._effort
        actions = [str(each) for each in changes]
        advice = [_HOW[each.kind].format(**vars(each)) for each in changes]
        if temperature > 1 or (not changes and NO_GRADIENTS in self._triggered):
            actions.append("on logits rescaled so that cross-entropy cannot saturate")
            advice.append("Attack mitigations.Rescaled(model).")
        if self.surrogate.inset:
            actions.append("just inside the box, where a clamp passes gradients")
            advice.append("Remove the clamp at the start of the model.")
        if actions:
            answers = [NO_GRADIENTS, TRANSFER, UNBOUNDED, UNSTABLE]
            first = self._descent(self._loss, effort.first_steps)
            self._do(answers, "M1", "Attack " + ", ".join(actions), " ".join(advice), first)
        if self.problem.random:
            action = f"Average {effort.draws} gradients over the model's randomness"
            how = f"Attack mitigations.EOT(model, draws={effort.draws})."
            self._do([UNSTABLE], "M2", action, how, self._descent(self._loss, effort.long_steps))
        elif self._discontinuous:
            smoothed = self._descent(self._loss, _SMOOTHED_STEPS, draws=2, noise=0.5)
            how = "Attack mitigations.EOT(model, draws=2, noise=eps / 2)."
            self._do([UNSTABLE], "M2", "Average gradients over input noise", how, smoothed)

    def _fix_optimisation(self) -> None:
        problem, effort, on_target = self.problem, self._effort, self._on_target
        if not problem.random:
            action = f"Take {effort.long_steps} steps that shrink from twice eps to nothing"
            action = "Attack the target itself. " * on_target + action
            answers, how = [TRANSFER, INCOMPLETE, SILENT], f"{_MORE_STEPS}, or APGD."
            long = self._descent(self._loss, effort.long_steps)
            self._do(answers, "M5" if on_target else "M4", action, how, long)
        scores = problem.model.scores(problem.threat.clean)
        rivals = problem.goal.likeliest_rivals(scores, effort.rivals)
        aim = partial(self._descent, steps=_RIVAL_STEPS, draws=max(1, effort.draws // 2))
        action = f"Aim at each of the {len(rivals)} likeliest wrong classes, by the margin"
        how = "Attack mitigations.Margin(model, x, y, place=k) for each k, or use APGD-T."
        attacks = (aim(losses.logit_lead, rivals=it) for it in rivals)
        self._do([UNBOUNDED], "M6", action, how, *attacks)
        if problem.goal.reject is not None:
            past_reject = partial(losses.logit_lead, past_reject=True)
            attacks = (aim(past_reject, rivals=it) for it in rivals[: effort.reject_rivals])
            action = "Make the reject class one more rival to beat"
            how = "Attack mitigations.Margin(model, x, y, reject=...)."
            self._do([TRANSFER, UNBOUNDED], "M5", action, how, *attacks)
        loss: Any = self._loss if problem.random else losses.logit_margin
        for number in range(1 if self._discontinuous else effort.rounds):
            steps = effort.long_steps * 2**number
            polish = self._descent(loss, steps, start=problem.best.points, first=1 / (number + 1))
            action = f"Go on from the best points for {steps} shorter steps"
            gain = self._do([INCOMPLETE], "M4", action, f"{_MORE_STEPS}.", polish)
            if not gain and not self._is_incomplete():
                break

    def _is_incomplete(self) -> bool:
        unbroken = set(self.problem.unbroken.tolist())
        return INCOMPLETE.triggers(len(self._improving & unbroken), len(unbroken), vars(_LIMITS))

    def _fails_unbounded(self) -> bool:
        problem = self.problem
        if not len(problem.unbroken) or not self._queries_left:
            return False
        batch = problem.batch(problem.unbroken[: Thresholds.probe_samples])
        threat, goal = batch.threat, batch.goal

        def rerun(threat: Threat, goal: Goal, _: object) -> Tensor:
            attack = Descent(self.surrogate, self._loss, _RIVAL_STEPS, start=threat.clean)
            lifted = Batch(row_numbers(len(threat.clean)), threat, goal)
            return replace(attack, first=_SHORT_STEP)(lifted)

        return len(unbounded_survivors(problem.model, threat, goal, [rerun], threat.span)) > 0

    def _go_without_gradients(self, stuck: bool) -> None:
        problem, loss = self.problem, losses.logit_margin
        why, queries = "gradients miss what lies between the model's jumps", _FEW_QUERIES
        if not self.has_gradients:
            why = "what withholds them is buried in a forward pass or a function"
            queries = _MOST_QUERIES
        elif stuck:
            why = "following them fails even without a bound"
        window = _COARSE_WINDOW if stuck or not self.has_gradients else _FINE_WINDOW
        queries = _MORE_QUERIES if self._discontinuous else queries
        action = f"Search without gradients, since {why}"
        how = "Add a gradient-free attack, such as Square."
        estimated = partial(self._descent, loss, _NES_STEPS, estimates=_PAIRS, first=_LONG_STEP)
        for _ in range(2):
            start, left = problem.best.points, self._queries_left // max(1, len(problem.unbroken))
            attack: Any = estimated(start=start)
            if problem.threat.p == math.inf and not problem.random:
                attack = RandomSearch(self.surrogate, loss, min(queries, left or 1), start, window)
            if self._do([NO_GRADIENTS, UNSTABLE, UNBOUNDED], "M6", action, how, attack) < 0.5:
                break
