"""Makes a query of a pass that a session has run, and gives it to the thread's listener.

The listener is the one that PyTorch's passes go to (see `handwritten/discovery.py`). It gets the
same events in the same order: the pass, and then its gradient if one was taken.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..core import Goal, as_tensor
from ..evaluation.counting import Comparison
from ..handwritten.observing import threads
from ..handwritten.observing.network import INPUTS, Network, ReplayStep
from ..handwritten.observing.query import Backward, Decision, Query, Uses, moment_of, user_frames
from ..handwritten.observing.tap import Listener
from . import projections
from .model import TensorFlowGraph
from .passes import Judgement, Pass
from .wiring import GraphTensor

ValueOf = Callable[[GraphTensor], np.ndarray]
"""It returns the value that a tensor had in the run."""

_comparisons: defaultdict[tuple[int, str], Comparison] = defaultdict(Comparison)


def report(found: Pass, model: TensorFlowGraph, value_of: ValueOf, listener: Listener) -> None:
    """Tell the listener of the pass."""
    scores = _copy(value_of(found.scores))
    points = _copy(value_of(found.points))
    if len(points) != len(scores):
        points = points[None]
    model.expect(points, scores)
    has_gradient = found.gradient is not None
    if has_gradient:
        projections.observe_numpy()
        threads.thread.projections.features = points.shape[1:].numel()
    frames = user_frames()
    query = Query(
        network=Network([ReplayStep(model, (INPUTS,), is_module=True)], autocast={}),
        points=points,
        scores=scores,
        frames=frames,
        leaves=[points] if has_gradient else [],
        is_grad_enabled=has_gradient,
        drawn=False,
        moment=moment_of(frames),
        operations=threads.thread.projections.count,
        uses=Uses(tuple(scores.shape), found.as_classes, are_read=bool(found.judgements)),
        backward=Backward(),
        may_be_normalised=not projections.is_around_centre(points),
    )
    # One line of the program may run both a step and the scoring of its result.
    query.route = hash((query.route, has_gradient))
    query.backward.route = query.route
    if found.loss_labels is not None:
        query.uses.labels = _classes(value_of(found.loss_labels), len(scores))
    for judgement in found.judgements:
        _decide(judgement, query, value_of)
    listener.on_query(query)

    if has_gradient:
        backward = query.backward
        backward.happened = True
        backward.penalty = "distance" if found.has_penalty else None
        if backward.keeps_gradients:
            backward.input_gradient = _copy(value_of(found.gradient))
            if found.score_gradient is not None:
                backward.score_gradient = _copy(value_of(found.score_gradient))
            if backward.input_gradient.numel() == points.numel():
                backward.input_gradient = backward.input_gradient.reshape(points.shape)
        listener.on_backward(0)
        threads.note_streams()


def _copy(value: np.ndarray) -> Tensor:
    """Copy a value, since the program may write into the array that it has fed or fetched."""
    return as_tensor(value)


def _classes(labels: np.ndarray, rows: int) -> Tensor | None:
    """Return a class for each row, from classes or from one row of weights each."""
    values = _copy(labels)
    if values.numel() == rows:
        return values.flatten().long()
    return Goal.predicted(values) if values.ndim == 2 and len(values) == rows else None


def _decide(judgement: Judgement, query: Query, value_of: ValueOf) -> None:
    ranking = np.argsort(-value_of(judgement.scores), axis=1, kind="stable")
    comparison = _comparisons[query.route, judgement.scores.name]
    labels = None
    if judgement.labels is not None:
        classes = _classes(value_of(judgement.labels), len(ranking))
        if classes is None:
            return
        labels = classes.numpy()
        comparison.labels.update(labels.tolist())
        # The program may count only some of the outcomes that it fetches, so it has to confirm.
        comparison.is_combined |= not judgement.are_summed
    if not query.uses.decisions:
        comparison.rows += len(ranking)
    predictions = ranking[:, : judgement.top]
    query.uses.add(
        Decision(comparison, predictions, labels, is_combined=False, moment=query.moment)
    )
