"""Gradient descent within a threat model: the one loop, and the attacks that are made of it.

`pgd` is the plain attack that papers run, which serves as a baseline. `Descent` is our strong one.
Each lowers a loss, so the attacker succeeds where a margin falls below zero.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..core import (
    BestPoints,
    Bound,
    Goal,
    LossFunction,
    Model,
    NoGradient,
    Threat,
    input_gradient,
    losses,
    per_row,
    precise,
)
from ..core.isolation import repeated_draws
from ..recording import AttackRun
from . import steps as step_rules
from .active_set import ActiveSet, passes_per_step
from .problem import Batch, Problem
from .steps import StepRule
from .surrogate import Surrogate

OfPoints = Callable[[Tensor], Tensor]

PGD_STEP = 0.25  # of eps, as in most published evaluations
# Under L2 and L1 a start on the ball's surface wastes the budget, so it takes this share of eps.
SMALL_START = 0.1
_L1_NOISE = 0.25  # of eps, in L2
_AIDED_SHARE = 0.7  # of a descent's steps


def descend(
    threat: Threat,
    points: Tensor,
    gradient_at: OfPoints,
    rule: StepRule,
    steps: int,
    rows_to_keep: Callable[[Tensor], Tensor | None] | None = None,
) -> Iterator[Tensor]:
    """Yield each iterate after `points`.

    After each gradient, `rows_to_keep(points)` may return the positions of the rows that go on.
    """
    memory = None
    for number in range(steps):
        gradient = gradient_at(points)
        kept = rows_to_keep(points) if rows_to_keep else None
        if kept is not None:
            if not len(kept):
                return
            threat = threat.select(kept)
            points = points[kept]
            gradient = gradient[kept]
            if memory is not None:
                memory = memory[kept]
        points, memory = rule(threat, points, gradient, memory, number / steps)
        yield points


def nes_gradient(
    loss: OfPoints, threat: Threat, points: Tensor, spread: Bound, pairs: int
) -> Tensor:
    """Estimate the gradient's direction from pairs of opposite queries (Ilyas et al., 2018)."""
    gradient = torch.zeros_like(precise(points))
    for _ in range(pairs):
        direction = torch.randn_like(gradient)
        ahead = loss(threat.confine(points + spread * direction))
        behind = loss(threat.confine(points - spread * direction))
        gradient += per_row((ahead - behind).nan_to_num(0, 0, 0), points) * direction
    return gradient


def pgd(
    model: Model,
    batch: Batch,
    steps: int,
    size: float = PGD_STEP,
    random_start: bool = True,
    observe: Callable[[Tensor, Tensor], None] = lambda *_: None,
    loss: LossFunction = losses.cross_entropy,
) -> Tensor:
    """Run plain PGD with steps of `size` times eps, and return its last point.

    It calls `observe(points, scores)` at each step, and stops early if the model has no gradient.
    """
    threat = batch.threat

    def gradient_at(points: Tensor) -> Tensor:
        scores, gradient = model.under(threat).scored_gradient(
            points, lambda scores: loss(scores, batch.goal)
        )
        observe(points, scores)
        return gradient

    last = threat.random_point() if random_start else threat.clean
    with suppress(NoGradient):
        for points in descend(threat, last, gradient_at, step_rules.fixed(size), steps):
            last = points
    return last


def usual_loss(problem: Problem) -> LossFunction:
    """Return cross-entropy, unless it would overlook a detector or attack all tags at once."""
    if problem.model.readout.detector:
        return losses.logit_margin
    if problem.goal.has_tags:
        return losses.log_odds
    return losses.cross_entropy


def step_ll(problem: Problem, batch: Batch) -> Tensor:
    """Run Step-ll, which takes one step towards the least likely class."""
    scores = problem.model.under(batch.threat).scores(batch.threat.clean)
    least_likely = batch.goal.likeliest_rivals(-precise(scores), 1)[0]
    aimed = replace(batch, goal=Goal(least_likely.to(batch.goal.labels), targeted=True))
    return pgd(problem.model, aimed, 1, step_rules.to_surface(batch.threat), random_start=False)


def best_of_pgd(problem: Problem, batch: Batch, steps: int, **options: Any) -> Tensor:
    """Run `pgd` with the `usual_loss`, and return the best point on its path.

    On a random model it returns the last point, since the best would only be a lucky draw.
    """
    run = AttackRun(batch.threat, batch.goal, None)

    def observe(points: Tensor, scores: Tensor) -> None:
        run.observe(points, scores, scores, step=False)

    last = pgd(problem.model, batch, steps, observe=observe, loss=usual_loss(problem), **options)
    observe(last, problem.model.under(batch.threat).scores(last))
    return last if problem.random else run.best.points


