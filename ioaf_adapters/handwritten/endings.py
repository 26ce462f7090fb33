"""The result of an attack that returns none: what the program scored last, or its own queries."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core import BestPoints, per_row
from .frame_variables import number
from .matching import Sighting
from .query import Backward
from .results import arrays_in, parts_of
from .trail import Trail, updated

_OTHER_BOUND = 1.1

_UNSURE = (
    "the program scores the attack's iterates and never its result, and the last iterates give "
    "another accuracy than the worst. Score the result once more after the loop"
)
_SWEPT = (
    "one loop is run again on the same samples with another bound, and no variable tells the "
    "runs apart. Make the attack a function, with eps as an argument"
)


@dataclass(frozen=True)
class Ending:
    """An attack's `points`, and which of them were `robust` at the `place` that scored them."""

    points: Tensor
    robust: Tensor | None = None
    place: Hashable = None
    doubt: str | None = None
    is_scored: bool = True


class _Place:
    """What one place in the program has scored of the samples.

    It `monitors` the attack if it has scored a sample twice within one run.
    """

    def __init__(self, clean: Tensor, is_own: bool) -> None:
        self.newest, self.worst = BestPoints.none(clean), BestPoints.none(clean)
        self.is_own, self.monitors, self.steps = is_own, False, 0  # before its latest query
        self.runs = torch.full_like(self.newest.predicted, -1)  # the latest, for each sample
        self._backwards: list[Backward] = []

    @property
    def is_differentiated(self) -> bool:
        return any(each.happened for each in self._backwards)

    def add(self, seen: Sighting, scored: BestPoints, run: int, steps: int) -> None:
        runs = seen.of_samples(self.runs)
        self.monitors = self.monitors or bool((runs == run).any())
        self.runs, self.steps = seen.onto(self.runs, torch.full_like(runs, run)), steps
        self._backwards = [*self._backwards[:1], seen.query.backward]
        self.newest = updated(self.newest, seen, scored)
        self.worst.offer(scored, seen.samples)


class Endings:
    def __init__(self, clean: Tensor, trail: Trail) -> None:
        self._clean, self._trail = clean, trail
        self._places: dict[tuple[int, int], _Place] = {}  # the one that was used last comes last
        self._run, self._reach, self._is_swept = 0, (0.0, 0.0), False

    def knows(self, place: int) -> bool:
        return any(place == each for each, _ in self._places)

    def add(self, seen: Sighting, scored: BestPoints, is_own: bool) -> None:
        key = seen.query.place, id(seen.query.network.parts[0])
        place = self._places.pop(key) if key in self._places else _Place(self._clean, is_own)
        self._places[key] = place
        if not place.is_differentiated:
            place.add(seen, scored, self._run, self._trail.total_steps)

    def restart(self, reach: tuple[float, float] | None) -> None:
        """The run that ends went so far in Linf and in L2, if its result was scored."""
        self._run += 1
        if reach:
            self._is_swept, self._reach = self._has_other_bound(reach), reach

    def _has_other_bound(self, reach: tuple[float, float]) -> bool:
        pairs = zip(self._reach, reach, strict=True)
        return self._is_swept or all(0 < _OTHER_BOUND * min(it) < max(it) for it in pairs)

    def ending(
        self, value: Any, reach: tuple[float, float], is_search: bool, is_finished: bool
    ) -> Ending:
        """`value` is what its function returned. It `is_finished` if it ends on a query."""
        trail = self._trail
        late = (it for it in self._places.items() if it[1].steps >= trail.total_steps - 1)
        if not (scoring := [it for it in late if not it[1].is_differentiated]):
            newest = trail.latest
            is_torn = (trail.closest.rank < 0) & (newest.rank >= 0)
            ending = _chosen(newest, trail.closest, is_torn, value, doubtful=True)
            return replace(ending, is_scored=is_finished)
        (where, _), place = scoring[-1]
        newest = _mixed(trail.latest, place.newest, place.runs >= 0)
        is_worse = place.worst.rank < (newest.rank if is_search else newest.rank.clamp(max=0))
        is_worse &= is_search | (newest.rank >= 0)
        ending = _chosen(newest, place.worst, is_worse, value, place.monitors and not is_search)
        if self._run and not is_search and self._has_other_bound(reach):
            ending = replace(ending, doubt=_SWEPT)
        return replace(ending, robust=ending.robust if place.is_own else None, place=where)


def _mixed(points: BestPoints, others: BestPoints, rows: Tensor) -> BestPoints:
    """With the others in these rows."""
    names = ("points", "rank", "predicted")
    pairs = ((getattr(others, name), getattr(points, name)) for name in names)
    return BestPoints(*(new.where(per_row(rows, new), old) for new, old in pairs))


def _chosen(
    newest: BestPoints, worst: BestPoints, is_worse: Tensor, value: Any, doubtful: bool
) -> Ending:
    """The worst points, unless the return value counts the newest. It may be `doubtful` which."""
    options = [(it.points, it.rank >= 0) for it in (_mixed(newest, worst, is_worse), newest)]
    if torch.equal(options[0][1], options[1][1]):
        return Ending(*options[0])
    if counted := [each for each in options if _counts(value, each[1])]:
        return Ending(*counted[0])
    return Ending(*options[doubtful], doubt=_UNSURE if doubtful else None)


def _counts(value: Any, robust: Tensor) -> bool:
    """Whether a return value has these flags or their opposites, or their number or share."""
    masks = (it.to(robust.device) for _, it in arrays_in(value) if it.shape == robust.shape)
    if any((each == robust).all() or (each == ~robust).all() for each in masks):
        return True
    sums = int(robust.sum()), int((~robust).sum())
    wanted = [each * unit for each in sums for unit in (1, 1 / len(robust), 100 / len(robust))]
    numbers = (it for it in map(number, parts_of(value)) if it is not None)
    return any(abs(it - each) <= 1e-6 * each for it in numbers for each in wanted)
