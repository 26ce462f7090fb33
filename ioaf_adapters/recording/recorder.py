"""Sees every model query of one attack call, and keeps a summary for each sample.

The recorder keeps each sample's best point and one loss per step, and never the whole path. It runs
at every step of the user's attack, so it must add little work and not wait for the device.

Many attacks work in several runs: restarts, target classes or members of an ensemble, each perhaps
on only the samples that are left. An adapter marks them with `open_run` and `close_run`. An
`AttackRun` summarises each, and the recorder merges it into the summary of the call.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import (
    CPU,
    BestPoints,
    Cost,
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
from ..core.references import copied
from .call import Call, Family, Method, stepping
from .loss_detection import LossDetector
from .recording import Recording, RunLosses
from .repeats import Repeats
from .rows import ContentIndex
from .run import AttackRun, Tally

Scorer = Callable[[Tensor, Tensor | None], Tensor]
"""A scorer maps points to their scores. It is told their samples if the task has references."""


@dataclass
class _OpenRun:
    samples: Tensor
    method: Method | None
    run: AttackRun | None = None  # It is made at the first query, which tells us the device.


class Recorder:
    """Summarises one call. Its points are on the clean inputs' device, and a run's on the model's.

    `scorer` queries the attacked model without the program noticing. `judge` scores each query
    again, where the scores that the attack sees do not decide success. `reject` is the user's
    reject class or detector.
    """

    def __init__(
        self,
        call: Call,
        scorer: Scorer,
        rescorer: Scorer | None = None,
        reject: int | Detector | None = None,
    ) -> None:
        self.call = call
        self._scorer = scorer
        self._rescorer = rescorer
        self._reject = reject
        self._device = call.threat.clean.device
        self._sample_count = call.threat.clean.shape[0]
        # A run on all samples in order holds this very tensor, so that `is` recognises it.
        self._all_samples = row_numbers(self._sample_count)

        self._tally = Tally.none(self._sample_count)
        self._last_points = call.threat.clean
        self._owns_last_points = False
        self._curves: list[RunLosses] = []
        # This is each sample's best rank in the run whose loss curve counts for it.
        self._rank_of_curve = np.full(self._sample_count, np.inf)
        self._queries = 0
        self._passes = 0
        self._unmatched_rows = 0
        self._gradient_steps = 0
        self._batch_sizes: set[int] = set()
        self._finds_batch_size = call.model.batch_size is None
        if call.model.batch_size:  # The attack's own setting may exceed what it has been given.
            call.model.batch_size = min(call.model.batch_size, self._sample_count)
        self._loss_detector = LossDetector()
        self._repeats = Repeats()
        self._index: ContentIndex | None = None

        sole_method = call.methods[0] if len(call.methods) == 1 else None
        self._open_runs = [_OpenRun(self._all_samples, sole_method)]  # The innermost is the last.
        if call.goal:
            self.set_goal(call.goal)

    @cached_property
    def best(self) -> BestPoints:
        """These are the best points of the runs that are closed."""
        return BestPoints.none(self.call.threat.clean)

    @property
    def goal(self) -> Goal | None:
        return self.call.goal

    @property
    def has_detector(self) -> bool:
        """This says that only the judge's scores have the reject class."""
        return callable(self._reject)

    @property
    def rescores_queries(self) -> bool:
        """This says that each observed query leads to one of ours."""
        return self._rescorer is not None

    @property
    def observed_loss(self) -> Loss:
        """This is the loss that an unknown attack's gradient has shown, or `losses.UNKNOWN`."""
        return self._loss_detector.loss

    @property
    def in_run(self) -> bool:
        """This says that `open_run` was called, and its run is not closed yet."""
        return len(self._open_runs) > 1

    def set_goal(self, goal: Goal) -> None:
        """Give the call its goal, with our own copy of the labels and the user's reject class."""
        if goal.labels.shape[:1] != (self._sample_count,):
            raise ValueError(
                f"{self._sample_count} inputs came with labels of shape {tuple(goal.labels.shape)}"
            )
        dtype = torch.float if goal.has_tags else torch.long
        goal = replace(goal, labels=goal.labels.to(self._device, dtype, copy=True))
        self.call.model.readout.tags = goal.has_tags
        self.call = replace(self.call, goal=goal.with_reject(self._reject))

    def predict_labels(self) -> None:
        """Take the model's predictions on the clean inputs as labels, if the call has none yet."""
        if self.goal is None:
            self.set_goal(Goal.from_predictions(self._scorer(self.call.threat.clean, None)))

    def locate(self, clean: Tensor, labels: Tensor) -> Tensor | None:
        """Return the sample that each of these clean inputs is, or None if any is not one."""
        if self.goal is None:
            return None
        if self._index is None:
            self._index = ContentIndex(self.call.threat.clean, self.goal.classes)
        if not self.goal.is_classification:
            labels = clean.new_zeros(len(clean)).long()
        elif self.goal.has_tags:
            labels = Goal(labels).classes
        return self._index.locate(clean, labels, self.best.rank < 0)

    def open_run(self, samples: Tensor | None, method: Method | None) -> None:
        """Begin a run whose rows are these samples, or by default those of the present run."""
        if samples is None:
            samples = self._open_runs[-1].samples
        if samples.device == CPU and torch.equal(samples, self._all_samples):
            samples = self._all_samples
        self._open_runs.append(_OpenRun(samples, method))

    def close_run(self) -> None:
        """End the innermost run, and merge what it found into the call's summary."""
        closed = self._open_runs.pop()
        if closed.run:
            self._merge(closed.samples, closed.run)

    def close(self, gradient_steps: int | None = None) -> None:
        """Close all runs, and give an "observed" attack the family and loss that it has shown.

        `gradient_steps` is for a caller who knows that some queries led to no gradient.
        """
        while self._open_runs:
            self.close_run()
        if gradient_steps is not None:
            self._gradient_steps = gradient_steps
        if "observed" in self.call.families:
            methods = tuple(map(self._as_observed, self.call.methods))
            self.call = replace(self.call, methods=methods)

    def finish(self, returned: Tensor, gradient_steps: int | None = None) -> Recording:
        """`close` the recorder, and return the recording of a call that `returned` these points."""
        self.close(gradient_steps)
        our_batch_size = min(self._sample_count, self.call.model.batch_size or self._sample_count)
        return Recording(
            call=self.call,
            returned=returned,
            best=self.best,
            latest=self._last_points,
            seen=self._tally.seen,
            escaped=self._tally.escaped,
            first_success=self._tally.first_success,
            curves=tuple(self._curves),
            cost=Cost(self._queries, self._passes),
            unmatched=self._unmatched_rows,
            gradient_steps=self._gradient_steps,
            repeats=self._repeats.count,
            is_uneven=bool(self._batch_sizes - {our_batch_size}),
        )

    def present_samples(self) -> tuple[Tensor, Tensor]:
        """Return the samples of the present run, and which of them are broken; shape (rows,)."""
        innermost = self._open_runs[-1]
        samples = innermost.samples.to(self._device)
        is_broken = self.best.rank[samples] < 0
        if innermost.run:
            is_broken = is_broken | (innermost.run.best.rank < 0).to(is_broken)
        return samples, is_broken

    def observe_gradient(self, scores: Tensor, sent: Tensor | None, samples: Tensor) -> None:
        """Take the gradient that an observed attack's loss has already sent into these scores."""
        if self.goal and self.goal.is_classification:
            self._loss_detector.observe(scores, sent, self.goal.select(samples))

    def observe_final_check(self, queries: int = 0) -> None:
        """Note that the library scored its result. That is no candidate: it may mark a failure."""
        self._tally.seen[:] = True
        if queries:
            self._queries += queries
            self._passes += 1

    def visit(self, points: Tensor, step: bool = False) -> None:
        """Score and `observe` an iterate that the attack does not score itself."""
        positions = self._positions_of(points)
        self.observe(points, self._scorer(points, self._samples_at(positions)), step, positions)

    def observe_output(self, points: Tensor, output: Any, step: bool) -> None:
        """`observe` a query whose output is as the model gave it."""
        readout = self.call.model.readout
        references = self.call.threat.references
        if references is None:
            self.observe(points, readout(output, len(points)), step)
        elif len(points) and points.shape[1:] == self.call.threat.clean.shape[1:]:
            positions = self._positions_of(points)
            samples = self._samples_at(positions)
            assert samples is not None
            scores = readout(copied(output), len(points), references.select(samples))
            self.observe(points, scores, step, positions)

    def _positions_of(self, points: Tensor) -> Tensor | None:
        """Return each row's position in the present run, if its reference depends on that."""
        if self.call.threat.references is None:
            return None
        run = self._present_run(points.device)
        return run.samples_of(points.detach().to(run.device))

    def _samples_at(self, positions: Tensor | None) -> Tensor | None:
        """Return the samples at these positions of the present run, or at all, for a `Scorer`."""
        if self.call.threat.references is None:
            return None
        samples = self._open_runs[-1].samples
        return samples if positions is None else samples[positions.to(samples.device)]

    def observe(
        self, points: Tensor, scores: Tensor, step: bool, samples: Tensor | None = None
    ) -> None:
        """Take one query, whose points have shape (rows, ...) and scores (rows, classes).

        With `step`, the attack takes its gradient. `samples` are those of its rows, if the caller
        knows them.
        """
        rows = points.shape[0]
        self._count_query(rows, is_step=step)
        if self.goal is None:
            if not self.call.labels_predicted:
                return
            if self._take_labels_from(points, scores):
                step = False  # The library made that query only to choose its labels.
        if points.shape[1:] != self.call.threat.clean.shape[1:]:
            self._unmatched_rows += rows
            return
        if not rows:
            return
        run = self._present_run(points.device)
        is_unknown_attack = run.method and run.method.family == "observed"
        if step and is_unknown_attack and rows == run.samples and samples is None:
            self._loss_detector.await_gradient(scores, run.goal)
            self._repeats.observe(points)
        points = points.detach().to(run.device)
        scores = scores.detach().to(run.device)
        judged = scores
        if self._rescorer:
            of_call = self._samples_at(samples)
            with self._pass_kept(points, scores, of_call):
                judged = self._rescorer(points, of_call)
        run.observe(points, scores, judged, step, samples)

    def _count_query(self, rows: int, *, is_step: bool) -> None:
        self._queries += rows
        self._passes += 1
        if is_step:
            self._gradient_steps += 1
        if rows and rows not in self._batch_sizes:
            self._batch_sizes.add(rows)
            if self._finds_batch_size:
                self.call.model.batch_size = max(self._batch_sizes)

    def _take_labels_from(self, points: Tensor, scores: Tensor) -> bool:
        """Set the predicted labels at the first query. Return whether it had the clean inputs."""
        clean = self.call.threat.clean
        if points.shape == clean.shape and torch.equal(points.to(clean), clean):
            self.set_goal(Goal.from_predictions(scores))
            return True
        with self._pass_kept(points, scores):
            self.predict_labels()
        return False

    def _pass_kept(
        self, points: Tensor, scores: Tensor, samples: Tensor | None = None
    ) -> AbstractContextManager[None]:
        """Protect the pass that the attack has just made from our queries in this block."""
        return outputs_kept([scores], lambda: self._scorer(points.detach(), samples))

    def _present_run(self, device: torch.device) -> AttackRun:
        innermost = self._open_runs[-1]
        if innermost.run is None:
            assert self.goal is not None
            method = innermost.method
            if method and method.family == "observed" and not method.loss:
                method = replace(method, loss=_once_detected(self._loss_detector))
            threat = self.call.threat
            goal = self.goal
            if innermost.samples is not self._all_samples or device != self._device:
                threat = threat.select(innermost.samples, device)
                goal = goal.select(innermost.samples, device)
            innermost.run = AttackRun(threat, goal, method)
        return innermost.run

    def _as_observed(self, method: Method) -> Method:
        if method.family != "observed":
            return method
        if not self._gradient_steps:
            return replace(method, family="black_box", loss=None)
        family: Family = stepping(self._gradient_steps)
        if self.call.threat.minimal:
            family = "minimum_norm"
        return replace(method, family=family, loss=method.loss or self._loss_detector.loss)

    def _merge(self, samples: Tensor, run: AttackRun) -> None:
        best = run.best
        tally = run.tally
        if run.device != self._device:
            best = best.to(self._device)
        if samples is not self._all_samples:
            self.best.offer(best, samples)
            self._tally.add(tally, on_host(samples))
        else:
            if "best" in vars(self):
                self.best.offer(best)
            else:  # `self.best` was never made, so we save a copy of the inputs.
                self.best = best
            self._tally.add(tally, slice(None))
        self._unmatched_rows += int(run.unmatched)
        if run.last is not None and self.call.keeps_last:
            self._keep_last(run.last.to(self._last_points), samples)
        self._keep_curves(run, samples, tally)

    def _keep_last(self, points: Tensor, samples: Tensor) -> None:
        if samples is self._all_samples:
            self._last_points = points
            self._owns_last_points = False
            return
        if not self._owns_last_points:
            self._last_points = self._last_points.clone()
            self._owns_last_points = True
        self._last_points[samples.to(self._device)] = points

    def _keep_curves(self, run: AttackRun, samples: Tensor, tally: Tally) -> None:
        """The run that came closest counts, since one towards a hopeless class may never settle."""
        if not run.method or not run.curves:
            return
        curves = run.curves.table()
        if curves is None:
            return
        table = on_host(precise(curves))
        numbers = on_host(samples)
        best_step = tally.best_step // (run.method.averaged + run.method.skipped)
        has_curve = np.isfinite(table).sum(0) > 1
        is_kept = has_curve & (tally.rank <= self._rank_of_curve[numbers])
        self._rank_of_curve[numbers[is_kept]] = tally.rank[is_kept]
        self._curves.append(
            RunLosses(
                numbers[is_kept], table[:, is_kept], best_step[is_kept], rounding(curves.dtype)
            )
        )


def _once_detected(detector: LossDetector) -> Loss:
    """Return a loss that computes whichever one the detector has recognised by then."""
    return replace(losses.UNKNOWN, of=lambda scores, goal: detector.loss.of(scores, goal))
