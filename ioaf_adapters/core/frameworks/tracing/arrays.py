"""Defines the little that our backward pass does to a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ...tensors import as_tensor
from ..backend import Array


class Arrays(ABC):
    """One framework's arrays. The gradient for an array of integers or bits is in float32."""

    detour: str
    """What a report calls the obstacle where values leave the framework."""

    @abstractmethod
    def is_continuous(self, array: Array) -> bool:
        """Return whether the array holds real or complex floats."""

    def takes_gradient(self, array: Array) -> bool:
        """Return whether the framework itself can differentiate with respect to this array."""
        return self.is_continuous(array)

    @abstractmethod
    def as_floats(self, array: Array) -> Array:
        """Return an array of integers or bits in float32."""

    @abstractmethod
    def gradient_for(self, array: Array, gradient: Tensor) -> Array:
        """Return a gradient that PyTorch has computed for the array, in the framework."""

    def add(self, first: Array, second: Array) -> Array:
        return first + second


def shadow_of(array: Array) -> Tensor:
    """Return the array's values as a tensor of floats that requires a gradient."""
    values = as_tensor(array)
    if not values.is_floating_point():
        values = values.float()
    return values.requires_grad_()


def pull_back(
    arrays: Arrays,
    smooth: Tensor,
    of_output: Array,
    inputs: Sequence[Array],
    shadows: Sequence[Tensor],
) -> list[Array | None]:
    """Return the gradients for the inputs, from whose shadows PyTorch has computed `smooth`."""
    weights = as_tensor(of_output).to(smooth.dtype)
    followed = [shadow for shadow in shadows if shadow.requires_grad]
    with torch.enable_grad():
        smooth = smooth.expand(weights.shape)
    of_followed = iter(
        torch.autograd.grad(smooth, followed, weights, retain_graph=True, allow_unused=True)
    )
    gradients = []
    for array, shadow in zip(inputs, shadows, strict=True):
        gradient = next(of_followed) if shadow.requires_grad else None
        if gradient is not None:  # A jump to a huge filler may overflow.
            gradient = arrays.gradient_for(array, gradient.nan_to_num(0, 0, 0))
        gradients.append(gradient)
    return gradients
