"""The back end for JAX, and for Keras on it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

import jax
import torch
from jax import numpy as jnp
from torch import Tensor

from ....reporting import describe_error
from ...errors import NoGradient, differentiating
from ...obstacle import Obstacle
from ...tensors import as_array
from ..backend import Array, Backend, FlatFunction, Pullback
from .obstacles import JaxTape


class _Jax(Backend):
    name = "jax"
    title = "JAX"
    compiles_each_size = True

    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def is_floating(self, array: Array) -> bool:
        return jnp.issubdtype(array.dtype, jnp.floating)

    def array(self, values: Tensor) -> Array:
        array = jax.device_put(as_array(values))
        return array.astype(jnp.bfloat16) if values.dtype == torch.bfloat16 else array

    def differentiate(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        try:
            with differentiating():
                outputs, backward = jax.vjp(function, inputs)
        except jax.errors.JAXTypeError as error:  # The function hands its values to NumPy.
            raise NoGradient(describe_error(error)) from error

        def pullback(of_outputs: list[Array]) -> list[Array]:
            with differentiating():
                return backward(of_outputs)[0]

        return outputs, pullback

    def differentiate_through_obstacles(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        return JaxTape(inputs).differentiate(function)

    def obstacles(self, function: FlatFunction, inputs: list[Array]) -> list[Obstacle]:
        return JaxTape(inputs).locate(function)

    def isolate(self, undo: ExitStack, is_ours: Callable[[], bool]) -> None:
        """Let a module of Flax NNX update its state while we take its gradient.

        Flax refuses that under a plain `jax.vjp`, lest a traced value stay in the module. We put
        the module's state back anyway.
        """
        tracers = sys.modules.get("flax.nnx.tracers")
        if tracers is None:
            return
        is_valid = tracers.TraceState.is_valid
        undo.callback(setattr, tracers.TraceState, "is_valid", is_valid)
        tracers.TraceState.is_valid = lambda state: is_ours() or is_valid(state)


BACKEND = _Jax()
