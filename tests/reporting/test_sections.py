"""The terminal and the page set the same sections, in sentences that stand on their own."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from browser import elements

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import sections
from ioaf_adapters.reporting.data import Overstatement, Run
from ioaf_adapters.reporting.table import Overview

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLE = FORMATS / "report-1-overstatement.json"


def in_one_line(text):
    return " ".join(text.split())


def words_on_page(report):
    _, words = elements(report.to_html())
    return in_one_line(words)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("report-*.json")), ids=lambda path: path.name)
def test_both_views_say_every_statement(path):
    report = ioaf.Report.load(path)
    terminal = io.StringIO()
    report.show(terminal, details=True)
    views = [in_one_line(terminal.getvalue()), words_on_page(report)]
    layout = sections.Layout(letters=100, most_detailed=None)
    content = sections.of_report(Overview(report.evaluations), report.run, layout)
    (shown,) = [section for section in content if isinstance(section, sections.DetailsList)]
    assert len(shown.listed) == len(report.evaluations)
    for details in shown.listed:
        for statement in details.statements:
            for view in views:
                assert in_one_line(statement.text) in view
                assert statement.code in view


def test_the_banner_names_its_subject_where_the_error_is_tolerated():
    evaluation = ioaf.Report.load(SAMPLE).evaluations[0]
    small = Overstatement(proved=0.003, estimate=0.02, interval=[0.003, 0.05], samples=10)
    report = ioaf.Report([replace(evaluation, overstatement=small, verdict="no_known_failure")])
    words = words_on_page(report)
    assert "No known failure: the accuracy is at least 0.3 points too high (" in words
    assert "error at 2 points, but cannot show that it exceeds the tolerance of 1 point." in words
    assert "within the tolerance" not in words


def test_the_page_says_how_the_report_was_made():
    run = Run(
        partial=True,
        command=["eval.py", "--steps", "5"],
        options={"no_probes": True},
        versions={"python": "3.11", "torch": "2.1"},
    )
    report = ioaf.Report(ioaf.Report.load(SAMPLE).evaluations, run)
    words = words_on_page(report)
    assert "Versions: python 3.11, torch 2.1 Command: eval.py --steps 5" in words
    assert words.index("did not finish") < words.index("Accuracy under")
    for view in (words, in_one_line(str(report))):
        assert "This report was made with --no-probes." in view


def test_jinja2_is_imported_only_for_a_page():
    script = f"""
import sys
from ioaf_adapters.reporting import Report, html
report = Report.load({str(SAMPLE)!r})
str(report)
assert "jinja2" not in sys.modules
report.to_html()
assert "jinja2" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
