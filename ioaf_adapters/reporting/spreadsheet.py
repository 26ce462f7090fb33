"""This module writes the paper's table as CSV, for a spreadsheet or pandas.

All of a report's tables become one, with a line for each row and the accuracies in percent. What
the other views show as marks and notes is in further columns: each attack's verdict and scorer.
"""

import csv
import io

from .data import Scalar
from .notices import printable
from .table import REPAIRED, Overview, Row
from .wording import spaced

_FORMULA_SIGNS = ("=", "+", "-", "@")


def table(overview: Overview) -> str:
    """Return the text of the CSV file."""
    attacks = list(dict.fromkeys(name for part in overview.tables for name in part.attacks))
    has_epochs = any(part.is_training for part in overview.tables)
    heading = ["model", "epoch"] if has_epochs else ["model"]
    heading += ["threat model", "samples", "clean", *attacks]
    heading += ["lowest proved", "interval low", "interval high", "verdict"]
    heading += [f"{attack} verdict" for attack in attacks]
    heading += [f"{attack} scored by" for attack in attacks]

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_harmless, heading))
    for part in overview.tables:
        for row in part.rows:
            writer.writerow(map(_harmless, _line(row, attacks, has_epochs=has_epochs)))
    return text.getvalue()


def _line(row: Row, attacks: list[str], *, has_epochs: bool) -> list[Scalar]:
    accuracies = {attack: _percent(cell.accuracy) for attack, cell in row.cells.items()}
    verdicts = {attack: spaced(cell.verdict) for attack, cell in row.cells.items()}
    line: list[Scalar] = [row.model]
    if has_epochs:
        line.append(row.epoch)
    line += [row.threat, row.samples, _percent(row.clean)]
    line += [accuracies.get(attack) for attack in attacks]
    if row.lowest is None:
        line += [None, None, None]
    else:
        line += map(_percent, [row.lowest, *row.interval])
    line.append(spaced(row.verdict))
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
