"""The steps towards a nearer success that need no gradient.

Each works on some `rows` of the problem, one batch at a time, and offers its points to `Nearest`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...core import CPU
from ..problem import Batch
from ..random_search import RandomSearch
from .ball import stretched, with_radii
from .nearest import Nearest

_OTHER_SAMPLES = 16  # that are tried for a row with no success
_STEP_BACK = 1e-3  # of the distance


def try_other_samples(nearest: Nearest, rows: Tensor) -> None:
    """Give the rows that have no success a far one, if another sample's input is one."""
    problem = nearest.problem

    def on_batch(batch: Batch) -> None:
        others = torch.randint(len(problem), (len(batch.rows),), device=CPU)
        inputs = problem.threat.clean[others].to(batch.threat.clean)
        nearest.offer(batch.rows, batch.threat.confine(inputs))

    for _ in range(_OTHER_SAMPLES):
        problem.in_batches(on_batch, nearest.unbroken_among(rows))


def pull_towards_inputs(nearest: Nearest, rows: Tensor, halvings: int) -> None:
    """Bisect on the radius of a ball onto which each known success is projected."""

    def on_batch(batch: Batch) -> None:
        successes = nearest.points[batch.rows].to(batch.threat.clean)
        high = nearest.distances[batch.rows].cpu()
        low = torch.zeros_like(high)
        for _ in range(halvings):
            middle = (low + high) / 2
            is_kept = nearest.offer(batch.rows, with_radii(batch.threat, middle).project(successes))
            low = low.where(is_kept, middle)
            high = middle.where(is_kept, high)

    nearest.problem.in_batches(on_batch, nearest.broken_among(rows))


def step_back_from_boundary(nearest: Nearest, rows: Tensor) -> None:
    """Move each success a little further out, where it stays one.

    A lead in the scores says nothing of the distance to the boundary if the scores jump there.
    """

    def on_batch(batch: Batch) -> None:
        successes = nearest.points[batch.rows].to(batch.threat.clean)
        farther = stretched(batch.threat, successes, 1 + _STEP_BACK)
        nearest.offer(batch.rows, farther, even_if_farther=True)

    nearest.problem.in_batches(on_batch, nearest.broken_among(rows))


def search_within(nearest: Nearest, rows: Tensor, search: RandomSearch, radii: Tensor) -> Tensor:
    """Search from the known successes, and flag the rows that get a nearer one.

    `radii` has a radius for each sample of the problem.
    """

    def on_batch(batch: Batch) -> Tensor:
        ball = with_radii(batch.threat, radii[batch.rows])
        start = ball.project(nearest.points[batch.rows].to(ball.clean))
        points = search.best_from(replace(batch, threat=ball), start)
        return nearest.offer(batch.rows, ball.rounded(points))

    return torch.cat(nearest.problem.in_batches(on_batch, rows))
