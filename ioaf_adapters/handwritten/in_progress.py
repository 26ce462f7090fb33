"""Keeps the hand-written attack that a thread is in, or has just left, until its result is known.

`discovery` offers each *query*, which is one forward pass of a model, to `InProgress` first. While
the attack runs, the query is recorded as its own. After the attack's function has returned, the
next query usually *scores* the result: it shows which points the program evaluates, and ends the
attack, which is then measured. If the user wants results fixed, the attack is measured at its
return instead, while the result can still be overwritten.

An attack that ends with no known result waits, since the program may score all of its batches at
the end.
"""

from collections import deque
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from ..core import is_same
from .attack import HandwrittenAttack
from .matching import MatchedRows
from .observing.query import Query
from .results import arrays_in
from .scoring import await_returns
from .skipped import CleanScores
from .unaccounted import NOT_FOLLOWED, Unaccounted

_MOST_WAITING = 256  # So many attacks may wait for their results to be scored.
_MOST_WAITING_VALUES = 2**21  # Together their inputs may have so many values.


class ScoringFollower(Protocol):
    """Follows the results of the attacks that have been measured."""

    @property
    def has_results(self) -> bool: ...

    def on_query(self, query: Query, exactly: bool = False) -> bool:
        """Take a query that is no step of an attack. Return whether it scores a known result.

        With `exactly`, a changed copy of a result does not count.
        """

    def knows(self, query: Query) -> bool:
        """Return whether the query holds a known result, without taking it as a scoring."""

    def note_clean(self, clean: Tensor, function: FrameType | None = None) -> None:
        """Note that these inputs are under attack, by this `function` if it was given them.

        No earlier query of those inputs, or by that function, has scored a result.
        """


