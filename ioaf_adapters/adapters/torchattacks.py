"""Torchattacks: hooked at `forward` and `get_logits`, where inputs are in [0, 1] as eps is."""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..tracing import losses
from ..tracing.call import Call, Method, Rerun, Visit, stepping
from ..tracing.goal import Goal
from ..tracing.model import Model
from ..tracing.threat import Threat
from . import reading
from .hooks import Entry, Hook, Invocation, NotCovered, Steps, Tap
from .watch import Watch, takes_gradient


@dataclass(frozen=True)
class _Kind:
    """What the attack's attributes do not tell.

    `strays`: it queries resized, dimmed or noisy copies, and not only its iterates.
    """

    p: float = math.inf
    loss: losses.Loss = losses.CROSS_ENTROPY
    eps: str = "eps"
    steps: str = "steps"
    strays: bool = False
    on_path_only: bool = False


_PATCHWISE = _Kind(eps="max_epsilon", steps="num_iter_set")
_KINDS = {
    **dict.fromkeys(("FGSM", "FFGSM", "RFGSM", "BIM", "PGD", "EOTPGD", "UPGD", "APGD"), _Kind()),
    **dict.fromkeys(("MIFGSM", "NIFGSM", "VMIFGSM", "VNIFGSM"), _Kind()),
    **dict.fromkeys(("DIFGSM", "TIFGSM"), _Kind(strays=True, on_path_only=True)),
    **dict.fromkeys(("TPGD", "Jitter"), _Kind(loss=losses.UNKNOWN)),
    "PGDL2": _Kind(p=2),
    "APGDT": _Kind(loss=losses.targeted_dlr()),
    "SINIFGSM": _Kind(strays=True),
    "PGDRS": _Kind(loss=losses.UNKNOWN, strays=True, on_path_only=True),
    "PGDRSL2": _Kind(p=2, loss=losses.UNKNOWN, strays=True, on_path_only=True),
    "PIFGSM": _PATCHWISE,
    "PIFGSMPP": _PATCHWISE,
}
_NAMED_LOSSES = {"ce": losses.CROSS_ENTROPY, "dlr": losses.DLR, "margin": losses.HINGE}


def hooks(torchattacks: ModuleType) -> list[Hook]:
    base = torchattacks.attack.Attack
    return [
        Entry(base, "forward", _describe, lambda invocation: invocation.argument(1)),
        Tap(base, "get_logits", _query),
        Tap(base, "get_target_label", _targets),
        Tap(base, "attack_single_run", _restart),
    ]


class _Watch(Watch):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.targets: list[Tensor] = []
        self.clean_scores = torch.empty(0)  # of the latest query without a gradient

    def observe(self, points: Any, output: Any, step: bool) -> None:
        if not step:
            self.clean_scores = output
        super().observe(points, output, step)


def _query(watch: _Watch, invocation: Invocation) -> Steps:
    attack, points = invocation.args[0], invocation.argument(1)
    with watch.paused():
        scores = yield
    if attack.model is watch.recorder.call.model.source:
        watch.observe(points, scores, takes_gradient(points))


def _targets(watch: _Watch, _: Invocation) -> Steps:
    """The targets may be random, so take the attack's own. PGDRS asks for them in parts."""
    with watch.paused():
        targets = yield
    recorder = watch.recorder
    if recorder.goal is None:
        watch.targets.append(reading.labels(targets))
        if sum(map(len, watch.targets)) == len(recorder.call.threat.clean):
            recorder.aim(Goal(torch.cat(watch.targets), targeted=True))


def _restart(watch: _Watch, invocation: Invocation) -> Steps:
    attack, clean, labels = (invocation.argument(position) for position in range(3))
    method = _method(attack)
    if getattr(attack, "target_class", None):
        method = replace(method, loss=_towards_rival(attack.target_class, watch))
    with watch.run(watch.recorder.locate(clean, labels), method):
        yield


def _towards_rival(place: int, watch: _Watch) -> losses.Loss:
    """APGDT picks its rivals from the clean scores, which it queries just before its steps."""

    def of(scores: Tensor, goal: Goal) -> Tensor:
        return losses.targeted_dlr(watch.clean_scores.argsort(1)[:, -place]).of(scores, goal)

    return replace(losses.targeted_dlr(), of=of)


