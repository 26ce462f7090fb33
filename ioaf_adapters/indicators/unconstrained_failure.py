"""I6: the attack fails even with its bound lifted."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..attacks import descend, fixed
from ..core import Goal, Loss, Model, Threat, before_query, finite_rows, flat, losses
from ..core.tensors import beside, on_host
from ..recording import Call, Rerun, Visit
from .rule import Count, Evidence, Rule, is_unseen, unless_iterative

_RANGES = 4  # without a box, the lifted bound is this many times the range of the data
_STEPS = 50  # of our own descent
_STOOD_IN = "the attack cannot be rerun, so our own gradient descent on its loss stood in"
_UNSEEN = "the attack was not seen, so our own gradient descent on the margin stood in"
_UNFINISHED = "the unbounded attack outran our budget: raise the threshold query_floor"
_STILL_STEPS = 4  # an attack that has not moved for so long will not
# Shares of the evaluation's budget: for all samples together, and what must be left afterwards.
_TOGETHER, _RESERVED = 0.28, 0.35


class _Over(BaseException):
    """Ends a rerun early. No Exception, so that no handler of the library's takes it."""


@dataclass
class Meter:
    """Counts a rerun's rows and ours. A step of the attack makes `stride` queries."""

    left: float = math.inf
    stride: int = 1
    rerun_rows: int = 0
    exhausted: bool = False

    def take(self, rows: int) -> None:
        self.exhausted |= rows > self.left
        if self.exhausted:
            raise _Over
        self.left -= rows


def lifted_radii(threat: Threat, span: float) -> list[float]:
    """First a ball that covers the whole input space.

    Steps as long as the box can leap over every success, so a sample that fails gets a second
    run with a ball, and steps, midway (geometrically) to the original ones.
    """
    diameter = span * threat.corner * (1 if threat.boxed else _RANGES)
    eps = threat.largest_eps
    return [diameter, math.sqrt(diameter * eps)] if 0 < eps < diameter else [max(diameter, eps)]


def unbounded_survivors(
    judge: Model,
    threat: Threat,
    goal: Goal,
    reruns: Sequence[Rerun],
    span: float,
    meter: Meter | None = None,
) -> Tensor:
    """The numbers of the rows that no member of the attack breaks when its bound is lifted."""
    rows, meter = torch.arange(len(threat.clean), device=threat.clean.device), meter or Meter()

    def survivors(radius: float, rerun: Rerun, rows: Tensor, part: slice) -> Tensor:
        lifted = threat.select(rows := rows[part]).lifted(radius)
        return rows[~_broken_by(rerun, judge, lifted, goal.select(rows), meter)]

    for radius, rerun in itertools.product(lifted_radii(threat, span), reruns):
        if len(rows) and not meter.exhausted:
            rows = torch.cat(judge.in_batches(partial(survivors, radius, rerun, rows), len(rows)))
    return rows


def _broken_by(rerun: Rerun, judge: Model, threat: Threat, goal: Goal, meter: Meter) -> Tensor:
    broken = torch.zeros(len(threat.clean), dtype=torch.bool, device=threat.clean.device)
    latest, still = torch.full_like(threat.clean, math.nan), 0

    def judge_moved(points: Tensor) -> None:
        nonlocal latest, still
        points = threat.confine(points.detach().to(threat.clean))
        rows = (flat(points != latest).any(1) & finite_rows(points) & ~broken).nonzero()[:, 0]
        latest, still = points, 0 if len(rows) else still + 1
        if len(rows):
            meter.take(len(rows))
            model = judge if threat.is_direct else judge.under(threat.select(rows))
            broken[rows] = goal.select(rows).is_adversarial(model.scores(points[rows]))
        if broken.all() or still >= _STILL_STEPS * meter.stride:
            raise _Over

    def visit(points: Tensor, is_iterate: bool = True) -> None:
        if is_iterate and points.shape == threat.clean.shape:
            judge_moved(points)
        meter.take(len(points))
        meter.rerun_rows += len(points)
        before_query()

    with suppress(_Over), torch.enable_grad():
        judge_moved(rerun(replace(threat, clean=threat.clean.clone()), goal, visit))
    return broken


def _own_descent(model: Model, loss: Loss, threat: Threat, goal: Goal, visit: Visit) -> Tensor:
    """Its steps together cross the lifted ball. That leaves no bound, so L1 and L0 step as L2."""
    if threat.p < 2:
        eps = threat.largest_eps / math.sqrt(threat.corner)
        threat = replace(threat, p=2, eps=eps)

    def gradient_at(points: Tensor) -> Tensor:
        visit(points)
        model.queries -= len(points)  # `visit` has counted them
        return loss.input_gradient(model.under(threat), goal, points)

    return deque(descend(threat, threat.clean, gradient_at, fixed(1 / _STEPS), _STEPS), 1)[0]


def _probe(evidence: Evidence, samples: Tensor) -> Count:
    call = evidence.recording.call
    unbroken = beside(evidence.outcome.unbroken[on_host(samples)], samples)
    failed = torch.zeros_like(unbroken)
    if not unbroken.any():
        return Count.among(failed, note="the attack broke these samples even within its bound")
    methods = [method for method in call.methods if method.family == "iterative"]
    methods = methods or list(call.methods)  # a hand-written attack may stop at once on a batch
    pairs = ((method.rerun, method.loss or losses.UNKNOWN) for method in methods)
    reruns = [rerun or partial(_own_descent, call.model, loss) for rerun, loss in pairs]
    judge, budget = evidence.target or call.model, evidence.budget
    stride = max(method.averaged + method.skipped for method in methods)
    allowance = budget.left - call.model.queries - _RESERVED * budget.limit  # less I1's and I2's

    def survivors(rows: Tensor, most: float) -> tuple[Tensor, bool]:
        """Those of these places among the samples, and whether the run was cut short."""
        nonlocal allowance
        meter = Meter(most, stride)
        lifted = *evidence.select(samples[rows]), reruns, call.threat.span, meter
        left = rows[unbounded_survivors(judge, *lifted).to(rows.device)]
        allowance -= most - meter.left
        call.model.queries += meter.rerun_rows
        return left, meter.exhausted

    rows, cut = survivors(unbroken.nonzero()[:, 0], min(allowance, _TOGETHER * budget.limit))
    decided = torch.ones_like(failed)
    failed[rows], decided[rows] = not cut, not cut
    for row in rows.split(1) if cut else ():  # a long attack can be seen out on one at a time
        left, cut = survivors(row, allowance)
        failed[left], decided[row] = not cut, not cut
        if len(left):
            break
    note = None if all(it.rerun for it in methods) else _STOOD_IN
    if is_unseen(call):
        note = _UNSEEN
    return Count.among(failed, decided, gap=None if decided.all() else _UNFINISHED, note=note)


def _has_no_bound(call: Call) -> bool:
    return call.threat.minimal and any(method.unbounded for method in call.methods)


def _from_path(evidence: Evidence) -> Count | None:
    if not _has_no_bound(evidence.recording.call):
        return None
    return Count.among(evidence.outcome.robust & ~evidence.recording.escaped)


def _not_applicable(call: Call, _: bool) -> str | None:
    if call.threat.is_manipulated:
        return "the manipulation bounds the attack at any eps"
    if is_unseen(call):
        return "eps is 0" if call.threat.largest_eps == 0 else None
    return None if _has_no_bound(call) else unless_iterative(call)


RULE = Rule(_not_applicable, _from_path, _probe)
