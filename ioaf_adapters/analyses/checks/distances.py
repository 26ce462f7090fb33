"""How far each sample is from its nearest adversarial example, by gradients and by chance."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...attacks import Attack, Batch, Descent, Problem, RandomSearch
from ...attacks.landscape import survey
from ...attacks.rivals import nearest_rivals, rival_count
from ...attacks.soft_relu import FIRM
from ...core import Region, Threat, flat, losses, per_row

_ROUNDS, _STEPS, _QUERIES, _RIVALS = 14, 15, 100, 4
_DRAWS = 2  # of each gradient, on a random model
_HALVINGS = 7  # of the line from the input to a success
_CLOSE_ENOUGH = 0.01  # of the distance
_SURVEYED = 16
_PASSES = 200  # of random points, in which the radius can shrink, before they share a batch
_WINDOW = 0.1
_RANGES = 10  # of the data: as far as we go where there is no box
_TO_A_CORNER = 1000  # times eps, which the projection takes back


@dataclass
class Nearest:
    """The nearest successes so far, and their `distances`, shape (n,): infinite for none."""

    problem: Problem
    points: Tensor
    distances: Tensor

    @classmethod
    def none(cls, problem: Problem) -> "Nearest":
        distances = torch.full_like(problem.wrong, math.inf).where(problem.wrong < 0.5, 0)
        return cls(problem, problem.threat.clean.clone(), distances)

    def offer(self, rows: Tensor, points: Tensor, is_success: Tensor | None = None) -> Tensor:
        """Returns which are successes. Unless that is given, it verifies them."""
        threat = self.problem.threat.select(rows)
        points = threat.rounded(points.detach().to(threat.clean))
        if is_success is None:
            is_success = self.problem.verify(rows, points).robust < 0.5
        distances = Region(threat).distance(points).to(self.distances)
        is_nearer = (is_success.to(distances.device) & (distances < self.distances[rows])).cpu()
        self.points[rows[is_nearer]] = points[is_nearer]
        self.distances[rows[is_nearer]] = distances[is_nearer]
        return is_success.to(distances.device)

    def median_of(self, rows: Tensor) -> float | None:
        median = statistics.median(self.distances[rows].tolist() or [math.inf])
        return median if math.isfinite(median) else None


def _farthest(threat: Threat) -> float:
    return threat.diameter * (1 if threat.boxed else _RANGES)


def _within(batch: Batch, radii: Tensor) -> Batch:
    """With a radius for each row. Those that vary keep their proportions."""
    threat = batch.threat
    radii = per_row(radii.to(threat.clean.device), threat.clean).expand_as(threat.clean)
    if isinstance(threat.eps, Tensor):
        largest = flat(threat.eps.expand_as(threat.clean)).amax(1)
        radii = radii * (threat.eps / per_row(largest, threat.clean)).nan_to_num(1)
    return replace(batch, threat=replace(threat, eps=radii if threat.p else radii.floor()))


def minimise(nearest: Nearest) -> None:
    """Bisect on each sample's radius with short descents, and then try further rivals below it."""
    problem, threat = nearest.problem, nearest.problem.threat
    landscape = survey(problem, False, problem.all_rows[:_SURVEYED], trials=False)
    surrogate, draws = landscape.surrogate, _DRAWS if problem.random else 1
    descent = partial(Descent, surrogate, steps=_STEPS, draws=draws)
    onwards: Attack = descent(losses.logit_margin, start=nearest.points, first=1)
    aimed: list[Attack] = []
    if not landscape.has_gradients:
        onwards = RandomSearch(surrogate, losses.logit_margin, _QUERIES, nearest.points, _WINDOW)
    elif rival_count(surrogate):
        parts = problem.in_batches(partial(nearest_rivals, surrogate), problem.all_rows)
        rivals = torch.cat(parts).T[:_RIVALS]
        aimed = [descent(losses.logit_lead, rivals=each, softness=FIRM) for each in rivals]
    _bisect(nearest, [onwards, *aimed[:1]], is_first=True)
    for each in [*aimed[1:], onwards]:
        _bisect(nearest, [each], is_first=False)
    if threat.p:
        _towards_inputs(nearest)


def _bisect(nearest: Nearest, attacks: list[Attack], is_first: bool) -> None:
    """The radius grows until there is a success. Later runs begin just below the nearest one."""
    problem, threat = nearest.problem, nearest.problem.threat
    failed, farthest = torch.zeros_like(nearest.distances), _farthest(threat)
    for number in range(_ROUNDS):
        known = nearest.distances
        radii = (failed + known) / 2 if number or is_first else (1 - _CLOSE_ENOUGH) * known
        wider = (2 * failed).clamp(min=threat.largest_eps or 1e-3 * farthest, max=farthest)
        radii = radii.where(known.isfinite(), wider * is_first)
        radii = radii if threat.p else radii.floor()
        is_open = (failed < (1 - _CLOSE_ENOUGH) * known) & (radii > failed)
        rows = is_open.nonzero()[:, 0].cpu()
        for attack in attacks:
            if len(rows):
                parts = problem.in_batches(partial(_attempt, attack, radii), rows)
                rows = rows[~nearest.offer(rows, torch.cat(parts)).cpu()]
        failed[rows] = radii[rows]


def _attempt(attack: Attack, radii: Tensor, batch: Batch) -> Tensor:
    return attack(_within(batch, radii[batch.rows]))


def _towards_inputs(nearest: Nearest) -> None:
    rows = ((nearest.distances > 0) & nearest.distances.isfinite()).nonzero()[:, 0].cpu()
    clean, far = nearest.problem.threat.clean[rows], nearest.points[rows]
    low, high = torch.zeros_like(nearest.distances[rows]), torch.ones_like(nearest.distances[rows])
    for _ in range(_HALVINGS if len(rows) else 0):
        middle = (low + high) / 2
        is_success = nearest.offer(rows, clean.lerp(far, per_row(middle, clean).to(clean)))
        low, high = low.where(is_success, middle), middle.where(is_success, high)


def sample_randomly(nearest: Nearest, rows: Tensor, count: int) -> None:
    """Carlini's brute force: from far away, and after each success only at smaller distances.

    Every other point lies within eps, so that a success there is not left to the shrinking.
    """
    problem = nearest.problem
    farthest, eps = _farthest(problem.threat), problem.threat.largest_eps

    def on_batch(batch: Batch) -> None:
        samples = len(batch.rows)
        copies = max(1, min((problem.model.batch_size or samples) // samples, count // _PASSES))
        rows, places = batch.rows, torch.arange(samples, device=batch.threat.clean.device)
        batch = batch.select(places.repeat(copies))
        model, region = problem.model.under(batch.threat), Region(batch.threat)
        own = flat(batch.threat.radius).amax(1) if batch.threat.p else None
        for number in range(count // copies):
            radii = nearest.distances[batch.rows].clamp(max=farthest)
            shrunk = radii * (1 - torch.rand_like(radii) / 2)
            within = torch.full_like(radii, eps) if own is None else own.to(radii)
            radii = shrunk if number % 2 else within.where(within < radii, shrunk)
            points = _within(batch, radii).threat.random_point(
                1 if number % 4 > 1 else _TO_A_CORNER
            )
            if (is_success := batch.goal.is_adversarial(model.scores(points))).any():
                distances = region.distance(points).where(is_success, math.inf)
                best = distances.view(copies, samples).argmin(0) * samples + places
                nearest.offer(rows, points[best], None if problem.random else is_success[best])

    problem.in_batches(on_batch, rows)
