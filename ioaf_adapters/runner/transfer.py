"""When an attack's result is scored on another model, that model is its target (I5)."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import Model, ModelState, flat, isolated, precise, state_of
from ..evaluation.identity import stored_digest, weights_digest
from ..evaluation.measure import Measurement, measure
from ..evaluation.session import LOCK, Session
from ..evaluation.totals import Totals
from ..handwritten.query import Query
from ..recording import Call
from ..reporting import EvaluationKey

# Results wait this long, in tensor elements, for the program to score them.
_KEPT = 2**24
_COMPARED_FEATURES, _COMPARED_ROWS = 256, 8
_SAME_POINT = 1e-6  # of the largest value
_SAME_SCORES = 1e-2  # which half precision still meets


@dataclass
class _Result:
    call: Measurement
    marks: Tensor  # some features of each row, as the model gets it
    weights: int
    targets: set[int] = field(default_factory=set)


def _marks(points: Tensor) -> Tensor:
    rows = flat(precise(points.detach()))
    return rows[:, :: rows.shape[1] // _COMPARED_FEATURES * 2 + 1].float().cpu()


class Transfers:
    def __init__(self, session: Session, measured: Callable[[Measurement], None]) -> None:
        self._session, self._measured = session, measured
        self._results: deque[_Result] = deque()
        self._scored_at_home: set[Totals] = set()

    def clear(self) -> None:
        self._results.clear()

    def remember(self, call: Measurement) -> None:
        if call.target is not None:
            return
        clean = call.recording.call.threat.clean
        points = call.points.to(clean)
        # A row that the attack left as it was says nothing: the program also scores clean inputs.
        points = call.recording.call.as_given(points[flat(points != clean).any(1)])
        if len(points):
            self._results.append(_Result(call, _marks(points), weights_digest(call.state)))
        while sum(each.call.points.numel() for each in list(self._results)[1:]) > _KEPT:
            self._results.popleft()

    def on_query(self, query: Query) -> None:
        points = query.points
        waiting = [it for it in self._results if it.call.points[0].numel() == points[0].numel()]
        marks = _marks(points[:: len(points) // _COMPARED_ROWS + 1]) if waiting else torch.empty(0)
        for result in reversed(waiting):  # a row that several attacks returned is the latest one's
            if not len(marks):
                break
            distances = torch.cdist(marks, result.marks, math.inf).amin(1)
            if (known := distances <= _SAME_POINT * marks.abs().max()).any():
                marks = marks[~known]
                with result.call.context():
                    self._scored(result, query)

    def _scored(self, result: _Result, query: Query) -> None:
        call, state = result.call, state_of(query.network.parts)
        weights, attacked = weights_digest(state), set(map(id, call.state.parameters()))
        trained_on = weights != result.weights and attacked & set(map(id, state.parameters()))
        if trained_on or weights in result.targets:
            return
        target, digest = _target(call.recording.call, query), stored_digest(state, model_wrappers())
        is_same = digest == call.totals.heading.model
        if weights == result.weights and (is_same or not _differs(call, target, state)):
            self._scored_at_home.add(call.totals)
            self._session.hidden.discard(call.totals)
            return
        result.targets.add(weights)
        source = call.totals
        heading = replace(source.heading, on_target=True, model=digest, random_model=None)
        heading = replace(heading, inferred=[*heading.inferred, "target"])
        key = EvaluationKey.of(heading, site=source, eps=None)
        with LOCK, isolated(state_of((target.source, call.recording.call.model.source)), 0):
            totals = self._session.totals(key, partial(Totals, heading, source.thresholds))
            recording = call.recording.transferred(target, call.points)
            self._measured(
                measure(recording, totals, call.state, call.options, target, call.defects)
            )
        if source not in self._scored_at_home:
            self._session.hidden.add(source)
        self._session.observer.after_call()


def _target(call: Call, query: Query) -> Model:
    shape, network, dtype = query.points.shape[1:], query.network, query.points.dtype

    def forward(points: Tensor) -> Tensor:
        return network(call.as_given(points).reshape(-1, *shape).to(dtype))

    return Model(forward, network.parts, query.points.device, len(query.points))


def _differs(call: Measurement, target: Model, state: ModelState) -> bool:
    """The same weights may sit behind a defence, or behind a mere wrapper."""
    if call.totals.heading.random_model:
        return False
    with isolated(state, 0):
        scores = target.scores(call.recording.returned[:_COMPARED_ROWS])
    own = call.outcome.returned_scores[:_COMPARED_ROWS].to(scores)
    return scores.shape != own.shape or not torch.allclose(scores, own, _SAME_SCORES, _SAME_SCORES)
