"""AutoAttack's ensemble, and each class that has a `perturb`, under either package name."""

import importlib
import math
import pkgutil
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from . import EPS, Entry, accepted

_BRIEF = {"eps": EPS[math.inf], "n_iter": 10, "n_queries": 30, "n_target_classes": 2, "seed": 0}


def _ensemble(package: ModuleType, model: nn.Module, x: Tensor, y: Tensor) -> Any:
    attack = package.AutoAttack(model, eps=EPS[math.inf], seed=0, device=x.device)
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 10
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 2
    attack.square.n_queries = 30
    run = attack.run_standard_evaluation
    result = run(x, y, **accepted(run, {"bs": 20, "batch_size": 20}))
    return result[0] if isinstance(result, tuple) else result


def _member(kind: type, model: nn.Module, x: Tensor, y: Tensor) -> Any:
    return kind(model, **accepted(kind, _BRIEF | {"device": x.device})).perturb(x, y)


def inventory(package: ModuleType) -> dict[str, Entry]:
    entries = {"AutoAttack.run_standard_evaluation": Entry(partial(_ensemble, package))}
    for submodule in pkgutil.iter_modules(package.__path__):
        if "tf" in submodule.name or submodule.name.endswith("fab_base") or submodule.ispkg:
            continue  # TensorFlow's, abstract, or the examples
        module = importlib.import_module(f"{package.__name__}.{submodule.name}")
        for name, kind in vars(module).items():
            if hasattr(kind, "perturb") and kind.__module__ == module.__name__:
                entries[f"{name}.perturb"] = Entry(partial(_member, kind))
    return entries
