"""Finds the hard decisions that a model makes for each sample, and overrules them.

A *decision* turns numbers that depend on the input into one of a few *outcomes* for each sample. A
gate between networks is one, and so is a network's vote (`merits.py` lists the operations). No
gradient shows what the model would do after another outcome. So we force that outcome, let the
model run on, and note how far the decision was from it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.errors import on_our_graph
from .calls import Function, TorchCall
from .lines import Line, running_line
from .merits import ESCAPES, OPERATIONS, Bracket, Merits, merits_of
from .tracer import Trace, Tracer


@dataclass(frozen=True)
class Decision:
    """The `occurrence`-th call of this `operation` on a line, counted from 0 for each sample."""

    line: Line
    operation: str
    occurrence: int
    outcomes: int
    is_choice: bool  # It picks a column of a table, and is no comparison.

    @property
    def is_outside_torch(self) -> bool:
        """Whether we see only the numbers that are handed to the code that decides."""
        return self.operation in ESCAPES


Ruling = Callable[[Decision, Tensor, slice], Tensor | None]
"""`ruling(decision, merits, rows)` returns the outcome for these rows of the batch, shape (rows,).

The model itself would choose the highest of the `merits`, shape (rows, outcomes). It is left to do
so if the ruling returns None.
"""


@dataclass(frozen=True)
class Overruled:
    """The result of one pass. Both dictionaries have their decisions in the order of the pass.

    Attributes:
        trace: The model's scores after the forced outcomes.
        made: The outcome that the model itself chose at each decision, shape (n,).
        shortfalls: For each forced decision, how far the merit of the forced outcome lies below
            the best other one, shape (n,). It is below zero where the model agrees, and has a
            gradient.
    """

    trace: Trace
    made: dict[Decision, Tensor]
    shortfalls: dict[Decision, Tensor]


def overrule(
    model: Function,
    points: Tensor,
    ruling: Ruling,
    brackets: Mapping[Decision, Bracket],
    reject: int | None,
) -> Overruled:
    """Trace a model on these points, with the outcomes that the ruling gives its decisions.

    `brackets` has the thresholds of those that are taken outside PyTorch.
    """
    with torch.no_grad():
        tracer = _Overruler(points, ruling, brackets)
        traced = tracer.run(model, points.detach().clone(), reject)
    return Overruled(traced, _joined(tracer.made, points), _joined(tracer.shortfalls, points))


def _joined(parts: dict[Decision, list[Tensor]], points: Tensor) -> dict[Decision, Tensor]:
    """Join what was decided sample by sample, and drop a decision that some samples never met."""
    joined = {decision: torch.cat(values) for decision, values in parts.items()}
    return {decision: values for decision, values in joined.items() if len(values) == len(points)}


class _Overruler(Tracer):
    """A model may decide for its whole batch at once, or for one sample after the other."""

    def __init__(
        self, points: Tensor, ruling: Ruling, brackets: Mapping[Decision, Bracket]
    ) -> None:
        super().__init__(points)
        self.made: dict[Decision, list[Tensor]] = {}
        self.shortfalls: dict[Decision, list[Tensor]] = {}
        self._ruling = ruling
        self._brackets = brackets
        self._decided_rows: Counter[tuple[Line, str]] = Counter()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        call = TorchCall(func, args, kwargs or {})
        if call.name not in OPERATIONS or call.written is not None:
            return result
        with on_our_graph():
            if any(tensor in self.shadows for tensor in call.given):
                operands = list(map(self._with_gradient, [*args, *call.kwargs.values()]))
                merits = merits_of(call, operands, result, len(self.points))
                if merits and len(merits.values[0]) in (1, len(self.points)):
                    return self._decided(call.name, merits, result)
        return result

    def _with_gradient(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument in self.shadows:
            return self.shadows[argument]
        return argument

    def _decided(self, operation: str, merits: Merits, result: Any) -> Any:
        """Note a call's decisions, and return its result with the outcomes that are forced."""
        line = running_line()
        if not line.file:
            return result
        outcomes = []
        is_overruled = False
        for values in merits.values:
            occurrence, first_row = divmod(self._decided_rows[line, operation], len(self.points))
            self._decided_rows[line, operation] += len(values)
            decision = Decision(line, operation, occurrence, values.shape[1], merits.is_choice)
            bracket = self._brackets.get(decision, (0, 0))
            if merits.needs_bracket:
                values = values - values.new_tensor([0, sum(bracket) / 2])
            outcome = values.argmax(1)
            self.made.setdefault(decision, []).append(outcome)
            forced = self._ruling(decision, values, slice(first_row, first_row + len(values)))
            if forced is not None:
                is_overruled = True
                outcome = forced.to(outcome)
                self.shortfalls.setdefault(decision, []).append(_shortfall(values, outcome))
            outcomes.append(outcome)
        return merits.result_for(torch.stack(outcomes), bracket) if is_overruled else result


def _shortfall(merits: Tensor, outcome: Tensor) -> Tensor:
    column = outcome[:, None]
    return merits.scatter(1, column, -math.inf).amax(1) - merits.gather(1, column)[:, 0]
