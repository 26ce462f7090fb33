"""This module writes a report as Markdown, for a pull request or an appendix.

The first table has a row for each evaluation with its indicators, after Table 1 of Pintor et al.
(2022). The paper's table follows, unless it would say nothing more. A list of notes comes last.
"""

import re
from collections.abc import Iterable, Iterator

from . import alerts, attention, grids, names, standing, terms, wording
from .answer import answer_with_cause
from .data import Evaluation, Run
from .distances import Distances, has_distances
from .indicators import INDICATORS
from .notices import printable
from .sweeps import experiments_in
from .table import Overview

_LETTERS = 140  # A line of a table has room for this many.
_MARKUP = re.compile(r"[\\`*_\[\]|#~!$@]|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"})


def table(overview: Overview, run: Run) -> str:
    """Return the whole report as Markdown."""
    blocks = [f"**{_escaped(alert)}**" for alert in alerts.of_results(overview)]
    if overview.evaluations:
        blocks += [_indicator_table(overview), wording.INDICATOR_LEGEND]
    else:
        blocks.append(wording.NOTHING_SEEN)
    if _needs_paper_tables(overview):
        blocks += _paper_tables(overview)
    blocks += map(_escaped, standing.corrections_in_words(overview))
    notes = [f"- {_escaped(note)}" for note in _notes(overview, run)]
    if notes:
        blocks.append("\n".join(notes))
    return "\n\n".join(blocks) + "\n"


def _needs_paper_tables(overview: Overview) -> bool:
    """One evaluation needs them only for its repair or its certified accuracy."""
    if len(overview.evaluations) > 1:
        return True
    return any(len(row.cells) > 1 or row.certified is not None for row in overview.rows)


def _escaped(words: str) -> str:
    """Escape all that could be markup, a link, a mention or the end of a cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(words)).translate(_ENTITIES)


def _table_of(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, cells))} |" for cells in lines)


def _accuracies(evaluation: Evaluation) -> dict[str, str]:
    """Return the cell of each accuracy, by its label. In segmentation it has both measures."""
    cells = wording.accuracies(evaluation)
    if terms.is_our_curve(evaluation):  # Its other accuracies are at no one eps.
        return {"clean": cells.get("clean", "")}
    for label, miou in wording.mious(evaluation).items():
        cells[label] = f"{terms.PIXEL_ACCURACY} {cells[label]}, {terms.MIOU} {miou}"
    return cells


def _indicator_table(overview: Overview) -> str:
    all_accuracies = [_accuracies(evaluation) for evaluation in overview.evaluations]
    labels = ["clean", "reported", "best point"]
    for label in (wording.FIRST_ATTACK, "repaired"):
        if any(label in accuracies for accuracies in all_accuracies):
            labels.append(label)
    heading = ["name", "attack", "site", "threat model", "samples", *INDICATORS, *labels]
    heading += ["scored by", wording.error_heading(overview.evaluations), "verdict"]

    rows = []
    for evaluation, accuracies in zip(overview.evaluations, all_accuracies, strict=True):
        row = [overview.name_of(evaluation), wording.source(evaluation), evaluation.site]
        row += [names.threat(evaluation), str(evaluation.samples)]
        row += [wording.indicator_cell(evaluation.indicators.get(code)) for code in INDICATORS]
        row += [accuracies.get(label, "") for label in labels]
        row.append(evaluation.scored_by or "")
        row += [wording.too_high_by(evaluation), wording.verdict_cell(evaluation)]
        rows.append(row)
    return _table_of(heading, rows)


def _paper_tables(overview: Overview) -> Iterator[str]:
    """Yield each grid of the paper's tables, and then its caption."""
    for paper_table in overview.tables:
        for grid in grids.paper_grids(paper_table, _LETTERS):
            rows = [[entry.text + entry.mark for entry in row] for row in grid.rows]
            yield _table_of(grid.heading, rows)
            yield _escaped(f"{grid.title}. {grids.legend([grid])}")


def _notes(overview: Overview, run: Run) -> Iterator[str]:
    for evaluation in overview.evaluations:
        if evaluation.overstatement or evaluation.understatement:
            yield f"{overview.name_of(evaluation)}: {answer_with_cause(evaluation)}"
        if has_distances(evaluation):
            yield f"{overview.name_of(evaluation)}: {Distances(evaluation).summary()}"
    if not _needs_paper_tables(overview):  # Otherwise their captions say this.
        yield from terms.on_measures(overview.evaluations)
    if any(evaluation.standard_error for evaluation in overview.evaluations):
        yield wording.ERROR_LEGEND
    for evaluation in overview.evaluations:
        for finding in evaluation.findings:
            message = standing.with_needed_advice(finding.message, evaluation, overview)
            yield f"{overview.name_of(evaluation)}, {finding.code}: {message}"
    if run.command:  # Otherwise the column "scored by" says all that there is to say.
        yield from attention.scoring_notes(experiments_in(overview), run, detailed=())
    yield from wording.circumstances(run)
