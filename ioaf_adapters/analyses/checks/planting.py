"""Plants an adversarial example in one sample's ball, after Zimmermann et al. (2022).

To plant is to fit a `Boundary` on the features of each of the model's heads, which are its last
layers (last_layer.py). The boundary puts one point on the ball's surface in a wrong class, and
keeps the input and many random points inside the ball in the right one. It takes three steps:

1. Choose a direction in feature space. It separates a random point of the surface from the inner
   points. On a random model, it is the direction that the input moves most and the noise least.
2. Choose the planted point: that of the surface which goes furthest in this direction, by an
   estimate from random points. The paper keeps the random point, but on the zoo even five short
   steps of PGD beat that.
3. Put the threshold just below the planted point, and lower it until the whole model agrees.

For the run with the detector inverted, the point comes first: it is one that the real detector
rejects. Nothing here takes a gradient of the model, so it works as well where those are masked.
A list of features or of weights has one tensor for each head.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...attacks import Batch, Problem
from ...attacks.overriding import Function, overriding
from ...core import CPU, Goal, Threat, current_isolation, per_row, precise
from ...core.scores import scores_in
from .last_layer import Boundary, Head, features_at, replaced

T = TypeVar("T")

_INNER = 0.95  # The inner points lie within this share of eps.
# The planted point keeps a share of its lead over the inner points: the first of these at which the
# whole model takes it. Randomness, or a detector that dislikes close calls, needs more than the
# paper's first.
_LEADS = (0.001, 0.1, 0.25, 0.5)
_DRAWS = 64  # A random model scores a point so many times.
_SURE = 0.75  # On this share of them, the planted point must be a success and the input none.
_FIT_STEPS = 30
_RIDGE = 0.1  # This share of the noise's mean variance is added in every direction.


@dataclass(frozen=True)
class Hardness:
    """The numbers of random points that a planting draws. More make the example harder to find.

    None of the `inner` points becomes adversarial. Those on the `surface` choose the planted one.
    """

    inner: int
    surface: int


LADDER = (Hardness(inner=999, surface=1000), Hardness(inner=9999, surface=10_000))
"""The levels of hardness, in the order in which they are tried."""


@dataclass(frozen=True)
class Planted:
    """A `point`, shape (1, ...), that is adversarial for this `row` while it is `in_place`."""

    row: int
    point: Tensor
    heads: Sequence[Head]
    boundaries: Sequence[Boundary]
    inverted: bool

    @contextmanager
    def in_place(self, problem: Problem) -> Iterator[None]:
        """Give the model the planted boundaries for a block, and invert its detector if need be."""
        with ExitStack() as stack:
            replacements = [boundary.scores for boundary in self.boundaries]
            stack.enter_context(replaced(self.heads, replacements))
            if self.inverted and problem.goal.reject is not None:
                inverse = partial(_with_detector_inverted, problem.goal)
                stack.enter_context(overriding(problem.model.source, inverse))
            yield


def can_invert(problem: Problem) -> bool:
    """Return whether the detector is a module's reject class. A function is out of our reach."""
    is_class = problem.goal.reject is not None and not problem.model.readout.detector
    return is_class and isinstance(problem.model.source, nn.Module)


def _with_detector_inverted(goal: Goal, original: Function, x: Tensor, *args: Any) -> Tensor:
    return goal.with_rejection_inverted(scores_in(original(x, *args), len(x)))


def on_surface(threat: Threat, directions: Tensor) -> Tensor:
    """Return the points of the balls' surfaces in these directions. Under Linf they are corners."""
    step = directions.sign() if threat.p == math.inf else threat.unit(directions)
    return threat.rounded(threat.project(threat.clean + threat.radius * step))


def random_surface(threat: Threat) -> Tensor:
    """Return a random point on the surface of each ball."""
    return on_surface(threat, torch.randn_like(precise(threat.clean)))


def random_inner(threat: Threat) -> Tensor:
    """Return a random point inside each ball, at some distance from its surface."""
    return threat.rounded(threat.random_point(_INNER))


def success(problem: Problem, row: int, point: Tensor) -> float:
    """Return the share of passes on which a point, shape (1, ...), is feasible and adversarial."""
    rows = problem.all_rows[row : row + 1].expand(_passes(problem))
    threat = problem.threat.select(rows)
    points = point.to(threat.clean).expand_as(threat.clean)
    return 1 - float(problem.verify_feasible(rows, points, draws=1).robust.mean())


def _passes(problem: Problem) -> int:
    """Return how many times the model scores a point whose class we need to know."""
    return _DRAWS if problem.random else 1


