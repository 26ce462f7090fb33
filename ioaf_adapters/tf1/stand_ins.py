"""Stands in for the operations of a graph that cannot run eagerly as they are.

- A variable is given by its value, so reading it does nothing.
- A random operation gets a seed from PyTorch's generator, which `isolated` has made our own.
- The flow of a `TensorArray`, which in a graph only orders its uses, holds its elements.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import torch

from ..core import CPU

_LARGEST_SEED = 2**31 - 1
_PASSING_ON = "Identity Enter RefEnter NextIteration LoopCond ReadVariableOp PlaceholderWithDefault"

_Elements = dict[int, Any]


def _seed() -> Any:
    return tf.constant(torch.randint(_LARGEST_SEED, (2,), device=CPU).tolist())


def _drawing(stateless: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda shape, dtype, **_: [stateless(shape, _seed(), dtype=tf.as_dtype(dtype))]


def _random_integers(shape: Any, low: Any, high: Any, **_: Any) -> list[Any]:
    return [tf.random.stateless_uniform(shape, _seed(), low, high, low.dtype)]


def _random_classes(logits: Any, draws: Any, output_dtype: Any, **_: Any) -> list[Any]:
    return [tf.random.stateless_categorical(logits, draws, _seed(), tf.as_dtype(output_dtype))]


def _scatter(_: Any, indices: Any, rows: Any, elements: _Elements, **__: Any) -> list[Any]:
    return [elements | dict(zip(indices.numpy().tolist(), tf.unstack(rows), strict=True))]


def _gather(_: Any, indices: Any, elements: _Elements, **__: Any) -> list[Any]:
    return [tf.stack([elements[index] for index in indices.numpy().tolist()])]


STAND_INS: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(_PASSING_ON.split(), lambda value, **_: [value]),
    "ResourceGather": lambda values, indices, **_: [tf.gather(values, indices)],
    "RandomUniform": _drawing(tf.random.stateless_uniform),
    "RandomStandardNormal": _drawing(tf.random.stateless_normal),
    "TruncatedNormal": _drawing(tf.random.stateless_truncated_normal),
    "RandomUniformInt": _random_integers,
    "Multinomial": _random_classes,
    "RandomShuffle": lambda values, **_: [
        tf.random.experimental.stateless_shuffle(values, _seed())
    ],
    "TensorArrayV3": lambda _, **__: [None, {}],
    "TensorArrayWriteV3": lambda _, index, row, elements, **__: [elements | {int(index): row}],
    "TensorArrayReadV3": lambda _, index, elements, **__: [elements[int(index)]],
    "TensorArraySizeV3": lambda _, elements: [tf.constant(len(elements))],
    "TensorArrayScatterV3": _scatter,
    "TensorArrayGatherV3": _gather,
}
"""Each is called with an operation's inputs, and with its attributes by keyword."""
