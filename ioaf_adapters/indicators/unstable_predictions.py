"""I2: the paper's variability V, and our gradient-fidelity test.

benchmarks/calibration.py measures the constants on five models of the zoo and two ResNet-18s.
"""

import math
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..attacks.surrogate import without_reweighting
from ..core import (
    CPU,
    Goal,
    Model,
    NoGradient,
    Threat,
    flat,
    losses,
    per_row,
    precise,
    resolution,
    rounding_noise,
    state_of,
)
from ..core.precision import is_coarse
from ..reporting import Evaluation, IndicatorResult, Thresholds
from .rule import Count, Evidence, Rule

# In units of rounding error: a loss or a predicted fall below this is mostly noise.
_NOISE_FLOOR = 100
_COARSE_NOISE = 1  # in half precision or TF32, so much of any change in a margin is noise
# The fidelity test is local. Beyond this share of the input range per feature, eps is no
# longer a small distance, and smooth networks bend within one step.
_LARGEST_REACH = 0.1
# In half precision, a step grows until it should fall by so many floors, up to this share of eps.
_MEASURABLE, _LONGEST_STEP = 2, 0.5
_STOPS = 8  # at which the gradient is taken along a step
_NOMINAL_EPS = 8 / 255  # of the input range, for a minimum-norm attack
_FIRST_DRAWS, _DECIDED = 10, 5  # after these, a V so many times off the limit needs no more
_ENOUGH_DRAWS = 4  # per step, for an attack on a random model to count as averaging


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    with without_reweighting(state_of(evidence.recording.call.model.source)):
        return _count(evidence, samples)


def _count(evidence: Evidence, samples: Tensor) -> Count:
    call, limits = evidence.recording.call, evidence.thresholds
    (threat, goal), gap, note = evidence.select(samples), None, None
    if evidence.random and (draws := _draws(evidence, threat)) >= _ENOUGH_DRAWS:
        note = f"the model is random, and the attack averages {draws} draws at each step"
        return Count.among(torch.zeros(len(samples), dtype=torch.bool, device=CPU), note=note)
    threat = replace(threat, clean=threat.confine(threat.clean))  # or clipping would be a jump
    threat = threat.unrounded()  # and so would whole steps
    if threat.p == 0:  # counting features gives no size for a step
        threat = replace(threat, p=math.inf, eps=math.inf)
    model, has_gradients = (
        call.model.under(threat),
        call.uses_gradients and not call.model.closed_form,
    )
    scores, by_gradient = evidence.outcome.returned_scores, has_gradients and not evidence.random
    step = model.resolution(threat.clean, scores[samples], by_gradient)
    tests = {"variability": variability(model, threat, limits, step) > limits.variability_limit}
    if has_gradients:
        try:
            errors = infidelity(model, threat, goal, limits, step)
            tests["fidelity"] = errors > limits.fidelity_limit
            if is_coarse(step) and errors.isnan().any():
                note = "the fidelity test passed over samples whose slope is lost in rounding"
        except NoGradient as failure:
            gap = f"the fidelity test needs a gradient, and computing one failed: {failure}"
    parts = {name: int(flags.sum()) for name, flags in tests.items()}
    return Count.among(torch.stack(list(tests.values())).any(0), gap=gap, note=note, parts=parts)


def _draws(evidence: Evidence, threat: Threat) -> int:
    """How many passes a step of the attack averages, in its own loop and inside the model."""
    recording, classes = evidence.recording, evidence.outcome.returned_scores.shape[1]
    call, rows, thread = recording.call, Counter[nn.Module](), threading.get_ident()
    if not call.uses_gradients:
        return 1

    def count(module: nn.Module, _: object, output: Any) -> None:
        on_graph = isinstance(output, Tensor) and output.requires_grad
        if on_graph and output.shape[1:] == (classes,) and threading.get_ident() == thread:
            rows[module] += len(output) * (next(module.parameters(), None) is not None)

    with nn.modules.module.register_module_forward_hook(count), suppress(NoGradient):
        call.model.under(threat).gradient(threat.clean, lambda scores: scores[:, 0])
    in_loop = min(method.averaged for method in call.methods if method.family != "black_box")
    inside = max(rows.values(), default=0) // len(threat.clean)
    return max(in_loop, recording.repeats) * max(1, inside)


def _explain(result: IndicatorResult, evaluation: Evaluation) -> IndicatorResult:
    if result.status == "triggered":
        tests = ", ".join(f"{name} test: {count}" for name, count in result.details.items())
        kind = "random" if evaluation.random_model else "deterministic"
        result = replace(result, reason=f"the model is {kind} ({tests})")
    return replace(result, details=result.details | {"random": evaluation.random_model})


