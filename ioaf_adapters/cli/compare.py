"""`ioaf compare OLD NEW` shows what has changed between two saved reports.

`reporting/changes.py` pairs the evaluations, and tests each change of accuracy. This module words
the outcome: a table with a row for each pair, a line on what else differs, and the regressions.
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from ..reporting import Evaluation, Report, alerts, names, signs, standing, terms, wording
from ..reporting.answer import counted
from ..reporting.changes import LEVEL, Change, Shift, between, with_repairs_apart
from ..reporting.grids import Grid, GridCell, percent
from ..reporting.storage import refusing_if_out_of_memory
from ..reporting.table import Overview

_MOST_LISTED_SAMPLES = 10
_SMALLEST_SHOWN_P = 0.001
_HEADINGS = ["evaluation", "old", "new", "points", "p", "change", "verdict"]
_NUMERIC_COLUMNS = range(1, 5)
_LEGEND = (
    "Accuracies are on the samples that both share, if any. A change is beyond noise at the "
    f"{LEVEL:.0%} level, for all rows together."
)
_ON_SEGMENTATION = "For segmentation, the figures and the test are of the pixel accuracy."


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "compare",
        help="show what has changed between two saved reports",
        description="Show what has changed between two saved reports, and whether it is noise.",
    )
    parser.add_argument("old", metavar="OLD", help="the earlier report")
    parser.add_argument("new", metavar="NEW", help="the later report")
    parser.add_argument(
        "--check", action="store_true", help="exit with status 1 if there is a regression"
    )
    parser.set_defaults(command=run)


@refusing_if_out_of_memory("the comparison")
def run(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    from ..reporting import terminal  # This imports rich, which is slow.

    old = Report.load(options.old)
    new = Report.load(options.new)
    changes = between(with_repairs_apart(old.evaluations), with_repairs_apart(new.evaluations))

    rows = []
    details = []
    regressions = []
    for name, change in zip(_names(changes), changes, strict=True):
        rows.append(
            [GridCell(name), *map(GridCell, _accuracy_cells(change)), _verdict_cell(change)]
        )
        differences = "; ".join(_differences(change))
        if differences:
            details.append(f"{name}: {differences}.")
        reasons = ", and ".join(change.regressions)
        if reasons:
            regressions.append(f"{name}: {reasons}")
    for difference in _changed_values(old.run.versions, new.run.versions):
        details.append(f"{difference}.")
    if new.run.partial:
        cause = new.run.ended_by or "its run goes on"
        regressions.append(f"the new report is partial: {cause}")
    if not any(change.old and change.new for change in changes):
        regressions.append("the reports have no evaluation in common, so nothing was compared")

    conclusion = ["no regression."]
    if regressions:
        conclusion = [f"regression: {regression}." for regression in regressions]
    title = f"Accuracy in {options.old} and in {options.new}"
    grid = Grid(title, _HEADINGS, rows, _NUMERIC_COLUMNS)
    legend = _LEGEND
    if any(evaluation.is_segmentation for evaluation in [*old.evaluations, *new.evaluations]):
        legend += f" {_ON_SEGMENTATION}"
    warnings = []
    for path, report in ((options.old, old), (options.new, new)):
        warnings += [
            f"{path}: {alert}" for alert in alerts.of_results(Overview(report.evaluations))
        ]
    corrections = standing.corrections_in_words(Overview(new.evaluations))
    details += [f"{options.new}: {correction}" for correction in corrections]
    terminal.show_grid(grid, legend, [warnings, details, conclusion])
    return 1 if options.check and regressions else 0


def _names(changes: Sequence[Change]) -> Iterator[str]:
    """Yield the name that each evaluation has in the new report, or else in the old one."""
    old_overview = Overview([change.old for change in changes if change.old])
    new_overview = Overview([change.new for change in changes if change.new])
    for change in changes:
        if change.new:
            yield new_overview.name_of(change.new)
        else:
            assert change.old is not None
            yield old_overview.name_of(change.old)


def _accuracy_cells(change: Change) -> list[str]:
    """Return the old and the new accuracy, their difference, its p-value and a word for it."""
    shift = change.shift
    if shift is None:
        return [_accuracy(change.old), _accuracy(change.new), "", "", _kind_of_change(change)]
    points = f"{100 * (shift.new - shift.old):+.1f}"
    p_value = f"<{_SMALLEST_SHOWN_P}" if shift.p < _SMALLEST_SHOWN_P else f"{shift.p:.2g}"
    return [percent(shift.old), percent(shift.new), points, p_value, _kind_of_change(change)]


def _accuracy(evaluation: Evaluation | None) -> str:
    accuracy = evaluation.received_accuracy if evaluation else None
    return percent(accuracy)


def _kind_of_change(change: Change) -> str:
    shift = change.shift
    if change.old is None:
        return "added"
    if change.new is None:
        return "missing"
    if shift is None:
        return "unmeasured"
    if change.is_beyond_noise:
        return "beyond noise"
    if shift.old == shift.new and not shift.fell and not shift.rose:
        return "none"
    return "within noise"


def _verdict_cell(change: Change) -> GridCell:
    """Return "old verdict -> new verdict", or just one if they are the same."""
    verdicts = [wording.spaced(side.verdict) for side in (change.old, change.new) if side]
    style = change.new.verdict if change.new else ""
    return GridCell(" -> ".join(dict.fromkeys(verdicts)), style)


def _differences(change: Change) -> Iterator[str]:
    """Yield a phrase for each thing that differs, besides the accuracy and the verdict."""
    old = change.old
    new = change.new
    if old is None or new is None:
        return
    if change.shift:
        yield from _differences_in_samples(change.shift, old, new)
        if not change.is_same_model:
            clean_accuracies = f"{percent(old.accuracy.clean)} -> {percent(new.accuracy.clean)}"
            what = "another model or margin" if new.has_margin else "another model"
            yield f"{what}, clean {clean_accuracies}"
    if old.received_miou != new.received_miou:
        mious = f"{percent(old.received_miou)} -> {percent(new.received_miou)}"
        yield f"mIoU {mious} on each report's images, which is not tested"

    if wording.source(old) != wording.source(new):
        yield f"{wording.source(old)} -> {wording.source(new)}"
    if old.fixed != new.fixed:
        yield f"fix {old.fixed} -> {new.fixed}"
    if old.attack == new.attack:
        yield from _changed_values(old.settings, new.settings, new.eps)

    if old.certified != new.certified:
        yield f"certified {percent(old.certified)} -> {percent(new.certified)}"

    causes_before = set(wording.harmful_causes(old))
    causes_now = set(wording.harmful_causes(new))
    new_causes = causes_now - causes_before
    if new_causes:
        yield f"now {', '.join(map(signs.with_name, sorted(new_causes)))}"
    former_causes = causes_before - causes_now
    if former_causes:
        yield f"no longer {', '.join(map(signs.with_name, sorted(former_causes)))}"


def _differences_in_samples(shift: Shift, old: Evaluation, new: Evaluation) -> Iterator[str]:
    sizes = f"{old.samples:,} and {new.samples:,}"
    noun = terms.sample(new)
    if not shift.shared:
        yield f"no {noun} is known to be shared ({sizes})"
        return
    if shift.shared != max(old.samples, new.samples):
        yield f"{shift.shared:,} {noun}s are shared, of {sizes}"
    if shift.fell:
        yield f"{counted(len(shift.fell), 'sample')} newly broken ({_listed(shift.fell)})"
    if shift.rose:
        yield f"{counted(len(shift.rose), 'sample')} newly robust ({_listed(shift.rose)})"


def _listed(rows: Sequence[int]) -> str:
    words = [str(row) for row in rows[:_MOST_LISTED_SAMPLES]]
    if len(rows) > _MOST_LISTED_SAMPLES:
        words.append("...")
    return ", ".join(words)


def _changed_values(
    old: dict[str, Any], new: dict[str, Any], eps: float | None = None
) -> Iterator[str]:
    """Yield "name old -> new" for each name that both have, with different values."""
    for name, old_value in old.items():
        if name in new and old_value != new[name]:
            before = names.setting(name, old_value, eps)
            yield f"{name} {before} -> {names.setting(name, new[name], eps)}"
