"""The adapter for Torchattacks: it lists the hooks, and reads a call of `forward` into a `Call`.

`kinds.py` knows each of the library's attacks, and `taps.py` what happens while one runs. An
ensemble, such as AutoAttack or MultiAttack, is one call with a method for each member. `run`,
`targets` and `setting_names` let the checks run such an attack by themselves.
"""

import math
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from ...core import Bound, Goal, Model, Threat
from ...recording import Call
from ...reporting import Scalar
from .. import reading
from ..hooks import Attribute, Entry, Hook, Invocation, NotCovered, Tap
from ..norms import guesses
from ..reconfigure import SettingNames, longer_run
from . import taps
from .kinds import is_targeted, kind_of, logits, members_of, method_of, model_of, step_names
from .taps import TorchattacksInterceptor

# These attacks move whole pixels or squares, or resize and smooth the image.
_READS_CHANNELS = dict.fromkeys(
    ("DIFGSM", "OnePixel", "PIFGSM", "PIFGSMPP", "Pixle", "Square", "TIFGSM"), True
)


def hooks(module: ModuleType) -> list[Hook]:
    """Return what to hook, given the library's top package."""
    base = getattr(module, "Attack", None) or module.attack.Attack
    return [
        Entry(base, "forward", describe, inputs=(1,), nested=taps.member),
        Tap(base, "get_logits", taps.query),
        Attribute(base, "model", taps.model),  # Old releases and users' subclasses call it.
        Tap(base, "get_target_label", taps.targets),
        Tap(base, "_get_target_label", taps.targets),  # This is its name in old releases.
        Tap(base, "attack_single_run", taps.restart),
        Tap(base, "attack_single_run_targeted", taps.restart),
        Tap(base, "spsa_grad", taps.unscored_iterate),
    ]


def run(attack: Any, _: Model, threat: Threat, goal: Goal) -> Tensor:
    """Run the attack on the model that it holds, in targeted mode if the goal asks for it."""
    if goal.targeted and not kind_of(attack).takes_targets:
        if "targeted" not in attack.supported_mode:
            raise ValueError(f"{type(attack).__name__} has no targeted mode")
        attack = reading.shallow_copy(
            attack,
            attack_mode="targeted(label)",
            targeted=True,
            get_target_label=lambda *_: goal.labels,
        )
    return attack(threat.clean, goal.labels)


def targets(attack: Any, clean: Tensor, labels: Tensor) -> Tensor | None:
    """Return the classes that the attack aims at if given these labels, or None if untargeted."""
    if not is_targeted(attack):
        return None
    if kind_of(attack).takes_targets:
        return labels
    return attack.get_target_label(clean.to(attack.device), labels.to(attack.device))


def setting_names(attack: Any) -> SettingNames:
    """Return the library's own names for this attack's steps and members."""
    return SettingNames(steps=step_names(attack), members=("_autoattack", "autoattack"))


def describe(invocation: Invocation) -> TorchattacksInterceptor:
    """Read a call of `forward`."""
    attack = invocation.args[0]
    members = members_of(attack)
    targeted = is_targeted(attack)
    kind = kind_of(members[0])
    if any(model_of(member) is not model_of(attack) for member in members):
        raise NotCovered("its members attack different models")
    if any(is_targeted(member) != targeted for member in members):
        raise NotCovered("some of its members are targeted, and it is not")
    clean = reading.inputs(invocation.argument(1)).to(attack.device)
    labels = invocation.argument(2)
    goal = None  # Most targeted attacks choose their targets as they run, where a tap sees them.
    if labels is not None and (not targeted or kind.takes_targets):
        goal = Goal(reading.labels_for(model_of(attack), labels), targeted=targeted)
    # If the user's inputs are normalised, `__call__` undoes that and clears this flag meanwhile.
    is_normalised = getattr(attack, "_normalization_applied", None) is False
    to_user = attack.normalize if is_normalised else None
    settings = _settings(attack, members)
    call = Call(
        attack=type(attack).__name__,
        settings=settings | {"normalised": is_normalised},
        model=Model(partial(logits, reading.shallow_copy(attack)), model_of(attack)),
        threat=_widest([_threat(member, clean) for member in members]),
        goal=goal,
        given_labels=labels,
        labels_predicted=labels is None and not targeted,
        methods=tuple(map(method_of, members)),
        keeps_successes=any(getattr(member, "kappa", 0) for member in members),
        independent=len(members) == 1,
        channel_axes=tuple(
            reading.channels_first(type(member).__name__)
            for member in members
            if reading.known_as(member, "torchattacks", _READS_CHANNELS)
        ),
        to_user=to_user,
        more_steps=longer_run(settings),
    )
    if all(kind_of(member).p is None and not hasattr(member, "norm") for member in members):
        return TorchattacksInterceptor(attack, *guesses(call))
    return TorchattacksInterceptor(attack, call, ending=Tensor.clone)


def _settings(attack: Any, members: list[Any]) -> dict[str, Scalar]:
    settings = reading.settings_of(attack)
    # In old releases, the attribute's name has a leading underscore.
    settings["mode"] = getattr(attack, "attack_mode", None) or attack._attack_mode
    for number, member in enumerate(members):
        if member is not attack:
            for name, value in reading.settings_of(member).items():
                settings[f"{number}.{type(member).__name__}.{name}"] = value
    return settings


def _threat(attack: Any, clean: Tensor) -> Threat:
    kind = kind_of(attack)
    default_norm = math.inf if kind.p is None else kind.p
    p = reading.order(getattr(attack, "norm", default_norm))
    eps: Bound = math.inf
    if kind.eps:
        eps = reading.bound(getattr(attack, kind.eps), clean)
    if kind.eps == "pixels":  # Each pixel changes in all of its channels.
        eps = eps * clean.shape[1]
    elif kind.eps == "gamma":  # This is a share of the features, which JSMA changes two at a time.
        eps = 2.0 * math.ceil(clean[0].numel() * eps / 2)
    return Threat(clean, p, eps, low=0.0, high=1.0, minimal=kind.minimal)


def _widest(threats: list[Threat]) -> Threat:
    """Return the threat model of an ensemble, which is that of its member with the largest ball."""
    if len({(threat.p, math.isfinite(threat.largest_eps)) for threat in threats}) > 1:
        raise NotCovered("its members do not share one threat model")
    return max(threats, key=lambda threat: (threat.largest_eps, not threat.minimal))
