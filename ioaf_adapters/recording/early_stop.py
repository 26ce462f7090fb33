"""Implements the option `early_stop`, which sends only the unbroken rows through the model.

Most attacks go on with a sample after they have broken it. An adapter puts `EarlyStop` between the
attack and its model, to save those queries. The attack still gets a full batch of scores, in which
each broken row has its latest real ones. What the attack then returns for such a row means nothing,
so the recorder's best point takes its place.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core import Goal, Model, ModelState, per_row
from ..core.mixed_rows import mixes_rows
from .call import Call
from .outcome import Fix
from .recorder import Recorder
from .recording import Recording

_TESTED_ROWS = 4
# The model gets only these shares of the attack's batch, since cuDNN's autotuner and
# `torch.compile` pay for each new size.
_BATCH_SHARES = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 5 / 8, 3 / 4, 1)


class NoneLeft(BaseException):
    """Ends the library's call. It is no `Exception`, so that no handler of the library takes it."""


def why_attack_cannot_stop(call: Call) -> str | None:
    """Return why broken samples cannot be left out under this attack, or None if they can."""
    if call.model.backend:
        return "it works only on models of PyTorch"
    if call.threat.minimal:
        return "the attack minimises the norm, so it goes on after a success"
    if "iterative" not in call.families:
        return "it skips only the steps of a known iterative gradient attack"
    if call.rescore or call.threat.references:
        return "success is judged on other scores than those that the attack sees"
    if not call.independent:
        return "the attack makes further use of its broken samples"
    return None


def why_model_cannot_stop(call: Call, state: ModelState) -> str | None:
    """Return why broken samples cannot be left out on this model. It makes a few queries."""
    clean = call.threat.clean[:_TESTED_ROWS]
    if call.model.is_random(clean):
        return "the model is random, so a success may be a lucky draw"
    if state.mixes_rows() or mixes_rows(call.model, call.threat):
        return "the model's scores depend on the other rows of the batch"
    return None


def _padded_size(rows: int, batch_size: int) -> int:
    """Return the smallest of our few batch sizes that has room for so many rows."""
    if not rows:
        return 0
    sizes = (math.ceil(batch_size * share) for share in _BATCH_SHARES)
    return next(size for size in sizes if size >= rows)


class EarlyStop:
    """Stands in for the model. A broken row's old scores cannot displace its best point.

    With `may_end`, it raises `NoneLeft` once every sample of the call is broken.
    """

    def __init__(self, recorder: Recorder, may_end: bool) -> None:
        self._recorder = recorder
        self._may_end = may_end
        # These three have a row for each sample of the call.
        self._latest_scores: Tensor | None = None
        self._has_scores = torch.zeros_like(recorder.best.rank, dtype=torch.bool)
        self._is_stopped = torch.zeros_like(self._has_scores)

    def fix(self) -> Fix:
        """Return the best points, to be written over the library's rows for stopped samples."""
        best = self._recorder.best
        return Fix(best.points, self._is_stopped, best.predicted, success=self._is_stopped)

    def restore(self, recording: Recording) -> Recording:
        """Return the recording as if the attack had returned the stopped samples' best points."""
        best_points = recording.best.points
        is_stopped = per_row(self._is_stopped, best_points)
        return replace(
            recording,
            call=replace(recording.call, stopped_early=True),
            returned=best_points.where(is_stopped, recording.returned.to(best_points)),
            stopped=self._is_stopped,
            library_successes=None,  # The library did not score these points.
        )

    def __call__(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        """Return what the attack gets in place of `model(inputs)`."""
        samples, is_broken = self._recorder.present_samples()
        is_step = isinstance(inputs, Tensor) and Model.is_differentiated(inputs)
        if not is_step or len(inputs) != len(samples):
            return model(inputs)
        is_skipped = is_broken & self._has_scores[samples]
        active_rows = (~is_skipped).nonzero()[:, 0].to(inputs.device)
        size = _padded_size(len(active_rows), len(inputs))
        if self._latest_scores is None or size == len(inputs):
            output = model(inputs)
        else:
            self._is_stopped = self._is_stopped.index_fill(0, samples[is_skipped], True)
            if self._may_end and not len(active_rows) and self._all_broken(samples, is_broken):
                raise NoneLeft
            output = _with_some_gradient(self._latest_scores, samples, inputs)
            if len(active_rows):
                real_scores = _query_padded(model, inputs.index_select(0, active_rows), size)
                output = output.index_put((active_rows.to(real_scores.device),), real_scores)
        self._remember(output, samples)
        return output

    def _all_broken(self, samples: Tensor, is_broken: Tensor) -> bool:
        """Return whether the call has no unbroken sample, in this run of the attack or outside."""
        was_broken = self._recorder.best.rank < 0
        return bool(was_broken.index_put((samples,), is_broken).all())

    def _remember(self, output: Any, samples: Tensor) -> None:
        if not isinstance(output, Tensor) or output.ndim != 2:
            return
        if self._latest_scores is None:
            self._latest_scores = output.new_zeros(len(self._has_scores), Goal.class_count(output))
        self._latest_scores[samples.to(output.device)] = output.detach()
        self._has_scores = self._has_scores.index_fill(0, samples, True)


def _with_some_gradient(scores: Tensor, samples: Tensor, inputs: Tensor) -> Tensor:
    """Return these samples' scores, with an arbitrary gradient to their inputs.

    Some gradient must reach each row, or attacks that normalise it would divide by zero.
    """
    zero = (inputs - inputs.detach()).flatten(1).sum(1, keepdim=True).to(scores)
    slope = torch.linspace(0, 1, Goal.class_count(scores), device=zero.device).to(zero)
    return scores[samples.to(zero.device)] + zero * slope


def _query_padded(model: Callable[[Any], Any], rows: Tensor, size: int) -> Tensor:
    """Return the scores of these rows, from a batch of that size that repeats the first one."""
    filling = rows.detach()[:1].expand(size - len(rows), *rows.shape[1:])
    scores: Tensor = model(torch.cat([rows, filling]))[: len(rows)]
    return scores
