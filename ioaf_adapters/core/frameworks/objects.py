"""Tells the model walker what an object of TensorFlow, Keras or JAX is, and what it holds.

These frameworks keep much bookkeeping in their objects, such as graphs, traces and names. The
walker is shown only what a model computes with: its layers, variables, settings and functions.

Classes are recognised by their names, so that this module imports no framework.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from ..origins import framework_of, is_plumbing

FrameworkKind = Literal[
    "variable",  # whose values can be assigned
    "constant",  # an array that cannot be written
    "layer",  # a Keras layer or model, or a `tf.Module`
    "framework object",  # any other
]

_KINDS: dict[str, FrameworkKind] = {
    "Variable": "variable",
    "KerasVariable": "variable",
    "EagerTensor": "constant",
    "ArrayImpl": "constant",
    "PRNGKeyArray": "constant",
    "Optimizer": "framework object",
    "BaseOptimizer": "framework object",
    "Metric": "framework object",
    "Operation": "layer",
    "AutoTrackable": "layer",
}
# An object keeps its layers, its variables and the function that it wraps under these names.
_STRUCTURE = frozenset(
    """_layers _operations _trainable_variables _non_trainable_variables _seed_generators _variables
    _self_tracked_trackables _state_var state _python_function __wrapped__
    concrete_functions""".split()  # noqa: SIM905
)
# The objects of these classes offer a part only as a property.
_PROPERTIES = {"ConcreteFunction": "variables", "TfMethodTarget": "target"}
# These public attributes of a Keras layer have no effect on what it computes.
_BOOKKEEPING = frozenset(
    """name built build compiled history loss optimizer stop_training stop_evaluating
    stop_predicting train_function test_function predict_function steps_per_execution
    call_signature_parameters""".split()  # noqa: SIM905
)
WRITTEN_BY_EACH_PASS = ("_losses", "_loss_ids")
"""A Keras layer keeps the regularisers' losses of its latest pass in these containers."""
_LARGEST_TREE = 256  # A longer container is taken for data, and not for a part of a parameter tree.


def framework_of_object(item: object) -> str | None:
    """Return "tensorflow" or "jax" if its class, or a base of that, is this framework's."""
    cls: type = type(item)
    return _framework_of_class(cls)


@functools.lru_cache(maxsize=1024)
def _framework_of_class(cls: type) -> str | None:
    return next(filter(None, (framework_of(str(base.__module__)) for base in cls.__mro__)), None)


def framework_kind_of(cls: type) -> FrameworkKind | None:
    """Return what the objects of this class are, or None if it has nothing of a framework's."""
    bases = [base for base in cls.__mro__ if framework_of(str(base.__module__))]
    for base in bases:
        is_of_a_graph = base.__module__ == "tensorflow.python.framework.ops"
        if base.__name__ in _KINDS and not (base.__name__ == "Operation" and is_of_a_graph):
            return _KINDS[base.__name__]
    return "framework object" if bases else None


def parts_of(item: Any, *, is_layer: bool) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that a layer or a framework object computes with, after their names."""
    cls: type = type(item)
    named_by_user = _names_in_methods(cls)
    for name, value in list(getattr(item, "__dict__", {}).items()):
        is_setting = is_layer and not name.startswith("_") and name not in _BOOKKEEPING
        if is_setting or name in _STRUCTURE or name in named_by_user:
            yield name, value
    for base in cls.__mro__:
        if base.__name__ in _PROPERTIES:
            name = _PROPERTIES[base.__name__]
            yield name, getattr(item, name)


@functools.lru_cache(maxsize=1024)
def _names_in_methods(cls: type) -> frozenset[str]:
    """Return the names that the methods of a class use, apart from a framework's own methods."""
    names: set[str] = set()
    for base in cls.__mro__:
        if not is_plumbing(base.__module__):
            for member in list(vars(base).values()):
                names.update(getattr(getattr(member, "__code__", None), "co_names", ()))
    return frozenset(names) - _BOOKKEEPING


def arrays_in_tree(item: object) -> list[Any]:
    """Return the arrays of JAX in a tree of parameters, however deep it is."""
    tree_util = sys.modules.get("jax.tree_util")
    if tree_util is None:
        return []

    def is_data(node: object) -> bool:
        return isinstance(node, list | tuple | dict) and len(node) > _LARGEST_TREE

    with suppress(ValueError, TypeError, RecursionError):  # JAX does not take it for a tree.
        leaves = tree_util.tree_leaves(item, is_leaf=is_data)
        return [leaf for leaf in leaves if type(leaf).__name__ == "ArrayImpl"]
    return []
