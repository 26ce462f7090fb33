"""Works out, after a pass, which of its steps lead from the inputs to the outputs.

The path breaks where a step has no gradient, and where values leave for NumPy. It goes on at a
later array that resembles the lost one, as in the tracer for PyTorch. Neither framework shows us
`np.asarray(x)`, so we take an array that no operation has used to have left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...anchors import Anchors
from ...errors import on_our_graph
from ...tensors import as_tensor
from ..backend import Array
from .arrays import Arrays, pull_back, shadow_of
from .steps import Step

_COMPARED_ANCHORS = 4
# An array may leave although it is used too. A whole batch of this many numbers does not resemble
# it by chance: their correlation would have to be nearly five standard deviations.
_CONVINCING_SIZE = 256


@dataclass(eq=False)
class Link:
    """A step on the path.

    Attributes:
        wanted: For each input of the step, whether it has a gradient.
        position: How many steps of the tape came before it.
        is_detour: Whether it joins an array to the one that it resembles.
        loss: For a detour, the link at which the gradient was lost, if we saw that.
    """

    step: Step
    wanted: list[bool]
    position: int
    is_detour: bool = False
    loss: "Link | None" = None

    @property
    def sources(self) -> list[Array]:
        """The inputs that have a gradient."""
        pairs = zip(self.step.inputs, self.wanted, strict=True)
        return [array for array, is_wanted in pairs if is_wanted]


class Path:
    """Holds the `links` in the order of the pass. `follows` is the tape's method."""

    def __init__(
        self,
        arrays: Arrays,
        inputs: list[Array],
        steps: list[Step],
        outputs: list[Array],
        follows: Callable[[Array], bool],
    ) -> None:
        self.arrays = arrays
        self.inputs = inputs
        self.outputs = outputs
        self.links: list[Link] = []
        self._steps = steps
        self._follows = follows
        self._with_gradient = set(map(id, inputs))
        self._used = {id(array) for step in steps for array in step.inputs} | set(map(id, outputs))
        self._lost = [array for array in inputs if id(array) not in self._used]
        self._losses: dict[int, Link] = {}
        self._compared: set[int] = set()
        for position, step in enumerate(steps):
            self._join_detours(step.inputs, position)
            self._add(step, position)
        self._join_detours(outputs, len(steps))

    def has_gradient(self, array: Array) -> bool:
        return id(array) in self._with_gradient

    def loss_behind(self, array: Array) -> Link | None:
        """Return the link at which an array with no gradient lost it, if we saw that."""
        return None if self.has_gradient(array) else self._losses.get(id(array))

    def inner_tables(self, logits: list[Array]) -> list[Array]:
        """Return the arrays that may hold the class scores of a network inside the model.

        Those are the tables that were lost, as in a vote, the `logits` that a softmax took, and
        what the last sigmoid took.
        """
        squashed = [link.step.inputs[0] for link in self.links if link.step.kind == "saturation"]
        tables = {
            id(array): array
            for array in logits + squashed[-1:] + self._lost
            if len(array.shape) == 2 and self.has_gradient(array)
        }
        for array in self.inputs + self.outputs:
            tables.pop(id(array), None)
        return list(filter(self.arrays.is_continuous, tables.values()))

    def _add(self, step: Step, position: int) -> None:
        link = Link(step, list(map(self.has_gradient, step.inputs)), position)
        sources = link.sources
        if not sources:
            loss = next(filter(None, map(self.loss_behind, step.inputs)), None)
            if loss:
                self._losses.update((id(array), loss) for array in step.outputs)
            return
        passes_integers = step.stand_in or not all(map(self.arrays.is_continuous, sources))
        passed = []
        for array in step.outputs:
            is_passed = passes_integers or self.arrays.takes_gradient(array)
            if is_passed and (step.gradient or step.stand_in):
                passed.append(array)
            else:
                self._losses[id(array)] = link
        if passed:
            self.links.append(link)
            self._with_gradient.update(map(id, passed))
            least_axes = 1 if len(step.outputs) == 1 else 2  # BatchNorm also returns statistics.
            unused = [array for array in passed if id(array) not in self._used]
            self._lost += [array for array in unused if len(array.shape) >= least_axes]
        if len(passed) < len(step.outputs):
            self._lost += sources

    def _join_detours(self, operands: list[Array], position: int) -> None:
        """Give each of an operation's operands that has no gradient that of one it resembles."""
        for array in operands:
            if self.has_gradient(array) or id(array) in self._compared or not self._follows(array):
                continue
            self._compared.add(id(array))
            with on_our_graph():
                if not self._join_to_its_source(array, position):
                    self._join_as_batch(array, operands, position)

    def _join_to_its_source(self, array: Array, position: int) -> bool:
        """Try what went into the step that lost this array's gradient. It may be one sample."""
        loss = self.loss_behind(array)
        for source in loss.sources if loss else []:
            if tuple(source.shape) == tuple(array.shape) and math.prod(array.shape) > 1:
                shadow = shadow_of(source)
                smooth = Anchors(shadow.reshape(1, -1)).to(as_tensor(array).reshape(1, -1).float())
                if smooth is not None:
                    self._join(array, smooth.reshape(shadow.shape), [source], [shadow], position)
                    return True
        return False

    def _join_as_batch(self, array: Array, operands: list[Array], position: int) -> None:
        """Try the inputs, the latest arrays that were lost, and the operation's other operands."""
        points = self.inputs[0]
        shape = tuple(array.shape)
        samples = points.shape[0]
        if len(shape) < 2 or (shape[0] % samples and shape[1:] != tuple(points.shape[1:])):
            return
        is_convincing = shape[0] == samples > 1 and math.prod(shape) >= _CONVINCING_SIZE
        if not self._lost and not is_convincing:
            return
        others = [*filter(self.has_gradient, operands), *self._lost][-_COMPARED_ANCHORS:]
        anchors = [points, *(other for other in others if len(other.shape) > 1)]
        shadows = list(map(shadow_of, anchors))
        candidates = Anchors(shadows[0])
        for shadow in shadows[1:]:
            candidates.add(shadow)
        smooth = candidates.to(as_tensor(array).float())
        if smooth is not None:
            self._join(array, smooth, anchors, shadows, position)

    def _join(
        self,
        array: Array,
        smooth: Tensor,
        anchors: list[Array],
        shadows: list[Tensor],
        position: int,
    ) -> None:
        """Give the array the gradient of `smooth`, which comes from the anchors' shadows."""
        arrays = self.arrays

        def gradient(_: object, __: object, of_outputs: list[Array]) -> list[Array | None]:
            return pull_back(arrays, smooth, of_outputs[0], anchors, shadows)

        first_use = self._steps[position].stack if position < len(self._steps) else ()
        step = Step(arrays.detour, anchors, [array], gradient, stack=first_use)
        wanted = [True] * len(anchors)
        loss = self.loss_behind(array)
        self.links.append(Link(step, wanted, position, is_detour=True, loss=loss))
        self._with_gradient.add(id(array))
