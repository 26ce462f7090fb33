"""Keeps what a program has made of an attack's results, and gives the evaluation that accuracy.

A row is one sample in one call of the attack. The program may attack a sample again or skip it,
and the report has one entry for each sample that the program counts.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..indicators import labels
from ..reporting import Indicator
from ..reporting.combine import with_records
from ..reporting.data import Evaluation, Finding, IndicatorResult, Records
from ..reporting.verdicts import SCORED_OTHERWISE, withheld
from .counting import Count, Evidence, Scoring, Skipped, Way, agree, counts_of, programs_count
from .statements import TRANSCRIPT, Moment, Statements

T = TypeVar("T")

_UNCONFIRMED = (
    "we could not confirm how the program scores the attack's results. We saw no comparison of "
    "predictions with labels that settles it, and the program does not print, log or return an "
    "accuracy that we can reproduce"
)
_UNSURE_TARGETS = (
    "the attack seems to aim at the classes that its inputs already have, so either its loss has "
    "the wrong sign, or we have misread its labels"
)
_UNKNOWN_SAMPLES = "the program's accuracy also counts samples that we did not see it attack"
_NO_LABELS = "labels-from-predictions"
_SILENT = Indicator.SILENT_SUCCESS.code
_LOWEST = ("reported", "best_point", "counter_attack", "repaired")
_ZERO_IF_SKIPPED = ("clean", "reported", "best_point", "repaired", "scored", "distance", "attacks")


def scored_otherwise(reason: str) -> Finding:
    return Finding(SCORED_OTHERWISE, reason, "not_checked")


class Unattacked:
    """Says which further samples the program's accuracy may count. This one knows of none."""

    def skipped(self) -> Skipped:
        return []

    def sizes(self) -> set[int]:
        """Return how many samples the program has scored, on each line just before the attack."""
        return set()


