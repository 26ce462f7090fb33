"""Lets our attacks, which are written in PyTorch, work on models of TensorFlow, Keras and JAX.

A `Backend` knows one framework: its arrays, its gradients, its variables and its random streams.
A `Bridge` uses a back end to present a function of that framework as a PyTorch function. `Model`
holds such a bridge in the place of a network, so the layers above it see only tensors.

We never import a framework that the program has not imported: its back end is loaded only then.
"""

import importlib

from .backend import Backend
from .bridge import Bridge
from .objects import framework_of_object

__all__ = ["Backend", "Bridge", "backend_named", "backend_of_array"]


def backend_named(framework: str) -> Backend:
    """Return the back end of "tensorflow" or "jax"."""
    return importlib.import_module(f".{framework}", __name__).BACKEND


def backend_of_array(value: object) -> Backend | None:
    """Return the back end of whose framework this is an array, or None for any other value."""
    framework = framework_of_object(value)
    if not framework:
        return None
    backend = backend_named(framework)
    return backend if backend.is_array(value) else None
