"""Counts the steps that the program's optimisers take on any model."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

_WRITES_BEFORE_TRAINING = 3  # A weight is initialised, initialised anew and loaded.


def _weights(optimiser: Any) -> list[Any]:
    parameter = sys.modules["torch"].nn.Parameter
    groups = vars(optimiser).get("param_groups", ())
    return [held for group in groups for held in group["params"] if isinstance(held, parameter)]


def holds_weights(optimiser: Any) -> bool:
    """An attack's optimiser has the one perturbation, or plain tensors."""
    return len(_weights(optimiser)) > 1


class Steps:
    """Listens from the first watched call on, until nothing is watched any more."""

    def __init__(self) -> None:
        self.count = 0
        self._stepped: WeakSet[Any] = WeakSet()
        self._waiting: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
        self._hook: Any = None
        self._lock = threading.RLock()

    def listen(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        with self._lock:
            if self._hook is None:
                self._hook = register_optimizer_step_post_hook(self._after_step)

    def stop(self) -> None:
        with self._lock:
            if self._hook is not None:
                self._hook.remove()
            self._hook = None
            self._waiting.clear()

    def at_next_step(self, function: Callable[[Any], None], argument: Any) -> None:
        """Call the function once, if its argument is still alive then."""
        with self._lock:
            self._waiting[argument] = function

    def has_stepped(self, optimiser: Any) -> bool:
        """One that stepped before we listened has left a state, gradients or many writes."""
        if optimiser in self._stepped or vars(optimiser).get("state"):
            return True
        return any(
            weight.grad is not None or weight._version > _WRITES_BEFORE_TRAINING
            for weight in _weights(optimiser)
        )

    def _after_step(self, optimiser: Any, *_: Any) -> None:
        is_compiling = getattr(sys.modules["torch"].compiler, "is_compiling", lambda: False)
        if is_compiling() or _is_within_query():
            return
        if optimiser not in self._stepped and not holds_weights(optimiser):
            return
        with self._lock:
            self._stepped.add(optimiser)
            self.count += 1
            waiting = list(self._waiting.items())
            self._waiting.clear()
        for argument, function in waiting:
            function(argument)


def _is_within_query() -> bool:
    """A model that adapts to its inputs steps an optimiser in its `forward`, and is not trained."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None


STEPS = Steps()
