"""Gradient descent in a threat model: the one loop, and the attacks made of it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..core import (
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
from ..recording import Run
from . import steps as step_rules
from .active_set import ActiveSet
from .problem import Batch, Problem
from .steps import StepRule
from .surrogate import Surrogate

OfPoints = Callable[[Tensor], Tensor]

PGD_STEP = 0.25  # of eps, as in most published evaluations
# Of eps, for the start under L2 and L1, where a random point on the surface wastes the budget.
SMALL_START = 0.1
_L1_NOISE = 0.25  # of eps, in L2
_AIDED = 0.7  # of a descent's steps


def descend(
    threat: Threat,
    points: Tensor,
    gradient_at: OfPoints,
    rule: StepRule,
    steps: int,
    going_on: Callable[[Tensor], Tensor | None] | None = None,
) -> Iterator[Tensor]:
    """Yield each iterate after `points`. After a gradient, `going_on(points)` may drop rows."""
    memory = None
    for number in range(steps):
        gradient = gradient_at(points)
        if going_on and (kept := going_on(points)) is not None:
            if not len(kept):
                return
            threat, points, gradient = threat.select(kept), points[kept], gradient[kept]
            memory = None if memory is None else memory[kept]
        points, memory = rule(threat, points, gradient, memory, number / steps)
        yield points


def nes_gradient(
    loss: OfPoints, threat: Threat, points: Tensor, spread: Bound, pairs: int
) -> Tensor:
    """The gradient's direction, from pairs of opposite random queries (Ilyas et al., 2018)."""
    gradient = torch.zeros_like(precise(points))
    for _ in range(pairs):
        direction = torch.randn_like(gradient)
        up, down = (loss(threat.confine(points + sign * spread * direction)) for sign in (1, -1))
        gradient += per_row((up - down).nan_to_num(0, 0, 0), points) * direction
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
    """Plain PGD. It returns its last point, and stops at `NoGradient`."""

    def gradient_at(points: Tensor) -> Tensor:
        scores, gradient = model.under(batch.threat).scored_gradient(
            points, lambda scores: loss(scores, batch.goal)
        )
        observe(points, scores)
        return gradient

    threat = batch.threat
    last = deque([threat.random_point() if random_start else threat.clean], maxlen=1)
    with suppress(NoGradient):
        last.extend(descend(threat, last[0], gradient_at, step_rules.fixed(size), steps))
    return last[0]


def usual_loss(problem: Problem) -> LossFunction:
    """Cross-entropy, unless it would overlook a detector or spend itself on all tags at once."""
    if problem.model.readout.detector:
        return losses.logit_margin
    return losses.log_odds if problem.goal.has_tags else losses.cross_entropy


def step_ll(problem: Problem, batch: Batch) -> Tensor:
    """Step-ll: one step towards the least likely class."""
    scores = problem.model.under(batch.threat).scores(batch.threat.clean)
    least = batch.goal.likeliest_rivals(-precise(scores), 1)[0]
    aimed = replace(batch, goal=Goal(least.to(batch.goal.labels), targeted=True))
    return pgd(problem.model, aimed, 1, step_rules.to_surface(batch.threat), random_start=False)


def best_of_pgd(problem: Problem, batch: Batch, steps: int, **options: Any) -> Tensor:
    """PGD with the `usual_loss`, which returns the best point on its path."""
    run = Run(batch.threat, batch.goal, None)

    def observe(points: Tensor, scores: Tensor) -> None:
        run.observe(points, scores, scores, step=False)

    last = pgd(problem.model, batch, steps, observe=observe, loss=usual_loss(problem), **options)
    observe(last, problem.model.under(batch.threat).scores(last))
    return last if problem.random else run.best.points


