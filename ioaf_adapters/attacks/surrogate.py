"""The model as the attack sees it: some layers get another backward pass, or are left out."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core import ModelState
from .overriding import Function, overriding, taking_output
from .problem import Problem

ChangeKind = Literal["identity", "secant", "conv1", "conv2", "remove", "logits"]

_WORDS = {
    "identity": "BPDA by identity around",
    "secant": "BPDA by finite differences around",
    "conv1": "BPDA by a learned 1x1 convolution around",
    "conv2": "BPDA by a learned two-layer network around",
    "remove": "without",
    "logits": "on the logits of",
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


def bpda(
    layer: Function, x: Tensor, substitute: Function | None = None, width: float | None = None
) -> Tensor:
    """`layer(x)`, with the gradient of secants over `width`, of `substitute` or of the identity."""
    value = torch.as_tensor(layer(x.detach().clone()), device=x.device)
    if not x.requires_grad:
        return value
    stand_in = _secant(layer, x, value, width) if width else substitute(x) if substitute else x
    if stand_in.shape != value.shape:
        shapes = f"shape {tuple(value.shape)} and its substitute {tuple(stand_in.shape)}"
        raise ValueError(f"the layer gives {shapes}: pass substitute= or width=")
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)


def _secant(function: Function, x: Tensor, value: Tensor, width: float) -> Tensor:
    """A linear substitute for a function that maps each feature, or each pixel, to several."""
    still = x.detach()
    if value.shape[: x.ndim] == x.shape:
        slope = (function(still + width) - function(still - width)).detach() / (2 * width)
        return slope * x.reshape(*x.shape, *[1] * (value.ndim - x.ndim))
    parts = []
    for channel in range(x.shape[1]):
        nudge = torch.zeros_like(still)
        nudge[:, channel] = width
        slope = (function(still + nudge) - function(still - nudge)).detach() / (2 * width)
        parts.append(slope * x[:, channel, None])
    return torch.stack(parts).sum(0)


class Surrogate:
    """With `inset`, descents query it just inside the box, where a clamp passes gradients."""

    def __init__(
        self, problem: Problem, changes: Sequence[Change] = (), inset: bool = False
    ) -> None:
        self.problem, self.changes, self.inset = problem, tuple(changes), inset
        self._layers = layers(problem.state) if changes else {}
        for name in {change.layer for change in changes} - self._layers.keys():
            raise ValueError(f"the attack changes the layer {name!r}; this model has none")

    @property
    def faithful(self) -> bool:
        """Whether its forward pass gives the real model's scores too."""
        return all(change.kind != "remove" for change in self.changes)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The scores to take a loss on, and the model's output; both of shape (n, classes)."""
        parts = self.problem.model.in_batches(lambda part: self._on(points[part]), len(points))
        scores, outputs = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (torch.cat(scores), torch.cat(outputs))

    def _on(self, points: Tensor) -> tuple[Tensor, Tensor]:
        taken = None
        with ExitStack() as stack:
            for change in self.changes:
                layer = self._layers[change.layer]
                if change.kind == "logits":
                    taken = stack.enter_context(taking_output(layer))
                else:
                    stack.enter_context(overriding(layer, partial(_changed, change)))
            output = self.problem.model(points)
        return (taken(output) if taken else output), output.detach()


def _changed(change: Change, original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if change.kind == "remove":
        return x
    network = change.network
    if network and any((it.device, it.dtype) != (x.device, x.dtype) for it in network.parameters()):
        network = copy.deepcopy(network).to(x)  # replicas on other GPUs use it at the same time
    return bpda(lambda values: original(values, *args, **kwargs), x, network, change.width)
