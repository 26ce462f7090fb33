"""The streaming recorder: sees every model query of one call, and keeps no path."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..core import (
    CPU,
    BestPoints,
    Detector,
    Goal,
    Loss,
    losses,
    on_host,
    precise,
    rounding,
    row_numbers,
)
from ..core.cuda import outputs_kept
from .call import Call, Family, Method, stepping
from .loss_detection import LossDetector
from .recording import Recording, RunLosses
from .repeats import Repeats
from .rows import ContentIndex
from .run import Run, Tally

Scorer = Callable[[Tensor], Tensor]


@dataclass
class _Scope:
    samples: Tensor
    method: Method | None
    run: Run | None = None  # made at the first query, which tells us the device


class Recorder:
    """Sums up a call per sample. Its points live with the clean inputs, a run's with the model.

    `scorer` queries the attacked model unnoticed. `judge` scores the queries when success is
    decided by another model than the tapped one.
    """

    def __init__(
        self,
        call: Call,
        scorer: Scorer,
        judge: Scorer | None = None,
        reject: int | Detector | None = None,
    ) -> None:
        self.call, self._device = call, call.threat.clean.device
        self._scorer, self._judge, self._reject = scorer, judge, reject
        samples = call.threat.clean.shape[0]
        self._everyone, self._tally = row_numbers(samples), Tally.none(samples)
        self._last, self._owns_last = call.threat.clean, False
        self._curves: list[RunLosses] = []
        self._closest = np.full(samples, np.inf)  # the rank in the run whose curve counts
        self._queries = self._unmatched = self._steps = 0
        self._sizes: set[int] = set()  # of its batches
        self._finds_batch_size = call.model.batch_size is None
        self._detector, self._repeats = LossDetector(), Repeats()
        self._index: ContentIndex | None = None
        sole = call.methods[0] if len(call.methods) == 1 else None
        self._scopes = [_Scope(self._everyone, sole)]
        if call.goal:
            self.set_goal(call.goal)

    @cached_property
    def best(self) -> BestPoints:
        """Of the runs that are closed."""
        return BestPoints.none(self.call.threat.clean)

    @property
    def goal(self) -> Goal | None:
        return self.call.goal

    @property
    def has_detector(self) -> bool:
        """Then the reject class is in the judge's scores alone."""
        return callable(self._reject)

    @property
    def has_judge(self) -> bool:
        """Then each observed query leads to one of ours."""
        return self._judge is not None

    @property
    def observed_loss(self) -> Loss:
        return self._detector.loss

    @property
    def in_run(self) -> bool:
        return len(self._scopes) > 1

    def set_goal(self, goal: Goal) -> None:
        labels, count = goal.labels, len(self._closest)
        if labels.shape[:1] != (count,):
            raise ValueError(f"{count} inputs came with labels of shape {tuple(labels.shape)}")
        labels = labels.to(self._device, torch.float if goal.has_tags else torch.long, copy=True)
        self.call.model.readout.tags = goal.has_tags
        self.call = replace(self.call, goal=replace(goal, labels=labels).with_reject(self._reject))

    def locate(self, clean: Tensor, labels: Tensor) -> Tensor | None:
        """The samples that these clean inputs are, if they are; shape (rows,)."""
        if self.goal is None:
            return None
        self._index = self._index or ContentIndex(self.call.threat.clean, self.goal.classes)
        labels = Goal(labels).classes if self.goal.has_tags else labels
        return self._index.locate(clean, labels, self.best.rank < 0)

    def open_run(self, samples: Tensor | None, method: Method | None) -> None:
        """Until `close_run`, rows are these samples (by default, the same ones as now)."""
        samples = self._scopes[-1].samples if samples is None else samples
        is_whole = samples.device == CPU and torch.equal(samples, self._everyone)
        self._scopes.append(_Scope(self._everyone if is_whole else samples, method))

    def close_run(self) -> None:
        scope = self._scopes.pop()
        if scope.run:
            self._merge(scope.samples, scope.run)

    def close(self, gradient_steps: int | None = None) -> None:
        """Close all runs, and put what was observed in the place of what was not known.

        `gradient_steps` is for a caller who knows that some queries led to no gradient.
        """
        while self._scopes:
            self.close_run()
        self._steps = self._steps if gradient_steps is None else gradient_steps
        if "observed" in self.call.families:
            self.call = replace(self.call, methods=tuple(map(self._resolved, self.call.methods)))

    def finish(self, returned: Tensor, gradient_steps: int | None = None) -> Recording:
        self.close(gradient_steps)
        tally, samples = self._tally, len(self._closest)
        path = self.best, self._last, tally.seen, tally.escaped, tally.first_success
        counts = self._queries, self._unmatched, self._steps, self._repeats.count
        is_uneven = bool(self._sizes - {min(samples, self.call.model.batch_size or samples)})
        return Recording(self.call, returned, *path, tuple(self._curves), *counts, is_uneven)

    def present(self) -> tuple[Tensor, Tensor]:
        """The samples of the current run, and which of them are broken; both of shape (rows,)."""
        scope = self._scopes[-1]
        samples = scope.samples.to(self._device)
        broken = self.best.rank[samples] < 0
        return samples, broken | (scope.run.best.rank < 0).to(broken) if scope.run else broken

    def observe_gradient(self, scores: Tensor, sent: Tensor | None, samples: Tensor) -> None:
        """Take the gradient that an observed attack's loss has already sent into these scores."""
        if self.goal:
            self._detector.observe(scores, sent, self.goal.select(samples))

    def predict_labels(self) -> None:
        """Where the attack has none but the model's predictions on the clean inputs."""
        if self.goal is None:
            self.set_goal(Goal(Goal.predicted(self._scorer(self.call.threat.clean))))

    def observe_final_check(self, queries: int = 0) -> None:
        """The library scored its result. That is no candidate: it may be a mark of failure."""
        self._tally.seen[:] = True
        self._queries += queries

    def visit(self, points: Tensor, step: bool = False) -> None:
        """Take an iterate that the attack does not score itself."""
        self.observe(points, self._scorer(points), step)

    def observe(
        self, points: Tensor, scores: Tensor, step: bool, samples: Tensor | None = None
    ) -> None:
        """Take one query: (rows, ...) and (rows, classes). With `step`, its gradient is taken.

        `samples` are those of its rows, if the caller knows them.
        """
        clean, rows = self.call.threat.clean, points.shape[0]
        self._queries += rows
        self._steps += step
        if rows and rows not in self._sizes:
            self._sizes.add(rows)
            if self._finds_batch_size:
                self.call.model.batch_size = max(self._sizes)
        if self.goal is None:
            if not self.call.labels_predicted:
                return
            is_clean = points.shape == clean.shape and torch.equal(points.to(clean), clean)
            if is_clean:
                self.set_goal(Goal(Goal.predicted(scores)))
            else:
                with self._pass_kept(points, scores):
                    self.predict_labels()
            step = step and not is_clean
        if points.shape[1:] != clean.shape[1:]:
            self._unmatched += rows
        elif rows:
            run = self._current_run(points.device)
            observed = run.method and run.method.family == "observed"
            if step and observed and rows == run.samples and samples is None:
                self._detector.await_gradient(scores, run.goal)
                self._repeats.observe(points)
            points, scores = points.detach().to(run.device), scores.detach().to(run.device)
            judged = scores
            if self._judge:
                with self._pass_kept(points, scores):
                    judged = self._judge(points)
            run.observe(points, scores, judged, step, samples)

    def _pass_kept(self, points: Tensor, scores: Tensor) -> AbstractContextManager[None]:
        """Protect the pass that the attack has just made from our queries in this block."""
        return outputs_kept([scores], lambda: self._scorer(points.detach()))

    def _current_run(self, device: torch.device) -> Run:
        scope, detector = self._scopes[-1], self._detector
        if scope.run is None:
            assert self.goal is not None
            method = scope.method
            if method and method.family == "observed" and not method.loss:
                loss = replace(losses.UNKNOWN, of=lambda *given: detector.loss.of(*given))
                method = replace(method, loss=loss)
            threat, goal = self.call.threat, self.goal
            if scope.samples is not self._everyone or device != self._device:
                threat = threat.select(scope.samples, device)
                goal = goal.select(scope.samples, device)
            scope.run = Run(threat, goal, method)
        return scope.run

    def _resolved(self, method: Method) -> Method:
        if method.family != "observed":
            return method
        if not self._steps:
            return replace(method, family="black_box", loss=None)
        family: Family = "minimum_norm" if self.call.threat.minimal else stepping(self._steps)
        return replace(method, family=family, loss=method.loss or self._detector.loss)

    def _merge(self, samples: Tensor, run: Run) -> None:
        is_whole, best, tally = samples is self._everyone, run.best, run.tally
        best = best if run.device == self._device else best.to(self._device)
        if is_whole and "best" not in vars(self):
            self.best = best
        else:
            self.best.offer(best, None if is_whole else samples)
        self._tally.add(tally, slice(None) if is_whole else on_host(samples))
        self._unmatched += int(run.unmatched)
        if run.last is not None and self.call.keeps_last:
            self._keep_last(run.last.to(self._last), None if is_whole else samples)
        if run.method and run.curves and (curve := run.curves.table()) is not None:
            best_step = tally.best_step // (run.method.averaged + run.method.skipped)
            table, noise = on_host(precise(curve)), rounding(curve.dtype)
            self._keep_curves(RunLosses(on_host(samples), table, best_step, noise), tally.rank)

    def _keep_last(self, points: Tensor, samples: Tensor | None) -> None:
        if samples is None:
            self._last, self._owns_last = points, False
            return
        if not self._owns_last:
            self._last, self._owns_last = self._last.clone(), True
        self._last[samples.to(self._device)] = points

    def _keep_curves(self, run: RunLosses, rank: np.ndarray) -> None:
        """The restart that came closest counts. One towards a hopeless class may never settle."""
        closer = (np.isfinite(run.losses).sum(0) > 1) & (rank <= self._closest[run.samples])
        self._closest[samples := run.samples[closer]] = rank[closer]
        kept = run.losses[:, closer], run.best_step[closer], run.rounding
        self._curves.append(RunLosses(samples, *kept))
