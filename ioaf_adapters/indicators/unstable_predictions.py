"""Computes indicator I2: the loss is too unstable around an input for a gradient attack to follow.

The probe runs two tests on a few samples, and a sample counts if it fails either.

- Pintor et al.'s variability V is the mean relative change of the cross-entropy at random points in
  a small cube around the input. It is large on a random or a very rough model.
- Our fidelity test takes one small step against the gradient of the margin, and compares the fall
  that the gradient predicts with the real one. It finds jumps that the gradient does not show.

A random model does not count if the attack averages enough draws at each step. Both tests allow for
the model's "resolution", which is its relative rounding error.

benchmarks/calibration.py measures the constants on five models of the zoo and two ResNet-18s.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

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
    row_numbers,
    state_of,
)
from ..core.goals import goal_under
from ..core.precision import is_coarse
from ..reporting import Evaluation, IndicatorResult, Thresholds
from . import stated_margin
from .rule import Count, Evidence, Rule

_NOISE_FLOOR = 100  # A loss or a predicted fall below so many rounding errors is mostly noise.
# In half precision or TF32, so many rounding errors of any change in a margin are noise.
_COARSE_NOISE = 1
# The fidelity test is local. Beyond this share of the input range per feature, eps is no
# longer a small distance, and smooth networks bend within one step.
_LARGEST_REACH = 0.1
# In half precision, its step grows until the margin should fall by so many noise floors.
_MEASURABLE_FALL = 2
_LONGEST_STEP = 0.5  # It grows to at most this share of eps.
_INTEGRATION_POINTS = 8  # The gradient is taken at so many points along a step.
_NOMINAL_EPS = 8 / 255  # A minimum-norm attack is tested at this share of the input range.
# After so many draws, a sample needs no more if its V is off the limit by a factor of one plus this
# over the root of its draws. That is about five standard errors.
_LEAST_DRAWS = 3
_LEAST_RANDOM_DRAWS = 10
_DECISIVE_ERRORS = 4
_FIRST_COPIES = 5  # of each sample in a batch, before any is known to be close to the limit
_USUAL_LOGIT = 8
_ENOUGH_DRAWS = 4  # An attack on a random model counts as averaging with so many draws per step.


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    with without_reweighting(state_of(evidence.recording.call.model.source)):
        return _count(evidence, samples)


def _count(evidence: Evidence, samples: Tensor) -> Count:
    call = evidence.recording.call
    thresholds = evidence.thresholds
    threat, goal = evidence.select(samples)
    if evidence.random:
        draws = _draws_per_step(evidence, threat)
        if draws >= _ENOUGH_DRAWS:
            none_flagged = torch.zeros(len(samples), dtype=torch.bool, device=CPU)
            averages = f"the model is random, and the attack averages {draws} draws at each step"
            return Count.among(none_flagged, note=averages)

    threat = _without_jumps(threat)
    model = call.model.under(threat)
    has_gradients = call.uses_gradients and not call.model.closed_form
    scores = evidence.outcome.returned_scores[samples]
    by_gradient = has_gradients and not evidence.random
    model_resolution = model.resolution(threat.clean, scores, by_gradient=by_gradient)

    changes = variability(model, threat, thresholds, model_resolution, is_random=evidence.random)
    failures = {"variability": changes > thresholds.variability_limit}
    gap = None
    note = None
    if has_gradients and stated_margin.lacks_gradient(model):
        gap = stated_margin.GAP
    elif has_gradients:
        try:
            errors = infidelity(model, threat, goal, thresholds, model_resolution)
        except NoGradient as error:
            gap = f"the fidelity test needs a gradient, and computing one failed: {error}"
        else:
            failures["fidelity"] = errors > thresholds.fidelity_limit
            if is_coarse(model_resolution) and errors.isnan().any():
                note = "the fidelity test passed over samples whose slope is lost in rounding"
    parts = {test: int(flags.sum()) for test, flags in failures.items()}
    fails_any = torch.stack(list(failures.values())).any(0)
    return Count.among(fails_any, gap=gap, note=note, parts=parts)


def _without_jumps(threat: Threat) -> Threat:
    """Return a threat model whose own clipping and whole steps cannot be taken for the model's."""
    threat = replace(threat, clean=threat.confine(threat.clean)).unrounded()
    if threat.p == 0:  # Counting features gives no size for a step.
        return replace(threat, p=math.inf, eps=math.inf)
    return threat


