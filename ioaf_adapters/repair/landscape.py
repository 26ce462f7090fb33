"""The first half of the protocol: a loss that can be followed (I1, I2)."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine import dissection, geometry, objectives
from ..engine.arena import Arena, Task
from ..engine.descent import Descent, input_gradient
from ..engine.surrogate import Change, Surrogate
from ..tracing.threat import flat

_TRIED_KINDS = 6  # of layers, in the search for one whose gradient misleads


@dataclass(frozen=True)
class Landscape:
    """`temperature` divides the logits, so that cross-entropy sees more than one rival."""

    surrogate: Surrogate
    has_gradients: bool
    temperature: float


def _probe(arena: Arena, count: int) -> Task:
    rows = arena.unbroken if len(arena.unbroken) else arena.everyone
    return next(arena.tasks(rows[:count]))


def has_gradients(surrogate: Surrogate, task: Task) -> bool:
    def loss(points: Tensor) -> Tensor:
        return objectives.cross_entropy(surrogate(points)[0], task)

    try:
        gradient = flat(input_gradient(loss, geometry.random_point(task.threat, 0.1)))
    except Exception:
        return False
    return bool(((gradient != 0).any(1) & gradient.isfinite().all(1)).float().mean() > 0.5)


def survey(arena: Arena, misleading: bool) -> Landscape:
    """With `misleading`, also try each kind of layer with the identity for its gradient."""
    task, found = _probe(arena, 16), dissection.passages(arena)
    surrogate = Surrogate(arena, dissection.mends(arena, found, whole_blocks=False))
    if not has_gradients(surrogate, task):
        surrogate = Surrogate(arena, dissection.mends(arena, found, whole_blocks=True))
    usable = has_gradients(surrogate, task)
    if misleading or not usable:
        surrogate = _best_of(surrogate, found, task, usable)
    scores = objectives.as_logits(surrogate(task.threat.clean.clone())[0])
    gap = float(-scores.topk(2).values.diff().median())
    temperature = gap / 8 if gap > 30 else max(gap, 1e-6) / 4 if gap < 1.5 else 1.0
    return Landscape(surrogate, has_gradients(surrogate, task), temperature)


def _best_of(
    surrogate: Surrogate, found: list[dissection.Passage], task: Task, usable: bool
) -> Surrogate:
    arena, changed = surrogate.arena, {change.layer for change in surrogate.changes}
    kinds: defaultdict[type, list[Change]] = defaultdict(list)
    for each in found:
        stock = type(each.layer).__module__.startswith("torch.nn") and usable
        if each.keeps_shape and each.weightless and each.name not in changed and not stock:
            kinds[type(each.layer)].append(Change(each.name, "identity"))
    if not kinds:
        return surrogate

    def result(candidate: Surrogate) -> tuple[float, float]:
        if not has_gradients(candidate, task):
            return torch.inf, 0
        _, standing, margin = arena.attempt(Descent(candidate, objectives.margin, 15), task.rows)
        return float(standing.sum()), float(margin.clamp(min=0).sum())

    options = [
        Surrogate(arena, [*it, *surrogate.changes]) for it in list(kinds.values())[:_TRIED_KINDS]
    ]
    results = {candidate: result(candidate) for candidate in (surrogate, *options)}
    best = min(results, key=results.__getitem__)
    return best if results[best][0] + 1 < results[surrogate][0] else surrogate
