"""Measures the examples of `check_examples`, as the results of an attack whose path was not seen.

Each batch becomes a recording with no steps, and is measured like a watched call. So it gets the
findings, the indicators that need no path, and the counter-attack on some of its survivors.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...attacks import Batch, Problem
from ...core import Bound, Judge, Loss, Threat, losses
from ...core.progress import Show, expect_passes
from ...evaluation.interrupted import USUAL_PASSES
from ...evaluation.measure import measure
from ...evaluation.options import Options
from ...evaluation.totals import Totals
from ...indicators import setup, units
from ...indicators.labels import MISMATCH
from ...recording import Call, Method, Recorder
from ...reporting import Evaluation, Finding, Thresholds
from ...reporting.data import GIVEN_EXAMPLES, Accuracy
from ..evaluations import heading_of
from .points import GivenPoints

# Cross-entropy would blame a model's large logits on an attack that may never have used it.
_OUR_LOSS = Loss("margin (ours: the attack was not seen)", losses.logit_margin, wants_logits=False)


def run(
    problem: Problem, given: GivenPoints, show: Show, *, pictures: bool
) -> tuple[Evaluation, Tensor]:
    """Return the evaluation, and the best valid point of each sample in the shape of x."""
    stated_bounds = problem.threat.plain_bounds
    problem.threat = _without_evident_box(problem.threat, given.points)
    with problem.entered():
        heading = heading_of(problem, GIVEN_EXAMPLES, loss=_OUR_LOSS.name)
        heading = replace(heading, random_model=problem.random, settings={"seed": problem.seed})
        totals = Totals(heading, Thresholds())
        totals.budget.is_raised = True  # There is no attack here that we could slow down.
        totals.noise = problem.model.noise
        totals.budget.scoring += problem.model.take_cost()
        if given.finding:
            totals.note(given.finding)
        best_points = problem.best.points
        options = Options(pictures=pictures, proof=True)  # The result needs every sample's point.

        def measure_batch(batch: Batch) -> None:
            rows_done = len(totals.samples)
            show("scoring and attacking", rows_done / len(problem))
            expect_passes(USUAL_PASSES, until=(rows_done + len(batch.rows)) / len(problem))
            points = given.points[batch.rows].to(batch.threat.clean)
            best = _measure(problem, batch, points, totals, options)
            best_points[batch.rows] = best.to(best_points)

        problem.in_batches(measure_batch, problem.all_rows)
        for row, example in totals.samples.examples.recovered.items():
            best_points[row] = torch.from_numpy(example).to(best_points)
    totals.heading = replace(totals.heading, bounds=stated_bounds)
    evaluation = totals.evaluation()
    records = dict(evaluation.records)
    records["first_success"] = [None] * len(problem)  # No step was seen.
    findings = [_with_further_cause(finding, problem, given) for finding in evaluation.findings]
    return replace(evaluation, records=records, findings=findings), best_points


def best_known_accuracy(evaluation: Evaluation) -> float | None:
    """Return the accuracy on the best points and the counter-attack's, unless it is invalid."""
    if evaluation.verdict == "invalid":
        return None
    records: Any = evaluation.records
    shares = list(records["best_point"])
    for row, share in enumerate(records.get("counter_attack", ())):
        if share is not None:
            shares[row] = min(shares[row], share)
    return Accuracy.of(records | {"best_point": shares}).best_point


def _measure(
    problem: Problem, batch: Batch, points: Tensor, totals: Totals, options: Options
) -> Tensor:
    """Add one batch to the totals, and return its best points before the counter-attack."""
    model = problem.model.apart()
    methods = (Method("unseen", _OUR_LOSS),)
    call = Call(GIVEN_EXAMPLES, {}, model, batch.threat, batch.goal, methods, takes_one_output=True)
    if len(totals.samples) == 0:  # One batch shows whether eps is in other units than x.
        suspicion = units.finding(call, points)
        if suspicion:  # It is a guess, which must not overrule the stated eps.
            totals.note(replace(suspicion, effect=None))
    scorer = Judge(model, batch.threat, batch.goal).scores
    recorder = Recorder(call, scorer, reject=batch.goal.reject)
    recorder.observe_final_check()
    measurement = measure(recorder.finish(points), totals, problem.state, options)
    problem.model.batch_size = model.batch_size  # Measuring may have halved it.
    return measurement.outcome.fix.points


def _without_evident_box(threat: Threat, points: Tensor) -> Threat:
    """Images with an open box would be held to [0, 1]. Close it where it holds no point back."""
    if setup.with_evident_box(threat) is threat:
        return threat
    finite = points.nan_to_num(0, 0, 0)
    lowest = min(float(finite.min()), -threat.largest_eps)
    highest = max(float(finite.max()), 1 + threat.largest_eps)
    return replace(threat, low=_closed(threat.low, lowest), high=_closed(threat.high, highest))


def _closed(edge: Bound, value: float) -> Bound:
    """Return the edge of a box, with this value wherever it is infinite."""
    if isinstance(edge, Tensor):
        return edge.nan_to_num(posinf=value, neginf=value)
    return edge if math.isfinite(edge) else value


def _with_further_cause(finding: Finding, problem: Problem, given: GivenPoints) -> Finding:
    """Add a further cause to a mismatch of labels: x may be attacked, or the scores no classes."""
    if finding.code != MISMATCH or not problem.goal.is_classification:
        return finding
    if torch.equal(given.points, problem.threat.clean):
        hint = "The examples equal x, so the attack may have overwritten x. Give it `x.clone()`."
    else:
        hint = (
            f"If the model's {problem.classes} outputs are embeddings or features, pass a function "
            "that goes on to the class scores."
        )
    return replace(finding, message=f"{finding.message} {hint}")
