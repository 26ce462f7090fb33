"""The model as an attack sees it: with another backward pass, or with parts of it left out.

A `Surrogate` either has `LayerChange`s to whole layers, or an `Inline` method for a defence that
has no layer of its own. The user's model is altered only during each pass, and only for our thread.
The package `surrogates` decides which surrogate to use.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core import Cost, Model, ModelState, flat, row_numbers
from ..core.scores import is_single, two_classes
from .bpda import bpda, with_gradient_of
from .branch import Branch
from .estimated_head import EstimatedHead
from .overriding import Function, overriding, taking_output
from .problem import Batch, Problem
from .shortcut import Shortcut
from .soft_relu import soft_relus
from .tracing import trace
from .tracing.inner_scores import with_reject

ChangeKind = Literal["identity", "secant", "conv1", "conv2", "remove", "logits"]
InlineKind = Literal["operations", "unrolled", "scores", "network"]

_CHANGE_WORDS = {
    "identity": "BPDA by identity around",
    "secant": "BPDA by finite differences around",
    "conv1": "BPDA by a learned 1x1 convolution around",
    "conv2": "BPDA by a learned two-layer network around",
    "remove": "without",
    "logits": "on the logits of",
}
_INLINE_WORDS = {
    "operations": "with a smooth gradient for each operation",
    "unrolled": "with a smooth gradient for each operation, and the inner optimisation unrolled",
    "scores": "the mean scores of the networks inside",
    "network": "the inner network{layer} alone",
}


@dataclass(frozen=True)
class LayerChange:
    """A change to the named layer.

    The first four kinds are BPDA: the layer keeps its values, and takes the gradient of the
    identity, of finite differences with a half-step of `width`, or of a learned `network`. With
    "remove" the layer is skipped. With "logits" the loss is taken on the layer's output.
    """

    layer: str
    kind: ChangeKind
    width: float = 0.0
    network: nn.Module | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{_CHANGE_WORDS[self.kind]} layer {self.layer!r}"


@dataclass(frozen=True)
class InlineMethod:
    """A way to get a gradient through a defence that is written inline.

    With "operations" we trace the model, and give each operation a smooth gradient. "unrolled" also
    differentiates the gradients that the model takes itself. "scores" takes the mean scores of the
    networks inside. "network" attacks one of them, the named `layer`, with nothing around it.
    """

    kind: InlineKind
    layer: str = ""

    def __str__(self) -> str:
        name = f" {self.layer!r}" if self.layer else ""
        return _INLINE_WORDS[self.kind].format(layer=name)


Inline = InlineMethod | Branch | EstimatedHead | Shortcut


def layers(state: ModelState) -> dict[str, nn.Module]:
    """Return the model's layers by name, apart from scripted ones, which cannot be changed.

    A model that is a function may hold several modules. The names in all but the first then begin
    with a number, as in "#12.conv".
    """
    names: dict[nn.Module, str] = {}
    for root in state.modules:
        if root not in names:
            prefix = f"#{len(names)}" if names else ""
            for name, module in root.named_modules(prefix=prefix):
                names.setdefault(module, name)
    return {
        name: module
        for module, name in names.items()
        if not isinstance(module, torch.jit.ScriptModule)
    }


class Reweighting(nn.Module):
    """The base of the mitigations that wrap a `model` and change its gradient's length."""

    model: Function


@contextmanager
def without_reweighting(state: ModelState) -> Iterator[None]:
    """Make each `Reweighting` act as its bare model, whose gradient should match its slope."""
    with ExitStack() as stack:
        for module in state.modules:
            if isinstance(module, Reweighting):
                stack.enter_context(overriding(module, partial(_call_bare_model, module)))
        yield


def _call_bare_model(layer: Reweighting, forward: Function, x: Tensor) -> Any:
    return getattr(forward, "__self__", layer).model(x)  # A replica has a model of its own.


