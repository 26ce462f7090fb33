"""The report as a Markdown table."""

import re
from collections.abc import Iterable

from . import attention, grids, wording
from .answer import answer
from .data import Run
from .indicators import INDICATORS
from .notices import printable
from .table import Overview

_LETTERS = 140  # in a line of a table
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _text(words: str) -> str:
    """Escape all that could be markup, a link, a mention or the end of a cell."""
    plain = printable(words)
    escaped = re.sub(r"[\\`*_\[\]|#~!$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", plain)
    return re.sub("[<>&]", lambda found: _ENTITIES[found[0]], escaped)


def _lines(heading: list[str], rows: Iterable[Iterable[str]]) -> str:
    cells = [map(_text, heading), ["---"] * len(heading), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def table(overview: Overview, run: Run) -> str:
    """One line for each evaluation. Where there are several, the paper's table follows."""
    evaluations, name_of = overview.evaluations, overview.name_of
    heading, *rows = wording.by_evaluation(evaluations)
    named = ([name_of(each), *row] for each, row in zip(evaluations, rows, strict=True))
    legend = ", ".join(f"{code} {name}" for code, name in INDICATORS.items())
    blocks = [_lines(["name", *heading], named), f"{wording.LEGEND} {legend}."]
    for grid in (
        it for each in overview.tables if len(rows) > 1 for it in grids.paper_grids(each, _LETTERS)
    ):
        cells = ((each.text + each.mark for each in row) for row in grid.rows)
        blocks += [_lines(grid.heading, cells), _text(f"{grid.title}. {grids.legend([grid])}")]
    notes = [f"{name_of(each)}: {answer(each)}." for each in evaluations if each.overstatement]
    notes += [
        f"{name_of(it)}, {one.code}: {one.message}" for it in evaluations for one in it.findings
    ]
    if run.command:  # otherwise the column says all that there is to say
        notes += attention.scoring_notes(overview, run, detailed=())
    listed = "\n".join(f"- {_text(each)}" for each in (*notes, *wording.circumstances(run)))
    return "\n\n".join(filter(None, [*(blocks if rows else [wording.NOTHING_SEEN]), listed])) + "\n"