def _draws_per_step(evidence: Evidence, threat: Threat) -> int:
    """Return how many passes the attack averages, in its own loop and inside the model."""
    call = evidence.recording.call
    if not call.uses_gradients:
        return 1
    output_shape = evidence.outcome.returned_scores.shape[1:]
    in_model = call.model.under(threat).inner_draws(threat.clean, output_shape)
    in_loop = min(method.averaged for method in call.methods if method.family != "black_box")
    return max(in_loop, evidence.recording.repeats) * max(1, in_model)


def _explain(result: IndicatorResult, evaluation: Evaluation) -> IndicatorResult:
    if result.status == "triggered":
        tests = ", ".join(f"{name} test: {count}" for name, count in result.details.items())
        kind = "random" if evaluation.random_model else "deterministic"
        result = replace(result, reason=f"the model is {kind} ({tests})")
    return replace(result, details=result.details | {"random": evaluation.random_model})


def _coarse_noise(scores: Tensor, model_resolution: float | None) -> Tensor | float:
    """Return how much of a change in each margin is rounding, which in single precision is none."""
    if model_resolution and is_coarse(model_resolution):
        return rounding_noise(scores, model_resolution, half=_COARSE_NOISE)
    return 0


def variability(
    model: Model,
    threat: Threat,
    thresholds: Thresholds,
    model_resolution: float | None = None,
    *,
    is_random: bool = False,
) -> Tensor:
    """Return V for each clean input, between 0 and 1, shape (n,)."""
    limit = thresholds.variability_limit
    total_change = torch.zeros(len(threat.clean), device=CPU)
    draws = torch.zeros_like(total_change)
    undecided = row_numbers(len(threat.clean))
    least_draws = min(
        _LEAST_RANDOM_DRAWS if is_random else _LEAST_DRAWS, thresholds.variability_draws
    )
    while len(undecided):
        copies = min(max(_FIRST_COPIES, int(draws.max())), thresholds.variability_draws)
        rows = undecided  # The rows of a random model's batch may all get the same draw.
        if not is_random:
            rows = _side_by_side(model, undecided, copies)
        changes = _loss_changes(model, threat, rows, thresholds, model_resolution)
        is_decided = torch.zeros(len(undecided), dtype=torch.bool, device=CPU)
        while not is_decided.any():
            total_change.index_add_(0, rows, next(changes).float().cpu())
            draws += rows.bincount(minlength=len(draws))
            if draws[undecided].min() < least_draws:
                continue
            mean = total_change[undecided] / draws[undecided]
            factor = 1 + _DECISIVE_ERRORS / draws[undecided].sqrt()
            is_near_limit = (limit / factor < mean) & (mean < limit * factor)
            is_decided = ~is_near_limit | (draws[undecided] >= thresholds.variability_draws)
        undecided = undecided[~is_decided]
    return (total_change / draws).clamp(max=1).to(threat.clean.device)


def _side_by_side(model: Model, rows: Tensor, copies: int) -> Tensor:
    """Return each of the rows about so many times, or as often as fits in one batch."""
    size = min(model.usual_size(copies * len(rows)), model.batch_size or math.inf)
    if size < 2 * len(rows):
        return rows
    return rows[row_numbers(int(size)) % len(rows)]


def _loss_changes(
    model: Model,
    threat: Threat,
    rows: Tensor,
    thresholds: Thresholds,
    model_resolution: float | None,
) -> Iterator[Tensor]:
    """Yield, pass after pass, the relative change of the loss at a random point near each row.

    The clean inputs are scored in a batch of the same layout, which rounds and mixes rows alike.
    """
    spans = threat.spans * torch.ones_like(precise(threat.clean))
    cube_side = thresholds.variability_side * spans[rows]
    threat = threat.select(rows)
    model = model.under(threat)
    clean = threat.clean
    if 0 < threat.largest_eps < math.inf:
        cube_side = cube_side.minimum(2 * threat.radius / threat.corner)
    scores = model.scores(clean)
    criterion = model.readout.criterion
    if criterion:  # The limit is for logits, so the margins are brought to a logit's usual size.
        goal = goal_under(criterion, clean)
        unit = criterion.scale / _USUAL_LOGIT
        noise = _coarse_noise(scores, model_resolution)
        while True:
            nearby = threat.confine(clean + cube_side * (torch.rand_like(clean) - 0.5))
            change = goal.margin(model.scores(nearby)) - goal.margin(scores)
            yield (change.abs() - noise).clamp(min=0) / unit
    goal = Goal.from_predictions(scores, tags=model.readout.tags)
    clean_loss = -losses.cross_entropy(precise(scores), goal)
    scale = clean_loss.clamp(min=_NOISE_FLOOR * resolution(scores.dtype))
    slope_in_margin = -torch.expm1(-clean_loss)
    noise = _coarse_noise(scores, model_resolution) * slope_in_margin
    while True:
        nearby = threat.confine(clean + cube_side * (torch.rand_like(clean) - 0.5))
        loss = -losses.cross_entropy(precise(model.scores(nearby)), goal)
        yield ((loss - clean_loss).abs() - noise).clamp(min=0) / scale


