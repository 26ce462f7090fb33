"""Keeps what a program has made of an attack's results, and gives the evaluation that accuracy.

Under `ioaf run`, and for a hand-written attack, the reported accuracy is the program's own. Each
such evaluation has a `Ledger`, into which `handwritten/scoring.py` writes the flags that the
program computes. When a report is made, `Ledger.applied` finds out how the program counts those
flags (see `counting.py`). It then gives the evaluation that accuracy, or withholds all accuracies.

A row is one sample in one call of the attack. The program may attack a sample again or skip it,
and the report has one record for each sample that the program counts.

A signal handler's exception may arrive between any two statements here. The ledger must then be
incomplete rather than wrong, which `tests/patching/test_interruptions.py` checks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeVar

from ..indicators import labels
from ..reporting import Indicator, lucky_draws
from ..reporting.chance import variance_column
from ..reporting.combine import with_records
from ..reporting.comparisons import lowest_beyond_chance
from ..reporting.data import Curve, Evaluation, Finding, IndicatorResult, Picture, Records
from ..reporting.same_samples import with_occurrences
from ..reporting.verdicts import SCORED_OTHERWISE, with_findings, withheld
from .counting import (
    CandidateCount,
    Comparison,
    FlagSource,
    RowsBySample,
    Scoring,
    ScoringMethod,
    Skipped,
    agree,
    are_unrelated,
    counts_of,
    programs_count,
    takes_worst_draw,
)
from .statements import TRANSCRIPT, Moment, Statements

Illustration = TypeVar("Illustration", Curve, Picture)

_UNCONFIRMED = (
    "we could not confirm how the program scores the attack's results. We saw no comparison of "
    "predictions with labels that settles it, and the program does not print, log or return an "
    "accuracy that we can reproduce"
)
_UNSURE_TARGETS = (
    "the attack seems to aim at the classes that its inputs already have, so either its loss has "
    "the wrong sign, or we have misread its labels"
)
_NOT_AGAINST_TARGETS = (
    "the attack is targeted, so we check the share of its results that are not in the target "
    "class. The program compares its predictions with other labels, such as the true ones, and we "
    "could not confirm that it computes that share. Have it print the success rate on the targets"
)
_UNKNOWN_SAMPLES = "the program's accuracy also counts samples that we did not see it attack"
_OTHER_ACCURACY = (
    "the program prints another accuracy than we find for the attack's results, and we cannot see "
    "how it scores them in this framework. The figures here are not the program's. If it scores "
    "other points or another model, give those to ioaf.check_examples"
)

_LABELS_FROM_PREDICTIONS = "labels-from-predictions"
_FINDINGS_ABOUT_INPUTS = ("eps-covers-range", "input-out-of-range")
_SILENT_SUCCESS = Indicator.SILENT_SUCCESS.code

# In these columns, a sample that was attacked several times gets its lowest value.
_ACCURACY_COLUMNS = ("reported", "best_point", "counter_attack", "repaired")
# In these columns, a skipped sample has zero. In all others it has None.
_MEANS = ("clean", "reported", "best_point", "repaired")
_ZERO_IF_SKIPPED = (
    *_MEANS,
    *map(variance_column, [*_MEANS, lucky_draws.SINGLE_PASS]),
    "scored",
    lucky_draws.SCORED_AFTER_FIX,
    "distance",
    "attacks",
)


def scored_otherwise(reason: str) -> Finding:
    """Return the finding that our measurements do not describe the program's accuracy."""
    return Finding(SCORED_OTHERWISE, reason, "not_checked")


class Unattacked:
    """Says which samples the program's accuracy may count, besides those that it attacked.

    This class knows of none. `handwritten/skipped.py` has a subclass that looks for them.
    """

    def skipped(self) -> Skipped:
        """Return the samples that the program found misclassified, and so did not attack."""
        return []

    def sizes(self) -> set[int]:
        """Return how many samples the program has scored, on each line just before the attack."""
        return set()


