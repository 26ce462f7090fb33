"""Runs a model of TensorFlow, Keras or JAX on tensors, for forward passes alone.

A Keras model says which framework it runs on. A function does not, so it is tried on the arrays of
each framework that the user's code has imported, until it gives arrays of the same kind.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

TITLES = {None: "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}


@dataclass(frozen=True)
class OnTensors:
    """Calls a `function` of "tensorflow" or "jax" on tensors, and returns tensors on the CPU."""

    function: Callable[..., Any]
    framework: str

    def __call__(self, *arguments: Any) -> Any:
        arrays = tree_map(lambda value: as_array_of(self.framework, value), arguments)
        return as_tensors(self.function(*arrays))


def on_tensors(function: Callable[..., Any], framework: str | None) -> Callable[..., Any]:
    """Return a function of this framework as one on tensors. None stands for PyTorch."""
    return OnTensors(function, framework) if framework else function


def as_array_of(framework: str, value: Any) -> Any:
    """Return a copy of a tensor as an array of "tensorflow" or "jax", and other values as given."""
    if not isinstance(value, Tensor):
        return value
    values = value.detach().cpu().numpy().copy()
    package = sys.modules[framework]
    return package.device_put(values) if framework == "jax" else package.constant(values)


def as_tensors(output: Any) -> Any:
    """Return an output with a tensor in the place of each array."""
    return tree_map(_tensor, _plain(output))


def _plain(output: Any) -> Any:
    return dict(output) if isinstance(output, Mapping) else output


def _tensor(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        return value
    array = np.array(value)
    if array.dtype.name == "bfloat16":  # These frameworks add this type to NumPy.
        array = array.astype(np.float32)
    return torch.from_numpy(array)


@dataclass(frozen=True)
class NormalisedArrays:
    """A network of TensorFlow or JAX that takes normalised inputs, as a model that takes pixels.

    `mean` and `std` have one value, or one for each channel. The channels are on the last axis if
    that has so many, and otherwise on axis 1.
    """

    network: Callable[[Any], Any]
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, x: Any) -> Any:
        shape = [-1]
        if x.shape[-1] != max(len(self.mean), len(self.std)):
            shape += [1] * (len(x.shape) - 2)
        mean = np.array(self.mean, np.float32).reshape(shape)
        std = np.array(self.std, np.float32).reshape(shape)
        return self.network((x - mean) / std)


def is_network(value: Any) -> bool:
    """Return whether this is a module or a Keras model. It is callable, and builds no model."""
    return isinstance(value, nn.Module) or _framework_of_network(value) is not None


def possible_frameworks(model: Any) -> list[str | None]:
    """Return the frameworks that the model may be written in. None stands for PyTorch."""
    if isinstance(model, nn.Module):  # So is a Keras model that runs on PyTorch.
        return [None]
    if is_network(model):
        return [_framework_of_network(model)]
    if type(model).__module__.startswith("tensorflow."):  # It is a `tf.function`.
        return ["tensorflow"]
    return [framework for framework in TITLES if framework is None or sys.modules.get(framework)]


def framework_of_output(output: Any) -> str | None:
    """Return the framework whose arrays an output holds, unless that is PyTorch."""
    leaves, _ = tree_flatten(_plain(output))
    for leaf in leaves:
        if _is_instance(leaf, "tensorflow", "Tensor"):
            return "tensorflow"
        if _is_instance(leaf, "jax", "Array"):
            return "jax"
    return None


def rescales_bytes(model: Any) -> bool:
    """Return whether a Keras model has a `Rescaling` layer that divides by 127.5 or more."""
    if not _framework_of_network(model):
        return False
    for layer in getattr(model, "layers", ()):
        if type(layer).__name__ == "Rescaling" and np.max(layer.scale) < 1 / 127:
            return True
        if rescales_bytes(layer):
            return True
    return False


def _framework_of_network(value: Any) -> str | None:
    if _is_instance(value, "keras", "Layer"):
        return sys.modules["keras"].backend.backend()
    return "tensorflow" if _is_instance(value, "tensorflow", "Module") else None


def _is_instance(value: Any, package: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(package), class_name, ()))
