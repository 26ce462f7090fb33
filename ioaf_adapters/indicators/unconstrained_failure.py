"""Indicator I6: the attack fails even when its bound is lifted.

An attack that may move anywhere in the input space should always succeed. If it does not, its
gradients lead nowhere. We rerun the user's attack on a few survivors with a ball that covers the
whole space, and stop it as soon as it has broken them all. An attack that cannot be rerun is
replaced by our own descent on its loss. If a minimum-norm attack has no bound, its own path tells.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..attacks import descend, fixed
from ..core import Cost, Goal, Loss, Model, Threat, before_query, finite_rows, flat, losses
from ..core.tensors import beside, on_host, row_numbers
from ..recording import Call, Rerun, Visit
from . import stated_margin
from .rule import Count, Evidence, Rule, is_unseen, unless_iterative

_RANGES = 4  # Without a box, the lifted bound is this many times the range of the data.
_STEPS = 50  # of our own descent
_STILL_STEPS = 4  # An attack that has not moved for so long will not move again.
_MOST_ITERATES = 8  # that are scored in one pass
_SHARE_FOR_ALL = 0.28  # of the evaluation's budget, for the rerun on all samples together
# This share of the budget's queries, and so many passes, must be left afterwards.
_RESERVED_SHARE = 0.35
_RESERVED_PASSES = 120

_STOOD_IN = "the attack cannot be rerun, so our own gradient descent on its loss stood in"
_UNSEEN = "the attack was not seen, so our own gradient descent on the margin stood in"
_UNFINISHED = "the unbounded attack outran our budget: raise the threshold query_floor"


class _EndOfRerun(BaseException):
    """Ends a rerun early. It is no Exception, so that no handler of the library's catches it."""


@dataclass
class _Meter:
    """Counts the cost of reruns and of our scoring, and ends a rerun when nothing is `left`."""

    left: Cost | None = None  # None is no limit.
    queries_per_step: int = 1  # of the attack
    rerun_cost: Cost = field(default_factory=Cost)
    is_exhausted: bool = False

    def take(self, cost: Cost) -> None:
        if self.left is None:
            return
        if not self.left.covers(cost):
            self.is_exhausted = True
        if self.is_exhausted:
            raise _EndOfRerun
        self.left -= cost


def lifted_radii(threat: Threat, span: float) -> list[float]:
    """Return the radii that stand for no bound, if the inputs have a range of `span`.

    The first covers the whole input space. Steps as long as the box can leap over every success,
    so a sample that fails gets a second run at the geometric mean of that radius and eps.
    """
    diameter = span * threat.corner
    if not threat.boxed:
        diameter *= _RANGES
    eps = threat.largest_eps
    if 0 < eps < diameter:
        return [diameter, math.sqrt(diameter * eps)]
    return [max(diameter, eps)]


def unbounded_survivors(
    model: Model,
    threat: Threat,
    goal: Goal,
    reruns: Sequence[Rerun],
    span: float,
    meter: _Meter | None = None,
) -> Tensor:
    """Return the rows that none of the `reruns` breaks on this model, with the bound lifted."""
    meter = meter or _Meter()

    def survivors_of(radius: float, rerun: Rerun, candidates: Tensor, part: slice) -> Tensor:
        rows = candidates[part]
        lifted = threat.select(rows).lifted(radius)
        return rows[~_broken_by(rerun, model, lifted, goal.select(rows), meter)]

    survivors = torch.arange(len(threat.clean), device=threat.clean.device)
    for radius, rerun in itertools.product(lifted_radii(threat, span), reruns):
        if len(survivors) and not meter.is_exhausted:
            work = partial(survivors_of, radius, rerun, survivors)
            survivors = torch.cat(model.in_batches(work, len(survivors)))
    return survivors


def _broken_by(rerun: Rerun, model: Model, threat: Threat, goal: Goal, meter: _Meter) -> Tensor:
    """Rerun the attack, and flag the samples that any of its iterates breaks."""
    samples = len(threat.clean)
    is_broken = torch.zeros(samples, dtype=torch.bool, device=threat.clean.device)
    previous = torch.full_like(threat.clean, math.nan)
    unscored: list[Tensor] = []
    scored_count = 0
    still_queries = 0

    def score_iterates() -> None:
        nonlocal scored_count
        if not unscored:
            return
        rows = row_numbers(samples).repeat(len(unscored))
        points = torch.cat(unscored)
        scored_count += len(unscored)
        unscored.clear()
        meter.take(Cost(len(rows), passes=1))
        is_finite = finite_rows(points)
        scores = model.under(threat.select(rows)).scores(points.nan_to_num(0, 0, 0))
        is_success = goal.select(rows).is_adversarial(scores) & is_finite
        is_broken.logical_or_(is_success.view(-1, samples).any(0))

    def note_iterate(points: Tensor) -> None:
        """Score the first iterates at once, as most reruns end there, and later ones together."""
        nonlocal previous, still_queries
        points = threat.confine(points.detach().to(threat.clean))
        has_moved = flat(points != previous).any(1)
        previous = points
        if (has_moved & finite_rows(points) & ~is_broken).any():
            still_queries = 0
            unscored.append(points)
        else:
            still_queries += 1
        most_waiting = min(
            scored_count // 2, (model.batch_size or samples) // samples, _MOST_ITERATES
        )
        if len(unscored) >= most_waiting or still_queries:
            score_iterates()
        if is_broken.all() or still_queries >= _STILL_STEPS * meter.queries_per_step:
            raise _EndOfRerun

    def visit(points: Tensor, is_iterate: bool = True) -> None:
        """The rerun calls this before each of its queries."""
        if is_iterate and points.shape == threat.clean.shape:
            note_iterate(points)
        cost = Cost(len(points), passes=1)
        meter.take(cost)
        meter.rerun_cost += cost
        before_query()

    with suppress(_EndOfRerun), Model.with_gradients():
        note_iterate(rerun(replace(threat, clean=threat.clean.clone()), goal, visit))
        score_iterates()
    return is_broken


