"""What changed between two reports, and whether that is beyond noise."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import names, wording
from .data import Evaluation
from .proofs import split_by_model
from .same_samples import with_shared_ids
from .table import BEST_FIRST

LEVEL = 0.05  # for all of a comparison's tests together (Holm, 1979)
_Key = Callable[[Evaluation], Hashable]


@dataclass(frozen=True)
class Shift:
    """One accuracy in both reports, over the `shared` samples if there are any.

    `fell` and `rose` are the places in the new evaluation of those that changed sides.
    """

    old: float
    new: float
    p: float
    shared: int = 0
    fell: list[int] = field(default_factory=list)
    rose: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    """One of `old` and `new` is None where an evaluation has no counterpart."""

    old: Evaluation | None
    new: Evaluation | None
    shift: Shift | None = None
    is_same_model: bool = False
    is_beyond_noise: bool = False

    @property
    def regressions(self) -> Iterator[str]:
        """A weaker attack on the same model, a less robust model, or less that is known."""
        old, new, shift = self.old, self.new, self.shift
        if old is None or wording.is_aside(old):
            return
        if new is None:
            yield "it is missing from the new report"
            return
        if BEST_FIRST.index(new.verdict) > BEST_FIRST.index(old.verdict):
            yield "its verdict got worse"
        if shift is None and old.received_accuracy is not None:
            yield "its accuracy is no longer measured"
        if shift and self.is_beyond_noise and self.is_same_model == (shift.new > shift.old):
            yield "the attack got weaker" if self.is_same_model else "the model got less robust"


def between(old: Sequence[Evaluation], new: Sequence[Evaluation]) -> list[Change]:
    """In the order of the new report, and then what is missing from it."""
    every = with_shared_ids([*old, *new])
    old, new = every[: len(old)], every[len(old) :]
    partners = _paired(old, new)
    shifts = {it: _shift(old[its], new[it]) for it, its in partners.items()}
    significant = _holm({number: shift.p for number, shift in shifts.items() if shift})
    found = []
    for number, each in enumerate(new):
        if number not in partners:
            found.append(Change(None, each))
            continue
        before = old[partners[number]]
        is_same = bool(each.model) and each.model == before.model
        is_same = is_same and len(split_by_model([before, each])) == 1
        found.append(Change(before, each, shifts[number], is_same, number in significant))
    missing = sorted(set(range(len(old))) - set(partners.values()))
    return found + [Change(old[number], None) for number in missing]


def _paired(old: Sequence[Evaluation], new: Sequence[Evaluation]) -> dict[int, int]:
    """From places in the new report to those in the old. Lines and versions may have changed."""
    models: list[_Key] = [
        lambda it: (it.given_name, it.model),
        lambda it: it.given_name or it.model or id(it),
        lambda it: it.model or id(it),
        lambda it: it.given_name or it.model_class,
    ]
    attacks: list[_Key] = [
        lambda it: (it.library, it.attack, frozenset(it.settings.items())),
        names.attack,
        lambda it: (it.library, it.attack),
    ]
    partners: dict[int, int] = {}

    def pair(model: _Key, attack: _Key, only_unique: bool = False) -> None:
        sides: defaultdict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (report, taken) in enumerate(
            ((new, set(partners)), (old, set(partners.values())))
        ):
            for number, each in enumerate(report):
                if number not in taken:
                    key = names.threat(each), each.epoch, model(each), attack(each)
                    sides[key][side].append(number)
        for later, earlier in sides.values():
            if not only_unique or len(later) == len(earlier) == 1:
                partners.update(zip(later, earlier, strict=False))

    for model in models:
        for attack in attacks:
            pair(model, attack)
    pair(models[2], lambda it: it.is_ours, only_unique=True)  # another attack took its place
    for attack in attacks:  # or another model did
        pair(lambda it: None, attack, only_unique=True)
    return partners


def _shift(old: Evaluation, new: Evaluation) -> Shift | None:
    before, after = old.received_accuracy, new.received_accuracy
    if before is None or after is None:
        return None
    if not (pairs := list(_shared(old, new))):
        return Shift(before, after, _unpaired(before, old.samples, after, new.samples))
    rows, earlier, later = zip(*pairs, strict=True)
    changes = [now - then for then, now in zip(earlier, later, strict=True)]
    fell = [row for row, then, now in pairs if then > 0.5 >= now]
    rose = [row for row, then, now in pairs if now > 0.5 >= then]
    by_sample: defaultdict[Hashable, list[float]] = defaultdict(list)
    keys = new.sample_keys
    for row, change in zip(rows, changes, strict=True):  # repeats are no further evidence
        by_sample[keys[row]].append(change)
    p = _paired_test([sum(each) / len(each) for each in by_sample.values()])
    return Shift(sum(earlier) / len(rows), sum(later) / len(rows), p, len(rows), fell, rose)


def _shared(old: Evaluation, new: Evaluation) -> Iterator[tuple[int, float, float]]:
    """Each common sample's place in the new one, and whether it was robust before and is now."""
    if old.sample_records and new.sample_records:
        before: Any = old.sample_records[old.received]
        after: Any = new.sample_records[new.received]
        waiting: defaultdict[Hashable, deque[float]] = defaultdict(deque)
        for sample, share in zip(old.sample_keys, before, strict=True):
            waiting[sample].append(share)
        for row, sample in enumerate(new.sample_keys):
            if waiting[sample]:
                yield row, waiting[sample].popleft(), after[row]


def _two_sided(deviations: float) -> float:
    return math.erfc(abs(deviations) / math.sqrt(2))


def _paired_test(changes: list[float]) -> float:
    """McNemar's exact test. For shares of draws, the normal form of the test by sign flips."""
    moved = [each for each in changes if each]
    if not moved:
        return 1.0
    if any(abs(each) != 1 for each in moved):
        return _two_sided(sum(moved) / math.sqrt(sum(each**2 for each in moved)))
    count, fewer = len(moved), min(moved.count(1), moved.count(-1))
    whole = math.lgamma(count + 1) - count * math.log(2)
    terms = (whole - math.lgamma(it + 1) - math.lgamma(count - it + 1) for it in range(fewer + 1))
    return min(1.0, 2 * sum(map(math.exp, terms)))


def _unpaired(before: float, earlier: int, after: float, later: int) -> float:
    """The test of two proportions, with Yates's correction."""
    earlier, later = max(1, earlier), max(1, later)
    pooled, weight = (before * earlier + after * later) / (earlier + later), 1 / earlier + 1 / later
    error, gap = math.sqrt(pooled * (1 - pooled) * weight), abs(after - before) - weight / 2
    return _two_sided(gap / error) if error and gap > 0 else 1.0


def _holm(tests: dict[int, float]) -> set[int]:
    found: set[int] = set()
    for number in sorted(tests, key=tests.__getitem__):
        if tests[number] > LEVEL / (len(tests) - len(found)):
            break
        found.add(number)
    return found
