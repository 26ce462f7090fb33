"""Runs a model as it is, and repeats each of its operations on the shadows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core import is_out_of_memory
from ..bpda import with_gradient_of
from .bridges import Bridges
from .inner_scores import InnerScores
from .rules import RULES, Operation
from .shadows import Shadows, as_float, storage_of

Function = Callable[..., Any]

ESCAPES = frozenset({"numpy", "array", "tolist", "item", "dlpack", "backward", "grad"})
_AUGMENTED = frozenset(
    f"__i{each}__"
    for each in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
)
_DRAWING = ("dropout", "normal", "uniform", "bernoulli", "gumbel", "rrelu", "attention")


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


def name_of(function: Function) -> str:
    """Without the marks of an operator or of working in place."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(getattr(function, "__self__", None), "__name__", "")
    return name[3:-2] if name in _AUGMENTED else name.strip("_")


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list | dict):
        for each in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(each)


def _mapped(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, dict):
        return {key: _mapped(function, each) for key, each in values.items()}
    if type(values) in (tuple, list):
        return type(values)(_mapped(function, each) for each in values)
    return values


def _written(function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name in _AUGMENTED or name == "__setitem__" or kwargs.get("inplace"):
        return next(tensors_in(args), None)
    return next(tensors_in(kwargs.get("out")), None)


@contextmanager
def _on_our_graph() -> Iterator[None]:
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
        self._points = points if points.requires_grad else points.detach().requires_grad_()
        self.shadows, self._bridges, self._unroll = Shadows(), Bridges(self._points), unroll
        self._inner = InnerScores(self.shadows)
        self._unlike: set[Any] = set()  # tensors that no anchor resembles
        self._lost_widths: set[int] = set()

    def run(self, model: Function, inputs: Tensor, reject: int | None) -> Trace:
        self.shadows[inputs] = self._points
        self._inner.exclude(inputs)
        with self:
            output = model(inputs)
        through = inner = None
        with _on_our_graph():
            self._bridge(output)
            through = self.shadows[output] if output in self.shadows else None
            inner = self._inner.of(output, reject)
        return Trace(output, through, inner, output.shape[1] in self._lost_widths)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        if is_attribute or name.endswith("_like") or name.startswith("new"):
            return func(*args, **kwargs)
        given, followed, written, before = list(tensors_in((args, kwargs))), [], None, None
        with _on_our_graph():
            for each in given if self._bridges else ():
                self._bridge(each)
            followed = [each for each in given if each in self.shadows]
            if followed and (written := _written(func, args, kwargs)) is not None:
                before = self._shadow_or_copy(written)
        if not followed:
            return func(*args, **kwargs)
        early = None
        if any(each in name for each in _DRAWING):  # the shadow is to get the same draws
            devices = [each.device for each in followed[:1] if each.is_cuda]
            with _on_our_graph(), torch.random.fork_rng(devices):
                early = self._repeat(func, args, kwargs | _no_generator(kwargs), written, before)
        result = func(*args, **kwargs)
        made = list(tensors_in(result)) if written is None else [written]
        with _on_our_graph():
            self._inner.follow(given, [])
            is_view = written is None and made and all(each in self.shadows for each in made)
            if name in ESCAPES and not (name == "grad" and self._unroll):
                self.lose(name, followed)
            elif made and not is_view:
                call = func, args, kwargs, written, before
                self._cast_shadows(name, given, followed, made, early, call)
                self._inner.follow(given, made)
        return result

    def lose(self, name: str, followed: list[Tensor]) -> None:
        """The operation of this name passes no gradient to these tensors."""
        for each in followed:
            self._bridges.add(self.shadows.whole(each))
            self._bridges.add(self.shadows[each])
            self._lost_widths.update(each.shape[-1:] if each.ndim > 1 else ())

    def stand_in(self, name: str | None, tensor: Tensor, shadow: Tensor) -> None:
        """The tensor's gradient comes from the rule of this name, or else from a bridge."""
        self.shadows[tensor] = with_gradient_of(shadow.expand(tensor.shape), as_float(tensor))

    def _cast_shadows(
        self,
        name: str,
        given: list[Tensor],
        followed: list[Tensor],
        made: list[Tensor],
        early: list[Tensor] | None,
        call: tuple[Function, Any, dict[str, Any], Tensor | None, Tensor | None],
    ) -> None:
        _, args, kwargs, written, before = call
        if name in RULES:
            with _on_our_graph():
                ours = _mapped(lambda it: self._argument(it, written, before), (list(args), kwargs))
                smooth = RULES[name](Operation(*ours, args, made[0]))
                if smooth is not None and smooth.requires_grad:
                    return self.stand_in(name, made[0], smooth)
        is_overwritten = name in ("copy", "setitem") and len(given) > 1 == len(followed)
        if is_overwritten and followed[0] is written and self._bridges and before is not None:
            return self.stand_in(None, made[0], before)  # by what has come back from a detour
        shadows = early or self._repeat(*call)
        for place, tensor in enumerate(made):
            shadow = shadows[place] if len(shadows) == len(made) else None
            if shadow is None or not shadow.requires_grad or shadow.shape != tensor.shape:
                self.lose(name, followed)
            elif name == "grad":  # whose values differ where the model has detached something
                self.shadows[tensor] = with_gradient_of(shadow, tensor)
            else:
                self.shadows[tensor] = shadow
        return None

    def _repeat(
        self,
        function: Function,
        args: Any,
        kwargs: dict[str, Any],
        written: Tensor | None,
        before: Tensor | None,
    ) -> list[Tensor]:
        """The operation on shadows. If it refuses them for its indices, those stay as they are."""
        kwargs = {key: each for key, each in kwargs.items() if key != "out"} | (
            {"create_graph": True, "retain_graph": True} if name_of(function) == "grad" else {}
        )
        for integers in (True, False):
            target = None if before is None else before.clone()

            def ours(each: Tensor, integers: bool = integers, target: Any = target) -> Tensor:
                is_index = not (integers or each.is_floating_point() or each is written)
                return each.clone() if is_index else self._argument(each, written, target)

            with _on_our_graph():
                result = function(*_mapped(ours, args), **_mapped(ours, kwargs))
                return list(tensors_in(target if result is None else result))
        return []

    def _argument(self, tensor: Tensor, written: Tensor | None, before: Tensor | None) -> Tensor:
        if tensor is written and before is not None:
            return before
        if tensor in self.shadows:
            return self.shadows[tensor]
        # The model may write to it before our backward pass.
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def _shadow_or_copy(self, tensor: Tensor) -> Tensor:
        return self.shadows[tensor] if tensor in self.shadows else as_float(tensor).clone()

    def _bridge(self, tensor: Tensor) -> None:
        if tensor.ndim < 2 or isinstance(tensor, nn.Parameter) or tensor in self.shadows:
            return
        version = 0 if tensor.is_inference() else tensor._version
        key = storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), version
        if self._bridges and key not in self._unlike and not tensor.is_complex():
            self._unlike.add(key)
            if (anchor := self._bridges.to(as_float(tensor))) is not None:
                self.stand_in(None, tensor, anchor)
                self._inner.exclude(tensor)


def _no_generator(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's own generator must not be advanced twice."""
    return {"generator": None} if "generator" in kwargs else {}
