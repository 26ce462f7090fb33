"""The paper's table: its names and numbers, and its LaTeX, CSV and paragraph."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import foolbox
import numpy as np
import pytest
import torch
import torchattacks
from browser import elements
from drivers import pgd, seed
from oracle import broken
from scipy.stats import binomtest

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import names

FORMATS = Path(__file__).parents[1] / "formats"
EPS, SAMPLES = 24 / 255, 30
MODELS = {"Standard": "standard", "PGD training": "adversarial", "Distillation": "distilled"}
ATTACKS = {
    "FGSM": lambda model: torchattacks.FGSM(model, EPS),
    "PGD-20, step 2/255": lambda model: torchattacks.PGD(model, EPS, 2 / 255, 20),
    "PGD-20, step 6/255": lambda model: torchattacks.PGD(model, EPS, 6 / 255, 20),
}
AWKWARD = [
    r"\input{x} 50% & $a_b^c$ #1 ~ {",
    '=HYPERLINK(1), "q"\nnext',
    "[a] <b> | `c` -- \N{GREEK SMALL LETTER LAMDA}=6 Gr\u00f6\u00dfe \u6a21",
]


@pytest.fixture(scope="module")
def nine(models, digits):
    """The report, and by model and attack the samples that the program's points leave standing."""
    (x, y), reports, robust = digits(SAMPLES), [], {}
    for name, model in ((name, models(it)) for name, it in MODELS.items()):
        seed()
        with ioaf.audit(name=name, strict=True) as run:
            points = {label: make(model)(x, y) for label, make in ATTACKS.items()}
        robust[name] = {label: ~broken(model, each, y) for label, each in points.items()}
        reports.append(run.report)
    return ioaf.Report.combine(reports), robust


def rows_of(report):
    return list(csv.DictReader(io.StringIO(report.to_csv())))


def renamed(report, new):
    by_old = dict(zip(MODELS, new, strict=True))
    return ioaf.Report([replace(it, name=by_old[it.name]) for it in report.evaluations], report.run)


def test_a_row_for_each_model_and_a_column_for_each_attack(nine, models, digits):
    (report, robust), (x, y) = nine, digits(SAMPLES)
    rows = rows_of(report)
    assert [row["model"] for row in rows] == list(MODELS)
    assert list(rows[0])[1:8] == ["threat model", "samples", "clean", *ATTACKS, "best known"]
    for row in rows:
        model, own = models(MODELS[row["model"]]), robust[row["model"]]
        assert (row["threat model"], row["samples"]) == ("Linf eps=24/255", str(SAMPLES))
        for label, survives in (own | {"clean": ~broken(model, x, y)}).items():
            assert float(row[label]) == pytest.approx(
                100 * survives.float().mean().item(), abs=0.01
            )
        left = round(float(row["best known"]) * SAMPLES / 100)
        assert left <= torch.stack(list(own.values())).all(0).sum()
        wilson = [100 * each for each in binomtest(left, SAMPLES).proportion_ci(method="wilson")]
        found = [float(row["interval low"]), float(row["interval high"])]
        assert found == pytest.approx(wilson, abs=0.01)
    assert [row["verdict"] for row in rows[1:]] == ["no known failure", "unreliable"]


def test_the_lowest_accuracy_counts_the_examples_that_can_be_saved(nine, models, digits, tmp_path):
    (report, robust), (x, y) = nine, digits(SAMPLES)
    report.save_examples(tmp_path / "examples.npz")
    saved = np.load(tmp_path / "examples.npz")
    standing = torch.stack(list(robust["Distillation"].values())).all(0)
    for number in (it for it in range(6, 9) if f"{it}/points" in saved):
        rows, points = (torch.tensor(saved[f"{number}/{it}"]) for it in ("samples", "points"))
        points = points.to(x.device)
        assert (points - x[rows]).abs().max() <= EPS + 1e-6
        standing[rows] &= ~broken(models("distilled"), points, y[rows])
    lowest = float(rows_of(report)[2]["best known"])
    assert lowest == pytest.approx(100 * standing.float().mean().item(), abs=0.01)
    assert lowest < float(rows_of(report)[2]["PGD-20, step 6/255"]) - 10


def test_the_table_comes_first_and_details_only_for_what_needs_attention(nine):
    report = nine[0]
    text, (tags, words) = str(report), elements(report.to_html())
    lines = text.splitlines()
    assert lines[0] == f"ioaf: Accuracy under Linf eps=24/255, on {SAMPLES} samples"
    assert [re.split(r"  +", it.strip())[0] for it in lines[4:7]] == list(MODELS)
    assert max(map(len, lines)) <= 100
    assert "ioaf: Distillation, " in text and "ioaf: PGD training, PGD-20, step 6/255" not in text
    assert not any(each.model in text for each in report.evaluations)  # a digest names nothing
    report.show(every := io.StringIO(), details=True)
    assert all(f"ioaf: {it.full_name}\n" in every.getvalue() for it in report.evaluations)
    order = [tag for tag, _ in tags]
    assert order.index("table") < order.index("details") < order.index("svg")
    assert not any("open" in attributes for tag, attributes in tags if tag == "details")
    assert "Distillation, PGD-20, step 6/255" in words