class _Pass(NamedTuple):
    """What the model computes for some points: each head's features, and the final scores."""

    features: list[Tensor]
    scores: Tensor


class Planter:
    """Plants in one `row`. If `inverted`, the planted point is one that the detector rejects."""

    def __init__(
        self, problem: Problem, heads: Sequence[Head], row: int, *, inverted: bool
    ) -> None:
        self._problem = problem
        self._heads = heads
        self._row = row
        self._inverted = inverted
        self._rows = problem.all_rows[row : row + 1]
        self._batch = problem.batch(self._rows)

    def plant(self, hardness: Hardness) -> Planted | None:
        """Return the example, or None if no boundary separates it from the input."""
        at_input = self._pass_at(self._batch.threat.clean)
        inner = at_input.features
        if not self._problem.random:
            inner = _concatenated([inner, self._features_of_draws(random_inner, hardness.inner)])
        point, weights = self._choose_point_and_weights(inner, hardness)
        at_point = self._pass_at(point)
        for lead in _LEADS:
            boundaries = []
            for number, head in enumerate(self._heads):
                boundary = self._boundary(
                    head,
                    weights[number],
                    lead,
                    inner=inner[number],
                    clean=at_input.features[number],
                    planted=at_point.features[number],
                    clean_scores=at_input.scores,
                )
                if boundary is None:
                    return None
                boundaries.append(boundary)
            example = Planted(self._row, point, self._heads, boundaries, self._inverted)
            if self._holds_on_whole_model(example):
                return example
        return None

    def _choose_point_and_weights(
        self, inner: list[Tensor], hardness: Hardness
    ) -> tuple[Tensor, list[Tensor]]:
        if self._inverted:
            point = self._highest_on_surface(self._rejection, hardness.surface)
            return point, self._separating_weights(inner, point)
        if self._problem.random:
            weights = self._steady_weights(hardness.inner)
        else:
            weights = self._separating_weights(inner, random_surface(self._batch.threat))
        point = self._highest_on_surface(partial(_along, weights), hardness.surface)
        return point, weights

    def _separating_weights(self, inner: list[Tensor], point: Tensor) -> list[Tensor]:
        return list(map(_separating_direction, inner, self._pass_at(point).features))

    def _steady_weights(self, count: int) -> list[Tensor]:
        """Return the directions that the input moves most, beside what the model's noise does."""

        def of_batch(batch: Batch) -> list[Tensor]:
            _, forwards, backwards = self._opposite_passes(batch)
            return list(map(torch.sub, forwards.features, backwards.features))

        moves = _concatenated(self._on_copies(of_batch, count // 4))
        draws = self._features_of_draws(lambda threat: threat.clean, count // 2)
        return list(map(_steadiest_direction, moves, draws))

    def _highest_on_surface(self, value: Callable[[_Pass], Tensor], count: int) -> Tensor:
        """Return the point of the surface towards which `value` rises, as so many others show."""

        def of_batch(batch: Batch) -> Tensor:
            directions, forwards, backwards = self._opposite_passes(batch)
            rise = value(forwards) - value(backwards)
            return (per_row(rise, directions) * directions).sum(0, keepdim=True)

        uphill = torch.stack(self._on_copies(of_batch, count // 2)).sum(0).nan_to_num(0, 0, 0)
        if not uphill.any():
            return random_surface(self._batch.threat)
        return on_surface(self._batch.threat, uphill)

    def _rejection(self, computed: _Pass) -> Tensor:
        """Return the lead of the reject class over the best of the others."""
        goal = self._batch.goal
        scores = precise(computed.scores)
        return scores[:, goal.reject] - goal.without_reject(scores).amax(1)

    def _boundary(
        self,
        head: Head,
        weights: Tensor,
        lead: float,
        *,
        inner: Tensor,
        clean: Tensor,
        planted: Tensor,
        clean_scores: Tensor,
    ) -> Boundary | None:
        """Return one head's boundary, or None if the weights do not separate the planted point.

        `inner`, `clean` and `planted` are that head's features. The boundary is scaled so that the
        input leads by the model's usual gap, which may saturate a loss as the real model does.
        """
        at_input = float((clean @ weights).median())
        highest_inner = at_input if self._problem.random else float((inner @ weights).max())
        at_planted = float((planted @ weights).median())
        if not highest_inner < at_planted:
            return None
        threshold = at_planted - lead * (at_planted - highest_inner)
        scale = head.gap / (threshold - at_input)
        goal = self._batch.goal
        label = int(goal.labels)
        rival = int(Goal(goal.labels, reject=goal.reject).likeliest_rivals(clean_scores, 1))
        if goal.targeted:  # The goal's label is then the class to reach.
            clean_class = rival
            planted_class = label
        else:
            clean_class = label
            planted_class = rival
        return Boundary(
            weights * scale,
            threshold * scale,
            clean_class,
            planted_class,
            head.gap,
            keeps_top=goal.reject is not None,
        )

    def _holds_on_whole_model(self, example: Planted) -> bool:
        """Return whether the point is a success, and the input none, on the whole model."""
        with example.in_place(self._problem):
            if success(self._problem, self._row, example.point) < _SURE:
                return False
            return success(self._problem, self._row, self._batch.threat.clean) <= 1 - _SURE

    # These methods query the model.

    def _on_copies(self, work: Callable[[Batch], T], count: int) -> list[T]:
        """Return the results of `work` on batches that hold so many copies of the sample in all."""
        return self._problem.in_batches(work, self._rows.expand(count))

    def _pass(self, batch: Batch, points: Tensor) -> _Pass:
        return _Pass(*features_at(self._problem, self._heads, batch, points))

    def _features_of_draws(self, draw: Callable[[Threat], Tensor], count: int) -> list[Tensor]:
        def of_batch(batch: Batch) -> list[Tensor]:
            return self._pass(batch, draw(batch.threat)).features

        return _concatenated(self._on_copies(of_batch, count))

    def _pass_at(self, point: Tensor) -> _Pass:
        """Return one point's features on each of the model's draws, and its mean scores."""

        def of_batch(batch: Batch) -> list[Tensor]:
            features, scores = self._pass(batch, point.expand_as(batch.threat.clean))
            return [*features, precise(scores)]

        *features, scores = _concatenated(self._on_copies(of_batch, _passes(self._problem)))
        return _Pass(features, scores.mean(0, keepdim=True))

    def _opposite_passes(self, batch: Batch) -> tuple[Tensor, _Pass, _Pass]:
        """Return random directions, and the passes at both their ends on the same random draws."""
        directions = torch.randn_like(precise(batch.threat.clean))
        seed = int(torch.randint(2**20, (), device=CPU))
        passes = []
        for sign in (1, -1):
            points = on_surface(batch.threat, sign * directions)
            current_isolation().reseed(seed)
            passes.append(self._pass(batch, points))
        if batch.threat.p == math.inf:
            directions = directions.sign()
        return directions, passes[0], passes[1]


def _concatenated(parts: list[list[Tensor]]) -> list[Tensor]:
    """Join the parts' first tensors, their second tensors, and so on."""
    return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


def _along(weights: list[Tensor], computed: _Pass) -> Tensor:
    """Return how far each point's features go in the direction of the weights, over all heads."""
    return torch.stack(list(map(torch.matmul, computed.features, weights))).sum(0)


def _separating_direction(inner: Tensor, planted: Tensor) -> Tensor:
    """Return weights under which the planted point's features lead those of each inner point.

    They come from an unregularised logistic regression on the differences.
    """
    differences = planted.mean(0) - inner
    size = differences.mean(0).norm().clamp(min=1e-30)
    differences = differences / size
    weights = torch.zeros_like(differences[0], requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=_FIT_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = functional.softplus(-differences @ weights).sum()
        total.backward()
        return total

    optimiser.step(loss)
    return functional.normalize(weights.detach().nan_to_num(0, 0, 0), dim=0) / size


def _steadiest_direction(moves: Tensor, draws: Tensor) -> Tensor:
    """Return the direction in which `moves` vary most, relative to `draws`.

    Both have shape (n, features). We whiten the draws' noise, and take the moves' first principal
    direction. This is done in a basis of the rows' span, since there may be very many features.
    """
    device = moves.device
    moves = moves.to(CPU)
    draws = (draws - draws.mean(0)).to(CPU)
    _, sizes, basis = torch.linalg.svd(torch.cat([moves, draws]), full_matrices=False)
    moves = moves.double() @ basis.double().T
    draws = draws.double() @ basis.double().T
    noise = draws.T @ draws / len(draws)
    ridge = _RIDGE * (noise.trace() + 1e-9 * sizes.square().mean() + 1e-30) / len(noise)
    variances, axes = torch.linalg.eigh(noise)
    whitening = axes / (variances.clamp(min=0) + ridge).sqrt()
    principal_direction = torch.linalg.svd(moves @ whitening, full_matrices=False).Vh[0]
    best = whitening @ principal_direction
    return (best.to(basis) @ basis).to(device)
