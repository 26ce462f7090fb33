"""A classifier as we query it ourselves, in the attack's input space."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .isolation import stream_positions
from .tensors import as_tensor, finite_rows, flat, precise, rounding

# Scores differ by chance, and not by rounding, beyond this share of their size. The zoo's
# deterministic models and two ResNet-18s stay below both.
_BETWEEN_PASSES = 1e-4
_BETWEEN_BATCHES = 1e-2
_RANDOMNESS_ROWS = 32
_RANDOMNESS_PASSES = 12  # a model that tosses one coin per batch is missed once in 4,096 times


class SingleOutput(ValueError):
    """The model gives one number per input."""


def as_scores(output: Any, rows: int) -> Tensor:
    """The scores in a model's output, shape (rows, classes), or an error that says what came."""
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


def rounding_noise(scores: Tensor, **errors: int) -> Tensor:
    """So many `rounding` errors of each row's largest score, shape (n,)."""
    return rounding(scores.dtype, **errors) * precise(scores).nan_to_num(0, 0, 0).abs().amax(1)


def input_gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """The gradient of `function(points).sum()`, in the shape of `points`."""
    with torch.enable_grad():
        leaf = points.detach().clone().requires_grad_()
        total = function(leaf.clone()).sum()
        try:
            gradient: Tensor | None = torch.autograd.grad(total, leaf, allow_unused=True)[0]
        except RuntimeError as error:
            if "checkpoint" not in str(error).lower():
                raise
            function(leaf.clone()).sum().backward()  # reentrant checkpoints insist on it
            gradient = leaf.grad
    if gradient is None:
        raise RuntimeError("the model's output does not depend on its input in the graph")
    return gradient


def is_usable(gradient: Tensor) -> Tensor:
    """Whether each row is finite and not zero, shape (n,)."""
    return flat(gradient).any(1) & finite_rows(gradient)


@dataclass(eq=False, repr=False)
class Model:
    """`forward` maps inputs (n, ...) to scores. `source` is the user's object with the weights."""

    forward: Callable[[Tensor], Any]
    source: Any
    device: torch.device | None = None
    batch_size: int | None = None
    closed_form: bool = False  # its gradients are formulas, which need no fidelity test
    queries: int = 0  # rows so far

    def __call__(self, points: Tensor) -> Tensor:
        """Scores on the graph, shape (n, classes), for one batch on the model's device."""
        self.queries += len(points)
        return as_scores(self.forward(points), len(points))

    def take_queries(self) -> int:
        """The rows so far, after which the count starts again."""
        queries, self.queries = self.queries, 0
        return queries

    def differentiable(self) -> "Model":
        """The same model, with a `forward` that gradients pass through if anything lets them."""
        return self

    def scores(self, points: Tensor) -> Tensor:
        """Scores on the device of `points`, in batches no larger than the attack's own."""
        parts = points.split(self.batch_size or len(points))
        with torch.no_grad():
            scores = [self(part.to(self.device, copy=True)).to(points.device) for part in parts]
        return torch.cat(scores).detach()

    def gradient(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """The input gradient of `loss(scores).sum()`, in the shape of `points`."""
        return input_gradient(lambda x: loss(self(x)), points.to(self.device)).to(points.device)

    def is_random(self, clean: Tensor) -> bool:
        """Whether the same inputs get different scores."""
        points, positions = clean[:_RANDOMNESS_ROWS], stream_positions()
        first = self.scores(points)
        noise = max(_BETWEEN_PASSES, rounding(first.dtype))
        passes = range(1 if stream_positions() == positions else _RANDOMNESS_PASSES)
        return any(_differ(self.scores(points), first, noise) for _ in passes)

    def mixes_rows(self, clean: Tensor) -> bool:
        """Whether half of these inputs get other scores without the other half."""
        half = len(clean) // 2
        together, apart = self.scores(clean)[:half], self.scores(clean[: half or 1])
        return half > 0 and _differ(together, apart, _BETWEEN_BATCHES)


def _differ(scores: Tensor, reference: Tensor, share: float) -> bool:
    noise = share * float(reference.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(scores, reference, rtol=0, atol=noise, equal_nan=True)
