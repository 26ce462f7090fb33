"""Backward pass differentiable approximation (BPDA): one function's values, and another's gradient.

This is how Athalye et al. (2018) attack a layer that has no useful gradient, such as a rounding.
Our surrogates, the tracer and `mitigations.BPDA` are built on it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.smooth_gradients import secant

Function = Callable[[Tensor], Tensor]


def with_gradient_of(stand_in: Tensor, value: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `stand_in`, which has to be finite."""
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)


def bpda(
    layer: Function, x: Tensor, substitute: Function | None = None, width: float | None = None
) -> Tensor:
    """Return `layer(x)` with another gradient.

    With a `width`, that is the slope of the layer's secants. Otherwise it is the gradient of
    `substitute`, or without one that of the identity.
    """
    value = torch.as_tensor(layer(x.detach().clone()), device=x.device)
    if not x.requires_grad:
        return value
    if width:
        stand_in = secant(layer, x, value, width)
    elif substitute:
        stand_in = substitute(x)
    else:
        stand_in = x
    if stand_in.shape != value.shape:
        shapes = f"shape {tuple(value.shape)} and its substitute {tuple(stand_in.shape)}"
        raise ValueError(f"the layer gives {shapes}: pass substitute= or width=")
    return with_gradient_of(stand_in, value)