def infidelity(
    model: Model,
    threat: Threat,
    goal: Goal,
    thresholds: Thresholds,
    model_resolution: float | None = None,
) -> Tensor:
    """Return the relative error of the margin's predicted fall over one small step, shape (n,).

    A deep network may simply bend within the step. So where the first prediction fails, the
    gradient is integrated along the step: that accounts for any bend, and for no jump.
    The result is NaN where the gradient predicts no measurable fall: zero gradients belong to I1.
    """
    eps = _local_eps(threat)
    start = threat.confine(threat.clean + eps / 2 * threat.random_direction())
    scores = model.scores(start)
    goal = goal.towards_runner_up(scores)
    margin = partial(_margin, goal=goal)
    gradient = precise(model.gradient(start, margin))
    # The steepest L1 or L2 step puts its length on a few features, and meets real curvature there.
    direction = threat.unit(gradient.nan_to_num(0, 0, 0).sign())
    noise_floor = rounding_noise(scores, model_resolution, single=_NOISE_FLOOR)
    noise = _coarse_noise(scores, model_resolution)

    def take_step(share_of_eps: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """Return where the step ends, the step itself, and the fall that the gradient predicts."""
        end = threat.confine(start - share_of_eps * eps * direction)
        step = precise(end) - precise(start)
        return end, step, -flat(gradient * step).sum(1)

    shortest = thresholds.fidelity_step
    end, step, predicted_fall = take_step(shortest)
    if model_resolution and is_coarse(model_resolution):
        needed = (shortest * _MEASURABLE_FALL * noise_floor / predicted_fall).nan_to_num(shortest)
        share = per_row(needed, start).clamp(max=_LONGEST_STEP).clamp(min=shortest)
        end, step, predicted_fall = take_step(share)
    real_fall = margin(scores) - margin(model.scores(end))

    def error_of(fall: Tensor | float) -> Tensor:
        return ((real_fall - fall).abs() - noise).clamp(min=0) / predicted_fall

    error = error_of(predicted_fall).where(predicted_fall > noise_floor, math.nan)
    failed = (error > thresholds.fidelity_limit).nonzero()[:, 0]
    if not len(failed):
        return error
    rows = failed.repeat(_INTEGRATION_POINTS)
    numbers = torch.arange(len(rows), device=rows.device) // len(failed)
    points = start[rows] + per_row((numbers + 0.5) / _INTEGRATION_POINTS, start) * step[rows]
    gradients = model.under(threat.select(rows)).gradient(
        points.to(start.dtype), partial(_margin, goal=goal.select(rows))
    )
    falls = -flat(gradients * step[rows]).sum(1).view(_INTEGRATION_POINTS, -1).mean(0)
    integrated_fall = predicted_fall.index_put((failed,), falls.to(predicted_fall))
    return torch.minimum(error, error_of(integrated_fall))


def _margin(scores: Tensor, goal: Goal) -> Tensor:
    return losses.signed(-losses.lead(precise(scores), goal), goal)


def _local_eps(threat: Threat) -> Tensor:
    """Return the attack's eps, or a smaller one where that is no small distance."""
    eps = torch.as_tensor(threat.eps, dtype=torch.float32, device=threat.clean.device)
    diameter = threat.spans * threat.corner
    eps = eps.where(eps.isfinite(), _NOMINAL_EPS * diameter)
    return eps.clamp(max=_LARGEST_REACH * diameter)


RULE = Rule(probe=_probe, explain=_explain)
