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
    """A value that changes from call to call may be a counter.

    It is a setting if it is no integer, if it has lasted, or once the same inputs come back under
    another value of it.
    """

    def __init__(self) -> None:
        self.agreement, self.settings = Agreement(), set[str]()
        self.attacked: dict[object, Checksum] = {}  # the samples of each evaluation
        self.space: Space | None = None  # of pixels, where only the results have shown it
        self.is_plain = (
            False  # whether its latest call returned a result, and kept to a stated ball
        )
        self.targeted: dict[object, bool] = {}  # whether the first call of each was
        self._stages: list[Stage] = []
        self._eligible, self._counters = set[str](), set[str]()
        self._visits: dict[int, Values] = {}
        self._latest: tuple[int | None, Values] = None, {}
        self._lasted: Counter[str] = Counter()

    def stage(
        self, arguments: Values, others: Values, eligible: set[str], inputs: int, samples: int
    ) -> Stage:
        """Of the `others`, only those that are `eligible` may be settings.

        `inputs` is a digest of the samples, in whatever order.
        """
        values, (last_inputs, last) = {**others, **arguments}, self._latest
        self._eligible |= eligible | arguments.keys()
        self.settings |= {name for name, it in arguments.items() if type(it) is not int}
        changed = _changed(values, last)
        if (before := last if inputs == last_inputs else self._visits.get(inputs)) is not None:
            self.settings |= (_changed(values, before) & self._eligible) - self._counters
        else:
            self.settings |= {name for name in changed - self._counters if self._lasted[name] > 1}
            self._counters |= changed - self.settings
        for name in arguments:
            self._lasted[name] = self._lasted[name] * (name not in changed) + (samples >= _ENOUGH)
        self._latest = inputs, values
        if inputs in self._visits or len(self._visits) < _REMEMBERED:
            self._visits[inputs] = values
        for each in self._stages:
            if all(each.values.get(name) == values.get(name) for name in self.settings):
                return each
        self._stages.append(Stage(len(self._stages), values))
        return self._stages[-1]


def _changed(values: Values, before: Values) -> set[str]:
    return {name for name in values.keys() & before.keys() if values[name] != before[name]}
