"""Reads an attack of Torchattacks and the arguments of its `forward`."""

import math
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from ...core import Goal, Model, Threat
from ...recording import Call
from ...reporting import Scalar
from .. import reading
from ..hooks import Attribute, Entry, Hook, Invocation, NotCovered, Tap
from ..norms import guesses
from ..reconfigure import SettingNames, longer_run
from . import taps
from .kinds import is_targeted, kind_of, logits, members, method_of, model_of, step_names
from .taps import TorchattacksInterceptor


def hooks(module: ModuleType) -> list[Hook]:
    base = getattr(module, "Attack", None) or module.attack.Attack
    return [
        Entry(base, "forward", describe, inputs=(1,), nested=taps.member),
        Tap(base, "get_logits", taps.query),
        Attribute(base, "model", taps.model),  # old releases and users' subclasses call it directly
        *(Tap(base, name, taps.targets) for name in ("get_target_label", "_get_target_label")),
        *(Tap(base, f"attack_single_run{end}", taps.restart) for end in ("", "_targeted")),
        Tap(base, "spsa_grad", taps.unscored_iterate),
    ]


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> Tensor:
    if goal.targeted and not kind_of(attack).takes_targets:
        if "targeted" not in attack.supported_mode:
            raise ValueError(f"{type(attack).__name__} has no targeted mode")
        aim: Any = {"targeted": True, "get_target_label": lambda *_: goal.labels}
        attack = reading.shallow_copy(attack, attack_mode="targeted(label)", **aim)
    return attack(threat.clean, goal.labels)


def targets(attack: Any, clean: Tensor, labels: Tensor) -> Tensor | None:
    if not is_targeted(attack):
        return None
    given = clean.to(attack.device), labels.to(attack.device)
    return labels if kind_of(attack).takes_targets else attack.get_target_label(*given)


def setting_names(attack: Any) -> SettingNames:
    return SettingNames(steps=step_names(attack), members=("_autoattack", "autoattack"))


def describe(invocation: Invocation) -> TorchattacksInterceptor:
    attack, labels = invocation.args[0], invocation.argument(2)
    parts, targeted = members(attack), is_targeted(attack)
    kind = kind_of(parts[0])
    if any(model_of(part) is not model_of(attack) for part in parts):
        raise NotCovered("its members attack different models")
    if any(is_targeted(part) != targeted for part in parts):
        raise NotCovered("some of its members are targeted, and it is not")
    clean = reading.inputs(invocation.argument(1)).to(attack.device)
    goal = None
    if labels is not None and (not targeted or kind.takes_targets):
        goal = Goal(reading.labels_for(model_of(attack), labels), targeted)
    normalises = getattr(attack, "_normalization_applied", None) is False
    settings = _settings(attack, parts)
    call = Call(
        attack=type(attack).__name__,
        settings=settings | {"normalised": normalises},
        model=Model(partial(logits, reading.shallow_copy(attack)), model_of(attack)),
        threat=_widest([_threat(part, clean) for part in parts]),
        goal=goal,
        labels_predicted=labels is None and not targeted,
        methods=tuple(map(method_of, parts)),
        keeps_successes=any(getattr(part, "kappa", 0) for part in parts),
        independent=len(parts) == 1,
        to_user=attack.normalize if normalises else None,
        more_steps=longer_run(settings),
    )
    if all(kind_of(part).p is None and not hasattr(part, "norm") for part in parts):
        return TorchattacksInterceptor(attack, *guesses(call))
    return TorchattacksInterceptor(attack, call, ending=Tensor.clone)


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
