"""Writes the outcome of one of our analyses as an `Evaluation`, the record that a report shows.

A watched attack becomes an evaluation by being measured. An analysis has no such attack, or adds
to one, so the functions here build or amend the record. `joined` then adds it to the report of the
enclosing `audit` block, or of the process. `ioaf run` uses the `with_` functions to add its
follow-up analyses to a watched evaluation.
"""

import math
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._version import __version__
from ..adapters.registry import model_wrappers
from ..attacks import Problem
from ..core import Goal, is_unwatched, on_host
from ..core.sample_identity import ids_in
from ..evaluation.identity import call_site, model_class, stored_digest
from ..evaluation.options import Options, require_flag
from ..evaluation.samples import rounded
from ..evaluation.session import LOCK, versions
from ..evaluation.task_traits import task_fields
from ..indicators import batch_dependence, precedence, stated_margin, stateful
from ..indicators.constant_model import PredictedClasses
from ..indicators.labels import LabelCounts
from ..indicators.setup import spare_score, with_evident_box
from ..patching.registry import REGISTRY
from ..reporting import INDICATORS, Report, Result, Thresholds, with_findings
from ..reporting.data import (
    OUR_LIBRARY,
    SEGMENTATION,
    Accuracy,
    Check,
    Evaluation,
    Finding,
    IndicatorResult,
    Records,
    Run,
    Step,
    Verdict,
)
from ..reporting.wording import spaced
from .best_points import examples_in

Analysed = TypeVar("Analysed", bound=Result)

_UNASKED = IndicatorResult("not_applicable", reason="the indicators come from audit() or repair()")
_EFFECT_OF_CHECK: dict[str, Verdict] = {"triggered": "unreliable", "not_measured": "not_checked"}


def digest_of(problem: Problem) -> str:
    """Return the digest of the problem's model, as reports and stored runs hold it."""
    return stored_digest(problem.state, model_wrappers())


def heading_of(problem: Problem, attack: str, **fields: Any) -> Evaluation:
    """Return an evaluation that names the model, the task and this attack, with these fields."""
    return Evaluation.blank(
        library=OUR_LIBRARY,
        library_version=__version__,
        attack=attack,
        norm=problem.threat.norm,
        eps=problem.threat.largest_eps,
        site=str(call_site()),
        model=digest_of(problem),
        model_class=model_class(problem.state, model_wrappers()),
        framework=problem.model.framework,
        thresholds=asdict(Thresholds()),
        **task_fields(problem.threat, problem.goal, problem.model.readout),
        **fields,
    )


def without_indicators(
    problem: Problem,
    attack: str,
    why_no_verdict: str | None,
    *,
    accuracy: Accuracy | None = None,
    **fields: Any,
) -> Evaluation:
    """Return the evaluation of an analysis that ran no indicators, with these further fields.

    It gets the clean accuracy beside any `accuracy` that is given, and the findings on the model
    and the labels. One of those can make it invalid.
    """
    accuracy = replace(accuracy or Accuracy(), clean=problem.accuracy_of(problem.correct))
    if accuracy.reported is not None:
        fields["scored_by"] = "ioaf"
    findings = _findings_on_setup(problem)
    if any(finding.effect == "invalid" for finding in findings):
        fields["verdict"] = "invalid"
        why_no_verdict = None
    return heading_of(
        problem,
        attack,
        samples=len(problem),
        accuracy=accuracy,
        indicators=dict.fromkeys(INDICATORS, _UNASKED),
        random_model=problem.random,
        findings=findings,
        reason=why_no_verdict,
        **fields,
    )


def _findings_on_setup(problem: Problem) -> list[Finding]:
    model = problem.model.under(problem.threat)
    batch_size = min(len(problem), model.batch_size or len(problem))
    labels = LabelCounts()
    labels.add(problem.goal, problem.classes, on_host(problem.correct), on_host(problem.wrong))

    def predict(rows: np.ndarray) -> Tensor:
        threat = problem.threat.select(torch.from_numpy(rows))
        return Goal.predicted(problem.model.under(threat).scores(threat.clean))

    predicted_classes = PredictedClasses()
    predicted_classes.add(
        problem.goal, on_host(problem.correct), predict, most_queries=len(problem)
    )
    findings = [
        stateful.finding(model, problem.threat.clean),
        spare_score(model),
        stated_margin.finding(model),
        batch_dependence.finding(batch_size) if problem.mixes_rows else None,
        predicted_classes.finding(),
        labels.finding(),
    ]
    return precedence.without_consequences([finding for finding in findings if finding])


