"""Repair, the search and the checks join the enclosing report."""

import csv
import io
from dataclasses import replace

import pytest
import torchattacks
from browser import elements
from drivers import seed
from oracle import broken

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import with_findings

EPS = 0.1


def banner(report):
    tags, _ = elements(report.to_html())
    return next(it["class"] for _, it in tags if it.get("class", "").startswith("verdict "))


@pytest.fixture(scope="module")
def repaired(models, digits):
    model, (x, y) = models("distilled"), digits(16)
    seed()
    with ioaf.audit(name="Distillation", strict=True) as run:
        torchattacks.PGD(model, EPS, EPS / 4, 10)(x, y)
        result = ioaf.repair(model, x, y, eps=EPS, budget=1000)
    return run.report, result, 1 - broken(model, result.adversarials, y).float().mean().item()


def test_a_repair_is_a_further_column_with_a_verdict_of_its_own(repaired):
    report, _, accuracy = repaired
    (row,) = csv.DictReader(io.StringIO(report.to_csv()))
    assert float(row["repair"]) == float(row["best known"]) == pytest.approx(100 * accuracy)
    assert float(row["PGD-10"]) > float(row["repair"]) + 10
    assert (row["model"], row["PGD-10 verdict"]) == ("Distillation", "unreliable")
    assert row["repair verdict"] == row["verdict"] == "no known failure"


def test_a_successful_repair_gets_no_red_banner_and_reports_nothing_for_the_user(repaired):
    result = repaired[1]
    assert banner(result.report) == "verdict no_known_failure"
    assert "reported" not in str(result.report) and "unreliable" not in str(result.report)
    tags, words = elements(result.report.to_html())
    assert {"step", "broke", "what it did"} <= {it.get("data-of") for _, it in tags}
    assert all(step.action in words for step in result.steps)


@pytest.mark.parametrize(
    ("doubt", "verdict"),
    [
        ({"remaining": ["I6"]}, "unreliable"),
        ({"remaining": ["I4"]}, "not_checked"),
        ({"remaining": ["I2"]}, "not_checked"),
        ({"repair_unfinished": True}, "not_checked"),
    ],
)
def test_a_repair_in_doubt_does_not_pass(doubt, verdict, repaired):
    (evaluation,) = repaired[1].report.evaluations
    assert with_findings(replace(evaluation, **doubt), evaluation.findings).verdict == verdict


def test_a_repair_that_its_budget_cut_short_does_not_pass(models, digits):
    result = ioaf.repair(models("adversarial"), *digits(8), eps=EPS, budget=1)
    assert result.robust_accuracy > 0.5 and result.report.evaluations[0].verdict == "not_checked"


@pytest.mark.costly
@pytest.mark.usefixtures("short_convergence")
def test_each_analysis_joins_the_innermost_audit_and_the_whole_report(models, digits):
    model, (x, y) = models("standard"), digits(4)
    ioaf.reset()
    with ioaf.audit(name="outer") as outer, ioaf.audit(name="inner") as inner:
        ioaf.masking_metrics(model, x, y, eps=EPS)
        ioaf.sanity_checks(model, x, y, eps=EPS, attack=torchattacks.PGD(model, EPS, steps=3))
    ioaf.repair(model, x, y, eps=EPS, budget=1)
    metrics, checks = inner.report.evaluations
    assert metrics.metrics and checks.checks and metrics.name == checks.name == "inner"
    assert not outer.report.evaluations
    assert [each.attack for each in ioaf.report().evaluations][2:] == ["repair"]
    ioaf.reset()
    headings = {it.get("data-of") for _, it in elements(inner.report.to_html())[0]}
    assert {"metric", "mean", "check", "result", "evidence"} <= headings
