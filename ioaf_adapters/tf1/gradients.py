"""Notes the gradients that a program builds into its graph.

Once `tf.gradients` has returned, a gradient is just a tensor among others. So we note what it is
the gradient of, and later look for it among the tensors that a run computes. The notes hold names
and no tensors, so that they keep no graph alive.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from . import roles
from .wiring import GraphTensor

_MOST_VARIABLES = 2  # An attack optimises at most so many variables, and a training has more.


@dataclass(frozen=True)
class InputGradient:
    """Says that the tensor `result` is the gradient of the `losses` with respect to `inputs`.

    `on_the_way` maps the tensors between those to their own gradients.
    """

    losses: list[str]
    inputs: str
    result: str
    on_the_way: dict[str, str]


@dataclass
class GraphGradients:
    """Holds the gradients of one graph. Some are inside its `functions`, such as a loop's body."""

    of_inputs: list[InputGradient] = field(default_factory=list)
    of_weights: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)


_by_graph: WeakKeyDictionary[Any, GraphGradients] = WeakKeyDictionary()
_building = threading.local()


def gradients_in(graph: Any) -> GraphGradients:
    return _by_graph.setdefault(graph, GraphGradients())


def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, dict[Any, Any]]:
    """Call TensorFlow's builder of gradients, and also return its table of them by operation."""
    _building.table = {}
    try:
        return original(*args, **kwargs), _building.table
    finally:
        _building.table = {}


def note_table(table: dict[Any, Any]) -> None:
    _building.table = table


def note(losses: Any, sources: Any, results: list[Any], table: dict[Any, Any]) -> None:
    """Note the results of `tf.gradients(losses, sources)`."""
    pairs = [
        (_tensor_of(source), _tensor_of(result))
        for source, result in zip(_as_list(sources), results, strict=True)
        if result is not None
    ]
    if not pairs:
        return
    graph = pairs[0][1].graph
    is_training = _are_weights([source for source, _ in pairs], table)
    if graph.building_function:
        while graph.building_function and not is_training:
            function = graph.name
            graph = graph.outer_graph
            gradients_in(graph).functions.add(function)
    elif is_training:
        gradients_in(graph).of_weights.update(result.name for _, result in pairs)
    else:
        on_the_way = {
            tensor.name: gradient.name
            for operation, of_outputs in table.items()
            for tensor, gradient in zip(operation.outputs, of_outputs, strict=False)
            if hasattr(gradient, "value_index")
        }
        names = [_tensor_of(loss).name for loss in _as_list(losses)]
        for source, result in pairs:
            gradient = InputGradient(names, source.name, result.name, on_the_way)
            gradients_in(graph).of_inputs.append(gradient)


def _as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensor_of(value: Any) -> GraphTensor:
    """Return the tensor that stands for a variable or for a sparse gradient in the graph."""
    if hasattr(value, "indices"):
        return value.values
    return value if hasattr(value, "value_index") else value.op.outputs[0]


def _are_weights(sources: list[GraphTensor], table: dict[Any, Any]) -> bool:
    """Return whether these are a model's weights. An attack's variable is no layer's kernel."""
    variables = {roles.variable_of(source) for source in sources} - {None}
    layers = (operation for operation in table if operation.type in roles.LAYERS)
    kernels = {roles.variable_of(layer.inputs[1]) for layer in layers}
    return len(variables) > _MOST_VARIABLES or not variables.isdisjoint(kernels)
