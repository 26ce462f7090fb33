"""The HTML page, the Markdown table and the per-sample records."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import oracle
import pandas
import pytest
import torch
from browser import elements, rendered
from drivers import bare, pgd
from markdown_it import MarkdownIt
from oracle import Observer, broken
from PIL import Image
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import storage
from ioaf_adapters.reporting.data import Finding

HOSTILE = "</td><script>alert(1)</script> [a](http://b) | `c` \x1b[31m[bold]\n# &amp; <img src=x>"


@pytest.fixture(scope="module")
def seen(models, digits):
    model, (x, y) = models("kwta"), digits(96)
    observer = Observer(model)
    returned = bare(lambda: pgd("torchattacks", observer, x, y, 0.15, 30, 0.1))
    with ioaf.audit(strict=True, pictures=True) as run:
        points = bare(lambda: pgd("torchattacks", model, x, y, 0.15, 30, 0.1))
    return run.report, observer, returned, points, x, y


def test_records_hold_each_samples_results(seen):
    report, observer, returned, points, x, y = seen
    table, model = pandas.DataFrame(report.records()), observer.model
    fallen = torch.stack([labels != y for _, labels in observer.queries])
    first = fallen.int().argmax(0).where(fallen.any(0), len(fallen)) * ~broken(model, x, y)
    scores = model(points).detach()
    margin = scores[range(96), y] - scores.scatter(1, y[:, None], -1e9).amax(1)
    best = broken(model, points, y).cpu().numpy()
    assert table["best_point"].tolist() == (~best).tolist()
    assert table["first_success"][best].tolist() == first[best].tolist()
    assert table["first_success"][~best].isna().all()
    assert np.allclose(table["margin"], margin.cpu(), rtol=1e-3, atol=1e-4)
    assert np.allclose(table["distance"], oracle.distance(points, x).cpu(), rtol=1e-3)
    assert table["I3"].tolist() == (best & ~broken(model, returned, y).cpu().numpy()).tolist()
    for code, indicator in report.evaluations[0].indicators.items():
        assert (table[code].count(), table[code].sum()) == (indicator.of, indicator.count)


def test_the_recovered_examples_can_be_saved(seen, tmp_path):
    report, observer, returned, points, _, y = seen
    report.save_examples(tmp_path / "examples.npz")
    saved = np.load(tmp_path / "examples.npz")
    lost = broken(observer.model, points, y) & ~broken(observer.model, returned, y)
    lost_rows = lost.nonzero()[:, 0].tolist()
    countered = [it["sample"] for it in report.records() if it["counter_attack"] == 0]
    assert lost_rows and saved["0/samples"].tolist() == sorted(lost_rows + countered)
    was_lost = np.isin(saved["0/samples"], lost_rows)
    assert np.array_equal(saved["0/points"][was_lost], points[lost].cpu())
    report.save(tmp_path / "report.json")
    with pytest.raises(ValueError, match="holds no examples"):
        ioaf.Report.load(tmp_path / "report.json").save_examples(tmp_path / "again.npz")


def test_the_page_is_self_contained_and_shows_the_lost_samples(seen, tmp_path):
    report, *_, x, _ = seen
    report.save(tmp_path / "report.json")
    assert main(["report", str(tmp_path / "report.json"), "--html", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    tags, words = elements(page)
    sources = [it[key] for _, it in tags for key in ("src", "href") if key in it]
    assert len(sources) == 12 and all(each.startswith("data:image/png") for each in sources)
    first = report.evaluations[0].pictures[0].sample
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(sources[0].partition(",")[2]))))
    assert report.records()[first]["I3"] and np.allclose(pixels / 255, x[first, 0].cpu(), atol=3e-3)
    marks = [it.get("class") for _, it in tags]
    assert marks.count("best") == marks.count("returned") == 6
    for phrase in (
        "Unreliable",
        "Accuracy against steps",
        "fidelity_limit",
        "drivers.py:",
        "torch",
    ):
        assert phrase in words
    assert report._repr_html_() in page


def test_the_page_renders_in_chromium(seen, tmp_path):
    report = seen[0]
    hostile = replace(report.evaluations[0], attack=HOSTILE)
    dom = rendered(ioaf.Report([hostile]).to_html(), tmp_path)
    tags = [tag for tag, _ in elements(dom)[0]]
    assert (tags.count("svg"), tags.count("img"), tags.count("script")) == (2, 12, 0)
    colours = {it for _, it in Image.open(tmp_path / "shot.png").convert("RGB").getcolors(10**6)}
    assert {(0xFD, 0xE7, 0xE4), (0x00, 0x72, 0xB2), (0, 0, 0)} <= colours  # verdict, curve, digit


def test_text_from_the_users_program_stays_text(seen):
    plain = seen[0].evaluations[0]
    words = dict.fromkeys(("attack", "site", "library", "loss", "model", "norm"), HOSTILE)
    pictures = [replace(plain.pictures[0], clean='"><script>')] * 4
    hostile = replace(plain, **words, settings={HOSTILE: HOSTILE}, pictures=pictures)
    plain, hostile = (replace(it, findings=[Finding(it.site, it.site)]) for it in (plain, hostile))
    to_html = MarkdownIt("commonmark").enable("table").render
    for view in (ioaf.Report.to_html, lambda report: to_html(report.to_markdown())):
        (expected, _), (found, text) = (
            elements(view(ioaf.Report([it]))) for it in (plain, hostile)
        )
        assert [tag for tag, _ in found] == [tag for tag, _ in expected]
        assert "<script>alert(1)</script> [a](http://b) | `c`" in text and "&amp; <img" in text
    terminal = str(ioaf.Report([hostile]))
    assert "\x1b" not in terminal and "[bold]" in terminal


def test_markdown_is_the_table(seen, tmp_path, capsys):
    seen[0].save(tmp_path / "report.json")
    assert main(["report", "--markdown", str(tmp_path / "report.json")]) == 0
    heading, _, row = (re.split(r" ?\| ?", it) for it in capsys.readouterr().out.splitlines()[:3])
    cells = dict(zip(heading, row, strict=True))
    assert cells["reported"].split()[0] == f"{seen[0].evaluations[0].accuracy.reported:.1%}"
    assert (cells["I1"], cells["I5"], cells["verdict"]) == ("clear", "n/a", "unreliable")


def test_fifty_thousand_samples_give_a_small_page(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)).to(device).eval()
    with ioaf.audit(strict=True, pictures=True) as run:
        for x in torch.rand(10, 5000, 1, 4, 4, device=device):
            pgd("torchattacks", model, x, model(x).argmax(1), steps=5)
    assert len(run.report.records()) == 50_000 and len(run.report.to_html()) < 40_000


def test_an_absurd_report_is_refused_at_a_stated_limit(tmp_path):
    path = tmp_path / "report.json"
    with path.open("wb") as file:
        file.truncate(2**34)
    with pytest.raises(ioaf.ReportError, match=f"limit of {storage.LARGEST_MEGABYTES} MB"):
        ioaf.Report.load(path)
    for depth in (40, 10**6):
        path.write_text('{"format": 1, "evaluations": [], "x": ' + "[" * depth + "]" * depth + "}")
        with pytest.raises(ioaf.ReportError, match="deeper than the limit of 32"):
            ioaf.Report.load(path)
    path.write_text('{"format": 1, "evaluations": [' + "{}," * storage.MOST_CONTAINERS + "{}]}")
    with pytest.raises(ioaf.ReportError, match="limit of 10000000 lists and objects"):
        ioaf.Report.load(path)
