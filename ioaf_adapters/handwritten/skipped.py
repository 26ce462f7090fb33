"""Finds the samples that the program scores, finds misclassified, and so does not attack.

Some line has done that if the samples that it found correct are exactly the attacked ones. This is
only a candidate for the denominator, which the program's own figure has to confirm.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core import Goal
from ..core.tensors import digests
from ..evaluation.counting import Comparison, Skipped
from ..evaluation.ledger import Ledger, Unattacked
from .input_candidates import marks
from .labels import Labels
from .matching import sketch
from .observing.query import Query

_TRIAL = 50  # After so many misses, a variable that is seldom the prediction holds no labels.
_LEAST_ACCURACY = 0.1
_SAME = 1e-5
_ENOUGH = 4  # So many samples with the same labels are the same ones, in whatever units.
_RECENT_LINES = 2


@dataclass(frozen=True)
class _Checksum:
    """Stands for a set of samples, whose inputs may have been rounded differently."""

    count: int = 0
    labels: int = 0
    values: float = 0

    def plus(self, points: Tensor, labels: Tensor) -> "_Checksum":
        rows = sketch(points).square().mean(1).tolist() if len(points) else []
        total = sum(hash((label,)) for label in labels.tolist())
        return _Checksum(self.count + len(rows), self.labels + total, self.values + math.fsum(rows))

    def is_of(self, other: "_Checksum") -> bool:
        is_close = math.isclose(self.values, other.values, rel_tol=_SAME)
        is_sure = is_close or self.count >= _ENOUGH
        return (self.count, self.labels) == (other.count, other.labels) and is_sure


@dataclass
class _Sorted:
    """A line has found these samples right and wrong, if one variable holds the labels."""

    right: _Checksum = field(default_factory=_Checksum)
    wrong: Skipped = field(default_factory=list)
    earlier_right: _Checksum = field(default_factory=_Checksum)  # This was before its latest query.
    earlier_wrong: int = 0


@dataclass(eq=False)
class _Line:
    rows: set[int] = field(default_factory=set)
    earlier_rows: int = 0  # It had scored so many before its latest query.
    comparisons: set[Comparison] = field(default_factory=set)  # These have judged its scores.
    by_variable: dict[Hashable, _Sorted] = field(default_factory=dict)


class CleanScores:
    """Keeps what each line of the program has scored, apart from attacks' results."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._recent: deque[_Line] = deque(maxlen=_RECENT_LINES)

    def add(self, query: Query, clean: Tensor, scores: Tensor, options: Sequence[Labels]) -> None:
        line = self._lines.setdefault((query.route, *map(id, query.network.parts)), _Line())
        if line not in self._recent:
            self._recent.append(line)
        query.uses.follow(lambda decision: line.comparisons.add(decision.comparison))
        row_marks = marks(clean)
        new = [row for row, mark in enumerate(row_marks) if mark not in line.rows]
        if not new:
            return
        line.earlier_rows = len(line.rows)
        line.rows.update(row_marks)
        rows = torch.tensor(new, device=clean.device)
        clean = clean[rows]
        predicted = Goal.predicted(scores)[rows]
        classes = {option.slot: option.values for option in options if option.values.ndim == 1}
        for slot, values in classes.items():
            known = line.by_variable.setdefault(slot, _Sorted())
            if len(known.wrong) > _TRIAL and known.right.count < _LEAST_ACCURACY * len(known.wrong):
                continue
            labels = values[rows]
            is_right = labels == predicted
            known.earlier_right = known.right
            known.earlier_wrong = len(known.wrong)
            known.right = known.right.plus(clean[is_right], labels[is_right])
            known.wrong += zip(digests(clean[~is_right]), labels[~is_right].tolist(), strict=True)

    def note_attacked(self, ledger: Ledger, clean: Tensor, labels: Tensor) -> None:
        """These samples are the ledger's latest rows."""
        if not isinstance(ledger.unattacked, _Candidates):
            ledger.unattacked = _Candidates(self._lines)
        candidates = ledger.unattacked
        candidates.lines_before.update(self._recent)
        if ledger.is_new(ledger.rows - len(clean)):
            candidates.attacked = candidates.attacked.plus(clean, labels)


class _Candidates(Unattacked):
    def __init__(self, lines: dict[Hashable, _Line]) -> None:
        self.attacked = _Checksum()
        self.lines_before: set[_Line] = set()
        self._lines = lines

    def skipped(self) -> Skipped:
        lines = list(self._lines.values())
        options = [known for line in lines for known in line.by_variable.values()]
        fitting = [known.wrong for known in options if known.right.is_of(self.attacked)]
        if not fitting:  # The attack may have yet to start on the latest batch.
            options = [known for known in options if known.earlier_right.is_of(self.attacked)]
            fitting = [known.wrong[: known.earlier_wrong] for known in options]
        return max(fitting, key=len, default=[])

    def sizes(self) -> set[int]:
        # A line has left nothing out if the attack has only its latest batch still to do.
        lines = [line for line in self.lines_before if line.earlier_rows != self.attacked.count]
        sizes = {len(line.rows) for line in lines}
        return sizes | {judged.rows for line in lines for judged in line.comparisons}
