"""Runs a model as it is, and repeats each of its operations on the shadows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core import is_out_of_memory
from ..bpda import with_gradient_of
from ..checkpoints import without_checkpoints
from .bridges import Bridges
from .calls import Function, TorchCall, mapped, tensors_in
from .inner_scores import InnerScores
from .rules import RULES, Operation
from .shadows import Shadows, as_float, storage_of


@dataclass(frozen=True)
class Trace:
    """The model's `output`, and scores that have a gradient; all of shape (n, classes).

    `through` has the output's values, and `inner` those of the networks inside. Either is None if
    it does not depend on the input. With `decides`, class scores were turned into a hard decision.
    """

    output: Tensor
    through: Tensor | None
    inner: Tensor | None
    decides: bool


def trace(
    model: Function, points: Tensor, reject: int | None = None, unroll: bool = False
) -> Trace:
    """`model` maps points (n, ...) to scores. With `unroll`, its own gradients have one too."""
    with torch.no_grad():
        return Tracer(points, unroll).run(model, points.detach().clone(), reject)


@contextmanager
def on_our_graph() -> Iterator[None]:
    """A shadow that cannot be had is left out: the model's own pass must not suffer for it."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


class Tracer(TorchFunctionMode):
    def __init__(self, points: Tensor, unroll: bool = False) -> None:
        super().__init__()
        self.points = points if points.requires_grad else points.detach().requires_grad_()
        self.shadows, self._bridges, self._unroll = Shadows(), Bridges(self.points), unroll
        self._inner = InnerScores(self.shadows)
        self._compared: set[Any] = set()  # tensors that the bridges have been asked about
        self._lost_widths: set[int] = set()

    def run(self, model: Function, inputs: Tensor, reject: int | None) -> Trace:
        self.shadows[inputs] = self.points
        self._inner.exclude(inputs)
        scripted = partial(self._after_layer, threading.get_ident())
        hook = nn.modules.module.register_module_forward_hook(scripted)
        with hook, without_checkpoints(), self:
            output = model(inputs)
        through = inner = None
        with on_our_graph():
            self._bridge(output)
            if output in self.shadows:
                through = self.shadows[output]
            inner = self._inner.of(output, reject)
        return Trace(output, through, inner, output.shape[1] in self._lost_widths)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        followed, before, drawn = list[Tensor](), None, None
        with on_our_graph():
            for each in call.given if self._bridges and call.computes else ():
                self._bridge(each)
            followed = [each for each in call.given if call.computes and each in self.shadows]
            if followed and call.written is not None:
                before = self._argument(call.written)
                before = before if before.requires_grad else as_float(before)
            if followed and call.draws:  # the shadow goes first, so that both get the same draws
                with torch.random.fork_rng([it.device for it in followed[:1] if it.is_cuda]):
                    drawn = self._repeat(call, before)
        result = func(*args, **call.kwargs)
        if followed:
            with on_our_graph():
                self._follow(call, result, followed, before, drawn)
        return result

    def _after_layer(self, thread: int, layer: nn.Module, args: Any, result: Any) -> None:
        """TorchScript hides its operations, so a scripted module counts as one."""
        if isinstance(layer, torch.jit.ScriptModule) and threading.get_ident() == thread:
            with torch._C.DisableTorchFunction(), on_our_graph():
                call = TorchCall(layer.forward, args, {})
                for each in call.given:
                    self._bridge(each)
                if followed := [each for each in call.given if each in self.shadows]:
                    self._follow(call, result, followed, None, None)

    def lose(self, call: TorchCall, followed: list[Tensor]) -> None:
        """The call passes no gradient to these tensors."""
        for each in followed:
            self._bridges.add(self.shadows.whole(each))
            self._bridges.add(self.shadows[each])
            self._lost_widths.update(each.shape[-1:] if each.ndim > 1 else ())

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        """The tensor's gradient comes from the rule of this name, or else from a bridge."""
        self.shadows[tensor] = with_gradient_of(shadow.expand(tensor.shape), as_float(tensor))

    def _follow(
        self,
        call: TorchCall,
        result: Any,
        followed: list[Tensor],
        before: Tensor | None,
        drawn: list[Tensor] | None,
    ) -> None:
        """`before` is the shadow that a tensor had before it was written to."""
        made = list(tensors_in(result)) if call.written is None else [call.written]
        is_view = call.written is None and all(each in self.shadows for each in made)
        self._inner.follow(call.given, [])
        if call.escapes and not (call.name == "grad" and self._unroll):
            self.lose(call, followed)
        elif not is_view:
            if not self._stands_in(call, made[0], followed, before):
                self._adopt(call, made, drawn or self._repeat(call, before), followed)
            self._inner.follow(call.given, made)

    def _stands_in(
        self, call: TorchCall, output: Tensor, followed: list[Tensor], before: Tensor | None
    ) -> bool:
        if call.name in RULES:
            with on_our_graph():
                ours = partial(self._argument, written=call.written, before=before)
                args, kwargs = mapped(ours, list(call.args)), mapped(ours, call.kwargs)
                smooth = RULES[call.name](Operation(args, kwargs, call.args, output))
                if smooth is not None and smooth.requires_grad:
                    self.stand_in(call.name, output, smooth)
                    return True
        # A copy of the input may be overwritten with what has come back from a detour.
        is_overwritten = call.name in ("copy", "setitem") and len(call.given) > 1 == len(followed)
        if is_overwritten and followed[0] is output and self._bridges and before is not None:
            self.stand_in(None, output, before)
            return True
        return False

    def _adopt(
        self, call: TorchCall, made: list[Tensor], shadows: list[Tensor], followed: list[Tensor]
    ) -> None:
        for place, tensor in enumerate(made):
            shadow = shadows[place] if len(shadows) == len(made) else None
            if shadow is None or not shadow.requires_grad or shadow.shape != tensor.shape:
                self.lose(call, followed)
            elif call.name == "grad":  # whose values differ where the model has detached something
                self.shadows[tensor] = with_gradient_of(shadow, tensor)
            else:
                self.shadows[tensor] = shadow

    def _repeat(self, call: TorchCall, before: Tensor | None) -> list[Tensor]:
        """The call on shadows. If it refuses them for its indices, those stay as they are."""
        kwargs = {key: it for key, it in call.kwargs.items() if key not in ("out", "generator")}
        kwargs |= {"create_graph": True, "retain_graph": True} if call.name == "grad" else {}

        def ours(integers: bool, target: Tensor | None, tensor: Tensor) -> Tensor:
            is_index = not (integers or tensor.is_floating_point() or tensor is call.written)
            return tensor.clone() if is_index else self._argument(tensor, call.written, target)

        for integers in (True, False):
            with on_our_graph():
                each = partial(ours, integers, target := None if before is None else before.clone())
                result = call.function(*mapped(each, call.args), **mapped(each, kwargs))
                return list(tensors_in(target if result is None else result))
        return []

    def _argument(
        self, tensor: Tensor, written: Tensor | None = None, before: Tensor | None = None
    ) -> Tensor:
        if tensor is written and before is not None:
            return before
        if tensor in self.shadows:
            return self.shadows[tensor]
        # The model may write to it before our backward pass.
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def _bridge(self, tensor: Tensor) -> None:
        is_dense = tensor.layout == torch.strided and not tensor.is_complex() and tensor.ndim > 1
        if not is_dense or isinstance(tensor, nn.Parameter) or tensor in self.shadows:
            return
        version = 0 if tensor.is_inference() else tensor._version
        key = storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), version
        if self._bridges and key not in self._compared:
            self._compared.add(key)
            if (anchor := self._bridges.to(as_float(tensor))) is not None:
                self.stand_in(None, tensor, anchor)
                self._inner.exclude(tensor)
