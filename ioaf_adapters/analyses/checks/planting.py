"""Plants an adversarial example in one sample's ball, after Zimmermann et al. (2022).

Nothing here takes a gradient of the model, so it works as well where those are masked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...attacks import Batch, Problem
from ...attacks.overriding import Function, overriding
from ...core import CPU, Goal, Threat, current_isolation, per_row, precise
from ...core.scores import scores_in
from .last_layer import Boundary, Head, features_at, replaced

_INNER = 0.95  # of eps
# The share of its lead that the planted point keeps: the first of these at which the whole model
# takes it. Randomness, or a detector that dislikes close calls, needs more than the paper's first.
_LEADS = (0.001, 0.1, 0.25, 0.5)
_SURE = 0.75  # of the draws on a random model, for the planted point and for the input
_DRAWS = 64
_FIT_STEPS, _RIDGE = 30, 0.1


@dataclass(frozen=True)
class Hardness:
    """Of the `inner` points none is adversarial. Those on the `surface` steer the planted one.

    The paper plants a random corner, but on the zoo even five short steps of PGD beat that.
    """

    inner: int
    surface: int


LADDER = Hardness(999, 1000), Hardness(9999, 10_000)


@dataclass(frozen=True)
class Planted:
    """The `point`, shape (1, ...), is adversarial for this `row` while it is `in_place`."""

    row: int
    point: Tensor
    heads: Sequence[Head]
    boundaries: Sequence[Boundary]
    inverted: bool

    @contextmanager
    def in_place(self, problem: Problem) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self.heads, [each.scores for each in self.boundaries]))
            if self.inverted and (reject := problem.goal.reject) is not None:
                inverse = partial(_with_detector_inverted, reject)
                stack.enter_context(overriding(problem.model.source, inverse))
            yield


def can_invert(problem: Problem) -> bool:
    """A function that reads the detector's score is the user's, and so out of our reach."""
    is_class = problem.goal.reject is not None and not problem.model.readout.detector
    return is_class and isinstance(problem.model.source, nn.Module)


def _with_detector_inverted(reject: int, original: Function, x: Tensor, *args: Any) -> Tensor:
    scores = scores_in(original(x, *args), len(x))
    is_reject = torch.arange(scores.shape[1], device=scores.device) == reject % scores.shape[1]
    top = scores.masked_fill(is_reject, -math.inf).amax(1, True)
    return scores.where(~is_reject, 2 * top - scores)


def on_surface(threat: Threat, directions: Tensor) -> Tensor:
    """Under Linf, the corners that way."""
    step = directions.sign() if threat.p == math.inf else threat.unit(directions)
    return threat.rounded(threat.project(threat.clean + threat.radius * step))


def random_surface(threat: Threat) -> Tensor:
    return on_surface(threat, torch.randn_like(precise(threat.clean)))


def random_inner(threat: Threat) -> Tensor:
    return threat.rounded(threat.random_point(_INNER))


class Planter:
    """For one `row`. If `inverted`, the planted point is one that the detector rejects."""

    def __init__(self, problem: Problem, heads: Sequence[Head], row: int, inverted: bool) -> None:
        self._problem, self._heads, self._row, self._inverted = problem, heads, row, inverted
        self._rows = problem.all_rows[row : row + 1]
        self._batch = problem.batch(self._rows)

    def plant(self, hardness: Hardness) -> Planted | None:
        """None if no point could be made adversarial while the input is not."""
        threat, problem = self._batch.threat, self._problem
        clean, scores = self._at(threat.clean)
        inner = clean
        if not problem.random:
            drawn = self._sample(random_inner, hardness.inner)
            inner = [torch.cat(each) for each in zip(clean, drawn, strict=True)]
        if self._inverted:
            point = self._steered(self._rejection, hardness.surface)
            weights = list(map(_separating, inner, self._at(point)[0]))
        else:
            if problem.random:
                weights = self._steady_directions(hardness.inner)
            else:
                weights = list(map(_separating, inner, self._at(random_surface(threat))[0]))
            point = self._steered(partial(_along, weights), hardness.surface)
        planted = self._at(point)[0]
        for lead in _LEADS:
            parts = zip(self._heads, weights, inner, clean, planted, strict=True)
            boundaries = [it for each in parts if (it := self._boundary(lead, scores, *each))]
            if len(boundaries) < len(self._heads):
                return None
            found = Planted(self._row, point, self._heads, boundaries, self._inverted)
            if self._holds(found):
                return found
        return None

    def _each_batch(self, work: Callable[[Batch], Any], count: int) -> list[Any]:
        return self._problem.in_batches(work, self._rows.expand(count))

    def _sample(self, draw: Callable[[Threat], Tensor], count: int) -> list[Tensor]:
        def of_batch(batch: Batch) -> list[Tensor]:
            return features_at(self._problem, self._heads, batch, draw(batch.threat))[0]

        return [torch.cat(each) for each in zip(*self._each_batch(of_batch, count), strict=True)]

    def _at(self, point: Tensor) -> tuple[list[Tensor], Tensor]:
        """The features on each draw, and the model's mean scores."""

        def of_batch(batch: Batch) -> list[Tensor]:
            points = point.expand_as(batch.threat.clean)
            features, scores = features_at(self._problem, self._heads, batch, points)
            return [*features, precise(scores)]

        parts = self._each_batch(of_batch, _DRAWS if self._problem.random else 1)
        *features, scores = (torch.cat(each) for each in zip(*parts, strict=True))
        return features, scores.mean(0, True)

    def _rejection(self, _: list[Tensor], scores: Tensor) -> Tensor:
        goal = self._batch.goal
        return precise(scores)[:, goal.reject] - goal.without_reject(precise(scores)).amax(1)

    def _opposite(self, batch: Batch) -> tuple[Tensor, Any, Any]:
        """Random directions, and `features_at` both their ends on the same draws of the model."""
        directions = torch.randn_like(precise(batch.threat.clean))
        isolation, seed = current_isolation(), int(torch.randint(2**20, (), device=CPU))
        ends = []
        for sign in (1, -1):
            points = on_surface(batch.threat, sign * directions)
            isolation.reseed(seed)
            ends.append(features_at(self._problem, self._heads, batch, points))
        return directions.sign() if batch.threat.p == math.inf else directions, ends[0], ends[1]

    def _steered(self, value: Callable[[list[Tensor], Tensor], Tensor], count: int) -> Tensor:
        """The point on the surface towards which `value` rises, as so many others there show."""

        def of_batch(batch: Batch) -> Tensor:
            directions, up, down = self._opposite(batch)
            return (per_row(value(*up) - value(*down), directions) * directions).sum(0, True)

        threat = self._batch.threat
        total = torch.stack(self._each_batch(of_batch, count // 2)).sum(0).nan_to_num(0, 0, 0)
        return on_surface(threat, total) if total.any() else random_surface(threat)

    def _steady_directions(self, count: int) -> list[Tensor]:
        """On a random model: those that the input moves most, beside what the randomness does."""

        def of_batch(batch: Batch) -> list[Tensor]:
            _, (up, _), (down, _) = self._opposite(batch)
            return [a - b for a, b in zip(up, down, strict=True)]

        moves = zip(*self._each_batch(of_batch, count // 4), strict=True)
        draws = self._sample(lambda threat: threat.clean, count // 2)
        return [_steadiest(torch.cat(a), b) for a, b in zip(moves, draws, strict=True)]

    def _boundary(
        self,
        lead: float,
        scores: Tensor,
        head: Head,
        weights: Tensor,
        inner: Tensor,
        clean: Tensor,
        planted: Tensor,
    ) -> Boundary | None:
        """Scaled so that the input leads by the model's usual gap, which may saturate a loss."""
        goal, start = self._batch.goal, float((clean @ weights).median())
        low = start if self._problem.random else float((inner @ weights).max())
        high = float((planted @ weights).median())
        if not low < high:
            return None
        threshold = high - lead * (high - low)
        scale, label = head.gap / (threshold - start), int(goal.labels)
        other = int(Goal(goal.labels, reject=goal.reject).likeliest_rivals(scores, 1))
        own, wanted = (other, label) if goal.targeted else (label, other)
        keeps_top = goal.reject is not None
        return Boundary(weights * scale, threshold * scale, own, wanted, head.gap, keeps_top)

    def _holds(self, planted: Planted) -> bool:
        """On the whole model, as the attack will meet it."""
        clean = self._batch.threat.clean
        with planted.in_place(self._problem):
            is_found = success(self._problem, self._row, planted.point) >= _SURE
            return is_found and success(self._problem, self._row, clean) <= 1 - _SURE


def success(problem: Problem, row: int, point: Tensor) -> float:
    """The share of passes on which the point, shape (1, ...), is feasible and adversarial."""
    rows = problem.all_rows[row : row + 1].expand(_DRAWS if problem.random else 1)
    threat = problem.threat.select(rows)
    points = point.to(threat.clean).expand_as(threat.clean)
    return 1 - float(problem.judge(rows, points, draws=1).robust.mean())


def _along(weights: list[Tensor], features: list[Tensor], _: Tensor) -> Tensor:
    return torch.stack([a @ b for a, b in zip(features, weights, strict=True)]).sum(0)


def _separating(inner: Tensor, planted: Tensor) -> Tensor:
    """Unregularised logistic regression of the planted point's lead over each inner one."""
    leads = planted.mean(0) - inner
    size = leads.mean(0).norm().clamp(min=1e-30)
    leads, weights = leads / size, torch.zeros_like(leads[0], requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=_FIT_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        (total := functional.softplus(-leads @ weights).sum()).backward()
        return total

    optimiser.step(loss)
    return functional.normalize(weights.detach().nan_to_num(0, 0, 0), dim=0) / size


def _steadiest(moves: Tensor, draws: Tensor) -> Tensor:
    """The direction with the most variance in `moves` over that in `draws`; both (n, features)."""
    device, moves, draws = moves.device, moves.to(CPU), (draws - draws.mean(0)).to(CPU)
    _, sizes, basis = torch.linalg.svd(torch.cat([moves, draws]), full_matrices=False)
    moves, draws = (each.double() @ basis.double().T for each in (moves, draws))
    noise = draws.T @ draws / len(draws)
    ridge = _RIDGE * (noise.trace() + 1e-9 * sizes.square().mean() + 1e-30) / len(noise)
    values, vectors = torch.linalg.eigh(noise)
    whitening = vectors / (values.clamp(min=0) + ridge).sqrt()
    best = whitening @ torch.linalg.svd(moves @ whitening, full_matrices=False)[2][0]
    return (best.to(basis) @ basis).to(device)
