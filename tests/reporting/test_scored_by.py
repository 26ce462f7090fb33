"""Who computed a reported accuracy: the key `scored_by`, and how each view says it."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import foolbox
import pytest
import torch
from drivers import INTEGRATIONS, audited, ensemble, foolbox_model, pgd
from oracle import broken, share

import ioaf_adapters as ioaf
from ioaf_adapters.reporting.data import Run

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLE = FORMATS / "report-1-scored-by.json"
OURS = "We scored the attack's results ourselves; the program was not seen to score them."


def in_one_line(text):
    return " ".join(str(text).split())


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_only_a_library_that_flags_its_successes_is_the_scorer(library, models, digits):
    model = models("standard")
    x, y = digits(12)
    _, evaluation = audited(lambda: pgd(library, model, x, y, steps=5), probes=False)
    expected = "library" if library in ("foolbox", "autoattack") else "ioaf"
    assert evaluation["scored_by"] == expected


def test_foolbox_scores_each_of_several_epsilons(models, digits):
    x, y = digits(16)
    wrapped = foolbox_model(models("standard"), x)
    with ioaf.audit(strict=True, fix=False, probes=False) as run:
        _, _, successes = foolbox.attacks.FGSM()(wrapped, x, y, epsilons=[0.02, 0.2])
    for evaluation, flags in zip(run.report.evaluations, successes, strict=True):
        assert evaluation.scored_by == "library"
        assert evaluation.accuracy.reported == share(~flags)


def test_an_attack_that_returns_no_flags_is_scored_by_us(models, digits):
    model = models("standard")
    x, y = digits(8)
    wrapped = foolbox_model(model, x)
    member = ensemble(model, x, ["apgd-ce"]).apgd
    for attack in (
        lambda: foolbox.attacks.FGSM().run(wrapped, x, y, epsilon=0.1),
        lambda: member.perturb(x, y),
    ):
        assert audited(attack, probes=False)[1]["scored_by"] == "ioaf"


def test_one_call_whose_flags_differ_from_ours_makes_the_accuracy_ours(models, digits):
    """Foolbox takes the reject class for a success, and we do not."""
    model = models("standard")
    x, y = digits(24)
    wrapped = foolbox_model(model, x)
    points = foolbox.attacks.FGSM()(wrapped, x, y, epsilons=0.3)[1]
    predicted = model(points).argmax(1)
    reject = int(predicted[broken(model, points, y)][0])
    is_rejected = predicted == reject

    def attack(*batches):
        for rows in batches:
            foolbox.attacks.FGSM()(wrapped, x[rows], y[rows], epsilons=0.3)

    options = {"reject": reject, "probes": False}
    assert audited(lambda: attack(~is_rejected), **options)[1]["scored_by"] == "library"
    assert audited(lambda: attack(~is_rejected, is_rejected), **options)[1]["scored_by"] == "ioaf"


@pytest.mark.parametrize("case", ["target", "random", "early_stop"])
def test_flags_from_other_passes_than_ours_do_not_count(case, models, digits):
    model = models("random" if case == "random" else "standard")
    x, y = digits(4)
    options = {"target": {"target": model}, "random": {}, "early_stop": {"early_stop": True}}[case]
    _, evaluation = audited(lambda: pgd("foolbox", model, x, y, 0.5, 8), probes=False, **options)
    assert evaluation["scored_by"] == "ioaf"


def test_without_a_reported_accuracy_there_is_no_scorer(models, digits):
    x, y = digits(4)
    wrapped = foolbox_model(models("standard"), x)
    attack = foolbox.attacks.SpatialAttack(num_translations=1, num_rotations=1)
    criterion = foolbox.criteria.Misclassification(y)
    _, evaluation = audited(lambda: attack(wrapped, x, criterion))
    assert evaluation["accuracy"]["reported"] is None
    assert evaluation["scored_by"] is None


@pytest.mark.parametrize("analysis", [ioaf.repair, ioaf.sanity_checks, ioaf.masking_metrics])
def test_our_analyses_are_the_scorer_of_what_they_report(analysis):
    model = torch.nn.Linear(6, 3)
    x = torch.rand(6, 6)
    (evaluation,) = analysis(model, x, model(x).argmax(1), eps=0.02).report.evaluations
    assert evaluation.scored_by == (None if evaluation.accuracy.reported is None else "ioaf")


def test_the_stored_sample_opens_whole_and_older_ones_have_no_scorer():
    stored = json.loads(SAMPLE.read_text())["evaluations"]
    loaded = ioaf.Report.load(SAMPLE).to_dict()["evaluations"]
    assert [evaluation["scored_by"] for evaluation in loaded] == ["library", "ioaf"]
    for before, after in zip(stored, loaded, strict=True):
        assert {key: after[key] for key in before} == before
    for name in ("report-1.json", "report-1-overstatement.json", "report-1-table.json"):
        older = ioaf.Report.load(FORMATS / name)
        combined = ioaf.Report.combine([older, older])
        assert combined == older
        assert {evaluation.scored_by for evaluation in combined.evaluations} == {None}
        assert "scored" not in str(older)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("program", "program", "program"),
        ("library", "library", "library"),
        ("program", "library", "ioaf"),
        ("library", None, "ioaf"),
        (None, None, None),
    ],
)
def test_parts_keep_their_scorer_only_if_they_agree(first, second, expected):
    part = ioaf.Report.load(SAMPLE).evaluations[0]
    records = part.records | {"id": [f"other {name}" for name in part.records["id"]]}
    parts = [replace(part, scored_by=first), replace(part, scored_by=second, records=records)]
    (whole,) = ioaf.Report.combine(ioaf.Report([part]) for part in parts).evaluations
    assert whole.samples == 2 * part.samples
    assert whole.scored_by == expected


def test_each_view_says_who_scored():
    report = ioaf.Report.load(SAMPLE)
    for view in (in_one_line(report), report.to_html()):
        assert "own success flags" in view
        assert "results ourselves." in view
    (row,) = csv.DictReader(io.StringIO(report.to_csv()))
    assert row["FGSM, foolbox scored by"] == "library"
    assert row["FGSM, torchattacks scored by"] == "ioaf"
    heading, _, *rows = (line.split(" | ") for line in report.to_markdown().splitlines()[:4])
    assert [row[heading.index("scored by")] for row in rows] == ["library", "ioaf"]


def test_under_ioaf_run_our_accuracy_is_never_called_the_programs():
    flagged, unflagged = ioaf.Report.load(SAMPLE).evaluations
    run = Run(command=["script.py"])
    assert unflagged.verdict == "no_known_failure"
    alone = ioaf.Report([unflagged], run)
    assert OURS in in_one_line(alone)
    assert OURS in alone.to_markdown()
    assert "not by the attacking program" in alone.to_paragraph()
    alone.show(details := io.StringIO(), details=True)
    for view in (in_one_line(details.getvalue()), alone.to_html()):
        assert "the program was not seen to score them" in view
        assert "scored by us" in view
        assert "reported" not in view
    mixed = in_one_line(ioaf.Report([replace(flagged, scored_by="program"), unflagged], run))
    assert f"FGSM, torchattacks: {OURS}" in mixed
    assert "FGSM, foolbox: The reported accuracy is the one that the program computed." in mixed
