"""Every module under CleverHans' `attacks` for one framework, each named after its function."""

import importlib
import math
import pkgutil
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .. import frameworks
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
_FOLDERS = {"torch": "torch", "tensorflow": "tf2", "jax": "jax"}


def _run(module: str, framework: str, model: nn.Module, x: Tensor, y: Tensor) -> Any:
    """The module is imported only now, since those for JAX fail there."""
    name = module.rpartition(".")[2]
    attack = getattr(importlib.import_module(module), name)
    options = _BRIEF | _CHANGES.get(name, {})
    options["model_fn"] = frameworks.native(framework, model, x)
    options["x"] = frameworks.array(framework, x)
    options["y"] = frameworks.array(framework, y)
    return attack(**accepted(attack, options))


def inventory(cleverhans: ModuleType, framework: str = "torch") -> dict[str, Entry]:
    entries = {}
    for prefix in ("", "future."):
        folder = Path(cleverhans.__path__[0], prefix.rstrip("."), _FOLDERS[framework], "attacks")
        for submodule in pkgutil.iter_modules([str(folder)]):
            module = f"cleverhans.{prefix}{_FOLDERS[framework]}.attacks.{submodule.name}"
            samples = 6 if submodule.name in ("hop_skip_jump_attack", "spsa") else 48
            if submodule.name == "spsa" and framework == "tensorflow":  # It takes no batch.
                samples = 1
            entries[prefix + submodule.name] = Entry(partial(_run, module, framework), samples)
    return entries
