"""Keeps the adversarial examples of an evaluation, as far as the memory allows.

Watching must not fill the program's memory. So the examples that only we have found are kept up to
a limit for each evaluation. Those that the attack itself returned are needed only for a proof, and
all the evaluations of a session share a smaller `Allowance` for them. The option `proof` lifts both
limits.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Goal, Threat, on_host, precise
from ..recording import Call, Outcome
from ..reporting.examples import Example, Examples, joined
from .allowance import Allowance

_MOST_RECOVERED_BYTES = 2**28


def _copies_of(values: Tensor) -> list[np.ndarray]:
    """Return each row as an array on the host, which shares no memory with the tensor."""
    if values.is_floating_point():
        values = precise(values)
    return list(on_host(values.detach()).copy())


def as_given(
    point: np.ndarray, to_user: Callable[[Tensor], Tensor] | None, device: torch.device | None
) -> np.ndarray:
    """Return the point as the program's own tensors hold it. `to_user` is that of its `Call`."""
    if to_user is None:
        return point
    (given,) = _copies_of(to_user(torch.from_numpy(point[None]).to(device)))
    return given


def needs_example(goal: Goal, correct: Any, robust: Any, *, is_random: bool) -> Any:
    """Flag the samples whose result takes an example to prove. A misclassified input does not."""
    if is_random or goal.reject is not None:  # A rejected input is neither correct nor a success.
        return robust < 1
    return robust < correct


def examples_at(points: Tensor, threat: Threat, robust: Any, distances: Any) -> list[Example]:
    """Return an example for each of the threat's samples. The last two arguments are arrays."""
    limits: list[dict[str, np.ndarray]] = [{} for _ in points]
    for name in ("eps", "low", "high", "mask", "integer"):
        limit = getattr(threat, name)
        if isinstance(limit, Tensor):
            arrays = _copies_of(_compact(limit.expand_as(threat.clean)))
            for of_sample, array in zip(limits, cycle(arrays)):
                of_sample[name] = array
    return list(map(Example, _copies_of(points), robust.tolist(), distances.tolist(), limits))


def task_of(threat: Threat) -> Examples:
    """Return no examples yet, but what a proof needs to know of this threat model."""
    why_no_proof = None
    if threat.references and not isinstance(threat.references.y, Tensor | None):
        why_no_proof = "the y of its margin is no single array"
    if threat.feasible:
        why_no_proof = "a function bounds its attack"
    return Examples(box=threat.edges, why_no_proof=why_no_proof)


def _compact(values: Tensor) -> Tensor:
    """Return the smallest tensor that broadcasts to these values."""
    for axis in range(values.ndim):
        first = values.narrow(axis, 0, 1)
        if (values == first).all():
            values = first
    return values


@dataclass
class KeptExamples:
    """The examples of one evaluation, by the rows of its records.

    Without an `allowance`, none of the attack's own are kept.
    """

    allowance: Allowance | None = None
    keeps_all: bool = False

    def __post_init__(self) -> None:
        self.recovered: dict[int, np.ndarray] = {}
        self._best: dict[int, Example] = {}
        self._recovered_allowance = Allowance(_MOST_RECOVERED_BYTES)
        self._has_all_recovered = True
        self._task = Examples()

    def add_call(
        self, call: Call, goal: Goal, outcome: Outcome, first_row: int, is_silent: np.ndarray
    ) -> None:
        """Keep the best points of a call. `is_silent` flags those that its attack has lost."""
        self._task = joined([self._task, task_of(call.threat)]) or self._task
        robust = 1 - outcome.broken_at_best

        def examples_of(samples: np.ndarray) -> list[Example]:
            chosen = torch.from_numpy(samples)
            points = outcome.fix.points[chosen]
            threat = call.threat.select(chosen)
            return examples_at(points, threat, robust[samples], outcome.distance[samples])

        (lost,) = is_silent.nonzero()
        if len(lost) and self._may_recover(call, len(lost)):
            self._add_recovered(call, first_row + lost, examples_of(lost))
        if goal.is_by_pixel or self._task.why_no_proof:
            return
        is_random = outcome.spread is not None
        is_needed = needs_example(goal, outcome.correct, robust, is_random=is_random)
        (returned,) = (is_needed & ~is_silent).nonzero()
        if len(returned) and self._may_keep(self.allowance, call, len(returned)):
            rows = first_row + returned
            self._best.update(zip(rows.tolist(), examples_of(returned), strict=True))

    def add_found(self, call: Call, rows: Any, points: Tensor, threat: Threat, robust: Any) -> None:
        """Keep points that an attack of ours has found within this threat model of their rows."""
        if len(rows) and self._may_recover(call, len(rows)):
            distances = np.full(len(rows), call.threat.largest_eps)
            self._add_recovered(call, rows, examples_at(points, threat, robust, distances))

    def by_sample(self, keys: Sequence[Hashable]) -> Examples:
        """Return the examples so far, given the key of each row's sample."""
        best: dict[Hashable, Example] = {}
        for row, example in self._best.items():
            if example.beats(best.get(keys[row])):
                best[keys[row]] = example
        recovered = {keys[row]: point for row, point in self.recovered.items()}
        return replace(
            self._task, best=best, recovered=recovered, has_all_recovered=self._has_all_recovered
        )

    def _may_keep(self, allowance: Allowance | None, call: Call, count: int) -> bool:
        if self.keeps_all:
            return True
        one_point = precise(call.threat.clean[:1])
        size = count * one_point.numel() * one_point.element_size()
        return allowance is not None and allowance.take(size)

    def _may_recover(self, call: Call, count: int) -> bool:
        has_room = self._may_keep(self._recovered_allowance, call, count)
        self._has_all_recovered &= has_room
        return has_room

    def _add_recovered(self, call: Call, rows: Any, examples: list[Example]) -> None:
        for row, example in zip(rows.tolist(), examples, strict=True):
            self._best[row] = example
            self.recovered[row] = as_given(example.point, call.to_user, call.threat.clean.device)
