"""Conducts one call of `repair`, from the problem to the evaluation that it reports.

A repair first runs plain PGD, the baseline, whose indicators show what fails. `Protocol` then runs
the stronger attacks. A `Checkpoint` stores the progress of both, and Ctrl-C or the time limit ends
either with what has been found. Under `torchrun`, each rank does this for its shard of the samples,
and the ranks' outcomes are merged.
"""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem
from ...core import CPU, Cost, current_isolation
from ...core.progress import Show, expect_passes
from ...core.sample_identity import task_keys
from ...core.time_limit import TimeLimit
from ...evaluation.illustrations import with_most_telling
from ...reporting import BY_CODE, Accuracy, Evaluation, Finding, certificates, tell, with_findings
from ...reporting.combine import concatenated
from ...reporting.verdicts import with_variances
from ..baseline import STEPS, run_baseline
from ..best_points import examples_in, pictures_of_gains
from ..evaluations import (
    digest_of,
    with_repair,
    without_indicators,
)
from .certified import uncertified_first
from .checkpoint import Checkpoint
from .protocol import Protocol
from .shards import Shards, is_distributed, shared
from .state import State

Storage = str | os.PathLike[str] | None

_BASELINE_PART = 1024  # The baseline's progress can be stored after every so many samples.
_BASELINE_SHARE = 0.25  # of a typical repair's time
_TESTED_SAMPLES = 8
_INTERRUPTED = Finding(
    "not-measured", "The repair was interrupted, so its accuracy may be too high.", "not_checked"
)
_OUT_OF_TIME = Finding(
    "not-measured",
    "The repair ran out of time, so its accuracy may be too high. Give it more `seconds`.",
    "not_checked",
)


@dataclass(frozen=True)
class RepairOutcome:
    """What a repair has found for some `rows` of the problem.

    `points` has each row's best point, and `robust` the share of passes that the row withstands.
    A segmentation may have other `miou_points`, which give the lowest mIoU. The last fields
    are those of `Repaired`.
    """

    rows: Tensor
    points: Tensor
    miou_points: Tensor | None
    robust: Tensor
    evaluation: Evaluation
    remaining: list[str]
    obstacles: list[str]
    interrupted: bool
    cut_short: bool
    cost: Cost


def run(
    problem: Problem,
    certified: Tensor | None,
    budget: int,
    limit: TimeLimit,
    storage: Storage,
    show: Show,
    *,
    pictures: bool,
) -> RepairOutcome:
    """Repair a problem that has not been entered, and return the outcome for all rows, in order.

    `certified` flags the rows that a verifier has certified.
    """
    repair_rows = partial(
        _repair_rows, problem, certified, budget=budget, limit=limit, show=show, pictures=pictures
    )
    if not is_distributed() or _mixes_rows(problem):  # Shards would form other batches.
        return _merged([repair_rows(None, storage)], problem)
    keys = task_keys(problem.threat, problem.goal.names)
    with shared(_name_of_call(problem, keys, budget)) as shards:
        if shards.count == 1:
            outcomes = [repair_rows(None, storage)]
        else:
            outcomes = _repair_in_shards(repair_rows, shards, keys, storage)
    return _merged(outcomes, problem)


def _mixes_rows(problem: Problem) -> bool:
    """Return whether a row's scores depend on its batch, for a problem that is not entered yet."""
    first_samples = problem.part(problem.all_rows[:_TESTED_SAMPLES])
    with first_samples.entered():
        return first_samples.mixes_rows


