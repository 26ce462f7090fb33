"""--repair, --checks and --search: what is done to each evaluation beyond watching it.

Each batch waits with its points until the program ends, or until its model's weights are about
to change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._interruptions import raise_if_interruption
from ..analyses.checks import binarization, metrics
from ..analyses.checks.attack_under_test import AttackUnderTest
from ..analyses.checks.sanity import Checklist
from ..analyses.evaluations import with_checks, with_repair
from ..analyses.progress import Show, bar
from ..analyses.repair import BUDGET
from ..analyses.repair.protocol import Protocol
from ..analyses.search.algorithm import find
from ..analyses.search.budget import Budget
from ..attacks import Problem
from ..core import CPU, Goal, Model, Threat, in_modes, row_numbers, state_of
from ..evaluation.identity import weights_digest
from ..evaluation.measure import Measurement
from ..evaluation.session import Session
from ..evaluation.totals import Totals
from ..handwritten.observing import threads
from ..indicators.counter_attack.threat import attackable
from ..reporting import Check, Evaluation, Finding, describe_error
from .plan import Plan

_CHECKED_SAMPLES = 200
_NOT_RERUN = Check(
    "not_applicable", "the attack cannot be rerun: give it to ioaf.binarization_test"
)
_Change = Callable[[Evaluation], Evaluation]


@dataclass
class _Waiting:
    """An evaluation's model, and the parts of each of its batches, on the CPU."""

    totals: Totals
    model: Model
    weights: int
    modes: dict[nn.Module, bool]
    attack: Any = None  # a copy of the program's, if it can be run again
    threats: list[Threat] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    best: list[Tensor] = field(default_factory=list)
    returned: list[Tensor] = field(default_factory=list)


class FollowUps:
    def __init__(self, plan: Plan, session: Session) -> None:
        self._session = session
        wanted = {"repair": _repair, "checks": _check, "search": _search}
        self._jobs = {name: job for name, job in wanted.items() if getattr(plan, name)}
        self._waiting: dict[Totals, _Waiting] = {}

    def add(self, call: Measurement) -> None:
        if not self._jobs:
            return
        recording, returned = call.recording, call.recording.returned
        if call.totals not in self._waiting:
            model = (call.target or recording.call.model).differentiable()
            device, state = model.device or returned.device, state_of(model.source)
            model = Model(model.forward, model.source, device, readout=model.readout)
            known = weights_digest(state), state.modes()
            is_direct = call.options.target is None and not recording.call.to_user
            attack = call.attack() if call.attack and is_direct and "checks" in self._jobs else None
            self._waiting[call.totals] = _Waiting(call.totals, model, *known, attack)
        waiting, rows = self._waiting[call.totals], row_numbers(len(returned))
        sent = min(len(rows), recording.call.model.batch_size or len(rows))
        waiting.model.batch_size = max(waiting.model.batch_size or 0, sent)
        waiting.threats.append(threat := recording.call.threat.select(rows, CPU))
        waiting.goals.append(recording.goal.select(rows, CPU))
        waiting.best.append(call.outcome.fix.points.to(threat.clean, copy=True))
        waiting.returned.append(returned.to(threat.clean, copy=True))

    def clear(self) -> None:
        self._waiting.clear()

    def run(self, changing: set[int] | None = None) -> None:
        """All that waits, or that whose weights include these tensors."""
        for totals, waiting in list(self._waiting.items()):
            weights = (id(it) for module in waiting.modes for it in module._parameters.values())
            if changing is None or not changing.isdisjoint(weights):
                del self._waiting[totals]
                if any(each is totals for _, each in self._session.shown()):
                    for name in self._jobs:
                        self._attempt(name, waiting, has_program_ended=changing is None)
                    self._session.observer.after_call()

    def _attempt(self, name: str, waiting: _Waiting, *, has_program_ended: bool) -> None:
        try:
            problem = _problem(waiting)
            if weights_digest(problem.state) != waiting.weights:
                raise ValueError("the program has changed the model's weights since")
            protected = threads.thread.latest_passes.protected()
            with protected, bar(name, True) as show, in_modes(waiting.modes), problem.entered():
                waiting.totals.amend(self._jobs[name](problem, waiting, show))
        except Exception as error:
            message = f"--{name} was not done: {describe_error(error)}."
            waiting.totals.note(Finding("not-measured", message, "not_checked"), topic=name)
            if not has_program_ended:
                raise_if_interruption(error)


