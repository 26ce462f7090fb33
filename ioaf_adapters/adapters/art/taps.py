"""The taps on an ART estimator. They see inputs before its preprocessing."""

from collections.abc import Callable
from typing import Any

import torch

from ...tracing.call import Call
from ...tracing.model import as_tensor
from ..hooks import Invocation, Steps
from ..watch import StandIn, Watch
from .estimator import first_draws
from .schedules import Schedule


class ArtWatch(Watch):
    def __init__(self, call: Call, attack: Any, schedule: type[Schedule]) -> None:
        super().__init__(call)
        self.estimator = attack.estimator
        self.passes: list[Any] | None = None  # the network's outputs within a tapped method
        self._plan = attack, schedule
        self._schedule: Schedule | None = None

    @property
    def schedule(self) -> Schedule:
        if self._schedule is None:
            (attack, kind), call = self._plan, self.calls[0]
            samples = torch.arange(len(call.threat.clean))
            self._schedule = kind(attack, self.recorder, samples, call.methods[0])
        return self._schedule

    def owns(self, invocation: Invocation) -> bool:
        return invocation.args[0] is self.estimator and self.passes is None


def predict(watch: ArtWatch, invocation: Invocation) -> Steps:
    if not watch.owns(invocation):
        return
    points = invocation.argument(1, "x")
    watch.schedule.before_prediction(len(points))
    with watch.paused():
        scores = yield
    scores = as_tensor(first_draws(scores, len(points)))
    watch.observe(points, scores, step=False)
    watch.schedule.after_prediction(scores)


def loss_gradient(watch: ArtWatch, invocation: Invocation) -> Steps:
    if watch.owns(invocation):
        watch.schedule.before_gradient()
        yield from _inner_pass(watch, invocation, step=True)


def compute_loss(watch: ArtWatch, invocation: Invocation) -> Steps:
    if watch.owns(invocation):
        yield from _inner_pass(watch, invocation, step=False)


def _inner_pass(watch: ArtWatch, invocation: Invocation, step: bool) -> Steps:
    """These methods return no scores, so take them from the forward pass that they make."""
    passes: list[Any] = []
    watch.passes = passes
    try:
        yield
    finally:
        watch.passes = None
    if passes:
        points = invocation.argument(1, "x")
        watch.observe(points, first_draws(passes[0][-1], len(points)), step)


def network(watch: ArtWatch, estimator: Any, wrapper: Any) -> Any:
    passes = watch.passes
    if passes is None or estimator is not watch.estimator:
        return wrapper

    def query(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with watch.paused():
            passes.append(model(*args, **kwargs))
        return passes[-1]

    return StandIn(wrapper, query)
