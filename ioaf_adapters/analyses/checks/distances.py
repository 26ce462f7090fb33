"""Finds how far each sample is from its nearest adversarial example, for the sanity checks.

`minimise` bisects on each sample's radius with short attacks on the surrogates that repair would
use. `sample_randomly` does without gradients. Each distance is that of a point which the untouched
model misclassifies, so the true distance can only be smaller.
"""

import math
import statistics
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...attacks import Attack, Batch, Problem, moves
from ...attacks.rivals import nearest_rivals, rival_count
from ...attacks.surrogates import Effort, Landscape, choose_surrogates
from ...core import BestPoints, Region, Threat, flat, is_broken, per_row, row_numbers
from .side_by_side import repeated, runs_per_batch

_SURVEYED_SAMPLES = 16  # on which the surrogates are chosen
_ROUNDS = 14  # of a bisection
_STEPS = 15  # of each descent
_SEARCH_QUERIES = 100  # of each random search, on a model without gradients
_DRAWS = 2  # of each gradient, on a random model
_RIVALS = 4  # wrong classes that are aimed at
_CLOSE_ENOUGH = 0.01  # of the distance
_HALVINGS = 7  # of the line from the input to a success
_RANGES = 10  # of the data: as far as we go where there is no box
_SHRINKING_PASSES = 50  # Random points share a batch only once there are so many passes.
_TO_A_CORNER = 1000  # times eps, which the projection takes back


@dataclass
class Nearest:
    """The nearest successes so far, and their `distances`, which are infinite if there is none."""

    problem: Problem
    points: Tensor
    distances: Tensor

    @classmethod
    def none(cls, problem: Problem) -> "Nearest":
        """Return the state before any attack, in which a misclassified sample has distance 0."""
        is_wrong = is_broken(1 - problem.wrong)
        distances = torch.full_like(problem.wrong, math.inf).masked_fill(is_wrong, 0)
        return cls(problem, problem.threat.clean.clone(), distances)

    def offer(self, rows: Tensor, points: Tensor, is_success: Tensor | None = None) -> Tensor:
        """Keep the successes that are nearer than the known ones, and flag all successes.

        The points are verified on the model, unless `is_success` is already known.
        """
        threat = self.problem.threat.select(rows)
        points = threat.rounded(points.detach().to(threat.clean))
        if is_success is None:
            is_success = is_broken(self.problem.verify(rows, points).robust)
        distances = Region(threat).distance(points).to(self.distances)
        is_success = is_success.to(distances.device)
        is_nearer = (is_success & (distances < self.distances[rows])).cpu()
        self.points[rows[is_nearer]] = points[is_nearer]
        self.distances[rows[is_nearer]] = distances[is_nearer]
        return is_success

    def median_of(self, rows: Tensor) -> float | None:
        """Return the median distance of these rows, or None if it is not finite."""
        median = statistics.median(self.distances[rows].tolist() or [math.inf])
        return median if math.isfinite(median) else None


def minimise(nearest: Nearest) -> None:
    """Bring each sample's nearest success as close to it as our attacks can.

    The surrogates are ranked by a short trial at eps, and another may be better at the radius that
    matters. So each gets a turn. That is cheap, since an attack that finds nothing just below the
    known distance is not run again.
    """
    problem = nearest.problem
    choice = choose_surrogates(problem, problem.all_rows[:_SURVEYED_SAMPLES], Effort.MEDIUM)
    for landscape in choice.landscapes:
        onwards, aimed = _attacks(nearest, landscape)
        is_first = landscape is choice.best
        _bisect(nearest, [onwards, *aimed[:1]], starts_halfway=is_first, may_grow=True)
        for attack in [*aimed[1:], onwards]:
            _bisect(nearest, [attack], starts_halfway=False, may_grow=False)
    if problem.threat.p:
        _pull_towards_inputs(nearest)


def _attacks(nearest: Nearest, landscape: Landscape) -> tuple[Attack, list[Attack]]:
    """Return an attack that goes on from the nearest successes, and those on the near rivals.

    The nearest rival has an attack of its own. The others share one if they fit into a batch.
    """
    problem = nearest.problem
    if not landscape.has_gradients:
        search = moves.MEDIUM_SEARCH.attack(landscape, _SEARCH_QUERIES, best_points=nearest.points)
        return search, []
    draws = _DRAWS if problem.random else 1
    onwards = moves.CONTINUE.attack(landscape, _STEPS, draws=draws, best_points=nearest.points)
    aimed: list[Attack] = []
    if rival_count(landscape.surrogate):
        ranked = problem.in_batches(partial(nearest_rivals, landscape.surrogate), problem.all_rows)
        descent = partial(moves.FIRM_RIVAL.attack, landscape, _STEPS, draws=draws)
        near_rivals = torch.cat(ranked).T[:_RIVALS]
        aimed = [descent(rivals=rivals) for rivals in near_rivals]
        further = near_rivals[1:]
        if 1 < len(further) == runs_per_batch(problem, len(problem), len(further)):
            aimed[1:] = [partial(_best_towards, further, problem, descent())]
    return onwards, aimed


