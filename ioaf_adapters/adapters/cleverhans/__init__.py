"""How to recognise CleverHans, whose attacks are functions, each in a module of the same name."""

import inspect
from types import ModuleType
from typing import Any

from ..integration import Integration, Package, definition, parent

ATTACKS = (
    "fast_gradient_method",
    "projected_gradient_descent",
    "sparse_l1_descent",
    "spsa",
    "carlini_wagner_l2",
    "hop_skip_jump_attack",
    "noise",
    "semantic",
    "basic_iterative_method",
    "madry_et_al",
    "momentum_iterative_method",
)
# Before release 4, the attacks for these frameworks were under `future`.
_FOLDERS = ("torch", "tf2", "jax", "future.torch", "future.tf2", "future.jax")
_MODULES = tuple(f"cleverhans.{folder}.attacks.{name}" for folder in _FOLDERS for name in ATTACKS)


def framework_of(module_name: str) -> str:
    """Return "torch", "tf2" or "jax": the folder of the library that has this module."""
    folders = module_name.split(".")
    return next((folder for folder in ("tf2", "jax") if folder in folders[1:]), "torch")


def _takes(function: Any, *names: str) -> bool:
    """Return whether this is a function with parameters of all these names."""
    return callable(function) and inspect.signature(function).parameters.keys() >= set(names)


def _root_of_copy(module: ModuleType) -> str | None:
    is_for_tensorflow = framework_of(module.__name__) == "tf2"
    if "torch" not in vars(module) and not is_for_tensorflow:  # Those for JAX have the same names.
        return None
    for name in ATTACKS:
        attack = definition(module, name)
        if inspect.isfunction(attack) and _takes(attack, "model_fn", "x", "clip_min", "clip_max"):
            return parent(module)
    return None


INTEGRATION = Integration(
    name="cleverhans",
    title="CleverHans",
    packages=(Package("cleverhans", distribution="cleverhans", modules=_MODULES),),
    adapter=f"{__name__}.attacks",
    patch="ioaf_patches.cleverhans",
    root_of_copy=_root_of_copy,
    resembles=lambda attack: _takes(attack, "model_fn"),
)
