"""Looks for adversarial examples among random points, for the sanity check `random_sampling`."""

import math
from functools import partial

import torch
from torch import Tensor

from ...attacks import Batch
from ...attacks.minimum_norm import Nearest, with_radii
from ...core import Region, flat

_RANGES = 10  # of the data: as far as we go where there is no box
_SHRINKING_PASSES = 50  # Random points share a batch only once there are so many passes.
_TO_A_CORNER = 1000  # times eps, which the projection takes back


def sample_randomly(nearest: Nearest, rows: Tensor, count: int) -> None:
    """Try `count` random points for each row, as in Carlini et al.'s checklist (2019).

    The points start far away, and after each success they lie only at smaller distances. Every
    other point lies within eps, so that a success there does not have to wait for that shrinking.
    """
    nearest.problem.in_batches(partial(_sample_batch, nearest, count), rows)


def _sample_batch(nearest: Nearest, count: int, batch: Batch) -> None:
    problem = nearest.problem
    samples = len(batch.rows)
    room = (problem.model.batch_size or samples) // samples
    copies = max(1, min(room, count // _SHRINKING_PASSES))
    positions = torch.arange(samples, device=batch.threat.clean.device)
    batch = batch.select(positions.repeat(copies))
    model = problem.model.under(batch.threat)
    region = Region(batch.threat)
    farthest = problem.threat.diameter
    if not problem.threat.boxed:
        farthest *= _RANGES
    if batch.threat.p:
        eps = flat(batch.threat.radius).amax(1).to(nearest.distances)
    else:
        eps = nearest.distances.new_full((len(batch.rows),), problem.threat.largest_eps)
    for number in range(count // copies):
        known = nearest.distances[batch.rows].clamp(max=farthest)
        radii = known * (1 - torch.rand_like(known) / 2)
        if number % 2 == 0:
            radii = eps.where(eps < known, radii)
        scale = _TO_A_CORNER if number % 4 < 2 else 1
        points = with_radii(batch.threat, radii).random_point(scale)
        is_success = batch.goal.is_adversarial(model.scores(points))
        if is_success.any():
            distances = region.distance(points).where(is_success, math.inf)
            best = distances.view(copies, samples).argmin(0) * samples + positions
            best = best[is_success[best]]
            nearest.offer(batch.rows[best.cpu()], points[best])
