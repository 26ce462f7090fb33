"""What the calls of one hand-written attack have in common, and where a sweep parts them."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ..core.threat import highest
from ..reporting import Scalar
from .ball import Ball
from .labels import Agreement
from .skipped import Checksum
from .space import Space

_ENOUGH = 4  # samples, for a value that lasts two calls to be no label or index
_SAME_BOUND, _BEYOND = 0.01, 1.1  # rounding to 8 bits takes a result less far beyond its bound
_REMEMBERED = 64  # of the first batches

Values = Mapping[str, Scalar]


@dataclass
class Stage:
    """The calls with the same settings. `ball` is the best that is known of their threat model."""

    number: int
    values: Values
    ball: Ball | None = None
    space: Space | None = None  # that the ball is in
    broke: int = 0  # of the samples in calls that showed no ball
    sought: int = 0
    _bounds: dict[Hashable, int] = field(default_factory=dict)
    _part: int = 0
    _held: frozenset[float] = frozenset()

    @property
    def key(self) -> Hashable:
        return self.number, self._part

    def settle(self, found: Ball | None, fits: bool, held: frozenset[float]) -> Ball | None:
        """The ball of a call that shows `found`, and whose result `fits` the known one.

        A few samples may all stop short of the bound. `held` are the program's numbers now.
        """
        known = self.ball
        if found is None or known is None or found.is_minimal or known.is_minimal:
            is_kept = known and fits and not (found and found.met)
            self.ball = known if is_kept else found
        elif self._is_other(found, known, held):
            self._bounds.setdefault(_bound(known), self._part)
            self._part = self._bounds.setdefault(_bound(found), len(self._bounds))
            self.ball = found
        elif found.met or not fits or isinstance(known.eps, Tensor):
            self.ball = found
        self._held = held
        return self.ball

    def _is_other(self, found: Ball, known: Ball, held: frozenset[float]) -> bool:
        old, new = highest(known.eps), highest(found.eps)
        if _bound(found) == _bound(known) or (
            found.p == known.p and math.isclose(old, new, rel_tol=_SAME_BOUND)
        ):
            return False
        if found.stated and known.stated and old in self._held and old not in held:
            return True  # the program has changed its variable
        return known.met and (found.met or new > _BEYOND * old)


def _bound(ball: Ball) -> Hashable:
    eps = ball.eps
    by_sample = isinstance(eps, Tensor) and bool((eps != eps[:1]).any())
    return ball.p, None if by_sample else f"{highest(eps):.3g}"


class Series:
    """Sorts the calls of one attack into stages, by the values of its settings.

    A value that changes between calls may be a mere counter. It is a setting if it is an argument
    and no integer, if it has lasted two calls, or if the same inputs return with another value.
    """

    def __init__(self) -> None:
        self.agreement = Agreement()
        self.settings: set[str] = set()
        self.attacked: dict[object, Checksum] = {}  # Each evaluation has attacked these samples.
        self.targeted: dict[object, bool] = {}  # Each evaluation's first call was targeted or not.
        self.space: Space | None = None  # Only the results have shown this normalisation.
        self.is_plain = False  # The latest call returned a result, and kept to a stated ball.
        self._stages: list[Stage] = []
        self._eligible: set[str] = set()
        self._counters: set[str] = set()
        self._values_by_inputs: dict[int, Values] = {}
        self._last_inputs: int | None = None
        self._last_values: Values = {}
        self._lasted: Counter[str] = Counter()  # Each argument has lasted this many calls.

    def stage(
        self, arguments: Values, others: Values, eligible: set[str], inputs: int, samples: int
    ) -> Stage:
        """Return the stage of a call. `inputs` is a digest of its samples, in whatever order.

        Of the `others`, only those that are `eligible` may be settings.
        """
        values = {**others, **arguments}
        self._eligible |= eligible | arguments.keys()
        self.settings |= {name for name, value in arguments.items() if type(value) is not int}
        changed = _changed(values, self._last_values)
        if inputs == self._last_inputs:
            self.settings |= (changed & self._eligible) - self._counters
        elif inputs in self._values_by_inputs:
            since_last_visit = _changed(values, self._values_by_inputs[inputs])
            self.settings |= (since_last_visit & self._eligible) - self._counters
        else:
            self.settings |= {name for name in changed - self._counters if self._lasted[name] > 1}
            self._counters |= changed - self.settings
        for name in arguments:
            if name in changed:
                self._lasted[name] = 0
            if samples >= _ENOUGH:
                self._lasted[name] += 1
        self._last_inputs = inputs
        self._last_values = values
        if inputs in self._values_by_inputs or len(self._values_by_inputs) < _REMEMBERED:
            self._values_by_inputs[inputs] = values
        for stage in self._stages:
            if all(stage.values.get(name) == values.get(name) for name in self.settings):
                return stage
        self._stages.append(Stage(len(self._stages), values))
        return self._stages[-1]


def _changed(values: Values, before: Values) -> set[str]:
    return {name for name in values.keys() & before.keys() if values[name] != before[name]}
