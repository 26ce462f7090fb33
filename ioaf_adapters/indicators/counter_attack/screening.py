"""Finds the survivors that are closest to breaking, where the user's attack has not shown that.

Behind a gate, a vote, a wrong gradient or scores that saturate, the margins that the attack leaves
say little. So each survivor gets a short descent on our surrogate, which also breaks the easy ones.
The rest are ranked by how many steps of eps are still between them and a success, to first order.
"""

import math

import torch
from torch import Tensor

from ...attacks import Attack, Batch, Problem, Surrogate, moves
from ...attacks.active_set import passes_per_step
from ...attacks.shortcut import Shortcut
from ...attacks.surrogates import Landscape, steps_to_boundary
from ...core import CPU

_STEPS = 8
_SCORINGS = 3  # A descent's result is scored for its distance, on the model, and to confirm it.


class Progress:
    """Keeps the point of each of a problem's samples that is the fewest `steps` from a success.

    `problem.best` differs, as it picks points by the model's margin. `steps` has shape (n,), and is
    on the CPU.
    """

    def __init__(self, points: Tensor, steps: Tensor | None = None) -> None:
        self.points = points.clone()
        if steps is None:
            steps = torch.full((len(points),), math.inf, device=CPU)
        self.steps = steps

    def select(self, rows: Tensor) -> "Progress":
        return Progress(self.points[rows], self.steps[rows])

    def note(self, landscape: Landscape, batch: Batch, points: Tensor) -> Tensor:
        """Return the steps of a point for each row of the batch, and keep those that are closer."""
        threat = batch.threat
        surrogate = landscape.surrogate
        if isinstance(surrogate.inline, Shortcut):  # Its boundary is not quite the model's.
            surrogate = Surrogate(surrogate.problem)
        steps = steps_to_boundary(surrogate, batch, threat.inset(points.to(threat.clean)))
        steps = steps.float().cpu()
        closest_last = steps.argsort(descending=True, stable=True)
        closer = closest_last[steps[closest_last] <= self.steps[batch.rows[closest_last]]]
        for position, row in zip(closer.tolist(), batch.rows[closer].tolist(), strict=True):
            self.steps[row] = steps[position]
            self.points[row] = points[position]
        return steps

    def noting(self, attack: Attack, landscape: Landscape) -> Attack:
        """Return the attack, with the points that it ends at noted here."""

        def attack_and_note(batch: Batch) -> Tensor:
            points = attack(batch)
            self.note(landscape, batch, points)
            return points

        return attack_and_note


def queries_per_sample(surrogate: Surrogate) -> int:
    """Return the most queries that `screen` makes for one sample, each in a pass of its own."""
    if surrogate.problem.random:
        return 1
    return math.ceil((_STEPS + 1) * passes_per_step(surrogate)) + _SCORINGS


def screen(landscape: Landscape, problem: Problem) -> Progress:
    """Descend on all of the problem's samples, and return how close that has come to each.

    On a random model, verifying a point costs more than a descent, so we only measure.
    """
    progress = Progress(problem.best.points)
    if problem.random:
        problem.in_batches(
            lambda batch: progress.note(landscape, batch, problem.best.points[batch.rows]),
            problem.all_rows,
        )
    else:
        problem.attack(progress.noting(moves.SCREENING.attack(landscape, _STEPS), landscape))
        progress.steps[problem.best.robust.cpu() == 0] = -math.inf
    return progress
