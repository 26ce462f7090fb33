"""Our own attacks: annealed gradient descent, and a random search that needs no gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..indicators.path import decrement
from ..indicators.thresholds import Thresholds
from ..tracing.threat import flat, per_row, precise
from . import geometry
from .arena import Task
from .objectives import Objective
from .surrogate import Surrogate


def input_gradient(loss: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = points.detach().clone().requires_grad_()
        total = loss(leaf.clone()).sum()
        try:
            return torch.autograd.grad(total, leaf)[0]
        except RuntimeError as error:
            if "checkpoint" not in str(error).lower():
                raise
        loss(leaf.clone()).sum().backward()  # reentrant checkpoints insist on it
    assert leaf.grad is not None
    return leaf.grad


class Keeper:
    """Each row's best point so far. On a deterministic model it drops the rows that are broken."""

    def __init__(self, task: Task, surrogate: Surrogate) -> None:
        self.task, self.points = task, task.threat.clean.clone()
        self.active = torch.arange(len(self.points), device=self.points.device)
        self._rank = torch.full((len(self.points),), math.inf, device=self.points.device)
        self._surrogate = surrogate

    def see(self, points: Tensor, output: Tensor) -> Tensor | None:
        """Returns which of the rows go on, unless all do."""
        arena = self._surrogate.arena
        if arena.random:  # a low margin would be a lucky draw
            self.points[self.active] = points
            return None
        rank = self.task.goal.rank(output).float()
        if not self._surrogate.faithful and (rank < 0).any():
            rank = self.task.goal.rank(arena.model.scores(points)).float()
        better = rank < self._rank[self.active]
        self.points[self.active[better]], self._rank[self.active[better]] = (
            points[better],
            rank[better],
        )
        # Only a clear success will survive being scored in another batch.
        going = rank > -1e-4 * precise(output).nan_to_num(0, 0, 0).abs().amax(1)
        if going.all():
            return None
        kept = going.nonzero()[:, 0]
        self.task, self.active = self.task.select(kept), self.active[kept]
        return kept


@dataclass
class Descent:
    """Steps shrink from `first` times eps to nothing, which needs no tuning.

    Each averages `draws` gradients, at the point plus `noise` times eps of noise. With
    `estimates`, gradients come from that many finite differences (NES). `start` has a point for
    each row of the arena. Afterwards `unsettled` has the rows that were still improving (I4).
    """

    surrogate: Surrogate
    objective: Objective
    steps: int
    draws: int = 1
    noise: float = 0.0
    estimates: int = 0
    first: float = 2.0
    start: Tensor | None = None
    unsettled: list[int] = field(default_factory=list)

    def __call__(self, task: Task) -> Tensor:
        keeper, threat = Keeper(task, self.surrogate), task.threat
        if self.start is None:
            points = geometry.random_point(threat, 1.0 if threat.p == math.inf else 0.1)
        else:
            points = self.start[task.rows].to(threat.clean)
        noisy = self.surrogate.arena.random or self.noise or self.estimates
        before, velocity = points, torch.zeros_like(precise(points))
        curve = torch.full((self.steps, len(points)), math.nan, device=points.device)
        for number in range(self.steps):
            gradient, loss, output = self._gradient(keeper.task, points)
            curve[number, keeper.active] = loss.float()
            if (kept := keeper.see(points, output)) is not None:
                if not len(kept):
                    return keeper.points
                points, before, gradient, velocity = (
                    each[kept] for each in (points, before, gradient, velocity)
                )
            size = self.first * (1 + math.cos(math.pi * number / self.steps)) / 2
            threat = keeper.task.threat
            if noisy:  # momentum averages the noise over the steps too
                gradient = precise(gradient).nan_to_num(0, 0, 0)
                scale = per_row(flat(gradient).abs().mean(1).clamp(min=1e-38), gradient)
                velocity = 0.75 * velocity + gradient / scale
                points = geometry.step(threat, points, velocity, size / 4)
            else:
                moved = geometry.step(threat, points, gradient, size)
                if threat.p != 1:
                    moved = geometry.project(
                        threat, points + 0.75 * (moved - points) + 0.25 * (points - before)
                    )
                before, points = points, moved
        keeper.see(points, self.surrogate(points.clone())[1])
        if not noisy:
            fall = decrement(curve, Thresholds.convergence_window)[keeper.active]
            improving = fall > Thresholds.convergence_limit
            self.unsettled += keeper.task.rows[improving.cpu()].tolist()
        return keeper.points

    def _gradient(self, task: Task, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        seen: list[tuple[Tensor, Tensor]] = []

        def loss(values: Tensor) -> Tensor:
            scores, output = self.surrogate(values)
            found = self.objective(scores, task)
            seen.append((found.detach(), output))
            return found

        # One feature's share of the ball.
        spread = geometry.radius(task.threat) / task.threat.corner ** (task.threat.p != math.inf)
        if task.threat.p == 1:
            spread = geometry.radius(task.threat) / math.sqrt(task.threat.corner) / 4
        if self.estimates or self.noise:
            loss(points.clone())
        gradient = torch.zeros_like(precise(points))
        for _ in range(self.estimates):
            direction = torch.randn_like(gradient)
            ends = [
                loss(task.threat.confine(points + sign * spread / 2 * direction))
                for sign in (1, -1)
            ]
            gradient += per_row((ends[0] - ends[1]).nan_to_num(0, 0, 0), points) * direction
        for _ in range(0 if self.estimates else self.draws):
            near = points + self.noise * spread * torch.randn_like(points) if self.noise else points
            gradient += input_gradient(loss, near.to(points.dtype))
        return gradient, *seen[0]


@dataclass
class RandomSearch:
    """Redraws a shrinking window of the perturbation under Linf, after Andriushchenko et al."""

    surrogate: Surrogate
    objective: Objective
    queries: int
    start: Tensor
    first: float = 0.3  # the share of the features in the first window

    def __call__(self, task: Task) -> Tensor:
        keeper = Keeper(task, self.surrogate)
        points = self.start[task.rows].to(task.threat.clean)
        lowest = torch.full((len(points),), math.inf, device=points.device)
        for number in range(self.queries):
            threat = keeper.task.threat
            trial = points.clone()
            if number:
                window, signs = self._window(trial, number / self.queries)
                corner = threat.clean + signs * geometry.radius(threat)
                trial[window] = threat.confine(corner)[window]
            scores, output = self.surrogate(trial.clone())
            loss = self.objective(scores, keeper.task).float()
            # A tie moves too, or a flat stretch could never be left.
            points = trial.where(per_row(loss <= lowest, trial), points)
            lowest = lowest.fmin(loss)
            if (
                kept := keeper.see(trial if not self.surrogate.arena.random else points, output)
            ) is not None:
                if not len(kept):
                    break
                points, lowest = points[kept], lowest[kept]
        return keeper.points

    def _window(self, points: Tensor, done: float) -> tuple[tuple[slice, ...], Tensor]:
        kept = 2 if points.ndim > 3 else 1  # images keep their channels together
        sides = points.shape[kept:]
        part = (self.first * 200 ** -math.sqrt(done)) ** (1 / len(sides))
        window = [slice(None)] * kept
        for side in sides:
            length = max(1, round(side * part))
            start = int(torch.randint(side - length + 1, ()))
            window.append(slice(start, start + length))
        shape = (*points.shape[:kept], *[1] * len(sides)) if points.ndim > 3 else points.shape
        return tuple(window), torch.randint(2, shape, device=points.device) * 2 - 1
