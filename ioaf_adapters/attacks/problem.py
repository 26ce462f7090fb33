"""A model, its samples and their threat model, with the best verified point of each."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core import (
    CPU,
    BestPoints,
    Goal,
    Model,
    NoGradient,
    Region,
    Threat,
    isolated,
    on_host,
    per_row,
    row_numbers,
    unwatched,
)
from ..core.errors import differentiating
from ..core.model_state import BatchNorm, state_of
from ..reporting import Thresholds, warn
from .reach import as_attacked

T = TypeVar("T")

# On a random model, a sample that is robust in fewer draws than this is not attacked again.
BROKEN_BELOW = 0.05


@dataclass(frozen=True)
class Batch:
    """Some `rows` of a problem, on the model's device. A row may come more than once."""

    rows: Tensor
    threat: Threat
    goal: Goal

    def select(self, kept: Tensor) -> "Batch":
        return Batch(self.rows[kept.cpu()], self.threat.select(kept), self.goal.select(kept))

    def aimed_at(self, rivals: Tensor | None) -> "Batch":
        """`rivals` has a class for each row of the problem."""
        return self.towards(None if rivals is None else rivals[self.rows])

    def towards(self, rivals: Tensor | None) -> "Batch":
        """`rivals` has a class for each row of the batch."""
        own = None if rivals is None else rivals.to(self.goal.labels.device)
        return replace(self, goal=replace(self.goal, rivals=own))


Attack = Callable[[Batch], Tensor]
"""Returns one point for each row of the batch."""


