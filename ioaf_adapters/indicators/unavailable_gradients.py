"""I1: none of the attack's losses has a usable input gradient."""

import torch
from torch import Tensor

from ..core import Goal, NoGradient, Threat, is_usable
from ..recording import Call
from .rule import Count, Evidence, Rule, unless_gradients


def _count(call: Call, threat: Threat, goal: Goal | None, attack_had_gradients: bool) -> Count:
    model = call.model.under(threat)
    scores = model.scores(threat.clean)  # a model that fails even here is not a case of I1
    goal, note = goal or Goal(Goal.predicted(scores)), None
    unavailable = torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    for loss in call.losses:
        loss.of(scores, goal)  # nor is a loss that does not suit the model
        try:
            gradient = loss.input_gradient(model, goal, threat.clean)
        except NoGradient as error:
            if attack_had_gradients:
                raise
            note = f"computing the gradient failed: {error}"
            continue
        unavailable &= ~is_usable(gradient)
    return Count.among(unavailable, note=note)


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    recording = evidence.recording
    return _count(recording.call, *evidence.select(samples), recording.gradient_steps > 0)


def _diagnose(call: Call, samples: Tensor) -> Count:
    return _count(call, call.threat.select(samples), call.goal and call.goal.select(samples), False)


RULE = Rule(unless_gradients, probe=_probe, diagnose=_diagnose)
