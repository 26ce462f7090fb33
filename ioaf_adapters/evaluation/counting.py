"""The ways in which a program may count its results, and which of them it has shown to be its own.

A `Scoring` has a flag for each result. To get an accuracy from it, a program must also decide what
to do with samples that it attacked twice, and with those that it skipped. Each such set of choices
is a `Count`. A count is the program's if we saw its flags and no choice is open, or if the program
states its value.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ..reporting.data import Finding, Scalar
from .statements import Match, Statements

Skipped = list[tuple[str, Scalar]]
"""The digest and the label of each misclassified sample that the program did not attack."""


@dataclass(eq=False)
class Comparison:
    """A line of the program that compares predictions with labels, and all `labels` that it met.

    It `is_combined` if its flags then meet other values, as in `correct & ~rejected`.
    """

    rows: int = 0
    labels: Counter[int] = field(default_factory=Counter)
    is_combined: bool = False


class Evidence(Enum):
    """Where the flags of a scoring come from."""

    OBSERVED = auto()  # We saw the program compare its predictions with the labels.
    RECONSTRUCTED = auto()  # We made them from the program's scores or predictions for the results.
    PATH = auto()  # We made them from the iterates that the program judged during its attack.
    OURS = auto()  # They are from our own pass over the results.


@dataclass(frozen=True)
class Way:
    """What tells one scoring from another. `line` stands for where the program does it."""

    evidence: Evidence
    line: Hashable = None
    top: int = 1  # A sample counts if its label is among so many predictions.
    is_in_attack: bool = False


@dataclass
class Scoring:
    """For each row that was scored in one way, its flags: True where it was robust in a pass.

    `finding` says why our measurements do not describe what it scores, if they do not.
    """

    way: Way
    statements: Statements
    flags: dict[int, list[float]] = field(default_factory=dict)
    labels: Counter[int] = field(default_factory=Counter)
    finding: Finding | None = None
    is_doubted: bool = False
    latest: Sequence[bool] = ()  # These are the flags of the latest batch.

    @property
    def needs_no_confirmation(self) -> bool:
        """This is true if we saw the flags that the program counts, and of no other samples.

        The same line may also score the clean inputs, or the other stages of a sweep.
        """
        if self.way.evidence is not Evidence.OBSERVED or self.is_doubted:
            return False
        line = self.way.line
        if not isinstance(line, Comparison):
            return True
        passes = line.labels.total() / max(1, self.labels.total())
        is_alike = all(
            abs(count - passes * self.labels[label]) < 0.5 for label, count in line.labels.items()
        )
        return is_alike and not line.is_combined


@dataclass(frozen=True)
class Count:
    """`groups` has the rows of each attacked sample, and `robust` that sample's share.

    Its `samples` also include the `skipped` ones, or others of which we know only the number.
    """

    scoring: Scoring
    groups: Sequence[Sequence[int]]
    robust: list[float]
    is_complete: bool  # The scoring has every attacked sample, so that no flag is ours.
    samples: int
    skipped: Skipped
    may_lack_samples: bool  # The program may have skipped samples that we know nothing of.

    @cached_property
    def total(self) -> float:
        return sum(self.robust)

    @property
    def accuracy(self) -> float:
        return self.total / self.samples

    @property
    def evidence(self) -> Evidence:
        return self.scoring.way.evidence

    @property
    def is_checkable(self) -> bool:
        """This is true if our own measurements describe the same samples and the same decision."""
        knows_all = self.samples == len(self.robust) + len(self.skipped)
        return knows_all and self.scoring.finding is None

    @cached_property
    def match(self) -> Match:
        return self.scoring.statements.match(self.total, self.samples)

    @property
    def is_contradicted(self) -> bool:
        """This is true if it may lack samples, and the program states another accuracy."""
        statements = self.scoring.statements
        latest = self.scoring.latest
        if not self.may_lack_samples or not statements.before_next_attack.has_accuracy(
            self.samples
        ):
            return False
        is_of_latest_batch = bool(latest) and statements.may_be(sum(latest), len(latest))
        return not is_of_latest_batch and not statements.may_be(self.total, self.samples)

    @property
    def is_stated(self) -> bool:
        return self.match > Match.COMPLEMENT


def counts_of(
    scoring: Scoring,
    ours: Sequence[float],
    groupings: list[list[list[int]]],
    skipped: Skipped,
    sizes: set[int] | None,
) -> Iterator[Count]:
    """Yield each count that the scoring allows. `ours` has our flags, for the rows that it lacks.

    A sample with several rows counts with its worst. Several passes over one row count with their
    mean, or with their worst. The program may divide by any of the `sizes`, which are None if it
    has surely skipped nothing.
    """
    means = {row: sum(flags) / len(flags) for row, flags in scoring.flags.items()}
    worsts = {row: min(flags) for row, flags in scoring.flags.items()}
    for shares in [means] if means == worsts else [means, worsts]:
        for groups in groupings:
            scored = [[shares[row] for row in rows if row in shares] for rows in groups]
            robust = [
                min(flags or [ours[row] for row in rows])
                for flags, rows in zip(scored, groups, strict=True)
            ]
            denominators: dict[int, Skipped] = {len(robust) + len(skipped): skipped}
            for size in [len(robust), *sorted(size for size in sizes or () if size > len(robust))]:
                denominators.setdefault(size, [])
            for samples, left_out in denominators.items():
                count = Count(
                    scoring, groups, robust, all(scored), samples, left_out, sizes is not None
                )
                # Our flags can fill its gaps only where they describe the same decision.
                if count.is_complete or count.is_checkable:
                    yield count


def programs_count(counts: list[Count]) -> Count | None:
    """Return the count that the program makes, or None if that cannot be confirmed."""
    observed = [
        count for count in counts if count.evidence is Evidence.OBSERVED and count.is_complete
    ]
    # Of top-1 and top-5, say, the one that we can check is the evaluation's.
    candidates = [count for count in observed if count.scoring.finding is None] or observed
    if not candidates:
        return _stated(counts)
    # An attack that judges its own points may keep its worst iterate.
    if all(count.scoring.way.is_in_attack for count in candidates):
        candidates += [count for count in counts if count.evidence is Evidence.PATH]
    sure = (count for count in candidates if count.scoring.needs_no_confirmation)
    # A returned number may equal an attack's tally by chance, and so yields to a stated count.
    is_tally = not any(isinstance(count.scoring.way.line, Comparison) for count in observed)
    stated = [count for count in counts if is_tally and count.match is Match.ACCURACY]
    if agree(candidates + stated) and any(not count.is_contradicted for count in sure):
        return candidates[0]
    return _stated(candidates) or _stated(counts)


def agree(counts: Sequence[Count]) -> bool:
    return len({(count.total, count.samples) for count in counts}) == 1


def _stated(counts: list[Count]) -> Count | None:
    """Return the one count whose value the program has stated, if there is just one."""
    confirmed = [count for count in counts if count.is_stated]
    if not confirmed:
        return None
    if any(count.match is Match.ACCURACY for count in confirmed):
        confirmed = [count for count in confirmed if count.match is not Match.FIRST_COMPLEMENT]
    best = max(confirmed, key=lambda count: (count.is_checkable, count.match, count.is_complete))
    # It may state the share of the attacked samples as well as that of all.
    counts = [
        count for count in counts if count.total != best.total or count.samples >= best.samples
    ]
    # A bare number may as well be the error rate of another count.
    rivals = [count for count in counts if count.match in (best.match, Match.COMPLEMENT)]
    rivals = [count for count in rivals if count.scoring.way.top == best.scoring.way.top]
    if best.is_checkable:
        rivals = [count for count in rivals if count.is_checkable]
    return best if all(count.accuracy == best.accuracy for count in rivals) else None
