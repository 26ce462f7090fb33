"""Counts a hand-written attack's samples as its program does.

A row is one sample in one call. The program may attack a sample again, skip it, or pick among its
results, and the report has one entry for each sample.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..reporting import Indicator
from ..reporting.combine import with_records
from ..reporting.data import Evaluation, Finding, Records
from ..reporting.verdicts import SCORED_OTHERWISE, withheld

T = TypeVar("T")
Skipped = list[tuple[str, int]]  # the digest and the label of each

_LOWEST = ("reported", "best_point", "counter_attack", "repaired")
_ZERO_IF_SKIPPED = ("clean", "reported", "best_point", "repaired", "scored", "distance", "attacks")


class _Scoring(NamedTuple):
    """What one place in the program made of a row, on one pass or more."""

    order: int
    place: Hashable
    robust: int
    passes: int


class Ledger:
    """`doubt` says why the program's own accuracy cannot be told, if it cannot."""

    def __init__(self) -> None:
        self.skipped: Callable[[], Skipped] = list
        self.skips = True  # until the program attacks a misclassified sample
        self.doubt: str | None = None
        self.unscored: dict[range, str] = {}  # doubts that end when these rows are scored
        self._first: dict[Hashable, int] = {}
        self._samples: list[int] = []  # for each row, the first row of its sample
        self._batch: set[int] = set()  # the samples of the latest call that brought new ones
        self._is_consecutive = True  # whether each call on old samples came right after theirs
        self._has_repeats = self._is_merged = False
        self._scorings: dict[int, _Scoring] = {}
        self._order = 0

    def add(self, columns: Records, rows: range) -> None:
        """Equal inputs are one sample only where a call has nothing but old ones."""
        met: Counter[Hashable] = Counter()
        keys = []
        for row in rows:
            met[key := (columns["id"][row], columns["label"][row])] += 1
            keys.append((key, met[key]))
        if all(key in self._first for key in keys):
            samples = [self._first[key] for key in keys]
            self._has_repeats = True
            self._is_consecutive &= self._batch.issuperset(samples)
        else:
            self._first.update(zip(keys, samples := list(rows), strict=True))
            self._batch = set(rows)
        self._samples += samples

    def is_new(self, row: int) -> bool:
        return self._samples[row] == row

    def note_scored(self, rows: Iterable[int], robust: Iterable[bool], place: Hashable) -> None:
        self._order += 1
        for row, flag in zip(rows, robust, strict=True):
            known = self._scorings.get(row)
            before = known[2:] if known and known.place == place else (0, 0)
            self._scorings[row] = _Scoring(self._order, place, before[0] + flag, before[1] + 1)

    def renumbered(self, by_row: dict[int, T]) -> dict[int, T]:
        """By the samples' places in the latest evaluation that it was `applied` to."""
        if not self._is_merged:
            return by_row
        places = {first: place for place, first in enumerate(dict.fromkeys(self._samples))}
        return {places[self._samples[row]]: value for row, value in by_row.items()}

    def applied(self, evaluation: Evaluation) -> Evaluation:
        """From the evaluation of the rows to that of the samples."""
        records: Any = dict(evaluation.records)
        if not records:
            return evaluation
        column = "scored" if evaluation.random_model else "reported"
        if self._scorings and not evaluation.fixed:
            records[column] = list(records["reported"])
            for row, (_, _, robust, passes) in self._scorings.items():
                records[column][row] = robust / passes
            if column == "reported":
                records["best_point"] = list(map(min, records["best_point"], records[column]))
        self._is_merged = self._has_repeats and self._are_restarts(records, evaluation)
        if self._is_merged:
            records, evaluation = self._merged(records, column), self._relabelled(evaluation)
        if skipped := self.skipped():
            records = _with_skipped(records, skipped)
        if records != evaluation.records:
            evaluation = with_records(evaluation, records)
        if skipped and (found := evaluation.search):  # which had only the attacked samples
            share = 1 - len(skipped) / evaluation.samples
            evaluation = replace(evaluation, search=replace(found, accuracy=found.accuracy * share))
        open_doubts = (
            it for rows, it in self.unscored.items() if self._scorings.keys().isdisjoint(rows)
        )
        if doubt := self.doubt or next(open_doubts, None):
            return withheld(evaluation, Finding(SCORED_OTHERWISE, doubt, "not_checked"), None)
        return evaluation

    def _are_restarts(self, records: Any, evaluation: Evaluation) -> bool:
        """They are if only survivors come back, or if each batch is seen out before the next."""
        if self._is_consecutive and self._scorings:
            return True
        shares, broken = records.get("scored") or records[evaluation.received], set[int]()
        for sample, share in zip(self._samples, shares, strict=True):
            if sample in broken:
                return False
            broken.update([sample] * (share <= 0.5))
        return bool(broken or self._scorings)

    def _merged(self, records: Any, column: str) -> Records:
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for row, sample in enumerate(self._samples):
            groups[sample].append(row)
        best = records["best_point"]
        chosen = [min(reversed(rows), key=best.__getitem__) for rows in groups.values()]
        merged = {name: [values[row] for row in chosen] for name, values in records.items()}
        for name in filter(records.__contains__, {*_LOWEST, column}):
            picked = map(self._last_scored, groups.values()) if name == column else groups.values()
            found = ([records[name][row] for row in rows] for rows in picked)
            merged[name] = [
                min((it for it in its if it is not None), default=None) for its in found
            ]
        silent = Indicator.SILENT_SUCCESS.code
        pairs = zip(merged[silent], merged["reported"], strict=True)
        merged[silent] = [flag and share > 0.5 for flag, share in pairs]
        return merged | {"attacks": list(map(len, groups.values()))}

    def _last_scored(self, rows: list[int]) -> list[int]:
        """Those of a sample's rows that count: all, unless the program has picked among them."""
        scorings = {row: self._scorings[row] for row in rows if row in self._scorings}
        place = max(scorings.values(), key=lambda each: each.order).place if scorings else None
        return [row for row, each in scorings.items() if each.place == place] or rows

    def _relabelled(self, evaluation: Evaluation) -> Evaluation:
        def moved(items: list[Any]) -> list[Any]:
            by_place = self.renumbered({each.sample: each for each in items})
            return [replace(each, sample=place) for place, each in by_place.items()]

        curves, pictures = moved(evaluation.curves), moved(evaluation.pictures)
        return replace(evaluation, curves=curves, pictures=pictures)


def _with_skipped(records: Any, skipped: Skipped) -> Records:
    records = {"attacks": [1] * len(records["id"]), **records}
    added: dict[str, Any] = dict.fromkeys(_ZERO_IF_SKIPPED, [0] * len(skipped))
    added["id"], added["label"] = map(list, zip(*skipped, strict=True))
    return {name: its + added.get(name, [None] * len(skipped)) for name, its in records.items()}