class Ledger:
    """Collects the scorings of one evaluation's rows."""

    def __init__(self) -> None:
        self.unattacked = Unattacked()
        # This is set if no accuracy can be given at all.
        self.why_no_accuracy: str | None = None
        # This is set if our own scoring of the results cannot stand in for the program's.
        self.why_not_ours: str | None = None
        self._scorings: dict[ScoringMethod, Scoring] = {}
        self._withdrawn: set[ScoringMethod] = set()
        self._has_met_other_than_targets = False
        self._is_unobserved = False
        self._latest_statements = Statements(frames=())
        self._latest_rows = range(0)
        self._first_row_of_key: dict[Hashable, int] = {}
        self._first_rows: list[int] = []  # This maps each row to the first row of its sample.

    @property
    def rows(self) -> int:
        """Return the number of rows so far."""
        return len(self._first_rows)

    def add(self, keys: Iterable[Hashable]) -> range:
        """Add the rows of one call, and return their numbers. `keys` tell the samples apart.

        Data sets hold duplicates, so a call repeats samples only if all of its samples are old.
        """
        numbered_keys = with_occurrences(keys)
        rows = range(self.rows, self.rows + len(numbered_keys))
        is_repeat = all(key in self._first_row_of_key for key in numbered_keys)
        if not is_repeat:
            self._first_row_of_key.update(zip(numbered_keys, rows, strict=True))
        self._first_rows += [self._first_row_of_key[key] for key in numbered_keys]
        self._latest_rows = rows
        return rows

    def samples_of(self, rows: range) -> list[int]:
        """Return a key for the sample of each row."""
        return self._first_rows[rows.start : rows.stop]

    def is_new(self, row: int) -> bool:
        """Return whether this row is the first attack on its sample."""
        return self._first_rows[row] == row

    def note(
        self, way: ScoringMethod, rows: Iterable[int], robust: Sequence[bool], at: Moment
    ) -> Scoring:
        """Note that the program has scored these rows in this way, and return that scoring."""
        scoring = self._scorings.setdefault(way, Scoring(way, Statements(at.frames)))
        running_throughout = scoring.statements.frames & at.frames
        scoring.statements = TRANSCRIPT.since(at.position, running_throughout)
        self._latest_statements = scoring.statements
        scoring.latest = robust
        for row, flag in zip(rows, robust, strict=True):
            if row in scoring.flags:
                scoring.flags[row].append(float(flag))
            else:  # Not even Ctrl-C may leave a row with an empty list.
                scoring.flags[row] = [float(flag)]
        return scoring

    def note_other_than_targets(self, line: Comparison, labels: Iterable[int]) -> None:
        """Note that the line has compared a targeted attack's results with these other labels.

        That gives no flags, since an accuracy on the true labels is not the share of the results
        outside the target class.
        """
        self._has_met_other_than_targets = True
        line.other_than_targets.update(labels)

    def note_end(self, at: Moment) -> None:
        """Note that the latest call has ended, so that the program may now state an accuracy."""
        self._latest_statements = TRANSCRIPT.since(at.position, at.frames)

    def note_unobserved(self, at: Moment) -> None:
        """Note the end of a call whose scoring we cannot see, but for what the program prints."""
        self.note_end(at)
        self._is_unobserved = True

    def withdraw(self, way: ScoringMethod) -> None:
        """Note that the program has turned out not to score in this way."""
        self._withdrawn.add(way)

    def count(self, must_be_stated: bool) -> CandidateCount | None:
        """Return the program's count, for an evaluation in which we have no flags of our own."""
        counts = self._counts(self._valid_scorings(), [0] * self.rows, may_skip=True)
        count = programs_count([count for count in counts if count.is_complete])
        if count is None or (must_be_stated and not count.is_stated):
            return None
        return count

    def applied(self, evaluation: Evaluation) -> Evaluation:
        """Turn the evaluation of the rows into that of the samples, as the program counts them."""
        if not evaluation.records or evaluation.samples != self.rows:
            return evaluation
        if self.why_no_accuracy:
            return _without_accuracy(evaluation, self.why_no_accuracy)
        codes = {finding.code for finding in evaluation.findings}
        if evaluation.library == "handwritten" and evaluation.targeted and labels.TARGETS in codes:
            return _without_accuracy(evaluation, _UNSURE_TARGETS)
        if "ambiguous" in codes:
            evaluation = _without_better_points(evaluation)

        records: Any = evaluation.records
        our_flags = records[evaluation.received]
        # A program that skips misclassified samples has attacked none of them, unless by chance.
        may_skip = evaluation.random_model or all(records["clean"])
        counts = self._counts(self._valid_scorings(), our_flags, may_skip=may_skip)
        our_counts = []
        if counts or self._is_unobserved:
            our_counts = self._counts([self._our_scoring(our_flags)], our_flags, may_skip=may_skip)

        if evaluation.random_model or self.why_not_ours or self._withdrawn:
            count = programs_count(counts)
        else:  # The program may also state the accuracy that our own flags give.
            count = programs_count(counts + our_counts)
        if count and evaluation.targeted and count.has_unattacked:
            # The count takes a skipped sample for broken, but that need not be in its target class.
            return _without_accuracy(evaluation, _UNKNOWN_SAMPLES)
        if count:
            return self._as_counted(evaluation, count, counts)

        if counts or self.why_not_ours or not self._is_unobserved:
            reason = self._why_ours_cannot_stand_in(counts, our_counts)
            if reason:
                return _without_accuracy(evaluation, reason)
        elif self._states_other_accuracy(evaluation, our_counts):
            findings = [
                *evaluation.findings,
                Finding("not-measured", _OTHER_ACCURACY, "not_checked"),
            ]
            evaluation = with_findings(evaluation, findings, reason=_OTHER_ACCURACY)
        if self._attacks_only_survivors_again(our_flags):
            return self._with_rows_merged(evaluation, self._rows_by_sample())
        if not counts and lucky_draws.CODE in codes and not evaluation.fixed:
            return _as_flagged_by_library(evaluation)
        return evaluation

    def _valid_scorings(self) -> list[Scoring]:
        """Return the scorings that are not withdrawn, and mostly use the attack's labels.

        With small batches, only all of them together show that a line uses other classes.
        """
        return [
            scoring
            for way, scoring in self._scorings.items()
            if way not in self._withdrawn
            and not are_unrelated(scoring.differing_labels, scoring.labels.total())
        ]

    def _our_scoring(self, our_flags: Sequence[float]) -> Scoring:
        flags = {row: [flag] for row, flag in enumerate(our_flags)}
        return Scoring(ScoringMethod(FlagSource.OURS), self._latest_statements, flags)

    def _rows_by_sample(self) -> list[list[int]]:
        rows_by_first_row: defaultdict[int, list[int]] = defaultdict(list)
        for row, first_row in enumerate(self._first_rows):
            rows_by_first_row[first_row].append(row)
        return list(rows_by_first_row.values())

    def _attacks_only_survivors_again(self, our_flags: Sequence[float]) -> bool:
        """Return whether samples were attacked again, but never once they had been broken."""
        rows_by_sample = self._rows_by_sample()
        if len(rows_by_sample) == self.rows:
            return False
        earlier_rows = [row for rows in rows_by_sample for row in rows[:-1]]
        all_survived = all(our_flags[row] > 0.5 for row in earlier_rows)
        return all_survived and min(our_flags) <= 0.5

    def _counts(
        self, scorings: list[Scoring], our_flags: Sequence[float], *, may_skip: bool
    ) -> list[CandidateCount]:
        """Return every count that these scorings allow."""
        if not scorings:
            return []
        # Further calls on a sample are either restarts, or repetitions that each count anew.
        as_restarts = self._rows_by_sample()
        groupings = [as_restarts]
        if len(as_restarts) < self.rows and not self._attacks_only_survivors_again(our_flags):
            as_repetitions = [[row] for row in range(self.rows)]
            groupings.append(as_repetitions)

        skipped = self.unattacked.skipped()
        counts: list[CandidateCount] = []
        for scoring in scorings:
            set_sizes = None
            if may_skip or scoring.finding:
                set_sizes = self.unattacked.sizes()
            counts += counts_of(scoring, our_flags, groupings, skipped, set_sizes)
        return counts

    def _why_ours_cannot_stand_in(
        self, counts: list[CandidateCount], our_counts: list[CandidateCount]
    ) -> str | None:
        """Say why our own scoring cannot be shown, now that no count is confirmed.

        It can be shown only if the program seems to have no accuracy of its own.
        """
        if self._has_met_other_than_targets:
            return _NOT_AGAINST_TARGETS
        denominators = {len(self._rows_by_sample()), *self.unattacked.sizes()} - {0}
        states_an_accuracy = any(map(self._latest_statements.has_accuracy, denominators))
        scores_something_else = any(scoring.finding for scoring in self._valid_scorings())
        may_have_accuracy = self.why_not_ours or states_an_accuracy or scores_something_else
        if not may_have_accuracy and _leaves_results_unscored(counts, our_counts):
            return None
        has_scored_results = any(count.evidence is not FlagSource.PATH for count in counts)
        if self.why_not_ours and not has_scored_results:
            return self.why_not_ours
        return _UNCONFIRMED

    def _states_other_accuracy(
        self, evaluation: Evaluation, our_counts: list[CandidateCount]
    ) -> bool:
        """Return whether the program prints an accuracy, and none that our figures explain.

        It may count only the samples that were correct, or those of its latest call. A single pass
        of a random model may give any figure.
        """
        statements = self._latest_statements
        if evaluation.random_model or not statements.before_next_attack.has_accuracy(self.rows):
            return False
        records: Any = evaluation.records
        flags = records[evaluation.received]
        of_correct = list(compress(flags, records["clean"]))
        of_latest_call = flags[self._latest_rows.start :]
        shares = [(count.total, count.samples) for count in our_counts]
        shares += [(sum(part), len(part)) for part in (of_correct, of_latest_call) if part]
        return not any(statements.may_be(*share) for share in shares)

    def _as_counted(
        self, evaluation: Evaluation, count: CandidateCount, counts: list[CandidateCount]
    ) -> Evaluation:
        """Give the evaluation the samples and the flags of the program's count among `counts`."""
        if not count.is_checkable:
            finding = count.scoring.finding or scored_otherwise(_UNKNOWN_SAMPLES)
            return with_programs_accuracy(evaluation, finding, count)
        if len(count.rows_by_sample) < self.rows:
            evaluation = self._with_rows_merged(evaluation, count.rows_by_sample)

        records: Any = dict(evaluation.records)
        if not evaluation.random_model:
            records[evaluation.received] = count.robust
            records["best_point"] = list(map(min, records["best_point"], count.robust))
        elif evaluation.fixed:
            records[lucky_draws.SCORED_AFTER_FIX] = count.robust
        else:
            records["scored"] = count.robust
        if count.skipped:
            records = _with_skipped(records, count.skipped)
        if evaluation.random_model:
            records[lucky_draws.WORST_OF_DRAWS] = [takes_worst_draw(count, counts)] * count.samples
        if records != evaluation.records:
            evaluation = with_records(evaluation, _with_silent_successes(records))

        search = evaluation.search
        if count.skipped and search:  # The search had only the attacked samples.
            accuracy = search.accuracy * len(count.robust) / count.samples
            evaluation = replace(evaluation, search=replace(search, accuracy=accuracy))
        return replace(evaluation, scored_by="program")

    def _with_rows_merged(self, evaluation: Evaluation, rows_by_sample: RowsBySample) -> Evaluation:
        """Give each sample the record of its most successful row, and its lowest accuracies."""
        records: Any = evaluation.records
        # The lowest of several noisy shares is too low, so other draws choose on a random model.
        shares = records["trial" if evaluation.random_model else "best_point"]
        # Of rows that are equally successful, the latest is chosen.
        chosen_rows = [min(reversed(rows), key=shares.__getitem__) for rows in rows_by_sample]

        merged = {}
        for column, values in records.items():
            merged[column] = [values[row] for row in chosen_rows]
            if column in _ACCURACY_COLUMNS:
                lowest = [_lowest_known(values, rows) for rows in rows_by_sample]
                if evaluation.random_model:
                    lowest = list(map(_if_beyond_chance, lowest, merged[column]))
                merged[column] = lowest
        merged["attacks"] = [len(rows) for rows in rows_by_sample]

        sample_of_row = {row: sample for sample, row in enumerate(chosen_rows)}
        evaluation = replace(
            evaluation,
            curves=_of_chosen_rows(evaluation.curves, sample_of_row),
            pictures=_of_chosen_rows(evaluation.pictures, sample_of_row),
        )
        return with_records(evaluation, _with_silent_successes(merged))


