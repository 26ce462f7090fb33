"""One hand-written attack on one batch, from its first query to its result."""

import math
from collections import deque
from dataclasses import dataclass, replace
from types import FrameType

import torch
from torch import Tensor

from ..adapters.interceptor import Interceptor
from ..core import BestPoints, Goal, Model, Threat, flat, state_of
from ..evaluation.identity import weights_digest
from ..evaluation.options import StatedThreat
from ..recording import Call, Method
from . import ball, labels
from .ensemble import Ensemble
from .function import Function
from .matching import Sighting, is_near, is_same, match, sightings
from .opening import Opening
from .query import Network, Penalty, Query
from .results import Scoring, last_of
from .trail import Trail

_MOST_SCORINGS = 16  # that wait for the attack's end, to be told from its targets' then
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
    """An attack's `points`, and if the program's own passes show it, which of them are `robust`."""

    points: Tensor
    robust: Tensor | None = None
    place: int | None = None
    doubt: str | None = None
    is_scored: bool = True


class Loop(Interceptor):
    """It records in the model's space and without a ball, which is known only from the result.

    `scorings` are the queries since its latest step.
    """

    def __init__(
        self,
        opening: Opening,
        followed: Sighting,
        then: Sighting,
        frame: FrameType,
        function: Function,
        history: labels.Agreement,
        given: StatedThreat,
    ) -> None:
        """The attack is the function in this `frame`. The query `then` has `followed` another."""
        self.origin, self.function = opening.origin, function
        self.frame: FrameType | None = frame
        self.clean = clean = opening.origin.clean
        own = [each[0] for each in opening.within(frame)]
        self._first = first = next((it for it in own if it.query.backward.happened), own[0])
        self.network = _attacked(first, own)
        self.trail, self.scorings = Trail(clean), deque[Query](maxlen=_MOST_SCORINGS)
        self.gradients, self.dropped_rows = opening.dropped_gradients, opening.dropped_rows
        self.is_ensemble = isinstance(self.network, Ensemble)
        self.latest_step: Sighting | None = None
        self.penalties: set[Penalty | None] = set()
        self._step_place = followed.query.place
        self._places: dict[tuple[int, int], Scoring] = {}
        self._copies = {self.network.parts: True}
        self._members: deque[Query] = deque(maxlen=len(self.network.parts))
        self._previous: list[Sighting] = []
        self._waiting: deque[Query] = deque(maxlen=_MOST_SCORINGS)  # for their gradients
        self._run, self._reach, self._is_swept = 0, (0.0, 0.0), False
        self._width = first.scores.shape[1]
        inner = [each for each, _ in first.query.frames[: first.query.depth_of(frame)]]
        options = [it for it in opening.origin.labels if it.frame not in inner]
        step = opening.first_step(first, then)
        goal = labels.choose(
            options or opening.origin.labels, step, frame, function.inline, history
        )
        low, high = ball.box(then.of_samples(clean), then.points)
        space, feasible = self.origin.readings[0].space, given.feasible
        is_plain = not isinstance(low, Tensor)
        threat = Threat(clean, math.inf, math.inf, *((low, high) if is_plain else ()))
        if feasible:
            threat = replace(threat, feasible=lambda *both: feasible(*map(space.from_model, both)))
        model = Model(self.network, self.network if self.is_ensemble else self.network.parts)
        call = Call(function.name, {}, model, threat, goal, (Method("observed"),))
        super().__init__(replace(call, labels_predicted=goal is None))

    @property
    def goal(self) -> Goal:
        assert self.recorder.goal is not None
        return self.recorder.goal

    def replay(self, opening: Opening) -> None:
        """Catch the recorder up."""
        assert self.frame is not None
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.recorder.predict_labels()
                first = self._first
                if (sent := opening.first_step(first, first)).sent is not None:
                    self.recorder.observe_gradient(first.scores, sent.sent, sent.samples)
        for each in opening.within(self.frame):
            self.take(each)
        self.origin.forget_iterates()

    def is_calling(self, query: Query) -> bool:
        """Whether the query comes from within a function that was called on these samples."""
        frame = self.frame
        return bool(frame and query.depth_of(frame) is not None and self.origin.was_given_to(frame))

    def sight(self, query: Query) -> list[Sighting]:
        """Its rows that are copies of the samples. Mostly they are one step from the last."""
        if query.points.shape[1:] != self.clean.shape[1:]:
            return []
        if len(before := self._previous) == 1 and len(before[0].query.points) == len(query.points):
            if self.trail.is_step_away(again := replace(before[0], query=query)):
                return [again]
        found = sightings(
            query, *match(query.points, self.clean, self.trail.latest.points), self.clean
        )
        is_wild = query.place == self._step_place and len(query.points) == len(self.clean)
        return [Sighting(query)] if is_wild and not found else found

    def goes_on_with(self, seen: Sighting) -> bool:
        """Outside a call: whether this is still the same attack on the same samples."""
        query, before = seen.query, self._previous
        is_step = before[0].query.backward.happened and self.trail.is_step_away(seen)
        if is_step and query.place != self._step_place:
            return True  # the program may keep its result where it kept the inputs
        if self.origin.is_replaced(query):
            return False
        if is_step and seen.samples is None:
            return True
        if self.origin.has_nearer(query.points):
            return False
        is_known = query.place in (self._step_place, *(each.place for each in self._waiting))
        near = (
            is_near(seen.points, seen.of_samples(it)) for it in (self.clean, self.trail.iterate)
        )
        is_expected = (is_known and query.takes_gradient) or before[0].query.backward.happened
        return any(near) or (is_expected and self.origin.is_held(query))

    def is_another_attack(self, seen: Sighting) -> bool:
        """After a scored result: another loop on all the samples, or the same under other settings."""
        query, trail = seen.query, self.trail
        if (
            not self.listening
            or not query.takes_gradient
            or not self._is_restart(seen)
            or not self._has_scored()
        ):
            return False
        if query.place != self._step_place and seen.samples is None:
            is_new = all(query.place != place for place, _ in self._places)
            is_open = any(each.takes_gradient for each in self.scorings) or query.depth_of(
                self.frame
            )
            return is_new and not (self.is_calling(query) and trail.steps < 2 and is_open)
        return self.function.is_reconfigured(
            trail.steps * (trail.steps > 1), trail.step_size, *self._extents()
        )

    def _has_scored(self) -> bool:
        """Whether a point beyond its latest step has been scored."""
        scored = (each.points for each in self.scorings if not each.backward.happened)
        return any(not is_same(each, self.trail.iterate) for each in scored)

    def _extents(self) -> tuple[float, float]:
        points = self.scorings[-1].points if self.scorings else self.trail.latest.points
        points = points if points.shape == self.clean.shape else self.trail.latest.points
        change = flat(points - self.clean).nan_to_num(0, 0, 0).float()
        return float(change.abs().max()), float(change.norm(dim=1).max())

    def _is_restart(self, seen: Sighting) -> bool:
        if self.trail.is_restart(seen):
            return True
        if not self._has_scored() or self.trail.is_step_away(seen):
            return False
        return not is_same(seen.points, seen.of_samples(self.trail.latest.points))

    def is_on(self, network: Network) -> bool:
        """Whether it is the attacked model, or a copy of it."""
        if network.parts not in self._copies:
            digests = (weights_digest(state_of(it.parts)) for it in (network, self.network))
            self._copies[network.parts] = len(set(digests)) == 1
        return self._copies[network.parts]

    def take(self, found: list[Sighting]) -> None:
        seen, query = found[0], found[0].query
        if not self.listening:
            self.trail.iterate, self._previous = seen.onto(self.trail.iterate, seen.points), found
            return
        with self.guarded():
            self._count()
            if query.takes_gradient:
                self._waiting.append(query)
            is_clean = not query.takes_gradient and is_same(
                seen.points, seen.of_samples(self.clean)
            )
            if is_clean and not is_same(seen.points, seen.of_samples(self.trail.iterate)):
                return
            self._previous, is_own = found, self.is_on(query.network)
            is_step = query.takes_gradient or query.place == self._step_place
            if isinstance(self.network, Ensemble) and is_step and self.network.has(query):
                self._members.append(query)
                if joined := self.network.joined(list(self._members)):
                    self._members.clear()
                    found, is_own = [replace(each, query=joined) for each in found], True
            if query.scores.shape[1] >= self._width:  # a target may have a reject class
                self._take(found, is_own, query)

    def _take(self, found: list[Sighting], is_own: bool, query: Query) -> None:
        seen, trail = found[0], self.trail
        is_first = seen.query.place == self._step_place
        if is_own and query.takes_gradient and not is_first and self._has_scored():
            is_first = self._is_restart(seen) and self.gradients > 0  # a further phase
            self._step_place = seen.query.place if is_first else self._step_place
        if is_own and is_first:
            self._step(seen)
        elif not query.takes_gradient or not any(
            query.place == it.place and it.backward.happened for it in self._waiting
        ):
            self.scorings.append(query)
            self.function.forget_running_values()
        if is_own:
            is_step = is_first and query.takes_gradient
            for each in found:
                scores = each.scores
                self.recorder.observe(
                    each.points, scores, is_step and not each.is_copy, each.samples
                )
        key = query.place, id(query.network.parts[0])
        scoring = self._places[key] = (
            self._places.pop(key) if key in self._places else Scoring(self.clean, is_own)
        )
        for each in found:
            goal = self.goal if each.samples is None else self.goal.select(each.samples)
            scored = BestPoints(each.points, goal.rank(each.scores), goal.predicted(each.scores))
            if is_own:
                trail.add(each, scored)
            if not scoring.is_differentiated:
                scoring.add(each, scored, self._run, trail.total_steps)

    def _step(self, seen: Sighting) -> None:
        if is_restart := seen.query.takes_gradient and self._is_restart(seen):
            self._note_reach()
            self._run += 1
            self.recorder.close_run()
            self.recorder.open_run(None, self.calls[0].methods[0])
        self.trail.step(seen, is_restart)
        self.latest_step = seen
        self.scorings.clear()

    def _note_reach(self) -> None:
        if self._has_scored():
            pairs = zip(self._reach, reach := self._extents(), strict=True)
            self._is_swept |= all(
                old and max(old, new) > _OTHER_BOUND * min(old, new) for old, new in pairs
            )
            self._reach = reach

    def _count(self) -> None:
        for each in self._waiting:
            if each.backward.happened and each.leaves:
                self.gradients += each.place == self._step_place
                self.penalties.add(each.backward.penalty)
                each.backward.end()
                each.leaves = []
        if self._waiting:
            self._waiting[-1].backward.end()

    def rest(self) -> None:
        """It makes no further query."""
        self._count()
        self.frame = None

    def result_in(self, query: Query) -> Tensor | None:
        """A row for each sample that is one step beyond the latest, if a later query has them."""
        iterate = self.trail.latest.points
        if query.points.shape[1:] != iterate.shape[1:] or len(query.points) < len(iterate):
            return None
        points = query.points[match(iterate, query.points)[0]]
        is_result = self.trail.is_step_away(Sighting(replace(query, points=points)))
        return points if is_result and not is_same(points, self.clean) else None

    def outcome(self) -> Ending:
        """From what the program scored last, or else from the attack's own latest queries."""
        trail = self.trail
        scoring = last_of(list(self._places.values()), trail.total_steps)
        is_search = not self.gradients
        if scoring is None:
            is_whole = not any(each.backward.happened for each in list(self._waiting)[-1:])
            is_torn = ((trail.closest.rank < 0) & (trail.latest.rank >= 0)).any()
            points, robust = trail.latest.points, trail.latest.rank >= 0
            return Ending(points, robust, self._step_place, _UNSURE if is_torn else None, is_whole)
        newest, worst = (scoring.over(trail.latest, each) for each in (False, True))
        is_torn = (worst.rank < 0) & (newest.rank >= 0)
        doubt = _UNSURE if scoring.monitors and not is_search and is_torn.any() else None
        if scoring.runs > 1:
            self._note_reach()
            doubt = _SWEPT if self._is_swept and not is_search else doubt
        if not is_search:  # the worst counts only where it is a success
            worst = replace(
                newest,
                points=torch.where(
                    is_torn.reshape(-1, *[1] * (newest.points.ndim - 1)),
                    worst.points,
                    newest.points,
                ),
                rank=worst.rank,
            )
        place = next(key[0] for key, each in self._places.items() if each is scoring)
        return Ending(worst.points, worst.rank >= 0 if scoring.is_own else None, place, doubt)


def _attacked(first: Sighting, own: list[Sighting]) -> Network:
    """The one model that the attack consults on its first points, or the ensemble of several."""
    query, members = first.query, dict[object, Query]()
    if not query.backward.happened:  # a search, whose first query may be cut off from its fellows
        query = own[len(own) // 2].query
    for each in (seen.query for seen in own):
        is_alike = each.backward.happened == query.backward.happened
        if (
            is_alike
            and each.scores.shape == query.scores.shape
            and is_same(each.points, query.points)
        ):
            members.setdefault(each.network.parts, each)
    return Ensemble.of(list(members.values())) if len(members) > 1 else query.network
