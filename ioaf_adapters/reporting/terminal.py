"""This module sets a report's sections as text, for a terminal or a pipe.

`sections` decides what is said. Here rich aligns it and, on a terminal, colours it. The output is a
series of *blocks*, which are lines that belong together, with an empty line between two blocks.
Names and messages come from the user's program, so they all pass through `_text`, which keeps them
from being read as markup or control codes.
"""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from . import grids, sections, wording
from .data import Evaluation, Run
from .details import Statement
from .grids import GAP, Grid, GridCell
from .notices import encodable, printable
from .plots import Plot
from .sections import (
    Alerts,
    Corrections,
    DetailsList,
    EvaluationDetails,
    Layout,
    Notes,
    PaperTable,
    Section,
)
from .table import Overview

_Block = Sequence[RenderableType]
_BlocksForWidth = Callable[[int], Iterable[_Block]]

_PLAIN_WIDTH = 100
_BAR_HEIGHTS = "_.-~=+*#"  # A curve is drawn in these letters, from its lowest value up.
_BAR_LETTERS = 24
_STATUS_STYLES = {
    "invalid": "bold red",
    "unreliable": "bold red",
    "no_known_failure": "bold green",
    "not_checked": "bold yellow",
    "triggered": "red",
    "clear": "dim",
    "not_applicable": "dim",
}
_TONE_STYLES = {"plain": "", "strong": "bold", "quiet": "dim", "alarming": "red"}


def plain(overview: Overview, run: Run, *, brief: bool = False) -> str:
    """Return the report without colour. With `brief`, no evaluation gets more than a line."""
    most_detailed = 0 if brief else sections.MOST_DETAILED
    return _plain(lambda width: _report(overview, run, most_detailed, width))


def show(overview: Overview, run: Run, file: Any, *, details: bool) -> None:
    """Print the report to `file`, which needs only a `write`, or to stdout if that is None.

    With `details`, every evaluation gets its details.
    """
    most_detailed = None if details else sections.MOST_DETAILED
    _show(lambda width: _report(overview, run, most_detailed, width), file)


def show_details(evaluation: Evaluation, name: str) -> None:
    """Print the details of one evaluation to stdout, under this name and with no table."""

    def blocks(width: int) -> Iterator[_Block]:
        return _blocks(sections.of_evaluation(evaluation, name, Layout(letters=width)), width)

    _show(blocks, file=None)


def show_grid(grid: Grid, legend: str, paragraphs: Iterable[Iterable[str]]) -> None:
    """Print a grid with its legend to stdout, and then each paragraph's lines."""

    def blocks(width: int) -> Iterator[_Block]:
        if grid.rows:
            yield _titled_grid(grid, legend, width)
        for lines in paragraphs:
            yield [_text(f"ioaf: {line}") for line in lines]

    _show(blocks, file=None)


def _show(blocks: _BlocksForWidth, file: Any) -> None:
    if file is None:
        file = sys.stdout
    if hasattr(file, "isatty") and file.isatty():
        console = Console(file=file)
        with console.capture() as captured:
            _print(console, blocks)
        output = captured.get().removesuffix("\n")
    else:
        output = _plain(blocks)
    print(encodable(output, file), file=file)


def _plain(blocks: _BlocksForWidth) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=_PLAIN_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    _print(console, blocks)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _print(console: Console, blocks: _BlocksForWidth) -> None:
    for index, block in enumerate(filter(None, blocks(console.width))):
        if index:
            console.print("")
        for renderable in block:
            console.print(renderable)


def _report(
    overview: Overview, run: Run, most_detailed: int | None, width: int
) -> Iterator[_Block]:
    layout = Layout(letters=width, most_detailed=most_detailed)
    return _blocks(sections.of_report(overview, run, layout), width)


def _blocks(content: Iterable[Section], width: int) -> Iterator[_Block]:
    """The other kinds of section are only in views that can fold, which a terminal cannot."""
    for section in content:
        match section:
            case PaperTable():
                for grid in section.grids[:-1]:
                    yield _titled_grid(grid, "", width)
                yield _titled_grid(section.grids[-1], section.legend, width)
            case Alerts():
                yield [_text(f"ioaf: {sentence}", "bold red") for sentence in section.sentences]
            case Corrections():
                yield [_text(f"ioaf: {sentence}", "bold") for sentence in section.sentences]
            case DetailsList():
                for details in section.listed:
                    yield list(_details(details))
            case Notes():
                yield list(_notes(section))


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style=style)


