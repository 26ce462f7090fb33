"""Backward pass differentiable approximation: one function's values, and another's gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def with_gradient_of(stand_in: Tensor, value: Tensor) -> Tensor:
    """Exactly `value`, as long as `stand_in` is finite."""
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)


def bpda(
    layer: Function, x: Tensor, substitute: Function | None = None, width: float | None = None
) -> Tensor:
    """`layer(x)`, with the gradient of secants over `width`, of `substitute` or of the identity."""
    value = torch.as_tensor(layer(x.detach().clone()), device=x.device)
    if not x.requires_grad:
        return value
    stand_in = secant(layer, x, value, width) if width else substitute(x) if substitute else x
    if stand_in.shape != value.shape:
        shapes = f"shape {tuple(value.shape)} and its substitute {tuple(stand_in.shape)}"
        raise ValueError(f"the layer gives {shapes}: pass substitute= or width=")
    return with_gradient_of(stand_in, value)


def secant(function: Function, x: Tensor, value: Tensor, width: float) -> Tensor:
    """A linear substitute for a function that maps each feature, or each pixel, to several."""
    still = x.detach()
    if value.shape[: x.ndim] == x.shape:
        slope = (function(still + width) - function(still - width)).detach() / (2 * width)
        return slope * x.reshape(*x.shape, *[1] * (value.ndim - x.ndim))
    parts = []
    for channel in range(x.shape[1]):
        nudge = torch.zeros_like(still)
        nudge[:, channel] = width
        slope = (function(still + nudge) - function(still - nudge)).detach() / (2 * width)
        parts.append(slope * x[:, channel, None])
    return torch.stack(parts).sum(0)
