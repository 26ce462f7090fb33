"""The streaming recorder: sees every model query of one call, and keeps no path."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .call import Call, Family, Method, stepping
from .goal import Goal
from .losses import UNKNOWN
from .rows import Directory
from .run import Best, Run
from .sniffer import Sniffer

Scorer = Callable[[Tensor], Tensor]


@dataclass
class _Scope:
    samples: Tensor
    method: Method | None
    run: Run | None = None  # made at the first query, which tells us the device


class Recorder:
    """Sums up a call per sample. The sums live with the clean inputs, a run with the model.

    `scorer` queries the attacked model unnoticed.
    `judge` scores the queries when success is decided by another model than the tapped one.
    `progress` reduces a run's loss curve to one number per sample.
    """

    def __init__(
        self,
        call: Call,
        scorer: Scorer,
        judge: Scorer | None,
        reject: int | None,
        progress: Callable[[Tensor], Tensor],
    ) -> None:
        clean = call.threat.clean
        self.call = call
        self.goal: Goal | None = None
        self.best = Best.none(clean)
        self.last = clean.clone()  # each sample's latest iterate, or its clean input
        self.seen = torch.zeros_like(self.best.rank, dtype=torch.bool)
        self.escaped = self.seen.clone()
        self.wait = torch.zeros_like(self.best.predicted)
        self.progress = torch.full_like(self.best.rank, math.nan)
        self._curves: list[tuple[Tensor, Tensor, Tensor]] = []  # samples, losses, best steps
        self._closest = self.best.rank.clone()
        self.queries = 0
        self.unmatched = 0
        self.steps = 0
        self._scorer = scorer
        self._judge = judge
        self._sniffer = Sniffer()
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
        """Close all runs, and put what was observed in the place of what was not known."""
        while self._scopes:
            self.close_run()
        self.call = replace(self.call, methods=tuple(map(self._resolved, self.call.methods)))

    def hear(self, scores: Tensor, sent: Tensor | None) -> None:
        """Take the gradient that an observed attack's loss has already sent into these scores."""
        if self.goal:
            self._sniffer.hear(scores, sent, self.goal)

    def present(self) -> tuple[Tensor, Tensor]:
        """The samples of the current run, and which of them are broken."""
        scope = self._scopes[-1]
        samples = scope.samples.to(self.seen.device)
        broken = self.best.rank[samples] < 0
        return samples, broken | (scope.run.best.rank < 0).to(broken) if scope.run else broken

    def all_broken(self) -> bool:
        samples, broken = self.present()
        return bool((self.best.rank < 0).index_put((samples,), broken).all())

    def curve_of(self, sample: int) -> tuple[Tensor, int] | None:
        """The losses in the run that came closest for this sample, and that run's best step."""
        for samples, losses, best in reversed(self._curves):
            for column in (samples == sample).nonzero()[:, 0].tolist():
                return losses[:, column], int(best[column])
        return None

    def visit(self, points: Tensor, step: bool = False) -> None:
        """Take an iterate that the attack does not score itself."""
        self.observe(points, self._scorer(points), step)

    def observe(self, points: Tensor, scores: Tensor, step: bool) -> None:
        """Take one model query. `step` says that the attack takes its gradient."""
        clean = self.call.threat.clean
        self.queries += len(points)
        self.steps += step
        if self.goal is None:
            if not self.call.labels_predicted:
                return
            is_clean = points.shape == clean.shape and torch.equal(points.to(clean), clean)
            self.aim(Goal((scores if is_clean else self._scorer(clean)).argmax(1)))
            step = step and not is_clean
        if points.shape[1:] != clean.shape[1:]:
            self.unmatched += len(points)
        elif len(points):
            run = self._current_run(points.device)
            if step and run.method and run.method.family == "observed":
                self._sniff(run, points, scores)
            device = run.seen.device
            points, scores = points.detach().to(device), scores.detach().to(device)
            run.observe(points, scores, self._judge(points) if self._judge else scores, step)

    def _current_run(self, device: torch.device) -> Run:
        scope = self._scopes[-1]
        if scope.run is None:
            assert self.goal is not None
            method = scope.method
            if method and method.family == "observed" and not method.loss:
                sniffer = self._sniffer
                loss = replace(UNKNOWN, of=lambda scores, goal: sniffer.loss.of(scores, goal))
                method = replace(method, loss=loss)
            threat = self.call.threat.select(scope.samples, device)
            scope.run = Run(threat, self.goal.select(scope.samples, device), method)
        return scope.run

    def _sniff(self, run: Run, points: Tensor, scores: Tensor) -> None:
        if len(points) == len(run.seen):
            self._sniffer.listen(scores, run.goal)

    def _resolved(self, method: Method) -> Method:
        if method.family != "observed":
            return method
        if not self.steps:
            return replace(method, family="black_box", loss=None)
        family: Family = "minimum_norm" if self.call.threat.minimal else stepping(self.steps)
        return replace(method, family=family, loss=method.loss or self._sniffer.loss)

    def _merge(self, samples: Tensor, run: Run) -> None:
        device = samples.device
        rank = run.best.rank.to(device)
        self.best.rank = (
            self.best.rank.to(rank.dtype) if rank.dtype == torch.float64 else self.best.rank
        )
        self.wait[samples] += run.wait.to(device) * (self.best.rank[samples] >= 0)
        better = rank < self.best.rank[samples]
        winners = samples[better]
        self.best.points[winners] = run.best.points.to(device)[better]
        self.best.rank[winners] = rank[better].to(self.best.rank.dtype)
        self.best.predicted[winners] = run.best.predicted.to(device)[better]
        self.seen[samples] |= run.seen.to(device)
        self.escaped[samples] |= run.escaped.to(device)
        self.unmatched += int(run.unmatched)
        if run.last is not None:
            valid = run.region.contains(run.last).to(device)
            self.last[samples[valid]] = run.last.to(self.last)[valid]
        curve = run.curves.table() if run.curves else None
        if curve is not None:
            # The restart that came closest counts. One towards a hopeless class may never settle.
            progress, rank = self._progress(curve).to(self.progress), rank.to(self._closest)
            closer = progress.isfinite() & (rank <= self._closest[samples])
            self.progress[samples[closer]] = progress[closer]
            self._closest[samples[closer]] = rank[closer]
            assert run.method is not None
            best = run.best_step.to(device) // (run.method.averaged + run.method.skipped)
            self._curves.append((samples[closer], curve.to(device)[:, closer], best[closer]))
