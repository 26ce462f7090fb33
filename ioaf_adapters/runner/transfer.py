"""When an attack's result is scored on another model, that model is its target (I5)."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..adapters.registry import model_wrappers
from ..core import Model, ModelState, isolated, state_of
from ..core.scores import as_logits
from ..evaluation.identity import model_class
from ..evaluation.measure import Measurement, measure
from ..evaluation.session import LOCK, Session
from ..evaluation.totals import Totals
from ..handwritten.matching import are_alike
from ..handwritten.observing.query import Query
from ..handwritten.space import Space
from ..recording import Call
from ..reporting import EvaluationKey

_COMPARED_ROWS = 8
_PARTIAL = (
    "The accuracies leave out {} samples of the attack, which this model did not score soon after "
    "they were made. Score each batch as it comes, or pass target= to ioaf.audit()."
)


def target_of(call: Call, query: Query, space: Space | None = None) -> Model:
    """The model of a query, which may normalise its inputs in a `space` of its own."""
    shape, network, dtype = query.points.shape[1:], query.network, query.points.dtype

    def forward(points: Tensor) -> Any:
        points = space.to_model(call.as_given(points)) if space else call.as_given(points)
        return network(points.reshape(-1, *shape).to(dtype))

    readout = replace(network.readout, tags=bool(call.goal and call.goal.has_tags))
    return Model(forward, network.source, query.points.device, len(query.points), readout=readout)


def differs(call: Measurement, target: Model, state: ModelState) -> bool:
    """The same weights may sit behind a defence, or behind a mere wrapper."""
    if call.totals.heading.random_model:
        return False
    with isolated(state, 0):
        scores = target.scores(call.recording.returned[:_COMPARED_ROWS])
    attacked = call.outcome.returned_scores[:_COMPARED_ROWS]
    return not are_alike(scores, attacked) and not are_alike(_shape_of(scores), _shape_of(attacked))


def _shape_of(scores: Tensor) -> Tensor:
    """Return what is left of the scores when a softmax and a temperature are taken out."""
    logits = as_logits(scores)
    return functional.normalize(logits - logits.mean(1, keepdim=True))


def transfer(
    session: Session, call: Measurement, target: Model, digest: str, is_incomplete: bool
) -> Measurement:
    """Add the call to the evaluation on this target, which may have lost earlier ones."""
    source = call.totals
    heading = replace(source.heading, on_target=True, model=digest, random_model=None)
    kind = model_class(state_of(target.source), model_wrappers())
    heading = replace(heading, inferred=[*heading.inferred, "target"], model_class=kind)
    key = EvaluationKey.of(heading, site=source, norm=None, eps=None)
    with LOCK, isolated(state_of((target.source, call.recording.call.model.source)), 0):
        totals = session.totals(key, partial(Totals, heading, source.thresholds))
        totals.sources[source] = None
        recording = call.recording.transferred(target, call.points)
        measured = measure(recording, totals, call.state, call.options, target, call.defects)
    left_out = len(source.samples) - len(totals.samples)
    totals.revise("partial", _PARTIAL.format(left_out) if left_out > 0 and is_incomplete else None)
    return measured
