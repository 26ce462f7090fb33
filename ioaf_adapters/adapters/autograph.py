"""Keeps our wrappers out of the way of AutoGraph, which rewrites the code in a `tf.function`.

AutoGraph rewrites each function that it sees called, so that its loops and branches can depend on
tensors. It must not rewrite our code. But it then also misses the function that our code calls, so
we hand that one to it ourselves. This module imports neither TensorFlow nor torch.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def never_rewritten(function: F) -> F:
    """Give one of our functions the mark by which AutoGraph knows to call it as it is."""
    vars(function)["autograph_info__"] = None
    return function


def as_without_us(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, rewritten if AutoGraph would have done so but for our wrapper."""
    internal = getattr(sys.modules.get("tensorflow"), "__internal__", None)
    if internal is None:
        return function
    context = internal.autograph.control_status_ctx()
    if context.status.name != "ENABLED":
        return function
    return internal.autograph.tf_convert(function, context)
