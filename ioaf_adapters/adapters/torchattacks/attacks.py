"""Reads an attack of Torchattacks and the arguments of its `forward`."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from ...report.data import Scalar
from ...tracing.call import Call
from ...tracing.goal import Goal
from ...tracing.model import Model
from ...tracing.threat import Threat
from .. import reading
from ..hooks import Invocation, NotCovered
from ..norms import guesses
from .kinds import is_targeted, kind_of, logits, members, method_of, model_of
from .taps import TorchattacksWatch


def inputs(invocation: Invocation) -> Any:
    return invocation.argument(1)


def describe(invocation: Invocation) -> TorchattacksWatch:
    attack, labels = invocation.args[0], invocation.argument(2)
    parts, targeted = members(attack), is_targeted(attack)
    kind = kind_of(parts[0])
    if any(model_of(part) is not model_of(attack) for part in parts):
        raise NotCovered("its members attack different models")
    if any(is_targeted(part) != targeted for part in parts):
        raise NotCovered("some of its members are targeted, and it is not")
    clean = reading.inputs(inputs(invocation)).to(attack.device)
    goal = None
    if labels is not None and (not targeted or kind.takes_targets):
        goal = Goal(reading.labels(labels), targeted)
    normalises = getattr(attack, "_normalization_applied", None) is False
    call = Call(
        attack=type(attack).__name__,
        settings=_settings(attack, parts) | {"normalised": normalises},
        model=Model(partial(logits, reading.twin(attack)), model_of(attack)),
        threat=_widest([_threat(part, clean) for part in parts]),
        goal=goal,
        labels_predicted=labels is None and not targeted,
        methods=tuple(map(method_of, parts)),
        keeps_successes=any(getattr(part, "kappa", 0) for part in parts),
        sparable=len(parts) == 1,
        to_user=attack.normalize if normalises else None,
        advice=_advice(parts[0]),
    )
    if all(kind_of(part).p is None and not hasattr(part, "norm") for part in parts):
        return TorchattacksWatch(attack, *guesses(call), guessing=True)
    watch = TorchattacksWatch(attack, call)
    watch.ending = Tensor.clone
    return watch


def _settings(attack: Any, parts: list[Any]) -> dict[str, Scalar]:
    settings = reading.settings_of(attack)
    settings["mode"] = getattr(attack, "attack_mode", None) or attack._attack_mode
    for number, part in enumerate(parts):
        if part is not attack:
            name = f"{number}.{type(part).__name__}"
            settings |= {f"{name}.{key}": value for key, value in reading.settings_of(part).items()}
    return settings


def _threat(attack: Any, clean: Tensor) -> Threat:
    kind = kind_of(attack)
    p = reading.order(getattr(attack, "norm", math.inf if kind.p is None else kind.p))
    eps = reading.bound(getattr(attack, kind.eps), clean) if kind.eps else math.inf
    if kind.eps == "pixels":
        eps = eps * clean.shape[1]
    elif kind.eps == "gamma":  # a share of the features, which JSMA changes two at a time
        eps = 2.0 * math.ceil(clean[0].numel() * eps / 2)
    return Threat(clean, p, eps, 0.0, 1.0, minimal=kind.minimal)


def _widest(threats: list[Threat]) -> Threat:
    if len({(threat.p, math.isfinite(threat.largest_eps)) for threat in threats}) > 1:
        raise NotCovered("its members do not share one threat model")
    return max(threats, key=lambda threat: (threat.largest_eps, not threat.minimal))


def _advice(attack: Any) -> dict[str, str]:
    loss = 'pass loss="dlr"' if hasattr(attack, "loss") else 'use APGD(loss="dlr")'
    eot = "raise eot_iter=" if hasattr(attack, "eot_iter") else "use EOTPGD(eot_iter=20)"
    names = [name for name in (kind_of(attack).steps, "max_iterations") if hasattr(attack, name)]
    steps = f"raise {names[0]}=" if names else "give the attack a larger budget"
    steps += " and tune alpha=" * hasattr(attack, "alpha")
    return {
        "I1": f"In Torchattacks, {loss}.",
        "I2": f"In Torchattacks, {eot}.",
        "I4": f"In Torchattacks, {steps}.",
        "I5": "In Torchattacks, build the attack with the defended model as model=.",
        "I6": f"In Torchattacks, {loss}, or {steps}.",
    }
