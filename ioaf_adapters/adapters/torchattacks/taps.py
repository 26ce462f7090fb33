"""The taps that record the queries of an attack of Torchattacks, and of the attacks nested in it.

Each tap is a generator that yields once, where the library's method runs, and is sent its result.
A tap that returns without yielding leaves the method to run unrecorded. The adapter's `hooks` says
which method each one surrounds.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core import Goal, losses
from ...recording import Call
from .. import reading
from ..hooks import Invocation, Steps, record_query
from ..interceptor import Interceptor, ModelProxy
from .kinds import members_of, method_of, model_of


class TorchattacksInterceptor(Interceptor):
    """Also keeps what the taps need to know of the call so far."""

    def __init__(self, attack: Any, *calls: Call, ending: Any = None) -> None:
        super().__init__(*calls, ending=ending)
        self.members = [member for member in members_of(attack) if member is not attack]
        self.targets: list[Tensor] = []  # These are the target classes that the attack has chosen.
        self.clean_scores: Any = None  # These are from the latest query without a gradient.

    def observe(self, points: Any, output: Any, step: bool) -> None:
        if not step and isinstance(output, Tensor):
            self.clean_scores = output.detach().clone()  # The model may reuse its memory.
        super().observe(points, output, step)


def query(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    """Record a call of `get_logits`, unless it comes from an attack on another model."""
    if model_of(invocation.args[0]) is interceptor.calls[0].model.source:
        yield from record_query(interceptor, invocation)
    else:
        with interceptor.paused():
            yield


def model(interceptor: TorchattacksInterceptor, _: Any, value: Any) -> Any:
    """Return the attack's `model`, as a proxy that records the queries that bypass `get_logits`."""
    call = interceptor.calls[0]
    # With normalisation, what goes straight to the model is in another space than eps.
    is_attacked = value is call.model.source and not call.to_user
    if is_attacked:
        return ModelProxy(value, interceptor.query)
    return value


def unscored_iterate(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    """Score an iterate of SPSA ourselves, since that attack queries only noisy copies of it."""
    interceptor.visit(invocation.argument(1))
    yield


def targets(interceptor: TorchattacksInterceptor, _: Invocation) -> Steps:
    """Take the goal from the targets that the attack chooses, since they may be random.

    PGDRS chooses them for one part of the batch at a time.
    """
    with interceptor.paused():
        chosen = yield
    if interceptor.recorder.goal is not None:
        return
    interceptor.targets.append(reading.labels(chosen))
    if sum(map(len, interceptor.targets)) == len(interceptor.calls[0].threat.clean):
        for recorder in interceptor.recorders:
            recorder.set_goal(Goal(torch.cat(interceptor.targets), targeted=True))


def member(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    """Record the `forward` of an ensemble's member as one run."""
    attack, clean, labels = map(invocation.argument, range(3))
    if any(attack is known for known in interceptor.members):
        with interceptor.run(interceptor.recorder.locate(clean, labels), method_of(attack)):
            yield


def restart(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    """Record one restart of APGD, APGDT, FAB or Square as one run."""
    attack, clean, labels = map(invocation.argument, range(3))
    method = method_of(attack)
    if method.family == "iterative" and getattr(attack, "target_class", None):
        # APGDT aims at the class with this rank among the clean scores, counting the top one as 1.
        # It queries those scores just before its steps.
        rank = attack.target_class
        loss = losses.aimed_at(lambda: interceptor.clean_scores.argsort(1)[:, -rank])
        method = replace(method, loss=loss)
    with interceptor.run(interceptor.recorder.locate(clean, labels), method):
        yield
