"""Measures an attack's result on another model, once the program has scored it there.

That model is the attack's target, as if the user had passed `target=`. It gets an evaluation of its
own, in which the indicator I5 says whether the attack transfers. `scorings.py` uses this module.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..adapters.registry import model_wrappers
from ..core import Model, ModelState, isolated, state_of
from ..core.scores import standardised_logits
from ..evaluation.identity import model_class
from ..evaluation.interrupted import checking
from ..evaluation.measure import Measurement, measure
from ..evaluation.session import LOCK, Session
from ..evaluation.totals import Totals
from ..handwritten.matching import are_alike
from ..handwritten.observing.query import Query
from ..handwritten.space import InputSpace
from ..recording import Call
from ..reporting import EvaluationKey

_COMPARED_ROWS = 8
_SEED = 0
_SAMPLES_LEFT_OUT = (
    "The accuracies leave out {} samples of the attack, which this model did not score soon after "
    "they were made. Score each batch as it comes, or pass target= to ioaf.audit()."
)


def model_of_query(call: Call, query: Query, space: InputSpace | None) -> Model:
    """Return the model that a query went to, as a function of the attack's points.

    `space` is the normalisation that the program applies before this model, if it applies one.
    """
    row_shape = query.points.shape[1:]
    dtype = query.points.dtype
    network = query.network

    def forward(points: Tensor) -> Any:
        points = call.as_given(points)
        if space:
            points = space.to_model(points)
        return network(points.reshape(-1, *row_shape).to(dtype))

    readout = replace(network.readout, tags=bool(call.goal and call.goal.has_tags))
    return Model(forward, network.source, query.points.device, len(query.points), readout=readout)


def scores_differently(call: Measurement, model: Model, state: ModelState) -> bool:
    """Return whether a model with the attacked weights is another model all the same.

    The same weights may sit behind a defence, or behind a mere wrapper. A softmax or a temperature
    does not make another model. For a random model we cannot tell, and the answer is no.
    """
    if call.totals.heading.random_model:
        return False
    with isolated(state, _SEED):
        scores = model.scores(call.recording.returned[:_COMPARED_ROWS])
    attacked_scores = call.outcome.returned_scores[:_COMPARED_ROWS]
    if are_alike(scores, attacked_scores):
        return False
    return not are_alike(standardised_logits(scores), standardised_logits(attacked_scores))


def measure_on_target(
    session: Session, call: Measurement, target: Model, digest: str, *, has_lost_results: bool
) -> Measurement:
    """Add the call to the evaluation on the target, whose stored digest is given.

    `has_lost_results` says that we no longer keep all earlier results of the attack, so that the
    program may have scored some on the target without our knowing.
    """
    source = call.totals
    heading = replace(
        source.heading,
        on_target=True,
        model=digest,
        model_class=model_class(state_of(target.source), model_wrappers()),
        random_model=None,
        inferred=[*source.heading.inferred, "target"],
    )
    key = EvaluationKey.of(heading, site=source, norm=None, eps=None)
    both_models = target.source, call.recording.call.model.source
    on_target = checking(f"{heading.attack} on its target", shown=call.options.progress)
    with on_target, LOCK, isolated(state_of(both_models), _SEED):
        totals = session.totals(key, partial(Totals, heading, source.thresholds))
        totals.sources[source] = None
        recording = call.recording.transferred(target, call.points)
        measured = measure(recording, totals, call.state, call.options, target, call.defects)

    left_out = len(source.samples) - len(totals.samples)
    message = None
    if left_out > 0 and has_lost_results:
        message = _SAMPLES_LEFT_OUT.format(left_out)
    totals.revise("partial", message)
    return measured