def _name_of_call(problem: Problem, keys: list[str], budget: int) -> str:
    """Return a hash that is the same on all ranks that ask for the same repair."""
    threat = problem.threat
    ball = (threat.p, threat.largest_eps, threat.edges)
    settings = (problem.goal.reject, problem.goal.targeted, problem.seed, budget)
    identity = (digest_of(problem), sorted(keys), ball, settings)
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _repair_in_shards(
    repair_rows: Callable[[Tensor, Storage], RepairOutcome],
    shards: Shards,
    keys: list[str],
    storage: Storage,
) -> list[RepairOutcome]:
    """Repair this rank's shard, and return the outcomes of all ranks.

    Each rank may have shuffled the samples. So the ranks divide them, and name them to each other,
    by their positions in the order of their `keys`.
    """
    rows_by_key = torch.from_numpy(np.argsort(keys))
    rows = rows_by_key[shards.number :: shards.count]
    sent = None
    if len(rows):
        if storage:
            storage = f"{os.fspath(storage)}.{shards.number + 1}-of-{shards.count}"
        outcome = repair_rows(rows, storage)
        positions = rows_by_key.argsort()[outcome.rows]
        sent = replace(outcome, rows=positions, points=outcome.points.cpu())
        if outcome.miou_points is not None:
            sent = replace(sent, miou_points=outcome.miou_points.cpu())
    received = [outcome for outcome in shards.gather(sent) if outcome is not None]
    return [replace(outcome, rows=rows_by_key[outcome.rows]) for outcome in received]


def _repair_rows(
    problem: Problem,
    all_certified: Tensor | None,
    rows: Tensor | None,
    storage: Storage,
    *,
    budget: int,
    limit: TimeLimit,
    show: Show,
    pictures: bool,
) -> RepairOutcome:
    """Repair these rows of the problem, or all of them, in this process."""
    if rows is None:
        rows = problem.all_rows
    if all_certified is not None:
        rows = rows[uncertified_first(all_certified[rows])]
    if not torch.equal(rows, problem.all_rows):
        problem = problem.part(rows)
    certified = None if all_certified is None else all_certified[rows]
    checkpoint = Checkpoint(storage, problem, certified)
    stored_order = checkpoint.order()
    if stored_order is not None:
        problem = problem.part(stored_order)
        rows = rows[stored_order]
        certified = None if certified is None else certified[stored_order]

    with problem.entered():
        if problem.mixes_rows and certified is not None:
            raise ValueError(
                "this model's scores depend on the batch, so no sample can be certified by itself"
            )
        if problem.mixes_rows and stored_order is not None:
            raise ValueError(
                "the stored repair has these samples in another order, and this model's scores "
                "depend on the batch: pass them in a fixed order, and delete the stored file"
            )
        state = checkpoint.restore(problem)
        protocol = Protocol(problem, state, certified)
        if not pictures:  # The run that stored this state may have kept some.
            state.baseline[:] = [replace(stored, pictures=[]) for stored in state.baseline]
        save = partial(checkpoint.save, problem, state)
        interrupted = False
        try:
            with limit.enforced():
                _finish_baseline(problem, certified, state, show, save, pictures=pictures)
                protocol.run(concatenated(state.baseline), budget, show, save)
        except KeyboardInterrupt:
            interrupted = True
        steps, columns = protocol.results()
        robust = torch.tensor(columns["repaired"], device=CPU)
        save(now=True)
        if _baseline_samples(state) == len(problem):
            baseline = concatenated(state.baseline)
            doubts = protocol.doubts
            if interrupted or limit.was_reached:
                doubts = {"remaining": baseline.triggered}
            if certified is not None:
                columns[certificates.COLUMN] = certified.int().tolist()
            if pictures:
                of_gains = pictures_of_gains(problem, baseline, robust)
                baseline = replace(baseline, pictures=of_gains or baseline.pictures)
            evaluation = with_most_telling(with_repair(baseline, steps, columns, **doubts))
            evaluation = with_variances(evaluation, repaired=problem.variances.get("repaired"))
        else:
            reason = "the repair was stopped during its first attack"
            accuracy = Accuracy(repaired=problem.accuracy_of(robust))
            evaluation = without_indicators(problem, "repair", reason, accuracy=accuracy)
        evaluation = replace(evaluation, examples=examples_in(problem, robust))
    return RepairOutcome(
        rows=rows,
        points=problem.best.points,
        miou_points=protocol.miou_points,
        robust=robust,
        evaluation=evaluation,
        remaining=list(evaluation.remaining or ()),
        obstacles=protocol.obstacles,
        interrupted=interrupted,
        cut_short=limit.was_reached,
        cost=problem.model.cost,
    )


