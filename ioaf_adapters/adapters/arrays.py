"""Reads the arrays that an attack passes around, whether they are PyTorch's, TensorFlow's or JAX's.

We record tensors, so the arrays of the other two are copied into tensors. That is impossible for a
*symbolic* array: while `tf.function` or `jax.jit` traces some code, its arrays have no values yet.
Nothing here imports a framework that the program has not imported.
"""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from ..core import as_tensor, per_row
from ..core.frameworks import Backend, backend_of_array
from ..core.frameworks.variables import has_values


def raw(values: Any) -> Any:
    """Return the array inside one of Foolbox's EagerPy wrappers, and anything else as it is."""
    return getattr(values, "raw", values)


def takes_gradient(points: Any) -> bool:
    """Return whether the attack is about to take a gradient at these points."""
    points = raw(points)
    backend = backend_of_array(points)
    if backend is None:
        return bool(getattr(points, "requires_grad", False))
    if backend.name == "jax":
        return _is_tracer(points)
    return bool(_tapes().should_record_backprop([points]))


def is_tape_recording() -> bool:
    """Return whether this thread is inside one of TensorFlow's gradient tapes."""
    return bool(_tapes().could_possibly_record())


def is_symbolic(values: Any) -> bool:
    """Return whether this is an array that has no values yet."""
    values = raw(values)
    backend = backend_of_array(values)
    if backend is None:
        return False
    if backend.name == "jax":
        return _is_tracer(values) and values.to_concrete_value() is None
    # A variable of a graph has values only within a session.
    return sys.modules["tensorflow"].is_symbolic_tensor(values) or not has_values(values)


def transformation(backend: Backend) -> str | None:
    """Name what is tracing the code that this thread runs in that framework, if anything is."""
    if backend.name == "jax":
        is_plain = importlib.import_module("jax._src.core").trace_state_clean()
        return None if is_plain else "a transformation of JAX, such as jax.jit"
    if sys.modules["tensorflow"].executing_eagerly():
        return None
    return "a graph of TensorFlow, such as a tf.function"


def recordable(values: Any) -> Any:
    """Return an array of TensorFlow or JAX as a tensor, and anything else as it is."""
    values = raw(values)
    if backend_of_array(values) is None:
        return values
    if _is_tracer(values):  # A gradient is being taken through it.
        values = values.to_concrete_value()
    return as_tensor(values)


def in_framework(backend: Backend | None, values: Tensor) -> Any:
    """Return a tensor as an array of this back end. Without one, return the tensor itself."""
    return backend.array(values) if backend else values


def with_rows(backend: Backend, original: Any, values: Tensor, changed: Tensor) -> Any:
    """Return an array of TensorFlow or JAX with the rows of `values` where `changed` is set.

    The framework itself selects the rows, so the result keeps the original's device and tape.
    """
    operations = importlib.import_module("jax.numpy" if backend.name == "jax" else "tensorflow")
    values = values.to(as_tensor(original[:0]).dtype)
    is_changed = per_row(changed.to(torch.bool), values)
    return operations.where(backend.array(is_changed), backend.array(values), original)


def _is_tracer(values: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(values, jax.core.Tracer)


def _tapes() -> Any:
    return importlib.import_module("tensorflow.python.eager.record")
