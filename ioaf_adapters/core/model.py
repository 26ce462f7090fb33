"""A classifier as we query it ourselves, in the attack's input space."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .errors import NoGradient, differentiating, is_out_of_memory
from .isolation import before_query, stream_positions
from .precision import (
    evident_resolution,
    graph_resolution,
    is_coarse,
    largest_score,
    precise,
    rounding,
)
from .scores import Readout
from .tensors import euclidean, finite_rows, flat, row_numbers
from .threat import Threat

T = TypeVar("T")
OfScores = Callable[[Tensor], Tensor]

# Scores differ by chance, and not by rounding, beyond this share of their size. The zoo's
# deterministic models and two ResNet-18s stay below both.
_BETWEEN_PASSES = 1e-4
_BETWEEN_BATCHES = 1e-2
# Kernels are chosen by batch size. The noise is so many times the largest change of a score in
# batches of these sizes: a margin has two scores, and a few rows do not show the worst.
_NOISE_BATCHES, _NOISE_ROOM = (8, 3, 2), 4
MOST_NOISE = 0.05  # a model that changes by more mixes its rows
# Scaling a loss by this changes every rounding in its backward pass, and nothing else. The gradient
# then moves by about a third of the resolution. Below the range, single precision may have lost
# digits to cancellation, and above it the pass is not linear.
_SCALE, _STEPS_PER_CHANGE, _FINEST, _COARSEST = 1.2345, 3, 3e-4, 0.05
_RESOLUTION_ROWS = 2
_RANDOMNESS_ROWS = 32
_RANDOMNESS_PASSES = 12  # a model that tosses one coin per batch is missed once in 4,096 times


def input_gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """The gradient of `function(points).sum()`, in the shape of `points`, or `NoGradient`."""
    with torch.enable_grad(), differentiating():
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
        raise NoGradient("the model's output does not depend on its input in the graph")
    return gradient.clone()  # A CUDA graph writes each gradient into the same memory.


def is_usable(gradient: Tensor) -> Tensor:
    """Whether each row is finite and not zero, shape (n,)."""
    return flat(gradient).any(1) & finite_rows(gradient)


@dataclass(eq=False, repr=False)
class Model:
    """`forward` maps inputs (n, ...) to scores. `source` is the user's object with the weights.

    `batch_size` is the largest batch that the user sent, and is halved when memory runs out.
    `noise` is how far a margin may move with the batch size, as a share of the largest score.
    """

    forward: Callable[..., Any]
    source: Any
    device: torch.device | None = None
    batch_size: int | None = None
    closed_form: bool = False  # its gradients are formulas, which need no fidelity test
    queries: int = 0  # rows so far
    noise: float | None = None  # until it is measured
    readout: Readout = field(default_factory=Readout)

    def __call__(self, points: Tensor) -> Tensor:
        """Scores on the graph, shape (n, classes), for one batch on the model's device."""
        self.count(rows := points.shape[0])
        return self._scores_in(self.forward(points), rows)

    def _scores_in(self, output: Any, rows: int) -> Tensor:
        """Return a copy, since a CUDA graph writes the scores of each pass into the same memory."""
        return self.readout(output, rows).clone()

    def under(self, threat: Threat) -> "Model":
        """The same model and count, for points whose row i is this threat's sample i."""
        return self if threat.is_direct else _Fed(self, threat)

    def of_rows(self, part: slice) -> "Model":
        """The same, for these rows alone."""
        return self

    def count(self, rows: int) -> None:
        """A query of so many rows is about to be made."""
        before_query()
        self.queries += rows

    def take_queries(self) -> int:
        """The rows so far, after which the count starts again."""
        queries, self.queries = self.queries, 0
        return queries

    def differentiable(self) -> "Model":
        """The same model, with a `forward` that gradients pass through if anything lets them."""
        return self

    def apart(self) -> "Model":
        """The same model, with a count of its own."""
        return self.through(self.forward, self.device)

    def through(self, forward: Callable[..., Any], device: torch.device | None) -> "Model":
        """Another way to the same outputs, with a count of its own."""
        known: Any = {"noise": self.noise, "readout": self.readout}
        return Model(forward, self.source, device, self.batch_size, **known)

    def in_batches(self, work: Callable[[slice], T], rows: int) -> list[T]:
        """`work` on each batch of so many rows. One that runs out of memory is done in halves."""
        results, start = [], 0
        while start < rows:
            size = min(self.batch_size or rows, rows - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except Exception as error:
                self._halve(size, error)
        return results

    def on_one_batch(self, work: Callable[[int], T], rows: int) -> T:
        """`work(size)` on as many of so many rows as make a batch that fits in memory."""
        while True:
            try:
                return work(size := min(self.batch_size or rows, rows))
            except Exception as error:
                self._halve(size, error)

    def _halve(self, size: int, error: Exception) -> None:
        if size <= 1 or not is_out_of_memory(error):
            raise error
        self.batch_size = min(self.batch_size or size, (size + 1) // 2)

    def scores(self, points: Tensor) -> Tensor:
        """Shape (n, classes), on the device of `points`."""

        def of_batch(part: slice) -> Tensor:
            return self.of_rows(part)(points[part].to(self.device, copy=True)).to(points.device)

        with torch.no_grad():
            parts = self.in_batches(of_batch, points.shape[0])
        return (torch.cat(parts) if len(parts) != 1 else parts[0]).detach()

    def gradient(self, points: Tensor, loss: OfScores) -> Tensor:
        """The input gradient of `loss(scores).sum()`, in the shape of `points`."""
        return self.scored_gradient(points, loss)[1]

    def scored_gradient(self, points: Tensor, loss: OfScores) -> tuple[Tensor, Tensor]:
        """The scores and the `gradient` of one pass. No row's loss may depend on another row."""

        def of_batch(part: slice) -> tuple[Tensor, Tensor]:
            seen, others = [], (0, 0, part.start, len(points) - part.stop)

            def padded_loss(scores: Tensor) -> Tensor:  # since `loss` has a label for every row
                seen.append(scores.detach().to(points.device))
                scores = scores.to(points.device)
                return loss(functional.pad(scores, others) if any(others) else scores)

            model = self.of_rows(part)
            gradient = model._gradient_of_batch(points[part].to(self.device), padded_loss)
            return seen[-1], gradient.to(points.device)

        scores, gradients = zip(*self.in_batches(of_batch, len(points)), strict=True)
        return torch.cat(scores), torch.cat(gradients)

    def _gradient_of_batch(self, points: Tensor, loss: OfScores) -> Tensor:
        return input_gradient(lambda x: loss(self(x)), points)

    def measure_noise(self, points: Tensor, scores: Tensor) -> None:
        """Of a deterministic model, which gave the points these `scores` in full batches."""
        full, largest = min(self.batch_size or len(points), len(points)), 0.0
        for size in (each for each in _NOISE_BATCHES if each < full):
            change = (precise(self.scores(points[:size])) - scores[:size]).nan_to_num(0, 0, 0)
            shares = change.abs().amax(1) / largest_score(scores[:size])
            largest = max(largest, float(shares.nan_to_num(0, 0, 0).max()))
        self.noise = _NOISE_ROOM * largest * (_NOISE_ROOM * largest <= MOST_NOISE)

    def resolution(self, points: Tensor, scores: Tensor, by_gradient: bool) -> float:
        """The relative rounding error of its arithmetic, whatever the type of its `scores`.

        Only a deterministic model can be measured `by_gradient`.
        """
        steps, points = [evident_resolution(scores)], points[:_RESOLUTION_ROWS]

        def loss(scores: Tensor) -> Tensor:
            steps.append(graph_resolution(scores))
            return scores.topk(2).values[:, 1]  # behind a softmax, the top one's gradient cancels

        if by_gradient and not is_coarse(steps[0]):
            with suppress(NoGradient):
                first = precise(self.gradient(points, loss))
                if torch.cuda.is_initialized() and not is_coarse(max(steps)):  # TF32 has no type
                    second = precise(self.gradient(points, lambda it: loss(it) * _SCALE)) / _SCALE
                    change = float((euclidean(second - first) / euclidean(first)).min())
                    is_rounding = _FINEST < _STEPS_PER_CHANGE * change < _COARSEST
                    steps += [_STEPS_PER_CHANGE * change] * is_rounding
        return max(steps)

    def is_random(self, clean: Tensor) -> bool:
        """Whether the same inputs get different scores."""
        points, positions = clean[:_RANDOMNESS_ROWS], stream_positions()
        first = self.scores(points)
        noise = max(_BETWEEN_PASSES, rounding(evident_resolution(first)))
        passes = range(1 if stream_positions() == positions else _RANDOMNESS_PASSES)
        return any(_differ(self.scores(points), first, noise) for _ in passes)

    def mixes_rows(self, clean: Tensor) -> bool:
        """Whether half of these inputs get other scores without the other half."""
        half = len(clean) // 2
        together, apart = self.scores(clean)[:half], self.scores(clean[: half or 1])
        return half > 0 and _differ(together, apart, _BETWEEN_BATCHES)


class _Fed(Model):
    """A view of a model. It holds nothing of its own but the threat."""

    __slots__ = ("_threat",)

    def __init__(self, model: Model, threat: Threat) -> None:
        self.__dict__, self._threat = vars(model), threat

    def __call__(self, points: Tensor) -> Tensor:
        self.count(rows := points.shape[0])
        return self._scores_in(self.forward(*self._threat.arguments_at(points)), rows)

    def of_rows(self, part: slice) -> Model:
        rows = row_numbers(len(self._threat.clean))[part]
        return _Fed(self, self._threat.select(rows, self.device))


def _differ(scores: Tensor, reference: Tensor, share: float) -> bool:
    noise = share * float(reference.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(scores, reference, rtol=0, atol=noise, equal_nan=True)
