"""The attack that a thread is in, or has just returned from, until its result is known."""

from collections import deque
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from .attack import HandwrittenAttack
from .matching import Sighting, is_same
from .query import Query
from .results import arrays_in
from .skipped import CleanScores
from .unaccounted import NOT_FOLLOWED, Unaccounted

_MOST_PARKED, _PARKED_VALUES = 256, 2**21  # attacks that wait for their results to be scored


class Scorings(Protocol):
    """Follows the results of measured attacks."""

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Take a query that is no step of an attack. Returns whether it scores a known result."""

    def knows(self, query: Query) -> bool: ...

    def note_clean(self, clean: Tensor, function: FrameType | None = None) -> None:
        """These inputs are being attacked. No query of them, or by this function, was a scoring."""


class InProgress:
    """An attack that has neither returned nor been scored is parked, since it may yet be."""

    def __init__(self, scorings: Scorings, unaccounted: Unaccounted, fix: bool) -> None:
        self.attack: HandwrittenAttack | None = None
        self.clean_scores = CleanScores()
        self._scorings, self._unaccounted, self._fix = scorings, unaccounted, fix
        self._parked: deque[HandwrittenAttack] = deque()
        self._scoring: Query | None = None  # of a returned result, unless a gradient follows

    def drop(self) -> None:
        self.attack = self._scoring = None

    def outer_attack(self, query: Query) -> FrameType | None:
        """What was taken for an attack may be a part of one. Returns the function of the whole.

        It is if the gradient of its result is taken in turn, or if it returns a mere gradient.
        """
        scoring, attack = self._scoring, self.attack
        if attack is None or not (scoring or attack.is_helper):
            return None
        is_used = scoring is None or scoring.backward.happened
        if is_used and query.takes_gradient and attack.loop.sight(query):
            outer = scoring or query
            floor = next((it for it, _ in attack.callers if outer.depth_of(it) is not None), None)
            self._unaccounted.add(outer.frames, len(outer.points), NOT_FOLLOWED, id(floor))
            self.drop()
            return floor
        if scoring:
            self.end()
        return None

    def continues(self, query: Query) -> bool:
        """Whether the query is the attack's. If it comes after the attack, that is ended."""
        if (attack := self.attack) is None:
            return False
        loop = attack.loop
        found = loop.sight(query)
        if attack.returned is not None or (found and loop.goes_on_with(found[0])):
            return self.take(query, found)
        if not found and loop.is_calling(query):
            return True
        self.end()
        return False

    def take(self, query: Query, found: list[Sighting]) -> bool:
        """Returns False for a query that comes after the attack, and has ended it."""
        attack = self.attack
        assert attack is not None
        if (attack.returned or not query.takes_gradient) and attack.loop.is_on(query.network):
            attack.loop.origin.sharpen(query)
        if attack.returned is None:
            attack.loop.take(found)
            if attack.value is not None and not query.takes_gradient and attack.loop.scorings:
                self.end()  # the program has made the result of what was returned
            return True
        if query.points.shape == attack.loop.clean.shape and found and found[0].samples is None:
            is_result = is_same(query.points, attack.returned.points)
            if not is_result and is_same(query.points, attack.loop.clean):
                if not query.takes_gradient:  # the program scores the inputs first
                    return True
            elif attack.takes_as_result(query) and query.takes_gradient:
                self._scoring = query
                return True
        self.end()
        return False

    def on_return(self, value: Any) -> None:
        attack = self.attack
        assert attack is not None
        attack.note_return(() if value is None else value)
        if attack.is_helper:
            attack.returned = None
        elif (returned := attack.returned) is None:
            has_batch = any(each.ndim > 2 for _, each in arrays_in(value))
            if attack.loop.scorings and not has_batch:  # or else the program may make the result
                self.end()
        elif self._fix:
            self.drop()
            if (values := attack.close(fixable=True, clean_scores=self.clean_scores)) is not None:
                returned.overwrite(values)

    def end(self, error: Exception | None = None) -> None:
        """With `error`, the program has died."""
        attack, scoring = self.attack, self._scoring
        if attack is None:
            return
        self.drop()
        loop = attack.loop
        if error and attack.value is None and loop.listening and not loop.scorings:
            attack.close(error=error)
        elif attack.returned is None and loop.listening and loop.last_points() is None:
            loop.rest()
            self._parked.append(attack)
            self.close_parked(max(1, min(_MOST_PARKED, _PARKED_VALUES // loop.clean.numel())))
        else:
            self._close(attack)
        if scoring:
            self._scorings.on_query(scoring)

    def close_parked(self, kept: int = 0) -> None:
        while len(self._parked) > kept:
            self._close(self._parked.popleft())

    def claims(self, query: Query) -> bool:
        """Close the parked attacks whose results the query scores. They come in order."""
        parked, count = self._parked, len(self._parked)
        for end in (0, -1):
            while parked and (points := parked[end].loop.result_in(query)) is not None:
                self._close(parked.pop() if end else parked.popleft(), points)
        return len(parked) < count

    def _close(self, attack: HandwrittenAttack, result: Tensor | None = None) -> None:
        attack.close(result, clean_scores=self.clean_scores)
        for query in attack.loop.scorings:
            if not query.backward.happened:
                query.is_in_attack = True
                query.monitors = attack.loop.endings.monitors(query.place)
                is_last = query.place == attack.loop.scorings[-1].place and not query.monitors
                self._scorings.on_query(query, exactly=not (is_last and attack.returned is None))
