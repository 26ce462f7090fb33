"""The goal of a user who says what a success is, with a function `margin(output, y)`.

The function gives a number for each sample, which is below zero where the attacker has won. We turn
that into the scores of two classes, "the margin holds" and "it is broken", whose difference is the
margin. The function runs as the model's last layer, so a cut in its graph is found and bridged as
one in the model would be.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ...reporting import describe_error
from ..errors import NoGradient, differentiating, is_out_of_memory
from ..isolation import unwatched
from ..precision import resolution
from ..references import References, map_tensors
from ..scores import Criterion, as_one_operation
from ..tensors import CPU, as_tensor
from .classes import Goal

_INFINITE = 1024  # An infinite margin becomes so many times the usual size.
_NUDGE = 1e-2  # The gradient is tested this far from the output, as a share of its largest value.


class BadMargin(ValueError):
    """The user's margin has raised an error, or has given something that is no margin."""


@dataclass(frozen=True)
class MarginGoal(Goal):
    """The attacker wants a margin below zero. Every label is class 0, "the margin holds"."""

    @classmethod
    def on(cls, inputs: Tensor) -> "MarginGoal":
        """Return the goal for a batch of inputs."""
        return cls(torch.zeros(len(inputs), dtype=torch.long, device=inputs.device))

    @property
    def is_classification(self) -> bool:
        return False

    def rival_count(self, width: int) -> int:
        return 0


class StatedMargin(Criterion):
    """Scores a model's output with the user's function.

    The first output shows the `scale` of the margins, and whether the function `has_gradient`.
    """

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self.has_gradient = True
        self._is_first = True

    @property
    def name(self) -> str:
        named = getattr(self.function, "func", self.function)  # It may be a `partial`.
        return getattr(named, "__name__", type(named).__name__)

    def __call__(self, output: Any, references: References, rows: int) -> Tensor:
        y = references.y
        tensors = _tensors_in(output)
        if tensors:
            y = references.on(tensors[0].device)
        margins = self._margins(output, y, rows)
        if margins.isnan().any() and all(tensor.isfinite().all() for tensor in tensors):
            raise BadMargin(
                f"margin gave NaN for {int(margins.isnan().sum())} of {rows} samples, although "
                "the model's output is finite. Look for a division by zero, a root or a logarithm "
                "of a negative number, or a mean over nothing"
            )
        if self._is_first:
            self._is_first = False
            self.scale = _scale_of(margins)
            self.has_gradient = self._has_gradient(output, y, rows)
        return self._as_two_classes(margins)

    def _margins(self, output: Any, y: Any, rows: int) -> Tensor:
        """Return the function's result as floats of shape (rows,), or say what is wrong with it."""
        try:
            with differentiating():
                result = self.function(output, y)
        except Exception as error:
            if isinstance(error, NoGradient) or is_out_of_memory(error):
                raise
            raise BadMargin(
                f"margin(output, y) raised {describe_error(error)}. The output was "
                f"{_described(output)}, and y was {_described(y)}"
            ) from error
        margins = _as_margins(result)
        if margins is None or margins.shape not in ((rows,), (rows, 1)):
            raise BadMargin(
                f"margin must give one number for each sample, in the shape ({rows},), and its "
                f"result was {_described(result if margins is None else margins)}. The output was "
                f"{_described(output)}, and y was {_described(y)}"
            )
        if margins.dtype == torch.bool:
            raise BadMargin(
                "margin gave True or False. It must give a number that is below zero where the "
                "attacker has won, such as `similarity - threshold`"
            )
        if not margins.is_floating_point():
            margins = margins.float()
        return margins.reshape(rows)

    def _has_gradient(self, output: Any, y: Any, rows: int) -> bool:
        """Test the function beside the output, since a distance has no slope where it is zero."""
        generator = torch.Generator(CPU).manual_seed(0)
        leaves = []

        def nearby(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or not tensor.numel():
                return tensor.clone()
            noise = torch.randn(tensor.shape, generator=generator, device=CPU).to(tensor)
            size = _NUDGE * tensor.detach().abs().max()
            leaves.append((tensor.detach() + size * noise).requires_grad_())
            return leaves[-1].clone()

        with unwatched(), torch.inference_mode(False), torch.enable_grad():
            nearby_output = map_tensors(nearby, output)
            if not leaves:  # It is the model that gives nothing to differentiate.
                return True
            with suppress(NoGradient, BadMargin), differentiating():
                total = self._margins(nearby_output, map_tensors(torch.clone, y), rows).sum()
                gradients = torch.autograd.grad(total, leaves, allow_unused=True)
                return any(gradient is not None and gradient.any() for gradient in gradients)
        return False

    @as_one_operation
    def _as_two_classes(self, margins: Tensor) -> Tensor:
        """Both scores lie near `-scale`, since a success must exceed the rounding of that size."""
        largest = min(_INFINITE * self.scale, torch.finfo(margins.dtype).max / 2)
        margins = margins.nan_to_num(math.nan, largest, -largest)
        past_rounding = 2 * resolution(margins.dtype) * self.scale * margins.detach().sign()
        is_lost_in_rounding = margins.abs() < past_rounding.abs()
        half = torch.where(is_lost_in_rounding, margins + past_rounding, margins) / 2
        return torch.stack([half, -half], 1) - self.scale


class Unjudged(Criterion):
    """Stands in where we do not know what a success is. Its margin is always one."""

    def __call__(self, output: Any, references: References, rows: int) -> Tensor:
        return torch.tensor([-1.0, -2.0], device=CPU).repeat(rows, 1)


def _as_margins(result: Any) -> Tensor | None:
    """Return a tensor, an array or a list of numbers as a tensor, and None for anything else."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, np.ndarray) and result.dtype.kind in "bfiu":
        return as_tensor(result)
    if not isinstance(result, list | tuple) or not result:
        return None
    if not all(hasattr(number, "__float__") and _size_of(number) == 1 for number in result):
        return None
    numbers = [number if isinstance(number, Tensor) else as_tensor(number) for number in result]
    return torch.stack([number.reshape(()) for number in numbers])


def _scale_of(margins: Tensor) -> float:
    """Return the power of two next above the largest margin, or one if all are zero."""
    largest = float(margins.detach().nan_to_num(0, 0, 0).abs().max())
    if not largest:
        return 1.0
    return 2.0 ** math.ceil(math.log2(largest))


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_flatten(values)[0] if isinstance(value, Tensor)]


def _described(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"of shape {tuple(value.shape)}"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"


def _size_of(number: Any) -> int:
    return math.prod(getattr(number, "shape", ()))
