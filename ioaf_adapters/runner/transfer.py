"""When an attack's result is scored on another model, that model is its target (I5)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import Model, ModelState, isolated, state_of
from ..evaluation.identity import stored_digest, weights_digest
from ..evaluation.measure import Measurement, measure
from ..evaluation.session import LOCK, Session
from ..evaluation.totals import Totals
from ..handwritten.query import Query
from ..recording import Call
from ..reporting import EvaluationKey
from .results import Result, Results

_COMPARED_ROWS = 8
_SAME_SCORES = 1e-2  # which half precision still meets
_PARTIAL = (
    "The accuracies leave out {} samples of the attack, which this model did not score soon after "
    "they were made. Score each batch as it comes, or pass target= to ioaf.audit()."
)


class Transfers:
    def __init__(self, session: Session, measured: Callable[[Measurement], None]) -> None:
        self._session, self._measured = session, measured
        self._results = Results()
        self._scored_at_home: set[Totals] = set()

    def clear(self) -> None:
        self._results = Results()

    def remember(self, call: Measurement) -> None:
        if call.target is None:
            self._results.add(call, weights_digest(call.state))

    def on_query(self, query: Query) -> None:
        for result in self._results.among(query.points):
            with result.kept.context():
                self._scored(result, query)

    def _scored(self, result: Result, query: Query) -> None:
        call, state = result.kept, state_of(query.network.parts)
        weights, attacked = weights_digest(state), set(map(id, call.state.parameters()))
        trained_on = weights != result.weights and attacked & set(map(id, state.parameters()))
        if trained_on or weights in result.targets:
            return
        target, digest = _target(call.recording.call, query), stored_digest(state, model_wrappers())
        is_same = digest == call.totals.heading.model
        if weights == result.weights and (is_same or not _differs(call, target, state)):
            self._scored_at_home.add(call.totals)
            self._session.hidden.discard(call.totals)
            self._results.note_scored(result)
            return
        result.targets.add(weights)
        call, source = result.call, call.totals
        heading = replace(source.heading, on_target=True, model=digest, random_model=None)
        heading = replace(heading, inferred=[*heading.inferred, "target"])
        key = EvaluationKey.of(heading, site=source, eps=None)
        with LOCK, isolated(state_of((target.source, call.recording.call.model.source)), 0):
            totals = self._session.totals(key, partial(Totals, heading, source.thresholds))
            recording = call.recording.transferred(target, call.points)
            self._measured(
                measure(recording, totals, call.state, call.options, target, call.defects)
            )
        left_out = len(source.samples) - len(totals.samples)
        is_partial = left_out > 0 and source in self._results.incomplete
        totals.revise("partial", _PARTIAL.format(left_out) if is_partial else None)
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
