"""Intercepts JAX's public ways of taking a gradient.

`on_transform` and `on_evaluation` are called in the place of JAX's functions, as
`intercept(original, args, kwargs)`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...evaluation.weight_names import names_weights
from .account import ACCOUNT, Trace, as_training, callers, explained, is_explained
from .weights import are_inputs

# The first return a function that takes the gradient, and the others take it at once.
TRANSFORMS = ("grad", "value_and_grad", "jacrev", "jacfwd", "jacobian", "hessian")
EVALUATIONS = ("vjp", "jvp", "linearize")

_CUSTOM_RULES = "jax._src.custom_derivatives"  # This module runs the rules of `jax.custom_vjp`.


def on_transform(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call one of the `TRANSFORMS`, and return its function with our hook around it."""
    transformed = original(*args, **kwargs)
    function = args[0] if args else kwargs["fun"]
    argnums = args[1] if len(args) > 1 else kwargs.get("argnums", 0)
    positions = argnums if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(transformed)
    def accounted(*arguments: Any, **keywords: Any) -> Any:
        take_gradient = functools.partial(transformed, *arguments, **keywords)
        return _accounted(take_gradient, function, arguments, positions)

    return accounted


def on_evaluation(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call one of the `EVALUATIONS`, with which a layer may also define its own derivative."""
    take_gradient = functools.partial(original, *args, **kwargs)
    if any(frame.f_globals.get("__name__") == _CUSTOM_RULES for frame in callers()):
        return take_gradient()
    function = args[0] if args else kwargs.get("fun")
    primals = args[1:]
    if original.__name__ == "jvp":
        primals = args[1] if len(args) > 1 else kwargs.get("primals", ())
    if not isinstance(primals, Sequence):  # JAX will say what is wrong.
        return take_gradient()
    return _accounted(take_gradient, function, primals, range(len(primals)))


def _accounted(
    take_gradient: Callable[[], Any],
    function: Any,
    arguments: Sequence[Any],
    positions: Sequence[int],
) -> Any:
    """Take the gradient of the function for its arguments at these positions, and list it."""
    if is_explained():
        return take_gradient()
    trace = None
    input_names: list[str] = []
    with ACCOUNT.guarded():
        trace = _trace()
        input_names = _names_of_inputs(function, arguments, positions)
        if input_names:
            is_stepped = any(map(names_weights, input_names))
            ACCOUNT.add_input_gradient("JAX", trace, is_stepped=is_stepped)
        else:
            ACCOUNT.add_gradient_of_weights(trace)
    if not input_names:
        return as_training(take_gradient, trace)
    with explained():
        return take_gradient()


def _names_of_inputs(
    function: Any, arguments: Sequence[Any], positions: Sequence[int]
) -> list[str]:
    """Return the names of those differentiated arguments that are inputs. An unknown name is "".

    Each tree is judged by itself, and the arguments that are single arrays are judged together.
    """
    tree_leaves = sys.modules["jax"].tree_util.tree_leaves
    parameters = dict(enumerate(_parameters_of(function)))
    input_names = []
    single_arrays = []
    single_names = []
    for position in positions:
        if not -len(arguments) <= position < len(arguments):  # JAX will say what is wrong.
            continue
        argument = arguments[position]
        name = parameters.get(position % len(arguments), "")
        if hasattr(argument, "shape"):
            single_arrays.append(argument)
            single_names.append(name)
            continue
        arrays = [leaf for leaf in tree_leaves(argument) if hasattr(leaf, "shape")]
        keys = map(str, argument) if isinstance(argument, dict) else ()
        if are_inputs(arrays, [name, *keys], arguments):
            input_names.append(name)
    if are_inputs(single_arrays, single_names, arguments):
        input_names += single_names
    return input_names


def _parameters_of(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):  # It has no signature.
        return list(inspect.signature(function).parameters)
    return []


def _trace() -> Trace:
    """Return a mark of the innermost call of a `jax.jit` that is tracing its function.

    The mark is kept among that call's variables. Its frame would keep the arguments alive, and the
    frame's id may be that of the next call too.
    """
    for frame in callers():
        if frame.f_code.co_name == "cache_miss":
            return frame.f_locals.setdefault("ioaf's mark", object())
    return None
