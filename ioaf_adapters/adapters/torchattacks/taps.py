"""The taps on an attack of Torchattacks, and on the attacks nested in it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core import Goal, losses
from ...recording import Call
from .. import reading
from ..hooks import Invocation, Steps, record_query
from ..interceptor import Interceptor, ModelProxy
from .kinds import members, method_of, model_of


class TorchattacksInterceptor(Interceptor):
    def __init__(self, attack: Any, *calls: Call, ending: Any = None) -> None:
        super().__init__(*calls, ending=ending)
        self.members = [each for each in members(attack) if each is not attack]
        self.targets: list[Tensor] = []
        self.clean_scores: Any = None  # of the latest query without a gradient

    def observe(self, points: Any, output: Any, step: bool) -> None:
        if not step and isinstance(output, Tensor):
            self.clean_scores = output.detach().clone()  # The model may reuse its memory.
        super().observe(points, output, step)

    def owns(self, attack: Any) -> bool:
        return model_of(attack) is self.calls[0].model.source


def query(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    if interceptor.owns(invocation.args[0]):
        yield from record_query(interceptor, invocation)
    else:
        with interceptor.paused():
            yield


def model(interceptor: TorchattacksInterceptor, _: Any, value: Any) -> Any:
    call = interceptor.calls[0]
    # With normalisation, what goes straight to the model is in another space than eps.
    is_attacked = value is call.model.source and not call.to_user
    return ModelProxy(value, interceptor.query) if is_attacked else value


def unscored_iterate(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    """SPSA queries only noisy copies of its iterates."""
    interceptor.visit(invocation.argument(1))
    yield


def targets(interceptor: TorchattacksInterceptor, _: Invocation) -> Steps:
    """The targets may be random, so take the attack's own. PGDRS asks for them in parts."""
    with interceptor.paused():
        chosen = yield
    if interceptor.recorder.goal is None:
        interceptor.targets.append(reading.labels(chosen))
        if sum(map(len, interceptor.targets)) == len(interceptor.calls[0].threat.clean):
            for recorder in interceptor.recorders:
                recorder.set_goal(Goal(torch.cat(interceptor.targets), targeted=True))


def member(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    attack, clean, labels = (invocation.argument(position) for position in range(3))
    if any(attack is each for each in interceptor.members):
        with interceptor.run(interceptor.recorder.locate(clean, labels), method_of(attack)):
            yield


def restart(interceptor: TorchattacksInterceptor, invocation: Invocation) -> Steps:
    attack, clean, labels = (invocation.argument(position) for position in range(3))
    method = method_of(attack)
    if method.family == "iterative" and getattr(attack, "target_class", None):
        # APGDT picks its rivals from the clean scores, which it queries just before its steps.
        place = attack.target_class
        loss = losses.aimed_at(lambda: interceptor.clean_scores.argsort(1)[:, -place])
        method = replace(method, loss=loss)
    with interceptor.run(interceptor.recorder.locate(clean, labels), method):
        yield
