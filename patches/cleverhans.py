"""CleverHans returns its last iterate, as one tensor."""

from typing import Any

from torch import Tensor

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.core import per_row
from ioaf_adapters.core.tensors import euclidean, normalised
from ioaf_adapters.indicators.defects import Defect, DefectLog
from ioaf_adapters.patching.replacements import copy_function

from ._tensors import write_back

__all__ = ["examine", "write_back"]

_RELEASES = ("3.1.0", "4.0.0")
_FLOOR = 1e-6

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
    name = invocation.function.__name__
    if name == "fast_gradient_method" and invocation.argument(3, "norm") == 2:
        _watch_floor(invocation, defects)
    elif name == "spsa" and defects.note(_WRONG_POINT):
        _estimate_at_the_iterate(invocation)
    elif name == "hop_skip_jump_attack":
        given = invocation.by_name()
        if given["norm"] != given["constraint"]:
            defects.note(_IGNORED_NORM)


def _watch_floor(invocation: Invocation, defects: DefectLog) -> None:
    stock = invocation.function.__globals__["optimize_linear"]

    def optimize_linear(gradient: Tensor, *args: Any) -> Any:
        length = euclidean(gradient)
        floored = (length > 0) & (length < _FLOOR)
        if floored.any() and defects.note(_SHORT_STEPS):
            gradient = normalised(gradient).to(gradient).where(per_row(floored, gradient), gradient)
        return stock(gradient, *args)

    invocation.function = copy_function(invocation.function, optimize_linear=optimize_linear)


def _estimate_at_the_iterate(invocation: Invocation) -> None:
    """The estimate is handed the input where it needs the perturbation, which we see projected."""
    stock = invocation.function.__globals__
    latest: list[Tensor] = []

    def project(perturbation: Tensor, *args: Any) -> Any:
        latest[:] = [perturbation]
        return stock["_project_perturbation"](perturbation, *args)

    def estimate(loss: Any, _: Tensor, **options: Any) -> Any:
        return stock["_compute_spsa_gradient"](loss, latest[0].detach(), **options)

    invocation.function = copy_function(
        invocation.function, _project_perturbation=project, _compute_spsa_gradient=estimate
    )
