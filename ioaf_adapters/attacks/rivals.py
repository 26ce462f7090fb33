"""Ranks the wrong classes by how near they are to a sample, after Melamed et al.'s MALT (2024).

A "rival" is a wrong class that an attack can aim at, and its "lag" is how far its logit is below
the label's. The nearest rival is the one whose lag is smallest beside what a step of eps would
gain on it. Repair and the minimum distances aim at the nearest rivals first.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..core import input_gradient, losses, row_numbers
from .problem import Batch
from .steps import gain_of_step
from .surrogate import Surrogate

_MOST_RIVALS = 12  # that get a gradient each
# Among more classes, so many random steps estimate every gradient's length at once, to about 12%.
_PROBES = 32
_PROBE_STEP = 0.5  # of eps


def rival_count(surrogate: Surrogate) -> int:
    """Return how many rivals `nearest_rivals` ranks for each sample."""
    problem = surrogate.problem
    return min(problem.goal.rival_count(problem.classes), _MOST_RIVALS)


def ranking_queries(surrogate: Surrogate) -> int:
    """Return the most queries that `nearest_rivals` makes for one sample."""
    count = rival_count(surrogate)
    if count == _MOST_RIVALS:
        count += _PROBES
    return (1 + count) * surrogate.queries


def nearest_rivals(surrogate: Surrogate, batch: Batch, softness: float = 0.0) -> Tensor:
    """Return each sample's rivals, the nearest first, with shape (n, `rival_count`)."""
    goal = batch.goal
    count = rival_count(surrogate)

    def side_by_side(
        work: Callable[[Batch], Tensor], copies: int, rivals: Tensor | None = None
    ) -> Tensor:
        """Return the work's result on so many copies of the batch, with shape (copies, n, ...)."""
        positions = row_numbers(len(batch.rows)).repeat(copies)

        def on_part(part: slice) -> Tensor:
            return work(
                batch.select(positions[part]).towards(None if rivals is None else rivals[part])
            )

        results = surrogate.problem.model.in_batches(on_part, len(positions))
        return torch.cat(results).unflatten(0, (copies, -1))

    def lags_at_random(copies: Batch) -> Tensor:
        return copies.goal.lags(surrogate.on(copies)(copies.threat.random_point(_PROBE_STEP))[0])

    def gain_on(aimed: Batch) -> Tensor:
        gradient = input_gradient(
            lambda points: losses.logit_lead(surrogate.on(aimed)(points, softness)[0], aimed.goal),
            aimed.threat.inset(aimed.threat.clean),
        )
        return gain_of_step(gradient, aimed.threat)

    lags = goal.lags(surrogate.clean_scores(batch))
    rough_distances = lags
    if count == _MOST_RIVALS:
        squares = (side_by_side(lags_at_random, _PROBES) - lags).square().sum(0)
        rough_distances = _steps_to_close(lags, squares.sqrt())
    single_label = replace(goal, labels=goal.classes)
    shortlist = single_label.likeliest_rivals(-rough_distances, count).T
    gains = side_by_side(gain_on, count, rivals=shortlist.T.flatten()).T
    distances = _steps_to_close(lags.gather(1, shortlist), gains)
    return shortlist.gather(1, distances.argsort(dim=1, stable=True))


def _steps_to_close(lags: Tensor, gains: Tensor) -> Tensor:
    """Divide the lags by the gains. Where nothing is gained, the lags alone decide the order."""
    return lags / gains.nan_to_num(0, 0, 0).clamp(min=1e-12)
