"""Torchattacks: hooked at `forward` and `get_logits`, where inputs are in [0, 1] as eps is."""

from types import ModuleType

from ..hooks import Attribute, Entry, Hook, Tap
from . import attacks, taps


def hooks(module: ModuleType) -> list[Hook]:
    base = getattr(module, "Attack", None) or module.attack.Attack
    return [
        Entry(base, "forward", attacks.describe, attacks.inputs, nested=taps.member),
        Tap(base, "get_logits", taps.query),
        Attribute(base, "model", taps.model),  # old releases and users' subclasses call it directly
        Tap(base, "get_target_label", taps.targets),
        Tap(base, "_get_target_label", taps.targets),
        Tap(base, "attack_single_run", taps.restart),
        Tap(base, "attack_single_run_targeted", taps.restart),
        Tap(base, "spsa_grad", taps.unscored_iterate),
    ]