def test_unnamed_models_go_by_class_and_attacks_by_what_tells_them_apart(digits):
    class Tiny(torch.nn.Sequential):
        pass

    x = digits(4)[0]
    first, second = (Tiny(torch.nn.Flatten(), torch.nn.Linear(784, 10)).to(x.device) for _ in "ab")
    y = first.eval()(x).argmax(1)
    with ioaf.audit(strict=True, probes=False) as run:
        for start in (True, False):
            torchattacks.PGD(first, 8 / 255, 2 / 255, 3, random_start=start)(x, y)
        for eps in (4 / 255, 8 / 255):
            wrapped = foolbox.PyTorchModel(first, (0, 1), x.device)
            foolbox.attacks.LinfPGD(steps=4)(wrapped, x, y, epsilons=eps)
        pgd("art", second.eval(), x, second(x).argmax(1), 0.2, 5)
    assert [each.name for each in run.report.evaluations] == [
        "Tiny #1, PGD-3, random start, Linf eps=8/255",
        "Tiny #1, PGD-3, no random start, Linf eps=8/255",
        "Tiny #1, PGD-4, Linf eps=4/255",
        "Tiny #1, PGD-4, Linf eps=8/255",
        "Tiny #2, PGD-5, Linf eps=0.2",
    ]
    assert "name=" in str(run.report)


def test_patch_all_names_each_model_in_turn(models, digits):
    ioaf.reset()
    for name in ("standard", "adversarial"):
        ioaf.patch_all(name=name, probes=False)
        torchattacks.FGSM(models(name), EPS)(*digits(4))
    assert [row["model"] for row in rows_of(ioaf.report())] == ["standard", "adversarial"]
    ioaf.reset()
    with pytest.raises(TypeError, match="name must be text"):
        ioaf.patch_all(name=models("standard"))
    with pytest.raises(ValueError, match="name is empty"):
        ioaf.patch_all(name=" ")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (8 / 255, "8/255"),
        (float(torch.tensor(8 / 255)), "8/255"),
        (0.5 / 255, "0.5/255"),
        (0.031, "0.031"),
        (0.2, "0.2"),
        (0.3, "0.3"),
        (1.0, "1"),
        (8.0, "8"),
    ],
)
def test_eps_reads_in_255ths_only_where_it_is_one(value, words):
    assert names.distance(value) == words


def test_the_latex_compiles_and_keeps_names_as_text(nine, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not on PATH")
    plain, awkward = nine[0], renamed(nine[0], AWKWARD)
    stored = [ioaf.Report.load(each) for each in sorted(FORMATS.glob("report-*.json"))]
    parts = [it.to_latex() + it.to_paragraph(latex=True) for it in (plain, awkward, *stored)]
    head = r"\documentclass{article}\usepackage{booktabs}\textwidth=16cm\begin{document}"
    source = "\n\\clearpage\n".join([head, *parts, ioaf.Report().to_latex(), r"\end{document}"])
    (tmp_path / "paper.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout[-2000:]
    command = ["pdftotext", "-layout", "paper.pdf", "-"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8").stdout
    for row in rows_of(plain):
        cells = [f"{float(row[each]):.1f}" for each in ("clean", *ATTACKS, "best known")]
        assert re.search(r"\W+".join([row["model"], *cells]), text)
    for words in (r"\input{x} 50% & $a", "#1", "=HYPERLINK(1)", "[a] <b> |", "(U+6A21)"):
        assert words in text
    assert all(rule in plain.to_latex() for rule in (r"\toprule", r"\midrule", r"\bottomrule"))


def test_a_spreadsheet_gets_no_formula(nine):
    report = renamed(nine[0], [AWKWARD[1], " @SUM(A1)", "-1+2"])
    models = [row["model"] for row in rows_of(report)]
    assert models[0].startswith('\'=HYPERLINK(1), "q"') and models[1:] == ["' @SUM(A1)", "'-1+2"]


def test_the_paragraph_says_what_was_run_and_found_with_versions(nine):
    words = nine[0].to_paragraph()
    for phrase in (
        "Standard, PGD training and Distillation on 30 samples under Linf eps=24/255",
        "PGD-20 (step 6/255)",
        f"Torchattacks {torchattacks.__version__}",
        f"PyTorch {torch.__version__}",
        f"ioaf_adapters {ioaf.__version__}",
        "PGD training, and is unreliable against",
        f"{float(rows_of(nine[0])[2]['best known']):.1f}% [",
    ):
        assert phrase in words
    assert ioaf.Report().to_paragraph() == "No attack was seen, so nothing was checked."


@pytest.mark.parametrize("view", ["latex", "csv", "paragraph"])
def test_a_saved_report_gives_the_same_views(view, nine, tmp_path, capsys):
    nine[0].save(tmp_path / "report.json")
    assert main(["report", str(tmp_path / "report.json"), f"--{view}"]) == 0
    assert capsys.readouterr().out.strip() == getattr(nine[0], f"to_{view}")().strip()
