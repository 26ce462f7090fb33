"""This module follows the validations of a training run, plots them, and spots where it overfits.

In *catastrophic overfitting* (Wong et al., 2020), a model that is trained on a single-step attack
suddenly loses its robustness: within an epoch or so the accuracy under a multi-step attack falls to
about nothing, while the clean accuracy and that under a single step stay or rise. Either of two
signs shows it:

- a *gap*: a single-step attack leaves most of the clean accuracy, and a stronger attack at most a
  third of what the single step leaves;
- a *collapse*: the robust accuracy is at most a third of its peak in the last three epochs, while
  most of the clean accuracy has stayed.

Both must be beyond sampling noise. `OverfittingWatch` looks for them epoch by epoch, so that a
running training can be warned at once, and `Report` looks again at all the epochs that it has.
The signs are those of classifiers, so we do not look for them under a margin or in segmentation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from . import names, terms
from .data import Evaluation, Finding
from .overstatement import wilson
from .plots import MOST_LINES, Line, Plot, Point
from .rows import Cell, Row
from .table import Overview, Table

OVERFITTING = "catastrophic-overfitting"

_RECENT_EPOCHS = 3
_COLLAPSED_SHARE = 1 / 3  # At most this share of an accuracy is left after it has fallen,
_LEAST_FALL = 0.1  # and it has fallen by at least this much.
_KEPT_SHARE = 0.7  # At least this share of the clean accuracy stays.
_SUMMARY_LINES = 3  # Beside the attacks, a plot has the clean, best known and estimated ones.


@dataclass(frozen=True)
class Onset:
    """This says at which `epoch` overfitting began, under which `threat` model, and in `words`."""

    epoch: int
    threat: str
    words: str


@dataclass(frozen=True)
class _EpochAccuracies:
    """These are the results of one epoch's validation under one threat model.

    Attributes:
        robust: Our estimate of what a strong attack leaves.
        robust_at_most: The upper end of that estimate.
        single_step: The highest accuracy under a single-step attack, or 0 if none ran.
        single_step_attack: The name of that attack.
    """

    epoch: int
    threat: str
    samples: int
    clean: float
    robust: float
    robust_at_most: float
    single_step: float
    single_step_attack: str


class OverfittingWatch:
    """This takes the rows of a training run in order, and says when they show overfitting."""

    def __init__(self) -> None:
        self._history_by_threat: dict[str, list[_EpochAccuracies]] = {}

    def add(self, row: Row) -> Onset | None:
        """Take the next row. If it shows catastrophic overfitting, return when that began."""
        cells = _valid_cells(row)
        if not cells or not row.epoch or not row.clean:
            return None
        if any(evaluation.targeted or evaluation.eps is None for evaluation in row.evaluations):
            return None
        if row.evaluations[0].has_other_goal:
            return None
        single_steps = [
            (cell.accuracy, attack)
            for attack, cell in cells.items()
            if names.is_single_step(cell.evaluation)
        ]
        single_step, single_step_attack = max(single_steps, default=(0, ""))
        accuracies = _EpochAccuracies(
            epoch=row.epoch,
            threat=row.threat,
            samples=row.samples,
            clean=row.clean,
            robust=_robust_accuracy(row),
            robust_at_most=min(map(_upper_estimate, cells.values())),
            single_step=single_step,
            single_step_attack=single_step_attack,
        )
        history = self._history_by_threat.setdefault(row.threat, [])
        history.append(accuracies)
        return _gap(history) or _collapse(history)


def _valid_cells(row: Row) -> dict[str, Cell]:
    return {attack: cell for attack, cell in row.cells.items() if cell.verdict != "invalid"}


def _robust_accuracy(row: Row) -> float:
    return min(map(_estimate, _valid_cells(row).values()), default=1.0)


def _estimate(cell: Cell) -> float:
    """Return what a stronger attack would leave. Ours has tried only a few samples."""
    overstatement = cell.evaluation.overstatement
    if overstatement is None:
        return cell.accuracy
    return max(0.0, cell.accuracy - overstatement.estimate)


def _upper_estimate(cell: Cell) -> float:
    """Return the upper end of `_estimate`, as if the tried samples were drawn at random."""
    overstatement = cell.evaluation.overstatement
    if overstatement is None or not overstatement.samples or not cell.accuracy:
        return cell.accuracy
    _, resisting_share = wilson(_estimate(cell) / cell.accuracy, overstatement.samples)
    unproved = max(0.0, cell.accuracy - overstatement.proved)
    return min(unproved, cell.accuracy * resisting_share)


def _is_far_below(accuracy: float, reference: float, samples: int) -> bool:
    is_beyond_noise = wilson(accuracy, samples)[1] < wilson(reference, samples)[0]
    limit = min(_COLLAPSED_SHARE * reference, reference - _LEAST_FALL)
    return is_beyond_noise and accuracy <= limit


def _gap(history: list[_EpochAccuracies]) -> Onset | None:
    """The gap may widen slowly, so its onset is the first epoch from which it has been open."""
    latest = history[-1]
    if latest.single_step < _KEPT_SHARE * latest.clean:
        return None
    if not _is_far_below(latest.robust_at_most, latest.single_step, latest.samples):
        return None
    first = latest
    for earlier in reversed(history[:-1]):
        if not _is_far_below(earlier.robust, earlier.single_step, earlier.samples):
            break
        first = earlier
    when = "" if first is latest else f"by epoch {latest.epoch}, "
    words = (
        f"Catastrophic overfitting begins at epoch {first.epoch}: {when}"
        f"{latest.single_step_attack} leaves {latest.single_step:.1%}, and a multi-step attack "
        f"about {latest.robust:.0%}."
    )
    return Onset(first.epoch, latest.threat, words)


def _collapse(history: list[_EpochAccuracies]) -> Onset | None:
    latest = history[-1]
    peak = max(history[-1 - _RECENT_EPOCHS :], key=lambda accuracies: accuracies.robust)
    if latest.clean < _KEPT_SHARE * peak.clean:
        return None
    if not _is_far_below(latest.robust_at_most, peak.robust, latest.samples):
        return None
    words = (
        f"The robust accuracy collapses at epoch {latest.epoch}, from about {peak.robust:.0%} at "
        f"epoch {peak.epoch} to {latest.robust:.0%}, while the clean accuracy is "
        f"{latest.clean:.1%}. In training on a single-step attack, "
        "that is catastrophic overfitting."
    )
    return Onset(latest.epoch, latest.threat, words)


def _onset(table: Table) -> Onset | None:
    course = OverfittingWatch()
    for row in table.rows:
        onset = course.add(row)
        if onset:
            return onset
    return None


def overfitting(table: Table) -> Iterator[str]:
    """Yield the sentence on the table's catastrophic overfitting, if it shows any."""
    onset = _onset(table)
    if onset:
        yield onset.words


