"""I1, unavailable gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..tracing.goal import Goal
from ..tracing.losses import Loss
from ..tracing.model import Model
from ..tracing.threat import Threat, flat
from .count import Count, describe_error


def unavailable_gradients(
    model: Model, threat: Threat, goal: Goal, losses: Sequence[Loss], attack_had_gradients: bool
) -> Count:
    """Samples on which none of the attack's losses has a usable input gradient."""
    scores = model.scores(threat.clean)  # a model that fails even here is not a case of I1
    unavailable = torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    note = None
    for loss in losses:
        loss.of(scores, goal)  # nor is a loss that does not suit the model
        try:
            gradient = flat(loss_gradient(model, loss, threat.clean, goal))
        except Exception as error:
            if attack_had_gradients or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
                raise
            note = f"computing the gradient raised {describe_error(error)}"
            continue
        unavailable &= (gradient == 0).all(1) | ~gradient.isfinite().all(1)
    count = Count.among(unavailable)
    count.note = note
    return count


def loss_gradient(model: Model, loss: Loss, points: Tensor, goal: Goal) -> Tensor:
    if loss.gradient is None:
        return model.gradient(points, lambda scores: loss.of(scores, goal))
    with torch.enable_grad():
        return loss.gradient(points.clone(), goal).to(points.device)
