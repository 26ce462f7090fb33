"""Counts the steps that the program's optimisers take on any model.

If an optimiser steps between two calls of an attack, the program may be training on the attack's
results, and we must then not change them. The grouping of calls reads `STEPS.count` to tell. Two
kinds of step are no training, and are not counted: that of an attack which optimises its
perturbation, and that of a model which adapts to its inputs within `forward`.

An optimiser of Keras steps in compiled code, where no hook runs. It counts its own steps, so we
read that count from each such optimiser that `outlook` has met among the program's variables.

This module is loaded before the program has imported PyTorch, so it must not import that itself.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .._interruptions import ignoring

_KERAS_OPTIMISERS = ("BaseOptimizer", "_BaseOptimizer")  # The second is that of Keras 2.
_WRITES_BEFORE_TRAINING = 3  # A weight is initialised, initialised anew and loaded.


def _weights(optimiser: Any) -> list[Any]:
    parameter_class = sys.modules["torch"].nn.Parameter
    groups = vars(optimiser).get("param_groups", ())
    tensors = (tensor for group in groups for tensor in group["params"])
    return [tensor for tensor in tensors if isinstance(tensor, parameter_class)]


def holds_weights(optimiser: Any) -> bool:
    """Return whether it trains a model. An attack's has one perturbation, or plain tensors."""
    if is_keras_optimiser(optimiser):  # It has no variables before its first step.
        return len(vars(optimiser).get("_trainable_variables", ())) != 1
    return len(_weights(optimiser)) > 1


def is_keras_optimiser(value: object) -> bool:
    return any(
        base.__name__ in _KERAS_OPTIMISERS and "keras" in base.__module__
        for base in type(value).__mro__
    )


def is_optimiser_of_weights(value: object) -> bool:
    """Return whether this is an optimiser of PyTorch or of Keras that trains a model."""
    is_of_pytorch = issubclass(type(value), sys.modules["torch"].optim.Optimizer)
    return (is_of_pytorch or is_keras_optimiser(value)) and holds_weights(value)


def _iterations(optimiser: Any) -> int | None:
    """Return a Keras optimiser's count of steps, or None while a graph or JAX's `fit` has it."""
    with ignoring(Exception):
        return int(optimiser._iterations.numpy())
    return None


class Steps:
    """Counts the steps from the first watched call on, until nothing is watched any more."""

    def __init__(self) -> None:
        self.count = 0
        # TensorFlow 1 trains by running an operation. The code that watches its sessions sets this.
        self.is_training_operation: Callable[[object], bool] = lambda _: False
        self._stepped: WeakSet[Any] = WeakSet()
        self._iterations: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # These are Keras'.
        self._waiting: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
        self._hook: Any = None
        self._lock = threading.RLock()

    def listen(self) -> None:
        """Start counting, unless we do so already."""
        from torch.optim.optimizer import register_optimizer_step_post_hook

        with self._lock:
            if self._hook is None:
                self._hook = register_optimizer_step_post_hook(self._after_step)

    def stop(self) -> None:
        """Stop counting, and forget what waits for the next step."""
        with self._lock:
            if self._hook is not None:
                self._hook.remove()
            self._hook = None
            self._waiting.clear()
            self._iterations.clear()

    def follow(self, optimiser: Any) -> None:
        """Count the steps of this optimiser of Keras from now on."""
        with self._lock:
            self._iterations.setdefault(optimiser, _iterations(optimiser) or 0)

    @property
    def follows_keras(self) -> bool:
        """Whether the program holds an optimiser of Keras."""
        return bool(self._iterations)

    def catch_up(self) -> None:
        """Count the steps that the optimisers of Keras have taken since we last looked."""
        with self._lock:
            for optimiser, counted in list(self._iterations.items()):
                iterations = _iterations(optimiser)
                if iterations is not None:
                    self._iterations[optimiser] = iterations
                    if iterations > counted and holds_weights(optimiser):
                        self.note_step(iterations - counted)

    def at_next_step(self, function: Callable[[Any], None], argument: Any) -> None:
        """Call `function(argument)` after the next step, if the argument is still alive then."""
        with self._lock:
            self._waiting[argument] = function

    def has_stepped(self, optimiser: Any) -> bool:
        """Return whether this optimiser has ever stepped.

        One that stepped before we listened has left a state, gradients or many writes.
        """
        if is_keras_optimiser(optimiser):
            return _iterations(optimiser) != 0
        if optimiser in self._stepped or vars(optimiser).get("state"):
            return True
        return any(
            weight.grad is not None or weight._version > _WRITES_BEFORE_TRAINING
            for weight in _weights(optimiser)
        )

    def note_step(self, steps: int = 1) -> None:
        """Count steps of a training, and call the functions that wait for one."""
        with self._lock:
            self.count += steps
            waiting = list(self._waiting.items())
            self._waiting.clear()
        for argument, function in waiting:
            function(argument)

    def _after_step(self, optimiser: Any, *_: Any) -> None:
        is_compiling = getattr(sys.modules["torch"].compiler, "is_compiling", lambda: False)
        if is_compiling() or _is_within_query():
            return
        if optimiser not in self._stepped and not holds_weights(optimiser):
            return
        with self._lock:
            self._stepped.add(optimiser)
        self.note_step()


def _is_within_query() -> bool:
    """Return whether some model's `forward` is running in this thread."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None


STEPS = Steps()
