"""Says what each of TensorFlow's operations does to a gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import backprop
from tensorflow.python.framework import ops
from torch import Tensor

from ...tensors import as_array
from ..backend import Array
from ..tracing import STOPPED_GRADIENT, Arrays, Stack, StandIn, Step, identity, stand_in_for


class TensorFlowArrays(Arrays):
    detour = "detour outside TensorFlow"

    def is_continuous(self, array: Array) -> bool:
        return array.dtype.is_floating or array.dtype.is_complex

    def takes_gradient(self, array: Array) -> bool:
        return self.is_continuous(array) or array.dtype == tf.variant  # a list in a loop

    def as_floats(self, array: Array) -> Array:
        return tf.cast(array, tf.float32)

    def gradient_for(self, array: Array, gradient: Tensor) -> Array:
        dtype = array.dtype if self.is_continuous(array) else tf.float32
        return tf.cast(tf.constant(as_array(gradient)), dtype)

    def add(self, first: Array, second: Array) -> Array:
        return tf.raw_ops.AddN(inputs=[first, second])


ARRAYS = TensorFlowArrays()


def _as_lookup(table: Tensor, indices: Tensor, axis: Any = 0) -> Sequence[Tensor]:
    if axis:
        raise NotImplementedError("only the rows of a table have a slope")
    return table, indices


def _with_mask_for_rows(mask: Tensor, chosen: Tensor, other: Tensor) -> Sequence[Tensor]:
    """The older `Select` takes a mask with one bit for each row."""
    return mask.reshape(*mask.shape, *[1] * (chosen.ndim - mask.ndim)), chosen, other


# Each key lists the operations that PyTorch calls by one name.
_NAMES_IN_PYTORCH = {
    "Round Rint": "round",
    "Floor": "floor",
    "Ceil": "ceil",
    "Sign": "sign",
    "Cast": "to",
    "Greater GreaterEqual": "gt",
    "Less LessEqual": "lt",
    "Equal": "eq",
    "NotEqual": "ne",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "FloorDiv TruncateDiv": "floor_divide",
    "FloorMod TruncateMod Mod": "remainder",
    "RightShift": "rshift",
    "LeftShift": "lshift",
    "LogicalAnd BitwiseAnd": "and",
    "LogicalOr BitwiseOr": "or",
    "BitwiseXor": "xor",
    "LogicalNot Invert": "invert",
    "SelectV2": "where",
    "OneHot": "one_hot",
}
_STAND_INS = {
    operation: stand_in_for(name)
    for operations, name in _NAMES_IN_PYTORCH.items()
    for operation in operations.split()
} | {
    "StopGradient": STOPPED_GRADIENT,
    "PreventGradient": STOPPED_GRADIENT,
    "Select": stand_in_for("where", _with_mask_for_rows),
    "Gather": stand_in_for("getitem", _as_lookup),
    "GatherV2": stand_in_for("getitem", _as_lookup),
}
# These pass no gradient, and a report gives them another name than their own.
_LOSSES = {
    **dict.fromkeys(("PyFunc", "PyFuncStateless", "EagerPyFunc"), ARRAYS.detour),
    **dict.fromkeys(("EncodeJpeg", "EncodeJpegVariableQuality"), "JPEG compression"),
    "ArgMax": "argmax",
    "ArgMin": "argmin",
}
_READ_ONLY_THE_SHAPE = {
    *("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"),
    *("TensorListLength", "TensorListElementShape"),
}
_CLIPS = ("Minimum", "ClipByValue")
_CHECKS = ("IsFinite", "IsNan", "IsInf")


def step_of(
    operation: str,
    inputs: list[Array],
    attributes: tuple[Any, ...],
    outputs: list[Array],
    stack: Callable[[], Stack],
) -> Step | None:
    """Return an operation as a step with no stack, or None if it does not read its inputs."""
    if operation in _READ_ONLY_THE_SHAPE:
        return None
    if operation in _CHECKS:
        outputs = []
    elif not outputs and inputs[0].dtype == tf.resource:
        # What is read from this variable later comes from here.
        return Step("assignment to a variable", inputs, inputs[:1], gradient=None)
    stand_in = _stand_in(operation, inputs, outputs)
    if operation in _CLIPS and any("convert_image" in frame.function for frame in stack()):
        # A conversion to 8 bits multiplies by 255.5 and clips, so white would have no gradient.
        stand_in = StandIn("cast to integers", identity)
    gradient = None
    if operation not in _LOSSES and registered_gradient(operation):
        gradient = partial(_gradient, operation, attributes, outputs)
    kind = stand_in.kind if stand_in else _LOSSES.get(operation, operation)
    return Step(kind, inputs, outputs, gradient, stand_in)


def _stand_in(operation: str, inputs: list[Array], outputs: list[Array]) -> StandIn | None:
    if operation == "Cast" and all(map(ARRAYS.is_continuous, inputs + outputs)):
        return None
    if operation == "Div" and inputs[0].dtype.is_integer:
        return _STAND_INS["FloorDiv"]
    return _STAND_INS.get(operation)


def registered_gradient(name: str) -> Any:
    """Return the function that TensorFlow has registered as the gradient of this name, or None."""
    try:
        return ops._gradient_registry.lookup(name)
    except LookupError:
        return None


def _gradient(
    operation: str,
    attributes: tuple[Any, ...],
    outputs: list[Array],
    inputs: list[Array],
    wanted: list[bool],
    of_outputs: list[Array | None],
) -> list[Array | None]:
    """Call the operation's gradient function, as a `GradientTape` does."""
    results = []
    of_results = []
    for output, gradient in zip(outputs, of_outputs, strict=True):
        if gradient is not None and not ARRAYS.takes_gradient(output):
            output = ARRAYS.as_floats(output)
        elif gradient is None and ARRAYS.is_continuous(output):
            gradient = tf.zeros_like(output)
        results.append(output)
        of_results.append(gradient)
    skipped = tuple(index for index, is_wanted in enumerate(wanted) if not is_wanted)
    gradients = backprop._gradient_function(
        operation, attributes, len(inputs), inputs, results, of_results, skipped, ""
    )
    if not isinstance(gradients, list | tuple):
        gradients = [gradients]
    return [
        tf.convert_to_tensor(gradient) if is_wanted and gradient is not None else None
        for gradient, is_wanted in zip(gradients, wanted, strict=False)
    ]
