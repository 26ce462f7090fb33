"""Keeps our queries from the state that TensorFlow holds outside its variables.

An operation such as `tf.random.normal` counts its draws inside a kernel, where we can neither read
that count nor put it back. So in our queries it takes its seeds from Python's random stream, which
isolation has borrowed, and never uses a kernel of the program's.

A `tf.function` has such kernels too, and it keeps a trace for each batch size. So we call a copy of
it. The draws of a compiled graph cannot be repeated, which our comparisons of two passes need. So
a function that has been seen to draw runs eagerly from then on.
"""

import functools
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops

# Each of these has a stateless form, which gives the same numbers whenever it gets the same seeds.
_STATELESS_FORMS = {
    "random_uniform": tf.raw_ops.StatelessRandomUniform,
    "random_standard_normal": tf.raw_ops.StatelessRandomNormal,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormal,
}
_KEPT_COPIES = 16  # A copy keeps its model alive.


@dataclass
class _Copy:
    """Our copy of a `tf.function`, and whether one of its traces has a random operation."""

    function: Function
    draws: bool = False


@functools.lru_cache(maxsize=_KEPT_COPIES)
def _copy_of(function: Function) -> _Copy:
    copy = function._clone(function.python_function)
    copy._omit_frequent_tracing_warning = True
    return _Copy(copy)


class _Substitutes:
    """What our thread calls in the place of TensorFlow's functions. Each gets the original."""

    def __init__(self) -> None:
        self._draws = 0

    def seeds(self, original: Any, op_seed: Any) -> tuple[int, int]:
        self._draws += 1
        return random.randrange(1, 2**31), random.randrange(1, 2**31)

    def call(self, original: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        copy = _copy_of(function)
        if copy.draws and tf.executing_eagerly():
            return function.python_function(*args, **kwargs)
        draws_before = self._draws
        if copy.draws:  # The function that is being traced around this one draws too.
            self._draws += 1
        result = original(copy.function, *args, **kwargs)
        copy.draws = self._draws > draws_before
        return result


def _draw_floats(
    stateless: Any,
    original: Any,
    shape: Any,
    dtype: Any,
    seed: int = 0,
    seed2: int = 0,
    name: Any = None,
) -> Any:
    if not tf.executing_eagerly():
        return original(shape, dtype, seed, seed2, name)
    return stateless(shape=shape, dtype=dtype, seed=[seed, seed2])


def _draw_integers(
    original: Any,
    shape: Any,
    minval: Any,
    maxval: Any,
    seed: int = 0,
    seed2: int = 0,
    name: Any = None,
) -> Any:
    if not tf.executing_eagerly():
        return original(shape, minval, maxval, seed, seed2, name)
    stateless = tf.raw_ops.StatelessRandomUniformInt
    return stateless(shape=shape, minval=minval, maxval=maxval, seed=[seed, seed2])


def isolate(undo: ExitStack, is_ours: Callable[[], bool]) -> None:
    """Make these changes until `undo` closes, for the threads in which `is_ours()` holds."""

    def replace(owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def by_thread(*args: Any, **kwargs: Any) -> Any:
            if is_ours():
                return substitute(original, *args, **kwargs)
            return original(*args, **kwargs)

        undo.callback(setattr, owner, name, original)
        setattr(owner, name, tf.autograph.experimental.do_not_convert(by_thread))

    substitutes = _Substitutes()
    replace(random_seed, "get_seed", substitutes.seeds)
    replace(Function, "__call__", substitutes.call)
    replace(gen_random_ops, "random_uniform_int", _draw_integers)
    for name, stateless in _STATELESS_FORMS.items():
        replace(gen_random_ops, name, functools.partial(_draw_floats, stateless))