class Ledger:
    """Collects the scorings of one evaluation's rows.

    `why_no_accuracy` is set if no accuracy can be given. `why_not_ours` is set if our own scoring
    of the results cannot be given in place of the program's.
    """

    def __init__(self) -> None:
        self.unattacked = Unattacked()
        self.why_no_accuracy: str | None = None
        self.why_not_ours: str | None = None
        self._scorings: dict[Way, Scoring] = {}
        self._withdrawn: set[Way] = set()
        self._latest = Statements(())
        self._first_rows: dict[Hashable, int] = {}
        self._samples: list[int] = []  # This maps each row to the first row of its sample.
        self._places: dict[int, int] | None = None  # The rows are here in the latest evaluation.

    @property
    def rows(self) -> int:
        return len(self._samples)

    def add(self, keys: Iterable[Hashable]) -> range:
        """Add the rows of one call, and return their numbers. `keys` tell the samples apart.

        Data sets hold duplicates, so a call repeats samples only if all of its own are old.
        """
        occurrences: Counter[Hashable] = Counter()
        numbered = []
        for key in keys:
            occurrences[key] += 1
            numbered.append((key, occurrences[key]))
        rows = range(self.rows, self.rows + len(numbered))
        if not all(key in self._first_rows for key in numbered):
            self._first_rows.update(zip(numbered, rows, strict=True))
        self._samples += [self._first_rows[key] for key in numbered]
        return rows

    def samples_of(self, rows: range) -> list[int]:
        """Return a key for the sample of each row."""
        return self._samples[rows.start : rows.stop]

    def is_new(self, row: int) -> bool:
        return self._samples[row] == row

    def note(self, way: Way, rows: Iterable[int], robust: Sequence[bool], at: Moment) -> Scoring:
        """The program has scored these rows."""
        scoring = self._scorings.setdefault(way, Scoring(way, Statements(at.frames)))
        scoring.statements = TRANSCRIPT.since(at.position, scoring.statements.frames & at.frames)
        self._latest = scoring.statements
        scoring.latest = robust
        for row, flag in zip(rows, robust, strict=True):
            if row in scoring.flags:
                scoring.flags[row].append(float(flag))
            else:  # Not even Ctrl-C may leave a row with an empty list.
                scoring.flags[row] = [float(flag)]
        return scoring

    def note_end(self, at: Moment) -> None:
        """The latest call has ended, so the program may state an accuracy from here on."""
        self._latest = TRANSCRIPT.since(at.position, at.frames)

    def withdraw(self, way: Way) -> None:
        """We have seen that the program does not score in this way."""
        self._withdrawn.add(way)

    def count(self, must_be_stated: bool) -> Count | None:
        """Return the program's count, where we have no flags of our own."""
        counts = self._counts(self._standing(), [0] * self.rows, may_skip=True)
        count = programs_count([count for count in counts if count.is_complete])
        return count if count and (count.is_stated or not must_be_stated) else None

    def applied(self, evaluation: Evaluation) -> Evaluation:
        """Turn the evaluation of the rows into that of the samples, as the program counts them."""
        self._places = None
        if not evaluation.records or evaluation.samples != self.rows:
            return evaluation
        if self.why_no_accuracy:
            return without_accuracy(evaluation, self.why_no_accuracy)
        codes = {finding.code for finding in evaluation.findings}
        if evaluation.library == "handwritten" and evaluation.targeted and labels.TARGETS in codes:
            return without_accuracy(evaluation, _UNSURE_TARGETS)
        if "ambiguous" in codes:
            evaluation = _without_better_points(evaluation)
        records: Any = evaluation.records
        flags = records[evaluation.received]
        may_skip = evaluation.random_model or all(records["clean"])
        counts = self._counts(self._standing(), flags, may_skip)
        our_scoring = Scoring(Way(Evidence.OURS), self._latest)
        our_scoring.flags = {row: [flag] for row, flag in enumerate(flags)}
        ours = self._counts([our_scoring], flags, may_skip) if counts else []
        ours_may_be_stated = (
            not evaluation.random_model and not self.why_not_ours and not self._withdrawn
        )
        count = programs_count(counts + ours if ours_may_be_stated else counts)
        if count:
            return self._as_counted(evaluation, count)
        denominators = {len(self._by_sample()), *self.unattacked.sizes()} - {0}
        is_scored_unseen = any(map(self._latest.has_accuracy, denominators))
        is_otherwise = any(scoring.finding for scoring in self._standing())
        if (
            self.why_not_ours
            or is_scored_unseen
            or is_otherwise
            or not _leaves_results_unscored(counts, ours)
        ):
            is_scored = any(count.evidence is not Evidence.PATH for count in counts)
            reason = _UNCONFIRMED if is_scored else self.why_not_ours or _UNCONFIRMED
            return without_accuracy(evaluation, reason)
        if self._attacks_only_survivors_again(flags):
            return self._merged(evaluation, self._by_sample())
        return evaluation

    def renumbered(self, by_row: dict[int, T]) -> dict[int, T]:
        """Key the values by their samples' places in the latest evaluation that was `applied`."""
        if self._places is None:
            return by_row
        return {self._places[row]: value for row, value in by_row.items()}

    def _standing(self) -> list[Scoring]:
        return [scoring for way, scoring in self._scorings.items() if way not in self._withdrawn]

    def _by_sample(self) -> list[list[int]]:
        by_sample: defaultdict[int, list[int]] = defaultdict(list)
        for row, sample in enumerate(self._samples):
            by_sample[sample].append(row)
        return list(by_sample.values())

    def _attacks_only_survivors_again(self, flags: Sequence[float]) -> bool:
        groups = self._by_sample()
        survived = all(flags[row] > 0.5 for rows in groups for row in rows[:-1])
        return len(groups) < self.rows and survived and min(flags) <= 0.5

    def _counts(
        self, scorings: list[Scoring], ours: Sequence[float], may_skip: bool
    ) -> list[Count]:
        if not scorings:
            return []
        groupings = [self._by_sample()]  # Further calls on a sample are restarts,
        if len(groupings[0]) < self.rows and not self._attacks_only_survivors_again(ours):
            groupings.append([[row] for row in range(self.rows)])  # or else repetitions.
        skipped = self.unattacked.skipped()
        counts: list[Count] = []
        for scoring in scorings:
            sizes = self.unattacked.sizes() if may_skip or scoring.finding else None
            counts += counts_of(scoring, ours, groupings, skipped, sizes)
        return counts

    def _as_counted(self, evaluation: Evaluation, count: Count) -> Evaluation:
        if not count.is_checkable:
            finding = count.scoring.finding or scored_otherwise(_UNKNOWN_SAMPLES)
            return with_programs_accuracy(evaluation, finding, count)
        if len(count.groups) < self.rows:
            evaluation = self._merged(evaluation, count.groups)
        records: Any = dict(evaluation.records)
        if not evaluation.random_model:
            records[evaluation.received] = count.robust
            records["best_point"] = list(map(min, records["best_point"], count.robust))
        elif not evaluation.fixed:
            records["scored"] = count.robust
        if count.skipped:
            records = _with_skipped(records, count.skipped)
        if records != evaluation.records:
            evaluation = with_records(evaluation, _with_silent_successes(records))
        search = evaluation.search
        if count.skipped and search:  # The search had only the attacked samples.
            accuracy = search.accuracy * len(count.robust) / count.samples
            evaluation = replace(evaluation, search=replace(search, accuracy=accuracy))
        return replace(evaluation, scored_by="program")

    def _merged(self, evaluation: Evaluation, groups: Sequence[Sequence[int]]) -> Evaluation:
        """Give each sample the record of its most successful row, and its lowest accuracies."""
        self._places = {row: place for place, rows in enumerate(groups) for row in rows}
        records: Any = evaluation.records
        chosen = [min(reversed(rows), key=records["best_point"].__getitem__) for rows in groups]
        merged = {name: [values[row] for row in chosen] for name, values in records.items()}
        for name in records.keys() & _LOWEST:
            values = records[name]
            known = ([values[row] for row in rows if values[row] is not None] for rows in groups)
            merged[name] = [min(shares, default=None) for shares in known]
        merged["attacks"] = list(map(len, groups))

        positions = {row: position for position, row in enumerate(chosen)}

        def moved(items: list[Any]) -> list[Any]:
            return [
                replace(item, sample=positions[item.sample])
                for item in items
                if item.sample in positions
            ]

        curves = moved(evaluation.curves)
        evaluation = replace(evaluation, curves=curves, pictures=moved(evaluation.pictures))
        return with_records(evaluation, _with_silent_successes(merged))


