"""Finds a surrogate whose loss can be followed (I1, I2), for repair and the counter-attack."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..core import NoGradient, as_logits, input_gradient, is_usable, losses
from .descent import SMALL_START, Descent
from .layer_analysis import LayerCall, changes_needed, layer_calls
from .problem import Batch, Problem
from .surrogate import Change, Surrogate

# These were set on the zoo's nine defences (benchmarks/tables.py).
_TRIED_KINDS, TRIAL_STEPS = 6, 15  # in the search for a kind of layer whose gradient misleads
TRIAL_QUERIES = (_TRIED_KINDS + 1) * (TRIAL_STEPS + 3)  # per sample, at most
# Behind a clamp, this share of the features at the box's edge has no gradient, and that share of
# them has one just inside it. Dead ReLUs keep the second far from one.
_DEAD, _REVIVED = 0.4, 0.1
# The median gap between the top two logits is brought to the first, if it is beyond the second.
_COOLED_GAP, _SATURATING_GAP = 8, 30
_SHARPENED_GAP, _FLAT_GAP = 4, 1.5


@dataclass(frozen=True)
class Landscape:
    """`temperature` divides the logits, so that cross-entropy sees more than one rival.

    With `softens`, it is known to have ReLUs whose backward pass we can change.
    """

    surrogate: Surrogate
    has_gradients: bool
    temperature: float
    softens: bool = False


def _gradient(surrogate: Surrogate, batch: Batch, points: Tensor) -> Tensor:
    """Zero where there is none."""
    surrogate = surrogate.under(batch.threat)
    try:
        return input_gradient(lambda it: losses.log_odds(surrogate(it)[0], batch.goal), points)
    except NoGradient:
        return torch.zeros_like(points)


def has_gradients(surrogate: Surrogate, batch: Batch) -> bool:
    share = 1 if batch.threat.is_manipulated else SMALL_START  # which may do nothing near zero
    gradient = _gradient(surrogate, batch, batch.threat.random_point(share))
    return bool(is_usable(gradient).float().mean() > 0.5)


def past_clamp(surrogate: Surrogate, batch: Batch) -> Surrogate:
    """The same, but inset if features have no gradient at the box's edge, and one just inside."""
    threat = batch.threat
    outwards = torch.where(threat.clean - threat.low < threat.high - threat.clean, -1, 1)
    points = threat.project(threat.clean + threat.radius * outwards)
    at_edge = threat.inset(points) != points
    if surrogate.problem.random or not at_edge.any():  # two passes would differ anyway
        return surrogate
    dead = at_edge & (_gradient(surrogate, batch, points) == 0)
    if dead.sum() < _DEAD * at_edge.sum():
        return surrogate
    revived = dead & (_gradient(surrogate, batch, threat.inset(points)) != 0)
    if revived.sum() < _REVIVED * dead.sum():
        return surrogate
    return Surrogate(surrogate.problem, surrogate.changes, True, surrogate.opening)


def plain_landscape(problem: Problem, samples: int) -> Landscape:
    """That of the model as it is. Unlike `survey`, this touches none of its layers."""
    work = partial(landscape_of, Surrogate(problem))
    return problem.on_one_batch(work, problem.unbroken[:samples])


def survey(problem: Problem, misleading: bool, rows: Tensor, trials: bool = True) -> Landscape:
    """With `misleading`, also try each kind of layer with the identity for its gradient."""
    return problem.on_one_batch(partial(_survey, problem, misleading, trials), rows)


def trial(surrogate: Surrogate, steps: int, batch: Batch) -> tuple[float, float]:
    """The samples that survive a short descent on it, and the sum of their margins."""
    loss = losses.log_odds if batch.goal.reject is None else losses.logit_margin
    points = Descent(surrogate, loss, steps)(batch)
    best = surrogate.problem.judge(batch.rows, points)
    return float(best.robust.sum()), float(best.rank.clamp(min=0).sum())


def _survey(problem: Problem, misleading: bool, trials: bool, batch: Batch) -> Landscape:
    found = layer_calls(problem)
    surrogate = Surrogate(problem, changes_needed(problem, found, whole_blocks=False))
    if not has_gradients(surrogate, batch):
        surrogate = Surrogate(problem, changes_needed(problem, found, whole_blocks=True))
    usable = has_gradients(surrogate, batch)
    if trials and (misleading or not usable):
        surrogate = _best_of(surrogate, found, batch, usable)
    return landscape_of(surrogate, batch)


def landscape_of(surrogate: Surrogate, batch: Batch) -> Landscape:
    scores = surrogate.under(batch.threat)(batch.threat.clean.clone())[0]
    scores = as_logits(batch.goal.as_classes(scores)[0])
    gap = float(-scores.topk(2).values.diff().median())
    temperature = gap / _COOLED_GAP if gap > _SATURATING_GAP else 1.0
    temperature = max(gap, 1e-6) / _SHARPENED_GAP if gap < _FLAT_GAP else temperature
    return Landscape(past_clamp(surrogate, batch), has_gradients(surrogate, batch), temperature)


def _best_of(surrogate: Surrogate, found: list[LayerCall], batch: Batch, usable: bool) -> Surrogate:
    problem, changed = surrogate.problem, {change.layer for change in surrogate.changes}
    kinds: defaultdict[type, list[Change]] = defaultdict(list)
    for each in found:
        stock = each.is_stock and usable
        if each.keeps_shape and each.weightless and each.name not in changed and not stock:
            kinds[type(each.layer)].append(Change(each.name, "identity"))
    if not kinds:
        return surrogate

    def result(candidate: Surrogate) -> tuple[float, float]:
        if not has_gradients(candidate, batch):
            return torch.inf, 0
        return trial(candidate, TRIAL_STEPS, batch)

    tried = list(kinds.values())[:_TRIED_KINDS]
    options = [Surrogate(problem, [*it, *surrogate.changes]) for it in tried]
    results = {candidate: result(candidate) for candidate in (surrogate, *options)}
    best = min(results, key=results.__getitem__)
    return best if results[best][0] + 1 < results[surrogate][0] else surrogate
