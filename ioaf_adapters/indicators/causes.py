"""Tests that name why an attack fell short: dead gradients, a wrong backward pass, or logit scale.

An indicator says that an attack failed, and the counter-attack by how much. The findings of this
module tell the user what to mend. `logit_scale` only reads scores that we already have.
`backward_faults` queries a few samples, and holds the gradient against real changes of the margin.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..attacks.surrogate import without_reweighting
from ..core import (
    Goal,
    Model,
    Threat,
    as_logits,
    flat,
    is_usable,
    losses,
    precise,
    rounding_noise,
    row_numbers,
    state_of,
)
from ..core.tensors import beside
from ..reporting import Finding
from .rule import Evidence

SAMPLES = 4  # for `backward_faults`
# A sound model can have any of these, so each is shown only beside a failure that it may explain.
SUGGESTIVE = frozenset({"dead-gradients", "small-logits", "large-logits"})

_FLAT_RANGE = 2  # from the lowest logit to the highest, as in a raw cosine head
_SATURATED_GAP = 16  # Beyond it, the top class's probability rounds to one in single precision.
_SATURATED_SHARE = 0.25  # of the samples

# Gradients are dead if this share of the features has none, and each of those has that share of
# another feature's effect when they are moved to so many random corners of the ball.
_DEAD_SHARE = 0.05
_DEAD_EFFECT = 0.4
_CORNERS = 4

_DIRECTIONS = 6  # for each sample
_STEP = 1e-3  # as a share of the input range
# A backward pass is wrong below this cosine, if it is so many times further from one than the
# forward pass is from itself over a shorter step. See benchmarks/calibration.py.
_WRONG_SLOPE = 0.96
_BEYOND_BENDS = 5
_SHORTER_STEP = 0.25
_NOISE_FLOOR = 20  # in rounding errors


def logit_scale(evidence: Evidence, samples: np.ndarray) -> Finding | None:
    """Return a finding if the logits are too large or too small for the attack's cross-entropy.

    `samples` are some rows of the call on which the attack failed.
    """
    if not evidence.recording.goal.has_one_label:
        return None
    if not len(samples) or losses.CROSS_ENTROPY not in evidence.recording.call.losses:
        return None
    scores = precise(evidence.outcome.returned_scores)[torch.from_numpy(samples)]
    gaps = Goal.top_gap(scores)
    if evidence.target is None:  # Some attacks return the clean input where they fail.
        gaps = gaps.fmin(beside(evidence.outcome.margin[samples], gaps))
    if (gaps > _SATURATED_GAP).float().mean() >= _SATURATED_SHARE:
        return Finding(
            "large-logits",
            f"The logits are too large for cross-entropy: the top one leads by up to "
            f"{float(gaps.max()):,.0f}, and the loss is flat to rounding beyond {_SATURATED_GAP}.",
        )
    span = float(Goal.score_range(scores).median())
    are_logits = torch.equal(as_logits(scores), scores)
    has_several_rivals = Goal.class_count(scores) >= 3
    if not are_logits or not has_several_rivals or not 0 < span < _FLAT_RANGE:
        return None
    temperature = f"{span / _SATURATED_GAP:.2g}"
    cure = f"Scale them up: `model = ioaf.mitigations.Rescaled(model, temperature={temperature})`"
    if evidence.recording.call.model.framework:
        cure = f"Divide them by {temperature}."
    return Finding(
        "small-logits",
        f"The logits are too small for cross-entropy: they span only {span:.2g}, so it raises all "
        f"wrong classes alike, and not the nearest. {cure}",
    )


def backward_faults(model: Model, threat: Threat, goal: Goal) -> list[Finding]:
    """Return what is wrong with a deterministic model's gradient, judged by its forward pass."""
    with without_reweighting(state_of(model.source)):
        return _faults(Slope(model, threat, goal))


