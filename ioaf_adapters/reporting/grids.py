"""Tables as cells of text, which each view sets in its own way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .answer import counted
from .table import Cell, Row, Table
from .wording import interval, spaced

LOWEST = "lowest proved"
MARKS = {"unreliable": "*", "invalid": "!", "not_checked": "?"}
MOST_ATTACKS = 8  # side by side


class Entry(NamedTuple):
    """`status` is a verdict or an indicator's status, and `mark` stands for it after a number."""

    text: str
    status: str = ""
    mark: str = ""


@dataclass(frozen=True)
class Grid:
    """The columns in `numeric` are aligned to the right."""

    title: str
    heading: list[str]
    rows: list[list[Entry]]
    numeric: range


def percent(share: float | None, unit: str = "%") -> str:
    return "-" if share is None else f"{100 * share:.1f}{unit}"


def paper_grid(table: Table, unit: str = "%", most_attacks: int = MOST_ATTACKS) -> Grid:
    """With more attacks than fit side by side, each gets a line."""
    rows, attacks = table.rows, table.attacks
    keys = {
        "epoch" if table.is_training else "model": [str(it.epoch or it.model) for it in rows],
        "threat model": [it.threat or "unknown" for it in rows],
        "samples": [f"{it.samples:,}" for it in rows],
    }
    title = "Accuracy" + " (%)" * (not unit)
    title += f" of {rows[0].model} by epoch" * table.is_training
    if len(set(keys["threat model"])) == 1:
        title += f" under {rows[0].threat}" * bool(rows[0].threat)
        del keys["threat model"]
    if len(set(keys["samples"])) == 1:
        title += f", on {counted(rows[0].samples, 'sample')}"
        del keys["samples"]
    leads = [list(map(Entry, each)) for each in zip(*keys.values(), strict=True)]
    pairs, first = zip(leads, rows, strict=True), len(keys) - ("samples" in keys)
    if len(attacks) > most_attacks:
        lines = [line for lead, row in pairs for line in _lines(lead, row, unit)]
        heading = [*keys, "attack", "accuracy", "verdict"]
        return Grid(title, heading, lines, range(len(keys) + 1, len(keys) + 2))
    lines = []
    for lead, row in pairs:
        cells = (_accuracy(row.cells.get(each), row, unit) for each in attacks)
        ends = _lowest(row, unit), _verdict(row.verdict)
        lines.append([*lead, Entry(percent(row.clean, unit)), *cells, *ends])
    heading = [*keys, "clean", *attacks, LOWEST, "verdict"]
    return Grid(title, heading, lines, range(first, len(heading) - 1))


def _lines(lead: list[Entry], row: Row, unit: str) -> Iterator[list[Entry]]:
    blank = [Entry("")] * len(lead)
    yield [*lead, Entry("clean"), Entry(percent(row.clean, unit)), Entry("")]
    for attack, cell in row.cells.items():
        yield [
            *blank,
            Entry(attack),
            Entry(_accuracy(cell, row, unit).text),
            _verdict(cell.verdict),
        ]
    yield [*blank, Entry(LOWEST), _lowest(row, unit), _verdict(row.verdict)]


def _verdict(verdict: str) -> Entry:
    return Entry(spaced(verdict), verdict)


def _accuracy(cell: Cell | None, row: Row, unit: str) -> Entry:
    if cell is None:
        return Entry("-")
    words = percent(cell.accuracy, unit) + _fewer(cell.evaluation.samples, row)
    mark = MARKS.get(cell.verdict, "")
    return Entry(words, cell.verdict if mark else "", mark)


def _lowest(row: Row, unit: str) -> Entry:
    if (lowest := row.lowest) is None:
        return Entry("-")
    is_of_a_part = any(
        lowest.samples == (it.checked_samples or it.samples) for it in row.evaluations
    )
    fewer = _fewer(lowest.samples, row) * is_of_a_part
    return Entry(f"{percent(lowest.accuracy, unit)} {interval(lowest.interval)}{fewer}")


def _fewer(samples: int, row: Row) -> str:
    return f" (n={samples:,})" * (samples != row.samples)


def legend(grids: Iterable[Grid]) -> str:
    """It explains only the marks that are used."""
    used = {entry.mark for grid in grids for row in grid.rows for entry in row}
    marks = ", ".join(f"{mark} {spaced(name)}" for name, mark in MARKS.items() if mark in used)
    return f"Marked: {marks}. " * bool(marks) + (
        f"The {LOWEST} accuracy counts every adversarial example that was found, and has its 95% "
        "interval. The verdict is on the strongest attack."
    )
