"""Tests that name why an attack fell short: dead gradients, a wrong backward pass, logit scale."""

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
    state_of,
)
from ..core.tensors import beside
from ..reporting import Finding
from .rule import Evidence

SAMPLES = 4
# They are shown only beside a failure that they may explain: a sound model can have any of them.
SUGGESTIVE = frozenset({"dead-gradients", "small-logits", "large-logits"})

_FLAT_RANGE = 2  # from the lowest logit to the highest, as in a raw cosine head
_SATURATED_GAP = 16  # beyond it, the top class's probability rounds to one in single precision
_SATURATED_SHARE = 0.25  # of the samples
# At least this share of the features is dead, and each has that share of another's effect when
# they are moved to so many random corners of the ball.
_DEAD_SHARE, _DEAD_EFFECT, _CORNERS = 0.05, 0.4, 3
_DIRECTIONS, _STEP = 6, 1e-3  # per sample; and as a share of the input range
# A backward pass is wrong below this cosine, if it is so many times further from one than the
# forward pass is from itself over a shorter step. See benchmarks/calibration.py.
_WRONG_SLOPE, _BEYOND_BENDS, _SHORTER = 0.96, 5, 0.25
_NOISE_FLOOR = 20  # in rounding errors

CLAMPED = Finding(
    "dead-gradients",
    "Features at the edge of the box have no gradient, and have one just inside it, so the attack "
    "leaves them there. A clamp at the start of the model does that: remove it.",
)
NO_GRADIENT = Finding(
    "no-gradient",
    "The counter-attack found no gradient to follow, and its random search is short. What it did "
    "not find says little.",
)


def past(obstacles: str) -> Finding:
    return Finding(
        "obstacle",
        f"The model's gradient stops or bends at {obstacles}. The "
        "counter-attack went past that. So does an attack on mitigations.Differentiable(model).",
    )


def logit_scale(evidence: Evidence, samples: np.ndarray) -> Finding | None:
    """From the scores of some samples that the attack failed on, if its loss is cross-entropy."""
    if evidence.recording.goal.has_tags:
        return None
    if not len(samples) or losses.CROSS_ENTROPY not in evidence.recording.call.losses:
        return None
    scores = precise(evidence.outcome.returned_scores)[torch.from_numpy(samples)]
    gaps = -scores.topk(2).values.diff()[:, 0]
    if evidence.target is None:  # some attacks return the clean input where they fail
        gaps = gaps.fmin(beside(evidence.outcome.margin[samples], gaps))
    width = float((scores.amax(1) - scores.amin(1)).median())
    if (gaps > _SATURATED_GAP).float().mean() >= _SATURATED_SHARE:
        return Finding(
            "large-logits",
            f"The logits are too large for cross-entropy: the top one leads by up to "
            f"{float(gaps.max()):,.0f}, and the loss is flat to rounding beyond {_SATURATED_GAP}.",
        )
    are_logits = torch.equal(as_logits(scores), scores)
    if not are_logits or scores.shape[1] < 3 or not 0 < width < _FLAT_RANGE:
        return None
    cure = f"model = ioaf.mitigations.Rescaled(model, temperature={width / _SATURATED_GAP:.2g})"
    return Finding(
        "small-logits",
        f"The logits are too small for cross-entropy: they span only {width:.2g}, so it raises all "
        f"wrong classes alike, and not the nearest. Scale them up: `{cure}`",
    )


def backward_faults(model: Model, threat: Threat, goal: Goal) -> list[Finding]:
    """Holds a deterministic model's gradient against its forward pass, on a few samples."""
    with without_reweighting(state_of(model.source)):
        return _faults(Slope(model, threat, goal))


def _faults(slope: "Slope") -> list[Finding]:
    if not is_usable(slope.gradient).all():  # a case of I1
        return []
    found = []
    if (share := slope.dead_share()) >= _DEAD_SHARE:
        words = f"{share:.0%} of the features have no gradient, and yet change the scores."
        found.append(Finding("dead-gradients", f"{words} The attack cannot use them."))
    if (cosine := slope.agreement()) < _WRONG_SLOPE:
        message = (
            "The backward pass disagrees with the forward pass: the cosine between the predicted "
            f"and the real change is {cosine:.2f}. Look for a custom backward or a detach()."
        )
        found.append(Finding("wrong-backward", message, "not_checked"))
    return found


class Slope:
    """The margin's gradient at a random point of each ball, and the margin around it."""

    def __init__(self, model: Model, threat: Threat, goal: Goal) -> None:
        self._model, self._threat, self._step = model, threat, _STEP * threat.spans
        self._points = threat.inset(threat.random_point(0.5), 2 * self._step)
        scores = model.scores(self._points)
        self._goal = goal.towards_runner_up(scores)
        self._centre = self._margin(scores)
        step = model.resolution(self._points, scores, by_gradient=True)
        self._noise = rounding_noise(scores, step, single=_NOISE_FLOOR)
        self.gradient = precise(model.gradient(self._points, self._margin))

    def _margin(self, scores: Tensor) -> Tensor:
        return losses.lead(precise(scores), self._goal)

    def _at(self, step: Tensor) -> Tensor:
        return self._margin(self._model.scores((self._points + step).to(self._points.dtype)))

    def _signs(self) -> Tensor:
        return torch.randn_like(self.gradient).sign()

    def dead_share(self) -> float:
        """The share of features that have no gradient in any sample, if moving them matters."""
        threat, dead = self._threat, (self.gradient == 0).all(0)
        if not dead.any():
            return 0.0
        corners = (threat.clean + threat.radius * self._signs() for _ in range(_CORNERS))
        moves = [threat.project(each) - self._points for each in corners]

        def effect(features: Tensor) -> float:
            changes = torch.stack([self._at(each * features) for each in moves]) - self._centre
            return float(changes.abs().mean() / features.sum().sqrt())

        return float(dead.float().mean()) * (effect(dead) > _DEAD_EFFECT * effect(~dead))

    def agreement(self) -> float:
        """The cosine between predicted and real changes along random directions.

        It is 1 where the forward pass has no slope to disagree with, for jumps, bends or rounding.
        """
        steps = [self._step * self._signs() for _ in range(_DIRECTIONS)]

        def changes(scale: float) -> Tensor:
            return torch.stack([self._at(scale * it) - self._at(-scale * it) for it in steps])

        def cosine(first: Tensor, second: Tensor) -> float:
            pair = (functional.normalize(it, dim=0, eps=1e-30) for it in (first, second))
            return float(torch.mul(*pair).sum(0).mean())

        real, predicted = changes(1), torch.stack([flat(self.gradient * it).sum(1) for it in steps])
        if not (real.abs().mean(0) > self._noise).all():
            return 1.0
        if (found := cosine(real, predicted)) >= _WRONG_SLOPE:
            return found
        local = changes(_SHORTER)
        found = cosine(local, predicted)
        return found if 1 - found > _BEYOND_BENDS * (1 - cosine(real, local)) else 1.0
