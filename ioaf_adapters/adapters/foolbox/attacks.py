"""The adapter for Foolbox: it lists the hooks, and reads a call into one `Call` per epsilon.

A program calls an attack with one or several `epsilons`, and gets the raw points, the clipped
points and the success flags. It may also call the attack's `run`, which returns only raw points.
We hand the attack a proxy for its Foolbox model, so we see the inputs before their preprocessing.
Foolbox passes the arrays of PyTorch, TensorFlow or JAX around in EagerPy's wrappers, which `raw`
removes.

The adapter for SecML-Torch also uses this module, since that library hands work to Foolbox.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ...core import Goal, Model, Threat, as_tensor, backend_of_array, losses
from ...core.frameworks import Backend
from ...recording import Call, ChannelAxis, Method, Rerun, Visit, stepping
from .. import reading
from ..arrays import in_framework, raw
from ..hooks import Entry, Hook, Invocation, NotCovered, Steps
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import longer_run
from .jax_key import on_our_key


def hooks(foolbox: ModuleType) -> list[Hook]:
    """Return the two ways into any attack of Foolbox."""
    base = foolbox.attacks.base.Attack
    return [
        Entry(base, "__call__", _describe_call, inputs=(2,)),
        Entry(base, "run", _describe_run, inputs=(2,), nested=_restart),
    ]


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Run the attack on our model, and return its clipped points."""
    wrapped = foolbox_model(model, threat.edges, threat.clean.device)
    result = attack(wrapped, threat.clean, _criterion(goal), epsilons=threat.largest_eps)
    return result[1]


def _criterion(goal: Goal, backend: Backend | None = None) -> Any:
    if goal.has_tags:
        raise ValueError("Foolbox has no criterion for tags")
    criteria = reading.module("foolbox", "criteria")
    labels = in_framework(backend, goal.labels)
    if goal.targeted:
        return criteria.TargetedMisclassification(labels)
    return criteria.Misclassification(labels)


def foolbox_model(forward: Callable[..., Any], bounds: tuple[float, float], device: Any) -> Any:
    """Wrap a function as a `PyTorchModel`, which takes nothing but a module in evaluation mode."""
    module = nn.Module().eval()
    vars(module)["forward"] = forward
    return reading.module("foolbox").PyTorchModel(module, bounds, device=device)


class FoolboxInterceptor(Interceptor):
    """Gives the queries of each of the attack's runs to the call for that run's epsilon.

    `__call__` runs the attack once for each epsilon, and `Repeated` goes round them again.
    A minimum-norm attack runs only once, and that run serves all epsilons.
    """

    runs_begun = 0
    # The attack has code of the user's, which may be compiled, and no run has shown a query yet.
    may_be_compiled = False

    def observe(self, points: Any, output: Any, step: bool) -> None:
        # After a run, Foolbox checks whether the result is adversarial. We score results anyway, so
        # that query is no candidate. Under `Repeated` it is one, as only some results are returned.
        call = self.calls[0]
        if self.recorder.in_run:
            self.may_be_compiled = False
            super().observe(points, output, step)
        elif call.threat.minimal:
            for recorder in self.recorders:
                recorder.observe_final_check()
        elif self.runs_begun and "times" not in call.settings:
            self.recorder.observe_final_check(len(points))
        else:
            super().observe(points, output, step)

    def close(self, returned: Tensor) -> None:
        # Compiled code that was traced in an earlier call makes no query that we could see.
        self.is_path_hidden |= self.may_be_compiled
        super().close(returned)

    def forward(self, model: Callable[[Any], Any], points: Any) -> Any:
        if not self.early_stops or not hasattr(points, "raw"):
            return super().forward(model, points)
        wrap = type(points)  # The early stop selects the rows of a plain tensor.
        return wrap(super().forward(lambda rows: model(wrap(rows)).raw, points.raw))

    def returned(self, result: Any) -> list[Tensor]:
        clipped = result[1] if isinstance(result, tuple) else result
        per_epsilon = clipped if isinstance(clipped, list) else [clipped]
        return [as_tensor(raw(points)) for points in per_epsilon]

    def successes(self, result: Any) -> Tensor | None:
        if not isinstance(result, tuple):  # `run` returns only the points.
            return None
        return as_tensor(raw(result[2])).reshape(len(self.calls), -1)


