"""The taps on an ART estimator. They see inputs before its preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...tracing.call import Call
from ...tracing.model import as_tensor
from .. import reading
from ..hooks import Invocation, NotCovered, Steps
from ..watch import StandIn, Watch
from .estimator import ScikitModel, first_draws, is_alike
from .kinds import kind_of, method_of, worker
from .schedules import Schedule


class ArtWatch(Watch):
    """`attack` and `schedule` are those of the innermost attack that we can follow."""

    def __init__(self, attack: Any, *calls: Call, guessing: bool = False) -> None:
        super().__init__(*calls, guessing=guessing)
        self.attack = attack
        samples = torch.arange(len(calls[0].threat.clean))
        self.schedule = kind_of(attack).schedule(attack, self, samples, calls[0].methods[0])
        self.passes: list[Any] | None = None  # the network's outputs within a tapped method

    def owns(self, invocation: Invocation) -> bool:
        return invocation.args[0] is self.attack.estimator and self.passes is None

    def settle(self, result: Any) -> list[torch.Tensor]:
        self.schedule.close()
        return super().settle(result)

    def abandon(self) -> None:
        self.schedule.close()
        super().abandon()


def member(watch: ArtWatch, invocation: Invocation) -> Steps:
    """An attack inside an ensemble, or inside a user's own `generate`."""
    attack, goal = invocation.args[0], watch.recorder.goal
    outer = watch.attack, watch.schedule
    if worker(attack) is not attack or not is_alike(watch.attack.estimator, attack.estimator):
        return
    if attack is watch.attack or goal is None:
        return
    try:
        kind, method = kind_of(attack), method_of(attack)
    except NotCovered:
        return
    clean, labels = as_tensor(invocation.argument(1, "x")), invocation.argument(2, "y")
    labels = torch.zeros(len(clean)) if labels is None else reading.labels(labels)
    samples = watch.recorder.locate(clean, labels)
    followed = samples is not None and bool(getattr(attack, "targeted", False)) == goal.targeted
    if not followed or method.family != "iterative":
        method = replace(method, loss=None, aligned=followed and method.aligned)
    schedule = kind.schedule if followed else Schedule
    with watch.run(samples, replace(method, aligned=False)):
        watch.attack = attack
        watch.schedule = schedule(
            attack, watch, torch.empty(0) if samples is None else samples, method
        )
        try:
            yield
        finally:
            watch.schedule.close()
            watch.attack, watch.schedule = outer


def predict(watch: ArtWatch, invocation: Invocation) -> Steps:
    if not watch.owns(invocation):
        return
    points = invocation.argument(1, "x")
    watch.schedule.before_prediction(len(points))
    with watch.paused():
        scores = yield
        scores = as_tensor(first_draws(scores, len(points)))
        if isinstance(watch.calls[0].model, ScikitModel):
            watch.visit(points)
        else:
            watch.observe(points, scores, step=False)
    watch.schedule.after_prediction(scores)


def gradient(watch: ArtWatch, invocation: Invocation) -> Steps:
    if watch.owns(invocation):
        watch.schedule.before_gradient()
        yield from _inner_pass(watch, invocation, step=True)


def closed_form_gradient(watch: ArtWatch, invocation: Invocation) -> Steps:
    """Scikit-learn's gradients come with no forward pass, so we score the point ourselves."""
    if watch.owns(invocation):
        watch.schedule.before_gradient()
        watch.visit(invocation.argument(1, "x"), step=True)
        with watch.paused():
            yield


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
        with watch.paused():
            watch.observe(points, first_draws(passes[0][-1], len(points)), step)


def network(watch: ArtWatch, estimator: Any, wrapper: Any) -> Any:
    passes = watch.passes
    if passes is None or estimator is not watch.attack.estimator:
        return wrapper

    def query(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with watch.paused():
            if watch.thrifts:
                passes.append([watch.spare(lambda rows: model(rows)[-1], *args)])
            else:
                passes.append(model(*args, **kwargs))
        return passes[-1]

    return StandIn(wrapper, query)
