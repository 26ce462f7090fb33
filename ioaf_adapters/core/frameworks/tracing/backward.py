"""Walks back along the path of a pass, for a gradient that nothing in the model can cut."""

from collections.abc import Iterator, Sequence

from ...errors import on_our_graph
from ...smooth_gradients import Operation
from ...tensors import as_tensor
from ..backend import Array
from .arrays import pull_back, shadow_of
from .path import Link, Path
from .steps import identity


class BackwardPass:
    """One backward pass. Its subclass `Locator` notes where it has to step in."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._gradients: dict[int, Array] = {}

    def run(self, arrays: list[Array], gradients: list[Array]) -> list[Array | None]:
        """Pull these arrays' gradients back to each input of the pass, or return None for it."""
        self._add(arrays, gradients)
        for link in reversed(self.path.links):
            arrived = [self._gradients.pop(id(array), None) for array in link.step.outputs]
            if any(gradient is not None for gradient in arrived):
                self._add(link.step.inputs, self.through(link, arrived))
        return [self._gradients.get(id(array)) for array in self.path.inputs]

    def _add(self, arrays: list[Array], gradients: Sequence[Array | None]) -> None:
        for array, gradient in zip(arrays, gradients, strict=False):
            if gradient is None or not self.path.has_gradient(array):
                continue
            if id(array) in self._gradients:
                gradient = self.path.arrays.add(self._gradients[id(array)], gradient)
            self._gradients[id(array)] = gradient

    def through(self, link: Link, of_outputs: list[Array | None]) -> Sequence[Array | None]:
        """Return the gradients for the link's inputs, or an empty list if it has none."""
        return self.by_stand_in(link, of_outputs) or self._by_framework(link, of_outputs)

    def by_stand_in(self, link: Link, of_outputs: list[Array | None]) -> list[Array | None]:
        """Return the gradients that the link's stand-in gives, if it needs one for these values."""
        step = link.step
        if not step.stand_in:
            return []
        if step.stand_in.rule is identity:
            return of_outputs
        with on_our_graph():
            real = list(map(as_tensor, step.inputs))
            shadows = [
                shadow_of(values) if is_wanted else values
                for values, is_wanted in zip(real, link.wanted, strict=True)
            ]
            arrange = step.stand_in.arrange
            output = as_tensor(step.outputs[0])
            call = Operation(list(arrange(*shadows)), {}, tuple(arrange(*real)), output)
            smooth = step.stand_in.rule(call)
            if smooth is not None:
                return pull_back(self.path.arrays, smooth, of_outputs[0], step.inputs, shadows)
        return []

    def _by_framework(self, link: Link, of_outputs: list[Array | None]) -> Sequence[Array | None]:
        arrays = self.path.arrays
        step = link.step
        for turned in self._integers_to_turn(link):
            with on_our_graph():
                inputs = [
                    arrays.as_floats(array) if id(array) in turned else array
                    for array in step.inputs
                ]
                wanted = [
                    is_wanted and arrays.takes_gradient(array)
                    for array, is_wanted in zip(inputs, link.wanted, strict=True)
                ]
                if step.gradient:
                    return step.gradient(inputs, wanted, of_outputs)
        return []

    def _integers_to_turn(self, link: Link) -> Iterator[set[int]]:
        """Yield the ids of fewer and fewer of the link's inputs, which we try as floats.

        Arithmetic needs all its operands in one type. A shape or an index must stay an integer.
        """
        integers = [array for array in link.sources if not self.path.arrays.takes_gradient(array)]
        if integers:
            types = [array.dtype for array in integers]
            yield {id(array) for array in link.step.inputs if array.dtype in types}
            yield set(map(id, integers))
        yield set()
