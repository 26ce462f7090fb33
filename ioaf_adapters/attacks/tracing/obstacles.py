"""Finds the lines of a model at which its gradient stops, or is replaced.

A report names these lines as the cause of a failed attack. We run the model once under the tracer,
which keeps a differentiable *shadow* of each tensor that depends on the input. Wherever the model's
own gradient is lost, or the shadow needs a smooth stand-in, we note the line as a suspect.

A suspect counts only if the scores depend on it: if a backward pass through the shadows reaches it,
if it is the first hard decision on class scores, or if the shadows end there for good. Gradient
hooks and custom backward functions always count.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...core import Bridge, Obstacle, is_out_of_memory
from ...core.errors import on_our_graph
from ...core.obstacle import kind_of_operation
from ...core.origins import is_plumbing
from ...core.precision import graph_nodes
from ...core.smooth_gradients import CASTS
from .calls import Function, TorchCall, mapped
from .lines import running_line
from .tracer import Trace, Tracer

_CASTS = CASTS.split()


def obstacles(model: Function, points: Tensor) -> list[Obstacle]:
    """Return the obstacles between the points (n, ...) and the model's scores.

    Custom backward functions come first, and the rest are in the order of the model's pass.
    """
    with torch.enable_grad():
        return _Locator(points.detach().clone().requires_grad_()).locate(model)


def _here(kind: str) -> Obstacle:
    """Return an obstacle at the line that the model is running now."""
    return Obstacle(kind, *running_line())


class _Locator(Tracer):
    """Asks the model for a gradient, as an attack does, and notes where that is lost."""

    def __init__(self, points: Tensor) -> None:
        super().__init__(points)
        self._suspects: dict[Obstacle, bool] = {}  # The flag says that the scores depend on it.
        self._first_decisions: dict[int, Obstacle] = {}  # The key is the width of what was decided.
        self._no_grad: Obstacle | None = None  # This is the line that switched gradients off.
        self._latest_loss: Obstacle | None = None  # A tensor that is anchored is blamed on this.

    def locate(self, model: Function) -> list[Obstacle]:
        try:
            traced = self.run(model, self.points.clone(), None)
        except Exception as error:  # The model refuses an input that needs a gradient.
            if is_out_of_memory(error):
                raise
            return [suspect for suspect in self._suspects if suspect.file]
        self._confirm_suspects(traced)
        first_on_line: dict[tuple[str, int], Obstacle] = {}
        for suspect, matters in self._suspects.items():
            if matters and suspect.file:
                first_on_line.setdefault((suspect.file, suspect.line), suspect)
        return [*_custom_backwards(traced.output), *first_on_line.values()]

    def _confirm_suspects(self, traced: Trace) -> None:
        """Flag the suspects that the scores depend on."""
        for scores in (traced.through, traced.inner):
            if scores is not None:
                with suppress(RuntimeError):  # This pass runs the hooks that `_watch` has set.
                    weights = torch.randn_like(scores)
                    torch.autograd.grad(scores, self.points, weights, retain_graph=True)
        decision = self._first_decisions.get(traced.output.shape[1])
        if decision:
            self._suspects[decision] = True
        if traced.through is None and self._latest_loss:
            self._suspects[self._latest_loss] = True

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = TorchCall(func, args, kwargs or {})
        if call.name == "set_grad_enabled" and args[0] != torch.is_grad_enabled():
            self._no_grad = None if args[0] else _here("no_grad")
        if call.name in ("numpy", "array"):  # These refuse a tensor that needs a gradient.
            args = (args[0].detach(), *args[1:])
        had_gradient = any(given.requires_grad and given in self.shadows for given in call.given)
        if had_gradient and call.name == "register_hook":
            self._suspects[_here("gradient hook")] = True
        result = super().__torch_function__(func, types, args, kwargs)
        if not (had_gradient and isinstance(result, Tensor) and result in self.shadows):
            return result
        if call.name in ("detach", "data"):
            # The result shares its source's shadow. A copy gets its own, which shows if it is used.
            with torch.enable_grad():
                shadow = self.shadows[result]
                result = result.clone()
                self.stand_in(call.name, result, shadow)
        elif not result.requires_grad and torch.is_inference_mode_enabled():
            self._watch(_here("inference_mode"), result)
        elif not result.requires_grad and self._no_grad:
            self._watch(self._no_grad, result)
        return result

    def follow_other_framework(self, function: Bridge, *arguments: Any) -> Any:
        with torch.enable_grad():
            inside = function.obstacles(*mapped(self._shadow_or_copy, arguments))
        self._suspects |= dict.fromkeys(inside, True)
        return super().follow_other_framework(function, *arguments)

    def lose(self, call: TorchCall, followed: list[Tensor]) -> None:
        super().lose(call, followed)
        obstacle = _here(kind_of_operation(call.name))
        self._suspects.setdefault(obstacle, False)
        if call.escapes or not self._latest_loss:
            self._latest_loss = obstacle
        for tensor in followed:
            if tensor.ndim > 1:
                self._first_decisions.setdefault(tensor.shape[-1], obstacle)

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        super().stand_in(name, tensor, shadow)
        if name in _CASTS and tensor.is_floating_point():  # A cast back to floats loses nothing.
            return
        obstacle = _here(kind_of_operation(name)) if name else self._latest_loss
        if obstacle:
            self._watch(obstacle, tensor)

    def _watch(self, obstacle: Obstacle, tensor: Tensor) -> None:
        """Note a suspect, which is confirmed if a gradient reaches this tensor's shadow."""

        def confirm(gradient: Tensor | None) -> None:
            if gradient is not None and gradient.any():
                self._suspects[obstacle] = True

        self._suspects.setdefault(obstacle, False)
        with on_our_graph():
            self.shadows.whole(tensor).register_hook(confirm)


def _custom_backwards(scores: Tensor) -> list[Obstacle]:
    """Return the `backward` methods of the model's own autograd functions behind these scores."""
    backwards = []
    for node in graph_nodes(scores):
        function = getattr(node, "_forward_cls", None)
        if function and not is_plumbing(function.__module__):
            code = getattr(function.backward, "__wrapped__", function.backward).__code__
            backwards.append(Obstacle("custom backward", code.co_filename, code.co_firstlineno))
    return list(dict.fromkeys(backwards))
