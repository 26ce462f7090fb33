"""The streaming recorder: sees every model query of one call, and keeps no path."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import BestPoints, Goal, losses
from .call import Call, Family, Method, stepping
from .loss_detection import LossDetector
from .recording import Recording, RunLosses
from .repeats import Repeats
from .rows import ContentIndex
from .run import Run

Scorer = Callable[[Tensor], Tensor]


@dataclass
class _Scope:
    samples: Tensor
    method: Method | None
    run: Run | None = None  # made at the first query, which tells us the device


class Recorder:
    """Sums up a call per sample. The sums live with the clean inputs, a run with the model.

    `scorer` queries the attacked model unnoticed. `judge` scores the queries when success is
    decided by another model than the tapped one.
    """

    def __init__(
        self, call: Call, scorer: Scorer, judge: Scorer | None = None, reject: int | None = None
    ) -> None:
        clean = call.threat.clean
        self.call, self.best = call, BestPoints.none(clean)
        self._scorer, self._judge, self._reject = scorer, judge, reject
        self._last = clean.clone()
        self._seen = torch.zeros_like(self.best.rank, dtype=torch.bool)
        self._escaped = self._seen.clone()
        self._first_success = torch.zeros_like(self.best.predicted)
        self._curves: list[RunLosses] = []
        self._closest = self.best.rank.clone()  # the rank in the run whose curve counts
        self._queries = self._unmatched = self._steps = 0
        self._detector, self._repeats = LossDetector(), Repeats()
        self._index: ContentIndex | None = None
        sole = call.methods[0] if len(call.methods) == 1 else None
        self._scopes = [_Scope(torch.arange(len(clean)), sole)]
        if call.goal:
            self.set_goal(call.goal)

    @property
    def goal(self) -> Goal | None:
        return self.call.goal

    @property
    def in_run(self) -> bool:
        return len(self._scopes) > 1

    def set_goal(self, goal: Goal) -> None:
        labels, count = goal.labels.detach(), len(self._seen)
        if labels.shape != self._seen.shape:
            raise ValueError(f"{count} inputs came with labels of shape {tuple(labels.shape)}")
        labels = labels.to(self._seen.device, torch.long, copy=True)
        self.call = replace(self.call, goal=replace(goal, labels=labels, reject=self._reject))

    def locate(self, clean: Tensor, labels: Tensor) -> Tensor | None:
        """The samples that these clean inputs are, if they are; shape (rows,)."""
        if self.goal is None:
            return None
        self._index = self._index or ContentIndex(self.call.threat.clean, self.goal.labels)
        return self._index.locate(clean, labels, self.best.rank < 0)

    def open_run(self, samples: Tensor | None, method: Method | None) -> None:
        """Until `close_run`, rows are these samples (by default, the same ones as now)."""
        samples = self._scopes[-1].samples if samples is None else samples
        self._scopes.append(_Scope(samples, method))

    def close_run(self) -> None:
        scope = self._scopes.pop()
        if scope.run:
            self._merge(scope.samples.to(self._seen.device), scope.run)

    def close(self, gradient_steps: int | None = None) -> None:
        """Close all runs, and put what was observed in the place of what was not known.

        `gradient_steps` is for a caller who knows that some queries led to no gradient.
        """
        while self._scopes:
            self.close_run()
        self._steps = self._steps if gradient_steps is None else gradient_steps
        self.call = replace(self.call, methods=tuple(map(self._resolved, self.call.methods)))

    def finish(self, returned: Tensor, gradient_steps: int | None = None) -> Recording:
        self.close(gradient_steps)
        path = self.best, self._last, self._seen, self._escaped, self._first_success
        counts = self._queries, self._unmatched, self._steps, self._repeats.count
        return Recording(self.call, returned, *path, tuple(self._curves), *counts)

    def present(self) -> tuple[Tensor, Tensor]:
        """The samples of the current run, and which of them are broken; both of shape (rows,)."""
        scope = self._scopes[-1]
        samples = scope.samples.to(self._seen.device)
        broken = self.best.rank[samples] < 0
        return samples, broken | (scope.run.best.rank < 0).to(broken) if scope.run else broken

    def observe_gradient(self, scores: Tensor, sent: Tensor | None) -> None:
        """Take the gradient that an observed attack's loss has already sent into these scores."""
        if self.goal:
            self._detector.observe(scores, sent, self.goal)

    def observe_final_check(self) -> None:
        """The library scored its result. That is no candidate: it may be a mark of failure."""
        self._seen.fill_(True)

    def visit(self, points: Tensor, step: bool = False) -> None:
        """Take an iterate that the attack does not score itself."""
        self.observe(points, self._scorer(points), step)

    def observe(self, points: Tensor, scores: Tensor, step: bool) -> None:
        """Take one query: (rows, ...) and (rows, classes). With `step`, its gradient is taken."""
        clean = self.call.threat.clean
        self._queries += len(points)
        self._steps += step
        if self.goal is None:
            if not self.call.labels_predicted:
                return
            is_clean = points.shape == clean.shape and torch.equal(points.to(clean), clean)
            self.set_goal(Goal(Goal.predicted(scores if is_clean else self._scorer(clean))))
            step = step and not is_clean
        if points.shape[1:] != clean.shape[1:]:
            self._unmatched += len(points)
        elif len(points):
            run = self._current_run(points.device)
            observed = run.method and run.method.family == "observed"
            if step and observed and len(points) == len(run.seen):
                self._detector.await_gradient(scores, run.goal)
                self._repeats.observe(points)
            device = run.seen.device
            points, scores = points.detach().to(device), scores.detach().to(device)
            run.observe(points, scores, self._judge(points) if self._judge else scores, step)

    def _current_run(self, device: torch.device) -> Run:
        scope, detector = self._scopes[-1], self._detector
        if scope.run is None:
            assert self.goal is not None
            method = scope.method
            if method and method.family == "observed" and not method.loss:
                loss = replace(losses.UNKNOWN, of=lambda *given: detector.loss.of(*given))
                method = replace(method, loss=loss)
            threat = self.call.threat.select(scope.samples, device)
            scope.run = Run(threat, self.goal.select(scope.samples, device), method)
        return scope.run

    def _resolved(self, method: Method) -> Method:
        if method.family != "observed":
            return method
        if not self._steps:
            return replace(method, family="black_box", loss=None)
        family: Family = "minimum_norm" if self.call.threat.minimal else stepping(self._steps)
        return replace(method, family=family, loss=method.loss or self._detector.loss)

    def _merge(self, samples: Tensor, run: Run) -> None:
        device = samples.device
        run.settle()
        unbroken = self.best.rank[samples] >= 0
        self._first_success[samples] += run.first_success.to(device) * unbroken
        self.best.offer(run.best.to(device), samples)
        self._seen[samples] |= run.seen.to(device)
        self._escaped[samples] |= run.escaped.to(device)
        self._unmatched += int(run.unmatched)
        if run.last is not None:
            valid = run.region.contains(run.last).to(device)
            self._last[samples[valid]] = run.last.to(self._last)[valid]
        if run.method and run.curves and (curve := run.curves.table()) is not None:
            # The restart that came closest counts. One towards a hopeless class may never settle.
            curve, rank = curve.to(device), run.best.rank.to(self._closest)
            closer = (curve.isfinite().sum(0) > 1) & (rank <= self._closest[samples])
            self._closest[samples[closer]] = rank[closer]
            best = run.best_step.to(device) // (run.method.averaged + run.method.skipped)
            self._curves.append(RunLosses(samples[closer], curve[:, closer], best[closer]))
