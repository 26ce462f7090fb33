"""A loaded report that contradicts its own records says so, and is judged by them."""

import json
from pathlib import Path

import linear
import pytest
import torch
import torchattacks

import ioaf_adapters as ioaf

CODE = "contradicts-records"
FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def reports():
    torch.manual_seed(0)
    task = linear.in_ball("Linf", 0.03, classes=2)
    case = task.x, task.y

    def audited(**settings):
        with ioaf.audit(strict=True) as run:
            torchattacks.PGD(task.model, eps=0.03, **settings)(*case)
        return run.report

    return {
        "weak": audited(alpha=1e-4, steps=2),
        "sound": audited(alpha=0.01, steps=100),
        "repair": ioaf.repair(task.model, *case, eps=0.03, certified=[False] * len(task.x)).report,
    }


def loaded(report, folder, change):
    stored = report.to_dict()
    change(stored["evaluations"][0])
    (folder / "report.json").write_text(json.dumps(stored))
    return ioaf.Report.load(folder / "report.json")


def whitewash(stored):
    stored.update(verdict="no_known_failure", overstatement=None, findings=[])


EDITS = {
    "verdict": ("weak", lambda stored: stored.update(verdict="no_known_failure")),
    "unchecked": ("weak", lambda stored: stored.update(verdict="not_checked")),
    "all the evidence": ("weak", whitewash),
    "proved": ("weak", lambda stored: stored["overstatement"].update(proved=0.9)),
    "indicator": ("weak", lambda stored: stored["indicators"]["I4"].update(status="clear")),
    "accuracy": ("sound", lambda stored: stored["accuracy"].update(best_point=0.99)),
    "blame": ("sound", lambda stored: stored.update(verdict="unreliable")),
    "repaired": ("repair", lambda stored: stored["accuracy"].update(repaired=0.99)),
    "remaining": ("repair", lambda stored: stored.update(remaining=["I1"])),
    "certified": ("repair", lambda stored: stored.update(certified=0.2)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_told_and_undone(edit, reports, tmp_path):
    name, change = EDITS[edit]
    (original,) = reports[name].evaluations
    assert original.verdict == ("unreliable" if name == "weak" else "no_known_failure")
    report = loaded(reports[name], tmp_path, change)
    (evaluation,) = report.evaluations
    assert evaluation.finding_codes.count(CODE) == 1 and CODE in str(report)
    assert evaluation.verdict == ("unreliable" if name == "weak" else "not_checked")
    assert (evaluation.accuracy, evaluation.certified) == (original.accuracy, original.certified)
    assert evaluation.triggered == original.triggered
    assert loaded(report, tmp_path, lambda stored: None) == report


def test_a_new_name_is_no_contradiction(reports, tmp_path):
    for report in reports.values():
        (evaluation,) = loaded(report, tmp_path, lambda it: it.update(name="ours")).evaluations
        assert CODE not in evaluation.finding_codes


@pytest.mark.parametrize("path", sorted(FORMATS.glob("report-*.json")), ids=lambda path: path.name)
def test_no_released_file_contradicts_itself(path):
    for evaluation in ioaf.Report.load(path).evaluations:
        assert CODE not in evaluation.finding_codes
