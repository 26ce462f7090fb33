"""Defines an operation as the tape holds it, and the stand-in that may replace its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...obstacle import kind_of_operation
from ...smooth_gradients import RULES, Operation, Rule
from ..backend import Array
from .stacks import Stack, is_in_smooth_function

Gradient = Callable[[list[Array], list[bool], list[Array | None]], Sequence[Array | None]]
"""It takes an operation's inputs, a flag for each whose gradient is wanted, and the gradients for
its outputs. It returns the gradients for the inputs. Integers may have been turned into floats."""


def _as_given(*inputs: Tensor) -> Sequence[Tensor]:
    return inputs


@dataclass(frozen=True)
class StandIn:
    """One of the smooth rules of the tracer for PyTorch.

    `kind` is what a report calls the obstacle. `arrange` turns the operation's inputs into the
    arguments that PyTorch's operation would take.
    """

    kind: str
    rule: Rule
    arrange: Callable[..., Sequence[Tensor]] = _as_given

    def applies_at(self, stack: Stack) -> bool:
        """Return whether the operation may be an obstacle where it is written."""
        has_smooth_uses = self.kind in ("comparison", "stop_gradient", "sign", "saturation")
        return not (has_smooth_uses and is_in_smooth_function(stack))


def stand_in_for(name: str, arrange: Callable[..., Sequence[Tensor]] = _as_given) -> StandIn:
    """Return the stand-in for the operation that has this name in PyTorch."""
    return StandIn(kind_of_operation(name), RULES[name], arrange)


def identity(call: Operation) -> Tensor:
    """This rule hands the gradient to the first input as it is."""
    return call.args[0]


STOPPED_GRADIENT = StandIn("stop_gradient", identity)


@dataclass(eq=False)
class Step:
    """One operation, or a compiled run of operations that holds no obstacle.

    Attributes:
        kind: What a report calls the step, if the gradient ends there.
        gradient: The framework's own gradient, or None if it has none.
        stand_in: What we try before that.
        stack: Where the step is written. It may be empty unless the step has a stand-in.
    """

    kind: str
    inputs: list[Array]
    outputs: list[Array]
    gradient: Gradient | None
    stand_in: StandIn | None = None
    stack: Stack = ()

    @staticmethod
    def copy(source: Array, copy: Array) -> "Step":
        """Return the step from an array to another one with the same values."""
        return Step("copy", [source], [copy], lambda inputs, wanted, of_outputs: of_outputs)
