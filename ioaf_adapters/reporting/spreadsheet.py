"""The paper's table as CSV."""

import csv
import io

from .data import Scalar
from .table import Overview
from .wording import printable, spaced

_FORMULA = ("=", "+", "-", "@")


def _text(words: str) -> str:
    """A spreadsheet would run what begins as a formula does. An apostrophe keeps it text."""
    text = printable(words)
    return "'" * text.lstrip().startswith(_FORMULA) + text


def _percent(share: float | None) -> float | None:
    return None if share is None else round(100 * share, 2)


def table(overview: Overview) -> str:
    attacks = list(dict.fromkeys(it for each in overview.tables for it in each.attacks))
    has_epochs = any(each.is_training for each in overview.tables)
    heading = ["model", *["epoch"] * has_epochs, "threat model", "samples", "clean", *attacks]
    heading += ["lowest proved", "interval low", "interval high", "verdict"]
    lines: list[list[Scalar]] = [[*heading, *(f"{each} verdict" for each in attacks)]]
    for row in (row for each in overview.tables for row in each.rows):
        cells = list(map(row.cells.get, attacks))
        shares = [row.clean, *(it.accuracy if it else None for it in cells)]
        shares += [None] * 3 if row.lowest is None else [row.lowest, *row.interval]
        lead = [row.model, *[row.epoch] * has_epochs, row.threat, row.samples]
        verdicts = [spaced(it.verdict) if it else None for it in (row, *cells)]
        lines.append([*lead, *map(_percent, shares), *verdicts])
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_text(it) if isinstance(it, str) else it for it in line] for line in lines)
    return text.getvalue()
