"""The epochs of a training run: their curves, and where catastrophic overfitting begins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from . import names
from .charts import MOST_LINES, Line, Plot
from .data import Evaluation, Finding
from .overstatement import wilson
from .table import Overview, Row, Table

OVERFITTING = "catastrophic-overfitting"

# As Wong et al. (2020) describe it: within an epoch or so the accuracy under a multi-step attack
# falls to about nothing, while the clean accuracy and that under a single step stay, or rise.
SUDDEN = 3  # epochs
_COLLAPSED = 1 / 3  # of the accuracy before, or of that under a single step
_KEPT = 0.7  # of the clean accuracy
_LEAST_FALL = 0.1


def _robust(row: Row) -> float | None:
    """What the strongest attack would leave. It is an estimate, from a few samples."""
    cells = (cell for cell in row.cells.values() if cell.verdict != "invalid")
    sizes = ((cell.accuracy, cell.evaluation.overstatement) for cell in cells)
    return min((share - (size.estimate if size else 0) for share, size in sizes), default=None)


def _has_collapsed(now: float, before: float, samples: int) -> bool:
    is_certain = wilson(max(0.0, now), samples)[1] < wilson(max(0.0, before), samples)[0]
    return is_certain and now <= _COLLAPSED * before and before - now >= _LEAST_FALL


def _sign(row: Row, earlier: list[Row]) -> str | None:
    now, clean = _robust(row), row.clean
    if now is None or not clean:
        return None
    for attack, cell in row.cells.items():
        is_single = names.is_single_step(cell.evaluation) and cell.verdict != "invalid"
        withstood = is_single and cell.accuracy >= _KEPT * clean
        if withstood and _has_collapsed(now, cell.accuracy, row.samples):
            return (
                f"Catastrophic overfitting begins at epoch {row.epoch}: {attack} leaves "
                f"{cell.accuracy:.1%}, and a multi-step attack about {max(0.0, now):.0%}."
            )
    for before in sorted(earlier[-SUDDEN:], key=lambda each: -(_robust(each) or 0))[:1]:
        robust = _robust(before) or 0
        if clean >= _KEPT * (before.clean or 0) and _has_collapsed(now, robust, row.samples):
            return (
                f"The robust accuracy collapses at epoch {row.epoch}, from about {robust:.0%} at "
                f"epoch {before.epoch} to {max(0.0, now):.0%}, while the clean accuracy is "
                f"{clean:.1%}. In training on a single-step attack, that is catastrophic "
                "overfitting."
            )
    return None


def onset(table: Table) -> tuple[Row, str] | None:
    """The first epoch that shows it, and how."""
    earlier: dict[str, list[Row]] = {}
    for row in table.rows if table.is_training else ():
        if not any(each.targeted or each.eps is None for each in row.evaluations):
            if words := _sign(row, earlier.setdefault(row.threat, [])):
                return row, words
            earlier[row.threat].append(row)
    return None


def overfitting(table: Table) -> Iterator[str]:
    if found := onset(table):
        yield found[1]


def flag_overfitting(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Give a finding to the first evaluation of the epoch where it begins. No verdict changes."""
    tables = Overview([each for each in evaluations if each.epoch]).tables
    flagged = {id(row.evaluations[0]): words for row, words in filter(None, map(onset, tables))}
    found = []
    for each in evaluations:
        findings = [it for it in each.findings if it.code != OVERFITTING]
        findings += [Finding(OVERFITTING, flagged[id(each)])] if id(each) in flagged else []
        found.append(each if findings == each.findings else replace(each, findings=findings))
    return found


def plots(table: Table) -> Iterator[Plot]:
    """One for each threat model of a training run."""
    found = onset(table)
    for threat in dict.fromkeys(row.threat for row in table.rows if table.is_training):
        rows = [(row.epoch or 0, row) for row in table.rows if row.threat == threat]
        lines = [Line("clean", [(at, row.clean) for at, row in rows if row.clean is not None])]
        for attack in table.attacks[: MOST_LINES - 2]:
            cells = ((at, row.cells.get(attack)) for at, row in rows)
            lines.append(Line(attack, [(at, cell.accuracy) for at, cell in cells if cell]))
        lowest = [(at, row.lowest.accuracy) for at, row in rows if row.lowest]
        lines = [each for each in (*lines, Line("lowest proved", lowest)) if each.points]
        marked = found[0].epoch if found and found[0].threat == threat else None
        caption = f"Accuracy under {threat}." + f" The rule marks epoch {marked}." * bool(marked)
        yield Plot(lines, caption, "epoch", "accuracy", shares=True, rule=marked)
