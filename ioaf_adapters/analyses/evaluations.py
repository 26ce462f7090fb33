"""Our own analyses as evaluations of a report."""

import math
from dataclasses import asdict, replace
from typing import Any, TypeVar

from torch import Tensor

from .._version import __version__
from ..adapters.registry import model_wrappers
from ..attacks import Problem, accuracy_of
from ..core import is_unwatched, on_host
from ..core.tensors import digests
from ..evaluation.identity import call_site, model_class, stored_digest
from ..evaluation.options import Options, require_flag
from ..evaluation.samples import rounded, sample_ids
from ..evaluation.session import LOCK, versions
from ..evaluation.task import task_fields, varies_by_sample
from ..indicators import stateful
from ..indicators.labels import LabelCounts
from ..indicators.setup import spare_score, with_evident_box
from ..patching.registry import REGISTRY
from ..reporting import INDICATORS, Report, Result, Thresholds, with_findings
from ..reporting.data import (
    OUR_LIBRARY,
    Accuracy,
    Check,
    Evaluation,
    Finding,
    IndicatorResult,
    Run,
    Step,
    Verdict,
)
from ..reporting.wording import spaced

Analysed = TypeVar("Analysed", bound=Result)

_UNASKED = IndicatorResult("not_applicable", reason="the indicators come from audit() or repair()")


def digest_of(problem: Problem) -> str:
    return stored_digest(problem.state, model_wrappers())


def sample_keys(problem: Problem) -> list[str]:
    """One for each input with all that is its own: the same in any process and any order."""
    threat = problem.threat
    own = [threat.eps, threat.mask, threat.integer, *(threat.feed.args if threat.feed else ())]
    own += [] if threat.is_manipulated else filter(varies_by_sample, (threat.low, threat.high))
    further = (digests(each.reshape(len(each), -1)) for each in own if isinstance(each, Tensor))
    rows = zip(digests(threat.inputs), problem.goal.names, *further, strict=True)
    return [" ".join(map(str, row)) for row in rows]


def heading_of(problem: Problem, attack: str, **known: Any) -> Evaluation:
    known |= {"norm": problem.threat.norm, "eps": problem.threat.largest_eps}
    known |= {"site": str(call_site()), "model": digest_of(problem)}
    known |= task_fields(problem.threat, problem.goal, problem.model.readout)
    known |= {"model_class": model_class(problem.state, model_wrappers())}
    known |= {"library_version": __version__, "thresholds": asdict(Thresholds())}
    return Evaluation.blank(library=OUR_LIBRARY, attack=attack, **known)


def without_indicators(problem: Problem, attack: str, why: str | None, **known: Any) -> Evaluation:
    """`why` it has no verdict. Its clean accuracy is added to any that is `known`."""
    clean = accuracy_of(problem.correct)
    known["accuracy"] = replace(known.get("accuracy", Accuracy()), clean=clean)
    if known["accuracy"].reported is not None:
        known["scored_by"] = "ioaf"
    known |= {"indicators": dict.fromkeys(INDICATORS, _UNASKED), "random_model": problem.random}
    labels, model = LabelCounts(), problem.model.under(problem.threat)
    labels.add(problem.goal, problem.classes, on_host(problem.correct), on_host(problem.wrong))
    found = stateful.finding(model, problem.threat.clean), spare_score(model), labels.finding()
    known["findings"] = findings = list(filter(None, found))
    if any(each.effect == "invalid" for each in findings):
        known["verdict"], why = "invalid", None
    return heading_of(problem, attack, samples=len(problem), reason=why, **known)


def with_search_records(evaluation: Evaluation, problem: Problem, robust: Tensor) -> Evaluation:
    """With what it takes for its examples to count against another evaluation."""
    threat, goal = problem.threat, problem.goal
    margins = goal.rank(problem.clean_scores()) * (math.nan if problem.random else 1)
    records: Any = {"id": sample_ids(threat), "label": goal.names}
    records |= {"clean_margin": rounded(margins), "repaired": robust.tolist()}
    bounds = with_evident_box(threat).plain_bounds
    return with_findings(evaluation, evaluation.findings, search_records=records, bounds=bounds)


def wants_pictures(asked: bool) -> bool:
    """Return whether an analysis's own argument asks for pictures, or the innermost `audit`."""
    require_flag("pictures", asked)
    watching = REGISTRY.innermost()
    return asked or (watching is not None and watching[1].pictures)


def joined(result: Analysed) -> Analysed:
    """It joins the innermost `audit` under that one's name. Its examples count in all open ones."""
    if is_unwatched():  # it served as the attack in one of our checks
        return result
    (evaluation,) = result.report.evaluations
    session, options = REGISTRY.innermost() or (REGISTRY.process.session, Options())
    evaluation = replace(evaluation, name=options.name or session.name, full_name="")
    light = replace(evaluation, curves=[], pictures=[])
    with LOCK:
        session.add_analysis(replace(evaluation, curves=[]) if options.pictures else light)
        for scope in (REGISTRY.process, *REGISTRY.audits):
            if scope.session is not session and light.sample_records:
                scope.session.witnesses.append(light)
    session.observer.after_call()
    return replace(result, report=Report([evaluation], Run(versions=versions())))


def with_checks(
    evaluation: Evaluation, checks: dict[str, Check], worst: float | None, samples: int
) -> Evaluation:
    findings = list(evaluation.findings)
    effects: dict[str, Verdict] = {"triggered": "unreliable", "not_measured": "not_checked"}
    for status, effect in effects.items():
        if names := ", ".join(name for name, check in checks.items() if check.status == status):
            message = f"Sanity checks {spaced(status)}: {names}."
            findings.append(Finding("sanity-check", message, effect))
    found = {"checks": checks, "checked_accuracy": worst, "checked_samples": samples}
    return with_findings(evaluation, findings, **found)


def with_repair(
    evaluation: Evaluation, steps: list[Step], robust: Tensor, **doubts: Any
) -> Evaluation:
    """`robust` has each sample's share of passes, shape (n,), and `doubts` are a `Protocol`'s."""
    accuracy = replace(evaluation.accuracy, repaired=accuracy_of(robust))
    findings = [each for each in evaluation.findings if each.code != "repaired"]
    gain = ((accuracy.best_point or 0) - accuracy_of(robust)) * len(robust)
    noise = math.sqrt(len(robust) / Thresholds.fresh_draws)  # two standard errors, at most
    if gain > (noise if evaluation.random_model else 0.5):
        message = f"A stronger attack broke {gain:.0f} more of the {len(robust)} samples."
        findings.append(Finding("repaired", message, "unreliable"))
    records = evaluation.records | {"repaired": robust.tolist()}
    return with_findings(
        evaluation, findings, accuracy=accuracy, repair=steps, records=records, **doubts
    )