def _faults(slope: "Slope") -> list[Finding]:
    if not is_usable(slope.gradient).all():  # I1 reports that.
        return []
    findings = []
    dead_share = slope.dead_share()
    if dead_share >= _DEAD_SHARE:
        message = (
            f"{dead_share:.0%} of the features have no gradient, and yet change the scores. "
            "The attack cannot use them."
        )
        findings.append(Finding("dead-gradients", message))
    cosine = slope.agreement()
    if cosine < _WRONG_SLOPE:
        message = (
            "The backward pass disagrees with the forward pass: the cosine between the predicted "
            f"and the real change is {cosine:.2f}. Look for a custom backward or a detach()."
        )
        findings.append(Finding("wrong-backward", message, "not_checked"))
    return findings


class Slope:
    """Takes the margin's `gradient` at a random point of each ball, and tests it around there."""

    def __init__(self, model: Model, threat: Threat, goal: Goal) -> None:
        self._model = model
        self._threat = threat
        self._step = _STEP * threat.spans
        self._points = threat.inset(threat.random_point(0.5), 2 * self._step)
        scores, gradient = model.under(threat).scored_gradient(
            self._points, lambda scores: _margin(scores, goal.towards_runner_up(scores.detach()))
        )
        self.gradient = precise(gradient)
        self._goal = goal.towards_runner_up(scores)
        self._margin_at_points = _margin(scores, self._goal)
        resolution = model.under(threat).resolution(self._points, scores, by_gradient=True)
        self._noise = rounding_noise(scores, resolution, single=_NOISE_FLOOR)

    def _margins_after(self, steps: Tensor) -> Tensor:
        """Score steps of shape (k, n, ...) side by side, and return margins of shape (k, n)."""
        rows = row_numbers(len(self._points)).repeat(len(steps))
        points = (self._points + steps).flatten(0, 1).to(self._points.dtype)
        scores = self._model.under(self._threat.select(rows)).scores(points)
        return _margin(scores, self._goal.select(rows)).view(len(steps), -1)

    def _random_signs(self) -> Tensor:
        return torch.randn_like(self.gradient).sign()

    def dead_share(self) -> float:
        """Return the share of features that never have a gradient, or 0 if they do not matter."""
        threat = self._threat
        is_dead = (self.gradient == 0).all(0)
        if not is_dead.any():
            return 0.0
        steps = []
        for _ in range(_CORNERS):
            corner = threat.project(threat.clean + threat.radius * self._random_signs())
            steps.append(corner - self._points)

        def effect_per_feature(features: Tensor) -> float:
            margins = self._margins_after(torch.stack(steps) * features)
            return float((margins - self._margin_at_points).abs().mean() / features.sum().sqrt())

        if effect_per_feature(is_dead) > _DEAD_EFFECT * effect_per_feature(~is_dead):
            return float(is_dead.float().mean())
        return 0.0

    def agreement(self) -> float:
        """Return the cosine between predicted and real changes along random directions.

        It is 1 where the forward pass has no slope to disagree with, for jumps, bends or rounding.
        """
        steps = torch.stack([self._step * self._random_signs() for _ in range(_DIRECTIONS)])

        def real_changes(scale: float) -> Tensor:
            return self._margins_after(scale * steps) - self._margins_after(-scale * steps)

        real = real_changes(1)
        predicted = torch.stack([flat(self.gradient * step).sum(1) for step in steps])
        if not (real.abs().mean(0) > self._noise).all():
            return 1.0
        cosine = _mean_cosine(real, predicted)
        if cosine >= _WRONG_SLOPE:
            return cosine
        # The forward pass may bend within the step, so look again over a shorter one.
        local = real_changes(_SHORTER_STEP)
        cosine = _mean_cosine(local, predicted)
        bending = 1 - _mean_cosine(real, local)
        return cosine if 1 - cosine > _BEYOND_BENDS * bending else 1.0


def _margin(scores: Tensor, goal: Goal) -> Tensor:
    return losses.lead(precise(scores), goal)


def _mean_cosine(first: Tensor, second: Tensor) -> float:
    """Both have shape (directions, samples). Return the mean of each sample's cosine."""
    first = functional.normalize(first, dim=0, eps=1e-30)
    second = functional.normalize(second, dim=0, eps=1e-30)
    return float((first * second).sum(0).mean())
