"""The checks and the metrics as evaluations of a report."""

from dataclasses import replace

from ..engine.arena import Arena, share
from ..patching.identity import call_site, model_id
from ..report import Accuracy, Evaluation, Finding, Indicator, Report
from ..report.data import INDICATORS, Check
from ..report.verdicts import verdict


def blank(arena: Arena, attack: str) -> Evaluation:
    unasked = Indicator("not_applicable", reason="the indicators come from audit() or repair()")
    return Evaluation(
        library="ioaf_adapters",
        library_version=None,
        attack=attack,
        site=str(call_site("ioaf_adapters")),
        samples=len(arena.points),
        norm=arena.threat.norm,
        eps=arena.threat.largest_eps,
        accuracy=Accuracy(share(arena.correct)),
        indicators=dict.fromkeys(INDICATORS, unasked),
        findings=[],
        verdict="not_checked",
        reason="the metrics are read against a reference, and give no verdict",
        random_model=arena.random,
        model=model_id(arena.anatomy),
    )


def with_checks(
    evaluation: Evaluation, checks: dict[str, Check], worst: float, samples: int
) -> Evaluation:
    findings = list(evaluation.findings)
    for status, effect in (("triggered", "unreliable"), ("not_measured", "not_checked")):
        if names := [name for name, check in checks.items() if check.status == status]:
            message = f"Sanity checks {status.replace('_', ' ')}: {', '.join(names)}."
            findings.append(Finding("sanity-check", message, effect))  # type: ignore[arg-type]
    concluded = verdict(evaluation.indicators, findings)
    reason = evaluation.reason if evaluation.records and concluded == "not_checked" else None
    return replace(
        evaluation,
        checks=checks,
        checked_accuracy=worst,
        checked_samples=samples,
        findings=findings,
        verdict=concluded,
        reason=reason,
    )


def of_checks(
    arena: Arena, attack: str, reported: float, checks: dict[str, Check], worst: float
) -> Report:
    evaluation = blank(arena, f"sanity checks of {attack}")
    evaluation = replace(evaluation, accuracy=replace(evaluation.accuracy, reported=reported))
    return Report([with_checks(evaluation, checks, worst, evaluation.samples)])
