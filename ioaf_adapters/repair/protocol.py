"""Pintor et al.'s protocol: mend the landscape, attack, mend the optimisation, and repeat."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..engine import objectives
from ..engine.arena import Arena, Task, share
from ..engine.descent import Descent, RandomSearch
from ..engine.progress import Tell
from ..engine.surrogate import Change, Surrogate
from ..indicators.thresholds import Thresholds
from ..indicators.unconstrained import unconstrained_failure
from ..report.data import Evaluation, Finding, Step
from ..report.verdicts import verdict
from ..tracing.goal import Goal
from ..tracing.threat import Threat
from .landscape import survey

_RIVALS = 9
_ROUNDS = 3
_EOT = 8

_HOW = {
    "identity": "Replace the layer {layer!r} with mitigations.BPDA(layer).",
    "secant": "Replace the layer {layer!r} with mitigations.BPDA(layer, width={width:.3g}).",
    "logits": "Attack mitigations.Logits(model, {layer!r}).",
}


class Protocol:
    """`before` is the evaluation to repair, whose best points the arena holds."""

    def __init__(self, arena: Arena, before: Evaluation | None, budget: int, tell: Tell) -> None:
        self.arena, self.steps = arena, list[Step]()
        self.remaining: list[str] = []
        self.surrogate = Surrogate(arena)
        indicators = before.indicators if before else {}
        self._triggered = {code for code in indicators if indicators[code].status == "triggered"}
        self._on_target = bool(before and before.on_target)
        self._tell, self._start = tell, arena.queries
        self._budget = budget * len(arena.points)
        self._unsettled: set[int] = set()
        self.rough = self.has_gradients = False

    def run(self) -> "Protocol":
        arena = self.arena
        if not len(arena.unbroken) or not arena.threat.largest_eps:
            return self
        self.rough = "I2" in self._triggered and not arena.random
        landscape = survey(arena, misleading=self.rough or "I6" in self._triggered)
        self.surrogate, self.has_gradients = landscape.surrogate, landscape.has_gradients
        self._loss = partial(objectives.cross_entropy, temperature=landscape.temperature)
        self._draws = _EOT if arena.random else 1
        if self.has_gradients:
            self._mend_landscape(landscape.temperature)
            self._mend_optimisation()
        stuck = self.has_gradients and self._fails_unbounded()
        if stuck or self.rough or not self.has_gradients:
            self._go_without_gradients(stuck)
        flags = {
            "I1": not self.has_gradients,
            "I2": "I2" in self._triggered and (arena.random or not self.surrogate.changes),
            "I4": self._is_incomplete(),
            "I6": stuck,
        }
        self.remaining = [code for code in flags if flags[code] and len(arena.unbroken)]
        return self

    def _do(
        self,
        indicators: str,
        mitigation: str,
        action: str,
        how: str,
        attacks: Sequence[tuple[Callable[[Task], Tensor], int]],
    ) -> float:
        """Run each attack, given with its queries per sample, on the samples it can afford."""
        arena, began, queries, gain = self.arena, time.monotonic(), self.arena.queries, 0.0
        for attack, cost in attacks:
            spent = arena.queries - self._start
            self._tell(action, min(0.95, len(self.steps) / 7))
            rows = arena.unbroken
            affordable = max(0, self._budget - spent) // cost
            if affordable < len(rows):  # the closest misses first
                rows = rows[arena.margin[rows].argsort().cpu()[:affordable]]
            gain += arena.attack(attack, rows)
            if isinstance(attack, Descent):
                self._unsettled = self._unsettled - set(rows.tolist()) | set(attack.unsettled)
        if arena.queries > queries:
            answered = next((code for code in indicators.split() if code in self._triggered), None)
            cost_of = round(time.monotonic() - began, 2), arena.queries - queries
            accuracy = share(arena.standing)
            self.steps.append(
                Step(answered, mitigation, action, how, round(gain, 2), accuracy, *cost_of)
            )
        return gain

    def _descent(
        self, objective: objectives.Objective, steps: int, **options: object
    ) -> tuple[Descent, int]:
        descent = replace(Descent(self.surrogate, objective, steps, self._draws), **options)  # type: ignore[arg-type]
        return descent, steps * (descent.draws + bool(descent.noise) + 2 * descent.estimates)

    def _mend_landscape(self, temperature: float) -> None:
        changes: Sequence[Change] = self.surrogate.changes
        actions = [str(each) for each in changes]
        how = [_HOW[each.kind].format(**vars(each)) for each in changes]
        if temperature > 1 or (not changes and "I1" in self._triggered):
            actions.append("on logits rescaled so that cross-entropy cannot saturate")
            how.append("Attack mitigations.Rescaled(model).")
        if actions:
            first = self._descent(self._loss, 30 if self.arena.random else 50)
            self._do("I1 I5 I6 I2", "M1", "Attack " + ", ".join(actions), " ".join(how), [first])
        if self.arena.random:
            action = f"Average {_EOT} gradients over the model's randomness"
            how_eot = f"Attack mitigations.EOT(model, draws={_EOT})."
            self._do("I2", "M2", action, how_eot, [self._descent(self._loss, 60)])
        elif self.rough:
            smoothed = self._descent(self._loss, 40, draws=2, noise=0.5)
            how_noise = "Attack mitigations.EOT(model, draws=2, noise=eps / 2)."
            self._do("I2", "M2", "Average gradients over input noise", how_noise, [smoothed])

    def _mend_optimisation(self) -> None:
        arena = self.arena
        if not arena.random:
            action = "Take 100 steps that shrink from twice eps to nothing"
            how = "Use mitigations.more_steps(attack), or APGD."
            mitigation = "M5" if self._on_target else "M4"
            action = "Attack the target itself. " * self._on_target + action
            self._do("I5 I4 I3", mitigation, action, how, [self._descent(self._loss, 100)])
        scores = arena.model.scores(arena.threat.clean)
        rivals = objectives.rivals_of(scores, arena.goal, 3 if arena.random else _RIVALS)
        steps, draws = 30, {"draws": _EOT // 2} if arena.random else {}
        self._do(
            "I6",
            "M6",
            f"Aim at each of the {len(rivals)} likeliest wrong classes, by the margin",
            "Attack mitigations.Margin(model, x, y, place=k) for each k, or use APGD-T.",
            [self._descent(objectives.towards(it, False), steps, **draws) for it in rivals],
        )
        if arena.goal.reject is not None:
            self._do(
                "I5 I6",
                "M5",
                "Make the reject class one more rival to beat",
                "Attack mitigations.Margin(model, x, y, reject=...).",
                [
                    self._descent(objectives.towards(it, True), steps, **draws)
                    for it in rivals[: 1 if arena.random else None]
                ],
            )
        for number in range(1 if arena.random or self.rough else _ROUNDS):
            steps = 60 if arena.random else 100 * 2**number
            loss = objectives.margin if not arena.random else self._loss
            polish = self._descent(loss, steps, start=arena.points, first=1.0 / (number + 1))
            action = f"Go on from the best points for {steps} shorter steps"
            gain = self._do("I4", "M4", action, "Use mitigations.more_steps(attack).", [polish])
            if not gain and not self._is_incomplete():
                break

    def _is_incomplete(self) -> bool:
        """I4 for the mended attack."""
        standing = set(self.arena.unbroken.tolist())
        return len(self._unsettled & standing) > Thresholds.convergence_share * len(standing)

    def _fails_unbounded(self) -> bool:
        """I6 for the mended attack."""
        arena = self.arena
        if not len(arena.unbroken) or arena.queries - self._start >= self._budget:
            return False
        task = next(arena.tasks(arena.unbroken[: Thresholds.probe_samples]))

        def rerun(threat: Threat, goal: Goal, _: object) -> Tensor:
            lifted = Task(torch.arange(len(threat.clean)), threat, goal)
            return Descent(self.surrogate, self._loss, 30, first=0.1, start=threat.clean)(lifted)

        failed = unconstrained_failure(
            arena.model, task.threat, task.goal, [rerun], task.threat.span
        )
        return len(failed) > 0

    def _go_without_gradients(self, stuck: bool) -> None:
        arena = self.arena
        why = "since gradients miss what lies between the model's jumps"
        if not self.has_gradients:
            why = "since what withholds them is buried in a forward pass or a function"
        elif stuck:
            why = "since following them fails even without a bound"
        for _ in range(2):
            attack: tuple[Callable[[Task], Tensor], int]
            if arena.threat.p == math.inf and not arena.random:
                first = 0.02 if self.has_gradients and not stuck else 0.3
                queries = 1000 if self.rough else 300 if self.has_gradients else 2000
                left = self._budget - (arena.queries - self._start)
                queries = max(1, min(queries, left // max(1, len(arena.unbroken))))
                attack = (
                    RandomSearch(self.surrogate, objectives.margin, queries, arena.points, first),
                    queries,
                )
            else:
                attack = self._descent(
                    objectives.margin, 40, estimates=25, start=arena.points, first=4.0
                )
            how = "Add a gradient-free attack, such as Square."
            if self._do("I1 I2 I6", "M6", f"Search without gradients, {why}", how, [attack]) < 0.5:
                break


def with_repair(evaluation: Evaluation, steps: list[Step], standing: Tensor) -> Evaluation:
    """An adversarial example proves a figure too high, whatever the indicators said."""
    accuracy = replace(evaluation.accuracy, repaired=share(standing))
    findings = [each for each in evaluation.findings if each.code != "repaired"]
    gain = ((accuracy.best_point or 0) - share(standing)) * len(standing)
    if gain > (math.sqrt(len(standing)) / 4 if evaluation.random_model else 0.5):
        message = f"A stronger attack broke {gain:.0f} more of the {len(standing)} samples."
        findings.append(Finding("repaired", message, "unreliable"))
    return replace(
        evaluation,
        accuracy=accuracy,
        repair=steps,
        findings=findings,
        verdict=verdict(evaluation.indicators, findings),
        records=evaluation.records | {"repaired": standing.tolist()},
    )
