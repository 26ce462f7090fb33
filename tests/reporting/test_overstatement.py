import json
import random
from dataclasses import asdict
from pathlib import Path

import pytest
import torchattacks as ta
from drivers import foolbox_model, pgd
from flawed import Around
from oracle import broken, share, with_keys_of
from scipy import stats

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import Accuracy, Evaluation, Thresholds, with_findings
from ioaf_adapters.reporting.overstatement import wilson

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(("count", "of"), [(0, 8), (1, 1), (59, 100), (9281, 10_000)])
def test_the_sampling_interval_is_wilsons(count, of):
    expected = stats.binomtest(count, of).proportion_ci(method="wilson")
    assert wilson(count / of, of) == pytest.approx(list(expected), abs=1e-4)


def simulated(rng, samples, seen, rate):
    """Survivors break less often the larger their margin. Only the first `seen` are attacked."""
    margins = [rng.random() for _ in range(samples)]
    weak = [rng.random() < 4 * rate * (1 - margin) ** 3 for margin in margins]
    order = sorted(range(seen), key=margins.__getitem__)
    attacked = {*order[:30], *(order[int(30 * (seen / 30) ** (it / 10.5))] for it in range(1, 11))}
    records = dict.fromkeys(("clean", "reported", "best_point", "label"), [1] * samples)
    records |= {"id": list(range(samples)), "margin": margins}
    records["counter_attack"] = [1 - weak[it] if it in attacked else None for it in range(samples)]
    known = {
        "records": records,
        "accuracy": Accuracy.of(records),
        "thresholds": asdict(Thresholds()),
    }
    blank = Evaluation.blank(library="", attack="", site="", samples=samples, eps=0.1, **known)
    return with_findings(blank, []), sum(weak) / samples


@pytest.mark.parametrize(("samples", "seen"), [(200, 200), (2000, 2000), (2000, 100)])
@pytest.mark.parametrize("rate", [0.005, 0.05, 0.2])
def test_the_interval_covers_and_its_lower_end_raises_no_false_alarm(samples, seen, rate):
    rng = random.Random(0)
    runs = [simulated(rng, samples, seen, rate) for _ in range(100)]
    sizes = [(each.overstatement, error) for each, error in runs]
    assert all(it.proved <= it.interval[0] <= it.estimate <= it.interval[1] for it, _ in sizes)
    assert sum(it.interval[0] <= error <= it.interval[1] for it, error in sizes) >= 90
    assert sum(it.interval[0] > error for it, error in sizes) <= 3
    if rate == 0.2:
        assert sum(each.verdict == "unreliable" for each, _ in runs) >= 95


def test_the_report_leads_with_the_answer(models, digits, tmp_path):
    with ioaf.audit(strict=True) as run:
        ta.FGSM(models("adversarial"), 0.16)(*digits(20))
        ta.PGD(models("adversarial"), 0.02, 0.005)(*digits(20))
    weak, sound = run.report.evaluations
    examples = round(20 * weak.overstatement.proved)
    run.report.save(tmp_path / "report.json")
    loaded = ioaf.Report.load(tmp_path / "report.json")
    assert loaded == run.report
    assert str(loaded).split("verdict")[0].count("accuracy") == 0
    for view in (str(loaded), loaded.to_html(), loaded.to_markdown().replace("\\", "")):
        text = " ".join(view.split())
        assert f"at least {5 * examples} points too high ({examples} examples found)" in text
        assert (
            f"a stronger attack on the {sound.overstatement.samples} closest samples found nothing"
            in text
        )
        assert "[{:.1f}, {:.1f}]".format(*(100 * it for it in weak.sampling_interval)) in text
    assert (
        f"by the attack, {weak.own_queries:,} in {weak.own_passes} passes by our checks."
        in " ".join(str(loaded).split())
    )


def test_an_older_file_opens_with_nulls_and_its_own_verdicts():
    stored = json.loads((FORMATS / "report-1.json").read_text())["evaluations"]
    report = ioaf.Report.combine([ioaf.Report.load(FORMATS / "report-1.json")])
    for old, new in zip(stored, report.to_dict()["evaluations"], strict=True):
        assert new["overstatement"] is new["sampling_interval"] is new["own_queries"] is None
        assert new["verdict"] == old["verdict"]


