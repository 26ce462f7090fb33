"""This module turns the paper's table into a `Grid`: rows of text that any view can set in type.

The terminal, the page, LaTeX and Markdown all show the same grids, and differ only in how many
letters fit on a line. Attacks for which a line has no room go on in a further grid.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from . import terms
from .rows import Figures, Row
from .table import Table
from .wording import interval, spaced

GAP = 2  # This many letters stand before each column.

_MARKS = {"unreliable": "*", "invalid": "!", "not_checked": "?"}
_ON_BEST_KNOWN = "Best known counts every adversarial example found, and has its 95% interval."
_ON_CERTIFIED = "Certified is the lower bound that a separate verifier gave."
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
    """This is a table of text. The columns whose indices are in `numeric` align to the right.

    The `notes` say what its figures are, where they are no classifier's accuracies.
    """

    title: str
    heading: list[str]
    rows: list[list[GridCell]]
    numeric: range
    notes: tuple[str, ...] = ()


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
        self._notes = tuple(terms.on_measures(row.evaluations[0] for row in table.rows))
        self._shows_measure = table.is_segmentation
        self._shows_certified = any(
            row.certified is not None or row.has_broken_certificate for row in table.rows
        )
        self._lead_heading = list(self._labels)
        if self._shows_measure:
            self._lead_heading.append("measure")
        self._first_number = len(self._lead_heading)
        if self._lead_heading[-1] == "samples":  # That label is a number too.
            self._first_number -= 1
        self._indices_by_attack: dict[str, list[int]] = {}
        for index, row in enumerate(table.rows):
            for attack in row.cells:
                self._indices_by_attack.setdefault(attack, []).append(index)

    def first(self, attacks: list[str]) -> Grid:
        """Return a grid of all the rows, with the clean accuracy, the bounds and the verdict."""
        lines = []
        for index, row in enumerate(self._rows):
            verdict = GridCell(spaced(row.verdict), row.verdict)
            for figures in row.figures:
                clean = GridCell(percent(figures.clean, self._unit))
                accuracies = self._accuracies(row, figures, attacks)
                bounds = [_best_known(figures, self._unit)]
                if self._shows_certified:
                    bounds.append(_certified(row, figures, self._unit))
                lines.append([*self._lead(index, figures), clean, *accuracies, *bounds, verdict])
        heading = [*self._lead_heading, "clean", *attacks, terms.BEST_KNOWN]
        if self._shows_certified:
            heading.append(terms.CERTIFIED)
        heading.append("verdict")
        numeric = range(self._first_number, len(heading) - 1)
        return Grid(self._title, heading, lines, numeric, self._notes)

    def continued(self, attacks: list[str]) -> Grid:
        """Return a further grid, with only the rows that have any of these attacks."""
        indices = {index for attack in attacks for index in self._indices_by_attack[attack]}
        lines = []
        for index in sorted(indices):
            row = self._rows[index]
            for figures in row.figures:
                lines.append(self._lead(index, figures) + self._accuracies(row, figures, attacks))
        heading = [*self._lead_heading, *attacks]
        numeric = range(self._first_number, len(heading))
        return Grid(f"{self._title}, continued", heading, lines, numeric, self._notes)

    def _lead(self, index: int, figures: Figures) -> list[GridCell]:
        cells = [GridCell(column[index]) for column in self._labels.values()]
        if self._shows_measure:
            cells.append(GridCell(figures.measure))
        return cells

    def _accuracies(self, row: Row, figures: Figures, attacks: list[str]) -> list[GridCell]:
        return [_accuracy(row, figures, attack, self._unit) for attack in attacks]


def _title_and_labels(table: Table, unit: str) -> tuple[str, dict[str, list[str]]]:
    """Return a title with what all the rows share, and the columns that tell the rows apart."""
    rows = table.rows
    first = rows[0]
    title = "Pixel accuracy and mIoU" if table.is_segmentation else "Accuracy"
    if not unit:
        title += " (%)"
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
        labels[f"{terms.sample(first.evaluations[0])}s"] = [f"{row.samples:,}" for row in rows]
    else:
        title += f", on {first.counted_samples}"
    return title, labels


def _accuracy(row: Row, figures: Figures, attack: str, unit: str) -> GridCell:
    cell = row.cells.get(attack)
    if cell is None:
        return GridCell("-")
    text = percent(figures.by_attack[attack], unit)
    if cell.verdict in _MARKS:
        return GridCell(text, cell.verdict, _MARKS[cell.verdict])
    return GridCell(text)


def _best_known(figures: Figures, unit: str) -> GridCell:
    text = percent(figures.best_known, unit)
    if figures.interval:
        text += f" {interval(figures.interval)}"
    return GridCell(text)


def _certified(row: Row, figures: Figures, unit: str) -> GridCell:
    if row.has_broken_certificate:
        return GridCell("refuted", "invalid")
    return GridCell(percent(figures.certified, unit))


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
    grids = list(grids)
    sentences = [_ON_BEST_KNOWN]
    if any(terms.CERTIFIED in grid.heading for grid in grids):
        sentences.append(_ON_CERTIFIED)
    sentences.append("The verdict is on the row's strongest attack.")
    sentences += dict.fromkeys(note for grid in grids for note in grid.notes)
    columns = " ".join(sentences)
    used = {entry.mark for grid in grids for row in grid.rows for entry in row}
    marks = [f"{mark} {spaced(verdict)}" for verdict, mark in _MARKS.items() if mark in used]
    if marks:
        return f"Marks: {', '.join(marks)}. {columns}"
    return columns
