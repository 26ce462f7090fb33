"""The paper's table as CSV."""

import csv
import io

from .data import Scalar
from .notices import printable
from .table import REPAIRED, Overview, Row
from .wording import spaced

_FORMULA = ("=", "+", "-", "@")


def _text(words: str) -> str:
    """A spreadsheet would run what begins as a formula does. An apostrophe keeps it text."""
    text = printable(words)
    return "'" * text.lstrip().startswith(_FORMULA) + text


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


def table(overview: Overview) -> str:
    attacks = list(dict.fromkeys(it for each in overview.tables for it in each.attacks))
    has_epochs = any(each.is_training for each in overview.tables)
    heading = ["model", *["epoch"] * has_epochs, "threat model", "samples", "clean", *attacks]
    heading += ["lowest proved", "interval low", "interval high", "verdict"]
    heading += [f"{attack} verdict" for attack in attacks]
    heading += [f"{attack} scored by" for attack in attacks]
    lines: list[list[Scalar]] = [[*heading]]
    for row in (row for each in overview.tables for row in each.rows):
        cells = list(map(row.cells.get, attacks))
        shares = [row.clean, *(it.accuracy if it else None for it in cells)]
        shares += [None] * 3 if row.lowest is None else [row.lowest, *row.interval]
        lead = [row.model, *[row.epoch] * has_epochs, row.threat, row.samples]
        verdicts = [spaced(it.verdict) if it else None for it in (row, *cells)]
        scorers = [_scored_by(row, attack) for attack in attacks]
        lines.append([*lead, *map(_percent, shares), *verdicts, *scorers])
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_text(it) if isinstance(it, str) else it for it in line] for line in lines)
    return text.getvalue()