def _best_towards(rivals: Tensor, problem: Problem, attack: Attack, batch: Batch) -> Tensor:
    """Aim the attack at all these rivals, shape (runs, n), and return each sample's best point."""
    runs = repeated(batch, len(rivals)).towards(rivals[:, batch.rows].flatten())
    verified = problem.verify(runs.rows, attack(runs))
    best = BestPoints.none(batch.threat.clean)
    for one_run in row_numbers(len(runs.rows)).split(len(batch.rows)):
        best.offer(verified.select(one_run))
    return best.points


def _bisect(
    nearest: Nearest, attacks: list[Attack], *, starts_halfway: bool, may_grow: bool
) -> None:
    """Bisect between each sample's nearest success and the largest radius at which attacks failed.

    Unless it `starts_halfway`, the first radius is just below the nearest success. If it
    `may_grow`, a sample with no success gets a radius of eps, which doubles until there is one.
    """
    problem = nearest.problem
    threat = problem.threat
    farthest = _farthest(threat)
    first_radius = threat.largest_eps or 1e-3 * farthest
    failed = torch.zeros_like(nearest.distances)
    for number in range(_ROUNDS):
        known = nearest.distances
        just_below = (1 - _CLOSE_ENOUGH) * known
        radii = (failed + known) / 2 if number or starts_halfway else just_below
        if may_grow:
            doubled = (2 * failed).clamp(min=first_radius, max=farthest)
            radii = radii.where(known.isfinite(), doubled)
        else:
            radii = radii.where(known.isfinite(), 0)
        if not threat.p:  # An L0 radius is a count.
            radii = radii.floor()
        is_undecided = (failed < just_below) & (radii > failed)
        rows = is_undecided.nonzero()[:, 0].cpu()
        for attack in attacks:
            if len(rows):
                parts = problem.in_batches(partial(_attack_within, attack, radii), rows)
                is_success = nearest.offer(rows, torch.cat(parts))
                rows = rows[~is_success.cpu()]
        failed[rows] = radii[rows]


def _attack_within(attack: Attack, radii: Tensor, batch: Batch) -> Tensor:
    return attack(with_radii(batch, radii[batch.rows]))


def _farthest(threat: Threat) -> float:
    return threat.diameter if threat.boxed else threat.diameter * _RANGES


def with_radii(batch: Batch, radii: Tensor) -> Batch:
    """Return the batch with a radius for each row. An eps that varies keeps its proportions."""
    threat = batch.threat
    radii = per_row(radii.to(threat.clean.device), threat.clean).expand_as(threat.clean)
    if isinstance(threat.eps, Tensor):
        largest = flat(threat.eps.expand_as(threat.clean)).amax(1)
        radii = radii * (threat.eps / per_row(largest, threat.clean)).nan_to_num(1)
    if not threat.p:
        radii = radii.floor()
    return replace(batch, threat=replace(threat, eps=radii))


def _pull_towards_inputs(nearest: Nearest) -> None:
    """Bisect on the line from each input to its nearest success."""
    rows = ((nearest.distances > 0) & nearest.distances.isfinite()).nonzero()[:, 0].cpu()
    if not len(rows):
        return
    clean = nearest.problem.threat.clean[rows]
    successes = nearest.points[rows]
    low = torch.zeros_like(nearest.distances[rows])
    high = torch.ones_like(low)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_success = nearest.offer(rows, clean.lerp(successes, per_row(middle, clean).to(clean)))
        low = low.where(is_success, middle)
        high = middle.where(is_success, high)


def sample_randomly(nearest: Nearest, rows: Tensor, count: int) -> None:
    """Try `count` random points for each row, as in Carlini et al.'s checklist (2019).

    The points start far away, and after each success they lie only at smaller distances. Every
    other point lies within eps, so that a success there does not have to wait for that shrinking.
    """
    nearest.problem.in_batches(partial(_sample_batch, nearest, count), rows)


def _sample_batch(nearest: Nearest, count: int, batch: Batch) -> None:
    problem = nearest.problem
    rows = batch.rows
    samples = len(rows)
    room = (problem.model.batch_size or samples) // samples
    copies = max(1, min(room, count // _SHRINKING_PASSES))
    positions = torch.arange(samples, device=batch.threat.clean.device)
    batch = batch.select(positions.repeat(copies))
    model = problem.model.under(batch.threat)
    region = Region(batch.threat)
    farthest = _farthest(problem.threat)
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
        points = with_radii(batch, radii).threat.random_point(scale)
        is_success = batch.goal.is_adversarial(model.scores(points))
        if is_success.any():
            distances = region.distance(points).where(is_success, math.inf)
            best = distances.view(copies, samples).argmin(0) * samples + positions
            # On a random model, one pass does not show a success.
            nearest.offer(rows, points[best], None if problem.random else is_success[best])
