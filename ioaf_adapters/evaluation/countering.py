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
        _name_causes(evidence, threat, totals)
        triggered = {it for it in _MISLEADING if totals.indicators.result(it).status == "triggered"}
        if Indicator.UNCONSTRAINED_FAILURE in triggered and totals.has("large-logits"):
            triggered.remove(Indicator.UNCONSTRAINED_FAILURE)
        misleading = bool(triggered) or totals.has("wrong-backward", "dead-gradients")
        if countered := attack.run(evidence, threat, misleading):
            totals.samples.add_countered(countered, evidence.recording, rows.start)
    except Exception as error:
        message = f"The counter-attack raised {describe_error(error)}."
        totals.note(Finding("not-measured", message, "not_checked"), topic="counter-attack")
        return [error]
    finally:
        totals.budget.spent += evidence.recording.call.model.take_queries()
    if attack.inset:
        totals.note(causes.CLAMPED)
    if not attack.has_gradients:
        totals.note(causes.NO_GRADIENT)
    return []


def _name_causes(evidence: Evidence, threat: Threat, totals: Totals) -> None:
    if scale := causes.logit_scale(evidence):
        totals.note(scale, topic="logits")
    recording, samples = (
        evidence.recording,
        evidence.outcome.unbroken.nonzero()[: causes.SAMPLES, 0],
    )
    model = recording.call.model
    is_testable = recording.gradient_steps and not evidence.random and not model.closed_form
    if not is_testable or totals.tested_backward or not len(samples):
        return
    totals.tested_backward = True
    try:
        for each in causes.backward_faults(
            model, threat.select(samples), recording.goal.select(samples)
        ):
            totals.note(each)
    finally:
        totals.budget.spent += model.take_queries()