def _finish_baseline(
    problem: Problem,
    certified: Tensor | None,
    state: State,
    show: Show,
    save: Callable[[], None],
    *,
    pictures: bool,
) -> None:
    """Run the baseline, in parts, on the samples that the state has no evaluation of."""
    while _baseline_samples(state) < len(problem):
        done = _baseline_samples(state)
        current_isolation().reseed(-2 - done)  # A resumed run then makes the same draws.
        size = _BASELINE_PART
        if problem.mixes_rows:  # A part must not end inside one of the fixed batches.
            size = problem.model.batch_size or len(problem)
        rows = problem.all_rows[done : done + size]
        steps = STEPS
        if certified is not None:  # The certified rows come last, and get parts of their own.
            rows = rows[certified[rows] == certified[done]]
            steps = 1 if certified[done] else STEPS
        show("plain PGD", _BASELINE_SHARE * done / len(problem))
        batches = math.ceil(len(rows) / (problem.model.batch_size or len(rows)))
        expect_passes(batches * steps, until=_BASELINE_SHARE * (done + len(rows)) / len(problem))
        state.baseline.append(run_baseline(problem, "repair", rows, steps=steps, pictures=pictures))
        save()


def _baseline_samples(state: State) -> int:
    return sum(evaluation.samples for evaluation in state.baseline)


def _merged(parts: list[RepairOutcome], problem: Problem) -> RepairOutcome:
    """Return one outcome in the order of the problem's rows, from parts that cover them all."""
    order = torch.cat([part.rows for part in parts]).argsort()
    robust = torch.cat([part.robust for part in parts])[order]

    def in_order(by_part: list[Tensor]) -> Tensor:
        if len(parts) == 1 and torch.equal(order, problem.all_rows):
            return by_part[0]  # A whole test set is not copied without need.
        return torch.cat(by_part)[order].to(problem.threat.clean)

    miou_points = None
    if problem.goal.is_by_pixel:
        miou_points = in_order([_points_for_miou(part) for part in parts])
    evaluation = _merged_evaluation([part.evaluation for part in parts], order, robust, problem)
    interrupted = any(part.interrupted for part in parts)
    if interrupted:
        tell("the repair was interrupted: its result has what was found so far")
        evaluation = with_findings(evaluation, [*evaluation.findings, _INTERRUPTED])
    cut_short = any(part.cut_short for part in parts)
    if cut_short:
        evaluation = with_findings(evaluation, [*evaluation.findings, _OUT_OF_TIME])
    triggered = {code for part in parts for code in part.remaining}
    obstacles = [obstacle for part in parts for obstacle in part.obstacles]
    return RepairOutcome(
        rows=problem.all_rows,
        points=in_order([part.points for part in parts]),
        miou_points=miou_points,
        robust=robust,
        evaluation=evaluation,
        remaining=[code for code in BY_CODE if code in triggered],
        obstacles=list(dict.fromkeys(obstacles)),
        interrupted=interrupted,
        cut_short=cut_short,
        cost=sum((part.cost for part in parts), Cost()),
    )


def _points_for_miou(part: RepairOutcome) -> Tensor:
    return part.points if part.miou_points is None else part.miou_points


def _merged_evaluation(
    parts: list[Evaluation], order: Tensor, robust: Tensor, problem: Problem
) -> Evaluation:
    for part in parts:
        if not part.records:  # Its baseline was interrupted, so only the accuracy is known.
            accuracy = Accuracy(repaired=problem.accuracy_of(robust))
            examples = part.examples if len(parts) == 1 else None
            return replace(part, samples=len(robust), accuracy=accuracy, examples=examples)
    evaluation = _in_order(concatenated(parts), order.tolist())
    return with_repair(evaluation, evaluation.repair, columns={})


def _in_order(evaluation: Evaluation, order: list[int]) -> Evaluation:
    """Return the evaluation with its sample `order[i]` as sample i."""
    records = {name: [column[row] for row in order] for name, column in evaluation.records.items()}
    pictures = [
        replace(picture, sample=order.index(picture.sample)) for picture in evaluation.pictures
    ]
    curves = [replace(curve, sample=order.index(curve.sample)) for curve in evaluation.curves]
    return replace(evaluation, records=records, pictures=pictures, curves=curves)
