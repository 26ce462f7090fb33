"""The taps on an attack of Torchattacks, and on the attacks nested in it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...tracing import losses
from ...tracing.call import Call
from ...tracing.goal import Goal
from .. import reading
from ..hooks import Invocation, Steps
from ..watch import StandIn, Watch, takes_gradient
from .kinds import members, method_of, model_of


class TorchattacksWatch(Watch):
    def __init__(self, attack: Any, *calls: Call, guessing: bool = False) -> None:
        super().__init__(*calls, guessing=guessing)
        self.members = [each for each in members(attack) if each is not attack]
        self.targets: list[Tensor] = []
        self.clean_scores = torch.empty(0)  # of the latest query without a gradient

    def observe(self, points: Any, output: Any, step: bool) -> None:
        if not step:
            self.clean_scores = output
        super().observe(points, output, step)

    def owns(self, attack: Any) -> bool:
        return model_of(attack) is self.calls[0].model.source


def query(watch: TorchattacksWatch, invocation: Invocation) -> Steps:
    attack, points = invocation.args[0], invocation.argument(1)
    if watch.thrifts and watch.owns(attack):
        logits = partial(invocation.function, attack)
        invocation.function = lambda *_, **__: watch.spare(logits, points)
    with watch.paused():
        scores = yield
        if watch.owns(attack):
            watch.observe(points, scores, takes_gradient(points))


def model(watch: TorchattacksWatch, _: Any, value: Any) -> Any:
    call = watch.calls[0]
    # With normalisation, what goes straight to the model is in another space than eps.
    return StandIn(value, watch.query) if value is call.model.source and not call.to_user else value


def unscored_iterate(watch: TorchattacksWatch, invocation: Invocation) -> Steps:
    """SPSA queries only noisy copies of its iterates."""
    watch.visit(invocation.argument(1))
    yield


def targets(watch: TorchattacksWatch, _: Invocation) -> Steps:
    """The targets may be random, so take the attack's own. PGDRS asks for them in parts."""
    with watch.paused():
        chosen = yield
    if watch.recorder.goal is None:
        watch.targets.append(reading.labels(chosen))
        if sum(map(len, watch.targets)) == len(watch.calls[0].threat.clean):
            watch.aim(Goal(torch.cat(watch.targets), targeted=True))


def member(watch: TorchattacksWatch, invocation: Invocation) -> Steps:
    attack, clean, labels = (invocation.argument(position) for position in range(3))
    if any(attack is each for each in watch.members):
        with watch.run(watch.recorder.locate(clean, labels), method_of(attack)):
            yield


def restart(watch: TorchattacksWatch, invocation: Invocation) -> Steps:
    attack, clean, labels = (invocation.argument(position) for position in range(3))
    method = method_of(attack)
    if method.family == "iterative" and getattr(attack, "target_class", None):
        method = replace(method, loss=_towards_rival(attack.target_class, watch))
    with watch.run(watch.recorder.locate(clean, labels), method):
        yield


def _towards_rival(place: int, watch: TorchattacksWatch) -> losses.Loss:
    """APGDT picks its rivals from the clean scores, which it queries just before its steps."""

    def of(scores: Tensor, goal: Goal) -> Tensor:
        return losses.targeted_dlr(watch.clean_scores.argsort(1)[:, -place]).of(scores, goal)

    return replace(losses.targeted_dlr(), of=of)
