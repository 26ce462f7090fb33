"""The taps that record an ART attack's queries, at the methods of its estimator.

There the inputs have not yet been preprocessed, so they are in the space that eps refers to. Each
tap is a generator that yields once, where the library's method runs, and is sent its result. A tap
that returns without yielding leaves the method to run unrecorded.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...core import as_tensor, row_numbers
from ...recording import Call
from .. import reading
from ..arrays import is_symbolic
from ..autograph import as_without_us, never_rewritten
from ..hooks import Invocation, NotCovered, Steps
from ..interceptor import Interceptor, ModelProxy
from .estimator import ScikitModel, is_alike
from .formats import first_draws
from .kinds import kind_of, method_of, worker
from .schedules import Schedule


class ArtInterceptor(Interceptor):
    """`attack` and `schedule` are those of the innermost attack that we can follow."""

    def __init__(self, attack: Any, *calls: Call, ending: Any = None) -> None:
        super().__init__(*calls, ending=ending)
        self.attack = attack
        samples = row_numbers(len(calls[0].threat.clean))
        self.schedule = kind_of(attack).schedule(attack, self, samples, calls[0].methods[0])
        # Inside a method that returns no scores, this collects the outputs of the network.
        self.outputs: list[Any] | None = None

    def is_query(self, invocation: Invocation) -> bool:
        """Return whether this is a call of the attacked estimator, and not one inside another."""
        return invocation.args[0] is self.attack.estimator and self.outputs is None

    def gradient(self, invocation: Invocation) -> Steps:
        """Record a call of `loss_gradient` or `class_gradient` as a step."""
        self.schedule.before_gradient()
        yield from _record_forward_pass(self, invocation, step=True)

    def close(self, returned: torch.Tensor) -> None:
        self.schedule.close()
        super().close(returned)


def member(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Follow an attack that runs inside an ensemble, or inside a user's own `generate`."""
    attack = invocation.args[0]
    goal = interceptor.recorder.goal
    outer_attack = interceptor.attack
    outer_schedule = interceptor.schedule
    if worker(attack) is not attack or not is_alike(outer_attack.estimator, attack.estimator):
        return
    if attack is outer_attack or goal is None:
        return
    try:
        kind = kind_of(attack)
        method = method_of(attack)
    except NotCovered:
        return

    clean = as_tensor(invocation.argument(1, "x"))
    labels = invocation.argument(2, "y")
    if labels is None:
        samples = interceptor.recorder.locate(clean, clean.new_zeros(len(clean)))
    else:
        samples = interceptor.recorder.locate(clean, reading.labels(labels))
    # Its loss and its loops tell us something only if we know its samples and it shares the goal.
    is_followed = samples is not None and bool(getattr(attack, "targeted", False)) == goal.targeted
    if not is_followed or method.family != "iterative":
        method = replace(method, loss=None, aligned=is_followed and method.aligned)
    schedule_class = kind.schedule if is_followed else Schedule
    with interceptor.run(samples, replace(method, aligned=False)):
        if samples is None:
            samples = row_numbers(0)
        interceptor.attack = attack
        interceptor.schedule = schedule_class(attack, interceptor, samples, method)
        try:
            yield
        finally:
            interceptor.schedule.close()
            interceptor.attack = outer_attack
            interceptor.schedule = outer_schedule


def predict(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Record a call of `predict`."""
    if not interceptor.is_query(invocation):
        return
    points = invocation.argument(1, "x")
    interceptor.schedule.before_prediction(len(points))
    with interceptor.paused():
        scores = yield
        scores = as_tensor(first_draws(scores, len(points)))
        if isinstance(interceptor.calls[0].model, ScikitModel):  # Its scores may be only one-hot.
            interceptor.visit(points)
        else:
            interceptor.observe(points, scores, step=False)
    interceptor.schedule.after_prediction(scores)


def gradient(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Record a gradient of PyTorch or TensorFlow as a step."""
    if interceptor.is_query(invocation):
        yield from interceptor.gradient(invocation)


def gradient_without_scores(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Record a gradient of scikit-learn or JAX. It shows us no forward pass, so we make one."""
    if interceptor.is_query(invocation):
        interceptor.schedule.before_gradient()
        interceptor.visit(invocation.argument(1, "x"), step=True)
        with interceptor.paused():
            yield


def compute_loss(interceptor: ArtInterceptor, invocation: Invocation) -> Steps:
    """Record a call of `compute_loss`."""
    if interceptor.is_query(invocation):
        yield from _record_forward_pass(interceptor, invocation, step=False)


def _record_forward_pass(interceptor: ArtInterceptor, invocation: Invocation, step: bool) -> Steps:
    """Record a method that returns no scores, with those of the first forward pass inside it."""
    outputs: list[Any] = []
    interceptor.outputs = outputs
    try:
        yield
    finally:
        interceptor.outputs = None
    points = invocation.argument(1, "x")
    is_pytorch = interceptor.calls[0].model.backend is None
    if not is_pytorch and (not outputs or is_symbolic(outputs[0])):  # A subclass has compiled it.
        interceptor.visit(points, step)
    elif outputs:
        scores = outputs[0][-1] if is_pytorch else outputs[0]
        with interceptor.paused():
            interceptor.observe(points, first_draws(scores, len(points)), step)


def network(interceptor: ArtInterceptor, estimator: Any, wrapper: Any) -> Any:
    """Return the estimator's `_model`, as a proxy while its outputs are to be collected.

    Under PyTorch that is ART's wrapper, which returns a list of outputs with the scores last.
    """
    outputs = interceptor.outputs
    if outputs is None or estimator is not interceptor.attack.estimator:
        return wrapper

    @never_rewritten
    def query(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with interceptor.paused():
            if interceptor.early_stops:
                scores = interceptor.forward(lambda rows: model(rows)[-1], *args)
                outputs.append([scores])
            else:
                outputs.append(as_without_us(model)(*args, **kwargs))
        return outputs[-1]

    return ModelProxy(wrapper, query)
