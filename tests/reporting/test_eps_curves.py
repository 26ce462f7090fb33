"""Accuracy against eps: sweeps, minimum-norm attacks, our own curves, and their export."""

import math
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import foolbox
import oracle
import pytest
import torchattacks
from drivers import foolbox_model, seed
from many_evaluations import evaluation, evaluations_of
from oracle import broken
from views import banner_of, lines_of, words_of

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import Accuracy, Finding, with_findings

SAMPLES = 20
LEVELS = (4, 8, 48, 64)  # Ten steps of 2/255 cannot reach the last two.
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def sweep(models, digits):
    """The report, and the accuracy on the program's points at each eps."""
    model = models("adversarial")
    x, y = digits(SAMPLES)
    accuracies = []
    seed()
    with ioaf.audit(name="Robust", strict=True) as run:
        for levels in LEVELS:
            points = torchattacks.PGD(model, levels / 255, 2 / 255, 10)(x, y)
            accuracies.append(1 - broken(model, points, y).float().mean().item())
    return run.report, accuracies


@pytest.fixture(scope="module")
def ddn(models, digits):
    """The report of a run that leaves some samples unbroken, and each sample's distance."""
    model = models("adversarial")
    x, y = digits(SAMPLES)
    y = y.clone()
    y[0] = (y[0] + 1) % 10
    with ioaf.audit(name="Robust", strict=True, probes=False) as run:
        attack = foolbox.attacks.DDNAttack(steps=14)
        _, points, _ = attack(foolbox_model(model, x), x, y, epsilons=None)
    distances = (points - x).flatten(1).norm(dim=1).where(broken(model, points, y), math.inf)
    return run.report, distances.tolist()


def points_of(report, curve):
    lines = [line for line in lines_of(report.curves_to_csv()) if line["curve"] == curve]
    return [float(line["eps"]) for line in lines], [float(line["accuracy"]) for line in lines]


def test_a_sweep_has_the_programs_curve_and_the_best_known_one(sweep):
    report, accuracies = sweep
    radii, programs = points_of(report, "PGD-10")
    assert radii == pytest.approx([levels / 255 for levels in LEVELS])
    assert programs == pytest.approx([100 * accuracy for accuracy in accuracies])
    _, best_known = points_of(report, "best known")
    assert best_known == [float(line["best known"]) for line in lines_of(report.to_csv())]
    assert best_known[-1] < programs[-1] - 50
    assert re.search(
        r"Accuracy against eps .* 20/255 .* PGD-10 best known", words_of(report)["page"]
    )


def test_a_sweep_has_one_block_that_says_where_it_fails(sweep):
    report, _ = sweep
    views = words_of(report)
    assert report.to_html().count('class="evaluation"') == 1
    assert views["terminal"].count("ioaf: Robust, PGD-10") == 1
    for name in ("terminal", "page"):
        assert views[name].count("budget-unreachable at eps=48/255 and 64/255") == 1
    assert banner_of(report)[1].startswith("Unreliable: at eps=48/255 and 64/255, the accuracy is")
    assert views["paragraph"].count("too weak") == 1
    assert "under Linf eps=4/255, 8/255, 48/255 and 64/255 with PGD-10" in views["paragraph"]


def test_a_sweep_loses_no_finding():
    members = evaluations_of("values of eps", 12, SAMPLES)
    everywhere = [Finding("known-defect", "It is old."), Finding("known-defect", "It is slow.")]
    for index, member in enumerate(members):
        findings = list(everywhere)
        if index == 2 or 5 <= index < 10:
            findings.append(Finding("partial", f"We missed {index} calls.", "not_checked"))
        members[index] = with_findings(member, findings, reason=findings[-1].message)
    views = words_of(ioaf.Report(members))
    for text in (views["terminal"], views["page"]):
        for words in (
            "known-defect at every eps: It is old.",
            "known-defect at every eps: It is slow.",
            "partial at eps=0.1002 and 0.1005 to 0.1009 (shown for 0.1009): We missed 9 calls.",
        ):
            assert words in re.sub(" +", " ", text)


def test_a_sweep_of_repairs_keeps_the_reason_at_each_eps():
    repairs = []
    doubts = [
        {"remaining": []},
        {"remaining": ["I2"]},
        {"remaining": [], "repair_unfinished": True},
    ]
    for eps, doubt in zip((0.05, 0.1, 0.15), doubts, strict=True):
        attack = evaluation(SAMPLES, eps=eps, library="ioaf_adapters", model=None)
        records = attack.records | {"repaired": attack.records["best_point"]}
        fields = {"attack": "repair", "records": records, "accuracy": Accuracy.of(records)}
        repairs.append(with_findings(attack, [], **fields, **doubt))
    report = ioaf.Report(repairs)
    views = words_of(report)
    for text in (views["terminal"], views["page"]):
        assert "at eps=0.1, the repair mitigates unstable predictions (I2)" in text
        assert "at eps=0.15, the repair was still breaking samples" in text
    assert "could not confirm that it overcame the model's unstable" in views["paragraph"]
    assert {line["curve"] for line in lines_of(report.curves_to_csv())} == {"best known"}


