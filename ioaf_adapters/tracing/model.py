"""A classifier as we query it ourselves, in the attack's input space."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]


class SingleOutput(ValueError):
    """The model gives one number per input."""


def as_tensor(values: Any) -> Tensor:
    """A tensor that is off the graph. Arrays are copied: they may be read-only or reversed."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def as_scores(output: Any, rows: int) -> Tensor:
    """The class scores in a model's output, or an error that says what came instead."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list):  # scores beside features, which are wider
        tables = [each for each in output if getattr(each, "ndim", 0) == 2 and each.shape[1] > 1]
        output = min(tables, key=lambda each: each.shape[1]) if tables else output[0]
    if not isinstance(output, Tensor | np.ndarray):
        raise TypeError(f"the model returned a {type(output).__name__}, not class scores")
    scores = output if isinstance(output, Tensor) else as_tensor(output)
    if scores.ndim != 2 or len(scores) != rows or scores.shape[1] < 2:
        raise (SingleOutput if scores.numel() == rows else ValueError)(
            f"the model returned shape {tuple(scores.shape)} for {rows} inputs, "
            "not one score for each of two or more classes"
        )
    return scores if scores.is_floating_point() else scores.float()


class Model:
    """`forward` maps inputs to scores. `source` is the user's object that holds the weights."""

    closed_form = False  # its gradients are formulas, which need no fidelity test

    def __init__(
        self,
        forward: Callable[[Tensor], Any],
        source: Any,
        device: torch.device | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.forward = forward
        self.source = source
        self.device = device
        self.batch_size = batch_size

    def differentiable(self) -> "Model":
        """The same model, with a `forward` that gradients pass through if anything lets them."""
        return self

    def scores(self, points: Tensor) -> Tensor:
        """Scores on the device of `points`, in batches no larger than the attack's own."""
        with torch.no_grad():
            parts = [
                as_scores(self.forward(part.to(self.device, copy=True)), len(part)).to(
                    points.device
                )
                for part in points.split(self.batch_size or len(points))
            ]
        return torch.cat(parts).detach()

    def gradient(self, points: Tensor, objective: Objective) -> Tensor:
        """The input gradient of `objective(scores).sum()`."""
        with torch.enable_grad():
            leaf = points.to(self.device, copy=True).requires_grad_()
            # backward(), as most libraries call it: reentrant checkpoints refuse autograd.grad.
            objective(as_scores(self.forward(leaf.clone()), len(leaf))).sum().backward()
        if leaf.grad is None:
            raise RuntimeError("the model's output does not depend on its input in the graph")
        return leaf.grad.to(points.device)
