"""Tables as cells of text, which each view sets in its own way."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .answer import counted
from .table import Cell, Row, Table
from .wording import interval, spaced

LOWEST = "lowest proved"
MARKS = {"unreliable": "*", "invalid": "!", "not_checked": "?"}
GAP = 2  # letters before a column
_LONGEST_NAME = 40  # letters; a longer one is wrapped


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


def paper_grids(table: Table, letters: int, unit: str = "%", wraps: bool = True) -> Iterator[Grid]:
    """One, if lines of so many `letters` hold it. Or else further attacks go on in further ones."""
    attacks, is_first = table.attacks, True
    if width(whole := _grid(table, attacks, unit, True), wraps) <= letters:
        yield whole
        return
    while attacks:
        count = 1
        while count < len(attacks):
            if width(_grid(table, attacks[: count + 1], unit, is_first)) > letters:
                break
            count += 1
        yield _grid(table, attacks[:count], unit, is_first)
        attacks, is_first = attacks[count:], False


def _keys(table: Table, unit: str) -> tuple[str, dict[str, list[str]]]:
    """The title, with what all rows share, and the columns that tell them apart."""
    rows, first = table.rows, table.rows[0]
    title = "Accuracy" + " (%)" * (not unit) + f" of {first.model} by epoch" * table.is_training
    keys = {"epoch" if table.is_training else "model": [str(it.epoch or it.model) for it in rows]}
    if any(row.threat != first.threat for row in rows):
        keys["threat model"] = [row.threat or "unknown" for row in rows]
    elif first.threat:
        title += f" under {first.threat}"
    if any(row.samples != first.samples for row in rows):
        keys["samples"] = [f"{row.samples:,}" for row in rows]
    else:
        title += f", on {counted(first.samples, 'sample')}"
    return title, keys


def _grid(table: Table, attacks: list[str], unit: str, is_first: bool) -> Grid:
    (title, keys), lines = _keys(table, unit), []
    for row, *lead in zip(table.rows, *keys.values(), strict=True):
        cells = [_accuracy(row.cells.get(each), unit) for each in attacks]
        if is_first:
            verdict = Entry(spaced(row.verdict), row.verdict)
            cells = [Entry(percent(row.clean, unit)), *cells, _lowest(row, unit), verdict]
        if is_first or not row.cells.keys().isdisjoint(attacks):
            lines.append([*map(Entry, lead), *cells])
    heading = [*keys, *(["clean", *attacks, LOWEST, "verdict"] if is_first else attacks)]
    numeric = range(len(keys) - ("samples" in keys), len(heading) - is_first)
    return Grid(title + ", continued" * (not is_first), heading, lines, numeric)


def _accuracy(cell: Cell | None, unit: str) -> Entry:
    if cell is None:
        return Entry("-")
    mark = MARKS.get(cell.verdict, "")
    return Entry(percent(cell.accuracy, unit), cell.verdict if mark else "", mark)


def _lowest(row: Row, unit: str) -> Entry:
    if row.lowest is None:
        return Entry("-")
    return Entry(f"{percent(row.lowest, unit)} {interval(row.interval)}")


def width(grid: Grid, wrapped: bool = False) -> int:
    """In letters. Headings break at commas, and `wrapped` cells between words and intervals."""
    total = 0
    for heading, *entries in zip(grid.heading, *grid.rows, strict=True):
        texts = [each.text for each in entries]
        texts = (
            [it for each in texts for it in re.split(r"(?<![\d],) ", each)] if wrapped else texts
        )
        longest = min(_LONGEST_NAME, max(map(len, texts), default=0))
        total += GAP + max(longest + any(it.mark for it in entries), *map(len, heading.split(", ")))
    return total


def legend(grids: Iterable[Grid]) -> str:
    """It explains only the marks that are used."""
    used = {entry.mark for grid in grids for row in grid.rows for entry in row}
    marks = ", ".join(f"{mark} {spaced(name)}" for name, mark in MARKS.items() if mark in used)
    return f"Marks: {marks}. " * bool(marks) + (
        f"{LOWEST.capitalize()} counts every adversarial example found, and has its 95% interval. "
        "The verdict is on the row's strongest attack."
    )
