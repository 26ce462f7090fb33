"""Every backend of every attack in `secmlt.adv.evasion`."""

import importlib.util
import pkgutil
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from . import EPS, Entry, accepted

_BRIEF = {
    "num_steps": 20,
    "steps": 20,
    "random_start": True,
    "max_step_size": 1.0,
    "eps_init": 1.0,
    "gamma": 0.05,
    "noise_type": "uniform",
    "binary_search_steps": 3,
    "initial_const": 1.0,
    "initial_gradient_eval_steps": 10,
    "max_gradient_eval_steps": 20,
    "num_translations": 2,
    "num_rotations": 2,
}
_SLOW = ("Boundary", "HopSkipJump")
_NORMS = {"linf": float("inf"), "l2": 2, "l1": 1}


def _is_slow(kind: type) -> bool:
    return any(family in kind.__name__ for family in _SLOW)


def _run(kind: Any, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    offered = kind.get_perturbation_models()
    norm = next((name for name in _NORMS if name in offered), "l2")
    eps = EPS[_NORMS[norm]]
    options = _BRIEF | {"perturbation_model": norm, "epsilon": eps, "step_size": eps / 4}
    if _is_slow(kind):
        options |= {"steps": 3, "num_steps": 3}
    attack = kind(**accepted(kind, options))
    # Its own attacks need their samples on the CPU, wherever the model is.
    loader = DataLoader(TensorDataset(x.cpu(), y.cpu()), len(x))
    return next(iter(attack(model, loader)))[0]


def inventory(secmlt: ModuleType) -> dict[str, Entry]:
    evasion = importlib.import_module("secmlt.adv.evasion")
    base = importlib.import_module(f"{evasion.__name__}.base_evasion_attack").BaseEvasionAttack
    for submodule in pkgutil.walk_packages(
        evasion.__path__, f"{evasion.__name__}.", lambda _: None
    ):
        if "advlib" not in submodule.name or importlib.util.find_spec("adv_lib"):
            importlib.import_module(submodule.name)
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {
        kind.__name__: Entry(
            partial(_run, kind),
            samples=3 if _is_slow(kind) else 48,
            in_order="AdvLib" not in kind.__name__,
        )
        for kind in kinds
        if kind.__module__.startswith("secmlt.")
        and not kind.__name__.startswith(("Base", "Modular"))
    }
