"""What a model is given for a point, where that is more than the point itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Bound = float | Tensor
Manipulation = Callable[[Tensor, Tensor], Tensor]
"""Pintor et al.'s h(x, delta). Row i of each argument and of the result is the same sample."""


@dataclass(frozen=True)
class Feed:
    """Every tensor has a row for each sample. `args` follow the model's first argument.

    With a `manipulation`, points are perturbations of the `inputs`, and its result is clipped to
    `low` and `high`. Otherwise integer inputs have a `dtype`, to which it `casts` the points.
    """

    args: tuple[Tensor, ...] = ()
    manipulation: Manipulation | None = None
    inputs: Tensor | None = None
    low: Bound = -math.inf
    high: Bound = math.inf
    dtype: torch.dtype | None = None
    casts: bool = True
    unmoved: frozenset[int] = frozenset()  # those `args` that keep their device, as lengths must

    def select(self, samples: Tensor, device: torch.device | None = None) -> "Feed":
        def part(values: Tensor, stays: bool = False) -> Tensor:
            return values[samples.to(values.device)].to(None if stays else device)

        own: Any = {name: part(it) for name, it in vars(self).items() if isinstance(it, Tensor)}
        args = (part(it, k in self.unmoved) for k, it in enumerate(self.args))
        return replace(self, args=tuple(args), **own)

    def input_at(self, points: Tensor) -> Tensor:
        """The model's first argument."""
        if self.manipulation is None or self.inputs is None:
            return points.to(self.dtype) if self.dtype and self.casts else points
        made = self.manipulation(self.inputs.clone(), points.clone())
        if not isinstance(made, Tensor) or made.shape[:1] != points.shape[:1]:
            found = f"shape {tuple(made.shape)}" if isinstance(made, Tensor) else f"{made!r:.60}"
            raise ValueError(f"manipulation must give a tensor of {len(points)} rows, not {found}")
        for edge, is_past in ((self.low, torch.lt), (self.high, torch.gt)):
            if isinstance(edge, Tensor) or math.isfinite(edge):  # a clamp has no slope on its edge
                made = torch.where(is_past(made, edge), edge, made).to(made.dtype)
        return made
