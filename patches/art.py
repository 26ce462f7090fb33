"""The patch for ART: it writes the best points back, and fixes two defects of its attacks.

ART returns one array. It holds PGD's last iterate, or APGD's random start where APGD failed.
Both defects lie inside a `generate`, so we fix them by running a corrected copy of that method.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ioaf_adapters.adapters.hooks import Invocation
from ioaf_adapters.indicators.defects import Defect, DefectLog
from ioaf_adapters.patching.replacements import copy_function

from ._functions import reassigned
from ._tensors import write_back

__all__ = ["examine", "write_back"]

_AFFECTED_METHODS = {
    "AutoProjectedGradientDescent.generate",
    "AutoConjugateGradient.generate",
    "RescalingAutoConjugateGradient.generate",
}

_UNSIGNED_STEP = Defect(
    "Under Linf, ART's conjugate gradient attack computes the sign of its direction and then "
    "steps without it, so it hardly moves."
)
_IGNORED_MASK = Defect(
    "This ART attack ignores mask= in its random start, so it changes features that are masked.",
    voids=True,
    releases=("1.11.0", "1.20.1"),
)


def examine(invocation: Invocation, defects: DefectLog) -> None:
    """Note the known defects of this call of `generate`, and fix those that the log asks for."""
    stock = _behind_input_filter(invocation.function)
    if stock.__qualname__ not in _AFFECTED_METHODS:
        return
    attack = invocation.args[0]
    generate = stock
    if attack.norm in (np.inf, "inf"):
        signed = reassigned(stock.__code__, "grad = np.sign(cgradk)", target="cgradk")
        if signed and defects.note(_UNSIGNED_STEP):
            generate = copy_function(generate, signed)
    mask = invocation.kwargs.get("mask")
    if mask is not None and not np.all(mask) and defects.note(_IGNORED_MASK):
        sample_shape = np.shape(invocation.argument(1, "x"))[1:]

        def random_sphere(rows: int, *args: Any) -> Any:
            noise = stock.__globals__["random_sphere"](rows, *args).reshape(rows, *sample_shape)
            return (noise * (np.asarray(mask) != 0)).reshape(rows, -1)

        generate = copy_function(generate, random_sphere=random_sphere)
    if generate is not stock:
        invocation.function = _with_input_filter(generate)


def _behind_input_filter(function: Any) -> Any:
    """Return the real `generate`. ART's metaclass wraps each, to turn lists into arrays."""
    if function.__name__ != "new_generate":
        return function
    return inspect.getclosurevars(function).nonlocals["fdict"]["generate"]


def _with_input_filter(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap our copy of a `generate` as ART's metaclass would."""

    def filtered(self: Any, x: Any, y: Any = None, **options: Any) -> Any:
        labels = None if y is None else np.asarray(y)
        return generate(self, np.asarray(x), labels, **options)

    return filtered