def _restart(interceptor: FoolboxInterceptor, _: Invocation) -> Steps:
    """Record a call of `run` inside `__call__` as one run, unless it is part of another."""
    if interceptor.recorder.in_run:
        yield
        return
    if not interceptor.calls[0].threat.minimal:
        interceptor.part = interceptor.runs_begun % len(interceptor.calls)
        interceptor.runs_begun += 1
    with interceptor.run(None, interceptor.recorder.call.methods[0]):
        yield


def _describe_call(invocation: Invocation) -> Interceptor:
    epsilons = invocation.kwargs.get("epsilons")
    if isinstance(epsilons, Iterable):
        if not hasattr(epsilons, "__len__"):
            raise NotCovered("epsilons= is an iterator, which can be read only once")
        return _describe(invocation, list(epsilons))
    interceptor = _describe(invocation, [epsilons])
    if isinstance(invocation.argument(2), Tensor):
        interceptor.ending = _result_of_successes
    return interceptor


def _result_of_successes(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `__call__` does for one epsilon, if all of these points are adversarial."""
    return points, points.clone(), points.new_ones(len(points)).bool()


def _describe_run(invocation: Invocation) -> Interceptor:
    return _describe(invocation, [invocation.kwargs.get("epsilon")])


def _describe(invocation: Invocation, epsilons: list[Any]) -> Interceptor:
    """Read a call, and replace its model with a proxy."""
    attack, model, inputs, criterion = map(invocation.argument, range(4))
    interceptor = FoolboxInterceptor(*calls_of(attack, model, inputs, criterion, epsilons))
    interceptor.may_be_compiled = bool(backend_of_array(raw(inputs))) and _has_own_steps(attack)
    invocation.replace(1, ModelProxy(model, interceptor.query, interceptor.note_hidden_query))
    return interceptor


def _has_own_steps(attack: Any) -> bool:
    """Return whether the user has replaced a method in which Foolbox queries the model."""
    if reading.is_a(attack, "foolbox", "Repeated"):
        attack = attack.attack
    methods = (name for name in ("run", "get_loss_fn", "value_and_grad") if hasattr(attack, name))
    return not all(reading.is_stock(attack, name, "foolbox") for name in methods)


def calls_of(
    attack: Any, model: Any, inputs: Any, criterion: Any, epsilons: list[Any]
) -> list[Call]:
    """Return one `Call` for each epsilon. An epsilon of None means that there is no bound."""
    base = reading.module("foolbox").attacks.base
    repetition = {}
    if isinstance(attack, base.Repeated):
        repetition["times"] = attack.times
        attack = attack.attack
    minimal = isinstance(attack, base.MinimizationAttack)
    if not minimal and not isinstance(attack, base.FixedEpsilonAttack):
        raise NotCovered("it states no Lp distance")
    clean = reading.inputs(raw(inputs))
    backend = backend_of_array(raw(inputs))
    goal = _goal(criterion)
    stated_p = _order(attack)
    p = 2 if stated_p is None else stated_p
    low, high = map(float, model.bounds)
    settings = reading.settings_of(attack) | repetition

    calls = []
    for epsilon in epsilons:
        eps = math.inf if epsilon is None else float(epsilon)
        call = Call(
            attack=type(attack).__name__,
            settings=settings | reading.plain({"epsilon": eps}),
            model=Model.in_framework(backend, on_our_key(backend, model), model),
            threat=Threat(clean, p, eps, low, high, minimal=minimal),
            goal=goal,
            given_labels=goal.labels,
            returns_predictions=True,
            methods=(_method(attack, model, backend, eps, minimal=minimal),),
            # Without a stated norm, we cannot tell which of two successes the user would prefer.
            keeps_successes=stated_p is None or bool(getattr(attack, "confidence", 0)),
            channel_axes=_channel_axes(attack, model, clean.ndim),
            more_steps=longer_run(settings),
        )
        calls.append(call)
    return calls


def _channel_axes(attack: Any, model: Any, ndim: int) -> tuple[ChannelAxis, ...]:
    """Return the channel axis of an attack that has one. By default it is that of the model."""
    if not hasattr(attack, "channel_axis") or not getattr(attack, "across_channels", True):
        return ()
    # This attack needs the axis only to enlarge its noise.
    if getattr(attack, "reduced_dims", True) is None:
        return ()
    axis = attack.channel_axis
    declaration = f"{type(attack).__name__} has channel_axis={axis}"
    if axis is None:
        axis = reading.module("foolbox", "attacks.base").get_channel_axis(model, ndim)
        declaration = f"{type(attack).__name__} takes channel_axis={axis} from the model"
    if axis is None or axis % ndim not in (1, ndim - 1):
        return ()
    is_first = axis % ndim == 1
    other_axis = ndim - 1 if is_first else 1
    return (ChannelAxis(is_first, declaration, f"Build it with channel_axis={other_axis}."),)


def _order(attack: Any) -> float | None:
    """Return the p of the attack's distance, or None if it has none."""
    try:
        distance = attack.distance
    except (ValueError, AttributeError):  # Some need none unless they are given an epsilon.
        if reading.is_a(attack, "foolbox", "PointwiseAttack"):
            return 0
        return None
    if not hasattr(distance, "p"):
        raise NotCovered(f"its distance, {type(distance).__name__}, is no Lp norm")
    return reading.order(distance.p)


def _goal(criterion: Any) -> Goal:
    criteria = reading.module("foolbox", "criteria")
    if not isinstance(criterion, criteria.Criterion):  # Foolbox also takes the bare labels.
        return Goal(reading.labels(raw(criterion)))
    if reading.is_stock(criterion, "__call__", "foolbox"):
        if isinstance(criterion, criteria.Misclassification):
            return Goal(reading.labels(raw(criterion.labels)))
        if isinstance(criterion, criteria.TargetedMisclassification):
            return Goal(reading.labels(raw(criterion.target_classes)), targeted=True)
    raise NotCovered(f"the criterion {type(criterion).__name__} has its own idea of success")


def _method(
    attack: Any, model: Any, backend: Backend | None, eps: float, *, minimal: bool
) -> Method:
    """Return how the attack searches. We know Foolbox's gradient descent, and observe the rest."""
    attacks = reading.module("foolbox", "attacks")
    if isinstance(attack, attacks.VirtualAdversarialAttack):  # Its steps only refine one direction.
        return Method("single_step", losses.UNKNOWN)
    descends = isinstance(attack, attacks.gradient_descent_base.BaseGradientDescent)
    if not descends or not reading.is_stock(attack, "run", "foolbox"):
        return Method("observed", unbounded=minimal)
    step_size = attack.abs_stepsize
    if step_size is None:
        step_size = attack.rel_stepsize * eps
    # Momentum adds up the steps and does not normalise the sum, so they may go any distance.
    has_momentum = getattr(attack, "momentum", 0)
    reach = math.inf if has_momentum else reading.reach(attack.steps, step_size)
    return Method(
        stepping(attack.steps),
        _loss(attack, model, backend),
        on_our_key(backend, _rerun(attack, model, backend, eps)),
        reach=reach,
        step=reading.fixed_step(attack.steps, step_size),
    )


def _loss(attack: Any, model: Any, backend: Backend | None) -> losses.Loss:
    """Return the loss of a gradient descent. Of a user's own loss, we have only the gradient."""
    import eagerpy

    if all(reading.is_stock(attack, name, "foolbox") for name in ("get_loss_fn", "value_and_grad")):
        return losses.CROSS_ENTROPY

    def gradient(points: Tensor, goal: Goal) -> Tensor:
        loss = attack.get_loss_fn(model, eagerpy.astensor(in_framework(backend, goal.labels)))
        inputs = eagerpy.astensor(in_framework(backend, points))
        _, wrapped_gradient = attack.value_and_grad(loss, inputs)
        return as_tensor(wrapped_gradient.raw)

    return replace(losses.UNKNOWN, gradient=on_our_key(backend, gradient))


def _rerun(attack: Any, model: Any, backend: Backend | None, eps: float) -> Rerun:
    """Return a function that runs the attack in a larger ball, from a start in the old one."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        copy = reading.shallow_copy(attack)
        copy.get_random_start = lambda x, _: attack.get_random_start(x, eps)
        if attack.abs_stepsize is not None:
            copy.abs_stepsize = attack.abs_stepsize * threat.eps / eps
        clean = in_framework(backend, threat.clean)
        criterion = _criterion(goal, backend)
        return as_tensor(copy.run(visiting(model, visit), clean, criterion, epsilon=threat.eps))

    return rerun
