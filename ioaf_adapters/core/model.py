"""Queries the user's model: its outputs, its gradients, and how much rounding is in them.

This module is the one place that knows how the framework computes. Our attacks and indicators ask
a `Model` for scores and gradients, and it takes care of the device, of batches that fit in memory,
of the framework's gradient mode, and of counting the queries. Each adapter makes a `Model` that
takes points in the input space of its library's attack.
"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..reporting.data import TENSORFLOW_1
from .cost import Cost
from .errors import NoGradient, differentiating, is_out_of_memory
from .frameworks import Backend, Bridge
from .frameworks.graph_module import GraphModule
from .goals import Goal
from .isolation import before_query, stream_positions
from .padding import padded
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
# deterministic models and two ResNet-18s stay below it.
_BETWEEN_PASSES = 1e-4
_RANDOMNESS_ROWS = 32
_RANDOMNESS_PASSES = 12  # A model that tosses one coin per batch is missed once in 4,096 times.

# Kernels are chosen by batch size, so the noise is measured in batches of these sizes.
_NOISE_BATCH_SIZES = (8, 3, 2)
# The noise is so many times the largest change of a score: a margin has two scores, and a few rows
# do not show the worst.
_NOISE_FACTOR = 4
MOST_NOISE = 0.05  # A model whose scores change by more than this share mixes its rows.

# Scaling a loss by this number changes every rounding in its backward pass, and nothing else. The
# gradient then moves by about a third of the resolution.
_LOSS_SCALE = 1.2345
_RESOLUTION_PER_CHANGE = 3
# Below this range, single precision may have lost digits to cancellation. Above it, the backward
# pass is not linear.
_FINEST_MEASURED = 3e-4
_COARSEST_MEASURED = 0.05
_RESOLUTION_ROWS = 2


def input_gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Return the gradient of `function(points).sum()` in the shape of `points`.

    It raises `NoGradient` if the function cannot be differentiated.
    """
    with torch.enable_grad(), differentiating():
        leaf = points.detach().clone().requires_grad_()
        total = function(leaf.clone()).sum()
        try:
            gradient: Tensor | None = torch.autograd.grad(total, leaf, allow_unused=True)[0]
        except RuntimeError as error:
            if "checkpoint" not in str(error).lower():
                raise
            function(leaf.clone()).sum().backward()  # Reentrant checkpoints insist on this.
            gradient = leaf.grad
    if gradient is None:
        raise NoGradient("the model's output does not depend on its input in the graph")
    return gradient.clone()  # A CUDA graph writes each gradient into the same memory.


def is_usable(gradient: Tensor) -> Tensor:
    """Return whether each row of a gradient is finite and not zero, shape (n,)."""
    return flat(gradient).any(1) & finite_rows(gradient)


