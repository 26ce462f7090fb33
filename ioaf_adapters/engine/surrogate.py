"""The model as the attack sees it: some layers get another backward pass, or are left out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..tracing.anatomy import Anatomy
from .arena import Arena

Kind = Literal["identity", "secant", "conv1", "conv2", "remove", "logits"]
Function = Callable[..., Any]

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
    """`width` is the half-step of a secant, and `network` a learned stand-in."""

    layer: str
    kind: Kind
    width: float = 0.0
    network: nn.Module | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{_WORDS[self.kind]} layer {self.layer!r}"


def layers(anatomy: Anatomy) -> dict[str, nn.Module]:
    """By their names in the model. Those of further modules that a function holds get a number."""
    found: dict[nn.Module, str] = {}
    for root in anatomy.modules:
        if root not in found:
            prefix = f"#{len(found)}" if found else ""
            for name, module in root.named_modules(prefix=prefix):
                found.setdefault(module, name)
    return {name: it for it, name in found.items() if not isinstance(it, torch.jit.ScriptModule)}


@contextmanager
def overriding(layer: nn.Module, around: Function) -> Iterator[None]:
    """Meanwhile the layer's forward pass is `around(original, *args)`."""
    own, original = vars(layer).get("forward"), layer.forward
    vars(layer)["forward"] = lambda *args, **kwargs: around(original, *args, **kwargs)
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if own is not None:
            vars(layer)["forward"] = own


def straight_through(value: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `stand_in`."""
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)


def secant(function: Function, x: Tensor, value: Tensor, width: float) -> Tensor:
    """A linear stand-in for a function that maps each feature, or each pixel, to several."""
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
    def __init__(self, arena: Arena, changes: Sequence[Change] = ()) -> None:
        self.arena, self.changes = arena, tuple(changes)
        self._layers = layers(arena.anatomy) if changes else {}
        for change in changes:
            if change.layer not in self._layers:
                raise ValueError(
                    f"the attack changes the layer {change.layer!r}; this model has none"
                )

    @property
    def faithful(self) -> bool:
        """Whether its forward pass gives the real model's scores too."""
        return all(change.kind != "remove" for change in self.changes)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The scores to take a loss on, and the model's output."""
        taken: list[Tensor] = []
        with ExitStack() as stack:
            for change in self.changes:
                stack.enter_context(overriding(self._layers[change.layer], _around(change, taken)))
            output = self.arena.forward(points)
        return (taken[-1] if taken else output), output.detach()


def _around(change: Change, taken: list[Tensor]) -> Function:
    def around(original: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if change.kind == "remove":
            return x
        if change.kind == "logits":
            taken.append(original(x, *args, **kwargs))
            return taken[-1].detach().clone()

        def real(values: Tensor) -> Tensor:
            return original(values, *args, **kwargs)

        value = real(x.detach().clone())
        if not x.requires_grad:
            return value
        if change.kind == "secant":
            return straight_through(value, secant(real, x, value, change.width))
        return straight_through(value, change.network.to(x)(x) if change.network else x)

    return around
