"""The model as the attack sees it: with another backward pass, or with parts of it left out."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core import Model, ModelState, Threat, flat
from ..core.scores import is_single, two_classes
from .bpda import bpda, with_gradient_of
from .overriding import Function, overriding, taking_output
from .problem import Problem
from .soft_relu import soft_relus
from .tracing import trace
from .tracing.inner_scores import with_reject

ChangeKind = Literal["identity", "secant", "conv1", "conv2", "remove", "logits"]
OpeningKind = Literal["operations", "unrolled", "scores", "network"]

_WORDS = {
    "identity": "BPDA by identity around",
    "secant": "BPDA by finite differences around",
    "conv1": "BPDA by a learned 1x1 convolution around",
    "conv2": "BPDA by a learned two-layer network around",
    "remove": "without",
    "logits": "on the logits of",
}
_OPENING_WORDS = {
    "operations": "with a smooth gradient for each operation",
    "unrolled": "with a smooth gradient for each operation, and the inner optimisation unrolled",
    "scores": "the mean scores of the networks inside",
    "network": "the inner network{layer} alone",
}


@dataclass(frozen=True)
class Change:
    """`width` is the half-step of a secant, and `network` a learned substitute."""

    layer: str
    kind: ChangeKind
    width: float = 0.0
    network: nn.Module | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{_WORDS[self.kind]} layer {self.layer!r}"


@dataclass(frozen=True)
class Opening:
    """A way into a defence that is written inline.

    We trace its `operations`, perhaps with its own gradients `unrolled`; or we take the `scores` of
    the networks inside it; or we attack one `network`, the named layer, with nothing around it.
    """

    kind: OpeningKind
    layer: str = ""

    def __str__(self) -> str:
        return _OPENING_WORDS[self.kind].format(layer=self.layer and f" {self.layer!r}")


def layers(state: ModelState) -> dict[str, nn.Module]:
    """By their names in the model. Those of further modules that a function holds get a number."""
    found: dict[nn.Module, str] = {}
    for root in state.modules:
        if root not in found:
            prefix = f"#{len(found)}" if found else ""
            for name, module in root.named_modules(prefix=prefix):
                found.setdefault(module, name)
    return {name: it for it, name in found.items() if not isinstance(it, torch.jit.ScriptModule)}


class Reweighting(nn.Module):
    """Wraps a `model`, and gives its gradient another length on purpose."""

    model: Function


@contextmanager
def without_reweighting(state: ModelState) -> Iterator[None]:
    """Meanwhile each `Reweighting` is its bare model, whose gradient is to match its slope."""
    with ExitStack() as stack:
        for each in (each for each in state.modules if isinstance(each, Reweighting)):
            stack.enter_context(overriding(each, partial(_bare, each)))
        yield


def _bare(layer: Reweighting, forward: Function, x: Tensor) -> Any:
    return getattr(forward, "__self__", layer).model(x)  # a replica has a model of its own


class Surrogate:
    """With `inset`, descents query it just inside the box, where a clamp passes gradients.

    It has `changes` to layers or an `opening`, and not both.
    """

    def __init__(
        self,
        problem: Problem,
        changes: Sequence[Change] = (),
        inset: bool = False,
        opening: Opening | None = None,
    ) -> None:
        self.problem, self.changes, self.inset = problem, tuple(changes), inset
        self.opening, self.model = opening, problem.model
        self._layers = layers(problem.state) if changes or opening else {}
        inner = {opening.layer} if opening and opening.kind == "network" else set()
        for name in (inner | {change.layer for change in changes}) - self._layers.keys():
            raise ValueError(f"the attack changes the layer {name!r}; this model has none")

    def under(self, threat: Threat) -> "Surrogate":
        """The same, for points whose row i is this threat's sample i."""
        bound = copy.copy(self)
        bound.model = self.problem.model.under(threat)
        return bound

    @property
    def faithful(self) -> bool:
        """Whether its forward pass gives the real model's scores too."""
        return not self._kinds & {"remove", "network"}

    @property
    def rescores(self) -> bool:
        """Whether its loss is on other scores than the model's output."""
        return bool(self._kinds & {"logits", "scores", "network"})

    @property
    def _kinds(self) -> set[str]:
        return {each.kind for each in (*self.changes, self.opening) if each}

    def __call__(self, points: Tensor, softness: float = 0.0) -> tuple[Tensor, Tensor]:
        """The scores to take a loss on, and the model's output; both of shape (n, classes).

        `softness` is the width of its ReLUs' backward pass, as `soft_relus` takes it.
        """

        def of_batch(part: slice) -> tuple[Tensor, Tensor]:
            with soft_relus(softness) if softness else ExitStack():
                given = self.model.of_rows(part), points[part]
                return self._opened(self.opening, *given) if self.opening else self._on(*given)

        parts = self.problem.model.in_batches(of_batch, len(points))
        scores, outputs = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (torch.cat(scores), torch.cat(outputs))

    def _opened(self, opening: Opening, model: Model, points: Tensor) -> tuple[Tensor, Tensor]:
        reject = self.problem.goal.reject
        if opening.kind == "network":
            model.queries += len(points)
            scores = Model(self._layers[opening.layer], model.source)(points)
            scores = with_reject(scores, self.problem.classes, reject)
            return scores, scores.detach()
        if opening.kind != "scores" and not points.requires_grad:
            return self._on(model, points)
        traced = trace(model, points, reject, unroll=opening.kind == "unrolled")
        found = traced.inner if opening.kind == "scores" else traced.through
        if found is None or not found.requires_grad:  # it may lose its way at some points alone
            found = with_gradient_of(0 * flat(points)[:, :1], traced.output)
        return (found if points.requires_grad else found.detach()), traced.output

    def _on(self, model: Model, points: Tensor) -> tuple[Tensor, Tensor]:
        taken = None
        with ExitStack() as stack:
            if not self.faithful:  # without its sigmoid, it must not teach us that it has none
                stack.callback(setattr, model, "readout", model.readout)
                model.readout = replace(model.readout)
            for change in self.changes:
                layer = self._layers[change.layer]
                if change.kind == "logits":
                    taken = stack.enter_context(taking_output(layer))
                else:
                    stack.enter_context(overriding(layer, partial(_changed, change)))
            output = model(points)
        return (as_table(taken(output)) if taken else output), output.detach()


def as_table(logits: Tensor) -> Tensor:
    """A last layer's output, in the shape that we read the model's in."""
    return two_classes(logits) if is_single(logits) else logits


def _changed(change: Change, original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if change.kind == "remove":
        return x
    network = change.network
    if network and any((it.device, it.dtype) != (x.device, x.dtype) for it in network.parameters()):
        network = copy.deepcopy(network).to(x)  # replicas on other GPUs use it at the same time
    return bpda(lambda values: original(values, *args, **kwargs), x, network, change.width)