def _kind(attack: Any) -> _Kind:
    kind = reading.known_as(attack, "torchattacks", _KINDS)
    if kind is None or not reading.is_stock(attack, "forward", "torchattacks"):
        raise NotCovered("it is not one of Torchattacks' fixed-budget gradient attacks")
    return kind


def _describe(invocation: Invocation) -> Watch:
    attack, labels = invocation.args[0], invocation.argument(2)
    kind = _kind(attack)
    clean = reading.inputs(invocation.argument(1)).to(attack.device)
    goal = None
    if labels is not None and (not attack.targeted or kind is _PATCHWISE):
        goal = Goal(reading.labels(labels), attack.targeted)
    p = reading.order(getattr(attack, "norm", kind.p))
    normalises = attack._normalization_applied is False
    call = Call(
        attack=type(attack).__name__,
        settings=reading.settings_of(attack)
        | {"mode": attack.attack_mode, "normalised": normalises},
        model=Model(attack.get_logits, attack.model),
        threat=Threat(clean, p, reading.bound(getattr(attack, kind.eps), clean), 0.0, 1.0),
        goal=goal,
        labels_predicted=labels is None and not attack.targeted,
        methods=(_method(attack),),
        to_user=attack.normalize if normalises else None,
        advice=_advice(attack, kind),
    )
    return _Watch(call)


def _method(attack: Any) -> Method:
    kind = _kind(attack)
    loss = kind.loss
    if hasattr(attack, "loss"):
        known = isinstance(attack.loss, str) and not (attack.targeted and attack.loss == "dlr")
        loss = _NAMED_LOSSES.get(attack.loss, losses.UNKNOWN) if known else losses.UNKNOWN
    return Method(
        stepping(getattr(attack, kind.steps, 1)),
        loss,
        _rerun(attack, kind),
        averaged=getattr(attack, "eot_iter", getattr(attack, "m", 1)),
        skipped=getattr(attack, "N", 0),
        on_path_only=kind.on_path_only,
    )


def _rerun(attack: Any, kind: _Kind) -> Rerun:
    """The random start is drawn before the first gradient, so the bound is lifted only then."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        growth = threat.largest_eps / float(torch.as_tensor(getattr(attack, kind.eps)).max())
        lifted = {kind.eps: threat.eps}
        if hasattr(attack, "alpha"):
            lifted["alpha"] = attack.alpha * growth
        if hasattr(attack, "beta"):  # the radius of VMIFGSM's noise, as a multiple of eps
            lifted["beta"] = attack.beta / growth

        def get_logits(points: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if points.requires_grad:
                vars(copy).update(lifted)
                if not kind.strays:
                    visit(points)
            return attack.get_logits(points, *args, **kwargs)

        def attack_single_run(*args: Any) -> Any:
            vars(copy).update(eps=attack.eps)
            return type(attack).attack_single_run(copy, *args)

        copy = reading.twin(
            attack,
            n_restarts=1,
            get_logits=get_logits,
            get_target_label=lambda *_: goal.labels,
            attack_single_run=attack_single_run,
            **(lifted if kind is _PATCHWISE else {}),
        )
        if goal.targeted and kind is not _PATCHWISE:
            return copy.forward(threat.clean, attack.get_logits(threat.clean).argmax(1))
        return copy.forward(threat.clean, goal.labels)

    return rerun


def _advice(attack: Any, kind: _Kind) -> dict[str, str]:
    loss = 'pass loss="dlr"' if hasattr(attack, "loss") else 'use APGD(loss="dlr")'
    eot = "raise eot_iter=" if hasattr(attack, "eot_iter") else "use EOTPGD(eot_iter=20)"
    steps = f"raise {kind.steps}=" + " and tune alpha=" * hasattr(attack, "alpha")
    return {
        "I1": f"In Torchattacks, {loss}.",
        "I2": f"In Torchattacks, {eot}.",
        "I4": f"In Torchattacks, {steps}.",
        "I5": "In Torchattacks, build the attack with the defended model as model=.",
        "I6": f"In Torchattacks, {loss}, or {steps}.",
    }
