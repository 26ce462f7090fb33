"""Holds a program's whole model, as the calls from its inputs to its scores, and replays them.

Most networks are one module. Others go on outside it, as with a product with text embeddings, a
slice of the classes, or the sum of an ensemble. Those further calls are the network's *head*.
`heads` records each call as a `ReplayStep` while the program runs. A `Network` repeats the steps on
other inputs, which lets our probes and attacks query the same model as the program did.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ...core import Model, Readout
from ...core.autocast import Autocast, under_autocast
from ...evaluation.identity import Fingerprint

INPUTS = object()  # Among a step's arguments, this stands for the model's inputs.
ROWS = object()  # This stands for their number.
_LONGEST_INDEX = 8  # A longer list holds either nothing but tensors, or none.


@dataclass(frozen=True, eq=False)
class ReplayStep:
    """Holds one call of a module or a function. An argument may stand for another step's result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_module: bool = False
    is_in_place: bool = False

    def arguments(self) -> Iterator[Any]:
        return flattened([*self.args, *self.kwargs.values()])

    def history(self) -> list["ReplayStep"]:
        """Return the steps that this one needs, in the order of their calls, and then itself."""
        steps: dict[ReplayStep, None] = {}

        def visit(step: ReplayStep) -> None:
            for argument in step.arguments():
                if isinstance(argument, ReplayStep) and argument not in steps:
                    visit(argument)
            steps[step] = None

        visit(self)
        return list(steps)


def flattened(values: Any) -> Iterator[Any]:
    """Yield the values, with the items of a list or tuple in its place."""
    for value in values:
        if _may_hold_tensors(value):
            yield from value
        else:
            yield value


def substituted(value: Any, substitute: Callable[[Any], Any]) -> Any:
    """Apply `substitute` to an argument, or to each item if it is a list or tuple."""
    if _may_hold_tensors(value):
        return type(value)(substitute(item) for item in value)
    return substitute(value)


def _may_hold_tensors(value: Any) -> bool:
    if type(value) not in (list, tuple):
        return False
    return len(value) <= _LONGEST_INDEX or isinstance(value[0], Tensor | ReplayStep)


class _HeadName:
    """Gives a head a name, since a model's identity is read off the names of its callables."""

    __slots__ = ("__name__",)

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class Network:
    """Replays its `steps` in order, under the `autocast` settings that the program had.

    `readout` turns the last step's output into class scores.
    """

    steps: list[ReplayStep]
    autocast: Autocast
    readout: Readout = field(default_factory=Readout)

    @cached_property
    def parts(self) -> tuple[Callable[..., Any], ...]:
        """These are the modules, which have the weights."""
        return tuple(step.function for step in self.steps if step.is_module)

    @cached_property
    def head(self) -> str:
        """This is a digest of the tensors and the slices in the head, or "" if it has none.

        Its plain numbers are left out, since a temperature changes no prediction.
        """
        arguments: list[Any] = []
        for step in self.steps:
            if not step.is_module:
                arguments += step.arguments()
        tensors = [item.float() for item in arguments if isinstance(item, Tensor) and item.ndim]
        slices = [item for item in arguments if type(item) is slice and item != slice(None)]
        if not tensors and not slices:
            return ""
        values = Fingerprint.of(tensors).sketch.half().numpy().tobytes()
        return hashlib.sha256(values + repr(slices).encode()).hexdigest()[:8]

    @property
    def source(self) -> tuple[Any, ...]:
        """These callables tell this model from another."""
        if not self.head:
            return self.parts
        return (*self.parts, _HeadName(self.head))

    def model(self) -> Model:
        """Return the network as a `Model`, which our own code can query."""
        return Model(self, self.source, readout=replace(self.readout))

    def further_inputs(self, rows: int) -> dict[int | str, Tensor]:
        """Return the first module's other arguments that have so many rows, by position or name."""
        first = self.steps[0]
        arguments: dict[Any, Any] = dict(enumerate(first.args)) | first.kwargs
        return {
            key: value.detach()
            for key, value in arguments.items()
            if isinstance(value, Tensor) and value.shape[:1] == (rows,)
        }

    def __call__(self, points: Tensor, further: Mapping[int | str, Tensor] | None = None) -> Any:
        """Replay the steps on these points, and on other values for the `further_inputs`."""
        results: dict[ReplayStep, Any] = {}

        def value_of(argument: Any) -> Any:
            if argument is INPUTS:
                return points
            if argument is ROWS:
                return len(points)
            return results[argument] if isinstance(argument, ReplayStep) else argument

        with under_autocast(self.autocast):
            for step in self.steps:
                given: dict[Any, Any] = dict(enumerate(step.args)) | step.kwargs
                if further and step is self.steps[0]:  # Lengths, say, stay on the host.
                    given |= {key: value.to(given[key].device) for key, value in further.items()}
                kwargs = {key: substituted(value, value_of) for key, value in given.items()}
                args = [kwargs.pop(position) for position in range(len(step.args))]
                if step.is_in_place:
                    args[0] = args[0].clone()
                    step.function(*args, **kwargs)
                    results[step] = args[0]
                else:
                    results[step] = step.function(*args, **kwargs)
        return results[self.steps[-1]]
