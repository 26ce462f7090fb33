"""Every attack class that `torchattacks` exports."""

import math
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from . import EPS, Entry, accepted

_BRIEF = {
    "eps": EPS[math.inf],
    "max_epsilon": EPS[math.inf],
    "alpha": EPS[math.inf] / 4,
    "steps": 20,
    "seed": 0,
    "n_queries": 30,
    "len_kernel": 3,
    "N": 2,
    "nb_iter": 3,
    "nb_sample": 4,
    "max_iterations": 10,
    "binary_search_steps": 2,
    "initial_const": 1.0,
    "n_classes": 4,
    "trainloader": [],
}
_L2 = {"eps": EPS[2], "alpha": EPS[2] / 4}
_CHANGES: dict[str, dict[str, Any]] = {"PGDL2": _L2, "PGDRSL2": _L2, "CW": {"lr": 0.2}}
_SLOW: dict[str, dict[str, Any]] = {
    "DeepFool": {"steps": 5},
    "SparseFool": {"steps": 2},
    "OnePixel": {"steps": 2, "popsize": 5, "pixels": 2},
    "Pixle": {"restarts": 3, "x_dimensions": (2, 4), "y_dimensions": (2, 4)},
    "JSMA": {"gamma": 0.02},
}


def _run(torchattacks: ModuleType, kind: type, model: nn.Module, x: Tensor, y: Tensor) -> Any:
    def build(kind: type, **changes: Any) -> Any:
        options = _BRIEF | (_CHANGES | _SLOW).get(kind.__name__, {}) | changes
        return kind(model, **accepted(kind, options))

    if kind.__name__ == "MultiAttack":
        return kind([build(torchattacks.FGSM), build(torchattacks.PGD)])(x, y)
    attack = build(kind, epochs=0)
    if kind.__name__ == "AutoAttack":
        ensemble = vars(attack).get("_autoattack") or attack.autoattack
        ensemble.attacks[-1].n_queries = 30
    return attack(x, y)


def _entry(torchattacks: ModuleType, name: str, kind: type) -> Entry:
    run = partial(_run, torchattacks, kind)
    if name == "Pixle":  # In older releases it takes one image only.
        return Entry(run, samples=1)
    if name in _SLOW:
        return Entry(run, samples=3)
    if name.startswith("PGDRS"):  # They query only noisy copies of their iterates.
        return Entry(run, unmeasurable=frozenset({"I3", "I4"}))
    return Entry(run)


def inventory(torchattacks: ModuleType) -> dict[str, Entry]:
    return {
        name: _entry(torchattacks, name, kind)
        for name, kind in vars(torchattacks).items()
        if isinstance(kind, type)
        and issubclass(kind, torchattacks.attack.Attack)
        and kind is not torchattacks.attack.Attack
    }
