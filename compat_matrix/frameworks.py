"""Rebuilds the matrix's model in TensorFlow and in JAX, for the cells of those frameworks.

A cell handles modules and tensors of PyTorch throughout. A catalogue hands the library `native` of
the module, which computes in the other framework alone, and shows its queries to the same observer.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ioaf_adapters.zoo.networks import KWinners

from .subject import Threshold

Function = Callable[[Any], Any]


class Twin(nn.Module):
    """Scores points as the other framework does, whose rounding may choose other winners."""

    def __init__(self, framework: str, network: nn.Module) -> None:
        super().__init__()
        self.function = _function(framework, network)
        if framework == "jax":
            self.function = importlib.import_module("jax").jit(self.function)
        self.framework = framework
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return tensor(self.function(array(self.framework, x)))


def array(framework: str, values: Tensor) -> Any:
    """Return a tensor as the framework's array."""
    if framework == "torch":
        return values
    if framework == "jax":
        return importlib.import_module("jax.numpy").asarray(values.numpy())
    return importlib.import_module("tensorflow").constant(values.numpy())


def tensor(values: Any) -> Tensor:
    """Return any framework's array as a tensor."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.array(values))


def native(framework: str, module: nn.Module, x: Tensor) -> Any:
    """Return the module as a Keras model or a function of JAX, for inputs like `x`."""
    if framework == "torch":
        return module
    function = _function(framework, module)
    if framework == "jax":
        return function
    import keras

    layer = keras.layers.Lambda(function, output_shape=(10,))
    return keras.Sequential([keras.Input(tuple(x.shape[1:])), layer])


def seed(framework: str) -> None:
    """Seed the stream from which the libraries draw in this framework."""
    if framework == "tensorflow":
        importlib.import_module("tensorflow").random.set_seed(0)
    elif framework == "jax":
        importlib.import_module("eagerpy").JAXTensor.key = None  # EagerPy then starts anew.


def next_draws(framework: str) -> list[float]:
    """Return the next number of that stream."""
    if framework == "tensorflow":
        return [float(importlib.import_module("tensorflow").random.uniform(()))]
    if framework == "jax":
        some_array = importlib.import_module("eagerpy").astensor(array("jax", torch.zeros(1)))
        return [float(some_array.uniform(1).item())]
    return []


def _function(framework: str, module: nn.Module) -> Function:
    if isinstance(module, Twin):
        return module.function
    if isinstance(module, nn.Sequential):
        layers = [_function(framework, layer) for layer in module]
        return lambda x: functools.reduce(lambda values, layer: layer(values), layers, x)
    if hasattr(module, "queries"):  # This is the cell's `Observer`.
        return _observed(framework, module)
    return _layer(framework, module)


def _observed(framework: str, observer: Any) -> Function:
    function = _function(framework, observer.model)

    def keep(points: Any, scores: Any) -> None:
        observer.queries.append((tensor(points), tensor(scores)))

    def observed(x: Any) -> Any:
        scores = function(x)
        if framework == "jax":
            importlib.import_module("jax.debug").callback(keep, x, scores)
        else:
            tf = importlib.import_module("tensorflow")
            tf.numpy_function(keep, [tf.stop_gradient(x), tf.stop_gradient(scores)], Tout=[])
        return scores

    return observed


def _layer(framework: str, layer: nn.Module) -> Function:
    package = importlib.import_module(framework)
    operations = package.numpy if framework == "jax" else package
    weights = [array(framework, weight.detach()) for weight in layer.parameters()]

    def winners(x: Any) -> Any:
        assert isinstance(layer, KWinners)
        rows = flatten(x)
        count = max(1, int(layer.share * rows.shape[1]))
        least = operations.sort(rows, axis=1)[:, -count, None]
        return operations.reshape(operations.where(rows >= least, rows, 0.0), (-1, *x.shape[1:]))

    def flatten(x: Any) -> Any:
        return operations.reshape(x, (-1, int(np.prod(x.shape[1:]))))

    def convolution(x: Any) -> Any:
        assert isinstance(layer, nn.Conv2d)
        kernel, bias = weights
        padding = [(width, width) for width in layer.padding]
        if framework == "jax":
            return package.lax.conv(x, kernel, layer.stride, padding) + bias[:, None, None]
        x = package.transpose(x, [0, 2, 3, 1])  # On a CPU, TensorFlow wants the channels last.
        kernel = package.transpose(kernel, [2, 3, 1, 0])
        maps = package.nn.conv2d(x, kernel, layer.stride, [(0, 0), *padding, (0, 0)])
        return package.transpose(maps + bias, [0, 3, 1, 2])

    functions: dict[type, Function] = {
        nn.Conv2d: convolution,
        KWinners: winners,
        nn.Flatten: flatten,
        nn.Linear: lambda x: x @ operations.transpose(weights[0]) + weights[1],
        nn.Softmax: package.nn.softmax,
        Threshold: lambda x: operations.where(x >= 0.5, 1.0, 0.0),
    }
    return functions[type(layer)]
