"""`early_stop`: sends only the unbroken rows through the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .model import Model
from .recorder import Recorder


class NoneLeft(BaseException):
    """Ends the library's call. No Exception, so that no handler of the library's takes it."""


def obstacle(call: Call) -> str | None:
    """Why broken samples cannot be spared under this attack."""
    if call.threat.minimal:
        return "the attack minimises the norm, so it goes on after a success"
    if not any(method.family == "iterative" for method in call.methods):
        return "it spares only the steps of a known iterative gradient attack"
    if call.rescore:
        return "success is judged on other scores than those that the attack sees"
    return (
        None if call.sparable else "the attack's later runs depend on what the earlier ones return"
    )


def mixes_rows(model: Model, clean: Tensor) -> bool:
    rows = clean[:4]
    together, apart = (
        model.scores(rows)[: len(rows) // 2],
        model.scores(rows[: len(rows) // 2 or 1]),
    )
    noise = 1e-2 * float(apart.nan_to_num(0, 0, 0).abs().max())
    return len(rows) > 1 and not torch.allclose(together, apart, rtol=0, atol=noise, equal_nan=True)


class Thrift:
    """A broken row gets its latest real scores, which cannot displace its best point."""

    def __init__(self, recorder: Recorder, may_end: bool) -> None:
        self._recorder, self._may_end = recorder, may_end
        self._scores: Tensor | None = None
        self._known = self.spared = torch.zeros_like(recorder.seen)

    def __call__(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        samples, broken = self._recorder.present()
        if (
            not isinstance(inputs, Tensor)
            or not inputs.requires_grad
            or len(inputs) != len(samples)
        ):
            return model(inputs)
        spared = broken & self._known[samples]
        going = (~spared).nonzero()[:, 0].to(inputs.device)
        if self._scores is None or len(going) == len(inputs):
            output = model(inputs)
        else:
            self.spared = self.spared.index_fill(0, samples[spared], True)
            if not len(going) and self._may_end and self._recorder.all_broken():
                raise NoneLeft
            # Some gradient must reach each row, or attacks that normalise it would divide by zero.
            total = inputs.flatten(1).sum(1, keepdim=True).to(self._scores)
            slope = torch.linspace(0, 1, self._scores.shape[1]).to(self._scores)
            output = self._scores[samples.to(total.device)] + (total - total.detach()) * slope
            if len(going):
                output = output.index_copy(0, going, model(inputs.index_select(0, going)))
        if isinstance(output, Tensor) and output.ndim == 2:
            if self._scores is None:
                self._scores = output.new_zeros(len(self._known), output.shape[1])
            self._scores[samples.to(output.device)] = output.detach()
            self._known = self._known.index_fill(0, samples, True)
        return output