def with_programs_accuracy(
    evaluation: Evaluation, finding: Finding, count: CandidateCount | None, **changes: Any
) -> Evaluation:
    """Keep the indicators, and of the accuracies only the program's `count`, if that is known.

    The `finding` says why ours are withheld. What we found about the labels is dropped too, since
    the program may count other labels. `changes` are further fields to set.
    """
    dropped_codes = (labels.MISMATCH, labels.TARGETS, SCORED_OTHERWISE)
    findings = [earlier for earlier in evaluation.findings if earlier.code not in dropped_codes]
    if count:
        evaluation = replace(
            evaluation, findings=findings, samples=count.samples, scored_by="program"
        )
        return withheld(evaluation, finding, count.accuracy, **changes)
    if evaluation.library == "handwritten":
        findings = _doubting_the_inputs(findings)
    evaluation = replace(evaluation, findings=findings, scored_by=None)
    return withheld(evaluation, finding, None, **changes)


def _as_flagged_by_library(evaluation: Evaluation) -> Evaluation:
    """Report the accuracy of the library's own flags. The program has computed no other."""
    records = dict(evaluation.records)
    records["scored"] = records[lucky_draws.LIBRARY_FLAGS]
    takes_worst = lucky_draws.library_takes_worst(evaluation)
    records[lucky_draws.WORST_OF_DRAWS] = [takes_worst] * evaluation.samples
    return with_records(replace(evaluation, scored_by="library"), records)


