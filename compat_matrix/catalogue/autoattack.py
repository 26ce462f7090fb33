"""AutoAttack's ensemble, and each class that has a `perturb`, under either package name."""

import importlib
import inspect
import math
import pkgutil
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .. import frameworks
from . import EPS, Entry, accepted

_BRIEF = {"eps": EPS[math.inf], "n_iter": 10, "n_queries": 30, "n_target_classes": 2, "seed": 0}


def _ensemble(package: ModuleType, model: Any, x: Tensor, y: Tensor, **options: Any) -> Any:
    attack = package.AutoAttack(model, eps=EPS[math.inf], seed=0, device=x.device, **options)
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 10
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 2
    attack.square.n_queries = 30
    run = attack.run_standard_evaluation
    result = run(x, y, **accepted(run, {"bs": 20, "batch_size": 20}))
    return result[0] if isinstance(result, tuple) else result


def _member(kind: type, model: Any, x: Tensor, y: Tensor, **options: Any) -> Any:
    if options and kind.__name__ == "SquareAttack":  # It needs only the adapter's predictions.
        model = model.predict
    return kind(model, **accepted(kind, _BRIEF | {"device": x.device} | options)).perturb(x, y)


def _on_adapter(package: ModuleType, run: Any, model: nn.Module, x: Tensor, y: Tensor) -> Any:
    """The adapter moves its results to a GPU, and takes no tensor that is on the graph."""
    adapters = importlib.import_module(f"{package.__name__}.utils_tf2")
    adapter = adapters.ModelAdapter(frameworks.native("tensorflow", model, x))
    with mock.patch.object(Tensor, "cuda", lambda tensor: tensor), torch.no_grad():
        return run(adapter, x, y, is_tf_model=True)


def inventory(package: ModuleType, framework: str = "torch") -> dict[str, Entry]:
    runs = {}
    if framework == "torch" or "is_tf_model" in inspect.signature(package.AutoAttack).parameters:
        runs["AutoAttack.run_standard_evaluation"] = partial(_ensemble, package)
    skipped = ("utils_tf", "fab_base", "fab_tf" if framework == "torch" else "fab_pt")
    for submodule in pkgutil.iter_modules(package.__path__):
        if submodule.name.startswith(skipped) or submodule.ispkg:  # A package has examples.
            continue
        module = importlib.import_module(f"{package.__name__}.{submodule.name}")
        for name, kind in vars(module).items():
            if hasattr(kind, "perturb") and kind.__module__ == module.__name__:
                runs[f"{name}.perturb"] = partial(_member, kind)
    if framework == "torch":
        return {name: Entry(run) for name, run in runs.items()}
    return {name: Entry(partial(_on_adapter, package, run)) for name, run in runs.items()}
