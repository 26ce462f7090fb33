"""Differentiates a function of TensorFlow or JAX through its obstacles, and names their lines.

The function runs once, as it is, while a `Tape` notes each operation that may depend on its input.
The backward pass over those `Step`s is ours. It takes the framework's gradient wherever that is of
use, and elsewhere the same smooth stand-in as the tracer for PyTorch. Values that come back from
NumPy take the gradient of those that left, if they resemble them.

Each back end only has to show its operations to the tape, under PyTorch's names.
"""

from .arrays import Arrays
from .stacks import Frame, Stack, is_plumbing_file, live_stack, module_in
from .steps import STOPPED_GRADIENT, StandIn, Step, identity, stand_in_for
from .tape import Tape

__all__ = [
    "STOPPED_GRADIENT",
    "Arrays",
    "Frame",
    "Stack",
    "StandIn",
    "Step",
    "Tape",
    "identity",
    "is_plumbing_file",
    "live_stack",
    "module_in",
    "stand_in_for",
]
