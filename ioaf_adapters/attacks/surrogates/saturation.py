"""Tells whether a model's scores saturate, and proposes a `Shortcut` past that, for the chooser."""

from functools import partial

import torch
from torch import Tensor

from ...core import Goal, input_gradient, losses
from ..layer_analysis import layer_calls
from ..problem import Batch
from ..shortcut import Shortcut
from ..steps import step, to_surface
from ..surrogate import Surrogate
from .landscape import steps_to_boundary, unless_refused

# A robust network's samples are one to three steps of eps from its boundary, to first order.
_SATURATED_STEPS = 6
_NEARER = 0.25  # A shortcut must see the boundary at no more than this share of the distance.
_AGREEING_SHARE = 0.75  # of the samples, on which it must predict as the model does
_PAST_BOUNDARY = 2  # times the distance at which it sees the boundary
_MOST_SOURCES = 4


def seems_saturated(surrogate: Surrogate, batch: Batch) -> bool:
    """Return whether the gradient puts most samples far from the boundary. A tiny eps does too."""
    return _typical_steps(surrogate, batch) > _SATURATED_STEPS


def shortcut(surrogate: Surrogate, batch: Batch) -> Surrogate | None:
    """Return the shortest skip to the last layer that ends the saturation, if there is one."""
    problem = surrogate.problem
    calls = [call for call in layer_calls(problem) if call.name and call.calls == 1]
    heads = [call for call in calls if call.is_leaf and not call.weightless]
    if not heads or heads[-1].output.shape[1:] != (problem.classes,):
        return None
    head = heads[-1]
    sources = [
        call
        for call in calls[: [call.name for call in calls].index(head.name)]
        if call.output.shape == head.inputs.shape and not torch.equal(call.output, head.inputs)
    ]
    most_steps = _NEARER * _typical_steps(surrogate, batch)
    for source in reversed(sources[-_MOST_SOURCES:]):
        candidate = Surrogate(problem, inline=Shortcut(source.name, head.name))
        if unless_refused(partial(_is_useful, candidate, batch, most_steps)):
            return candidate
    return None


def _is_useful(candidate: Surrogate, batch: Batch, most_steps: float) -> bool:
    """Return whether the shortcut sees a near boundary, and the model has that boundary too.

    Under a tiny eps, even a skip past an ordinary ReLU may see one that is nearer than the model's.
    """
    if not _predicts_as_model(candidate, batch, batch.threat.clean):
        return False
    steps = _typical_steps(candidate, batch)
    if steps >= most_steps:
        return False
    past_boundary = _moved_by(candidate, batch, max(1.0, _PAST_BOUNDARY * steps))
    return _predicts_as_model(candidate, batch, past_boundary)


def _predicts_as_model(candidate: Surrogate, batch: Batch, points: Tensor) -> bool:
    scores, output = candidate.on(batch)(points.clone())
    agrees: Tensor = Goal.predicted(scores) == Goal.predicted(output)
    return bool(agrees.float().mean() >= _AGREEING_SHARE)


def _moved_by(surrogate: Surrogate, batch: Batch, steps: float) -> Tensor:
    """Return the inputs after one move towards the surrogate's boundary, of so many times eps."""

    def margin_at(points: Tensor) -> Tensor:
        return losses.logit_margin(surrogate.on(batch)(points)[0], batch.goal)

    threat = batch.threat.with_largest_eps(steps * batch.threat.largest_eps)
    points = threat.inset(threat.clean)
    return step(threat, points, input_gradient(margin_at, points), to_surface(threat))


def _typical_steps(surrogate: Surrogate, batch: Batch) -> float:
    points = batch.threat.inset(batch.threat.clean)
    return float(steps_to_boundary(surrogate, batch, points).median())
