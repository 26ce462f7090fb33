"""Gives a model's ReLUs a smooth backward pass, so that a gradient also shows units that are off.

The exact gradient of a ReLU network cannot see a unit that a small move would switch on. Inside
`soft_relus`, each ReLU keeps its values, and its derivative is a sigmoid instead of a step. Our
surrogates and `mitigations.SoftBackward` use this.

The sigmoid's width is a share of the typical output of a sample's active units in that layer,
which is the sum of their squares over their sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..core import precise
from .checkpoints import recomputed_under

_PURE = {torch.relu, Tensor.relu, functional.relu}
_IN_PLACE = {torch.relu_, Tensor.relu_}

# Our attacks use these two widths. On Wong et al.'s MNIST network, one near `SOFT` broke three
# times as many close misses as the exact gradient did.
SOFT = 0.7
FIRM = 0.15


@contextmanager
def soft_relus(width: float) -> Iterator[None]:
    """Give each ReLU that runs in the block a sigmoid of this width for its derivative.

    Gradients that the model takes itself, within the block, stay exact.
    """
    mode = _SoftRelus(width)
    try:
        with _applied(mode):
            yield
    finally:
        mode.is_open = False


@contextmanager
def _applied(mode: "_SoftRelus") -> Iterator[None]:
    with recomputed_under(partial(_applied, mode)), mode:
        yield


class _SoftRelus(TorchFunctionMode):
    """Sees each call of a PyTorch function, and replaces those of a ReLU on a batch."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width
        self.is_open = True  # A backward pass that runs while the block is open is the model's own.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_relu = args and (func in _PURE or func in _IN_PLACE)
        if not (is_relu and args[0].requires_grad and torch.is_grad_enabled() and args[0].ndim > 1):
            return func(*args, **kwargs)
        output = _SoftReluFunction.apply(args[0], self)
        if func in _IN_PLACE or kwargs.get("inplace"):
            return args[0].copy_(output)
        return output


class _SoftReluFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, mode: _SoftRelus) -> Tensor:
        output = x.relu()
        features = tuple(range(1, x.ndim))
        active = precise(output)
        squares = torch.linalg.vector_norm(active, dim=features, keepdim=True).square()
        steepness = active.sum(features, keepdim=True) / (mode.width * squares).clamp(min=1e-30)
        context.mode = mode
        context.save_for_backward((x * steepness).sigmoid_().to(x.dtype))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (slope,) = context.saved_tensors
        if context.mode.is_open:
            slope = slope > 0.5  # This is the exact derivative.
        return gradient * slope, None
