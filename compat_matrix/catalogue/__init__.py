"""Says how to run each attack of each library briefly, with one module for each library.

A module's `inventory` lists the attacks from the installed library, so a new one gets a cell by
itself.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

EPS = {float("inf"): 0.06, 2: 0.8, 1: 6.0}

# The slice that CI reruns on every pin.
QUICK = {
    *("LinfProjectedGradientDescentAttack", "L2DeepFoolAttack"),
    *("ProjectedGradientDescent", "AutoProjectedGradientDescent", "SquareAttack"),
    *("PGD", "APGD", "CW"),
    *("projected_gradient_descent", "spsa"),
    *("AutoAttack.run_standard_evaluation", "FABAttack_TF.perturb"),
    *("PGDNative", "PGDFoolbox", "PGDAdvLib", "FMNAdvLib"),
}


@dataclass(frozen=True)
class Entry:
    """One attack, and what the cell that tests it must know."""

    run: Callable[[nn.Module, Tensor, Tensor], Any]  # from a model, inputs and labels to points
    samples: int = 48
    unmeasurable: frozenset[str] = frozenset()  # the indicators that may go unmeasured
    in_order: bool = False  # Its queries keep the batch whole, so row i belongs to sample i.
    targeted: bool = False  # It is given targets in the place of labels.
    binary: bool = False  # It is given a model that thresholds its inputs.
    framework: str = "torch"  # that of its model: "torch", "tensorflow" or "jax"
    is_for_another_framework: bool = False


def accepted(function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a function, or a class's constructor, has parameters for."""
    if not inspect.isfunction(function):
        function = function.__init__
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in parameters}


def inventory(package: str, framework: str = "torch") -> dict[str, Entry]:
    """Return every attack of the installed package by name, to be run on that framework's model."""
    module = importlib.import_module(f"{__name__}.{package.removeprefix('py')}")
    library = importlib.import_module(package)
    if framework == "torch":  # Some libraries know no other.
        entries = module.inventory(library)
    else:
        entries = module.inventory(library, framework)
    return {name: replace(entries[name], framework=framework) for name in sorted(entries)}