def flag_overfitting(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Give a finding to the first evaluation of the epoch of each onset. No verdict changes."""
    validations = [evaluation for evaluation in evaluations if evaluation.epoch]
    finding_by_id = {}
    for table in Overview(validations).tables:
        onset = _onset(table)
        if onset is None:
            continue
        rows = [
            row for row in table.rows if row.epoch == onset.epoch and row.threat == onset.threat
        ]
        finding_by_id[id(rows[0].evaluations[0])] = Finding(OVERFITTING, onset.words)

    flagged = []
    for evaluation in evaluations:
        findings = [finding for finding in evaluation.findings if finding.code != OVERFITTING]
        if id(evaluation) in finding_by_id:
            findings.append(finding_by_id[id(evaluation)])
        if findings != evaluation.findings:
            evaluation = replace(evaluation, findings=findings)
        flagged.append(evaluation)
    return flagged


def plots(table: Table) -> Iterator[Plot]:
    """Yield the accuracies by epoch under each threat model, if the table is of a training run."""
    if not table.is_training:
        return
    onset = _onset(table)
    attacks = table.attacks[: MOST_LINES - _SUMMARY_LINES]
    rows_by_threat: dict[str, list[Row]] = {}
    for row in table.rows:
        rows_by_threat.setdefault(row.threat, []).append(row)
    for threat, rows in rows_by_threat.items():
        lines = _lines(rows, attacks)
        measure = terms.measure(rows[0].evaluations[0])
        caption = f"{measure.capitalize()} under {threat}."
        rule = None
        if onset and onset.threat == threat:
            rule = onset.epoch
            caption += f" The vertical line marks epoch {rule}."
        yield Plot(lines, caption, "epoch", measure, shows_shares=True, rule=rule)


def _lines(rows: list[Row], attacks: list[str]) -> list[Line]:
    clean: list[Point] = []
    by_attack: dict[str, list[Point]] = {attack: [] for attack in attacks}
    best_known: list[Point] = []
    estimated: list[Point] = []
    estimate_differs = False
    for row in rows:
        epoch = row.epoch or 0
        if row.clean is not None:
            clean.append((epoch, row.clean))
        for attack in attacks:
            if attack in row.cells:
                by_attack[attack].append((epoch, row.cells[attack].accuracy))
        if row.best_known is not None:
            estimate = _robust_accuracy(row)
            best_known.append((epoch, row.best_known))
            estimated.append((epoch, estimate))
            estimate_differs |= row.best_known - estimate >= _LEAST_FALL

    lines = [Line("clean", clean)]
    lines += [Line(attack, points) for attack, points in by_attack.items()]
    lines.append(Line(terms.BEST_KNOWN, best_known))
    if estimate_differs:
        lines.append(Line("estimated", estimated))
    return [line for line in lines if line.points]