def _our_descent(model: Model, loss: Loss, threat: Threat, goal: Goal, visit: Visit) -> Tensor:
    """Descend the attack's loss, with steps that together cross the lifted ball."""
    if threat.p < 2:  # With no bound left, L1 and L0 may as well step as L2 does.
        threat = replace(threat, p=2, eps=threat.largest_eps / math.sqrt(threat.corner))

    def gradient_at(points: Tensor) -> Tensor:
        visit(points)
        model.charge(Cost(len(points), passes=1) * -1)  # `visit` has counted them.
        return loss.input_gradient(model.under(threat), goal, points)

    last = threat.clean
    start = threat.start_of_descent()
    for points in descend(threat, start, gradient_at, fixed(1 / _STEPS), _STEPS):
        last = points
    return last


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    """Count the `samples` of the call that survive the attack without its bound."""
    call = evidence.recording.call
    budget = evidence.budget
    is_unbroken = beside(evidence.outcome.unbroken[on_host(samples)], samples)
    failed = torch.zeros_like(is_unbroken)
    if not is_unbroken.any():
        return Count.among(failed, note="the attack broke these samples even within its bound")
    if stated_margin.lacks_gradient(call.model):
        return Count(gap=stated_margin.GAP)
    methods = [method for method in call.methods if method.family == "iterative"]
    if not methods:  # A hand-written attack may stop at once on some batch.
        methods = list(call.methods)
    reruns = [
        method.rerun or partial(_our_descent, call.model, method.loss or losses.UNKNOWN)
        for method in methods
    ]
    deciding_model = evidence.target or call.model
    queries_per_step = max(method.averaged + method.skipped for method in methods)
    # The model's count holds the queries of I1 and I2, which the budget has not been charged yet.
    limit = budget.raised_limit
    reserved = Cost(int(_RESERVED_SHARE * limit.queries), _RESERVED_PASSES)
    left = limit - reserved - budget.spent - call.model.cost

    def survivors_among(positions: Tensor, allowance: Cost) -> tuple[Tensor, bool]:
        """Return the surviving positions among the samples, and whether the rerun finished."""
        nonlocal left
        meter = _Meter(allowance, queries_per_step)
        threat, goal = evidence.select(samples[positions])
        rows = unbounded_survivors(deciding_model, threat, goal, reruns, call.threat.span, meter)
        left -= allowance - (meter.left or Cost())
        call.model.charge(meter.rerun_cost)
        return positions[rows.to(positions.device)], not meter.is_exhausted

    for_all = replace(left, queries=min(left.queries, int(_SHARE_FOR_ALL * limit.queries)))
    survivors, has_finished = survivors_among(is_unbroken.nonzero()[:, 0], for_all)
    decided = torch.ones_like(failed)
    failed[survivors] = has_finished
    decided[survivors] = has_finished
    if not has_finished:  # A long attack may still be affordable on one sample at a time.
        for position in survivors.split(1):
            survivor, has_finished = survivors_among(position, left)
            failed[survivor] = has_finished
            decided[position] = has_finished
            if len(survivor):
                break
    note = None
    if is_unseen(call):
        note = _UNSEEN
    elif not all(method.rerun for method in methods):
        note = _STOOD_IN
    gap = None if decided.all() else _UNFINISHED
    return Count.among(failed, decided, gap=gap, note=note)


def _has_no_bound(call: Call) -> bool:
    if call.ambiguity:  # The attack may keep to an eps that we have not seen.
        return False
    return call.threat.minimal and any(method.unbounded for method in call.methods)


def _from_path(evidence: Evidence) -> Count | None:
    """Count the failures of an attack that had no bound to begin with."""
    if not _has_no_bound(evidence.recording.call):
        return None
    return Count.among(evidence.outcome.robust & ~evidence.recording.escaped)


def _why_not_applicable(call: Call, _: bool) -> str | None:
    if call.threat.is_manipulated:
        return "the manipulation bounds the attack at any eps"
    if call.goal and call.goal.is_by_pixel:
        return "a segmentation has no single success that every attack must reach"
    if is_unseen(call):
        return "eps is 0" if call.threat.largest_eps == 0 else None
    if _has_no_bound(call):
        return None
    return unless_iterative(call)


RULE = Rule(_why_not_applicable, _from_path, _probe)
