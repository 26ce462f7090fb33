"""Follows ART's gradient attacks on its PyTorch estimators that are no classifiers.

Those are its regressors, object detectors and speech recognisers. Under a stated margin we score
each iterate ourselves, and the call is measured like any other. Without one we cannot tell what a
success is, and note only the loss and the gradient of each call of `loss_gradient`.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core import CPU, Model, as_tensor, is_usable, on_host, rounding
from ...evaluation.measure import Context
from ...evaluation.watched_call import WatchedCall, WriteBack
from ...indicators.unjudged import DETECTOR, REGRESSION, SPEECH, LossPath, reason_for
from ...recording import Call
from .. import reading
from ..hooks import Invocation, Steps
from .estimator import torch_forward
from .taps import ArtInterceptor

_TASK_BY_MIXIN = {
    "ObjectDetectorMixin": DETECTOR,
    "RegressorMixin": REGRESSION,
    "SpeechRecognizerMixin": SPEECH,
}


def why_unjudged(estimator: Any) -> str | None:
    """Return why an attack on this estimator needs a margin, or None if it is not one of these."""
    if not isinstance(estimator, reading.module("art", "estimators.pytorch").PyTorchEstimator):
        return None
    for base in type(estimator).__mro__:
        if base.__name__ in _TASK_BY_MIXIN:
            return reason_for(_TASK_BY_MIXIN[base.__name__])
    return None


def model_of(estimator: Any, batch_size: int) -> Model:
    """Return the estimator as a `Model`. Only a regressor's output can have a gradient."""
    is_regressor = any(base.__name__ == "RegressorMixin" for base in type(estimator).__mro__)
    if is_regressor and estimator.all_framework_preprocessing:
        return Model(partial(torch_forward, estimator), estimator, estimator.device, batch_size)

    def predict(points: Tensor) -> Any:
        return estimator.predict(points.numpy(), batch_size=batch_size)

    return Model(predict, estimator, CPU, batch_size)


class _LossCatcher(TorchFunctionMode):
    """Keeps the number from which a block's latest backward pass has started."""

    loss = np.nan

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward and args[0].numel() == 1:
            self.loss = args[0].item()
        return func(*args, **(kwargs or {}))


class OtherEstimatorInterceptor(ArtInterceptor):
    """Keeps the loss of each step. A step of ART's takes the samples in order, batch by batch."""

    def __init__(self, attack: Any, call: Call) -> None:
        super().__init__(attack, call)
        self._has_gradient = np.zeros(len(call.threat.clean), bool)
        self._losses: list[float] = []
        self._rows = 0

    def gradient(self, invocation: Invocation) -> Steps:
        """Record a call of `loss_gradient`."""
        points = invocation.argument(1, "x")
        if self.recorder.call.is_judged:
            self.visit(points, step=True)
            with self.paused():
                yield
            return
        with self.paused(), _LossCatcher() as catcher:
            gradient = yield
        step, first_row = divmod(self._rows, len(self._has_gradient))
        self._rows += len(points)
        if not step:
            self._has_gradient[first_row : self._rows] = on_host(is_usable(as_tensor(gradient)))
        if not first_row:
            self._losses.append(0.0)
        self._losses[-1] += catcher.loss * len(points)

    def finish(
        self, watched: WatchedCall, result: Any, write_back: WriteBack | None, again: Context
    ) -> Any:
        call = self.recorder.call
        if call.is_judged:
            return super().finish(watched, result, write_back, again)
        if self.error:
            raise self.error
        assert call.why_unjudged
        watched.skip_unjudged(call.why_unjudged, self._path(), call)
        return result

    def on_error(self, watched: WatchedCall, error: Exception) -> None:
        call = self.recorder.call
        if call.is_judged:
            super().on_error(watched, error)
        else:
            watched.note_raised(error)

    def _path(self) -> LossPath:
        """Return the path of the last restart. ART raises the loss, unless it is targeted."""
        attack = self.attack
        losses = np.array(self._losses[-getattr(attack, "max_iter", 1) :]) / len(self._has_gradient)
        if not getattr(attack, "targeted", False):
            losses = -losses
        has_restarts = getattr(attack, "num_random_init", 0) > 1
        has_gradient = self._has_gradient[: self._rows]
        return LossPath(losses, rounding(torch.float32), has_gradient, keeps_best=has_restarts)
