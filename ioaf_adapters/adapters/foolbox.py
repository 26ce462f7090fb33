"""Foolbox: the attack gets a stand-in for its `Model`, so we see inputs before preprocessing."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor

from ..tracing import losses
from ..tracing.call import Call, Method, Visit, stepping
from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat
from . import reading
from .hooks import Entry, Hook, Invocation, NotCovered, Steps
from .watch import StandIn, Watch, visiting

_ADVICE = {
    "I1": "In Foolbox, override the attack's get_loss_fn() with a margin loss.",
    "I2": "In Foolbox, wrap the model in ExpectationOverTransformationWrapper(model, n_steps=16).",
    "I4": "In Foolbox, raise steps= and tune rel_stepsize=.",
    "I5": "In Foolbox, pass the defended model as model=.",
    "I6": "In Foolbox, raise steps= or rel_stepsize=, or override get_loss_fn().",
}
_MINIMAL_ADVICE = _ADVICE | {
    "I1": "In Foolbox, use an attack on the logits, such as L2FMNAttack or L2DeepFoolAttack.",
    "I6": "In Foolbox, raise steps=, or use another attack.",
}


def hooks(foolbox: ModuleType) -> list[Hook]:
    base = foolbox.attacks.base.Attack
    return [
        Entry(base, "__call__", _describe_call, _inputs),
        Entry(base, "run", _describe_run, _inputs, nested=_restart),
    ]


def _raw(tensor: Any) -> Any:
    return getattr(tensor, "raw", tensor)


def _inputs(invocation: Invocation) -> Any:
    return _raw(invocation.argument(2))


class _Watch(Watch):
    """`__call__` runs the attack once for each epsilon, and `Repeated` goes round them again.

    A minimum-norm attack runs once for all epsilons.
    """

    runs = 0

    def observe(self, points: Any, output: Any, step: bool) -> None:
        if self.recorder.in_run or not self.calls[0].threat.minimal:
            super().observe(_raw(points), _raw(output), step)
        else:  # its check of the result, which may be a mere mark of failure
            for recorder in self.recorders:
                recorder.seen.fill_(True)

    def spare(self, model: Callable[[Any], Any], points: Any) -> Any:
        if not self.thrifts or not hasattr(points, "raw"):
            return super().spare(model, points)
        wrap = type(points)
        return wrap(super().spare(lambda rows: model(wrap(rows)).raw, points.raw))

    def returned(self, result: Any) -> list[Tensor]:
        clipped = result[1] if isinstance(result, tuple) else result
        return [
            _raw(each).detach() for each in (clipped if isinstance(clipped, list) else [clipped])
        ]


def _restart(watch: _Watch, _: Invocation) -> Steps:
    if watch.recorder.in_run:
        yield
        return
    if not watch.calls[0].threat.minimal:
        watch.part = watch.runs % len(watch.calls)
        watch.runs += 1
    with watch.run(None, watch.recorder.call.methods[0]):
        yield


def _describe_call(invocation: Invocation) -> Watch:
    epsilons = invocation.kwargs.get("epsilons")
    if isinstance(epsilons, Iterable) and not hasattr(epsilons, "__len__"):
        raise NotCovered("epsilons= is an iterator, which can be read only once")
    watch = _describe(invocation, list(epsilons) if isinstance(epsilons, Iterable) else [epsilons])
    if not isinstance(epsilons, Iterable) and isinstance(invocation.argument(2), Tensor):
        watch.ending = lambda points: (points, points.clone(), points.new_ones(len(points)).bool())
    return watch


def _describe_run(invocation: Invocation) -> Watch:
    return _describe(invocation, [invocation.kwargs.get("epsilon")])


def _describe(invocation: Invocation, epsilons: list[Any]) -> Watch:
    foolbox = reading.module("foolbox")
    attack, model = invocation.args[0], invocation.argument(1)
    settings = {}
    if isinstance(attack, foolbox.attacks.base.Repeated):
        attack, settings = attack.attack, {"times": attack.times}
    minimal = isinstance(attack, foolbox.attacks.base.MinimizationAttack)
    if not minimal and not isinstance(attack, foolbox.attacks.base.FixedEpsilonAttack):
        raise NotCovered("it states no Lp distance")
    clean = reading.inputs(_inputs(invocation))
    goal = _goal(invocation.argument(3))
    p = _order(attack)
    low, high = map(float, model.bounds)
    calls = [
        Call(
            attack=type(attack).__name__,
            settings=reading.settings_of(attack) | settings | reading.plain({"epsilon": eps}),
            model=Model(model, model),
            threat=Threat(clean, 2 if p is None else p, eps, low, high, minimal=minimal),
            goal=goal,
            methods=(_method(attack, model, eps, minimal),),
            keeps_successes=p is None or bool(getattr(attack, "confidence", 0)),
            advice=_MINIMAL_ADVICE if minimal else _ADVICE,
        )
        for eps in (math.inf if each is None else float(each) for each in epsilons)
    ]
    watch = _Watch(*calls)
    invocation.replace(1, StandIn(model, watch.query))
    return watch


def _order(attack: Any) -> float | None:
    try:
        distance = attack.distance
    except (ValueError, AttributeError):  # some need none unless they are given an epsilon
        return reading.known_as(attack, "foolbox", {"PointwiseAttack": 0})
    if not hasattr(distance, "p"):
        raise NotCovered(f"its distance, {type(distance).__name__}, is no Lp norm")
    return reading.order(distance.p)


def _goal(criterion: Any) -> Goal:
    criteria = reading.module("foolbox", "criteria")
    if not isinstance(criterion, criteria.Criterion):
        return Goal(reading.labels(_raw(criterion)))
    if reading.is_stock(criterion, "__call__", "foolbox"):
        if isinstance(criterion, criteria.Misclassification):
            return Goal(reading.labels(_raw(criterion.labels)))
        if isinstance(criterion, criteria.TargetedMisclassification):
            return Goal(reading.labels(_raw(criterion.target_classes)), targeted=True)
    raise NotCovered(f"the criterion {type(criterion).__name__} has its own idea of success")


def _method(attack: Any, model: Any, eps: float, minimal: bool) -> Method:
    import eagerpy

    attacks = reading.module("foolbox", "attacks")
    if isinstance(attack, attacks.VirtualAdversarialAttack):  # its steps only refine one direction
        return Method("single_step", losses.UNKNOWN)
    if not isinstance(
        attack, attacks.gradient_descent_base.BaseGradientDescent
    ) or not reading.is_stock(attack, "run", "foolbox"):
        return Method("observed", unbounded=minimal)
    step = attack.rel_stepsize * eps if attack.abs_stepsize is None else attack.abs_stepsize
    momentum = getattr(attack, "momentum", 0)  # it adds up steps, and does not normalise the sum
    method = Method(
        stepping(attack.steps),
        losses.CROSS_ENTROPY,
        _rerun(attack, model, eps),
        reach=math.inf if momentum else reading.reach(attack.steps, step),
    )
    if all(reading.is_stock(attack, name, "foolbox") for name in ("get_loss_fn", "value_and_grad")):
        return method

    def gradient(points: Tensor, goal: Goal) -> Tensor:
        loss = attack.get_loss_fn(model, eagerpy.astensor(goal.labels))
        return attack.value_and_grad(loss, eagerpy.astensor(points))[1].raw

    return replace(method, loss=replace(losses.UNKNOWN, gradient=gradient))


def _rerun(attack: Any, model: Any, eps: float) -> Any:
    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        criteria = reading.module("foolbox", "criteria")
        copy = reading.twin(attack, get_random_start=lambda x, _: attack.get_random_start(x, eps))
        if attack.abs_stepsize is not None:
            copy.abs_stepsize = attack.abs_stepsize * threat.eps / eps
        criterion = (
            criteria.TargetedMisclassification if goal.targeted else criteria.Misclassification
        )
        return copy.run(
            visiting(model, visit), threat.clean, criterion(goal.labels), epsilon=threat.eps
        )

    return rerun
