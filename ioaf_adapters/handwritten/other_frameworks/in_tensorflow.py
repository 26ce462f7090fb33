"""Intercepts the gradients of a `GradientTape`, and those of `tf.gradients` in a `tf.function`.

Each function here is called in the place of TensorFlow's, as `intercept(original, args, kwargs)`.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .account import ACCOUNT, Trace, explained, is_explained
from .weights import are_inputs

TAPE_METHODS = ("gradient", "jacobian", "batch_jacobian")


def on_tape(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of the `TAPE_METHODS`, whose arguments are the tape, the target and the sources."""
    sources = args[2] if len(args) > 2 else kwargs.get("sources", kwargs.get("source"))
    _account_for(sources)
    with explained():
        return original(*args, **kwargs)


def on_graph(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the builder behind every form of `tf.gradients`. A session's graph is left to `tf1`."""
    is_tensorflows_own = "src_graph" in kwargs  # It differentiates a function or a loop's body.
    if not is_tensorflows_own and _trace() is not None:
        _account_for(args[1])
    with explained():
        return original(*args, **kwargs)


def _account_for(sources: Any) -> None:
    if is_explained():
        return
    with ACCOUNT.guarded():
        variables = []
        tensors = []
        for source in sys.modules["tensorflow.python.util.nest"].flatten(sources):
            if hasattr(source, "assign"):
                variables.append(source)
            elif hasattr(source, "shape"):
                tensors.append(source)
        names = (variable.name.rpartition("/")[2].partition(":")[0] for variable in variables)
        if _may_be_batch(tensors) or are_inputs(tensors, names=()):
            ACCOUNT.add_input_gradient("TensorFlow", _trace())
        elif _may_be_batch(variables) or are_inputs(variables, names):
            ACCOUNT.add_input_gradient("TensorFlow", _trace(), is_stepped=True)
        else:
            ACCOUNT.add_gradient_of_weights(_trace())


def _may_be_batch(arrays: list[Any]) -> bool:
    """Return whether the number of some array's axes is unknown, as that of a weight never is."""
    return any(getattr(array.shape, "rank", 0) is None for array in arrays)


def _trace() -> Trace:
    """Return the graph of the `tf.function` that is being traced, with all its loops' bodies."""
    operations = sys.modules["tensorflow.python.framework.ops"]
    if not operations.inside_function():
        return None
    graph = operations.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return weakref.ref(graph) if graph.building_function else None  # It may be a session's.
