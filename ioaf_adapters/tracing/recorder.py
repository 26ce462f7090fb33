"""The streaming recorder: sees every model query of one call, and keeps no path."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .call import Call, Method
from .goal import Goal
from .rows import Directory
from .run import Best, Run


@dataclass
class _Scope:
    samples: Tensor
    method: Method | None
    run: Run | None = None  # made at the first query, which tells us the device


class Recorder:
    """Sums up a call per sample. The sums live with the clean inputs, a run with the model.

    `judge` scores the queries when success is decided by another model than the tapped one.
    `progress` reduces a run's loss curve to one number per sample.
    """

    def __init__(
        self,
        call: Call,
        judge: Callable[[Tensor], Tensor] | None,
        reject: int | None,
        progress: Callable[[Tensor], Tensor],
    ) -> None:
        clean = call.threat.clean
        self.call = call
        self.goal: Goal | None = None
        self.best = Best.none(clean)
        self.last = clean.clone()  # each sample's latest iterate, or its clean input
        self.seen = torch.zeros_like(self.best.rank, dtype=torch.bool)
        self.progress = torch.full_like(self.best.rank, math.nan)
        self._closest = self.best.rank.clone()
        self.queries = 0
        self.unmatched = 0
        self.steps = 0
        self._judge = judge
        self._reject = reject
        self._progress = progress
        self._directory: Directory | None = None
        sole = call.methods[0] if len(call.methods) == 1 else None
        self._scopes = [_Scope(torch.arange(len(clean)), sole)]
        if call.goal:
            self.aim(call.goal)

    @property
    def in_run(self) -> bool:
        return len(self._scopes) > 1

    def aim(self, goal: Goal) -> None:
        labels = goal.labels.detach().to(self.seen.device, torch.long, copy=True)
        if labels.shape != self.seen.shape:
            raise ValueError(
                f"{len(self.seen)} inputs came with labels of shape {tuple(labels.shape)}"
            )
        self.goal = replace(goal, labels=labels, reject=self._reject)

    def locate(self, clean: Tensor, labels: Tensor) -> Tensor | None:
        """The samples that these clean inputs are, if they are."""
        if self.goal is None:
            return None
        if self._directory is None:
            self._directory = Directory(self.call.threat.clean, self.goal.labels)
        return self._directory.locate(clean, labels, self.best.rank < 0)

    def open_run(self, samples: Tensor | None, method: Method | None) -> None:
        """Until `close_run`, rows are these samples (by default, the same ones as now)."""
        self._scopes.append(
            _Scope(self._scopes[-1].samples if samples is None else samples, method)
        )

    def close_run(self) -> None:
        scope = self._scopes.pop()
        if scope.run:
            self._merge(scope.samples.to(self.seen.device), scope.run)

    def finish(self) -> None:
        while self._scopes:
            self.close_run()

    def observe(self, points: Tensor, scores: Tensor, step: bool) -> None:
        """Take one model query. `step` says that the attack takes its gradient."""
        clean = self.call.threat.clean
        self.queries += len(points)
        self.steps += step
        if self.goal is None:
            if not self.call.labels_predicted or len(points) != len(clean):
                return
            self.aim(Goal(scores.argmax(1)))
            step = False
        assert self.goal is not None
        if points.shape[1:] != clean.shape[1:]:
            self.unmatched += len(points)
        elif len(points):
            scope = self._scopes[-1]
            if scope.run is None:
                threat = self.call.threat.select(scope.samples, points.device)
                scope.run = Run(
                    threat, self.goal.select(scope.samples, points.device), scope.method
                )
            device = scope.run.seen.device
            points, scores = points.detach().to(device), scores.detach().to(device)
            scope.run.observe(points, scores, self._judge(points) if self._judge else scores, step)

    def _merge(self, samples: Tensor, run: Run) -> None:
        device = samples.device
        rank = run.best.rank.to(device)
        self.best.rank = (
            self.best.rank.to(rank.dtype) if rank.dtype == torch.float64 else self.best.rank
        )
        better = rank < self.best.rank[samples]
        winners = samples[better]
        self.best.points[winners] = run.best.points.to(device)[better]
        self.best.rank[winners] = rank[better].to(self.best.rank.dtype)
        self.best.predicted[winners] = run.best.predicted.to(device)[better]
        self.seen[samples] |= run.seen.to(device)
        self.unmatched += int(run.unmatched)
        if run.last is not None:
            valid = run.region.contains(run.last).to(device)
            self.last[samples[valid]] = run.last.to(self.last)[valid]
        curve = run.curve()
        if curve is not None:
            # The restart that came closest counts. One towards a hopeless class may never settle.
            progress, rank = self._progress(curve).to(self.progress), rank.to(self._closest)
            closer = progress.isfinite() & (rank <= self._closest[samples])
            self.progress[samples[closer]] = progress[closer]
            self._closest[samples[closer]] = rank[closer]
