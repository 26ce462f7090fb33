"""Names the obstacles on the path of a pass.

As in PyTorch, an obstacle counts only if the outputs depend on it: if a backward pass has to step
in there, if it is a hard decision on class scores, or if the gradient ends there for good.
"""

import math
from collections.abc import Sequence

import torch

from ...obstacle import Obstacle
from ...tensors import CPU, as_tensor
from ..backend import Array
from .backward import BackwardPass
from .escapes import Escapes
from .path import Link, Path
from .stacks import obstacle_at


class Locator(BackwardPass):
    """A backward pass that notes its obstacles."""

    def __init__(self, path: Path, escapes: Escapes) -> None:
        super().__init__(path)
        self._escapes = escapes
        self._reached = set(map(id, path.outputs))
        self._found: list[tuple[float, Obstacle | None]] = []  # Each has its position on the tape.
        self._dead_ends: list[Link] = []

    def obstacles(self, custom_backwards: list[tuple[Obstacle, list[Array]]]) -> list[Obstacle]:
        """Return the custom backward functions that matter, and then the other obstacles."""
        path = self.path
        generator = torch.Generator(CPU).manual_seed(0)
        weights = []
        for output in path.outputs:
            drawn = torch.randn(tuple(output.shape), generator=generator, device=CPU)
            weights.append(path.arrays.gradient_for(output, drawn))
        if all(gradient is None for gradient in self.run(path.outputs, weights)):
            self._note_where_the_gradient_ends()
        first_on_line: dict[tuple[str, int], Obstacle] = {}
        for _, obstacle in sorted(self._found, key=lambda found: found[0]):
            if obstacle:
                first_on_line.setdefault((obstacle.file, obstacle.line), obstacle)
        customs = [
            obstacle
            for obstacle, arrays in custom_backwards
            if not self._reached.isdisjoint(map(id, arrays))
        ]
        return [*dict.fromkeys(customs), *first_on_line.values()]

    def through(self, link: Link, of_outputs: list[Array | None]) -> Sequence[Array | None]:
        gradients = super().through(link, of_outputs)
        self._reached.update(map(id, link.step.inputs))
        if all(gradient is None for gradient in gradients):
            self._dead_ends.append(link)
        if link.is_detour and as_tensor(of_outputs[0]).any():
            self._note_detour(link)
        for loss in filter(None, map(self.path.loss_behind, link.step.inputs)):
            if self._is_decision(loss):
                self._note(loss)
        return gradients

    def by_stand_in(self, link: Link, of_outputs: list[Array | None]) -> list[Array | None]:
        gradients = super().by_stand_in(link, of_outputs)
        # Integers and masks had lost their gradient before, and we name the line where they did.
        takes_floats = all(map(self.path.arrays.is_continuous, link.sources))
        if gradients and takes_floats and as_tensor(of_outputs[0]).any():
            self._note(link)
        return gradients

    def _is_decision(self, loss: Link) -> bool:
        """Return whether the link took a table with as many columns as the function's scores."""
        columns = tuple(self.path.outputs[0].shape[1:2])
        return any(len(table.shape) > 1 and (table.shape[-1],) == columns for table in loss.sources)

    def _note_where_the_gradient_ends(self) -> None:
        losses = [*self._dead_ends, *filter(None, map(self.path.loss_behind, self.path.outputs))]
        for loss in losses:
            self._note(loss)
        if not losses:
            last_escape = self._escapes.before(math.inf)
            self._found.append((math.inf, obstacle_at(last_escape, self.path.arrays.detour)))

    def _note_detour(self, link: Link) -> None:
        if link.loss:
            self._note(link.loss)
        else:
            stack = self._escapes.before(link.position) or link.step.stack
            self._found.append((link.position, obstacle_at(stack, link.step.kind)))

    def _note(self, link: Link) -> None:
        self._found.append((link.position, obstacle_at(link.step.stack, link.step.kind)))
