"""Notes the operations of one pass that may depend on its inputs."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FrameType

from ...obstacle import Obstacle
from ..backend import Array, FlatFunction, Pullback
from .arrays import Arrays
from .backward import BackwardPass
from .escapes import Escapes
from .locating import Locator
from .path import Path
from .stacks import Stack, call_model, is_plumbing_file, live_stack
from .steps import Step


class Tape(ABC):
    """Follows one pass. A subclass shows the framework's operations to `record`.

    Whether values from outside the framework depend on the inputs is decided after the pass, so the
    tape follows those too. It knows an array by its `id`, and keeps it alive for that reason.
    """

    arrays: Arrays

    def __init__(self, inputs: list[Array]) -> None:
        self.is_locating = False
        self.logits: list[Array] = []  # These went into a softmax.
        self._inputs = inputs
        self._steps: list[Step] = []
        self._followed = {id(array): array for array in inputs}
        self._custom_backwards: list[tuple[Obstacle, list[Array]]] = []

    @abstractmethod
    def recording(self) -> AbstractContextManager[object]:
        """Return a block in which this thread's operations are recorded."""

    @abstractmethod
    def comes_from_outside(self, array: Array) -> bool:
        """Return whether the array may have been made from NumPy's values during this pass."""

    def stack(self) -> Stack:
        """Return the calls that have led to the running operation."""
        return live_stack()

    def on_return(self, frame: FrameType) -> None:  # noqa: B027
        """See a Python function return, while we locate obstacles."""

    def follows(self, array: Array) -> bool:
        """Return whether the array may depend on the inputs."""
        if id(array) in self._followed:
            return True
        if self.comes_from_outside(array) and len(array.shape) > 1:
            self._followed[id(array)] = array
            return True
        return False

    def record(self, step: Step) -> None:
        """Note a step, of which the tape follows at least one input."""
        if step.stand_in and not step.stand_in.applies_at(step.stack):
            is_stopped = step.stand_in.kind == "stop_gradient"
            outputs = [] if is_stopped else list(filter(self.arrays.is_continuous, step.outputs))
            step = replace(step, outputs=outputs, stand_in=None)
        self._steps.append(step)
        self._followed.update((id(array), array) for array in step.outputs)

    def record_copies(self, sources: list[Array], copies: list[Array]) -> None:
        """Note that each of these arrays has the values of its source."""
        for source, copy in zip(sources, copies, strict=True):
            if source is not copy and self.follows(source):
                self.record(Step.copy(source, copy))

    def note_custom_backward(self, file: str, line: int, outputs: list[Array]) -> None:
        """Note that the function at this line gives the framework the gradient of these arrays."""
        if not is_plumbing_file(file):
            self._custom_backwards.append((Obstacle("custom backward", file, line), outputs))

    def differentiate(self, function: FlatFunction) -> tuple[list[Array], Pullback]:
        """Call the function, and return its outputs with a backward pass through its obstacles.

        The outputs are followed by any tables that may hold the scores of a network inside it.
        """
        with self.recording():
            outputs = call_model(function, self._inputs)
        path = self._path_to(outputs)
        returned = outputs + path.inner_tables(self.logits)
        return returned, lambda gradients: BackwardPass(path).run(returned, gradients)

    def locate(self, function: FlatFunction) -> list[Obstacle]:
        """Call the function, and return its obstacles, with custom backward functions first."""
        if not self._inputs:
            return []
        self.is_locating = True
        escapes = Escapes(self._steps, self.stack, self.on_return)
        with self.recording(), escapes:
            outputs = call_model(function, self._inputs)
        return Locator(self._path_to(outputs), escapes).obstacles(self._custom_backwards)

    def _path_to(self, outputs: list[Array]) -> Path:
        return Path(self.arrays, self._inputs, self._steps, outputs, self.follows)
