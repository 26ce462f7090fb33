"""One call of `repair`: its shard of the samples, the baseline, the protocol and the result."""

import hashlib
import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem, accuracy_of
from ...core import current_isolation
from ...reporting import BY_CODE, Accuracy, Evaluation, Finding, tell, with_findings
from ...reporting.combine import concatenated
from ..baseline import run_baseline
from ..evaluations import digest_of, sample_keys, with_repair, without_indicators
from ..progress import Show
from .checkpoint import Checkpoint
from .protocol import Protocol
from .shards import Shards, is_distributed, shared

Storage = str | os.PathLike[str] | None

_BASELINE_PART = 1024  # samples, after which its progress can be stored
_INTERRUPTED = Finding(
    "not-measured", "The repair was interrupted, so its accuracy may be too high.", "not_checked"
)


@dataclass(frozen=True)
class Outcome:
    """Of some `rows` of the problem. `robust` has each one's share of passes."""

    rows: Tensor
    points: Tensor
    robust: Tensor
    evaluation: Evaluation
    remaining: list[str]
    obstacles: list[str]
    interrupted: bool


def run(problem: Problem, budget: int, storage: Storage, show: Show, *, pictures: bool) -> Outcome:
    """Of all rows, in their order. The problem has not been entered."""
    keys = sample_keys(problem) if is_distributed() else []
    with shared(_name(problem, keys, budget)) if keys else nullcontext(Shards()) as shards:
        if shards.count == 1:
            outcome = _on_rows(problem, None, budget, storage, show, pictures=pictures)
            return _joined([outcome], problem)
        order = torch.from_numpy(np.argsort(keys))  # the same, however each rank has shuffled
        mine, parts = order[shards.number :: shards.count], []
        if len(mine):
            storage = storage and f"{os.fspath(storage)}.{shards.number + 1}-of-{shards.count}"
            own = _on_rows(problem, mine, budget, storage, show, pictures=pictures)
            places = order.argsort()[own.rows]  # in that order, which the other ranks know
            parts = [replace(own, rows=places, points=own.points.cpu(), robust=own.robust.cpu())]
        found = [each for parts in shards.gather(parts) for each in parts]
    return _joined([replace(each, rows=order[each.rows]) for each in found], problem)


def _name(problem: Problem, keys: list[str], budget: int) -> str:
    threat, settings = (
        problem.threat,
        (problem.goal.reject, problem.goal.targeted, problem.seed, budget),
    )
    identity = (
        digest_of(problem),
        sorted(keys),
        threat.p,
        threat.largest_eps,
        threat.edges,
        settings,
    )
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _on_rows(
    whole: Problem,
    rows: Tensor | None,
    budget: int,
    storage: Storage,
    show: Show,
    *,
    pictures: bool,
) -> Outcome:
    problem, rows = (whole, whole.all_rows) if rows is None else (whole.part(rows), rows)
    checkpoint = Checkpoint(storage, problem)
    if (order := checkpoint.order()) is not None:
        problem, rows = problem.part(order), rows[order]
    with problem.entered():
        protocol = Protocol(problem, state := checkpoint.restore(problem))
        if not pictures:  # The run that stored this state may have kept some.
            state.baseline[:] = [replace(stored, pictures=[]) for stored in state.baseline]
        save, interrupted = partial(checkpoint.save, problem, state), False
        try:
            while (done := sum(each.samples for each in state.baseline)) < len(problem):
                show("plain PGD", done / len(problem))
                current_isolation().reseed(-2 - done)
                part = problem.all_rows[done : done + _BASELINE_PART]
                state.baseline.append(run_baseline(problem, "repair", part, pictures=pictures))
                save()
            protocol.run(concatenated(state.baseline), budget, show, save)
        except KeyboardInterrupt:
            interrupted = True
        steps, robust = protocol.results()
        save(now=True)
        if sum(each.samples for each in state.baseline) == len(problem):
            before = concatenated(state.baseline)
            doubts = {"remaining": before.triggered} if interrupted else protocol.doubts
            evaluation = with_repair(before, steps, robust, **doubts)
        else:
            evaluation = _cut_short(problem, accuracy_of(robust))
    found = evaluation, list(evaluation.remaining or ()), protocol.obstacles, interrupted
    return Outcome(rows, problem.best.points, robust, *found)


def _cut_short(problem: Problem, accuracy: float) -> Evaluation:
    why = "the repair was interrupted during its first attack"
    return without_indicators(problem, "repair", why, accuracy=Accuracy(repaired=accuracy))


def _joined(parts: list[Outcome], problem: Problem) -> Outcome:
    order, points = torch.cat([each.rows for each in parts]).argsort(), parts[0].points
    robust = torch.cat([each.robust for each in parts])[order]
    if len(parts) > 1 or not torch.equal(order, problem.all_rows):
        points = torch.cat([each.points for each in parts])[order].to(problem.threat.clean)
    if all(each.evaluation.records for each in parts):
        evaluation = _in_order(concatenated([each.evaluation for each in parts]), order.tolist())
        evaluation = with_repair(evaluation, evaluation.repair, robust)
    else:
        evaluation = next(each.evaluation for each in parts if not each.evaluation.records)
        accuracy = Accuracy(repaired=accuracy_of(robust))
        evaluation = replace(evaluation, samples=len(problem), accuracy=accuracy)
    if interrupted := any(each.interrupted for each in parts):
        tell("the repair was interrupted: its result has what was found so far")
        evaluation = with_findings(evaluation, [*evaluation.findings, _INTERRUPTED])
    remaining = [code for code in BY_CODE if any(code in each.remaining for each in parts)]
    obstacles = list(dict.fromkeys(it for each in parts for it in each.obstacles))
    return Outcome(problem.all_rows, points, robust, evaluation, remaining, obstacles, interrupted)


def _in_order(evaluation: Evaluation, order: list[int]) -> Evaluation:
    records = {name: [its[row] for row in order] for name, its in evaluation.records.items()}
    pictures = [replace(each, sample=order.index(each.sample)) for each in evaluation.pictures]
    curves = [replace(each, sample=order.index(each.sample)) for each in evaluation.curves]
    return replace(evaluation, records=records, pictures=pictures, curves=curves)
