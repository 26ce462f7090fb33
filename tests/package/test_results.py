"""A benchmark records only a full run, and the page of results says where each table comes from."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Give a fresh record.py, which writes into the test's folder from a fixed origin."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    module = importlib.import_module("record")
    monkeypatch.setattr(module, "RESULTS", tmp_path / "results")
    set_commit(module, "abc1234")
    yield module
    sys.modules.pop("record")
    sys.modules.pop("render", None)


def set_commit(record, commit):
    record.current_origin = lambda: record.Origin("2020-01-02", commit, "a small machine")


def parse(record, *arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    return record.parse_options(parser, ["cache", *arguments])


def run_benchmark(record, *arguments):
    results = record.Results("toy", "Toys", parse(record, *arguments), "CACHE")
    table = record.Table("Sizes", "We count.", ["toy", "size"])
    results.add_row(table, ["ball", 3])
    results.add_row(table, ["cube", 4])
    results.add_figure("Toys counted", 2)
    results.check_target("at least ten toys", is_met=False)
    results.finish()


def page(record):
    return importlib.import_module("render").render(record.RESULTS)


def test_the_page_has_each_table_with_its_method_and_origin_and_no_target(record, capsys):
    run_benchmark(record, "--record")
    assert "MISSED: at least ten toys" in capsys.readouterr().out
    text = page(record)
    origin = (
        "Command: `python benchmarks/toy.py CACHE`.\n"
        "Commit: abc1234. Date: 2020-01-02. Machine: a small machine."
    )
    table = "| toy | size |\n| --- | --- |\n| ball | 3 |\n| cube | 4 |"
    assert f"We count.\n\n{table}\n\n{origin}" in text
    assert f"| Toys counted | 2 |\n\n{origin}" in text
    assert "ten toys" not in text


def test_nothing_is_stored_unless_that_is_asked_for(record):
    run_benchmark(record, "--seed", "1")
    assert not record.RESULTS.exists()


@pytest.mark.parametrize(
    ("commit", "arguments", "message"),
    [
        ("abc1234", ["--seed", "1"], "only a full run is recorded"),
        ("abc1234-dirty", [], "commit the code"),
        ("unknown", [], "git checkout"),
    ],
)
def test_a_run_that_cannot_be_repeated_is_refused(commit, arguments, message, record, capsys):
    set_commit(record, commit)
    with pytest.raises(SystemExit):
        parse(record, "--record", *arguments)
    assert message in capsys.readouterr().err


def test_a_resumed_run_names_the_commits_of_its_cached_cells(record, tmp_path):
    cell = tmp_path / "cache" / "cell.json"
    set_commit(record, "1111111")
    record.fill_cache(cell, lambda path: path.write_text(json.dumps(1)))
    record._cached_origins.clear()  # A later process resumes from the cache.
    set_commit(record, "2222222")
    record.fill_cache(cell, lambda path: pytest.fail("the cell was measured again"))
    run_benchmark(record, "--record")
    assert "Commit: 1111111 and 2222222." in page(record)