class Surrogate:
    """The problem's model with `changes` to layers, or with an `inline` method, or as it is.

    With `inset`, descents query it just inside the box, where a clamp still passes gradients.
    """

    def __init__(
        self,
        problem: Problem,
        changes: Sequence[LayerChange] = (),
        inline: Inline | None = None,
        *,
        inset: bool = False,
    ) -> None:
        self.problem = problem
        self.model = problem.model
        self.changes = tuple(changes)
        self.inline = inline
        self.inset = inset
        self._batch: Batch | None = None
        self._layers = layers(problem.state) if changes or inline else {}
        self._kinds: set[str] = {change.kind for change in changes}
        needed_layers = [change.layer for change in changes]
        if inline:
            self._kinds.add(inline.kind)
            if isinstance(inline, InlineMethod) and inline.kind == "network":
                needed_layers.append(inline.layer)
        for name in needed_layers:
            if name not in self._layers:
                raise ValueError(f"the attack changes the layer {name!r}; this model has none")

    def on(self, batch: Batch) -> "Surrogate":
        """Return this surrogate for points whose row i belongs to the batch's row i."""
        bound = copy.copy(self)
        bound.model = self.problem.model.under(batch.threat)
        bound._batch = batch
        return bound

    def with_changes(self, changes: Sequence[LayerChange]) -> "Surrogate":
        """Return this surrogate with further changes, which replace those to the same layers."""
        by_layer = {change.layer: change for change in (*self.changes, *changes)}
        return Surrogate(self.problem, list(by_layer.values()), inset=self.inset)

    def without_removals(self) -> "Surrogate":
        """Return this surrogate with every layer that it skips put back."""
        changes = [change for change in self.changes if change.kind != "remove"]
        return Surrogate(self.problem, changes, self.inline, inset=self.inset)

    @property
    def faithful(self) -> bool:
        """Whether its forward pass also gives the real model's output."""
        return not self._kinds & {"remove", "network", Branch.kind}

    @property
    def rescores(self) -> bool:
        """Whether its loss is taken on other scores than the model's output."""
        keeps_scores = {"identity", "secant", "conv1", "conv2", "remove", "operations", "unrolled"}
        return not self._kinds <= keeps_scores

    @property
    def is_of_a_part(self) -> bool:
        """Whether its gradient is that of a network inside the model, which may not decide."""
        return bool(self._kinds & {"scores", "network", Shortcut.kind})

    @property
    def is_noisy(self) -> bool:
        """Whether its gradient changes so much from step to step that steps should average it."""
        return self.problem.random or isinstance(self.inline, Branch | EstimatedHead)

    @property
    def queries(self) -> int:
        """The rows that go into the model for each point."""
        return self.inline.queries if isinstance(self.inline, EstimatedHead) else 1

    def clean_scores(self, batch: Batch) -> Tensor:
        """Return the scores that a loss would be taken on, at the batch's clean inputs."""
        return self.on(batch)(batch.threat.clean.clone())[0]

    def __call__(self, points: Tensor, softness: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the scores to take a loss on, and the model's output, both of shape (n, classes).

        `softness` is the width of the ReLUs' backward pass, as `soft_relus` takes it.
        """

        def on_batch(part: slice) -> tuple[Tensor, Tensor]:
            with ExitStack() as stack:
                if softness:
                    stack.enter_context(soft_relus(softness))
                model = self.model.of_rows(part)
                if isinstance(self.inline, Branch | EstimatedHead):
                    assert self._batch is not None
                    batch = self._batch.select(row_numbers(len(points))[part])
                    return self.inline.scores(model, points[part], batch)
                if isinstance(self.inline, Shortcut):
                    return self.inline.scores(model, points[part], self._layers)
                if self.inline:
                    return self._inline_pass(self.inline, model, points[part])
                return self._pass_with_changes(model, points[part])

        parts = self.problem.model.in_batches(on_batch, len(points))
        if len(parts) == 1:
            return parts[0]
        scores, outputs = zip(*parts, strict=True)
        return torch.cat(scores), torch.cat(outputs)

    def _inline_pass(
        self, method: InlineMethod, model: Model, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        reject = self.problem.goal.reject
        if method.kind == "network":
            model.charge(Cost(len(points), passes=1))
            inner_scores = Model(self._layers[method.layer], model.source)(points)
            inner_scores = with_reject(inner_scores, self.problem.classes, reject)
            return inner_scores, inner_scores.detach()
        if method.kind != "scores" and not model.is_differentiated(points):
            return self._pass_with_changes(model, points)  # Tracing would only add a gradient.
        traced = trace(model, points, reject, unroll=method.kind == "unrolled")
        scores = traced.inner if method.kind == "scores" else traced.through
        if scores is None or not model.is_differentiated(scores):
            # The trace may lose its way at some points only. Those get a gradient of zero.
            scores = with_gradient_of(0 * flat(points)[:, :1], traced.output)
        if not model.is_differentiated(points):
            scores = scores.detach()
        return scores, traced.output

    def _pass_with_changes(self, model: Model, points: Tensor) -> tuple[Tensor, Tensor]:
        logits_for = None
        with ExitStack() as stack:
            if not self.faithful:
                # A pass without the model's sigmoid must not teach the readout that it has none.
                stack.callback(setattr, model, "readout", model.readout)
                model.readout = replace(model.readout)
            for change in self.changes:
                layer = self._layers[change.layer]
                if change.kind == "logits":
                    logits_for = stack.enter_context(taking_output(layer))
                else:
                    stack.enter_context(overriding(layer, partial(_changed_forward, change)))
            output = model(points)
        scores = as_table(logits_for(output)) if logits_for else output
        return scores, output.detach()


def as_table(logits: Tensor) -> Tensor:
    """Return a last layer's output as we read the model's: a single logit becomes two classes."""
    return two_classes(logits) if is_single(logits) else logits


def _changed_forward(
    change: LayerChange, original: Function, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if change.kind == "remove":
        return x
    network = change.network
    if network:
        weight = next(network.parameters())
        if (weight.device, weight.dtype) != (x.device, x.dtype):
            network = copy.deepcopy(network).to(
                x
            )  # Replicas on other GPUs use it at the same time.
    return bpda(lambda values: original(values, *args, **kwargs), x, network, change.width)