class Problem:
    """`correct` and `best.robust` are 1 or 0 or, on a random model, shares of draws; shape (n,).

    Our attacks hand in what they have once the model's count of queries reaches `last_query`,
    or `time.monotonic()` the `deadline`.
    """

    def __init__(self, model: Model, threat: Threat, goal: Goal, seed: int) -> None:
        self.model, self.threat, self.goal, self.seed = model, threat, goal, seed
        model.readout.tags = goal.has_tags
        self.state = state_of(model.source)
        self.users_attack: object = None  # one that will run on this problem
        self.all_rows = row_numbers(len(threat.clean))
        self.best = BestPoints.none(threat.clean)
        self.correct, self.random = torch.empty(0, device=CPU), False
        self.wrong = self.correct  # before any attack. A rejected input is neither
        self.last_query = self.deadline = math.inf

    def __len__(self) -> int:
        return len(self.all_rows)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """All our queries are made in here, where the user's model and streams cannot tell."""
        if self.state.mixes_rows():
            warn("BatchNorm is in training mode; it is attacked in eval mode, as it is deployed")
        manipulation = self.threat.feed and self.threat.feed.manipulation
        companions = [self.model.readout.detector, manipulation, self.users_attack]
        isolation = isolated(self.state, self.seed * 1000 + 1, insist=True, companions=companions)
        with isolation as block, unwatched(), torch.no_grad():
            for module in filter(block.shields, self.state.modules):
                if isinstance(module, BatchNorm):
                    module.training = False
            self._start()
            yield

    def _start(self) -> None:
        self.threat = as_attacked(self.model, self.threat)
        clean, labels, model = self.threat.clean, self.goal.classes, self.model.under(self.threat)
        try:
            with differentiating():
                scores = model.scores(clean)
        except NoGradient:  # it takes gradients itself, and counts on their being enabled
            self.model.forward = torch.enable_grad()(partial(self.model.forward))
            scores = model.scores(clean)
        if model.readout.is_undecided:
            with suppress(NoGradient):
                model.gradient(clean[:2], lambda it: it)
            scores = model.scores(clean)
        self.classes = scores.shape[1]
        width = self.classes - bool(model.readout.detector)
        if not 0 <= labels.min() <= labels.max() < width:
            found = f"{int(labels.min())} to {int(labels.max())}"
            outputs = "one output, for 0 or 1" if model.readout.is_single else f"{width} outputs"
            raise ValueError(f"the labels run from {found}, but the model has {outputs}")
        if unscored := int(self.goal.rank(scores).isinf().sum()):
            raise ValueError(f"the model gives NaN or infinity for {unscored} of the inputs")
        self.random = model.is_random(clean)
        if not self.random:
            model.measure_noise(clean, scores)
        self.best = self.verify(self.all_rows, clean.clone())
        self.wrong = 1 - self.best.robust
        self.correct = self.share_of_passes(self.goal.is_correct, self.all_rows, clean)

    @cached_property
    def classes(self) -> int:
        """The number of the model's outputs."""
        return self.model.under(self.threat).scores(self.threat.clean[:2]).shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether it is the task that the libraries' attacks are made for."""
        threat, goal = self.threat, self.goal
        is_ball = threat.p > 0 and threat.mask is None and not isinstance(threat.eps, Tensor)
        return is_ball and threat.is_direct and not goal.targeted and not goal.has_tags

    @property
    def draws(self) -> int:
        return Thresholds.fresh_draws if self.random else 1

    @property
    def unbroken(self) -> Tensor:
        return (self.best.robust > BROKEN_BELOW).nonzero()[:, 0].cpu()

    def spent(self) -> str | None:
        """Why our attacks are to hand in what they have, if they are."""
        if self.model.queries >= self.last_query:
            return "out of queries"
        return "out of time" if time.monotonic() > self.deadline else None

    def closest(self, count: int) -> Tensor:
        """So many of the unbroken rows, the closest misses first."""
        rows = self.unbroken
        return rows[self.best.rank[rows].argsort().cpu()[:count]]

    def model_of(self, rows: Tensor) -> Model:
        """For one point of each of these rows."""
        return self.model if self.threat.is_direct else self.model.under(self.threat.select(rows))

    def clean_scores(self) -> Tensor:
        return self.model.under(self.threat).scores(self.threat.clean)

    def share_of_passes(
        self, test: Callable[[Tensor], Tensor], rows: Tensor, points: Tensor
    ) -> Tensor:
        """How often `test(scores)` holds for each point, shape (rows,)."""
        passes = [test(self.model_of(rows).scores(points)) for _ in range(self.draws)]
        return torch.stack(passes).float().mean(0)

    def verify(self, rows: Tensor, points: Tensor, draws: int | None = None) -> BestPoints:
        """The points, one for each of these rows, as the original model scores them."""
        model, goal = self.model_of(rows), self.goal.select(rows)
        return BestPoints.verified(model, goal, points, draws or self.draws)

    def verified(self) -> Tensor:
        """`best.robust` on fresh passes, in the batches that a user would make."""
        return self.verify(self.all_rows, self.best.points).robust

    def batch(self, rows: Tensor) -> Batch:
        device = self.model.device
        return Batch(rows, self.threat.select(rows, device), self.goal.select(rows, device))

    def in_batches(self, work: Callable[[Batch], T], rows: Tensor) -> list[T]:
        return self.model.in_batches(lambda part: work(self.batch(rows[part])), len(rows))

    def on_one_batch(self, work: Callable[[Batch], T], rows: Tensor) -> T:
        """On as many of these rows as fit."""
        return self.model.on_one_batch(lambda size: work(self.batch(rows[:size])), len(rows))

    def attempt(self, attack: Attack, rows: Tensor) -> BestPoints:
        """The attack's points on these rows, verified. An infeasible one becomes its input."""
        threat = self.threat.select(rows)
        if not len(rows):
            return BestPoints.none(threat.clean)
        points = torch.cat(self.in_batches(lambda it: attack(it).detach().to(threat.clean), rows))
        return self.judge(rows, points)

    def judge(self, rows: Tensor, points: Tensor, draws: int | None = None) -> BestPoints:
        """`verify`, after an infeasible point has become its input."""
        threat = self.threat.select(rows)
        points = threat.rounded(points.detach().to(threat.clean))
        feasible = per_row(Region(threat).contains(points), points)
        return self.verify(rows, points.where(feasible, threat.clean), draws)

    def attack(self, attack: Attack, rows: Tensor | None = None) -> float:
        """Run it on these rows or the unbroken ones, and return how many more samples it broke."""

        def on_batch(batch: Batch) -> float:
            return self.keep(batch.rows, self.judge(batch.rows, attack(batch)))

        return sum(self.in_batches(on_batch, self.unbroken if rows is None else rows))

    def keep(self, rows: Tensor, found: BestPoints) -> float:
        """The better points. Returns how many more samples they break."""
        before, order = float(self.best.robust.sum()), found.rank.argsort(stable=True)
        order = order[found.robust[order].argsort(stable=True)].cpu()
        firsts = order[np.unique(on_host(rows)[order.numpy()], return_index=True)[1]]
        rows, found = rows[firsts], found.select(firsts)
        rows = rows.to(found.rank.device)[self.best.offer(found, rows, ties=True)]
        if self.random and len(rows):  # the draws that chose a point flatter it
            self.best.put(rows, self.verify(rows, self.best.points[rows]))
        return before - float(self.best.robust.sum())

    def part(self, rows: Tensor) -> "Problem":
        """Some of its samples, as a problem that is still to be entered."""
        return Problem(self.model, self.threat.select(rows), self.goal.select(rows), self.seed)

    def fork(self, rows: Tensor | None = None, threat: Threat | None = None) -> "Problem":
        """The same problem from the start, on some samples or in another ball around all."""
        rows = self.all_rows if rows is None else rows
        other = self.part(rows)
        other.threat = threat = other.threat if threat is None else threat.select(rows)
        other.random, other.correct, other.classes = self.random, self.correct[rows], self.classes
        other.best = other.verify(other.all_rows, threat.clean.clone())
        other.wrong = 1 - other.best.robust
        return other


def accuracy_of(robust: Tensor) -> float:
    return math.fsum(robust.tolist()) / len(robust)
