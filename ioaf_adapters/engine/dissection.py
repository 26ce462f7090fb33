"""Finds the layers of an unknown model that withhold a gradient, and its real logits."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing.threat import flat, precise
from . import geometry
from .arena import Arena
from .surrogate import Change, Function, layers, overriding

_SAMPLES = 8


@dataclass(frozen=True)
class Passage:
    """One layer's first call. `spread` is how far an attack moves its inputs."""

    name: str
    layer: nn.Module
    inputs: Tensor
    output: Tensor
    call: Function
    calls: int
    spread: float

    @property
    def keeps_shape(self) -> bool:
        return self.inputs.shape == self.output.shape

    @property
    def weightless(self) -> bool:
        return next(self.layer.parameters(), None) is None

    @property
    def expands(self) -> bool:
        """Whether it turns each feature, or each pixel of a few channels, into several."""
        given, got = self.inputs.shape, self.output.shape
        by_pixel = len(given) > 2 and given[2:] == got[2:] and given[1] <= 4
        return got[: len(given)] == given or by_pixel


def _record(arena: Arena, points: Tensor) -> tuple[dict[str, Any], Counter[str], Tensor]:
    seen: dict[str, Any] = {}
    calls: Counter[str] = Counter()

    def around(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        first = args[0].clone() if args and isinstance(args[0], Tensor) else None
        output = original(*args, **kwargs)
        fits = first is not None and first.is_floating_point() and first.ndim > 1
        if fits and isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1:
            seen.setdefault(
                name, (first, output.clone(), lambda x: original(x, *args[1:], **kwargs))
            )
        return output

    with ExitStack() as stack:
        for name, layer in layers(arena.anatomy).items():
            stack.enter_context(overriding(layer, partial(around, name)))
        output = arena.forward(points.to(arena.model.device, copy=True))
    return seen, calls, output


def passages(arena: Arena, samples: int = _SAMPLES) -> list[Passage]:
    """In the order in which the layers finish, so each comes after its parts."""
    threat = arena.threat.select(arena.everyone[:samples])
    seen, calls, _ = _record(arena, geometry.random_point(threat))
    clean, named = _record(arena, threat.clean)[0], layers(arena.anatomy)
    found = []
    for name, (inputs, output, call) in seen.items():
        before = clean.get(name, [inputs])[0]
        spread = float((inputs - before).abs().max()) if before.shape == inputs.shape else 0
        found.append(Passage(name, named[name], inputs, output, call, calls[name], spread))
    return found


def withholds_gradient(passage: Passage) -> bool:
    try:
        with torch.enable_grad():
            leaf = passage.inputs.clone().requires_grad_()
            output = passage.call(leaf.clone())
            (gradient,) = torch.autograd.grad(output, leaf, torch.randn_like(output))
    except Exception:  # it cuts the graph, or hands the tensor to NumPy or PIL
        return True
    rows = flat(precise(gradient))
    return bool(((rows.abs().amax(1) < 1e-12) | ~rows.isfinite().all(1)).float().mean() > 0.5)


def logits(arena: Arena, found: list[Passage]) -> Change | None:
    """The last layer with weights, if what follows only reshapes its scores."""
    points = arena.threat.clean[:_SAMPLES].to(arena.model.device)
    output = arena.forward(points.clone())
    leaves = [it for it in found if not it.weightless and next(it.layer.children(), None) is None]
    if not leaves or leaves[-1].output.shape != output.shape or leaves[-1].calls != 1:
        return None
    last = leaves[-1]
    # Name a winner there, class by class, and see whether the model follows.
    wanted = (
        torch.arange(len(points), device=points.device) + output.argmax(1) + 1
    ) % output.shape[1]
    planted = (nn.functional.one_hot(wanted, output.shape[1]) * last.output.abs().max()).to(output)
    with overriding(last.layer, lambda *_, **__: planted.clone()):
        result = arena.forward(points.clone())
    follows = torch.equal(result.argmax(1), wanted) and not torch.equal(result, planted)
    return Change(last.name, "logits") if follows else None


def mends(arena: Arena, found: list[Passage], whole_blocks: bool) -> list[Change]:
    """BPDA around each innermost layer that gives no gradient, and the logits before any squash."""
    tail = logits(arena, found)
    end = [it.name for it in found].index(tail.layer) if tail else len(found)
    changes: list[Change] = []
    for passage in found[:end]:
        inner = any(each.layer.startswith(f"{passage.name}.") for each in changes)
        small = passage.weightless or len(list(passage.layer.modules())) <= 3
        usable = passage.name and not inner and (passage.keeps_shape or passage.expands)
        if usable and (small or whole_blocks) and withholds_gradient(passage):
            kind: Any = "identity" if passage.keeps_shape else "secant"
            changes.append(
                Change(passage.name, kind, 0 if passage.keeps_shape else passage.spread or 1e-2)
            )
    return [*changes, *filter(None, [tail])]
