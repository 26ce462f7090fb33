"""Runs a model as it is, and computes a gradient that nothing in the model can cut.

Each tensor that depends on the input has a *shadow*: the same values, on a graph of our own. We say
that such a tensor is *followed*. The `Tracer` sees every PyTorch operation of the model, lets it
run unchanged, and then gives its results their shadows in one of three ways.

1. If `core/smooth_gradients.py` has a stand-in for the operation, the shadow takes its gradient.
2. Otherwise the operation is repeated on the shadows of its arguments.
3. If that gives no gradient, or the values leave PyTorch, the gradient is lost there. A later
   tensor that resembles the lost one takes its gradient: it is *anchored* (`core/anchors.py`).

A function of TensorFlow or JAX is one operation here, and its back end gives it a smooth gradient.

Our surrogates and `mitigations.Differentiable` call `trace`. `obstacles.py` subclasses the tracer.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core import Bridge
from ...core.anchors import Anchors
from ...core.errors import on_our_graph
from ...core.frameworks.bridge import bridged_pass
from ...core.smooth_gradients import RULES, Operation
from ..bpda import with_gradient_of
from ..checkpoints import without_checkpoints
from .calls import Function, TorchCall, mapped, tensors_in
from .inner_scores import InnerScores
from .shadows import Shadows, as_float, storage_of


@dataclass(frozen=True)
class Trace:
    """The result of one pass. Its tensors all have shape (n, classes).

    Attributes:
        output: What the model returned.
        through: The same values with a gradient, or None if none reaches the input.
        inner: The scores of the networks inside the model with a gradient, or None if it has none.
        decides: Whether the model turned class scores into a hard decision, such as a vote.
    """

    output: Tensor
    through: Tensor | None
    inner: Tensor | None
    decides: bool


def trace(
    model: Function, points: Tensor, reject: int | None = None, unroll: bool = False
) -> Trace:
    """Run a model that maps points (n, ...) to scores, and return those with a gradient.

    `reject` is the model's reject class, if it has one. With `unroll`, the gradients that the model
    takes itself are differentiated too.
    """
    with torch.no_grad():
        return Tracer(points, unroll=unroll).run(model, points.detach().clone(), reject)


class Tracer(TorchFunctionMode):
    """Follows one pass of a model. The gradients of all shadows lead back to `points`."""

    def __init__(self, points: Tensor, unroll: bool = False) -> None:
        super().__init__()
        self.points = points if points.requires_grad else points.detach().requires_grad_()
        self.shadows = Shadows()
        self._unroll = unroll
        self._anchors = Anchors(self.points)
        self._inner = InnerScores(self.shadows)
        self._tried_to_anchor: set[Any] = set()
        self._lost_widths: set[int] = set()  # These are the last sizes of tensors that were lost.

    def run(self, model: Function, inputs: Tensor, reject: int | None) -> Trace:
        """Call the model on `inputs`, which are a copy of the points that it may write to."""
        self.shadows[inputs] = self.points
        self._inner.exclude(inputs)
        after_layer = partial(self._follow_scripted_layer, threading.get_ident())
        hook = nn.modules.module.register_module_forward_hook(after_layer)
        with hook, without_checkpoints(), self:
            output = model(inputs)
        through = None
        inner = None
        with on_our_graph():
            self._try_to_anchor(output)
            if output in self.shadows:
                through = self.shadows[output]
            inner = self._inner.of(output, reject)
        return Trace(output, through, inner, decides=output.shape[1] in self._lost_widths)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is bridged_pass:
            return self.follow_other_framework(*args)
        call = TorchCall(func, args, kwargs or {})
        followed: list[Tensor] = []
        before = None  # If the call writes to a tensor, this is the shadow that it had before.
        repeated = None
        with on_our_graph():
            if call.computes:
                followed = self._followed_arguments(call)
            if followed and call.written is not None:
                before = self._shadow_or_copy(call.written)
                if not before.requires_grad:
                    before = as_float(before)
            if followed and call.draws:
                # The shadow goes first and the generator is put back, so both get the same draws.
                gpus = [followed[0].device] if followed[0].is_cuda else []
                with torch.random.fork_rng(gpus):
                    repeated = self._repeat(call, before)
        result = func(*args, **call.kwargs)
        if followed:
            with on_our_graph():
                self._follow(call, result, followed, before, repeated)
        return result

    def follow_other_framework(self, function: Bridge, *arguments: Any) -> Any:
        """Make a pass through TensorFlow or JAX, whose back end has smooth gradients of its own.

        One pass gives both the values and their shadows, so the two share any random draws.
        It also gives the tables that may be the scores of the networks inside.
        """
        with torch.inference_mode(False), torch.enable_grad():
            shadows, tables = function.through_obstacles(*mapped(self._shadow_or_copy, arguments))

        def followed_copy(shadow: Tensor) -> Tensor:
            values = shadow.detach().clone()
            if shadow.requires_grad:
                self.shadows[values] = shadow
            return values

        output = mapped(followed_copy, shadows)
        self._inner.follow(mapped(followed_copy, tables), list(tensors_in(output)))
        self._inner.padded_rows = len(next(tensors_in(arguments)))
        return output

    def _follow_scripted_layer(self, thread: int, layer: nn.Module, args: Any, result: Any) -> None:
        """Follow a scripted module as one operation, since TorchScript hides those inside it."""
        if isinstance(layer, torch.jit.ScriptModule) and threading.get_ident() == thread:
            with torch._C.DisableTorchFunction(), on_our_graph():
                call = TorchCall(layer.forward, args, {})
                followed = self._followed_arguments(call)
                if followed:
                    self._follow(call, result, followed, before=None, repeated=None)

    def _followed_arguments(self, call: TorchCall) -> list[Tensor]:
        """Return the call's tensors that have a shadow, or can get one from an anchor."""
        if self._anchors:
            for tensor in call.given:
                self._try_to_anchor(tensor)
        return [tensor for tensor in call.given if tensor in self.shadows]

    def lose(self, call: TorchCall, followed: list[Tensor]) -> None:
        """Note that the call passes no gradient back to these tensors."""
        for tensor in followed:
            self._anchors.add(self.shadows.whole(tensor))
            self._anchors.add(self.shadows[tensor])
            if tensor.ndim > 1:
                self._lost_widths.add(tensor.shape[-1])

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        """Give the tensor a shadow with its own values and the gradient of `shadow`.

        `name` is that of the rule that the gradient comes from, or None for an anchor.
        """
        self.shadows[tensor] = with_gradient_of(shadow.expand(tensor.shape), as_float(tensor))

    def _follow(
        self,
        call: TorchCall,
        result: Any,
        followed: list[Tensor],
        before: Tensor | None,
        repeated: list[Tensor] | None,
    ) -> None:
        """Give the results of a call their shadows.

        `before` is the earlier shadow of the tensor that the call wrote to. `repeated` holds the
        results on the shadows, if the call has been repeated already.
        """
        made = list(tensors_in(result)) if call.written is None else [call.written]
        is_view = call.written is None and all(tensor in self.shadows for tensor in made)
        self._inner.follow(call.given, [])
        if call.escapes and not (call.name == "grad" and self._unroll):
            self.lose(call, followed)
        elif not is_view:
            if not self._try_stand_in(call, made[0], followed, before):
                self._adopt(call, made, repeated or self._repeat(call, before), followed)
            self._inner.follow(call.given, made)

    def _try_stand_in(
        self, call: TorchCall, output: Tensor, followed: list[Tensor], before: Tensor | None
    ) -> bool:
        """Give the output a stand-in's gradient if the call needs one. Return whether it did."""
        if call.name in RULES:
            with on_our_graph():
                to_shadow = partial(self._shadow_or_copy, written=call.written, before=before)
                args = mapped(to_shadow, list(call.args))
                kwargs = mapped(to_shadow, call.kwargs)
                smooth = RULES[call.name](Operation(args, kwargs, call.args, output))
                if smooth is not None and smooth.requires_grad:
                    self.stand_in(call.name, output, smooth)
                    return True
        # A copy of the input may be overwritten with values that have come back from outside
        # PyTorch. It then keeps the gradient that it had.
        is_assignment = call.name in ("copy", "setitem") and len(call.given) > 1
        only_target_is_followed = len(followed) == 1 and followed[0] is output
        if is_assignment and only_target_is_followed and self._anchors and before is not None:
            self.stand_in(None, output, before)
            return True
        return False

    def _adopt(
        self, call: TorchCall, made: list[Tensor], repeated: list[Tensor], followed: list[Tensor]
    ) -> None:
        """Make the results of the repeated call the shadows of the model's own results."""
        for position, tensor in enumerate(made):
            shadow = None
            if len(repeated) == len(made):
                shadow = repeated[position]
            if shadow is None or not shadow.requires_grad or shadow.shape != tensor.shape:
                self.lose(call, followed)
            elif call.name == "grad":  # Its values differ where the model has detached something.
                self.shadows[tensor] = with_gradient_of(shadow, tensor)
            else:
                self.shadows[tensor] = shadow

    def _repeat(self, call: TorchCall, before: Tensor | None) -> list[Tensor]:
        """Repeat the call on the shadows, and return its results, or nothing if it fails.

        The shadows of integers are floats, which a call refuses as indices. So if it fails, we try
        once more with the model's own integers.
        """
        kwargs = {key: call.kwargs[key] for key in call.kwargs if key not in ("out", "generator")}
        if call.name == "grad":
            kwargs |= {"create_graph": True, "retain_graph": True}

        def to_shadow(tensor: Tensor, *, keep_integers: bool, target: Tensor | None) -> Tensor:
            if keep_integers and not tensor.is_floating_point() and tensor is not call.written:
                return tensor.clone()
            return self._shadow_or_copy(tensor, call.written, target)

        for keep_integers in (False, True):
            with on_our_graph():
                target = None if before is None else before.clone()  # The call writes to this.
                convert = partial(to_shadow, keep_integers=keep_integers, target=target)
                result = call.function(*mapped(convert, call.args), **mapped(convert, kwargs))
                if result is None:
                    result = target
                return list(tensors_in(result))
        return []

    def _shadow_or_copy(
        self, tensor: Tensor, written: Tensor | None = None, before: Tensor | None = None
    ) -> Tensor:
        """Return what takes a tensor's place on our graph. For `written`, that is `before`."""
        if tensor is written and before is not None:
            return before
        if tensor in self.shadows:
            return self.shadows[tensor]
        if isinstance(tensor, nn.Parameter):
            return tensor.detach()
        return tensor.detach().clone()  # The model may write to it before our backward pass.

    def _try_to_anchor(self, tensor: Tensor) -> None:
        """Give a tensor that has no shadow the gradient of a lost one that it resembles."""
        is_dense = tensor.layout == torch.strided and not tensor.is_complex() and tensor.ndim > 1
        if not is_dense or isinstance(tensor, nn.Parameter) or tensor in self.shadows:
            return
        version = 0 if tensor.is_inference() else tensor._version  # This counts writes to it.
        key = storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), version
        if not self._anchors or key in self._tried_to_anchor:
            return
        self._tried_to_anchor.add(key)
        anchor = self._anchors.to(as_float(tensor))
        if anchor is not None:
            self.stand_in(None, tensor, anchor)
            self._inner.exclude(tensor)
