"""Tries the ways into a defence that is written inline, and keeps those that work."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..core import current_isolation, flat, input_gradient, is_out_of_memory, is_usable, losses
from .descent import SMALL_START
from .landscape import Landscape, landscape_of, trial
from .layer_analysis import LayerCall, layer_calls
from .problem import Batch, Problem
from .surrogate import Opening, Surrogate, layers
from .tracing import Obstacle, obstacles

T = TypeVar("T")

_COMPARED = 2  # samples, on which two gradients are told apart
_SAME_GRADIENT = 0.99  # a cosine, which leaves room for half precision
_REVERSED = -0.5  # a cosine
_MOST_NETWORKS = 3
_CLEAR_LEAD = 0.08  # of the samples in a trial
_SIGNAL_TO_NOISE, _MOST_DRAWS = 4, 8
_TRACED = Opening("operations"), Opening("scores"), Opening("unrolled")


def _unless_it_fails(work: Callable[[], T]) -> T | None:
    """A model may refuse what we try on it, in any words. That surrogate is then not used."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _gradient(
    surrogate: Surrogate, batch: Batch, points: Tensor, softness: float = 0.0
) -> Tensor | None:
    """On the same draws each time, and None unless it is usable."""

    def loss(points: Tensor) -> Tensor:
        return losses.log_odds(surrogate.under(batch.threat)(points, softness)[0], batch.goal)

    with current_isolation().same_draws():
        gradient = _unless_it_fails(partial(input_gradient, loss, points))
    return None if gradient is None or not is_usable(gradient).any() else flat(gradient).float()


def _is_new(gradient: Tensor | None, known: list[Tensor]) -> bool:
    if gradient is None:
        return False
    cosines = (torch.cosine_similarity(gradient, each, eps=1e-30) for each in known)
    return all(each[is_usable(gradient)].min() < _SAME_GRADIENT for each in cosines)


def _inner_networks(problem: Problem) -> Iterator[Opening]:
    """Layers with weights that map an input to class scores, the outermost first.

    One that does just what a layer around it does is left out. A network of which the defence
    calls only parts, for its features, comes last.
    """
    shape, classes, met = problem.threat.clean.shape[1:], problem.classes, list[LayerCall]()
    calls = _unless_it_fails(partial(layer_calls, problem, _COMPARED)) or []
    for call in reversed(calls):
        gives_scores = call.output.shape[1:] in ((classes,), (classes - 1,))
        takes_inputs = call.inputs.ndim == 1 + len(shape) and call.inputs.shape[1] == shape[0]
        if gives_scores and takes_inputs and not call.weightless:
            same = (call.inputs.equal(it.inputs) and call.output.equal(it.output) for it in met)
            if call.layer is not problem.model.source and not any(same):
                yield Opening("network", call.name)
            met.append(call)
    called = {call.layer for call in calls}
    for name, layer in layers(problem.state).items():
        if layer not in {*called, problem.model.source} and not called.isdisjoint(layer.children()):
            yield Opening("network", name)


def candidates(landscape: Landscape, rows: Tensor) -> list[Surrogate]:
    """The openings whose gradient differs from the landscape's, and from each other's."""
    problem = landscape.surrogate.problem

    def on(batch: Batch) -> list[Surrogate]:
        points, found = batch.threat.inset(batch.threat.random_point(SMALL_START)), []
        own = _gradient(landscape.surrogate, batch, points) if landscape.has_gradients else None
        known = [] if own is None else [own]

        def consider(opening: Opening) -> None:
            surrogate = Surrogate(problem, inset=landscape.surrogate.inset, opening=opening)
            if _is_new(gradient := _gradient(surrogate, batch, points), known):
                assert gradient is not None
                known.append(gradient)
                found.append(surrogate)

        for opening in _TRACED:
            consider(opening)
        if (found or problem.random or own is None) and batch.threat.is_direct:
            for opening in list(_inner_networks(problem))[:_MOST_NETWORKS]:
                consider(opening)
        return found

    return problem.on_one_batch(on, rows[:_COMPARED])


def is_reversed(surrogate: Surrogate, rows: Tensor) -> bool:
    """Whether what follows the inner networks turns their gradient round, on any of these rows."""

    def on(batch: Batch) -> bool:
        inner = Surrogate(surrogate.problem, opening=Opening("scores"))
        points = batch.threat.inset(batch.threat.clean)
        own, theirs = (_gradient(each, batch, points) for each in (surrogate, inner))
        if own is None or theirs is None:
            return False
        return bool(torch.cosine_similarity(own, theirs, eps=1e-30).min() < _REVERSED)

    return surrogate.problem.on_one_batch(on, rows)


def strongest(
    landscape: Landscape, others: list[Surrogate], rows: Tensor, steps: int, count: int
) -> list[Landscape]:
    """The best `count` of the landscape and the `others`, by a descent of so many steps on each.

    The landscape gives way only to a clear lead. One without gradients comes only if all lack them.
    With no steps, the others come first, in their order.
    """
    problem, results = landscape.surrogate.problem, {}
    for each in [landscape.surrogate] * landscape.has_gradients + others:
        tried = partial(problem.on_one_batch, partial(trial, each, steps), rows)
        is_own = each is landscape.surrogate
        if result := _unless_it_fails(tried) if others and steps else (len(rows) * is_own, 0):
            results[each] = result[0] - _CLEAR_LEAD * len(rows) * is_own, result[1]
    found = [
        landscape
        if each is landscape.surrogate
        else problem.on_one_batch(partial(landscape_of, each), rows)
        for each in sorted(results, key=results.__getitem__)[:count]
    ]
    return [each for each in found if each.has_gradients] or [landscape]


def softened(landscape: Landscape) -> Landscape:
    """The same, with `softens` set if it has ReLUs whose backward pass we can change."""
    surrogate = landscape.surrogate

    def on(batch: Batch) -> bool:
        points = batch.threat.inset(batch.threat.random_point(SMALL_START))
        exact, soft = (_gradient(surrogate, batch, points, each) for each in (0, 1))
        return soft is not None and (exact is None or not torch.equal(exact, soft))

    rows = surrogate.problem.all_rows[:_COMPARED]
    softens = landscape.has_gradients and surrogate.problem.on_one_batch(on, rows)
    return replace(landscape, softens=softens)


def draws_needed(surrogate: Surrogate, rows: Tensor) -> int:
    """How many gradients to average, by how far two of them disagree."""

    def on(batch: Batch) -> int:
        def loss(points: Tensor) -> Tensor:
            return losses.log_odds(surrogate.under(batch.threat)(points)[0], batch.goal)

        points = batch.threat.inset(batch.threat.random_point())
        first, second = (flat(input_gradient(loss, points)).float() for _ in range(2))
        cosine = float(torch.cosine_similarity(first, second, eps=1e-30).nan_to_num(0).mean())
        noise = (1 - cosine) / max(cosine, 1e-3)  # its power, over the mean gradient's
        return min(_MOST_DRAWS, max(1, round(_SIGNAL_TO_NOISE * noise)))

    return surrogate.problem.on_one_batch(on, rows) if surrogate.problem.random else 1


def obstacles_in(problem: Problem) -> list[Obstacle]:
    def on(batch: Batch) -> list[Obstacle]:
        points = batch.threat.inset(batch.threat.random_point(SMALL_START))
        return _unless_it_fails(partial(obstacles, problem.model.under(batch.threat), points)) or []

    return problem.on_one_batch(on, problem.all_rows[:_COMPARED])
