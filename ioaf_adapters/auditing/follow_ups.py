"""--repair, --checks and --search: what is done to each evaluation beyond watching it.

Each batch waits with its points until the program ends, or until its model's weights are about
to change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..checks import metrics, reporting
from ..checks.sanity import Checklist
from ..checks.subject import Subject
from ..engine.arena import Arena
from ..engine.progress import Tell, bar
from ..indicators.count import describe_error
from ..indicators.tally import Tally
from ..patching.case import Measured
from ..patching.identity import Fingerprint
from ..patching.session import Session
from ..repair.protocol import Protocol, with_repair
from ..report.data import Evaluation, Finding, Found
from ..search.algorithm import find
from ..search.attack import REPAIR_BUDGET
from ..search.space import Budget
from ..tracing.anatomy import Anatomy, dissect
from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat
from .plan import Plan

_CHECKED_SAMPLES = 200
_CPU = torch.device("cpu")


@dataclass
class _Waiting:
    tally: Tally
    model: Model
    anatomy: Anatomy
    weights: int
    modes: list[bool]
    batches: list[tuple[Threat, Goal, Tensor, Tensor]] = field(default_factory=list)


class FollowUps:
    def __init__(self, plan: Plan, session: Session) -> None:
        self._session = session
        wanted = {"repair": _repair, "checks": _check, "search": _search}
        self._jobs = {name: job for name, job in wanted.items() if getattr(plan, name)}
        self._waiting: dict[int, _Waiting] = {}

    def add(self, call: Measured) -> None:
        if not self._jobs or call.recorder.goal is None:
            return
        described = call.recorder.call
        model = (call.target or described.model).differentiable()
        model = Model(
            model.forward, model.source, model.device or call.returned.device, len(call.returned)
        )
        if id(call.tally) not in self._waiting:
            anatomy = dissect(model.source)
            weights, modes = (
                Fingerprint.of(anatomy.weights()).digest,
                [it.training for it in anatomy.modules],
            )
            self._waiting[id(call.tally)] = _Waiting(call.tally, model, anatomy, weights, modes)
        everyone = torch.arange(len(call.returned))
        threat, goal = (
            described.threat.select(everyone, _CPU),
            call.recorder.goal.select(everyone, _CPU),
        )
        points = (
            each.to(threat.clean, copy=True) for each in (call.outcome.fix.points, call.returned)
        )
        self._waiting[id(call.tally)].batches.append((threat, goal, *points))  # type: ignore[arg-type]

    def clear(self) -> None:
        self._waiting.clear()

    def run(self, changing: set[int] | None = None) -> None:
        """All that waits, or that whose weights include these tensors."""
        for key, waiting in list(self._waiting.items()):
            if changing is None or changing & set(map(id, waiting.anatomy.parameters())):
                del self._waiting[key]
                if self._session.holds(waiting.tally) and not waiting.tally.hidden:
                    for name, job in self._jobs.items():
                        self._attempt(name, job, waiting)
                    self._session.observer.after_call()

    def _attempt(
        self, name: str, job: Callable[[Arena, _Waiting, Tell], None], waiting: _Waiting
    ) -> None:
        try:
            if Fingerprint.of(waiting.anatomy.weights()).digest != waiting.weights:
                raise ValueError("the program has changed the model's weights since")
            arena = _arena(waiting)
            with bar(name, True) as tell, arena.entered(prepare=partial(_as_it_was, waiting)):
                job(arena, waiting, tell)
        except Exception as error:
            message = f"--{name} was not done: {describe_error(error)}."
            waiting.tally.findings[name] = Finding("not-measured", message, "not_checked")


def _as_it_was(waiting: _Waiting) -> None:
    for module, training in zip(waiting.anatomy.modules, waiting.modes, strict=True):
        module.training = training


def _arena(waiting: _Waiting) -> Arena:
    threats, goals = [it[0] for it in waiting.batches], [it[1] for it in waiting.batches]
    first = threats[0]
    if not first.p or not math.isfinite(first.largest_eps) or waiting.tally.heading.norm is None:
        raise ValueError("it needs a Linf, L2 or L1 ball, and the attack has none")

    def joined(name: str) -> object:
        values = [getattr(each, name) for each in threats]
        if not any(isinstance(each, Tensor) for each in values):
            return values[0] if name == "mask" else (min if name == "low" else max)(values)
        return torch.cat(
            [
                torch.as_tensor(it).expand_as(each.clean)
                for it, each in zip(values, threats, strict=True)
            ]
        )

    parts = {name: joined(name) for name in ("clean", "eps", "low", "high", "mask")}
    threat = replace(first, **parts, minimal=False)  # type: ignore[arg-type]
    goal = replace(goals[0], labels=torch.cat([each.labels for each in goals]))
    return Arena(waiting.model, threat, goal, 0)


def _amend(waiting: _Waiting, change: Callable[[Evaluation], Evaluation]) -> None:
    """Unless the evaluation has grown since, as it does when a checkpoint is loaded again."""
    samples = waiting.tally.samples
    waiting.tally.amend.append(lambda each: change(each) if each.samples == samples else each)


def _repair(arena: Arena, waiting: _Waiting, tell: Tell) -> None:
    best = torch.cat([batch[2] for batch in waiting.batches])
    arena.attack(lambda task: best[task.rows], arena.everyone)
    steps = Protocol(arena, waiting.tally.evaluation(), REPAIR_BUDGET, tell).run().steps
    _amend(waiting, partial(with_repair, steps=steps, standing=arena.verified()))


def _check(arena: Arena, waiting: _Waiting, tell: Tell) -> None:
    """The program's points are the attack under test. Where it must run again, our PGD does."""
    if arena.goal.targeted:
        raise ValueError("the checks are for untargeted attacks")
    arena = arena.fork(arena.everyone[:_CHECKED_SAMPLES])
    returned = torch.cat([batch[3] for batch in waiting.batches])
    checked = Checklist(arena, Subject(None, arena.threat.largest_eps), (), False).run(
        tell, returned
    )
    measured = metrics.measure(arena)
    found = checked.checks, checked.robust_accuracy, len(arena.points)
    _amend(waiting, lambda each: reporting.with_checks(each, *found))
    _amend(
        waiting, partial(replace, metrics=measured.metrics, cross_section=measured.cross_section)
    )


def _search(arena: Arena, waiting: _Waiting, tell: Tell) -> None:
    if arena.goal.targeted:
        raise ValueError("the search is for untargeted attacks")
    best = torch.cat([batch[2] for batch in waiting.batches])
    arena.attack(lambda task: best[task.rows], arena.everyone)
    result = find(arena, Budget(), True, None, tell)
    standing, found = arena.verified(), Found(str(result.attack), result.robust_accuracy)

    def amend(each: Evaluation) -> Evaluation:
        is_lower = each.accuracy.repaired is None or found.accuracy < each.accuracy.repaired
        return replace(with_repair(each, each.repair, standing) if is_lower else each, search=found)

    _amend(waiting, amend)