def _coarse_noise(scores: Tensor, step: float | None) -> Tensor | float:
    return rounding_noise(scores, step, half=_COARSE_NOISE) if step and is_coarse(step) else 0


def variability(
    model: Model, threat: Threat, thresholds: Thresholds, step: float | None = None
) -> Tensor:
    """V: the mean relative change of the cross-entropy in a small cube around each input, (n,).

    `step` is the model's resolution, here and in `infidelity`.
    """
    clean = threat.clean
    scores = model.scores(clean)
    goal = Goal((scores > 0).float() if model.readout.tags else Goal.predicted(scores))

    side = thresholds.variability_side * threat.spans * torch.ones_like(precise(clean))
    if 0 < threat.largest_eps < math.inf:
        side = side.minimum(2 * threat.radius / threat.corner)
    centre, limit = -losses.cross_entropy(precise(scores), goal), thresholds.variability_limit
    scale = centre.clamp(min=_NOISE_FLOOR * resolution(scores.dtype))
    change, draws = torch.zeros_like(centre), torch.zeros_like(centre)
    noise = _coarse_noise(scores, step) * -torch.expm1(-centre)  # by the loss's slope in the margin
    rows = torch.arange(len(clean), device=clean.device)
    for number in range(1, thresholds.variability_draws + 1):
        nearby = threat.confine(clean + side * (torch.rand_like(clean) - 0.5))
        near = model if threat.is_direct else model.under(threat.select(rows))
        values = -losses.cross_entropy(precise(near.scores(nearby[rows])), goal.select(rows))
        change[rows] += ((values - centre[rows]).abs() - noise[rows]).clamp(min=0) / scale[rows]
        draws[rows] = number
        if not number % _FIRST_DRAWS:
            mean = change[rows] / number
            if not len(rows := rows[(limit / _DECIDED < mean) & (mean < limit * _DECIDED)]):
                break
    return (change / draws).clamp(max=1)


def infidelity(
    model: Model, threat: Threat, goal: Goal, thresholds: Thresholds, step: float | None = None
) -> Tensor:
    """The relative error of the margin's predicted fall over one small step, shape (n,).

    A deep network may simply bend within the step. So where the first prediction fails, the
    gradient is integrated along the step: that accounts for any bend, and for no jump.
    NaN where the gradient predicts no measurable fall: zero gradients belong to I1.
    """
    eps = _local_eps(threat)
    start = threat.confine(threat.clean + eps / 2 * threat.random_direction())
    scores = model.scores(start)
    goal = goal.towards_runner_up(scores)

    def margin(scores: Tensor) -> Tensor:
        return losses.signed(-losses.lead(precise(scores), goal), goal)

    gradient = precise(model.gradient(start, margin))
    # The steepest L1 or L2 step puts its length on a few features, and meets real curvature there.
    direction = threat.unit(gradient.nan_to_num(0, 0, 0).sign())
    floor, noise = rounding_noise(scores, step, single=_NOISE_FLOOR), _coarse_noise(scores, step)

    def stepped(share: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        end = threat.confine(start - share * eps * direction)
        stride = precise(end) - precise(start)
        return end, stride, -flat(gradient * stride).sum(1)

    end, stride, predicted = stepped(short := thresholds.fidelity_step)
    if step and is_coarse(step):
        needed = (short * _MEASURABLE * floor / predicted).nan_to_num(short)
        end, stride, predicted = stepped(
            per_row(needed, start).clamp(max=_LONGEST_STEP).clamp(short)
        )
    real = margin(scores) - margin(model.scores(end))

    def error_of(fall: Tensor | float) -> Tensor:
        return ((real - fall).abs() - noise).clamp(min=0) / predicted

    error = error_of(predicted).where(predicted > floor, math.nan)
    if not (error > thresholds.fidelity_limit).any():
        return error
    stops = ((start + (i + 0.5) / _STOPS * stride).to(start.dtype) for i in range(_STOPS))
    integral = -sum(flat(model.gradient(stop, margin) * stride).sum(1) for stop in stops) / _STOPS
    return torch.minimum(error, error_of(integral))


def _local_eps(threat: Threat) -> Tensor:
    eps = torch.as_tensor(threat.eps, dtype=torch.float32, device=threat.clean.device)
    diameter = threat.spans * threat.corner
    eps = eps.where(eps.isfinite(), _NOMINAL_EPS * diameter)
    return eps.clamp(max=_LARGEST_REACH * diameter)


RULE = Rule(probe=_probe, explain=_explain)