def _problem(waiting: _Waiting) -> Problem:
    threats, first = waiting.threats, waiting.threats[0]
    if not math.isfinite(first.largest_eps) or waiting.totals.heading.norm is None:
        raise ValueError("it needs an Lp ball, and the attack has none")
    if first.feasible:
        raise ValueError("our attacks cannot keep to a bound that is given as feasible=")

    def joined(name: str) -> Any:
        values = [getattr(each, name) for each in threats]
        if not any(isinstance(each, Tensor) for each in values):
            return values[0] if name == "mask" else (min if name == "low" else max)(values)
        pairs = zip(values, threats, strict=True)
        parts = (torch.as_tensor(it, device=CPU).expand_as(each.clean) for it, each in pairs)
        return torch.cat(list(parts))

    parts = {name: joined(name) for name in ("clean", "eps", "low", "high", "mask")}
    goal = replace(waiting.goals[0], labels=torch.cat([each.labels for each in waiting.goals]))
    if first.feed:
        args = zip(*(each.feed.args for each in threats if each.feed), strict=True)
        parts["feed"] = replace(first.feed, args=tuple(map(torch.cat, args)))
    if (threat := attackable(replace(first, **parts, minimal=False))) is None:
        raise ValueError("an L0 ball needs a box, and room for a whole pixel")
    return Problem(waiting.model, threat, goal, 0)


def _start_from_best(problem: Problem, waiting: _Waiting) -> None:
    best = torch.cat(waiting.best)
    problem.attack(lambda batch: best[batch.rows], problem.all_rows)


def _repair(problem: Problem, waiting: _Waiting, show: Show) -> _Change:
    _start_from_best(problem, waiting)
    protocol = Protocol(problem).run(waiting.totals.evaluation(), BUDGET, show)
    steps, robust = protocol.results()
    return partial(with_repair, steps=steps, robust=robust, **protocol.doubts)


def _check(problem: Problem, waiting: _Waiting, show: Show) -> _Change:
    """The program's points are the attack under test. Where it must run again, our PGD does.

    In the binarization test, nothing but its own attack would do.
    """
    problem, eps = problem.fork(problem.all_rows[:_CHECKED_SAMPLES]), problem.threat.largest_eps
    checklist = Checklist(problem, AttackUnderTest(None, eps), (), False)
    own = None if waiting.attack is None else AttackUnderTest(waiting.attack, eps)
    checked = checklist.run(show, torch.cat(waiting.returned), own)
    checks = checked.checks | ({} if own else {binarization.NAME: _NOT_RERUN})
    found, measured = (checks, checked.robust_accuracy, len(problem)), metrics.measure(problem)
    added: Any = {"metrics": measured.metrics, "cross_section": measured.cross_section}
    return lambda each: replace(with_checks(each, *found), **added)


def _search(problem: Problem, waiting: _Waiting, show: Show) -> _Change:
    problem.model.take_queries()  # those of --repair and --checks are not the search's
    _start_from_best(problem, waiting)
    result = find(problem, Budget(), True, None, show)
    robust, (own,) = problem.verified(), result.report.evaluations
    doubts = {"remaining": own.remaining, "repair_unfinished": own.repair_unfinished}

    def amend(each: Evaluation) -> Evaluation:
        is_lower = each.accuracy.repaired is None or result.robust_accuracy < each.accuracy.repaired
        each = with_repair(each, each.repair, robust, **doubts) if is_lower else each
        return replace(each, search=own.search)

    return amend
