"""Control codes in names stay text, wherever we show them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import describe_error, suite, tell, warn
from ioaf_adapters.runner.conclusion import Conclusion
from ioaf_adapters.runner.plan import Plan

FORMATS = Path(__file__).parents[1] / "formats"
STORED = ioaf.Report.load(FORMATS / "report-1.json").evaluations[0]
NAME = "Res\x1b[2J\x9b\r\x07\u202eNet"


def assert_is_text(text):
    assert "[2J" in text
    assert all(line.isprintable() for line in text.split("\n")), ascii(text)


@pytest.mark.parametrize("view", ["paragraph", "latex", "csv", "markdown", "html"])
def test_in_every_view(view):
    report = ioaf.Report([replace(STORED, name=NAME, attack=NAME, library=NAME, site=NAME)])
    assert_is_text(getattr(report, f"to_{view}")())


def test_in_notices_warnings_and_quoted_errors(capfd):
    tell(NAME)
    assert_is_text(capfd.readouterr().err)
    with pytest.warns(RuntimeWarning) as caught:
        warn(NAME)
    assert_is_text(str(caught[0].message))
    assert_is_text(describe_error(ValueError(NAME)))


def test_in_the_summary_of_a_test_suite():
    tests = {NAME: [replace(STORED, attack=NAME)]}
    assert_is_text("\n".join([*suite.verdicts(tests), *suite.faults(tests)]))


def test_in_the_refusal_of_a_damaged_report(tmp_path):
    document = ioaf.Report([STORED]).to_dict()
    document["evaluations"][0]["settings"] = {NAME: []}
    (tmp_path / "report.json").write_text(json.dumps(document))
    with pytest.raises(ioaf.ReportError) as raised:
        ioaf.Report.load(tmp_path / "report.json")
    assert_is_text(str(raised.value))


@pytest.mark.parametrize("command", ["report", "run", "doctor"])
def test_in_a_commands_refusal(command, capfd):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main([command, NAME]))
    assert_is_text(capfd.readouterr().err)


def test_in_the_last_words_of_a_run(tmp_path, capfd):
    (tmp_path / NAME).write_text("earlier")
    assert (
        Conclusion.of(Plan(str(tmp_path / NAME), ["eval.py"]), "run").conclude(ioaf.Report(), 0)
        == 3
    )
    assert_is_text(capfd.readouterr().err)


def resume(analysis, path):
    analysis(nn.Linear(6, 3), torch.rand(4, 6), torch.zeros(4), eps=0.1, storage=path)


@pytest.mark.parametrize(
    "read",
    [
        AdaptiveAttack.load,
        lambda path: resume(ioaf.repair, path),
        lambda path: resume(ioaf.search, path),
    ],
    ids=["attack", "repair", "search"],
)
def test_in_the_refusal_of_a_stored_analysis(read, tmp_path):
    (tmp_path / NAME).write_text("something else")
    with pytest.raises(ValueError) as raised:
        read(tmp_path / NAME)
    assert_is_text(str(raised.value))
