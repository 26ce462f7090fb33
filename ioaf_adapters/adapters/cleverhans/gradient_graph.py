"""Gets the logits out of the compiled gradient of CleverHans' attacks for TensorFlow.

`compute_gradient` is a `tf.function` that returns only the gradient. A further pass for the logits
would slow each step by a third or more, and a callback in its graph would stay there for good. So
we copy the graph that CleverHans has traced, and make the copy return the logits too.

Copying runs none of the user's Python code. But a graph with state of its own, such as a random
stream or BatchNorm's statistics in training mode, is not copied: the program must run the original.
"""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

ScoredGradient = Callable[[Any, Any], tuple[Any, Any]]
"""It maps the points and the labels to the gradient and the logits."""

# The first input of these operations is the logits.
_CROSS_ENTROPIES = ("SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits")
# TensorFlow calls these stateful, though they only read, check, or run other operations.
_HARMLESS = frozenset(
    """ReadVariableOp ResourceGather VariableShape Assert StatefulPartitionedCall If While
    Case""".split()  # noqa: SIM905
)
_COPIES = weakref.WeakKeyDictionary[Any, ScoredGradient | None]()  # The keys are traced graphs.


def with_logits(traced: Any) -> ScoredGradient | None:
    """Return the copy of this concrete function of `compute_gradient`, or None if it has none.

    Its loss must be one of TensorFlow's two cross-entropies.
    """
    if traced.graph not in _COPIES:
        _COPIES[traced.graph] = _copy(traced)
    return _COPIES[traced.graph]


def _copy(traced: Any) -> ScoredGradient | None:
    graph = traced.graph
    captured = traced.captured_inputs
    arguments = traced.inputs[: len(traced.inputs) - len(captured)]
    losses = [
        operation for operation in graph.get_operations() if operation.type in _CROSS_ENTROPIES
    ]
    if len(arguments) != 2 or len(traced.outputs) != 1 or not losses:
        return None
    definition = graph.as_graph_def()
    if _has_state(graph, definition):
        return None
    input_names = [placeholder.name for placeholder in traced.inputs]
    output_names = [traced.outputs[0].name, losses[-1].inputs[0].name]

    def scored_gradient(points: Any, labels: Any) -> tuple[Any, Any]:
        inputs = [points, labels, *map(points.graph.capture, captured)]
        given = dict(zip(input_names, inputs, strict=True))
        gradient, logits = tf.graph_util.import_graph_def(definition, given, output_names)
        return gradient, logits

    signature = [tf.TensorSpec.from_tensor(placeholder) for placeholder in arguments]
    return tf.function(scored_gradient, signature, autograph=False).get_concrete_function()


def _has_state(graph: Any, definition: Any) -> bool:
    nodes = list(definition.node)
    function_names = set()
    for function in definition.library.function:
        nodes += function.node_def
        function_names.add(function.signature.name)
    kinds = {node.op for node in nodes} - _HARMLESS - function_names
    return any(graph.op_def_for_type(kind).is_stateful for kind in kinds)
