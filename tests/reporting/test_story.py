"""Every view tells the same story, in words that a paper could print."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torchattacks
from drivers import seed
from oracle import broken
from running import ioaf_run
from views import banner_of, lines_of, words_of

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import INDICATORS, Finding, signs, with_findings
from ioaf_adapters.reporting.data import Run

ROOT = Path(__file__).parents[2]
EPS = 24 / 255
SAMPLES = 20
CODE_OF_INDICATOR = re.compile(r"\bI[1-6]\b")
WEAK_SCRIPT = """
import torch, torchattacks
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 10)).eval()
x = torch.rand(40, 3, 4, 4)
torchattacks.PGD(model, eps=8 / 255, alpha=0.1 / 255, steps=2)(x, model(x).argmax(1))
"""


def accuracy(model, points, y):
    return 1 - broken(model, points, y).float().mean().item()


def saved(report, path):
    report.save(path)
    return str(path)


def compared(old, new, folder, capsys):
    paths = [saved(old, folder / "old.json"), saved(new, folder / "new.json")]
    status = main(["compare", "--check", *paths])
    return status, " ".join(capsys.readouterr().out.split())


@pytest.fixture(scope="module")
def repaired(models, digits):
    """The report of a failed attack and its repair, with the accuracies of their points."""
    model = models("distilled")
    x, y = digits(SAMPLES)
    seed()
    with ioaf.audit(strict=True) as run:
        points = torchattacks.PGD(model, EPS, 6 / 255, 10)(x, y)
        result = ioaf.repair(model, x, y, eps=EPS, budget=1000)
    return run.report, accuracy(model, points, y), accuracy(model, result.adversarials, y)


@pytest.fixture(scope="module")
def followed_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("followed_up")
    ioaf_run(folder, "--repair", "script.py", script=WEAK_SCRIPT)
    return ioaf.Report.load(folder / "report.json")


def assert_tells_of_repair(report, attack, before, after, folder, capsys):
    fault = f"{attack} was too weak: its accuracy of {before:.1%} is at least"
    views = words_of(report)
    _, views["compare"] = compared(report, report, folder, capsys)
    for name, text in views.items():
        assert f"{fault} {100 * (before - after):.3g} points too high" in text, name
        assert f"The repair gives {after:.1%}, and shows no known failure" in text, name
        assert not re.search(r"Repair the evaluation|ioaf\.repair\(", text), name
    verdict, words = banner_of(report)
    assert verdict == "no_known_failure"
    assert fault in words and f"the repair gives {after:.1%}" in words
    assert "unreliable" not in views["paragraph"] and "Needs attention" not in views["page"]
    (line,) = lines_of(report.to_csv())
    assert (line["verdict"], line[f"{attack} verdict"]) == ("no known failure", "unreliable")


def test_a_repair_in_the_script_takes_the_place_of_the_attack(repaired, tmp_path, capsys):
    report, before, after = repaired
    assert_tells_of_repair(report, "PGD-10", before, after, tmp_path, capsys)


@pytest.mark.slow
def test_so_does_a_repair_by_ioaf_run(followed_up, tmp_path, capsys):
    (evaluation,) = followed_up.evaluations
    before = evaluation.accuracy.reported
    assert_tells_of_repair(
        followed_up, "PGD-2", before, evaluation.accuracy.repaired, tmp_path, capsys
    )
    assert evaluation.advice is None


@pytest.mark.slow
def test_a_repair_in_doubt_gives_the_page_its_own_verdict(followed_up, tmp_path, capsys):
    (evaluation,) = followed_up.evaluations
    doubtful = ioaf.Report([with_findings(evaluation, evaluation.findings, remaining=["I6"])])
    verdict, words = banner_of(doubtful)
    assert verdict == "unreliable" and "; unconstrained failure (I6) still triggered" in words
    assert "and is unreliable. It failed even with no bound" in doubtful.to_paragraph()
    status, words = compared(followed_up, doubtful, tmp_path, capsys)
    assert status == 1 and "repair of PGD: its verdict got worse" in words


@pytest.mark.slow
def test_step_sizes_read_as_eps_does(followed_up):
    views = words_of(followed_up)
    assert "PGD-2 (step 0.1/255)" in views["paragraph"]
    assert "eps 8/255, alpha 0.1/255" in views["page"]
    assert "go 0.2/255, less than eps=8/255" in views["terminal"]
    assert "steps=200, alpha=0.4/255" in views["terminal"]


def test_without_the_repair_the_attack_fails_and_gets_the_advice(repaired):
    failed = ioaf.Report(repaired[0].evaluations[:1])
    views = words_of(failed)
    assert banner_of(failed)[0] == "unreliable"
    assert "ioaf.repair(model, x, y, eps=24/255)" in views["terminal"]
    assert "It had no gradient to follow" in views["paragraph"]
    assert "The evaluation is therefore unreliable." in views["paragraph"]


def test_a_sound_attack_takes_the_place_of_a_weak_one(models, digits):
    model = models("standard")
    x, y = digits(SAMPLES)
    seed()
    with ioaf.audit(strict=True) as run:
        weak = torchattacks.FGSM(model, 0.13)(x, y)
        sound = torchattacks.PGD(model, 0.13, 0.02, 100)(x, y)
    assert [attack.verdict for attack in run.report.evaluations] == [
        "unreliable",
        "no_known_failure",
    ]
    assert banner_of(run.report)[0] == "no_known_failure"
    for name, text in words_of(run.report).items():
        assert f"FGSM was too weak: its accuracy of {accuracy(model, weak, y):.1%}" in text, name
        assert re.search(f"PGD-100,? gives {accuracy(model, sound, y):.1%}", text), name
        assert "ioaf.repair(" not in text, name


def test_nothing_takes_the_place_of_an_invalid_attack(repaired):
    attack, repair = repaired[0].evaluations
    invalid = with_findings(attack, [Finding("outside-ball", "They lie beyond eps.", "invalid")])
    report = ioaf.Report([invalid, repair])
    assert banner_of(report)[0] == "invalid"
    assert "under PGD-10 is invalid. The attack's results lie beyond eps." in report.to_paragraph()


def test_each_code_that_can_fail_a_verdict_has_plain_words():
    manual = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    with_effect = manual.partition("## Findings that leave the verdict unchanged")[0]
    codes = re.findall(r"^\| `([a-z-]+)`", with_effect, flags=re.MULTILINE)
    assert len(codes) > 30
    for code in [*codes, *INDICATORS]:
        words = signs.in_words([code])
        assert words != signs.in_words(["of-a-later-release"]) or code == "training-loop", code
        assert not CODE_OF_INDICATOR.search(words)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/formats/report-*")), ids=lambda path: path.name
)
def test_no_paragraph_or_banner_has_a_bare_code(path):
    for evaluation in ioaf.Report.load(path).evaluations:
        report = ioaf.Report([evaluation])
        paragraph = report.to_paragraph()
        assert not CODE_OF_INDICATOR.search(paragraph)
        assert not any(code in paragraph for code in evaluation.finding_codes if "-" in code)
        assert not re.search(r"(?<!\()I[1-6]", banner_of(report)[1])


def test_the_figure_from_before_the_fix_is_not_called_the_programs(models, digits):
    model = models("kwta")
    x, y = digits(60)
    with ioaf.audit(strict=True, probes=False) as run:
        points = torchattacks.PGD(model, 0.12, 0.06, 20, random_start=False)(x, y)
    (evaluation,) = run.report.evaluations
    assert evaluation.accuracy.reported > accuracy(model, points, y) + 0.01
    for scorer in ("ioaf", "program"):
        report = ioaf.Report([replace(evaluation, scored_by=scorer)], Run(command=["eval.py"]))
        text = words_of(report)["terminal"]
        assert f"without the fix {evaluation.accuracy.reported:.1%}" in text
        assert "scored by us" not in text and "The reported accuracy is the one" not in text


def test_what_we_inferred_is_said_in_whole_sentences(repaired):
    inferred = ["labels", "eps", "box", "that y is `boxes`"]
    report = ioaf.Report([replace(repaired[0].evaluations[0], inferred=inferred)])
    assert (
        "We inferred the labels, eps and the range of valid inputs from what the program did. "
        "We inferred that y is `boxes`."
    ) in words_of(report)["terminal"]


def with_certificates(repair, flags):
    return with_findings(repair, repair.findings, records=repair.records | {"certified": flags})


def test_a_verifier_bounds_the_accuracy_from_below(repaired):
    report, _, after = repaired
    attack, repair = report.evaluations
    flags = [int(survives and row % 2) for row, survives in enumerate(repair.records["repaired"])]
    share = sum(flags) / SAMPLES
    certified = ioaf.Report([attack, with_certificates(repair, flags)])
    (line,) = lines_of(certified.to_csv())
    assert float(line["certified"]) == pytest.approx(100 * share)
    assert "certified" not in report.to_csv()
    for name, text in words_of(certified).items():
        assert "verifier" in text, name
        if name != "paragraph":
            assert re.search(r"best known\W+certified\W+verdict", text), name
        if name != "markdown":
            assert re.search(f"lies between {share:.1%}.* and .*{after:.1%}", text), name


def test_a_broken_certificate_is_in_every_view_though_the_verdict_passes(
    repaired, tmp_path, capsys
):
    report = ioaf.Report([with_certificates(repaired[0].evaluations[1], [1] * SAMPLES)])
    assert report.evaluations[0].verdict == "no_known_failure"
    (line,) = lines_of(report.to_csv())
    assert "certified" not in line
    views = words_of(report) | {"CSV": line["warning"], "short": " ".join(str(report).split())}
    _, views["compare"] = compared(report, report, tmp_path, capsys)
    for name, text in views.items():
        assert "certificates give no lower bound" in text and "lies between" not in text, name
    assert views["page"].index("give no lower bound") < views["page"].index("Accuracy under")


def test_more_certificates_than_survivors_give_no_lower_bound(repaired):
    report = ioaf.Report([replace(repaired[0].evaluations[1], certified=1.0)])
    for name, text in words_of(report).items():
        assert "certificates give no lower bound" in text and "lies between" not in text, name


def test_an_edited_report_says_so_though_its_row_passes(repaired, tmp_path):
    attack, repair = repaired[0].evaluations
    edited = replace(attack, accuracy=replace(attack.accuracy, clean=0.5))
    report = ioaf.Report.load(saved(ioaf.Report([edited, repair]), tmp_path / "report.json"))
    assert "contradicts-records" in report.evaluations[0].finding_codes
    (line,) = lines_of(report.to_csv())
    assert line["verdict"] == "no known failure"
    views = words_of(report) | {"CSV": line["warning"]}
    for name, text in views.items():
        assert "may have been edited" in text, name
    assert "contradicts-records" not in views["paragraph"]