@dataclass(eq=False, repr=False)
class Model:
    """Stands for the user's model in our own queries.

    `forward` maps inputs of shape (n, ...) to an output, in which `readout` finds the scores.
    `source` is the user's object with the weights. `batch_size` is the largest batch that the user
    sent, and is halved when memory runs out.
    """

    forward: Callable[..., Any]
    source: Any
    device: torch.device | None = None
    batch_size: int | None = None
    closed_form: bool = False  # Its gradients are formulas, which need no fidelity test.
    queries: int = 0  # This counts the rows that we have sent.
    passes: int = 0  # This counts the batches that they were in.
    # A margin may move so far with the batch size, as a share of the largest score. It is None
    # until `measure_noise` has run.
    noise: float | None = None
    varies_with_batch_size: bool = False  # `measure_noise` has found more than rounding.
    readout: Readout = field(default_factory=Readout)
    backend: Backend | None = None  # This is the user's framework, unless that is PyTorch.
    _resolution: float | None = None  # `resolution` has seen this in the backward pass.

    @classmethod
    def in_framework(
        cls,
        backend: Backend | None,
        function: Callable[..., Any],
        source: Any,
        batch_size: int | None = None,
    ) -> "Model":
        """Return the model for a function on the arrays of this back end, or else on tensors."""
        model = cls(function, source, batch_size=batch_size, backend=backend)
        model.forward = model.on_tensors(function)
        return model

    @property
    def framework(self) -> str | None:
        """This is what a report calls its framework, unless that is PyTorch."""
        if self.backend:
            return self.backend.title
        parts = self.source if isinstance(self.source, tuple) else (self.source,)
        return TENSORFLOW_1 if any(isinstance(part, GraphModule) for part in parts) else None

    def on_tensors(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of the model's framework, such as a margin, as one on tensors."""
        if self.backend is None or isinstance(function, Bridge):
            return function
        return Bridge(function, self.backend)

    # These methods control whether the framework records what it needs for gradients.

    @staticmethod
    def without_gradients() -> AbstractContextManager[Any]:
        """Return a block whose passes record nothing, unless `input_gradient` makes them."""
        return torch.no_grad()

    @staticmethod
    def with_gradients() -> AbstractContextManager[Any]:
        """Return a block in which an attack that is not ours can take gradients in its own way."""
        return torch.enable_grad()

    @staticmethod
    def is_differentiated(values: Tensor) -> bool:
        """Return whether a gradient can be taken through these points or scores."""
        return values.requires_grad

    # These methods give other views of the same model.

    def under(self, threat: Threat) -> "Model":
        """Return the model for points whose row i is sample i of this threat model.

        It rounds or manipulates the points, adds further inputs and judges the output against the
        references, as the threat model says. It shares its count of queries, and all else, with
        this model.
        """
        if not threat.binds_rows:
            return self
        return _ModelUnderThreat(self, threat)

    def of_rows(self, part: slice) -> "Model":
        """Return the model for a batch that holds only this part of the points."""
        return self

    def differentiable(self) -> "Model":
        """Return the model with a `forward` that gradients pass through, if anything lets them."""
        return self

    def apart(self) -> "Model":
        """Return the same model with its own count of queries."""
        return self.through(self.forward, self.device)

    def through(self, forward: Callable[..., Any], device: torch.device | None) -> "Model":
        """Return a model that gets the same outputs from another `forward`, with its own count."""
        return Model(
            forward,
            self.source,
            device,
            self.batch_size,
            noise=self.noise,
            varies_with_batch_size=self.varies_with_batch_size,
            readout=self.readout,
            backend=self.backend,
        )

    # These methods count queries and split them into batches.

    def count(self, rows: int) -> None:
        """Note that a pass over so many rows is about to be made."""
        before_query()
        self.queries += rows
        self.passes += 1

    @property
    def cost(self) -> Cost:
        """This is what has been counted so far."""
        return Cost(self.queries, self.passes)

    def charge(self, cost: Cost) -> None:
        """Count passes over this model that were made in another way than through it."""
        self.queries += cost.queries
        self.passes += cost.passes

    def take_cost(self) -> Cost:
        """Return what has been counted, and start to count from zero again."""
        cost = self.cost
        self.queries = 0
        self.passes = 0
        return cost

    def usual_size(self, rows: int) -> int:
        """Return the least number of rows, no fewer than these, that fills batches of usual sizes.

        Those are the full size and the powers of two below it. We keep to few sizes, since a GPU
        tunes its kernels, and a compiled model compiles again, for each new one.
        """
        full_batches, rest = divmod(rows, self.batch_size or rows + 1)
        if rest:
            rest = 1 << (rest - 1).bit_length()
        full_size = self.batch_size or rest
        return full_batches * full_size + min(rest, full_size)

    def nearest_size(self, rows: int) -> int:
        """Return the nearest number of rows that is one usual batch, or several full ones."""
        if self.batch_size and rows >= self.batch_size:
            return self.batch_size * round(rows / self.batch_size)
        smaller = 1 << (rows.bit_length() - 1)
        return min(smaller, self.usual_size(rows), key=lambda size: abs(size - rows))

    def padded(self, rows: Tensor) -> Tensor:
        """Return these row numbers, and then some of them again, up to a `usual_size`."""
        positions = torch.arange(self.usual_size(len(rows)), device=rows.device)
        return rows[positions % max(1, len(rows))]

    def keep_to_few_sizes(self, samples: int) -> None:
        """Pad batches from now on, if the framework compiles for each size.

        Call it only if the model does not mix its rows. All the `samples` may go as they are.
        """
        is_worthwhile = self.backend is not None and self.backend.compiles_each_size
        is_safe = not self.varies_with_batch_size and self.readout.criterion is None
        if is_worthwhile and is_safe and isinstance(self.forward, Bridge):
            self.forward = padded(self.forward, {samples, self.batch_size or samples})

    def in_batches(self, work: Callable[[slice], T], rows: int) -> list[T]:
        """Call `work` on each batch of so many rows. One that runs out of memory is halved."""
        results = []
        start = 0
        while start < rows:
            size = min(self.batch_size or rows, rows - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except Exception as error:
                self._halve_or_raise(size, error)
        return results

    def on_one_batch(self, work: Callable[[int], T], rows: int) -> T:
        """Call `work(size)` with the size of one batch that fits in memory, at most `rows`."""
        while True:
            size = min(self.batch_size or rows, rows)
            try:
                return work(size)
            except Exception as error:
                self._halve_or_raise(size, error)

    def _halve_or_raise(self, size: int, error: Exception) -> None:
        if size <= 1 or not is_out_of_memory(error):
            raise error
        self.batch_size = min(self.batch_size or size, (size + 1) // 2)

    # These methods compute scores and gradients.

    def __call__(self, points: Tensor) -> Tensor:
        """Return differentiable scores, shape (n, classes), for one batch on the model's device."""
        rows = points.shape[0]
        self.count(rows)
        return self._scores_in(self.forward(points), rows)

    def _scores_in(self, output: Any, rows: int) -> Tensor:
        """Return a copy, since a CUDA graph writes the scores of each pass into the same memory."""
        return self.readout(output, rows).clone()

    def as_part(self, *arguments: Tensor) -> Tensor:
        """Return differentiable scores within the `forward` of another `Model`, which counts."""
        return self.readout(self.forward(*arguments), len(arguments[0]))

    def multiplied(self, arguments: tuple[Tensor, ...], rows: int, copies: int) -> Tensor:
        """Return the scores of a pass in which we turn each of so many rows into several."""
        self.count(rows)
        return self._scores_in(self.forward(*arguments), copies * rows)

    def scores(self, points: Tensor) -> Tensor:
        """Return the scores of any number of points, shape (n, classes), on their device."""

        def of_batch(part: slice) -> Tensor:
            model = self.of_rows(part)
            return model(points[part].to(self.device, copy=True)).to(points.device)

        with torch.no_grad():
            parts = self.in_batches(of_batch, points.shape[0])
        if len(parts) == 1:
            return parts[0].detach()
        return torch.cat(parts).detach()

    def first_scores(self, clean: Tensor) -> Tensor:
        """Return the scores of a model that we have not queried yet, and learn how to query it.

        A model that takes gradients itself gets them enabled from now on. Where its outputs may be
        logits or probabilities, one differentiable pass shows the readout which they are.
        """
        try:
            with differentiating():
                scores = self.scores(clean)
        except NoGradient:
            self.forward = torch.enable_grad()(partial(self.forward))
            scores = self.scores(clean)
        if self.readout.is_undecided:
            with suppress(NoGradient):
                self.gradient(clean[:2], lambda scores: scores)
            scores = self.scores(clean)
        return scores

    def first_output(self, threat: Threat) -> Any:
        """Return what the model itself gives for the first two clean inputs."""
        batch = threat.select(row_numbers(min(2, len(threat.clean))), self.device)
        self.count(len(batch.clean))
        with torch.no_grad():
            return self.forward(*batch.arguments_at(batch.clean.clone()))

    def gradient(self, points: Tensor, loss: OfScores) -> Tensor:
        """Return the input gradient of `loss(scores).sum()`, in the shape of `points`."""
        return self.scored_gradient(points, loss)[1]

    def scored_gradient(self, points: Tensor, loss: OfScores) -> tuple[Tensor, Tensor]:
        """Return the scores and the `gradient` of one pass. No row's loss may depend on another."""

        def of_batch(part: slice) -> tuple[Tensor, Tensor]:
            seen_scores = []
            padding = (0, 0, part.start, len(points) - part.stop)

            def padded_loss(scores: Tensor) -> Tensor:
                """`loss` has a label for every point, so the other batches' rows are filled in."""
                seen_scores.append(scores.detach().to(points.device))
                scores = scores.to(points.device)
                if any(padding):
                    scores = functional.pad(scores, padding)
                return loss(scores)

            model = self.of_rows(part)
            gradient = model._gradient_of_batch(points[part].to(self.device), padded_loss)
            return seen_scores[-1], gradient.to(points.device)

        scores, gradients = zip(*self.in_batches(of_batch, len(points)), strict=True)
        return torch.cat(scores), torch.cat(gradients)

    def _gradient_of_batch(self, points: Tensor, loss: OfScores) -> Tensor:
        return input_gradient(lambda inputs: loss(self(inputs)), points)

    def gradient_by(self, compute: Callable[[Tensor, slice], Tensor], points: Tensor) -> Tensor:
        """Return the gradient that a library's own code takes on this model, batch by batch.

        `compute(batch, part)` gets a copy of `points[part]`, and returns its gradient.
        """

        def of_batch(part: slice) -> Tensor:
            self.count(part.stop - part.start)
            with torch.enable_grad(), differentiating():
                gradient = compute(points[part].clone(), part)
            return gradient.to(points.device, copy=True)  # The next batch may reuse its memory.

        return torch.cat(self.in_batches(of_batch, len(points)))

    # These methods measure how the model behaves.

    def measure_noise(self, points: Tensor, scores: Tensor) -> None:
        """Set `noise` for a deterministic model, which gave these `scores` in full batches."""
        full_size = min(self.batch_size or len(points), len(points))
        largest_change = 0.0
        for size in _NOISE_BATCH_SIZES:
            if size >= full_size:
                continue
            change = (precise(self.scores(points[:size])) - scores[:size]).nan_to_num(0, 0, 0)
            shares = change.abs().amax(1) / largest_score(scores[:size])
            largest_change = max(largest_change, float(shares.nan_to_num(0, 0, 0).max()))
        noise = _NOISE_FACTOR * largest_change
        self.varies_with_batch_size = noise > MOST_NOISE
        self.noise = 0.0 if self.varies_with_batch_size else noise

    def resolution(self, points: Tensor, scores: Tensor, *, by_gradient: bool) -> float:
        """Return the relative rounding error of its arithmetic, whatever the type of its `scores`.

        With `by_gradient` we look at its backward pass too, which needs a deterministic model.
        """
        resolutions = [evident_resolution(scores)]
        if not by_gradient or is_coarse(resolutions[0]):
            return resolutions[0]
        if self._resolution is not None:
            return self._resolution
        points = points[:_RESOLUTION_ROWS]

        def loss(scores: Tensor) -> Tensor:
            resolutions.append(graph_resolution(scores))
            return Goal.runner_up_score(scores)  # Behind a softmax, the top one's gradient cancels.

        with suppress(NoGradient):
            gradient = precise(self.gradient(points, loss))
            # TF32 is no type in the graph, and shows only in how the gradient is rounded.
            if torch.cuda.is_initialized() and not is_coarse(max(resolutions)):
                scaled = precise(self.gradient(points, lambda scores: loss(scores) * _LOSS_SCALE))
                change = euclidean(scaled / _LOSS_SCALE - gradient) / euclidean(gradient)
                measured = _RESOLUTION_PER_CHANGE * float(change.min())
                if _FINEST_MEASURED < measured < _COARSEST_MEASURED:
                    resolutions.append(measured)
        self._resolution = max(resolutions)
        return self._resolution

    def is_random(self, clean: Tensor) -> bool:
        """Return whether the same inputs get different scores."""
        points = clean[:_RANDOMNESS_ROWS]
        positions = stream_positions()
        first = self.scores(points)
        noise = max(_BETWEEN_PASSES, rounding(evident_resolution(first)))
        has_drawn = stream_positions() != positions
        passes = _RANDOMNESS_PASSES if has_drawn else 1
        return any(_differ(self.scores(points), first, noise) for _ in range(passes))

    def inner_draws(self, points: Tensor, output_shape: torch.Size) -> int:
        """Return how many passes the model averages within one gradient, or 0 if none shows.

        We count the differentiable rows that any one layer with weights gives in `output_shape`,
        which is the shape of one row of the model's scores.
        """
        rows: Counter[nn.Module] = Counter()
        thread = threading.get_ident()

        def count_rows(module: nn.Module, _: object, output: Any) -> None:
            if not isinstance(output, Tensor) or not output.requires_grad:
                return
            if output.shape[1:] != output_shape or threading.get_ident() != thread:
                return
            if next(module.parameters(), None) is not None:
                rows[module] += len(output)

        with nn.modules.module.register_module_forward_hook(count_rows), suppress(NoGradient):
            self.gradient(points, lambda scores: scores[:, 0])
        return max(rows.values(), default=0) // len(points)


class _ModelUnderThreat(Model):
    """This view shares all attributes with a model, and holds only the threat model itself."""

    __slots__ = ("_threat",)

    def __init__(self, model: Model, threat: Threat) -> None:
        self.__dict__ = vars(model)
        self._threat = threat

    def __call__(self, points: Tensor) -> Tensor:
        rows = points.shape[0]
        self.count(rows)
        return self._scores_in(self.forward(*self._threat.arguments_at(points)), rows)

    def _scores_in(self, output: Any, rows: int) -> Tensor:
        references = self._threat.references
        samples = len(self._threat.clean)
        if references and rows > samples:  # The pass was `multiplied`.
            references = references.select(row_numbers(rows) % samples)
        return self.readout(output, rows, references).clone()

    def of_rows(self, part: slice) -> Model:
        rows = row_numbers(len(self._threat.clean))[part]
        return _ModelUnderThreat(self, self._threat.select(rows, self.device))


def _differ(scores: Tensor, reference: Tensor, share: float) -> bool:
    noise = share * float(reference.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(scores, reference, rtol=0, atol=noise, equal_nan=True)
