"""This module turns the paper's table into a `Grid`: rows of text that any view can set in type.

The terminal, the page, LaTeX and Markdown all show the same grids, and differ only in how many
letters fit on a line. Attacks for which a line has no room go on in a further grid.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .answer import counted
from .table import Cell, Row, Table
from .wording import interval, spaced

GAP = 2  # This many letters stand before each column.

_LOWEST = "lowest proved"
_MARKS = {"unreliable": "*", "invalid": "!", "not_checked": "?"}
_LONGEST_NAME = 40  # A cell of more letters is wrapped.
_BREAKING_SPACE = re.compile(r"(?<![\d],) ")  # The space within an interval does not break.


class GridCell(NamedTuple):
    """This is one cell of a grid.

    Attributes:
        text: What the cell says.
        status: A verdict or an indicator's status, which a view may show as a colour.
        mark: A sign after a number, which stands for that status.
    """

    text: str
    status: str = ""
    mark: str = ""


@dataclass(frozen=True)
class Grid:
    """This is a table of text. The columns whose indices are in `numeric` align to the right."""

    title: str
    heading: list[str]
    rows: list[list[GridCell]]
    numeric: range


def percent(share: float | None, unit: str = "%") -> str:
    return "-" if share is None else f"{100 * share:.1f}{unit}"


def paper_grids(
    table: Table, letters: int, *, unit: str = "%", can_wrap: bool = True
) -> Iterator[Grid]:
    """Yield the table as one grid, or as several if one is wider than so many `letters`.

    `unit` follows each percentage, and `can_wrap` says whether the view can wrap a cell's text.
    """
    attacks = table.attacks
    maker = _GridMaker(table, unit)
    if GAP * len(attacks) <= letters:  # Otherwise the gaps alone are too wide.
        whole = maker.first(attacks)
        if width(whole, wrapped=can_wrap) <= letters:
            yield whole
            return
    start = 0
    while start < len(attacks):
        make_grid = maker.first if start == 0 else maker.continued
        end = start + 1
        while end < len(attacks) and width(make_grid(attacks[start : end + 1])) <= letters:
            end += 1
        yield make_grid(attacks[start:end])
        start = end


class _GridMaker:
    """This makes grids of one table, each with the columns of some of its attacks."""

    def __init__(self, table: Table, unit: str) -> None:
        self._rows = table.rows
        self._unit = unit
        self._title, self._labels = _title_and_labels(table, unit)
        self._first_number = len(self._labels)
        if "samples" in self._labels:  # That is the last of the labels, and a number too.
            self._first_number -= 1
        self._indices_by_attack: dict[str, list[int]] = {}
        for index, row in enumerate(table.rows):
            for attack in row.cells:
                self._indices_by_attack.setdefault(attack, []).append(index)

    def first(self, attacks: list[str]) -> Grid:
        """Return a grid of all the rows, with the clean accuracy, the lowest and the verdict."""
        lines = []
        for index, row in enumerate(self._rows):
            clean = GridCell(percent(row.clean, self._unit))
            accuracies = self._accuracies(index, attacks)
            lowest = _lowest(row, self._unit)
            verdict = GridCell(spaced(row.verdict), row.verdict)
            lines.append([*self._lead(index), clean, *accuracies, lowest, verdict])
        heading = [*self._labels, "clean", *attacks, _LOWEST, "verdict"]
        return Grid(self._title, heading, lines, range(self._first_number, len(heading) - 1))

    def continued(self, attacks: list[str]) -> Grid:
        """Return a further grid, with only the rows that have any of these attacks."""
        indices = {index for attack in attacks for index in self._indices_by_attack[attack]}
        lines = [self._lead(index) + self._accuracies(index, attacks) for index in sorted(indices)]
        heading = [*self._labels, *attacks]
        numeric = range(self._first_number, len(heading))
        return Grid(f"{self._title}, continued", heading, lines, numeric)

    def _lead(self, index: int) -> list[GridCell]:
        return [GridCell(column[index]) for column in self._labels.values()]

    def _accuracies(self, index: int, attacks: list[str]) -> list[GridCell]:
        cells = self._rows[index].cells
        return [_accuracy(cells.get(attack), self._unit) for attack in attacks]


def _title_and_labels(table: Table, unit: str) -> tuple[str, dict[str, list[str]]]:
    """Return a title with what all the rows share, and the columns that tell the rows apart."""
    rows = table.rows
    first = rows[0]
    title = "Accuracy" if unit else "Accuracy (%)"
    row_names = [str(row.epoch or row.model) for row in rows]
    if table.is_training:
        title += f" of {first.model} by epoch"
        labels = {"epoch": row_names}
    else:
        labels = {"model": row_names}
    if any(row.threat != first.threat for row in rows):
        labels["threat model"] = [row.threat or "unknown" for row in rows]
    elif first.threat:
        title += f" under {first.threat}"
    if any(row.samples != first.samples for row in rows):
        labels["samples"] = [f"{row.samples:,}" for row in rows]
    else:
        title += f", on {counted(first.samples, 'sample')}"
    return title, labels


def _accuracy(cell: Cell | None, unit: str) -> GridCell:
    if cell is None:
        return GridCell("-")
    text = percent(cell.accuracy, unit)
    if cell.verdict in _MARKS:
        return GridCell(text, cell.verdict, _MARKS[cell.verdict])
    return GridCell(text)


def _lowest(row: Row, unit: str) -> GridCell:
    if row.lowest is None:
        return GridCell("-")
    return GridCell(f"{percent(row.lowest, unit)} {interval(row.interval)}")


def width(grid: Grid, *, wrapped: bool = False) -> int:
    """Return the grid's width in letters.

    Headings always break at their commas. If `wrapped`, the cells break between words as well.
    """
    total = 0
    for heading, *entries in zip(grid.heading, *grid.rows, strict=True):
        lines = [entry.text for entry in entries]
        if wrapped:
            lines = [word for line in lines for word in _BREAKING_SPACE.split(line)]
        cells_width = min(_LONGEST_NAME, max(map(len, lines), default=0))
        if any(entry.mark for entry in entries):
            cells_width += 1
        heading_width = max(map(len, heading.split(", ")))
        total += GAP + max(cells_width, heading_width)
    return total


def legend(grids: Iterable[Grid]) -> str:
    """Return the note below these grids, which explains only the marks that they use."""
    columns = (
        f"{_LOWEST.capitalize()} counts every adversarial example found, and has its 95% interval. "
        "The verdict is on the row's strongest attack."
    )
    used = {entry.mark for grid in grids for row in grid.rows for entry in row}
    marks = [f"{mark} {spaced(verdict)}" for verdict, mark in _MARKS.items() if mark in used]
    if marks:
        return f"Marks: {', '.join(marks)}. {columns}"
    return columns
