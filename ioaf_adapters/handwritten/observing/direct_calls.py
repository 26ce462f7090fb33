"""Notices a call of `model.forward(x)`, which gets past our hook on `nn.Module.__call__`.

We still see the PyTorch operations inside such a call. So at an operation, `tap` has the nearest
stack frames searched for a `forward` method that PyTorch did not call itself. It then treats that
method's run as one call of the module.
"""

import inspect
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

_SEARCHED_FRAMES = 6  # The method's first operation is no deeper than this.


@dataclass(frozen=True)
class DirectCall:
    """Describes a module's `forward` method that is running in this `frame`."""

    frame: FrameType
    module: nn.Module
    args: tuple[Any, ...]


def enclosing_call(frame: FrameType | None) -> DirectCall | None:
    """Return the outermost direct call around the frame, if it has one batch and no labels."""
    call = None
    for _ in range(_SEARCHED_FRAMES):
        if frame is None:
            break
        caller = frame.f_back
        if frame.f_code.co_name == "forward" and caller and caller.f_code.co_name != "_call_impl":
            call = _call_in(frame) or call
        frame = caller
    return call


def _call_in(frame: FrameType) -> DirectCall | None:
    code = frame.f_code
    if code.co_argcount < 2:
        return None
    variables = frame.f_locals
    module, inputs, *options = map(variables.get, code.co_varnames[: code.co_argcount])
    if not all(option is None or type(option) in (bool, str) for option in options):
        return None
    if not isinstance(module, nn.Module) or not isinstance(inputs, Tensor):
        return None
    is_modules_method = getattr(inspect.unwrap(type(module).forward), "__code__", None) is code
    has_weights = next(module.parameters(), None) is not None
    if not is_modules_method or not has_weights:
        return None
    return DirectCall(frame, module, (inputs, *options))