@dataclass
class Descent:
    """An `Attack` that follows a surrogate's gradient with steps that shrink to nothing.

    Two aids help it early on, and fade before the end: `softness` and `reach`.

    Attributes:
        draws: How many gradients each step averages.
        noise: Each of those is taken at the point plus noise of this share of eps.
        estimates: If above 0, so many pairs of queries stand in for the gradient (NES).
        first: The first step's length, in units of eps.
        softness: The width of the ReLUs' backward pass, as `soft_relus` takes it.
        reach: The ball starts out wider, by this share of eps.
        by_sign: Whether steps under Linf follow the gradient's sign, or the gradient itself.
        one_draw: Whether a random model makes the same draw at every step.
        start: A point for each row of the problem, a function of the batch, or None for random.
        rivals: The class to aim at, for each row of the problem.
        curves: Where the loss is exact, each batch adds the rows that it kept to the end, and their
            loss with shape (steps, rows).
    """

    surrogate: Surrogate
    loss: LossFunction
    steps: int
    draws: int = 1
    noise: float = 0.0
    estimates: int = 0
    first: float = 2.0
    softness: float = 0.0
    reach: float = 0.0
    by_sign: bool = True
    one_draw: bool = False
    start: Tensor | Callable[[Batch], Tensor] | None = None
    rivals: Tensor | None = None
    curves: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def queries(self) -> int:
        """The most queries that its steps make for one sample, each in a pass of its own."""
        surrogate = self.surrogate
        further_draws = self.draws + 2 * self.estimates - 1
        if self.noise:
            further_draws += 1
        return math.ceil(
            self.steps * (passes_per_step(surrogate) + further_draws * surrogate.queries)
        )

    def __call__(self, batch: Batch) -> Tensor:
        if self.rivals is not None:
            batch = batch.aimed_at(self.rivals)
        return self.best_from(batch, self.start_of(batch)).points

    def best_from(self, batch: Batch, start: Tensor) -> BestPoints:
        """Descend from a point for each row of the batch, and return the best on each path."""
        threat = batch.threat
        with ActiveSet(batch, self.surrogate).kept_if_stopped() as active:
            self._descend(active, self._widened(threat, 0).project(start.to(threat.clean)))
        return active.best

    def start_of(self, batch: Batch) -> Tensor:
        """Return the first point of each row of the batch."""
        threat = batch.threat
        if self.start is None:
            share_of_eps = 1.0 if threat.p == math.inf else SMALL_START
            return threat.random_point(share_of_eps)
        if isinstance(self.start, Tensor):
            return self.start[batch.rows]
        return self.start(batch)

    def _aid_left(self, step_number: int) -> float:
        """Return the share of each aid that is left at this step."""
        return max(0.0, 1 - step_number / (_AIDED_SHARE * self.steps))

    def softness_at(self, step_number: int) -> float:
        """Return the width of the ReLUs' backward pass at this step."""
        return self.softness * self._aid_left(step_number)

    @property
    def is_noisy(self) -> bool:
        """Whether its gradients are random."""
        return bool(self.surrogate.is_noisy or self.noise or self.estimates)

    def _widened(self, threat: Threat, step_number: int) -> Threat:
        extra = self.reach * self._aid_left(step_number)
        if not extra:
            return threat
        return replace(threat, eps=threat.eps * (1 + extra))

    def _descend(self, active: ActiveSet, start: Tensor) -> None:
        annealed = step_rules.annealed(self.first, noisy=self.is_noisy, by_sign=self.by_sign)
        curve = torch.full((self.steps, len(start)), math.nan, device=start.device)
        step_number = 0
        passes: list[tuple[Tensor, Tensor]] = []  # this step's losses and the model's outputs

        def loss(points: Tensor) -> Tensor:
            softness = 0.0
            if Model.is_differentiated(points):
                softness = self.softness_at(step_number)
            with repeated_draws() if self.one_draw else nullcontext():
                scores, output = active.surrogate(points, softness)
            values = self.loss(scores, active.batch.goal)
            passes.append((values.detach(), output))
            return values

        def gradient_at(points: Tensor) -> Tensor:
            passes.clear()
            threat = active.batch.threat
            if self.surrogate.inset:
                points = threat.inset(points)
            return self.gradient(loss, threat, points)

        def rows_to_keep(points: Tensor) -> Tensor | None:
            nonlocal step_number
            values, output = passes[0]
            curve[step_number, active.rows] = values.float()
            kept = None
            may_be_outside_ball = self.reach and self._aid_left(step_number)
            if not may_be_outside_ball:
                kept = active.observe(points, output)
            step_number += 1
            return active.rows[:0] if active.is_spent else kept

        def rule(threat: Threat, *state: Any) -> tuple[Tensor, Tensor]:
            return annealed(self._widened(threat, step_number), *state)

        last = start
        for points in descend(
            active.batch.threat, start, gradient_at, rule, self.steps, rows_to_keep
        ):
            last = points
        if active.is_spent:
            return
        if len(active.rows):
            _, output = active.surrogate(last.clone())
            active.observe(last, output, is_last=True)
        if not self.is_noisy:
            self.curves.append((active.batch.rows, curve[:, active.rows]))

    def gradient(self, loss: OfPoints, threat: Threat, points: Tensor) -> Tensor:
        """Return one step's gradient. The first call of `loss` is at the points themselves."""
        spread = _eps_per_feature(threat)
        if self.estimates or self.noise:
            loss(points.clone())
        if self.estimates:
            return nes_gradient(loss, threat, points, spread / 2, self.estimates)
        gradient = torch.zeros_like(precise(points))
        for _ in range(self.draws):
            nearby = points
            if self.noise:  # A defence may index a table by its input, so this stays in the box.
                nearby = threat.confine(points + self.noise * spread * torch.randn_like(points))
            gradient += input_gradient(loss, nearby)
        return gradient


def _eps_per_feature(threat: Threat) -> Tensor:
    """Return the size of noise for one feature that is comparable to eps."""
    if threat.p == math.inf:
        return threat.radius
    if threat.p in (0, 1):  # Steps under these norms move few features, and far.
        return _L1_NOISE * threat.radius / math.sqrt(threat.corner)
    return threat.radius / threat.corner