def identifying_records(problem: Problem) -> dict[str, Any]:
    """Return the columns by which other evaluations recognise the samples and the model."""
    margins = problem.goal.rank(problem.clean_scores())
    if problem.random:  # One draw's margin does not identify a sample.
        margins = margins.new_full(margins.shape, math.nan)
    return {
        "id": ids_in(problem.threat),
        "label": problem.goal.names,
        "clean_margin": rounded(margins),
    }


def with_search_records(evaluation: Evaluation, problem: Problem, robust: Tensor) -> Evaluation:
    """Add a record of each sample, by which its example can count against other evaluations.

    `robust` has the share of passes that each sample withstands, shape (n,).
    """
    records = identifying_records(problem) | {"repaired": robust.tolist()}
    bounds = with_evident_box(problem.threat).plain_bounds
    evaluation = replace(evaluation, examples=examples_in(problem, robust))
    return with_findings(evaluation, evaluation.findings, search_records=records, bounds=bounds)


def with_checks(
    evaluation: Evaluation, checks: dict[str, Check], worst: float | None, samples: int
) -> Evaluation:
    """Add the sanity checks, which left the accuracy `worst` on so many samples."""
    findings = list(evaluation.findings)
    for status, effect in _EFFECT_OF_CHECK.items():
        names = [name for name, check in checks.items() if check.status == status]
        if names:
            message = f"Sanity checks {spaced(status)}: {', '.join(names)}."
            findings.append(Finding("sanity-check", message, effect))
    return with_findings(
        evaluation, findings, checks=checks, checked_accuracy=worst, checked_samples=samples
    )


def with_repair(
    evaluation: Evaluation, steps: list[Step], columns: Records, **doubts: Any
) -> Evaluation:
    """Add a repair's steps and accuracy, and a finding if it has broken more samples.

    `columns` are the repair's records, as `Protocol.results` gives them. `doubts` are the fields in
    `Protocol.doubts`, which say what may still be wrong with the repaired attack.
    """
    records = evaluation.records | columns
    samples = len(records["repaired"])
    repaired = Accuracy.of(records).repaired or 0.0
    accuracy = replace(evaluation.accuracy, repaired=repaired)
    findings = [finding for finding in evaluation.findings if finding.code != "repaired"]
    newly_broken = ((accuracy.best_point or 0) - repaired) * samples
    noise = 0.5
    if evaluation.random_model:
        noise = math.sqrt(samples / Thresholds.fresh_draws)  # This is two standard errors, at most.
    if newly_broken > noise and SEGMENTATION not in evaluation.task:
        message = f"A stronger attack broke {newly_broken:.0f} more of the {samples} samples."
        findings.append(Finding("repaired", message, "unreliable"))
    return with_findings(
        evaluation, findings, accuracy=accuracy, repair=steps, records=records, **doubts
    )


def wants_pictures(asked: bool) -> bool:
    """Return whether an analysis's own argument asks for pictures, or the innermost `audit`."""
    require_flag("pictures", asked)
    if asked:
        return True
    _, options = REGISTRY.innermost() or (None, Options())
    return options.pictures


def joined(result: Analysed) -> Analysed:
    """Add the result's evaluation to the open reports, and return the result as the user gets it.

    The evaluation is listed in the innermost `audit` block, under that block's name for the model.
    Its adversarial examples also count against the evaluations of every other open block.
    """
    if is_unwatched():  # The analysis served as the attack in one of our checks.
        return result
    (evaluation,) = result.report.evaluations
    session, options = REGISTRY.innermost() or (REGISTRY.process.session, Options())
    evaluation = replace(evaluation, name=options.name or session.name, full_name="")
    with LOCK:
        held = evaluation.examples
        if held and not options.proof and not session.allowance.take(held.bytes):
            held = held.without_points()
        listed = replace(evaluation, curves=[], examples=held)
        unillustrated = replace(listed, pictures=[])
        if not options.pictures:
            listed = unillustrated
        session.add_analysis(listed)
        for scope in (REGISTRY.process, *REGISTRY.audits):
            if scope.session is not session and unillustrated.sample_records:
                scope.session.witnesses.append(unillustrated)
    session.observer.after_call()
    return replace(result, report=Report([evaluation], Run(versions=versions())))
