"""Shows a thread's PyTorch operations to its observer, between the program's module calls.

The observer is in `queries`, which follows what a program does with its model's scores. To see the
operations takes a `TorchFunctionMode`, which PyTorch calls in the place of each one. Any such mode
slows each operation down and switches some of PyTorch's fast paths off, so ours is `suspended`
inside a module.

The blocks here derive from `restoring`, so that they are undone even if a signal handler's
exception arrives between two of our statements.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ...core.restoring import restoring
from .compiling import is_compiling as is_compiling
from .network import flattened

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""An observer is given an operation and its arguments, runs it, and returns its result."""


class TorchOperation:
    """Describes one call of a PyTorch function, before it runs.

    Its `name` has no underscores at either end. `tensors` are the operands whose values it reads.
    """

    def __init__(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.name = name.strip("_")
        self.is_in_place = name == "__setitem__" or (name[-1:] == "_" and name[0] != "_")
        # The other tensor of `a.view_as(b)` gives only its shape or its type.
        reads_only_first = name.endswith("_as") or name == "to"
        operands = args[:1] if reads_only_first else (*args, *kwargs.values())
        self.tensors = [value for value in flattened(operands) if isinstance(value, Tensor)]

    def argument(self, position: int, *names: str) -> Any:
        """Return the argument at this position or under one of these names, or else None."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    @property
    def is_along_last_axis(self) -> bool:
        """This is true if it works on each row of classes, as `argmax(1)` and `topk(5)` do."""
        position = 2 if self.name == "topk" else 1
        axis = self.argument(position, "dim", "axis")
        if axis is None:
            return self.name not in ("max", "min", "amax", "amin")
        return type(axis) is int and axis in (-1, self.tensors[0].ndim - 1)


class PermanentMode(TorchFunctionMode):
    """No `with` block will pop this mode, so another may be pushed on top of it for good."""


class _Mode(PermanentMode):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return function(*args, **kwargs or {})
        return self._observer(function, args, kwargs or {})


class _Installed:
    """Keeps a mode on its thread's stack, and takes it off when the thread ends.

    A mode that outlives its thread is freed without Python's lock, which crashes.
    """

    def __init__(self, mode: _Mode) -> None:
        self._thread = threading.get_ident()
        torch._C._push_on_torch_function_stack(mode)

    def __del__(self) -> None:
        with suppress(Exception):  # Late in the interpreter's shutdown, our globals are gone.
            # A fork frees the other threads' objects.
            if threading.get_ident() == self._thread and _innermost() is not None:
                torch._C._pop_torch_function_stack()


_thread = threading.local()


def observe_for_good(observer: Observer) -> None:
    """Observe this thread from now on, unless it is inside the `with` block of another mode."""
    if not hasattr(_thread, "installed"):
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes = _get_current_function_mode_stack()
        if all(isinstance(mode, PermanentMode) or mode is default_device for mode in modes):
            _thread.installed = _Installed(_Mode(observer))


class observed(restoring):
    """Shows the operations of a block to this observer."""

    def __init__(self, observer: Observer) -> None:
        self._mode = _Mode(observer)

    def __enter__(self) -> None:
        super().__enter__()
        torch._C._push_on_torch_function_stack(self._mode)

    def restore(self) -> None:
        if _innermost() is self._mode:
            torch._C._pop_torch_function_stack()


class suspended(restoring):
    """Takes our mode off for a block."""

    def __enter__(self) -> None:
        self._mode = _innermost()
        super().__enter__()
        if self._mode is not None:
            torch._C._pop_torch_function_stack()

    def restore(self) -> None:
        if self._mode is not None and _innermost() is not self._mode:
            torch._C._push_on_torch_function_stack(self._mode)


def _innermost() -> Any:
    """Return the innermost mode if it is ours, and otherwise None."""
    modes = torch._C._len_torch_function_stack()
    if not modes:
        return None
    mode = torch._C._get_function_stack_at(modes - 1)
    return mode if type(mode) is _Mode else None