def without_accuracy(evaluation: Evaluation, reason: str) -> Evaluation:
    return with_programs_accuracy(evaluation, scored_otherwise(reason), None)


def with_programs_accuracy(
    evaluation: Evaluation, finding: Finding, count: Count | None, **changes: Any
) -> Evaluation:
    """Keep the indicators, and of the accuracies only the program's, if that is known.

    What we found about the labels goes too, since the program may count others.
    """
    dropped = (labels.MISMATCH, labels.TARGETS, SCORED_OTHERWISE)
    findings = [earlier for earlier in evaluation.findings if earlier.code not in dropped]
    evaluation = replace(evaluation, findings=findings, scored_by=None)
    if count is None:
        if evaluation.library == "handwritten":  # We may have misread its inputs too.
            findings = [earlier for earlier in findings if earlier.code != _NO_LABELS]
            evaluation = replace(evaluation, findings=list(map(_as_inferred, findings)))
        return withheld(evaluation, finding, None, **changes)
    evaluation = replace(evaluation, samples=count.samples, scored_by="program")
    return withheld(evaluation, finding, count.accuracy, **changes)


def _as_inferred(finding: Finding) -> Finding:
    is_about_inputs = finding.code in ("eps-covers-range", "input-out-of-range")
    return replace(finding, effect="not_checked") if is_about_inputs else finding


def _leaves_results_unscored(counts: list[Count], ours: list[Count]) -> bool:
    """Return whether the latest results go unscored, and the program agrees with us on the rest.

    If earlier ones seem unscored, we have more likely missed their scoring.
    """
    for count in counts:
        rows = count.scoring.flags
        has_gaps = len(rows) <= max(rows, default=-1)
        is_scoring = count.evidence is not Evidence.PATH
        if is_scoring and (count.is_complete or has_gaps):
            return False
    return not counts or agree(counts + ours)


def _without_better_points(evaluation: Evaluation) -> Evaluation:
    """With no threat model, a better point that we know may be one that the attack must not use."""
    if evaluation.fixed:
        return evaluation
    records = dict(evaluation.records)
    records.pop("counter_attack", None)
    records.pop(_SILENT, None)
    records["best_point"] = records["reported"]
    unknown = IndicatorResult("not_applicable", reason="the threat model is unknown")
    evaluation = replace(evaluation, indicators=evaluation.indicators | {_SILENT: unknown})
    return with_records(evaluation, records)


def _with_silent_successes(records: Any) -> Records:
    """A success is silent only if the program counts the sample as robust."""
    if _SILENT not in records:
        return records
    pairs = zip(records[_SILENT], records["reported"], strict=True)
    return records | {_SILENT: [is_silent and share > 0.5 for is_silent, share in pairs]}


def _with_skipped(records: Any, skipped: Skipped) -> Records:
    records = {"attacks": [1] * len(records["id"]), **records}
    added: dict[str, Any] = dict.fromkeys(_ZERO_IF_SKIPPED, [0] * len(skipped))
    added["id"] = [digest for digest, _ in skipped]
    added["label"] = [label for _, label in skipped]
    unknown = [None] * len(skipped)
    return {name: values + added.get(name, unknown) for name, values in records.items()}
