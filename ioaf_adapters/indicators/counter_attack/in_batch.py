"""The counter-attack's steps on a model whose rows depend on their batch.

An example on such a model proves something only among the points that it was scored with. So after
an attack we put the user's own points back for all samples that we did not break, and score that
batch. What is left are examples that hold when they alone are put into the user's batch.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...attacks import Problem, Surrogate, moves
from ...attacks.surrogates import Landscape
from ...core import Cost, NoGradient, is_broken, per_row

CHECKS = 4  # Each drops the examples that no longer hold, which may loosen others.
_LEAST_STEPS = 5
_MOST_STEPS = 40


class Held(NamedTuple):
    """The user's batch of `points`, with our examples in the rows that `is_example` flags.

    Our examples may mend a sample that the user had broken. For each such sample, one example is
    left out of `counts`, so that its sum is what the batch's accuracy really loses.
    """

    points: Tensor
    predicted: Tensor
    is_example: Tensor
    counts: Tensor


def descend_on_batch(problem: Problem, allowance: Cost) -> Tensor | None:
    """Attack all samples as one batch. Return None if the allowance or a gradient are lacking."""
    steps = min(allowance.queries // len(problem) - 1, allowance.passes - 1, _MOST_STEPS)
    landscape = Landscape(Surrogate(problem), has_gradients=True, temperature=1.0, softens=True)
    if steps >= _LEAST_STEPS:
        with suppress(NoGradient):
            return moves.SOFT_CONTINUE.attack(landscape, steps)(problem.batch(problem.all_rows))
    return None


def examples_that_hold(problem: Problem, attacked: Tensor) -> Held:
    """Return those `attacked` points that break their samples among the problem's best points."""
    start = problem.best.points
    was_robust = ~is_broken(problem.best.robust)
    is_example = was_robust
    for _ in range(CHECKS):
        points = attacked.to(start).where(per_row(is_example, start), start)
        verified = problem.verify_feasible(problem.all_rows, points)
        is_robust = ~is_broken(verified.robust)
        if not (is_example & is_robust).any():
            mended = int((is_robust & ~was_robust).sum())
            counts = is_example & (is_example.cumsum(0) > mended)
            return Held(verified.points, verified.predicted, is_example, counts)
        is_example = is_example & ~is_robust
    none = torch.zeros_like(was_robust)
    return Held(start, problem.best.predicted, none, none)
