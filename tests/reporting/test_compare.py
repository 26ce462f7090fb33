"""`ioaf compare`, with SciPy's tests as the oracle."""

import re
from dataclasses import replace

import pytest
import torchattacks
from drivers import seed
from oracle import broken
from scipy.stats import binomtest, chi2_contingency

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.reporting.changes import between
from ioaf_adapters.reporting.data import Run

EPS = 0.16


@pytest.fixture(scope="module")
def run(models, digits):
    def evaluate(name="adversarial", step=EPS / 4, rows=range(60)):
        """A report, and the samples that the attack leaves standing."""
        model, (x, y) = models(name), (each[list(rows)] for each in digits(120))
        seed()
        with ioaf.audit(name="ours", strict=True, probes=False) as watched:
            points = torchattacks.PGD(model, EPS, step, 10, random_start=False)(x, y)
        return watched.report, ~broken(model, points, y).cpu()

    return evaluate


@pytest.fixture
def compare(tmp_path, capsys):
    def both(old, new):
        """The status under --check, and what it prints."""
        paths = [str(tmp_path / name) for name in ("old.json", "new.json")]
        old.save(paths[0]), new.save(paths[1])
        assert main(["compare", *paths]) == 0
        return main(["compare", *paths, "--check"]), " ".join(capsys.readouterr().out.split())

    return both


def test_a_weaker_attack_is_a_regression_and_its_samples_are_listed(run, compare):
    (old, before), (new, after) = run(), run(step=EPS / 40)
    rose, fell = (after & ~before).nonzero()[:, 0].tolist(), int((before & ~after).sum())
    (change,) = between(old.evaluations, new.evaluations)
    assert change.shift.rose == rose and len(change.shift.fell) == fell
    assert change.shift.p == pytest.approx(binomtest(fell, fell + len(rose)).pvalue)
    status, words = compare(old, new)
    assert status == 1 and "the attack got weaker" in words and "beyond noise" in words
    assert f"{len(rose)} samples newly robust ({rose[0]}, {rose[1]}," in words
    assert "alpha 0.04 -> 0.004" in words
    status, words = compare(new, old)
    assert status == 0 and "newly broken" in words and "no regression" in words


def test_a_less_robust_model_is_a_regression(run, compare):
    (old, _), (new, _) = run(), run("standard")
    status, words = compare(old, new)
    assert status == 1 and "the model got less robust" in words and "another model" in words
    assert compare(new, old)[0] == 0


def test_the_same_samples_in_another_order_are_no_change(run, compare):
    status, words = compare(run()[0], run(rows=range(79, 19, -1))[0])
    assert status == 0 and "40 samples are shared, of 60 and 60" in words
    assert re.search(r"\+0\.0 1 none", words)


def test_other_samples_are_compared_as_two_proportions(run, compare):
    (old, before), (new, after) = run(), run(rows=range(60, 120))
    (change,) = between(old.evaluations, new.evaluations)
    counts = [[int(each.sum()), int((~each).sum())] for each in (before, after)]
    assert change.shift.p == pytest.approx(chi2_contingency(counts).pvalue)
    status, words = compare(old, new)
    assert status == 0 and "no sample is known to be shared" in words


def test_what_was_not_compared_does_not_pass(run, compare):
    report = run()[0]
    (evaluation,) = report.evaluations
    for new, why in (
        (ioaf.Report(), "missing from the new report"),
        (ioaf.Report([replace(evaluation, eps=0.01)]), "no evaluation in common"),
        (ioaf.Report([evaluation], Run(partial=True, ended_by="killed")), "partial: killed"),
        (ioaf.Report([replace(evaluation, verdict="invalid")]), "its verdict got worse"),
    ):
        status, words = compare(report, new)
        assert status == 1 and why in words


def test_a_file_that_is_no_report_is_named(tmp_path, capsys):
    (tmp_path / "old.json").write_text("[]")
    assert main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")]) == 2
    assert "old.json" in capsys.readouterr().err
