"""Says what each of JAX's primitives does to a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from torch import Tensor

from ...tensors import as_array
from ..backend import Array
from ..tracing import STOPPED_GRADIENT, Arrays, Stack, StandIn, is_plumbing_file, stand_in_for


class JaxArrays(Arrays):
    detour = "detour outside JAX"

    def is_continuous(self, array: Array) -> bool:
        return jnp.issubdtype(getattr(array, "dtype", bool), jnp.inexact)

    def as_floats(self, array: Array) -> Array:
        return jnp.asarray(array, jnp.float32)

    def gradient_for(self, array: Array, gradient: Tensor) -> Array:
        dtype = array.dtype if self.is_continuous(array) else jnp.float32
        return jax.device_put(as_array(gradient).astype(dtype, copy=False))


ARRAYS = JaxArrays()

_NAMES_IN_PYTORCH = {
    **{name: name for name in ("round", "floor", "ceil", "sign", "tanh", "and", "or", "xor")},
    **{name: name for name in ("gt", "ge", "lt", "le", "eq", "ne")},
    "convert_element_type": "to",
    "logistic": "sigmoid",
    "rem": "remainder",
    "not": "invert",
    "shift_left": "lshift",
    "shift_right_logical": "rshift",
    "shift_right_arithmetic": "rshift",
}
_STAND_INS = {primitive: stand_in_for(name) for primitive, name in _NAMES_IN_PYTORCH.items()} | {
    "stop_gradient": STOPPED_GRADIENT,
    "select_n": stand_in_for("where", lambda mask, other, chosen: (mask, chosen, other)),
    "gather": stand_in_for("getitem", lambda table, indices: (table, indices.squeeze(-1))),
}
# `jax.numpy` builds each of these from several primitives. We take it as one step, as PyTorch does.
_FUNCTIONS = {
    name: stand_in_for(name) for name in ("floor_divide", "remainder", "trunc", "heaviside")
}
CALLBACKS = ("pure_callback", "io_callback")
# These pass no gradient. Each has the name that a report gives it.
LOSSES = dict.fromkeys(CALLBACKS, ARRAYS.detour) | {"argmax": "argmax", "argmin": "argmin"}


def begins_softmax(name: str, parameters: dict[str, Any], stack: Stack) -> bool:
    """Return whether this primitive finds the largest logit for `jax.nn.softmax`."""
    is_maximum = "reduce_max" in (parameters["name"] if name == "jit" else name)
    return is_maximum and any(frame.function == "softmax" for frame in stack)


def has_integers(followed: list[Array | None]) -> bool:
    """Return whether any of these arrays or types is of integers or bits. None is neither."""
    return any(given is not None and not ARRAYS.is_continuous(given) for given in followed)


def stand_in_of(
    name: str, parameters: dict[str, Any], followed: list[Array | None]
) -> StandIn | None:
    """Return the stand-in for a primitive, if it may need one.

    `followed` has each input that may depend on the function's, or its type, and None for the rest.
    """
    first = followed[0] if followed else None
    if name == "jit":
        is_of_jax = is_plumbing_file(parameters["jaxpr"].jaxpr.debug_info.func_filename or "")
        return _FUNCTIONS.get(parameters["name"]) if is_of_jax else None
    if name == "convert_element_type" and ARRAYS.is_continuous(first):
        return None if jnp.issubdtype(parameters["new_dtype"], jnp.inexact) else _STAND_INS[name]
    if name == "div" and has_integers(followed):
        return _FUNCTIONS["floor_divide"]
    if name == "select_n" and first is None:
        return None
    if name == "gather":
        axes = parameters["dimension_numbers"]
        takes_rows = axes.start_index_map == axes.collapsed_slice_dims == (0,)
        return _STAND_INS[name] if takes_rows and has_integers(followed) else None
    return _STAND_INS.get(name)


def gradient_of(
    function: Callable[..., Sequence[Array]],
    inputs: list[Array],
    wanted: list[bool],
    of_outputs: list[Array | None],
) -> list[Array | None]:
    """Call a function again, and return JAX's gradients for those inputs that are wanted."""

    def reached_outputs(varied: dict[int, Array]) -> list[Array]:
        outputs = function(*(varied.get(index, array) for index, array in enumerate(inputs)))
        pairs = zip(outputs, of_outputs, strict=True)
        return [output for output, gradient in pairs if gradient is not None]

    varied = {index: array for index, array in enumerate(inputs) if wanted[index]}
    pullback = jax.vjp(reached_outputs, varied)[1]
    (gradients,) = pullback([gradient for gradient in of_outputs if gradient is not None])
    return [gradients.get(index) for index in range(len(inputs))]
