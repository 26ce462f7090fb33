"""A model, its samples and their threat model, with the best verified point of each."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..patching.current import muted
from ..patching.notices import warn
from ..tracing.anatomy import dissect
from ..tracing.best_point import is_random
from ..tracing.goal import Goal
from ..tracing.isolation import isolated
from ..tracing.model import Model, as_scores
from ..tracing.threat import Region, Threat, per_row

_CHOOSING_DRAWS = 16
_REPORTING_DRAWS = 32
# On a random model, a sample that stands in fewer draws than this is not attacked again.
BEATEN = 0.05


@dataclass(frozen=True)
class Task:
    """Some of the samples, on the model's device."""

    rows: Tensor
    threat: Threat
    goal: Goal

    def select(self, kept: Tensor) -> "Task":
        return Task(self.rows[kept.cpu()], self.threat.select(kept), self.goal.select(kept))


class Arena:
    """`standing` is 1 or 0 for each sample or, on a random model, a share of draws."""

    def __init__(self, model: Model, threat: Threat, goal: Goal, seed: int) -> None:
        self.threat, self.goal, self.seed = threat, goal, seed
        self.queries = 0
        self.source = model.source
        self._forward = model.forward
        self.model = Model(self.forward, model.source, model.device, model.batch_size)
        self.anatomy = dissect(model.source)
        self.random = False
        self.points = threat.clean.clone()
        self.standing = self.margin = self.correct = torch.empty(0)
        self._entries = 0

    def forward(self, points: Tensor) -> Tensor:
        self.queries += len(points)
        return as_scores(self._forward(points), len(points))

    @contextmanager
    def entered(self, prepare: Callable[[], None] = lambda: None) -> Iterator["Arena"]:
        """All our queries are made in here, where the user's model and streams cannot tell."""
        if self.anatomy.mixes_rows() and not self._entries:
            warn("BatchNorm is in training mode; it is attacked in eval mode, as it is deployed")
        self._entries += 1
        with isolated(self.anatomy, self.seed * 1000 + self._entries), muted(), torch.no_grad():
            prepare()
            for module in self.anatomy.modules:
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.training = False
            if not len(self.standing):
                self._start()
            yield self

    def _start(self) -> None:
        clean = self.threat.clean
        width = self.model.scores(clean[:1]).shape[1]
        if not 0 <= self.goal.labels.min() <= self.goal.labels.max() < width:
            found = f"{int(self.goal.labels.min())} to {int(self.goal.labels.max())}"
            raise ValueError(f"the labels run from {found}, but the model has {width} outputs")
        self.random = is_random(self.model, clean)
        self.standing, self.margin = self.judge(self.everyone, clean)
        draws = (self.goal.holds(self.model.scores(clean)) for _ in range(self._draws(True)))
        self.correct = torch.stack(list(draws)).float().mean(0)

    @property
    def everyone(self) -> Tensor:
        return torch.arange(len(self.points))

    @property
    def unbroken(self) -> Tensor:
        return (self.standing > BEATEN).nonzero()[:, 0].cpu()

    def _draws(self, reporting: bool) -> int:
        return (_REPORTING_DRAWS if reporting else _CHOOSING_DRAWS) if self.random else 1

    def judge(self, rows: Tensor, points: Tensor, reporting: bool = False) -> tuple[Tensor, Tensor]:
        """How far each point stands on the untouched model, and its margin there."""
        goal = self.goal.select(rows)
        draws = range(self._draws(reporting))
        ranks = torch.stack([goal.rank(self.model.scores(points)) for _ in draws]).float()
        return (ranks >= 0).float().mean(0), ranks.mean(0)

    def tasks(self, rows: Tensor) -> Iterator[Task]:
        for part in rows.split(self.model.batch_size or len(rows)) if len(rows) else ():
            device = self.model.device
            yield Task(part, self.threat.select(part, device), self.goal.select(part, device))

    def attempt(
        self, attack: Callable[[Task], Tensor], rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The attack's valid points on these rows, with how far they stand and their margins."""
        threat = self.threat.select(rows)
        if not len(rows):
            return threat.clean, self.standing[:0], self.margin[:0]
        points = torch.cat([attack(task).detach().to(self.points) for task in self.tasks(rows)])
        points = points.where(per_row(Region(threat).contains(points), points), threat.clean)
        return points, *self.judge(rows, points)

    def attack(self, attack: Callable[[Task], Tensor], rows: Tensor | None = None) -> float:
        """Run it on the samples that still stand, and return by how many samples that fell."""
        rows = self.unbroken if rows is None else rows
        return self.keep(rows, *self.attempt(attack, rows))

    def keep(self, rows: Tensor, points: Tensor, standing: Tensor, margin: Tensor) -> float:
        before, known = float(self.standing.sum()), self.standing[rows]
        better = (standing < known) | ((standing == known) & (margin < self.margin[rows]))
        rows = rows.to(better.device)[better]
        self.points[rows], self.margin[rows] = points[better], margin[better]
        self.standing[rows] = standing[better]
        if self.random and len(rows):  # the draws that chose a point flatter it
            self.standing[rows], self.margin[rows] = self.judge(rows, self.points[rows])
        return before - float(self.standing.sum())

    def verified(self) -> Tensor:
        """How far each best point stands on fresh passes, in the batches that a user would make."""
        return self.judge(self.everyone, self.points, reporting=True)[0]

    def accepted(self, points: Tensor) -> Tensor:
        """The share of passes on which the detector, if there is one, lets each point through."""
        if self.goal.reject is None:
            return torch.ones(len(points), device=points.device)
        passes = [self.model.scores(points) for _ in range(self._draws(False))]
        reject = self.goal.reject % passes[0].shape[1]
        return torch.stack([each.argmax(1) != reject for each in passes]).float().mean(0)

    def fork(self, rows: Tensor | None = None, eps: Any = None) -> "Arena":
        """The same problem from the start, on some samples or at another eps."""
        rows = self.everyone if rows is None else rows
        threat = self.threat.select(rows)
        if eps is not None:
            threat = Threat(threat.clean, threat.p, eps, threat.low, threat.high, threat.mask)
        twin = Arena(self.model, threat, self.goal.select(rows), self.seed)
        twin.random, twin.correct = self.random, self.correct[rows]
        twin.standing, twin.margin = twin.judge(twin.everyone, threat.clean)
        return twin


def share(standing: Tensor) -> float:
    return math.fsum(standing.tolist()) / len(standing)
