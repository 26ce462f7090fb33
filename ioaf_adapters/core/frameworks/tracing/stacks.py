"""Tells from an operation's call stack whose line it is, and whether it can be an obstacle."""

import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ...obstacle import Obstacle
from ...origins import is_installed, is_plumbing

# The frameworks build these differentiable functions from comparisons and stopped gradients, as in
# a leaky ReLU or a stable softmax. A pattern is a file, a function, or a name scope in a graph.
_SMOOTH_FUNCTIONS = re.compile(
    r"[/\\](nn|nn_impl|nn_ops|functions|activations|special|indexing|linalg|ad|\w+_grad)\.py:"
    r"|log(sum|add)exp|moments|clip_by_norm|logistic_loss|gelu|nan_to_num|rgb_to_hsv|:take"
    r"|:_interp$|gradient(s|_tape)(_\d+)?/",
    re.IGNORECASE,
)
_STEPS_AMONG_THEM = ("one_hot", "_one_hot", "sigmoid", "tanh")


class Frame(NamedTuple):
    """One call on a stack. The name of a graph's node counts as a `function` with no file."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""The calls that led to an operation, the innermost first."""


def call_model(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Call the function. A `live_stack` ends here."""
    return function(inputs)


def live_stack() -> Stack:
    """Return the calls that the model is in now."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not call_model.__code__:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


@functools.lru_cache(maxsize=4096)
def module_in(file: str) -> str:
    """Return the name of the module that was imported from this file, or "" if none was."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == file:
            return name
    return ""


def is_plumbing_file(file: str) -> bool:
    """Return whether a file is Python's, NumPy's, a framework's or ours."""
    return not file or file.startswith("<frozen ") or is_plumbing(module_in(file))


def is_in_smooth_function(stack: Stack) -> bool:
    """Return whether an operation is part of one of the framework's differentiable functions."""
    for frame in stack:
        if not is_plumbing_file(frame.file):
            break
        is_step = frame.function in _STEPS_AMONG_THEM
        if not is_step and _SMOOTH_FUNCTIONS.search(f"{frame.file}:{frame.function}"):
            return True
    return False


def obstacle_at(stack: Stack, kind: str) -> Obstacle | None:
    """Return an obstacle at the innermost line of the user's, or else of an installed model.

    A model may consist of Keras' own layers alone. We then name the `call` method of the layer.
    """
    of_model = [frame for frame in stack if not is_plumbing_file(frame.file)]
    of_user = [frame for frame in of_model if not is_installed(frame.file)]
    of_layers = [frame for frame in stack if frame.file and frame.function == "call"]
    for frame in of_user + of_model + of_layers:
        return Obstacle(kind, frame.file, frame.line)
    return None
