"""`ioaf compare OLD NEW`."""

import argparse
from collections.abc import Iterator
from typing import Any

from ..reporting import Evaluation, Report, names, wording
from ..reporting.answer import counted
from ..reporting.changes import LEVEL, Change, between
from ..reporting.grids import Entry, Grid, percent
from ..reporting.storage import refusing_if_out_of_memory
from ..reporting.table import Overview

_LISTED_SAMPLES = 10


def add_command(commands: Any) -> None:
    parser = commands.add_parser("compare", help="show what changed between two saved reports")
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument("--check", action="store_true", help="exit 1 on a regression")
    parser.set_defaults(command=run)


@refusing_if_out_of_memory("the comparison")
def run(options: argparse.Namespace) -> int:
    from ..reporting import terminal  # rich is slow to import

    old, new = Report.load(options.old), Report.load(options.new)
    changes = between(old.evaluations, new.evaluations)
    sides = [it.old for it in changes if it.old], [it.new for it in changes if it.new]
    earlier, later = map(Overview, sides)
    rows, lines, regressions = [], list[str](), list[str]()
    for each in changes:
        name = (
            later.name_of(each.new) if each.new else earlier.name_of(each.old) if each.old else ""
        )
        rows.append([Entry(name), *_entries(each)])
        lines += [f"{name}: {it}." for it in ["; ".join(_differences(each))] if it]
        regressions += [f"{name}: {it}" for it in [", and ".join(each.regressions)] if it]
    if new.run.partial:
        regressions.append(f"the new report is partial: {new.run.ended_by or 'its run goes on'}")
    if not any(each.old and each.new for each in changes):
        regressions.append("the reports have no evaluation in common, so nothing was compared")
    lines += (f"{each}." for each in _replaced(old.run.versions, new.run.versions))
    heading = ["evaluation", "old", "new", "points", "p", "change", "verdict"]
    title = f"Accuracy in {options.old} and in {options.new}"
    legend = (
        "Accuracies are on the samples that both share, if any. A change is beyond noise at the "
        f"{LEVEL:.0%} level, for all rows together."
    )
    ending = [f"regression: {each}." for each in regressions] or ["no regression."]
    terminal.show_grid(Grid(title, heading, rows, range(1, 5)), legend, [lines, ending])
    return int(options.check and bool(regressions))


def _entries(change: Change) -> list[Entry]:
    old, new, shift = change.old, change.new, change.shift
    verdicts = dict.fromkeys(wording.spaced(each.verdict) for each in (old, new) if each)
    verdict = Entry(" -> ".join(verdicts), new.verdict if new else "")
    if shift is None:
        shares = (percent(it.received_accuracy if it else None) for it in (old, new))
        kind = "added" if old is None else "missing" if new is None else "unmeasured"
        return [*map(Entry, (*shares, "", "", kind)), verdict]
    is_same = shift.old == shift.new and not shift.fell and not shift.rose
    kind = "beyond noise" if change.is_beyond_noise else "none" if is_same else "within noise"
    size, p = f"{100 * (shift.new - shift.old):+.1f}", f"{shift.p:.2g}"
    cells = percent(shift.old), percent(shift.new), size, "<0.001" if shift.p < 0.001 else p, kind
    return [*map(Entry, cells), verdict]


def _differences(change: Change) -> Iterator[str]:
    old, new, shift = change.old, change.new, change.shift
    if old is None or new is None:
        return
    if shift and not shift.shared:
        yield f"no sample is known to be shared ({old.samples:,} and {new.samples:,})"
    elif shift:
        if shift.shared != max(old.samples, new.samples):
            yield f"{shift.shared:,} samples are shared, of {old.samples:,} and {new.samples:,}"
        for rows, what in ((shift.fell, "newly broken"), (shift.rose, "newly robust")):
            listed = ", ".join(map(str, rows[:_LISTED_SAMPLES])) + ", ..." * (
                len(rows) > _LISTED_SAMPLES
            )
            yield from [f"{counted(len(rows), 'sample')} {what} ({listed})"] * bool(rows)
    if shift and not change.is_same_model:
        yield f"another model, clean {percent(old.accuracy.clean)} -> {percent(new.accuracy.clean)}"
    before, after = ({"": wording.source(it), "fix": it.fixed} for it in (old, new))
    if old.attack == new.attack:
        before, after = before | old.settings, after | new.settings
    yield from _replaced(before, after)
    causes, known = _causes(new), _causes(old)
    for codes, what in ((causes - known, "now"), (known - causes, "no longer")):
        yield from [f"{what} {', '.join(sorted(codes))}"] * bool(codes)


def _causes(evaluation: Evaluation) -> set[str]:
    return {it for it in wording.causes(evaluation) if not wording.is_harmless(it, evaluation)}


def _replaced(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in (each for each in old if each in new and old[each] != new[each]):
        values = (
            names.distance(it) if isinstance(it, float) else it for it in (old[name], new[name])
        )
        yield "{} {} -> {}".format(name, *values).lstrip()
