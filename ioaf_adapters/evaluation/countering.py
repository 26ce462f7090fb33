"""Runs the counter-attack on a measured call, together with the tests that name a cause.

The tests come first, since what they and the indicators show tells the counter-attack whether to
trust the model's gradients. All results go into the evaluation's totals.
"""

import numpy as np
import torch

from ..attacks.surrogate import InlineMethod
from ..core import Threat, on_host
from ..indicators import causes, stated_margin
from ..indicators.counter_attack import Countered, findings
from ..indicators.counter_attack.survivors import CounteredCall
from ..indicators.counter_attack.threat import threat_of
from ..indicators.rule import Evidence, is_unseen
from ..reporting import Finding, Indicator, describe_error
from .identity import listed
from .totals import Totals


def counter(evidence: Evidence, totals: Totals, rows: range) -> list[Exception]:
    """Attack the call's survivors, and return any error of ours, which is also noted as a finding.

    `rows` are the positions of the call's samples in the evaluation.
    """
    threat = threat_of(evidence.recording)
    if threat is None or totals.is_invalid:
        return []
    try:
        totals.samples.expect_counter_attack()
        if evidence.recording.goal.is_by_pixel:
            _attack_pixels(evidence, threat, totals, rows)
        elif totals.mixes_rows:  # The tests move all rows at once, which would pass for a fault.
            totals.budget.is_raised = True
            lacks_gradients = totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
            call = CounteredCall(evidence, threat, rows.start)
            attack = totals.counter_attack
            for countered in attack.run_in_batch(call, has_gradients=not lacks_gradients):
                _add(countered, evidence, totals)
        else:
            _test_for_causes(evidence, threat, totals)
            _attack(evidence, threat, totals, rows)
    except Exception as error:
        message = f"The counter-attack raised {describe_error(error)}."
        totals.note(Finding("not-measured", message, "not_checked"), topic="counter-attack")
        return [error]
    finally:  # ART counts the gradients that it passes through its defences on the call's model.
        totals.budget.spent += evidence.recording.call.model.take_cost()
    survey = totals.counter_attack.survey or totals.pixel_counter_attack.survey
    if survey:
        for finding in findings.of_survey(survey, listed(survey.obstacles)):
            totals.note(finding)
    return []


def _add(countered: Countered, evidence: Evidence, totals: Totals) -> None:
    totals.samples.add_countered(countered, evidence.recording)
    if totals.illustrations.keeps_pictures:
        broken = countered.select(countered.broken)
        totals.illustrations.add_countered(
            broken, evidence.recording, totals.samples.columns["label"]
        )


def _test_for_causes(evidence: Evidence, threat: Threat, totals: Totals) -> None:
    (survivors,) = evidence.outcome.unbroken.nonzero()
    _test_backward(evidence, threat, totals, survivors[: causes.SAMPLES])
    fails_unbounded = totals.triggers(Indicator.UNCONSTRAINED_FAILURE)
    if fails_unbounded or totals.triggers(Indicator.UNAVAILABLE_GRADIENTS):
        _test_logits(evidence, totals, survivors)


def _countered_call(
    evidence: Evidence, threat: Threat, totals: Totals, rows: range
) -> CounteredCall:
    """Return the call to attack, and raise the budget if the model's gradient will not do."""
    has_wrong_gradients = totals.has("wrong-backward", "dead-gradients")
    # Large logits explain why an unbounded attack fails, and leave the gradient's direction right.
    fails_unexplained = totals.triggers(Indicator.UNCONSTRAINED_FAILURE) and not totals.has(
        "large-logits"
    )
    is_unstable = totals.triggers(Indicator.UNSTABLE_PREDICTIONS)
    misleading = is_unstable or has_wrong_gradients or fails_unexplained
    lacks_gradients = totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
    totals.budget.is_raised |= misleading or lacks_gradients or evidence.random
    return CounteredCall(evidence, threat, rows.start, misleading)


def _attack_pixels(evidence: Evidence, threat: Threat, totals: Totals, rows: range) -> None:
    if totals.mixes_rows:  # A point that we find apart from its batch would prove nothing.
        return
    _test_for_causes(evidence, threat, totals)
    call = _countered_call(evidence, threat, totals, rows)
    for countered in totals.pixel_counter_attack.run(call):
        totals.samples.add_countered_images(countered, evidence.recording)


def _attack(evidence: Evidence, threat: Threat, totals: Totals, rows: range) -> None:
    attack = totals.counter_attack
    has_wrong_gradients = totals.has("wrong-backward", "dead-gradients")
    lacks_gradients = totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
    for countered in attack.run(_countered_call(evidence, threat, totals, rows)):
        _add(countered, evidence, totals)
        broken = on_host(countered.rows[countered.broken]) - rows.start
        broken = broken[broken >= 0]  # The others have waited since earlier calls.
        _test_logits(evidence, totals, broken)
        survey = attack.survey
        if survey is None or not len(broken):
            continue
        if survey.is_saturated and _has_typical_sample(evidence, broken):
            totals.note(findings.SATURATED)
        # An obstacle is named only if it hindered the user's attack, and getting past it paid.
        is_replaced = any(obstacle.replaces_gradient for obstacle in survey.obstacles)
        was_hindered = has_wrong_gradients or lacks_gradients or is_replaced
        if was_hindered and survey.obstacles and isinstance(survey.strongest.inline, InlineMethod):
            totals.note(findings.obstacle(listed(survey.obstacles), totals.heading.framework))
    totals.samples.add_steps(attack.steps)


def _has_typical_sample(evidence: Evidence, broken: np.ndarray) -> bool:
    """Under a tiny eps the margins hardly move either, but only the lowest ones are broken."""
    margins = evidence.outcome.clean_margin
    typical_margin = np.median(margins[evidence.outcome.unbroken])
    return bool(margins[broken].max() > typical_margin / 2)


def _test_logits(evidence: Evidence, totals: Totals, samples: np.ndarray) -> None:
    if totals.triggers(Indicator.UNSTABLE_PREDICTIONS):  # That explains the failure well enough.
        return
    finding = causes.logit_scale(evidence, samples)
    if finding:
        totals.note(finding, topic="logits")


def _test_backward(evidence: Evidence, threat: Threat, totals: Totals, rows: np.ndarray) -> None:
    """Hold the backward pass against the forward pass, once in each evaluation."""
    recording = evidence.recording
    model = recording.call.model
    if is_unseen(recording.call):
        has_gradients = not totals.triggers(Indicator.UNAVAILABLE_GRADIENTS)
    else:
        has_gradients = recording.gradient_steps > 0
    is_testable = has_gradients and not evidence.random and not model.closed_form
    is_testable &= not stated_margin.lacks_gradient(model)
    if not is_testable or not len(rows) or totals.tested_backward:
        return
    totals.tested_backward = True
    samples = torch.from_numpy(rows)
    goal = recording.goal.select(samples)
    threat = threat.select(samples).unrounded()
    for finding in causes.backward_faults(model, threat, goal):
        totals.note(finding)
    totals.budget.spent += model.take_cost()
