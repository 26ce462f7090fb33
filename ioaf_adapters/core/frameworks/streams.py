"""Gives the random generators of TensorFlow, Keras and JAX the methods of PyTorch's.

Isolation can then borrow them as it borrows any other: it notes the state, seeds the generator for
our queries, and puts the state back.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..origins import framework_of
from .variables import has_values, value_of

_KERAS_GENERATOR = "global_seed_generator"


class VariableStream:
    """A generator whose state is a variable of integers, as in Keras and `tf.random.Generator`."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def get_state(self) -> np.ndarray:
        return np.array(value_of(self._variable))

    def set_state(self, state: np.ndarray) -> None:
        self._variable.assign(state)

    def manual_seed(self, seed: int) -> None:
        self.set_state(_random_like(self.get_state(), seed))


class KeyStream:
    """A key of JAX in a variable or an attribute, which `read` and `write` give access to.

    A random model splits its key at each pass, and stores a new one. A model that never does so is
    deterministic, and another key would make another model of it. So a seed takes effect only once
    the key has been seen to move.
    """

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self.get_state = read
        self._write = write
        self._first_key = read()
        self._has_moved = False
        self._seed = 0

    def set_state(self, state: Any) -> None:
        self._has_moved |= self.get_state() is not self._first_key
        if self.get_state() is not state:
            self._write(state)

    def manual_seed(self, seed: int) -> None:
        self._seed = seed
        if self._has_moved:
            self._write(_another_key(self._first_key, seed))

    def seed_once_moved(self) -> None:
        """Apply the latest seed, if the key has just moved for the first time."""
        if not self._has_moved and self.get_state() is not self._first_key:
            self._has_moved = True
            self.manual_seed(self._seed)


def may_be_key(array: Any) -> bool:
    """Return whether an array is a key of JAX, in either form, or Flax's count of a key's uses."""
    if type(array).__name__ == "PRNGKeyArray":
        return True
    return str(array.dtype) == "uint32" and array.shape in ((), (2,))


def _another_key(key: Any, seed: int) -> Any:
    jax = sys.modules["jax"]
    if type(key).__name__ != "PRNGKeyArray":
        return jax.device_put(_random_like(np.asarray(key), seed))
    bits = _another_key(jax.random.key_data(key), seed)
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))


def _random_like(integers: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**31, size=integers.shape).astype(integers.dtype)


def global_streams() -> list[VariableStream]:
    """Return the global generators of Keras and of TensorFlow, as far as they have been made."""
    variables = []
    of_keras = getattr(_global_state_of_keras(), _KERAS_GENERATOR, None)
    if of_keras is not None:
        variables.append(of_keras.state)
    generators = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    if generators and generators.global_generator is not None:
        variables.append(generators.global_generator.state)
    return [VariableStream(variable) for variable in variables if has_values(variable)]


def forget_new_generator(undo: ExitStack) -> None:
    """If a query makes Keras's global generator, drop it when `undo` closes.

    Keras seeds it from Python's stream on first use, and the program has to be the one to do that.
    """
    global_state = _global_state_of_keras()
    if global_state is not None and getattr(global_state, _KERAS_GENERATOR, None) is None:
        undo.callback(setattr, global_state, _KERAS_GENERATOR, None)


def _global_state_of_keras() -> Any:
    module = sys.modules.get("keras.src.backend.common.global_state")
    return module.GLOBAL_STATE_TRACKER if module and framework_of("keras") else None
