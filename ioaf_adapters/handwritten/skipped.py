"""Finds the samples that a program scores, finds misclassified, and so does not attack.

Such samples count in the program's robust accuracy, although no attack ever sees them. `discovery`
gives `CleanScores` each forward pass on clean inputs, with the variables that may hold their
labels. For each source line and each such variable, we note which samples the model got right.

A line has filtered the samples if those that it found correct are exactly the attacked ones. Its
misclassified samples are then only a candidate for the denominator, which the program's own figure
has to confirm. That is decided by the evaluation's ledger, when the report is made.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..core import Goal
from ..core.sample_identity import exact_digests, quick_digests, sketch
from ..evaluation.counting import Comparison, Skipped
from ..evaluation.ledger import Ledger, Unattacked
from .labels import Labels
from .matching import MATCH_FEATURES
from .observing.query import Query

_TRIAL = 50  # After so many misses, a variable that is seldom the prediction holds no labels.
_LEAST_ACCURACY = 0.1  # Here, "seldom" means fewer hits than this share of the misses.
_SAME = 1e-5  # The checksums of the same inputs agree within this share.
_ENOUGH = 4  # So many samples with the same labels are the same ones, in whatever units.
_RECENT_LINES = 2  # So many lines before an attack may have scored its whole data set.


@dataclass(frozen=True)
class _Checksum:
    """Stands for a set of samples, whose inputs may have been rounded differently."""

    count: int = 0
    labels: int = 0
    values: float = 0

    def plus(self, powers: Sequence[float], labels: Sequence[int]) -> "_Checksum":
        """Add the samples that have these `_powers_of` their inputs, and these labels."""
        total = sum(hash((label,)) for label in labels)
        values = self.values + math.fsum(powers)
        return _Checksum(self.count + len(powers), self.labels + total, values)

    def matches(self, other: "_Checksum") -> bool:
        is_close = math.isclose(self.values, other.values, rel_tol=_SAME)
        is_sure = is_close or self.count >= _ENOUGH
        return (self.count, self.labels) == (other.count, other.labels) and is_sure


def _powers_of(inputs: Tensor) -> list[float]:
    """Return the mean square of each row's values."""
    return sketch(inputs, MATCH_FEATURES).square().mean(1).tolist()


@dataclass
class _Outcomes:
    """Holds the samples that a line found right and wrong, if one variable has the labels."""

    right: _Checksum = field(default_factory=_Checksum)
    wrong: Skipped = field(default_factory=list)
    earlier_right: _Checksum = field(default_factory=_Checksum)  # This was before its latest query.
    earlier_wrong: int = 0


@dataclass(eq=False)
class _ScoringLine:
    """Holds what one line of the program has scored. `rows` has a digest of each input."""

    rows: set[int] = field(default_factory=set)
    earlier_rows: int = 0  # It had scored so many before its latest query.
    comparisons: set[Comparison] = field(default_factory=set)  # These have judged its scores.
    by_variable: dict[Hashable, _Outcomes] = field(default_factory=dict)


class CleanScores:
    """Keeps what each line of the program has scored, apart from attacks' results."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, _ScoringLine] = {}
        self._recent: deque[_ScoringLine] = deque(maxlen=_RECENT_LINES)

    def add(self, query: Query, clean: Tensor, scores: Tensor, options: Sequence[Labels]) -> None:
        """Note a query's `scores` on these `clean` inputs, and the `options` for their labels."""
        line = self._lines.setdefault((query.route, *map(id, query.network.parts)), _ScoringLine())
        if line not in self._recent:
            self._recent.append(line)
        query.uses.follow(lambda decision: line.comparisons.add(decision.comparison))
        digests = quick_digests(clean)
        new = [row for row, digest in enumerate(digests) if digest not in line.rows]
        if not new:
            return
        line.earlier_rows = len(line.rows)
        line.rows.update(digests)
        classes = {option.slot: option.values for option in options if option.values.ndim == 1}
        if not classes:
            return
        powers = _powers_of(clean)
        predicted = Goal.predicted(scores).tolist()
        for slot, values in classes.items():
            known = line.by_variable.setdefault(slot, _Outcomes())
            if len(known.wrong) > _TRIAL and known.right.count < _LEAST_ACCURACY * len(known.wrong):
                continue
            labels = values.tolist()
            right = [row for row in new if labels[row] == predicted[row]]
            wrong = [row for row in new if labels[row] != predicted[row]]
            known.earlier_right = known.right
            known.earlier_wrong = len(known.wrong)
            known.right = known.right.plus(
                [powers[row] for row in right], [labels[row] for row in right]
            )
            if wrong:
                wrong_labels = [labels[row] for row in wrong]
                known.wrong += zip(exact_digests(clean[wrong]), wrong_labels, strict=True)

    def note_attacked(self, ledger: Ledger, clean: Tensor, labels: Tensor) -> None:
        """Note that these samples, which are the ledger's latest rows, have been attacked."""
        if not isinstance(ledger.unattacked, _SkippedSamples):
            ledger.unattacked = _SkippedSamples(self._lines)
        candidates = ledger.unattacked
        candidates.lines_before.update(self._recent)
        if ledger.is_new(ledger.rows - len(clean)):
            candidates.attacked = candidates.attacked.plus(_powers_of(clean), labels.tolist())


class _SkippedSamples(Unattacked):
    """Tells one evaluation's ledger which samples the program may have skipped."""

    def __init__(self, lines: dict[Hashable, _ScoringLine]) -> None:
        self.attacked = _Checksum()
        self.lines_before: set[_ScoringLine] = set()
        self._lines = lines

    def skipped(self) -> Skipped:
        lines = list(self._lines.values())
        options: list[_Outcomes] = []
        for line in lines:
            options += line.by_variable.values()
        fitting = [known.wrong for known in options if known.right.matches(self.attacked)]
        if not fitting:  # The attack may have yet to start on the latest batch.
            options = [known for known in options if known.earlier_right.matches(self.attacked)]
            fitting = [known.wrong[: known.earlier_wrong] for known in options]
        return max(fitting, key=len, default=[])

    def sizes(self) -> set[int]:
        # A line has left nothing out if the attack has only its latest batch still to do.
        lines = [line for line in self.lines_before if line.earlier_rows != self.attacked.count]
        sizes = set()
        for line in lines:
            sizes.add(len(line.rows))
            sizes.update(comparison.rows for comparison in line.comparisons)
        return sizes
