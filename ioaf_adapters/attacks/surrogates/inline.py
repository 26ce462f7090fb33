"""Proposes surrogates for a defence that is written inline, for the chooser.

Such a defence has no layer that we could swap: it calls `round` or NumPy in its `forward`, say, or
takes a vote. We can trace its operations and give each a smooth gradient, take the scores of the
networks inside it, or attack one of those networks alone. A surrogate is proposed only if its
gradient differs from those that we already have, so a sound model gets none.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from ...core import Obstacle, is_usable
from ..branch import Branch
from ..layer_analysis import LayerCall, layer_calls
from ..problem import Batch, Problem
from ..surrogate import InlineMethod, Surrogate, layers
from ..tracing import obstacles
from .landscape import (
    COMPARED_SAMPLES,
    Landscape,
    comparable_gradient,
    cosines,
    point_near_input,
    unless_refused,
)

_SAME_GRADIENT = 0.99  # a cosine, which leaves room for half precision
_REVERSED_GRADIENT = -0.5  # a cosine
_MOST_NETWORKS = 3
_TRACED = (InlineMethod("operations"), InlineMethod("scores"), InlineMethod("unrolled"))


def candidates(landscape: Landscape, rows: Tensor) -> list[Surrogate]:
    """Return the surrogates whose gradient differs from the landscape's, and from each other's."""
    problem = landscape.surrogate.problem
    return problem.on_one_batch(partial(_candidates, landscape), rows[:COMPARED_SAMPLES])


def _candidates(landscape: Landscape, batch: Batch) -> list[Surrogate]:
    problem = landscape.surrogate.problem
    points = point_near_input(batch)
    first_gradient = None
    if landscape.has_gradients:
        first_gradient = comparable_gradient(landscape.surrogate, batch, points)
    known_gradients = [] if first_gradient is None else [first_gradient]
    surrogates = []

    def consider(method: InlineMethod) -> None:
        surrogate = Surrogate(problem, inline=method, inset=landscape.surrogate.inset)
        gradient = comparable_gradient(surrogate, batch, points)
        if gradient is not None and all(_differ(gradient, known) for known in known_gradients):
            known_gradients.append(gradient)
            surrogates.append(surrogate)

    has_classes = batch.goal.is_classification  # Otherwise no inner scores stand for the model's.
    for method in _TRACED:
        if has_classes or method.kind != "scores":
            consider(method)
    seems_defended = surrogates or problem.random or first_gradient is None
    if seems_defended and has_classes and batch.threat.is_direct:
        for name in list(_inner_networks(problem))[:_MOST_NETWORKS]:
            consider(InlineMethod("network", name))
    return surrogates


def _differ(gradient: Tensor, known: Tensor) -> bool:
    return bool(cosines(gradient, known)[is_usable(gradient)].min() < _SAME_GRADIENT)


def _inner_networks(problem: Problem) -> Iterator[str]:
    """Yield the names of the layers with weights that map an input to scores, the outermost first.

    One that does just what a layer around it does is left out. A network of which the defence
    calls only parts, for its features, comes last.
    """
    input_shape = problem.threat.clean.shape[1:]
    score_shapes = (
        (problem.classes,),
        (problem.classes - 1,),
    )  # The defence may add a reject class.
    calls = unless_refused(partial(layer_calls, problem, COMPARED_SAMPLES)) or []
    outer_calls: list[LayerCall] = []
    for call in reversed(calls):
        gives_scores = call.output.shape[1:] in score_shapes
        has_input_axes = call.inputs.ndim == 1 + len(input_shape)
        takes_inputs = has_input_axes and call.inputs.shape[1] == input_shape[0]
        if gives_scores and takes_inputs and not call.weightless:
            is_repeat = any(_do_the_same(call, outer) for outer in outer_calls)
            if call.layer is not problem.model.source and not is_repeat:
                yield call.name
            outer_calls.append(call)
    called_layers = {call.layer for call in calls}
    for name, layer in layers(problem.state).items():
        was_called = layer in called_layers or layer is problem.model.source
        if not was_called and not called_layers.isdisjoint(layer.children()):
            yield name


def _do_the_same(first: LayerCall, second: LayerCall) -> bool:
    return first.inputs.equal(second.inputs) and first.output.equal(second.output)


def is_reversed(surrogate: Surrogate, rows: Tensor) -> bool:
    """Return whether what follows the inner networks turns their gradient round on any row."""
    if not surrogate.problem.goal.is_classification:
        return False

    def is_reversed_on(batch: Batch) -> bool:
        inner = Surrogate(surrogate.problem, inline=InlineMethod("scores"))
        points = batch.threat.inset(batch.threat.clean)
        outer_gradient = comparable_gradient(surrogate, batch, points)
        inner_gradient = comparable_gradient(inner, batch, points)
        if outer_gradient is None or inner_gradient is None:
            return False
        return bool(cosines(outer_gradient, inner_gradient).min() < _REVERSED_GRADIENT)

    return surrogate.problem.on_one_batch(is_reversed_on, rows)


def obstacles_in(problem: Problem, landscapes: Sequence[Landscape]) -> list[Obstacle]:
    """Return the lines of the model at which its gradient stops or is replaced.

    A gate may cost no gradient that we can trace, so those that the `landscapes` force are added.
    """

    def obstacles_on(batch: Batch) -> list[Obstacle]:
        points = point_near_input(batch)
        return unless_refused(partial(obstacles, problem.model.under(batch.threat), points)) or []

    traced = problem.on_one_batch(obstacles_on, problem.all_rows[:COMPARED_SAMPLES])
    by_line = {(obstacle.file, obstacle.line): obstacle for obstacle in traced}
    for landscape in landscapes:
        if isinstance(landscape.surrogate.inline, Branch):
            for obstacle in landscape.surrogate.inline.obstacles:
                by_line.setdefault((obstacle.file, obstacle.line), obstacle)
    return list(by_line.values())
