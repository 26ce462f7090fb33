"""Describes what a model is given for a point, where that is more than the point itself.

Our attacks know only points, which are tensors of floats. Some models also take further inputs,
such as lengths or masks, or take integers. In some tasks the point is a perturbation, which the
user's manipulation applies to the input. A `Threat` for such a task has a `Feed`, and
`Model.under(threat)` uses it for each query.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Bound = float | Tensor
Manipulation = Callable[[Tensor, Tensor], Tensor]
"""This is Pintor et al.'s h(x, delta). Row i of each argument and of the result is one sample."""


@dataclass(frozen=True)
class Feed:
    """Every tensor here has a row for each sample. `args` follow the model's first argument.

    With a `manipulation`, points are perturbations of the `inputs`, and its result is clipped to
    `low` and `high`. Otherwise integer inputs have a `dtype`, to which points are cast if `casts`.
    """

    args: tuple[Tensor, ...] = ()
    manipulation: Manipulation | None = None
    inputs: Tensor | None = None
    low: Bound = -math.inf
    high: Bound = math.inf
    dtype: torch.dtype | None = None
    casts: bool = True
    # The `args` in these positions keep their device, as the lengths of sequences must.
    unmoved: frozenset[int] = frozenset()

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Feed":
        """Return the feed of some samples, on another `device` if one is given."""

        def part(values: Tensor, device: torch.device | None) -> Tensor:
            return values[samples.to(values.device)].to(device)

        tensors: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                tensors[name] = part(value, device)
        args = []
        for position, argument in enumerate(self.args):
            argument_device = None if position in self.unmoved else device
            args.append(part(argument, argument_device))
        return replace(self, args=tuple(args), **tensors)

    def input_at(self, points: Tensor) -> Tensor:
        """Return the model's first argument for these points."""
        if self.manipulation is not None and self.inputs is not None:
            return self._manipulated(self.manipulation, self.inputs, points)
        if self.dtype and self.casts:
            return points.to(self.dtype)
        return points

    def _manipulated(self, manipulation: Manipulation, inputs: Tensor, points: Tensor) -> Tensor:
        result = manipulation(inputs.clone(), points.clone())
        expected = f"manipulation must give a tensor of {len(points)} rows"
        if not isinstance(result, Tensor):
            raise ValueError(f"{expected}, not {result!r:.60}")
        if result.shape[:1] != points.shape[:1]:
            raise ValueError(f"{expected}, not shape {tuple(result.shape)}")
        # We clip with `where`, since a clamp has no slope on its edge.
        for edge, is_past in ((self.low, torch.lt), (self.high, torch.gt)):
            if isinstance(edge, Tensor) or math.isfinite(edge):
                result = torch.where(is_past(result, edge), edge, result).to(result.dtype)
        return result
