"""`early_stop`: sends only the unbroken rows through the model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core import ModelState, per_row
from .call import Call
from .outcome import Fix
from .recorder import Recorder
from .recording import Recording

_TESTED_ROWS = 4
_SIZES = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 5 / 8, 3 / 4, 1)  # of the attack's batch


class NoneLeft(BaseException):
    """Ends the library's call. No Exception, so that no handler of the library's takes it."""


def obstacle_in_attack(call: Call) -> str | None:
    """Why broken samples cannot be left out under this attack."""
    if call.threat.minimal:
        return "the attack minimises the norm, so it goes on after a success"
    if "iterative" not in call.families:
        return "it skips only the steps of a known iterative gradient attack"
    if call.rescore:
        return "success is judged on other scores than those that the attack sees"
    return None if call.independent else "the attack makes further use of its broken samples"


def obstacle_in_model(call: Call, state: ModelState) -> str | None:
    clean = call.threat.clean[:_TESTED_ROWS]
    if call.model.is_random(clean):
        return "the model is random, so a success may be a lucky draw"
    mixed = state.mixes_rows() or call.model.mixes_rows(clean)
    return "the model's scores depend on the other rows of the batch" if mixed else None


def _padded(rows: int, batch: int) -> int:
    """The next of a few sizes, since cuDNN's autotuner and `torch.compile` pay for each new one."""
    sizes = (math.ceil(batch * share) for share in _SIZES)
    return rows and next(size for size in sizes if size >= rows)


class EarlyStop:
    """A broken row gets its latest real scores, which cannot displace its best point."""

    def __init__(self, recorder: Recorder, may_end: bool) -> None:
        self._recorder, self._may_end = recorder, may_end
        self._scores: Tensor | None = None
        self._known = self._stopped = torch.zeros_like(recorder.best.rank, dtype=torch.bool)

    def fix(self) -> Fix:
        """The library's own rows for stopped samples mean nothing. These take their place."""
        best = self._recorder.best
        return Fix(best.points, self._stopped, best.predicted, self._stopped)

    def restore(self, recording: Recording) -> Recording:
        best, call = recording.best.points, replace(recording.call, stopped_early=True)
        returned = best.where(per_row(self._stopped, best), recording.returned.to(best))
        recording = replace(recording, library_successes=None)  # it did not score these points
        return replace(recording, call=call, returned=returned, stopped=self._stopped)

    def __call__(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        samples, broken = self._recorder.present()
        is_step = isinstance(inputs, Tensor) and inputs.requires_grad
        if not is_step or len(inputs) != len(samples):
            return model(inputs)
        stopped = broken & self._known[samples]
        going = (~stopped).nonzero()[:, 0].to(inputs.device)
        if self._scores is None or (size := _padded(len(going), len(inputs))) == len(inputs):
            output = model(inputs)
        else:
            self._stopped = self._stopped.index_fill(0, samples[stopped], True)
            may_end = self._may_end and not len(going)
            if may_end and (self._recorder.best.rank < 0).index_put((samples,), broken).all():
                raise NoneLeft
            # Some gradient must reach each row, or attacks that normalise it would divide by zero.
            zero = (inputs - inputs.detach()).flatten(1).sum(1, keepdim=True).to(self._scores)
            slope = torch.linspace(0, 1, self._scores.shape[1], device=zero.device).to(zero)
            output = self._scores[samples.to(zero.device)] + zero * slope
            if len(going):
                rows = inputs.index_select(0, going)
                filling = rows.detach()[:1].expand(size - len(going), *rows.shape[1:])
                real = model(torch.cat([rows, filling]))[: len(going)]
                output = output.index_put((going.to(real.device),), real)
        if isinstance(output, Tensor) and output.ndim == 2:
            if self._scores is None:
                self._scores = output.new_zeros(len(self._known), output.shape[1])
            self._scores[samples.to(output.device)] = output.detach()
            self._known = self._known.index_fill(0, samples, True)
        return output
