"""The patch for CleverHans: it writes the best points back, and fixes known defects.

CleverHans returns its last iterate, as one array. Its defects lie in helper functions, so we fix
them by running a copy of the attack that finds corrected helpers among its globals.
"""

from typing import Any

from torch import Tensor

from ioaf_adapters.adapters import arrays
from ioaf_adapters.adapters.cleverhans import framework_of
from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.core.tensors import euclidean, normalised
from ioaf_adapters.indicators.defects import Defect, DefectLog
from ioaf_adapters.patching.replacements import copy_function

from ._tensors import replace_rows, write_back

__all__ = ["examine", "write_back"]

_RELEASES = ("3.1.0", "4.0.0")
_FLOOR = 1e-6  # CleverHans takes this for the length of any shorter L2 gradient.

_SHORT_STEPS = Defect(
    f"CleverHans divides an L2 gradient by at least {_FLOOR:g}, so on some confident samples its "
    "steps were shorter than asked for.",
    releases=_RELEASES,
)
_WRONG_POINT = Defect(
    "CleverHans' spsa estimates the gradient at twice the input, not at the current point.",
    releases=_RELEASES,
)
_IGNORED_NORM = Defect(
    "CleverHans' hop_skip_jump_attack ignores norm=, and minimises the one in constraint=.",
    cure="Only L2 works there: for Linf, use Foolbox's HopSkipJumpAttack.",
    voids=True,
    releases=_RELEASES,
)


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Note the known defects of this call, and fix those that the log asks for."""
    name = invocation.function.__name__
    is_for_pytorch = framework_of(invocation.function.__module__) == "torch"
    if name == "fast_gradient_method" and invocation.argument(3, "norm") == 2:
        _lengthen_short_steps(invocation, defects)  # PGD takes each step through this function.
    elif name == "spsa" and is_for_pytorch and defects.note(_WRONG_POINT):
        _estimate_at_the_iterate(invocation)
    elif name == "hop_skip_jump_attack":
        arguments = invocation.by_name()
        if arguments["norm"] != arguments["constraint"]:
            defects.note(_IGNORED_NORM)


def _lengthen_short_steps(invocation: Invocation, defects: DefectLog) -> None:
    """Watch for gradients below the floor, and scale them to length one if the log asks for it."""
    stock = invocation.function.__globals__["optimize_linear"]

    def optimize_linear(gradient: Any, *args: Any) -> Any:
        if gradient is None:  # TensorFlow found none, and the library is about to raise.
            return stock(gradient, *args)
        values = arrays.recordable(gradient)
        length = euclidean(values)
        is_short = (length > 0) & (length < _FLOOR)
        if is_short.any() and defects.note(_SHORT_STEPS):
            gradient = replace_rows(gradient, normalised(values), is_short)
        return stock(gradient, *args)

    invocation.function = copy_function(invocation.function, optimize_linear=optimize_linear)


def _estimate_at_the_iterate(invocation: Invocation) -> None:
    """Fix SPSA, which hands its gradient estimate the input where that needs the perturbation.

    We get hold of the perturbation when SPSA projects it, which it does before its first step.
    """
    stock = invocation.function.__globals__
    latest: Tensor

    def project(perturbation: Tensor, *args: Any) -> Any:
        nonlocal latest
        latest = perturbation
        return stock["_project_perturbation"](perturbation, *args)

    def estimate(loss: Any, _: Tensor, **options: Any) -> Any:
        return stock["_compute_spsa_gradient"](loss, latest.detach(), **options)

    invocation.function = copy_function(
        invocation.function, _project_perturbation=project, _compute_spsa_gradient=estimate
    )
