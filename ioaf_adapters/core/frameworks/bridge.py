"""Presents a function of TensorFlow or JAX as a differentiable PyTorch function.

The function is called just as the user would call it. We do not compile it, since that would freeze
whatever it does in Python, such as drawing NumPy's random numbers. Values are copied through the
host in both directions, so neither framework can write into the other's memory.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..obstacle import Obstacle
from ..tensors import as_tensor
from .backend import Array, Backend, FlatFunction, Pullback

_Differentiate = Callable[[FlatFunction, list[Array]], tuple[list[Array], Pullback]]


class Bridge:
    """Calls `function` on arrays of the back end's framework, given tensors, and returns tensors.

    The arguments and the output may also be tuples, lists and dictionaries of those.
    """

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        self.__wrapped__ = function
        self.backend = backend
        named = getattr(function, "func", function)  # A `partial` has no name of its own.
        self.__name__ = getattr(named, "__name__", type(named).__name__)

    def __call__(self, *arguments: Any) -> Any:
        return bridged_pass(self, *arguments)

    def through_obstacles(self, *arguments: Any) -> tuple[Any, list[Tensor]]:
        """Return the same output, with a smooth gradient wherever the function has none.

        The tables that may hold the scores of a network inside the function come second.
        """
        one_pass = _Pass(self, arguments)
        output = one_pass.run(self.backend.differentiate_through_obstacles)
        return output, one_pass.inner_tables

    def obstacles(self, *arguments: Any) -> list[Obstacle]:
        """Return the lines at which the gradient stops for the arguments that require one."""
        one_pass = _Pass(self, arguments)
        inputs = [self.backend.array(tensor) for tensor in one_pass.differentiated]
        return self.backend.obstacles(one_pass.flat_function, inputs)


def _tensors_among(bridge: Bridge, *arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(arguments)[0] if isinstance(leaf, Tensor)]


@torch.overrides.wrap_torch_function(_tensors_among)
def bridged_pass(bridge: Bridge, *arguments: Any) -> Any:
    """Call the bridge's function. Whatever follows PyTorch's operations sees this as one."""
    return _Pass(bridge, arguments).run(bridge.backend.differentiate)


class _Pass:
    """One call of a bridge's function."""

    def __init__(self, bridge: Bridge, arguments: tuple[Any, ...]) -> None:
        self.backend = bridge.backend
        self._function = bridge.__wrapped__
        self._arguments, self._layout_of_arguments = tree_flatten(arguments)
        self._positions = [
            position
            for position, leaf in enumerate(self._arguments)
            if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()
        ]
        self.differentiated: list[Tensor] = [self._arguments[index] for index in self._positions]
        # These are made now, or they would look like values that come back from NumPy in the pass.
        for position, leaf in enumerate(self._arguments):
            if isinstance(leaf, Tensor) and position not in self._positions:
                self._arguments[position] = self.backend.array(leaf)
        self.device = _tensors_among(bridge, *arguments)[0].device

    def run(self, differentiate: _Differentiate) -> Any:
        """Return the function's output, with a tensor in the place of each array."""
        if self.differentiated:
            floats = _Differentiated.apply(self, differentiate, *self.differentiated)
        else:
            floats = tuple(map(self.tensor, self.flat_function([])))
        remaining_floats = iter(floats)
        leaves = []
        for leaf in self._other_outputs:
            if leaf is _FLOATS:
                leaves.append(next(remaining_floats))
            elif self.backend.is_array(leaf) or isinstance(leaf, np.ndarray):
                leaves.append(self.tensor(leaf))
            else:
                leaves.append(leaf)
        self.inner_tables = list(remaining_floats)
        return tree_unflatten(leaves, self._layout_of_output)

    def tensor(self, array: Array) -> Tensor:
        return as_tensor(array).to(self.device)

    def flat_function(self, inputs: list[Array]) -> list[Array]:
        """Call the function with these arrays for `differentiated`, and return its floats."""
        arguments = list(self._arguments)
        for position, array in zip(self._positions, inputs, strict=True):
            arguments[position] = array
        output = self._function(*tree_unflatten(arguments, self._layout_of_arguments))
        leaves, self._layout_of_output = tree_flatten(_as_plain_containers(output))
        self._other_outputs = [_FLOATS if self._holds_floats(leaf) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if self._holds_floats(leaf)]

    def _holds_floats(self, leaf: object) -> bool:
        return self.backend.is_array(leaf) and self.backend.is_floating(leaf)


_FLOATS = object()  # This marks where an array of floats goes in an output.


def _as_plain_containers(output: Any) -> Any:
    """Return an output that is a special dictionary, or has `logits`, as a plain dictionary."""
    if isinstance(output, Mapping):
        return dict(output)
    if hasattr(output, "logits") and not isinstance(output, tuple):
        return {"logits": output.logits}
    return output


class _Differentiated(torch.autograd.Function):
    """A pass whose backward pass is the other framework's."""

    @staticmethod
    def forward(
        context: Any, one_pass: _Pass, differentiate: _Differentiate, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        arrays = [one_pass.backend.array(tensor) for tensor in inputs]
        outputs, context.pullback = differentiate(one_pass.flat_function, arrays)
        context.backend = one_pass.backend
        context.device = one_pass.device
        context.input_types = [tensor.dtype for tensor in inputs]
        return tuple(map(one_pass.tensor, outputs))

    @staticmethod
    @once_differentiable
    def backward(context: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs = context.pullback([context.backend.array(tensor) for tensor in of_outputs])
        gradients = []
        for gradient, dtype in zip(of_inputs, context.input_types, strict=True):
            if gradient is not None:
                gradient = as_tensor(gradient).to(context.device, dtype)
            gradients.append(gradient)
        return None, None, *gradients


NODE_NAME = f"{_Differentiated.__name__}Backward"
"""A bridge's pass has this name in PyTorch's graph."""
