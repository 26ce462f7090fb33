"""Foolbox: the attack gets a proxy for its `Model`, so we see inputs before preprocessing."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ...core import Goal, Model, Threat, losses
from ...recording import Call, Method, Visit, stepping
from .. import reading
from ..hooks import Entry, Hook, Invocation, NotCovered, Steps
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import longer_run


def hooks(foolbox: ModuleType) -> list[Hook]:
    base = foolbox.attacks.base.Attack
    return [
        Entry(base, "__call__", _describe_call, inputs=(2,)),
        Entry(base, "run", _describe_run, inputs=(2,), nested=_restart),
    ]


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    wrapped = foolbox_model(model, threat.edges, threat.clean.device)
    return attack(wrapped, threat.clean, _criterion(goal), epsilons=threat.largest_eps)[1]


def _criterion(goal: Goal) -> Any:
    if goal.has_tags:
        raise ValueError("Foolbox has no criterion for tags")
    criteria = reading.module("foolbox", "criteria")
    kind = criteria.TargetedMisclassification if goal.targeted else criteria.Misclassification
    return kind(goal.labels)


def foolbox_model(forward: Callable[..., Any], bounds: tuple[float, float], device: Any) -> Any:
    module = nn.Module().eval()
    vars(module)["forward"] = forward
    return reading.module("foolbox").PyTorchModel(module, bounds, device=device)


def _raw(tensor: Any) -> Any:
    return getattr(tensor, "raw", tensor)


class FoolboxInterceptor(Interceptor):
    """`__call__` runs the attack once for each epsilon, and `Repeated` goes round them again.

    A minimum-norm attack runs once for all epsilons.
    """

    runs = 0

    def observe(self, points: Any, output: Any, step: bool) -> None:
        call = self.calls[0]
        if self.recorder.in_run:
            super().observe(_raw(points), _raw(output), step)
        elif call.threat.minimal:
            for recorder in self.recorders:
                recorder.observe_final_check()
        elif self.runs and "times" not in call.settings:  # its result, which we score anyway
            self.recorder.observe_final_check(len(points))
        else:
            super().observe(_raw(points), _raw(output), step)

    def forward(self, model: Callable[[Any], Any], points: Any) -> Any:
        if not self.early_stops or not hasattr(points, "raw"):
            return super().forward(model, points)
        wrap = type(points)
        return wrap(super().forward(lambda rows: model(wrap(rows)).raw, points.raw))

    def returned(self, result: Any) -> list[Tensor]:
        clipped = result[1] if isinstance(result, tuple) else result
        return [_raw(it).detach() for it in (clipped if isinstance(clipped, list) else [clipped])]

    def successes(self, result: Any) -> Tensor | None:
        if not isinstance(result, tuple):  # `run` returns only the points
            return None
        flags: Tensor = _raw(result[2])
        return flags.reshape(len(self.calls), -1)


def _restart(interceptor: FoolboxInterceptor, _: Invocation) -> Steps:
    if interceptor.recorder.in_run:
        yield
        return
    if not interceptor.calls[0].threat.minimal:
        interceptor.part = interceptor.runs % len(interceptor.calls)
        interceptor.runs += 1
    with interceptor.run(None, interceptor.recorder.call.methods[0]):
        yield


def _describe_call(invocation: Invocation) -> Interceptor:
    epsilons = invocation.kwargs.get("epsilons")
    if isinstance(epsilons, Iterable) and not hasattr(epsilons, "__len__"):
        raise NotCovered("epsilons= is an iterator, which can be read only once")
    radii = list(epsilons) if isinstance(epsilons, Iterable) else [epsilons]
    interceptor = _describe(invocation, radii)
    if not isinstance(epsilons, Iterable) and isinstance(invocation.argument(2), Tensor):
        interceptor.ending = lambda it: (it, it.clone(), it.new_ones(len(it)).bool())
    return interceptor


def _describe_run(invocation: Invocation) -> Interceptor:
    return _describe(invocation, [invocation.kwargs.get("epsilon")])


def _describe(invocation: Invocation, epsilons: list[Any]) -> Interceptor:
    attack, model, inputs, criterion = map(invocation.argument, range(4))
    interceptor = FoolboxInterceptor(*calls_of(attack, model, inputs, criterion, epsilons))
    invocation.replace(1, ModelProxy(model, interceptor.query))
    return interceptor


def calls_of(
    attack: Any, model: Any, inputs: Any, criterion: Any, epsilons: list[Any]
) -> list[Call]:
    foolbox, settings = reading.module("foolbox"), {}
    if isinstance(attack, foolbox.attacks.base.Repeated):
        attack, settings = attack.attack, {"times": attack.times}
    minimal = isinstance(attack, foolbox.attacks.base.MinimizationAttack)
    if not minimal and not isinstance(attack, foolbox.attacks.base.FixedEpsilonAttack):
        raise NotCovered("it states no Lp distance")
    clean, goal, p = reading.inputs(_raw(inputs)), _goal(criterion), _order(attack)
    (low, high), settings = map(float, model.bounds), reading.settings_of(attack) | settings
    return [
        Call(
            attack=type(attack).__name__,
            settings=settings | reading.plain({"epsilon": eps}),
            model=Model(model, model),
            threat=Threat(clean, 2 if p is None else p, eps, low, high, minimal=minimal),
            goal=goal,
            methods=(_method(attack, model, eps, minimal),),
            keeps_successes=p is None or bool(getattr(attack, "confidence", 0)),
            more_steps=longer_run(settings),
        )
        for eps in (math.inf if each is None else float(each) for each in epsilons)
    ]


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
    descends = isinstance(attack, attacks.gradient_descent_base.BaseGradientDescent)
    if not descends or not reading.is_stock(attack, "run", "foolbox"):
        return Method("observed", unbounded=minimal)
    step = attack.rel_stepsize * eps if attack.abs_stepsize is None else attack.abs_stepsize
    momentum = getattr(attack, "momentum", 0)  # it adds up steps, and does not normalise the sum
    reach = math.inf if momentum else reading.reach(attack.steps, step)
    rerun = _rerun(attack, model, eps)
    method = Method(stepping(attack.steps), losses.CROSS_ENTROPY, rerun, reach=reach)
    method = replace(method, step=reading.fixed_step(attack.steps, step))
    if all(reading.is_stock(attack, name, "foolbox") for name in ("get_loss_fn", "value_and_grad")):
        return method

    def gradient(points: Tensor, goal: Goal) -> Tensor:
        loss = attack.get_loss_fn(model, eagerpy.astensor(goal.labels))
        return attack.value_and_grad(loss, eagerpy.astensor(points))[1].raw

    return replace(method, loss=replace(losses.UNKNOWN, gradient=gradient))


def _rerun(attack: Any, model: Any, eps: float) -> Any:
    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        copy = reading.shallow_copy(attack)
        copy.get_random_start = lambda x, _: attack.get_random_start(x, eps)
        if attack.abs_stepsize is not None:
            copy.abs_stepsize = attack.abs_stepsize * threat.eps / eps
        return copy.run(visiting(model, visit), threat.clean, _criterion(goal), epsilon=threat.eps)

    return rerun
