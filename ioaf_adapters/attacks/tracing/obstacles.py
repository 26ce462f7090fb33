"""Finds the lines of a model at which its gradient stops, or is replaced."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...core import is_out_of_memory
from ...core.isolation.origins import is_installed, is_plumbing
from ...core.precision import graph_nodes
from .calls import Function, TorchCall
from .rules import CASTS
from .tracer import Tracer, on_our_graph

_CASTS = CASTS.split()
_WORDS = {
    "gt ge lt le greater greater_equal less less_equal eq ne": "comparison",
    " ".join(_CASTS): "cast to integers",
    "numpy array tolist item dlpack": "detour outside PyTorch",
    "backward grad": "inner optimisation",
    "sigmoid tanh": "saturation",
    "floordiv floor_divide div divide remainder mod fmod frac rshift": "rounding",
    "data": ".data",
}
_KINDS = {name: kind for names, kind in _WORDS.items() for name in names.split()}


@dataclass(frozen=True)
class Obstacle:
    """What stops or bends the gradient, such as "no_grad" or "round", and where it is written."""

    kind: str
    file: str
    line: int

    @property
    def replaces_gradient(self) -> bool:
        return self.kind in ("custom backward", "gradient hook")


def obstacles(model: Function, points: Tensor) -> list[Obstacle]:
    """Those between the points (n, ...) and the model's scores, in the order of its pass."""
    with torch.enable_grad():
        return _Locator(points.detach().clone().requires_grad_()).locate(model)


def _here(kind: str) -> Obstacle:
    """The innermost line of the user's own code or, failing that, of an installed model's."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Tracer.run.__code__:
        frames += [frame] * (not is_plumbing(frame.f_globals.get("__name__", "")))
        frame = frame.f_back
    own = [each for each in frames if not is_installed(each.f_code.co_filename)]
    found = next(iter(own or frames), None)
    return Obstacle(kind, *((found.f_code.co_filename, found.f_lineno) if found else ("", 0)))


class _Locator(Tracer):
    """Its pass asks the model for a gradient, as an attack does, and notes where that is lost."""

    def __init__(self, points: Tensor) -> None:
        super().__init__(points)
        self._found: dict[Obstacle, bool] = {}  # with whether the scores depend on it
        self._decisions: dict[int, list[Obstacle]] = {}  # by the width of what was decided on
        self._no_grad: Obstacle | None = None
        self._latest_loss: Obstacle | None = None

    def locate(self, model: Function) -> list[Obstacle]:
        try:
            traced = self.run(model, self.points.clone(), None)
        except Exception as error:  # it refuses an input that needs a gradient
            if is_out_of_memory(error):
                raise
            return [each for each in self._found if each.file]
        for scores in (traced.through, traced.inner):
            with suppress(RuntimeError):
                if scores is not None:
                    weights = torch.randn_like(scores)
                    torch.autograd.grad(scores, self.points, weights, retain_graph=True)
        self._found |= dict.fromkeys(self._decisions.get(traced.output.shape[1], [])[:1], True)
        if traced.through is None and self._latest_loss:
            self._found[self._latest_loss] = True
        found = [each for each, matters in self._found.items() if matters and each.file]
        first_on_line = {(each.file, each.line): each for each in reversed(found)}
        return [
            *_custom_backwards(traced.output),
            *(it for it in found if it in first_on_line.values()),
        ]

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = (call := TorchCall(func, args, kwargs or {})).name
        if name == "set_grad_enabled" and args[0] != torch.is_grad_enabled():
            self._no_grad = None if args[0] else _here("no_grad")
        if name in ("numpy", "array"):
            args = (args[0].detach(), *args[1:])
        had_gradient = any(each.requires_grad and each in self.shadows for each in call.given)
        if had_gradient and name == "register_hook":
            self._found[_here("gradient hook")] = True
        result = super().__torch_function__(func, types, args, kwargs)
        if not (had_gradient and isinstance(result, Tensor) and result in self.shadows):
            return result
        if name in ("detach", "data"):  # a copy has a shadow of its own, which shows if it is used
            with torch.enable_grad():
                shadow, result = self.shadows[result], result.clone()
                self.stand_in(name, result, shadow)
        elif not result.requires_grad and torch.is_inference_mode_enabled():
            self._watch(_here("inference_mode"), result)
        elif not result.requires_grad and self._no_grad:
            self._watch(self._no_grad, result)
        return result

    def lose(self, call: TorchCall, followed: list[Tensor]) -> None:
        super().lose(call, followed)
        obstacle = _here(_KINDS.get(call.name, call.name))
        self._found.setdefault(obstacle, False)
        if call.escapes or not self._latest_loss:
            self._latest_loss = obstacle
        for each in followed:
            if each.ndim > 1:
                self._decisions.setdefault(each.shape[-1], []).append(obstacle)

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        super().stand_in(name, tensor, shadow)
        if name in _CASTS and tensor.is_floating_point():  # back from integers, which loses nothing
            return
        if obstacle := _here(_KINDS.get(name, name)) if name else self._latest_loss:
            self._watch(obstacle, tensor)

    def _watch(self, obstacle: Obstacle, tensor: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            self._found[obstacle] |= gradient is not None and bool(gradient.any())

        self._found.setdefault(obstacle, False)
        with on_our_graph():
            self.shadows.whole(tensor).register_hook(note)


def _custom_backwards(scores: Tensor) -> list[Obstacle]:
    found = {}
    for node in graph_nodes(scores):
        function = getattr(node, "_forward_cls", None)
        if function and not is_plumbing(function.__module__):
            code = getattr(function.backward, "__wrapped__", function.backward).__code__
            found[Obstacle("custom backward", code.co_filename, code.co_firstlineno)] = True
    return list(found)
