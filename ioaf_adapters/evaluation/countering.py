"""Runs the counter-attack on a measured call, with the tests that name a cause."""

import numpy as np
import torch

from ..core import Threat, on_host
from ..indicators import causes
from ..indicators.counter_attack.threat import threat_of
from ..indicators.rule import Evidence, is_unseen
from ..reporting import Finding, Indicator, describe_error
from .identity import listed
from .totals import Totals


def counter(evidence: Evidence, totals: Totals, rows: range) -> list[Exception]:
    """`rows` are the places of the call's samples in the evaluation. Returns our errors."""
    if (threat := threat_of(evidence.recording)) is None or totals.is_invalid:
        return []
    attack = totals.counter_attack
    try:
        totals.samples.expect_counter_attack()
        (survivors,) = evidence.outcome.unbroken.nonzero()
        _test_backward(evidence, threat, totals, survivors[: causes.SAMPLES])
        is_stuck = totals.triggers(Indicator.UNCONSTRAINED_FAILURE)
        if is_stuck or totals.triggers(Indicator.UNAVAILABLE_GRADIENTS):
            _test_logits(evidence, totals, survivors)
        is_wrong = totals.has("wrong-backward", "dead-gradients")
        misleading = (
            totals.triggers(Indicator.UNSTABLE_PREDICTIONS)
            or is_wrong
            or (is_stuck and not totals.has("large-logits"))
        )
        is_blocked = is_wrong or totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
        for countered in attack.run(evidence, threat, misleading):
            totals.samples.add_countered(countered, evidence.recording, rows.start)
            _test_logits(evidence, totals, on_host(countered.rows[countered.broken]))
            is_blocked |= any(each.replaces_gradient for each in attack.obstacles)
            if is_blocked and attack.obstacles and countered.broken.any():
                totals.note(causes.past(listed(attack.obstacles)))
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


def _test_logits(evidence: Evidence, totals: Totals, samples: np.ndarray) -> None:
    is_unstable = totals.triggers(Indicator.UNSTABLE_PREDICTIONS)  # which explains enough
    if not is_unstable and (finding := causes.logit_scale(evidence, samples)):
        totals.note(finding, topic="logits")


def _test_backward(evidence: Evidence, threat: Threat, totals: Totals, rows: np.ndarray) -> None:
    recording, model = evidence.recording, evidence.recording.call.model
    has_gradients = recording.gradient_steps > 0
    if is_unseen(recording.call):
        has_gradients = not totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
    is_testable = has_gradients and not evidence.random and not model.closed_form
    if is_testable and len(rows) and not totals.tested_backward:
        samples = torch.from_numpy(rows)
        totals.tested_backward, goal = True, recording.goal.select(samples)
        for each in causes.backward_faults(
            model.under(own := threat.select(samples).unrounded()), own, goal
        ):
            totals.note(each)
        totals.budget.spent += model.take_queries()
