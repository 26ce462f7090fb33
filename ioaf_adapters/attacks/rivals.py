"""Which wrong classes are within reach of a sample, after Melamed et al.'s MALT (2024)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core import as_logits, flat, input_gradient, losses, precise
from .problem import Batch
from .surrogate import Surrogate

_MOST_RIVALS = 12  # that get a gradient each
# Among more classes, so many random steps estimate every gradient's length at once, to about 12%.
_PROBES, _PROBE_STEP = 32, 0.5  # the step is a share of eps


def rival_count(surrogate: Surrogate) -> int:
    return min(surrogate.problem.goal.rival_count(surrogate.problem.classes), _MOST_RIVALS)


def ranking_queries(surrogate: Surrogate) -> int:
    """Per sample, at most."""
    count = rival_count(surrogate)
    return 1 + count + _PROBES * (count == _MOST_RIVALS)


def nearest_rivals(surrogate: Surrogate, batch: Batch, softness: float = 0.0) -> Tensor:
    """Shape (n, `rival_count`), by their lag in logits over what a step of eps would gain."""
    threat, goal, count = batch.threat, batch.goal, rival_count(surrogate)
    surrogate = surrogate.under(threat)

    def lags(points: Tensor) -> Tensor:
        scores = as_logits(goal.as_classes(surrogate(points.clone())[0])[0])
        return losses.score_of(scores, goal.classes)[:, None] - scores

    def gain(rivals: Tensor) -> Tensor:
        aimed = replace(goal, rivals=rivals)
        gradient = input_gradient(
            lambda points: losses.logit_lead(surrogate(points, softness)[0], aimed),
            threat.inset(threat.clean),
        )
        gains = precise(gradient) * threat.radius * (1 if threat.mask is None else threat.mask)
        dual = {math.inf: 1, 1: math.inf}.get(threat.p, 2)
        return torch.linalg.vector_norm(flat(gains), dual, dim=1)

    lag = reach = lags(threat.clean)
    if count == _MOST_RIVALS:
        changes = (lags(threat.random_point(_PROBE_STEP)) - lag for _ in range(_PROBES))
        reach = _over(lag, sum(map(torch.square, changes), torch.zeros_like(lag)).sqrt())
    rivals = replace(goal, labels=goal.classes).likeliest_rivals(-reach, count).T
    reach = _over(lag.gather(1, rivals), torch.stack(list(map(gain, rivals.T)), 1))
    return rivals.gather(1, reach.argsort(dim=1, stable=True))


def _over(lag: Tensor, gain: Tensor) -> Tensor:
    """Where nothing is gained, the lags alone decide."""
    return lag / gain.nan_to_num(0, 0, 0).clamp(min=1e-12)