class InProgress:
    """Holds one thread's current `attack`, and the earlier ones that wait for their results."""

    def __init__(self, scorings: ScoringFollower, unaccounted: Unaccounted, *, fix: bool) -> None:
        self.attack: HandwrittenAttack | None = None
        self.clean_scores = CleanScores()
        self._scorings = scorings
        self._unaccounted = unaccounted
        self._fix = fix
        self._waiting: deque[HandwrittenAttack] = deque()
        # This query has the returned result and a graph. It scores it, unless a gradient follows.
        self._result_query: Query | None = None

    @property
    def is_empty(self) -> bool:
        return self.attack is None and not self._waiting

    def may_hold_result(self, query: Query) -> bool:
        """Return whether a query without class scores may score the points of some attack.

        A loss may also embed other images of the same person, which lie much farther off.
        """
        attacks = [*filter(None, [self.attack]), *self._waiting]
        return any(attack.loop.reaches(query) for attack in attacks)

    def drop(self) -> None:
        """Forget the current attack without measuring it."""
        self.attack = None
        self._result_query = None

    def may_have_scored(self, frame: FrameType) -> bool:
        """Return whether this function has made a query that may turn out to score the result."""
        if self.attack is None:
            return False
        queries = [self._result_query, *self.attack.loop.scorings]
        return any(query and query.depth_of(frame) is not None for query in queries)

    def outer_attack(self, query: Query) -> FrameType | None:
        """Drop an attack that turns out to be part of another, and return the other's function.

        It is a part if the gradient of its result is taken in turn, or if it returns a gradient.
        """
        attack = self.attack
        result_query = self._result_query
        if attack is None or not (result_query or attack.returns_gradient):
            return None
        is_used = result_query is None or result_query.backward.happened
        if is_used and query.takes_gradient and attack.loop.match_rows(query):
            outer = result_query or query
            shared = (frame for frame, _ in attack.callers if outer.depth_of(frame) is not None)
            outer_frame = next(shared, None)
            self._unaccounted.add(outer.frames, len(outer.points), NOT_FOLLOWED, id(outer_frame))
            self.drop()
            return outer_frame
        if result_query:
            self.end()
        return None

    def continues(self, query: Query) -> bool:
        """Take the query if it is the attack's. If it comes after the attack, end that."""
        attack = self.attack
        if attack is None:
            return False
        copies = attack.loop.match_rows(query)
        if attack.returned is not None or (copies and attack.loop.goes_on_with(copies[0])):
            return self.take(query, copies)
        if not copies and attack.loop.is_calling(query):
            return True
        self.end()
        return False

    def take(self, query: Query, copies: list[MatchedRows]) -> bool:
        """Take a query, with its rows that are `copies` of the attack's samples.

        Return False if it comes after the attack, and so has ended it.
        """
        attack = self.attack
        assert attack is not None
        may_be_scoring = attack.returned is not None or not query.takes_gradient
        if may_be_scoring and attack.loop.is_attacked_network(query.network):
            attack.loop.origin.refit_normalisation(query)
        if attack.returned is None:
            attack.loop.take(copies)
            if attack.value is not None:
                await_returns()
                if not query.takes_gradient and attack.loop.scorings:
                    self.end()  # The program has made the result from what the function returned.
            return True
        if query.points.shape == attack.loop.clean.shape and copies and copies[0].samples is None:
            is_result = is_same(query.points, attack.returned.points)
            if not is_result and is_same(query.points, attack.loop.clean):
                if not query.takes_gradient:  # The program scores the clean inputs first.
                    return True
            elif attack.takes_as_result(query) and query.takes_gradient:
                self._result_query = query
                await_returns()
                return True
        self.end()
        return False

    def on_return(self, value: Any) -> None:
        """Take the value that the attack's function returns, and fix it if we are asked to."""
        attack = self.attack
        assert attack is not None
        if value is None:
            value = ()  # The attack keeps None for a function that has not returned yet.
        attack.note_return(value)
        returned = attack.returned
        if attack.returns_gradient:
            attack.returned = None
        elif returned is None:
            # From a batch that we cannot read, the program may yet make the result.
            has_batch = any(array.ndim > 2 for _, array in arrays_in(value))
            if attack.loop.scorings and not has_batch:
                self.end()
        elif self._fix:
            self.drop()
            fixed = attack.close(fixable=True, clean_scores=self.clean_scores)
            if fixed is not None:
                returned.overwrite(fixed)

    def end(self, error: Exception | None = None) -> None:
        """Measure the attack, or let it wait. With an `error`, the program has died of it."""
        attack = self.attack
        result_query = self._result_query
        if attack is None:
            return
        self.drop()
        loop = attack.loop
        if error and attack.value is None and loop.listening and not loop.scorings:
            attack.close(error=error)
        elif attack.returned is None and loop.listening and loop.last_points() is None:
            loop.stop_recording()
            self._waiting.append(attack)
            room = min(_MOST_WAITING, _MOST_WAITING_VALUES // loop.clean.numel())
            self.close_waiting(kept=max(1, room))
        else:
            self._close(attack)
        if result_query and result_query.of_classes:
            self._scorings.on_query(result_query)

    def close_waiting(self, kept: int = 0) -> None:
        """Measure all but the latest `kept` of the waiting attacks, without their results."""
        while len(self._waiting) > kept:
            self._close(self._waiting.popleft())

    def closes_waiting(self, query: Query) -> bool:
        """Measure the waiting attacks whose results the query scores, and return whether it does.

        A program scores them in order, so only the oldest and the newest are tried.
        """
        count = len(self._waiting)
        for end in (0, -1):
            while self._waiting:
                attack = self._waiting[end]
                result = attack.loop.result_in(query)
                if result is None:
                    break
                del self._waiting[end]
                self._close(attack, result)
        return len(self._waiting) < count

    def _close(self, attack: HandwrittenAttack, result: Tensor | None = None) -> None:
        """Measure the attack, and then pass on the scorings that it has made itself."""
        attack.close(result, clean_scores=self.clean_scores)
        for query in attack.loop.scorings:
            if not query.backward.happened and query.of_classes:
                query.is_in_attack = True
                query.monitors = attack.loop.endings.monitors(query.route)
                is_last = query.route == attack.loop.scorings[-1].route and not query.monitors
                # If the function returned no points, its last scoring may hold a changed result.
                may_be_changed = is_last and attack.returned is None
                self._scorings.on_query(query, exactly=not may_be_changed)
