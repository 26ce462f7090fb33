"""Computes indicator I1: none of the attack's losses has a usable input gradient.

The probe takes the gradient of each loss at a few clean inputs. A gradient is unusable if it is
zero, is not finite, or cannot be computed at all. The same test explains an attack that raised an
exception for want of a gradient.
"""

import torch
from torch import Tensor

from ..core import Goal, NoGradient, Threat, is_usable
from ..recording import Call
from . import stated_margin
from .rule import Count, Evidence, Rule, unless_gradients


def _count(
    call: Call, threat: Threat, goal: Goal, scores: Tensor, *, attack_had_gradients: bool
) -> Count:
    """`scores` are the model's at any points of these samples."""
    model = call.model.under(threat)
    points = threat.start_of_descent()
    note = None
    is_unavailable = torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    for loss in call.losses:
        loss.of(scores, goal)  # A loss that does not suit the model raises here, and is not I1.
        try:
            gradient = loss.input_gradient(model, goal, points)
        except NoGradient as error:
            if attack_had_gradients:  # Then the failure is ours, and no evidence.
                raise
            note = f"computing the gradient failed: {error}"
            continue
        is_unavailable &= ~is_usable(gradient)
    return Count.among(is_unavailable, note=note)


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    recording = evidence.recording
    if stated_margin.lacks_gradient(recording.call.model):
        return Count(gap=stated_margin.GAP)
    threat, goal = evidence.select(samples)
    scores = evidence.outcome.returned_scores[samples]
    had_gradients = recording.gradient_steps > 0
    return _count(recording.call, threat, goal, scores, attack_had_gradients=had_gradients)


def _diagnose(call: Call, samples: Tensor) -> Count:
    threat = call.threat.select(samples)
    scores = call.model.under(threat).scores(threat.clean)  # If even this raises, it is not I1.
    goal = Goal.from_predictions(scores) if call.goal is None else call.goal.select(samples)
    return _count(call, threat, goal, scores, attack_had_gradients=False)


RULE = Rule(not_applicable=unless_gradients, probe=_probe, diagnose=_diagnose)
