"""The epochs of a training run: their curves, and where catastrophic overfitting begins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from . import names
from .charts import MOST_LINES, Line, Plot
from .data import Evaluation, Finding
from .overstatement import wilson
from .table import Cell, Overview, Row, Table

OVERFITTING = "catastrophic-overfitting"

# As Wong et al. (2020) describe it: within an epoch or so the accuracy under a multi-step attack
# falls to about nothing, while the clean accuracy and that under a single step stay, or rise.
_SUDDEN = 3  # epochs
_COLLAPSED = 1 / 3  # of the accuracy before, or of that under a single step
_KEPT = 0.7  # of the clean accuracy
_LEAST_FALL = 0.1


def _estimate(cell: Cell) -> float:
    """What a stronger attack would leave. Ours has met only a few samples."""
    size = cell.evaluation.overstatement
    return max(0.0, cell.accuracy - (size.estimate if size else 0))


def _at_most(cell: Cell) -> float:
    """The upper end of that estimate, as if those few were drawn from the survivors at random."""
    size = cell.evaluation.overstatement
    if not (size and size.samples and cell.accuracy):
        return cell.accuracy
    resisting = wilson(_estimate(cell) / cell.accuracy, size.samples)[1]
    return min(cell.accuracy - size.proved, cell.accuracy * resisting)


def _valid(row: Row) -> dict[str, Cell]:
    return {name: cell for name, cell in row.cells.items() if cell.verdict != "invalid"}


def _robust(row: Row) -> float:
    return min(map(_estimate, _valid(row).values()), default=1.0)


@dataclass(frozen=True)
class _Epoch:
    """`single` is the highest accuracy under a single-step attack, with that attack's name."""

    number: int
    clean: float
    robust: float
    at_most: float
    single: tuple[float, str]
    samples: int

    def has_fallen_from(self, before: float) -> bool:
        is_certain = wilson(self.robust, self.samples)[1] < wilson(before, self.samples)[0]
        return is_certain and self.robust <= min(_COLLAPSED * before, before - _LEAST_FALL)

    def has_surely_fallen_from(self, before: float) -> bool:
        return replace(self, robust=self.at_most).has_fallen_from(before)


@dataclass(frozen=True)
class Onset:
    epoch: int
    threat: str
    words: str


class Course:
    """Takes the rows of a training run in order."""

    def __init__(self) -> None:
        self._epochs: dict[str, list[_Epoch]] = {}  # under each threat model

    def add(self, row: Row) -> Onset | None:
        """Returns when it began, if this row shows catastrophic overfitting."""
        valid = _valid(row)
        is_plain = not any(each.targeted or each.eps is None for each in row.evaluations)
        if not (valid and is_plain and row.epoch and row.clean):
            return None
        singles = (
            (it.accuracy, name) for name, it in valid.items() if names.is_single_step(it.evaluation)
        )
        robust, single = _robust(row), max(singles, default=(0, ""))
        epochs = self._epochs.setdefault(row.threat, [])
        at_most = min(map(_at_most, valid.values()))
        epochs.append(_Epoch(row.epoch, row.clean, robust, at_most, single, row.samples))
        found = _gap(epochs) or _collapse(epochs)
        return Onset(found[0], row.threat, found[1]) if found else None


def _gap(epochs: list[_Epoch]) -> tuple[int, str] | None:
    """It began where the gap to the single-step attack opened, which may widen slowly."""
    now = epochs[-1]
    accuracy, attack = now.single
    if accuracy < _KEPT * now.clean or not now.has_surely_fallen_from(accuracy):
        return None
    earlier = takewhile(lambda each: each.has_fallen_from(each.single[0]), reversed(epochs[:-1]))
    *_, first = now, *earlier
    later = f"by epoch {now.number}, " * (first is not now)
    return first.number, (
        f"Catastrophic overfitting begins at epoch {first.number}: {later}{attack} leaves "
        f"{accuracy:.1%}, and a multi-step attack about {now.robust:.0%}."
    )


def _collapse(epochs: list[_Epoch]) -> tuple[int, str] | None:
    now, before = epochs[-1], max(epochs[-1 - _SUDDEN :], key=lambda each: each.robust)
    if now.clean < _KEPT * before.clean or not now.has_surely_fallen_from(before.robust):
        return None
    return now.number, (
        f"The robust accuracy collapses at epoch {now.number}, from about {before.robust:.0%} at "
        f"epoch {before.number} to {now.robust:.0%}, while the clean accuracy is {now.clean:.1%}. "
        "In training on a single-step attack, that is catastrophic overfitting."
    )


def onset(table: Table) -> Onset | None:
    return next(filter(None, map(Course().add, table.rows)), None)


def overfitting(table: Table) -> Iterator[str]:
    if found := onset(table):
        yield found.words


def flag_overfitting(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Give a finding to the first evaluation of the epoch where it begins. No verdict changes."""
    flagged = {}
    for table in Overview([each for each in evaluations if each.epoch]).tables:
        if began := onset(table):
            rows = (it for it in table.rows if (it.epoch, it.threat) == (began.epoch, began.threat))
            flagged[id(next(rows).evaluations[0])] = began.words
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
        for attack in table.attacks[: MOST_LINES - 3]:
            cells = ((at, row.cells.get(attack)) for at, row in rows)
            lines.append(Line(attack, [(at, cell.accuracy) for at, cell in cells if cell]))
        lowest = [(at, row.lowest) for at, row in rows if row.lowest is not None]
        lines.append(Line("lowest proved", lowest))
        estimated = [(at, _robust(row)) for at, row in rows if row.lowest is not None]
        if any(a[1] - b[1] >= _LEAST_FALL for a, b in zip(lowest, estimated, strict=True)):
            lines.append(Line("estimated", estimated))
        lines = [each for each in lines if each.points]
        marked = found.epoch if found and found.threat == threat else None
        caption = f"Accuracy under {threat}." + f" The rule marks epoch {marked}." * bool(marked)
        yield Plot(lines, caption, "epoch", "accuracy", shares=True, rule=marked)
