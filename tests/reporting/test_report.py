"""The report's storage, its text and `ioaf report`."""

import contextlib
import io
import json
from pathlib import Path

import pytest
from drivers import pgd
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import with_keys_of

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main

SAMPLE = Path(__file__).parents[1] / "formats" / "report-1.json"


@pytest.fixture(scope="module")
def report(models, digits):
    with ioaf.audit(strict=True) as run:
        pgd("torchattacks", models("distilled"), *digits(16))
    return run.report


def test_the_text_gives_the_table_then_the_verdict_then_what_to_do(report):
    _, table, _, details, *_ = str(report).split("\n\n")
    _, title, *rest = details.splitlines()
    verdict = next(line for line in rest if line.startswith("  verdict"))
    assert table.endswith("unreliable") and "Linf eps=0.1, 16 samples" in " ".join(details.split())
    accuracy = " ".join(details[details.index("  accuracy") :].splitlines()[:2])
    assert "torchattacks" in title
    assert [word for word in accuracy.split() if word.isalpha()] == [
        *("accuracy", "clean", "reported", "best", "point")
    ]
    assert "unreliable" in verdict
    text = " ".join(" ".join(rest).split())
    assert "unavailable gradients: 10 of 10 samples" in text and "Rescaled(model)" in text
    assert "\x1b" not in str(report) and "robust" not in str(report)


def test_a_terminal_gets_colour(report, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    report.show(screen := Terminal())
    assert "\x1b[" in screen.getvalue()


def test_a_saved_report_is_strict_json_and_comes_back_whole(report, tmp_path, capsys):
    report.save(path := tmp_path / "report.json")
    assert json.loads(path.read_text(), parse_constant=pytest.fail) == report.to_dict()
    assert ioaf.Report.load(path) == report and list(tmp_path.iterdir()) == [path]
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out == f"{report}\n"


def test_a_failed_save_keeps_the_old_file(report, tmp_path, monkeypatch):
    def full(_):
        raise OSError("the disk is full")

    (path := tmp_path / "report.json").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="full"):
        report.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_the_stored_sample_of_format_1_opens_whole():
    stored = json.loads(SAMPLE.read_text())["evaluations"]
    loaded = ioaf.Report.load(SAMPLE).to_dict()["evaluations"]
    for before, after in zip(stored, loaded, strict=True):
        assert with_keys_of(before, after) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"format": 1, "evalu', "is damaged or is not JSON"),
        (b"\x80\x04\x95pickle", "is damaged or is not JSON"),
        (b"[" * 100_000, "report.json"),
        (b'{"name": "left-pad"}', "is not an ioaf report"),
        (b'{"format": "png"}', "is not an ioaf report"),
        (b'{"format": 2, "evaluations": []}', "newer than the format 1"),
        (b'{"format": 1, "evaluations": [{}]}', 'evaluations[0] has no "library"'),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_a_clear_error(content, message, tmp_path, capsys):
    path = tmp_path / "report.json"
    if content is not None:
        path.write_bytes(content)
    assert main(["report", str(path)]) == 2
    output = capsys.readouterr()
    assert message in output.err and str(path) in output.err and not output.out


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(place=st.integers(0, 10_000), junk=JUNK)
@pytest.mark.slow
def test_any_damaged_value_is_refused_or_shown(place, junk, tmp_path_factory):
    document = json.loads(SAMPLE.read_text())
    spots = list(places(document))
    owner, key = spots[place % len(spots)]
    owner[key] = junk
    (path := tmp_path_factory.getbasetemp() / "damaged.json").write_text(json.dumps(document))
    with contextlib.suppress(ioaf.ReportError):
        assert str(ioaf.Report.load(path)).startswith("ioaf:")