def test_a_step_that_follows_eps_is_one_attack_even_at_zero():
    report = ioaf.Report(evaluation(SAMPLES, eps=eps) for eps in (0.0, 0.05, 0.1))
    assert points_of(report, "PGD-10")[0] == [0, 0.05, 0.1]
    assert "with PGD-10 (step 0.25 eps) from" in report.to_paragraph()


def test_an_invalid_accuracy_is_not_drawn(sweep):
    *valid, last = sweep[0].evaluations
    invalid = with_findings(last, [Finding("outside-ball", "They lie beyond eps.", "invalid")])
    report = ioaf.Report([*valid, invalid])
    assert len(points_of(report, "PGD-10")[0]) == len(points_of(report, "best known")[0]) == 3


def test_a_watched_attacks_curve_counts_only_what_it_broke(ddn):
    report, distances = ddn
    assert 0 in distances and math.inf in distances
    radii, accuracies = points_of(report, "DDNAttack-14")
    assert radii == pytest.approx(sorted(set(distances) - {math.inf}), rel=1e-4)
    for radius, accuracy in zip(radii, accuracies, strict=True):
        survivors = sum(distance > radius * 1.0001 for distance in distances)
        assert accuracy == pytest.approx(100 * survivors / SAMPLES)


def test_our_curve_gets_words_and_a_plot_and_no_row(models, digits):
    model = models("standard")
    x, y = digits(9)
    curve = ioaf.robustness_curve(model, x, y, norm="L2", budget=100, progress=False)
    assert broken(model, curve.adversarials, y).all()
    distances = oracle.distance(curve.adversarials, x, 2)
    views = words_of(curve.report)
    assert not lines_of(curve.report.to_csv())
    for name, text in views.items():
        median = re.search(r"adversarial example found is ([\d.]+), over 9 correctly", text)
        assert float(median[1]) == pytest.approx(distances.median().item(), rel=1e-3), name
        assert "could not measure" not in text and "best known" not in text, name
    quoted = re.findall(r"([\d.]+)% at eps=(\d+(?:\.\d+)?)", views["paragraph"])
    assert len(quoted) == 4
    for percent, radius in quoted:
        share = (distances > float(radius)).float().mean().item()
        assert float(percent) == pytest.approx(100 * share, abs=0.06)
    assert "Accuracy against eps" in views["page"]


@pytest.fixture(scope="module")
def both(sweep, ddn):
    name = r"\input{x} 50% <b> & a_b"
    return ioaf.Report(
        replace(member, name=name) for member in sweep[0].evaluations + ddn[0].evaluations
    )


def test_the_svg_stands_alone(both):
    root = ElementTree.fromstring(both.curves_to_svg())
    assert root.tag == f"{SVG}svg"
    lines = list(root.iter(f"{SVG}polyline"))
    assert len(lines) == 6  # Each of the three curves has a piece in the legend.
    assert {line.get("fill") for line in lines} == {"none"}
    assert any("50% <b> & a_b" in text.text for text in root.iter(f"{SVG}text"))


def test_the_figure_compiles(both, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not on PATH")
    if subprocess.run(["kpsewhich", "pgfplots.sty"], capture_output=True).returncode:
        pytest.skip("pgfplots is not installed")
    head = r"\documentclass{article}\usepackage{pgfplots}\begin{document}"
    source = "\n".join([head, both.curves_to_latex(), r"\end{document}"])
    (tmp_path / "paper.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout[-2000:]
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    for words in ("PGD-10", "best known", "DDNAttack-14", "20/255", r"\input{x} 50%"):
        assert words in text


@pytest.mark.parametrize(("suffix", "kind"), [("csv", "csv"), ("tex", "latex"), ("SVG", "svg")])
def test_the_suffix_picks_the_format(suffix, kind, sweep, tmp_path, capsys):
    report, _ = sweep
    report.save(tmp_path / "report.json")
    path = tmp_path / f"curves.{suffix}"
    assert main(["report", str(tmp_path / "report.json"), "--curves", str(path)]) == 0
    assert path.read_text(encoding="utf-8") == getattr(report, f"curves_to_{kind}")()
    assert not capsys.readouterr().out

    two_values = ioaf.Report(report.evaluations[:2])
    with pytest.raises(ValueError, match="has no curve"):
        getattr(two_values, f"curves_to_{kind}")()
    two_values.save(tmp_path / "report.json")
    assert main(["report", str(tmp_path / "report.json"), "--curves", str(path)]) == 2
    assert "has no curve" in capsys.readouterr().err


def test_another_suffix_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["report", "report.json", "--curves", "curves.png"])
    assert "must end in .csv, .tex or .svg" in capsys.readouterr().err