def test_a_file_with_names_epochs_and_a_repair_opens_whole():
    path = FORMATS / "report-1-table.json"
    stored, report = json.loads(path.read_text()), ioaf.Report.load(path)
    for old, new in zip(stored["evaluations"], report.to_dict()["evaluations"], strict=True):
        assert with_keys_of(old, new) == old
    assert [each.epoch for each in report.evaluations] == [1, 2, None]
    assert "Accuracy of linear by epoch" in str(report) and "no known failure" in report.to_latex()


def test_a_file_with_overstatements_opens_whole():
    path = FORMATS / "report-1-overstatement.json"
    stored, loaded = json.loads(path.read_text()), ioaf.Report.load(path).to_dict()
    for old, new in zip(stored["evaluations"], loaded["evaluations"], strict=True):
        assert with_keys_of(old, new) == old and old["overstatement"]["proved"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it: it["overstatement"].update(interval=[0.1]), "interval should have two ends"),
        (lambda it: it["overstatement"].pop("proved"), 'overstatement has no "proved"'),
        (lambda it: it["records"]["counter_attack"].pop(), "counter_attack should have one value"),
        (lambda it: it["records"].update(margin=["x"] * 12), "margin should hold numbers"),
    ],
)
def test_damage_to_them_is_named(damage, message, tmp_path):
    document = json.loads((FORMATS / "report-1-overstatement.json").read_text())
    damage(document["evaluations"][0])
    (tmp_path / "report.json").write_text(json.dumps(document))
    with pytest.raises(ioaf.ReportError, match=message):
        ioaf.Report.load(tmp_path / "report.json")


def test_another_attacks_examples_are_proof(models, digits):
    model, (x, y) = models("adversarial"), digits(60)
    with ioaf.audit(counter_attack=False) as first:
        weak = ta.FGSM(model, 0.16)(x, y)
    with ioaf.audit(counter_attack=False) as second:  # in another library, order and ball
        strong = pgd("foolbox", model, x[10:].flip(0), y[10:].flip(0), 0.15).flip(0)
        pgd("foolbox", model, x, y, 0.3)
    assert first.report.evaluations[0].verdict == "no_known_failure"
    judged = ioaf.Report.combine([first.report, second.report]).evaluations[0]
    missed = broken(model, strong, y[10:]) & ~broken(model, weak, y)[10:]
    assert judged.overstatement.proved == int(missed.sum()) / 60 and judged.verdict == "unreliable"


def test_a_minimum_norm_attacks_examples_count_where_they_are_close_enough(models, digits):
    import foolbox

    model, (x, y) = models("standard"), digits(20)
    with ioaf.audit(counter_attack=False) as run:
        weak = ta.PGDL2(model, 1.5, 0.5, 1, random_start=False)(x, y)
        closest = foolbox.attacks.DDNAttack(steps=30)(foolbox_model(model, x), x, y, epsilons=None)[
            1
        ]
    inside = ((closest - x).flatten(1).norm(dim=1) <= 1.5) & broken(model, closest, y)
    expected = share(inside & ~broken(model, weak, y))
    assert run.report.evaluations[0].overstatement.proved == expected > 0


def test_examples_on_a_model_with_other_settings_are_none(models, digits):
    class Dimmed(Around):
        def forward(self, x):
            return self.network(x / self.level)

    model, (x, y) = Dimmed(models("adversarial")), digits(40)
    with ioaf.audit(counter_attack=False) as run:
        for model.level in (1, 3):
            ta.FGSM(model, 0.16)(x, y)
    first, second = run.report.evaluations
    assert first.model == second.model and first.records["reported"] != second.records["reported"]
    assert first.overstatement is second.overstatement is None


@pytest.mark.slow
@pytest.mark.parametrize("analysis", ["repair", "search"])
def test_the_examples_of_a_repair_or_a_search_are_proof(analysis, models, digits, tmp_path):
    model, (x, y) = models("adversarial"), digits(12)
    budget = 200 if analysis == "repair" else {"trials": 2, "length": 1}
    with ioaf.audit(counter_attack=False) as run:
        weak = ta.FGSM(model, 0.2)(x, y)
        alone = run.report
        result = getattr(ioaf, analysis)(model, x, y, eps=0.2, budget=budget, progress=False)
    expected = share(broken(model, result.adversarials, y) & ~broken(model, weak, y))
    result.report.save(tmp_path / "result.json")
    joined = ioaf.Report.combine([alone, ioaf.Report.load(tmp_path / "result.json")])
    for report in (run.report, joined):
        assert report.evaluations[0].overstatement.proved == expected > 0
        assert report.evaluations[0].verdict == "unreliable"
