"""The back end for TensorFlow, and for Keras on it."""

from collections.abc import Callable
from contextlib import ExitStack

import tensorflow as tf
import torch
from torch import Tensor

from ....reporting import describe_error
from ...errors import NoGradient
from ...obstacle import Obstacle
from ...tensors import as_array
from ..backend import Array, Backend, FlatFunction, Pullback
from . import isolation
from .obstacles import TensorFlowTape


class _TensorFlow(Backend):
    name = "tensorflow"
    title = "TensorFlow"

    def is_array(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable)

    def is_floating(self, array: Array) -> bool:
        return array.dtype.is_floating

    def array(self, values: Tensor) -> Array:
        array = tf.convert_to_tensor(as_array(values))
        return tf.cast(array, tf.bfloat16) if values.dtype == torch.bfloat16 else array

    def differentiate(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            outputs = function(inputs)

        def pullback(of_outputs: list[Array]) -> list[Array | None]:
            try:
                gradients = tape.gradient(outputs, inputs, of_outputs)
            except LookupError as error:  # An operation has no gradient function.
                raise NoGradient(describe_error(error)) from error
            # The gradient of a `gather` is sparse.
            return [None if part is None else tf.convert_to_tensor(part) for part in gradients]

        return outputs, pullback

    def differentiate_through_obstacles(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        return TensorFlowTape(inputs).differentiate(function)

    def obstacles(self, function: FlatFunction, inputs: list[Array]) -> list[Obstacle]:
        return TensorFlowTape(inputs).locate(function)

    def isolate(self, undo: ExitStack, is_ours: Callable[[], bool]) -> None:
        isolation.isolate(undo, is_ours)


BACKEND = _TensorFlow()