def _without_accuracy(evaluation: Evaluation, reason: str) -> Evaluation:
    return with_programs_accuracy(evaluation, scored_otherwise(reason), count=None)


def _doubting_the_inputs(findings: list[Finding]) -> list[Finding]:
    """Weaken the findings that are false if we have misread a hand-written attack's inputs."""
    weakened = []
    for finding in findings:
        if finding.code in _FINDINGS_ABOUT_INPUTS:
            weakened.append(replace(finding, effect="not_checked"))
        elif finding.code != _LABELS_FROM_PREDICTIONS:
            weakened.append(finding)
    return weakened


def _leaves_results_unscored(
    counts: list[CandidateCount], our_counts: list[CandidateCount]
) -> bool:
    """Return whether the latest results go unscored, and the program agrees with us on the rest.

    If earlier results seem unscored, we have more likely missed their scoring.
    """
    for count in counts:
        scored_rows = count.scoring.flags
        has_gaps = len(scored_rows) <= max(scored_rows, default=-1)
        is_of_results = count.evidence is not FlagSource.PATH
        if is_of_results and (count.is_complete or has_gaps):
            return False
    return not counts or agree(counts + our_counts)


def _without_better_points(evaluation: Evaluation) -> Evaluation:
    """Drop what rests on our better points. With no threat model, they may not be allowed."""
    if evaluation.fixed:
        return evaluation
    records = dict(evaluation.records)
    records.pop("counter_attack", None)
    records.pop(_SILENT_SUCCESS, None)
    records["best_point"] = records["reported"]
    unknown = IndicatorResult("not_applicable", reason="the threat model is unknown")
    indicators = evaluation.indicators | {_SILENT_SUCCESS: unknown}
    return with_records(replace(evaluation, indicators=indicators), records)


