"""This module defines a row of the paper's table, and works out the figures that it shows.

A row is one model under one threat model, with a cell for each attack. Its best known accuracy,
its certified one and its verdict come from all its cells. `table` decides what shares a row.
"""

from dataclasses import dataclass, field
from functools import cached_property

from . import certificates, image_intervals, terms
from .answer import counted
from .best_known import lowest_shares, upper_bounds
from .chance import SHARE_ROUNDING
from .comparisons import worst_cases
from .data import Evaluation, Verdict
from .overstatement import wilson
from .proofs import has_clean_margins

REPAIRED = "repaired"  # This heads the column of the repairs that followed the program's attacks.
BEST_FIRST = ("no_known_failure", "not_checked", "unreliable", "invalid")


@dataclass(frozen=True)
class Cell:
    """This is the accuracy that the program got in an evaluation, or that its repair got."""

    accuracy: float
    verdict: Verdict
    evaluation: Evaluation
    miou: float | None = None
    is_repair: bool = False  # A search for an adaptive attack counts as one.


@dataclass(frozen=True)
class Figures:
    """These are a row's values of one `measure`. Only an accuracy has the last two."""

    measure: str
    clean: float | None
    by_attack: dict[str, float | None]
    best_known: float | None
    interval: list[float] | None = None
    certified: float | None = None


@dataclass
class Row:
    """This is one model under one threat model. Its `cells` go by the attack's name."""

    model: str
    threat: str
    samples: int
    epoch: int | None
    cells: dict[str, Cell] = field(default_factory=dict)

    @property
    def evaluations(self) -> list[Evaluation]:
        """The row's evaluations. One that was repaired has two cells, and is listed once."""
        by_id = {id(cell.evaluation): cell.evaluation for cell in self.cells.values()}
        return list(by_id.values())

    @property
    def is_segmentation(self) -> bool:
        return self.evaluations[0].is_segmentation

    @property
    def eps(self) -> float | None:
        return next(iter(self.cells.values())).evaluation.eps

    @property
    def counted_samples(self) -> str:
        """The number of samples in words, such as "20 images"."""
        return counted(self.samples, terms.sample(self.evaluations[0]))

    @property
    def _valid(self) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.verdict != "invalid"]

    @property
    def clean(self) -> float | None:
        """The clean accuracy, if any of the evaluations measured it."""
        for evaluation in self.evaluations:
            if evaluation.accuracy.clean is not None:
                return evaluation.accuracy.clean
        return None

    @cached_property
    def strongest(self) -> tuple[str, Cell]:
        """The name and the cell of the strongest valid attack, which a paper would report."""

        def strongest_first(attack: str) -> tuple[bool, float, int]:
            cell = self.cells[attack]
            return cell.verdict == "invalid", cell.accuracy, BEST_FIRST.index(cell.verdict)

        attack = min(self.cells, key=strongest_first)
        return attack, self.cells[attack]

    @property
    def verdict(self) -> Verdict:
        """The verdict on the strongest attack."""
        _, cell = self.strongest
        return cell.verdict

    @cached_property
    def has_repair(self) -> bool:
        return any(cell.is_repair for cell in self.cells.values())

    @cached_property
    def best_known(self) -> float | None:
        """The share of samples with no known adversarial example, if we measured a valid one."""
        valid = self._valid
        accuracies = [accuracy for evaluation in valid for accuracy in upper_bounds(evaluation)]
        # Evaluations without clean margins have not been given each other's examples.
        unshared = [evaluation for evaluation in valid if not has_clean_margins(evaluation)]
        accuracies += [case.accuracy for case in worst_cases(unshared)]
        return min(accuracies, default=None)

    @cached_property
    def claimed_certified(self) -> float | None:
        """The largest share that a verifier has certified, whether or not examples refute it."""
        shares = [evaluation.certified for evaluation in self._valid]
        return max((share for share in shares if share is not None), default=None)

    @cached_property
    def has_broken_certificate(self) -> bool:
        """Whether a certified sample fell, or more samples are certified than have survived."""
        if any(certificates.BROKEN in evaluation.finding_codes for evaluation in self.evaluations):
            return True
        claimed = self.claimed_certified
        if claimed is None or self.best_known is None:
            return False
        return claimed > self.best_known + SHARE_ROUNDING

    @property
    def certified(self) -> float | None:
        """The lower bound from the user's verifier, if there is one and nothing refutes it."""
        return None if self.has_broken_certificate else self.claimed_certified

    @property
    def interval(self) -> list[float]:
        """The 95% interval of the `best_known` accuracy."""
        if not self.is_segmentation:
            return wilson(self.best_known or 0, max(1, self.samples))
        measured = [evaluation for evaluation in self._valid if evaluation.sample_records]
        if not measured:
            return [0.0, 1.0]
        strongest = min(measured, key=lambda evaluation: min(upper_bounds(evaluation)))
        shares = lowest_shares(strongest)
        return image_intervals.around(self.best_known or 0, strongest.sample_records, shares)

    @property
    def best_known_miou(self) -> float | None:
        """In segmentation, the lowest mIoU that any valid evaluation of the row proves."""
        bounds = []
        for evaluation in self._valid:
            if evaluation.received_miou is not None:
                bounds.append(evaluation.received_miou - (evaluation.miou_overstatement or 0))
            if evaluation.miou and evaluation.miou.repaired is not None:
                bounds.append(evaluation.miou.repaired)
        return min(bounds, default=None)

    @cached_property
    def figures(self) -> list[Figures]:
        """The row's accuracies, and in segmentation also its mIoUs."""
        first = self.evaluations[0]
        accuracies = Figures(
            measure=terms.measure(first),
            clean=self.clean,
            by_attack={attack: cell.accuracy for attack, cell in self.cells.items()},
            best_known=self.best_known,
            interval=None if self.best_known is None else self.interval,
            certified=self.certified,
        )
        if not self.is_segmentation:
            return [accuracies]
        known = [evaluation.miou for evaluation in self.evaluations if evaluation.miou]
        mious = Figures(
            measure=terms.MIOU,
            clean=next((miou.clean for miou in known if miou.clean is not None), None),
            by_attack={attack: cell.miou for attack, cell in self.cells.items()},
            best_known=self.best_known_miou,
        )
        return [accuracies, mious]

    def enter(self, attack: str, cell: Cell) -> None:
        """Add an attack's cell, and that of its repair if that is the lowest in the row."""
        self.cells[attack] = cell
        evaluation = cell.evaluation
        repaired = evaluation.accuracy.repaired
        if repaired is None or evaluation.received == REPAIRED:
            return
        if REPAIRED not in self.cells or repaired < self.cells[REPAIRED].accuracy:
            verdict = evaluation.repaired_verdict or "not_checked"
            miou = evaluation.miou.repaired if evaluation.miou else None
            self.cells[REPAIRED] = Cell(repaired, verdict, evaluation, miou, is_repair=True)
