"""This module writes the paper's table as CSV, for a spreadsheet or pandas.

All of a report's tables become one, with a line for each row and the accuracies in percent. What
the other views show as marks and notes is in further columns: each attack's verdict and scorer.
With segmentation there is also a column "measure", and each of its rows has a line for the mIoU.
The columns "certified" and "warning" are there only if some row has a value for them.
"""

import csv
import io
from collections.abc import Iterable, Sequence

from . import alerts, terms
from .data import Scalar
from .notices import printable
from .rows import REPAIRED, Figures, Row
from .table import Overview
from .wording import spaced

_FORMULA_SIGNS = ("=", "+", "-", "@")


def table(overview: Overview) -> str:
    """Return the text of the CSV file."""
    attacks = list(dict.fromkeys(name for part in overview.tables for name in part.attacks))
    has_epochs = any(part.is_training for part in overview.tables)
    heading = ["model", "epoch"] if has_epochs else ["model"]
    heading += ["threat model", "samples"]
    has_measures = any(part.is_segmentation for part in overview.tables)
    if has_measures:
        heading.append("measure")
    heading += ["clean", *attacks]
    heading += [terms.BEST_KNOWN, "interval low", "interval high"]
    has_certified = any(row.certified is not None for row in overview.rows)
    if has_certified:
        heading.append(terms.CERTIFIED)
    heading.append("verdict")
    heading += [f"{attack} verdict" for attack in attacks]
    heading += [f"{attack} scored by" for attack in attacks]
    has_warnings = any(map(alerts.of_row, overview.rows))
    if has_warnings:
        heading.append("warning")

    lines: list[Sequence[Scalar]] = [heading]
    for row in overview.rows:
        for figures in row.figures:
            line: list[Scalar] = [row.model, row.epoch] if has_epochs else [row.model]
            line += [row.threat, row.samples]
            if has_measures:
                line.append(figures.measure)
            line += _accuracies(figures, attacks)
            if has_certified:
                line.append(_percent(figures.certified))
            line += _verdicts_and_scorers(row, attacks)
            if has_warnings:
                line.append(" ".join(alerts.of_row(row)))
            lines.append(line)
    return as_text(lines)


def as_text(lines: Iterable[Sequence[Scalar]]) -> str:
    """Return these lines of values as CSV, in which no text is taken for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_harmless, line) for line in lines)
    return text.getvalue()


def _accuracies(figures: Figures, attacks: list[str]) -> list[Scalar]:
    shares = [figures.clean, *map(figures.by_attack.get, attacks), figures.best_known]
    shares += figures.interval or [None, None]
    return list(map(_percent, shares))


def _verdicts_and_scorers(row: Row, attacks: list[str]) -> list[Scalar]:
    verdicts = {attack: spaced(cell.verdict) for attack, cell in row.cells.items()}
    line: list[Scalar] = [spaced(row.verdict)]
    line += [verdicts.get(attack) for attack in attacks]
    line += [_scored_by(row, attack) for attack in attacks]
    return line


def _harmless(value: Scalar) -> Scalar:
    """A spreadsheet would run text that begins as a formula does. An apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    if text.lstrip().startswith(_FORMULA_SIGNS):
        return "'" + text
    return text


def _percent(share: float | None) -> float | None:
    return None if share is None else round(100 * share, 2)


def _scored_by(row: Row, attack: str) -> str | None:
    """Return who computed the accuracy in this cell. We score all best and repaired points."""
    cell = row.cells.get(attack)
    if cell is None:
        return None
    if attack == REPAIRED or cell.evaluation.received != "reported":
        return "ioaf"
    return cell.evaluation.scored_by