def _lowest_known(values: Sequence[float | None], rows: Sequence[int]) -> float | None:
    of_rows = [values[row] for row in rows]
    return min((value for value in of_rows if value is not None), default=None)


def _if_beyond_chance(lowest: float | None, of_chosen_row: float | None) -> float | None:
    if lowest is None or of_chosen_row is None:
        return of_chosen_row
    return lowest_beyond_chance(lowest, of_chosen_row)


def _of_chosen_rows(
    illustrations: list[Illustration], sample_of_row: dict[int, int]
) -> list[Illustration]:
    """Return the curves or pictures of the chosen rows, with the numbers of their samples."""
    return [
        replace(illustration, sample=sample_of_row[illustration.sample])
        for illustration in illustrations
        if illustration.sample in sample_of_row
    ]


def _with_silent_successes(records: Any) -> Records:
    """Keep a silent success only where the program counts the sample as robust."""
    if _SILENT_SUCCESS not in records:
        return records
    pairs = zip(records[_SILENT_SUCCESS], records["reported"], strict=True)
    flags = [is_silent and reported > 0.5 for is_silent, reported in pairs]
    return records | {_SILENT_SUCCESS: flags}


def _with_skipped(records: Any, skipped: Skipped) -> Records:
    """Append a record for each skipped sample."""
    records = {"attacks": [1] * len(records["id"]), **records}
    added: dict[str, Any] = dict.fromkeys(_ZERO_IF_SKIPPED, [0] * len(skipped))
    added["id"] = [digest for digest, _ in skipped]
    added["label"] = [label for _, label in skipped]
    unknown = [None] * len(skipped)
    return {column: values + added.get(column, unknown) for column, values in records.items()}
