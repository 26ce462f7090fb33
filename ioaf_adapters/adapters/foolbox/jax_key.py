"""Keeps our queries from the key with which EagerPy draws all of its random numbers under JAX.

That key is an attribute of EagerPy's class for JAX's arrays, and each draw replaces it. Foolbox's
random starts come from it, so our rerun of an attack would change the program's next start.
"""

import importlib
from collections.abc import Callable
from typing import Any

from ...core.frameworks import Backend
from ...core.restoring import assigned

_OUR_SEED = 1  # EagerPy's own stream begins at seed 0.


def on_our_key(backend: Backend | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function with a stream of its own, if it runs under JAX, and else as it is."""
    if backend is None or backend.name != "jax":
        return function
    array_class = importlib.import_module("eagerpy").JAXTensor
    key = importlib.import_module("jax.random").PRNGKey(_OUR_SEED)

    def with_our_key(*args: Any) -> Any:
        nonlocal key
        with assigned(array_class, "key", key):
            result = function(*args)
            key = array_class.key
        return result

    return with_our_key
