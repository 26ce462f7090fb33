"""Reads the variables of TensorFlow and Keras, and the arrays that stand for them in JAX.

A Keras variable wraps a variable of TensorFlow or an array of JAX. All variables have `assign`.
"""

from typing import Any

import numpy as np

# Keras and `tf.random.Generator` give these names to the variables that hold a random stream.
_NAMES_OF_STREAMS = ("seed_generator_state", "StateVar")


def has_values(variable: Any) -> bool:
    """Return whether we can read it. One of TensorFlow 1 has values only within a session."""
    stored = _stored(variable)
    return stored is not None and not getattr(stored, "_in_graph_mode", False)


def value_of(variable: Any) -> Any:
    """Return its values as an array of its framework, which later assignments leave alone.

    This copies nothing. TensorFlow makes a copy only when the variable is next written.
    """
    stored = _stored(variable)
    return stored.value() if hasattr(stored, "read_value") else stored


def have_same_values(first: Any, second: Any) -> bool:
    """Return whether two results of `value_of` are equal, bit for bit."""
    if first is second:
        return True
    first = np.asarray(first).reshape(-1)
    second = np.asarray(second).reshape(-1)
    if first.dtype.kind == "O":  # It holds strings.
        return np.array_equal(first, second)
    return np.array_equal(first.view(np.uint8), second.view(np.uint8))


def name_of(variable: Any) -> str:
    """Return a name such as "moving_mean", without the path of its layer."""
    return variable.name.rpartition("/")[2].partition(":")[0]


def is_trainable(weight: Any) -> bool:
    return getattr(weight, "trainable", False)


def holds_floats(weight: Any) -> bool:
    return "float" in str(weight.dtype)


def holds_a_stream(variable: Any) -> bool:
    """Return whether it is the state of a random generator."""
    return name_of(variable).startswith(_NAMES_OF_STREAMS)


def _stored(variable: Any) -> Any:
    """Return what a Keras variable wraps, and anything else as it is."""
    return getattr(variable, "__dict__", {}).get("_value", variable)
