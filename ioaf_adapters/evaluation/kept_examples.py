"""Keeps the adversarial examples of an evaluation, as far as the memory allows.

Watching must not fill the program's memory. So the examples that only we have found are kept up to
a limit for each evaluation. Those that the attack itself returned are needed only for a proof, and
all the evaluations of a session share a smaller `Allowance` for them. The option `proof` lifts both
limits.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Goal, Threat, on_host, precise
from ..core.sample_identity import varies_by_sample
from ..recording import Call, Outcome
from ..reporting.examples import VARYING_LIMITS, Example, Examples
from .allowance import Allowance

_MOST_RECOVERED_BYTES = 2**28


def copies_of(points: Tensor) -> list[np.ndarray]:
    """Return each point as an array on the host, which shares no memory with the tensor."""
    return list(on_host(precise(points.detach())).copy())


def needs_example(goal: Goal, correct: Any, robust: Any, *, is_random: bool) -> Any:
    """Flag the samples whose result takes an example to prove. A misclassified input does not."""
    if is_random or goal.reject is not None:  # A rejected input is neither correct nor a success.
        return robust < 1
    return robust < correct


def task_of(threat: Threat) -> Examples:
    """Return no examples yet, but what a proof needs to know of this threat model."""
    if threat.references and not isinstance(threat.references.y, Tensor | None):
        return Examples(why_no_proof="the y of its margin is no single array")
    if threat.feasible:
        return Examples(why_no_proof="a function bounds its attack")
    if threat.plain_bounds is not None or threat.is_manipulated:
        return Examples()
    limits: dict[str, Any] = {}
    for name in ("eps", "low", "high", "mask", "integer"):
        limit = getattr(threat, name)
        if isinstance(limit, Tensor):
            limit = limit.expand_as(threat.clean)
            if varies_by_sample(limit):
                return Examples(why_no_proof=VARYING_LIMITS)
            limits[name] = _compact(limit[0]).double().nan_to_num().tolist()
        elif limit is not None and math.isfinite(limit):
            limits[name] = float(limit)
    return Examples(limits=limits)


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
        self._task: Examples | None = None

    def add_call(
        self, call: Call, goal: Goal, outcome: Outcome, first_row: int, is_silent: np.ndarray
    ) -> None:
        """Keep the best points of a call. `is_silent` flags those that its attack has lost."""
        task = task_of(call.threat)
        if self._task is None or task.why_no_proof:
            self._task = task
        elif not self._task.why_no_proof and task.limits != self._task.limits:
            self._task = Examples(why_no_proof=VARYING_LIMITS)

        robust = 1 - outcome.broken_at_best
        points = outcome.fix.points
        (lost,) = is_silent.nonzero()
        if len(lost):
            lost_points = points[torch.from_numpy(lost)]
            distances = outcome.distance[lost]
            self.add_recovered(call, first_row + lost, lost_points, robust[lost], distances)
        if goal.is_by_pixel or self._task.why_no_proof:
            return
        is_random = outcome.spread is not None
        is_needed = needs_example(goal, outcome.correct, robust, is_random=is_random)
        (returned,) = (is_needed & ~is_silent).nonzero()
        if len(returned) and self._may_keep(self.allowance, points, len(returned)):
            arrays = copies_of(points[torch.from_numpy(returned)])
            self._add_best(
                first_row + returned, arrays, robust[returned], outcome.distance[returned]
            )

    def add_recovered(
        self, call: Call, rows: Any, points: Tensor, robust: Any, distances: Any = None
    ) -> None:
        """Keep points that the attack did not return. By default they lie at eps."""
        if not len(rows):
            return
        if not self._may_keep(self._recovered_allowance, points, len(rows)):
            self._has_all_recovered = False
            return
        arrays = copies_of(points)
        if distances is None:
            distances = np.full(len(rows), call.threat.largest_eps)
        self._add_best(rows, arrays, robust, distances)
        as_given = call.as_given(points)
        if as_given is not points:
            arrays = copies_of(as_given)
        self.recovered.update(zip(rows.tolist(), arrays, strict=True))

    def by_sample(self, keys: Sequence[Hashable]) -> Examples:
        """Return the examples so far, given the key of each row's sample."""
        best: dict[Hashable, Example] = {}
        for row, example in self._best.items():
            if example.beats(best.get(keys[row])):
                best[keys[row]] = example
        task = self._task or Examples()
        return Examples(
            best=best,
            recovered={keys[row]: point for row, point in self.recovered.items()},
            has_all_recovered=self._has_all_recovered,
            limits=task.limits,
            why_no_proof=task.why_no_proof,
        )

    def _may_keep(self, allowance: Allowance | None, points: Tensor, count: int) -> bool:
        if self.keeps_all:
            return True
        size = count * points.shape[1:].numel() * precise(points[:0]).element_size()
        return allowance is not None and allowance.take(size)

    def _add_best(self, rows: Any, arrays: list[np.ndarray], robust: Any, distances: Any) -> None:
        examples = map(Example, arrays, robust.tolist(), distances.tolist())
        self._best.update(zip(rows.tolist(), examples, strict=True))