@dataclass
class Descent:
    """An `Attack` with annealed steps, the first of `first` times eps.

    Each step averages `draws` gradients, at the point plus `noise` times eps of noise; or it takes
    `estimates` pairs of queries instead. Two aids fade before the end: the `softness` of the ReLUs'
    backward pass, and a ball that is wider by `reach` times eps.

    `rivals` and a tensor for `start` have a row for each of the problem's. Where the loss is exact,
    `curves` gets that of the rows left unbroken, shape (steps, rows).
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
    start: Tensor | Callable[[Batch], Tensor] | None = None
    rivals: Tensor | None = None
    curves: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def queries(self) -> int:
        """Per sample, at most."""
        return self.steps * (self.draws + bool(self.noise) + 2 * self.estimates)

    def __call__(self, batch: Batch) -> Tensor:
        batch = batch if self.rivals is None else batch.aimed_at(self.rivals)
        with ActiveSet(batch, self.surrogate) as active:
            self._descend(active, self._start(batch))
        return active.best.points

    def _start(self, batch: Batch) -> Tensor:
        threat = batch.threat
        if self.start is None:
            return threat.random_point(1.0 if threat.p == math.inf else SMALL_START)
        start = self.start[batch.rows] if isinstance(self.start, Tensor) else self.start(batch)
        return self._widened(threat, 0).project(start.to(threat.clean))

    def _aid(self, number: int) -> float:
        """The share of each aid that is left at this step."""
        return max(0.0, 1 - number / (_AIDED * self.steps))

    def _widened(self, threat: Threat, number: int) -> Threat:
        wider = self.reach * self._aid(number)
        return replace(threat, eps=threat.eps * (1 + wider)) if wider else threat

    def _descend(self, active: ActiveSet, start: Tensor) -> None:
        noisy = bool(self.surrogate.problem.random or self.noise or self.estimates)
        curve = torch.full((self.steps, len(start)), math.nan, device=start.device)
        number, passes = 0, list[tuple[Tensor, Tensor]]()
        annealed = step_rules.annealed(self.first, noisy, self.by_sign)

        def loss(points: Tensor) -> Tensor:
            softness = self.softness * self._aid(number) * points.requires_grad
            scores, output = active.surrogate(points, softness)
            values = self.loss(scores, active.batch.goal)
            passes.append((values.detach(), output))
            return values

        def gradient_at(points: Tensor) -> Tensor:
            passes.clear()
            left = active.batch.threat
            return self._gradient(
                loss, left, left.inset(points) if self.surrogate.inset else points
            )

        def going_on(points: Tensor) -> Tensor | None:
            nonlocal number
            values, output = passes[0]
            curve[number, active.rows] = values.float()
            kept = None if self.reach and self._aid(number) else active.observe(points, output)
            number += 1
            return active.rows[:0] if active.is_spent else kept

        def rule(threat: Threat, *state: Any) -> tuple[Tensor, Tensor]:
            return annealed(self._widened(threat, number), *state)

        path = descend(active.batch.threat, start, gradient_at, rule, self.steps, going_on)
        last = deque(path, maxlen=1)
        if active.is_spent:
            return
        if len(active.rows):
            active.observe(last[0], active.surrogate(last[0].clone())[1])
        if not noisy:
            self.curves.append((active.batch.rows, curve[:, active.rows]))

    def _gradient(self, loss: OfPoints, threat: Threat, points: Tensor) -> Tensor:
        """Its first call of `loss` is at the points themselves."""
        spread = threat.radius / threat.corner ** (threat.p != math.inf)  # eps for one feature
        if threat.p in (0, 1):  # whose steps move few features, and far
            spread = _L1_NOISE * threat.radius / math.sqrt(threat.corner)
        if self.estimates or self.noise:
            loss(points.clone())
        if self.estimates:
            return nes_gradient(loss, threat, points, spread / 2, self.estimates)
        gradient = torch.zeros_like(precise(points))
        for _ in range(self.draws):
            near = points
            if self.noise:  # a defence may index a table by its input, so this stays in the box
                near = threat.confine(points + self.noise * spread * torch.randn_like(points))
            gradient += input_gradient(loss, near)
        return gradient
