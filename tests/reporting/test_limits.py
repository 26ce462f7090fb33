"""Whatever `save` writes opens again, and any stream takes a report."""

import io
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main
from ioaf_adapters.core.progress import bar
from ioaf_adapters.reporting import Evaluation, storage, tell, warn
from ioaf_adapters.reporting.data import Curve, Picture

STORED = ioaf.Report.load(Path(__file__).parents[1] / "formats" / "report-1.json").evaluations[0]


def reopened(evaluations, folder):
    ioaf.Report(evaluations).save(folder / "report.json")
    return list(ioaf.Report.load(folder / "report.json").evaluations)


@pytest.mark.costly
@pytest.mark.slow
def test_many_evaluations_and_large_pictures_come_back_whole(tmp_path):
    many = [Evaluation.blank(library="art", attack="PGD", site=str(it)) for it in range(10_001)]
    assert [each.site for each in reopened(many, tmp_path)] == [each.site for each in many]
    large = replace(STORED, pictures=[Picture(0, 1, 2, "A" * 2**27, "", "")])
    assert reopened([large], tmp_path) == [large]


def test_numbers_that_json_lacks_are_saved_as_null(tmp_path):
    (opened,) = reopened([replace(STORED, settings={"a": math.nan, "b": math.inf})], tmp_path)
    assert opened == replace(STORED, settings={"a": None, "b": None})


@pytest.mark.parametrize(
    "illustration",
    [
        {"pictures": [Picture(0, 1, 2, "A" * 2**20, "", "")]},
        {"curves": [Curve(0, [0, 1], [0.0, math.nan], None, None, False)]},
    ],
    ids=["too large", "unreadable"],
)
def test_illustrations_give_way_to_the_limits(illustration, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_MEGABYTES", 1)
    with pytest.warns(RuntimeWarning, match="without its curves and pictures"):
        opened = reopened([replace(STORED, **illustration)], tmp_path)
    assert opened == [replace(STORED, curves=[], pictures=[])]


def test_what_would_not_open_is_not_written(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    with pytest.raises(ioaf.ReportError, match=r"could not be opened again.*calls"):
        reopened([replace(STORED, calls=-1)], tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("encoding", "site"), [("ascii", r"\xe9\u03b5"), ("cp1252", r"é\u03b5"), ("utf-8", "éε")]
)
def test_every_view_fits_the_streams_encoding(encoding, site, tmp_path, monkeypatch):
    section = {"model": [[0, 1], [1, 8]]}
    report = ioaf.Report([replace(STORED, site="éε.py:1", cross_section=section)])
    report.save(path := tmp_path / "report.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    print(report)
    assert main(["report", str(path)]) == main(["report", str(path), "--markdown"]) == 0
    text = sys.stdout.buffer.getvalue().decode(encoding)
    assert r"\xe9\u03b5.py" in text and f"at {site}.py" in text and text.count("model loss") == 2


@pytest.mark.filterwarnings("error")
def test_notices_and_bars_get_past_a_broken_stderr(capfd, monkeypatch):
    (closed := io.StringIO()).close()
    monkeypatch.setattr("ioaf_adapters.core.progress._SILENT_SECONDS", 0)
    monkeypatch.setattr("ioaf_adapters.reporting.status_line._SECONDS_BETWEEN_LINES", 0)
    for stream in (closed, None, object()):
        monkeypatch.setattr(sys, "stderr", stream)
        tell("one")
        warn("two")
        with bar("three", True) as show:
            show("working", 0.5)
        assert capfd.readouterr().err.startswith("ioaf: one\nioaf: two\nioaf: three")