def _indented(renderable: RenderableType) -> Padding:
    return Padding(renderable, (0, 0, 0, GAP), expand=False)


def _after_verdict(verdict: str, words: str) -> Text:
    coloured = _text(wording.spaced(verdict), _STATUS_STYLES[verdict])
    return Text.assemble(coloured, _text(f": {words}"))


def _notes(notes: Notes) -> Iterator[Text]:
    for line in notes.one_liners:
        subject = _text(f"ioaf: {line.subject}: ")
        yield Text.assemble(subject, _after_verdict(line.verdict, line.text))
    for sentence in notes.sentences:
        yield _text(f"ioaf: {sentence}")


def _titled_grid(grid: Grid, legend: str, width: int) -> _Block:
    table = _table(grid, is_tight=grids.width(grid) > width)
    block: list[RenderableType] = [_text(f"ioaf: {grid.title}", "bold"), "", table]
    if legend:
        block += ["", _indented(_text(legend, "dim"))]
    return block


def _table(grid: Grid, *, is_tight: bool = False) -> Padding:
    """If the screen `is_tight`, each interval goes below its accuracy."""
    table = Table(box=None, padding=(0, 0, 0, GAP), pad_edge=False, header_style="cyan")
    for column, heading in enumerate(grid.heading):
        title = Text("\n").join(map(_text, heading.split(", ")))
        if column in grid.numeric:
            table.add_column(title, justify="right", overflow="fold", no_wrap=True)
        else:
            table.add_column(title, justify="left", overflow="fold")

    marked_columns = {column for row in grid.rows for column, entry in enumerate(row) if entry.mark}
    for row in grid.rows:
        cells = []
        for column, entry in enumerate(row):
            text = _cell(entry, breaks=is_tight and column in grid.numeric)
            # An entry without a mark leaves room for one, so that the digits stay aligned.
            right_padding = 1 if column in marked_columns and not entry.mark else 0
            cells.append(Padding(text, (0, right_padding, 0, 0)))
        table.add_row(*cells)
    return _indented(table)


def _cell(entry: GridCell, *, breaks: bool) -> Text:
    style = _STATUS_STYLES.get(entry.status, "")
    lines = entry.text.split(" ", 1) if breaks else [entry.text]
    text = Text("\n").join(_text(line, style) for line in lines)
    return text.append(entry.mark, style)


def _details(details: EvaluationDetails) -> Iterator[RenderableType]:
    yield _text(f"ioaf: {details.name}", "bold")
    rows = Table.grid(padding=(0, 0, 0, GAP), pad_edge=True)
    rows.add_column(no_wrap=True)
    rows.add_column(overflow="fold")
    for statement in details.statements:
        rows.add_row(_text(statement.label, "cyan"), _statement(statement))
        if statement.code:  # It gets a line of its own, so that it can be copied whole.
            rows.add_row("", _text(f"  {statement.code}", "cyan"))
    yield rows

    for grid in details.grids:
        yield ""
        yield _indented(_text(grid.title, "bold"))
        yield _table(grid)
    curves = [line for plot in details.check_plots for line in _curves_as_text(plot)]
    if curves:
        yield ""
    for line in curves:
        yield _indented(_text(line))


def _statement(statement: Statement) -> Text:
    if statement.verdict:
        return _after_verdict(statement.verdict, statement.text)
    text = _text(statement.text, _TONE_STYLES[statement.tone])
    return Text.assemble(_text(statement.lead, "bold"), text)


def _curves_as_text(plot: Plot) -> Iterator[str]:
    """Yield each of the plot's lines as a row of bars, followed by its first and last values."""
    for line in plot.lines:
        if len(line.points) < 2:
            continue
        stride = -(-len(line.points) // _BAR_LETTERS)  # This division rounds up.
        values = [y for _, y in line.points[::stride]]
        bar_width = _BAR_LETTERS // len(values)
        bars = "".join(_bar(value, *plot.y_range) * bar_width for value in values)
        name = line.name if plot.shows_shares else f"{line.name} loss"
        ends = [f"{plot.label(y)} at {x:.4g}" for x, y in (line.points[0], line.points[-1])]
        yield f"{bars:<{_BAR_LETTERS}}  {name} against {plot.x_name}: {', '.join(ends)}"


def _bar(value: float, low: float, high: float) -> str:
    # The values are halved, so that the difference of two huge losses does not overflow.
    span = high / 2 - low / 2
    height = (value / 2 - low / 2) / (span or 1)
    return _BAR_HEIGHTS[round(min(max(height, 0), 1) * (len(_BAR_HEIGHTS) - 1))]
