"""The taps on an ART estimator. They see inputs before its preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...core import as_tensor, row_numbers
from ...recording import Call
from .. import reading
from ..hooks import Invocation, NotCovered, Steps
from ..interceptor import Interceptor, ModelProxy
from .estimator import ScikitModel, first_draws, is_alike
from .kinds import kind_of, method_of, worker
from .schedules import Schedule


class ArtInterceptor(Interceptor):
    """`attack` and `schedule` are those of the innermost attack that we can follow."""

    def __init__(self, attack: Any, *calls: Call, ending: Any = None) -> None:
        super().__init__(*calls, ending=ending)
        self.attack = attack
        samples = row_numbers(len(calls[0].threat.clean))
        self.schedule = kind_of(attack).schedule(attack, self, samples, calls[0].methods[0])
        self.passes: list[Any] | None = None  # the network's outputs within a tapped method

    def owns(self, invocation: Invocation) -> bool:
        return invocation.args[0] is self.attack.estimator and self.passes is None

    def close(self, returned: torch.Tensor) -> None:
        self.schedule.close()
        super().close(returned)


def member(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """An attack inside an ensemble, or inside a user's own `generate`."""
    attack, goal = invocation.args[0], interceptor.recorder.goal
    outer = interceptor.attack, interceptor.schedule
    if worker(attack) is not attack or not is_alike(interceptor.attack.estimator, attack.estimator):
        return
    if attack is interceptor.attack or goal is None:
        return
    try:
        kind, method = kind_of(attack), method_of(attack)
    except NotCovered:
        return
    clean, labels = as_tensor(invocation.argument(1, "x")), invocation.argument(2, "y")
    labels = clean.new_zeros(len(clean)) if labels is None else reading.labels(labels)
    samples = interceptor.recorder.locate(clean, labels)
    followed = samples is not None and bool(getattr(attack, "targeted", False)) == goal.targeted
    if not followed or method.family != "iterative":
        method = replace(method, loss=None, aligned=followed and method.aligned)
    schedule = kind.schedule if followed else Schedule
    with interceptor.run(samples, replace(method, aligned=False)):
        interceptor.attack = attack
        samples = row_numbers(0) if samples is None else samples
        interceptor.schedule = schedule(attack, interceptor, samples, method)
        try:
            yield
        finally:
            interceptor.schedule.close()
            interceptor.attack, interceptor.schedule = outer


def predict(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    if not interceptor.owns(invocation):
        return
    points = invocation.argument(1, "x")
    interceptor.schedule.before_prediction(len(points))
    with interceptor.paused():
        scores = yield
        scores = as_tensor(first_draws(scores, len(points)))
        if isinstance(interceptor.calls[0].model, ScikitModel):
            interceptor.visit(points)
        else:
            interceptor.observe(points, scores, step=False)
    interceptor.schedule.after_prediction(scores)


def gradient(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    if interceptor.owns(invocation):
        interceptor.schedule.before_gradient()
        yield from _inner_pass(interceptor, invocation, step=True)


def closed_form_gradient(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Scikit-learn's gradients come with no forward pass, so we score the point ourselves."""
    if interceptor.owns(invocation):
        interceptor.schedule.before_gradient()
        interceptor.visit(invocation.argument(1, "x"), step=True)
        with interceptor.paused():
            yield


def compute_loss(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    if interceptor.owns(invocation):
        yield from _inner_pass(interceptor, invocation, step=False)


def _inner_pass(interceptor: ArtInterceptor, invocation: Invocation, step: bool) -> Steps:
    """These methods return no scores, so take them from the forward pass that they make."""
    passes: list[Any] = []
    interceptor.passes = passes
    try:
        yield
    finally:
        interceptor.passes = None
    if passes:
        points = invocation.argument(1, "x")
        with interceptor.paused():
            interceptor.observe(points, first_draws(passes[0][-1], len(points)), step)


def network(interceptor: ArtInterceptor, estimator: Any, wrapper: Any) -> Any:
    passes = interceptor.passes
    if passes is None or estimator is not interceptor.attack.estimator:
        return wrapper

    def query(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with interceptor.paused():
            if interceptor.early_stops:
                passes.append([interceptor.forward(lambda rows: model(rows)[-1], *args)])
            else:
                passes.append(model(*args, **kwargs))
        return passes[-1]

    return ModelProxy(wrapper, query)
