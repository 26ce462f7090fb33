"""Every module under CleverHans' `torch.attacks`, each named after its function."""

import importlib
import math
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from . import EPS, Entry, accepted

_BRIEF = {
    "eps": EPS[math.inf],
    "eps_iter": EPS[math.inf] / 4,
    "nb_iter": 20,
    "norm": math.inf,
    "clip_min": 0.0,
    "clip_max": 1.0,
    "n_classes": 10,
    "sanity_checks": False,
}
_CHANGES: dict[str, dict[str, Any]] = {
    "sparse_l1_descent": {"eps": EPS[1], "eps_iter": EPS[1] / 4},
    "carlini_wagner_l2": {"max_iterations": 15, "binary_search_steps": 2, "lr": 0.5},
    "hop_skip_jump_attack": {"norm": 2, "num_iterations": 2, "initial_num_evals": 3},
    "spsa": {"nb_iter": 4, "spsa_samples": 4},
}


def _run(attack: Callable[..., Tensor], model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    options = _BRIEF | _CHANGES.get(attack.__name__, {}) | {"model_fn": model, "x": x, "y": y}
    return attack(**accepted(attack, options))


def inventory(cleverhans: ModuleType) -> dict[str, Entry]:
    entries = {}
    for prefix in ("", "future."):
        folder = Path(cleverhans.__path__[0], prefix.rstrip("."), "torch", "attacks")
        for submodule in pkgutil.iter_modules([str(folder)]):
            module = importlib.import_module(f"cleverhans.{prefix}torch.attacks.{submodule.name}")
            is_slow = submodule.name in ("hop_skip_jump_attack", "spsa")
            run = partial(_run, getattr(module, submodule.name))
            entries[prefix + submodule.name] = Entry(run, samples=6 if is_slow else 48)
    return entries
