"""Runs the counter-attack on a measured call, with the tests that name a cause."""

from ..core import Threat
from ..indicators import causes
from ..indicators.counter_attack import threat_of
from ..indicators.rule import Evidence
from ..reporting import Finding, Indicator, describe_error
from .totals import Totals

_MISLEADING = Indicator.UNSTABLE_PREDICTIONS, Indicator.UNCONSTRAINED_FAILURE


def counter(evidence: Evidence, totals: Totals, rows: range) -> list[Exception]:
    """`rows` are the places of the call's samples in the evaluation. Returns our errors."""
    if (threat := threat_of(evidence)) is None or totals.is_invalid:
        return []
    attack = totals.counter_attack
    try:
        totals.samples.expect_counter_attack()
        misleading = _name_causes(evidence, threat, totals)
        for countered in attack.run(evidence, threat, misleading):
            totals.samples.add_countered(countered, evidence.recording, rows.start)
    except Exception as error:
        message = f"The counter-attack raised {describe_error(error)}."
        totals.note(Finding("not-measured", message, "not_checked"), topic="counter-attack")
        return [error]
    finally:  # ART counts the gradients that it passes through its defences there
        totals.budget.spent += evidence.recording.call.model.take_queries()
    if attack.inset:
        totals.note(causes.CLAMPED)
    if not attack.has_gradients:
        totals.note(causes.NO_GRADIENT)
    return []


def _name_causes(evidence: Evidence, threat: Threat, totals: Totals) -> bool:
    """Returns whether the model's gradients mislead."""
    unstable, stuck = (totals.indicators.result(it).status == "triggered" for it in _MISLEADING)
    if not unstable and (scale := causes.logit_scale(evidence)):
        totals.note(scale, topic="logits")
    recording, model = evidence.recording, evidence.recording.call.model
    samples = evidence.outcome.unbroken.nonzero()[: causes.SAMPLES, 0]
    is_testable = recording.gradient_steps and not evidence.random and not model.closed_form
    if is_testable and len(samples) and not totals.tested_backward:
        totals.tested_backward, goal = True, recording.goal.select(samples)
        for each in causes.backward_faults(model, threat.select(samples), goal):
            totals.note(each)
        totals.budget.spent += model.take_queries()
    unexplained = stuck and not totals.has("large-logits")
    return unstable or unexplained or totals.has("wrong-backward", "dead-gradients")
