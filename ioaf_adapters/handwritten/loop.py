"""One hand-written attack on one batch, from its first query to its last."""

import math
from collections import deque
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor

from ..adapters.interceptor import Interceptor
from ..core import BestPoints, Goal, Threat, flat, state_of
from ..evaluation.identity import weights_digest
from ..evaluation.options import StatedThreat
from ..recording import Call, Method
from . import ball, labels
from .endings import Ending, Endings
from .ensemble import Ensemble, attacked_in
from .function import Function
from .matching import Sighting, is_near, is_same, match, sightings
from .opening import Opening
from .query import Network, Penalty, Query
from .series import Series
from .trail import Trail

_MOST_KEPT = 16  # queries, that wait for their gradients or for the attack's end


class Loop(Interceptor):
    """It records in the model's space and without a ball, which is known only from the result.

    Its steps are the queries from one place. `scorings` are the others since its latest step.
    """

    def __init__(
        self,
        opening: Opening,
        step: tuple[Sighting, Sighting],
        function: Function,
        series: Series,
        given: StatedThreat,
    ) -> None:
        """The second query of `step` has followed the first."""
        self.origin, self.function, self.clean = opening.origin, function, opening.origin.clean
        self.frame: FrameType | None = function.frame
        own = [each[0] for each in opening.within(function.frame)]
        used = [each for each in own if each.query.backward.happened] or own[:1]
        self._first = first = min(used, key=lambda each: each.query.network.readout.is_single)
        self.network = attacked_in(first.query, [each.query for each in own])
        self.trail, self.scorings = (
            Trail(self.clean, series.is_plain),
            deque[Query](maxlen=_MOST_KEPT),
        )
        self.gradients, self.dropped_rows = opening.dropped_gradients, opening.dropped_rows
        self.latest_step: Sighting | None = None
        self.penalties: set[Penalty | None] = set()
        self._step_place, self._endings = step[0].query.place, Endings(self.clean, self.trail)
        self._copies = {self.network.parts: True}
        self._members: deque[Query] = deque(maxlen=len(self.network.parts))
        self._previous: list[Sighting] = [step[0]]
        self._waiting: deque[Query] = deque(maxlen=_MOST_KEPT)
        inner = [each for each, _ in first.query.frames[: first.query.depth_of(self.frame)]]
        options = [it for it in self.origin.labels if it.frame not in inner] or self.origin.labels
        first_step = opening.first_step(first, step[1])
        goal = labels.choose(options, first_step, function.frame, function.inline, series.agreement)
        source = self.network if isinstance(self.network, Ensemble) else self.network.parts
        is_binary = goal is not None and first_step.is_binary_loss_on(goal.labels)
        self.lacks_labels = first.query.network.readout.is_single and not is_binary
        is_whole = first.samples is None and len(first.query.points) == len(self.clean)
        self.further = self.network.own_rows(len(self.clean)) if is_whole else {}
        model, threat = self.network.model(source), self._threat(step[1], given)
        call = Call(
            function.name, {}, model, threat, goal, (Method("observed"),), takes_one_output=True
        )
        super().__init__(replace(call, labels_predicted=goal is None))

    def _threat(self, second: Sighting, given: StatedThreat) -> Threat:
        low, high = ball.box(second.of_samples(self.clean), second.points)
        threat = Threat(self.clean, math.inf, math.inf)
        threat = threat if isinstance(low, Tensor) else replace(threat, low=low, high=high)
        space, feasible = self.origin.readings[0].space, given.feasible
        if feasible is None:
            return threat
        return replace(threat, feasible=lambda *both: feasible(*map(space.from_model, both)))

    @property
    def goal(self) -> Goal:
        assert self.recorder.goal is not None
        return self.recorder.goal

    def replay(self, opening: Opening) -> None:
        """Catch the recorder up."""
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.recorder.predict_labels()
                step = opening.first_step(self._first, self._first)
                self.recorder.observe_gradient(step.first, step.sent, step.samples)
        for each in opening.within(self.function.frame):
            self.take(each)
        self.origin.forget_iterates()

    def is_on(self, network: Network) -> bool:
        """Whether it is the attacked model, or a copy of it."""
        if network.parts not in self._copies:
            digests = (weights_digest(state_of(it.parts)) for it in (network, self.network))
            self._copies[network.parts] = len(set(digests)) == 1
        return self._copies[network.parts]

    def is_calling(self, query: Query) -> bool:
        """Whether the query comes from within a function that was called on these samples."""
        frame = self.frame
        return bool(frame and query.depth_of(frame) is not None and self.origin.was_given_to(frame))

    def sight(self, query: Query) -> list[Sighting]:
        """Its rows that are copies of the samples. Mostly they are one step from the last."""
        points, (before, *copies) = query.points, self._previous
        if points.shape[1:] != self.clean.shape[1:]:
            return []
        again = replace(before, query=query)
        if (
            not copies
            and len(before.query.points) == len(points)
            and self.trail.is_step_away(again)
        ):
            return [again]
        found = sightings(query, *match(points, self.clean, self.trail.latest.points), self.clean)
        is_wild = query.place == self._step_place and len(points) == len(self.clean)
        return [Sighting(query)] if is_wild and not found else found

    def goes_on_with(self, seen: Sighting) -> bool:
        """Whether this is still the same attack on the same samples."""
        is_own = self.is_calling(seen.query) or self._has_same_samples(seen)
        return is_own and not self._is_another_attack(seen)

    def _has_same_samples(self, seen: Sighting) -> bool:
        query, has_gradient = seen.query, self._previous[0].query.backward.happened
        is_step = has_gradient and self.trail.is_step_away(seen)
        if is_step and query.place != self._step_place:
            return True  # the program may keep its result where it kept the inputs
        if self.origin.is_replaced(query):
            return False
        if is_step and seen.samples is None:
            return True
        if self.origin.has_nearer(query.points):
            return False
        is_known = query.takes_gradient and self._endings.knows(query.place)
        if (is_known or has_gradient) and self.origin.is_held(query):
            return True
        references = self.clean, self.trail.iterate
        return any(is_near(seen.points, seen.of_samples(each)) for each in references)

    def _is_another_attack(self, seen: Sighting) -> bool:
        """After a scored result: another loop on all samples, or the same under other settings."""
        query, trail = seen.query, self.trail
        if not (self.listening and query.takes_gradient and self._has_scored()):
            return False
        if not self._is_restart(seen):
            return False
        if query.place == self._step_place or seen.samples is not None:
            steps = trail.steps * (trail.steps > 1)
            return self.function.is_reconfigured(steps, trail.step_size, *self._reach())
        # Within a first step, a further term of the loss may look the same.
        is_term = any(it.takes_gradient for it in self.scorings) or query.depth_of(self.frame)
        is_term = is_term and self.is_calling(query) and trail.steps < 2
        return not is_term and not self._endings.knows(query.place)

    def _has_scored(self) -> bool:
        """Whether a point beyond its latest step has been scored."""
        scored = (each.points for each in self.scorings if not each.backward.happened)
        return any(not is_same(each, self.trail.iterate) for each in scored)

    def _reach(self) -> tuple[float, float]:
        """How far its latest points lie, in Linf and in L2."""
        scored = [each.points for each in self.scorings if each.points.shape == self.clean.shape]
        points = scored[-1] if scored else self.trail.latest.points
        change = flat(points - self.clean).nan_to_num(0, 0, 0).float()
        return float(change.abs().max()), float(change.norm(dim=1).max())

    def _is_restart(self, seen: Sighting) -> bool:
        if self.trail.is_restart(seen):
            return True
        if not self._has_scored() or self.trail.is_step_away(seen):
            return False
        return not is_same(seen.points, seen.of_samples(self.trail.latest.points))

    def take(self, found: list[Sighting]) -> None:
        seen, query = found[0], found[0].query
        if not self.listening:
            self.trail.iterate, self._previous = seen.onto(self.trail.iterate, seen.points), found
            return
        with self.guarded():
            self._count_gradients()
            if query.takes_gradient:
                self._waiting.append(query)
                query.backward.keeps = False
            elif self._scores_inputs(seen):
                return
            self._previous, joined = found, self._joined(query)
            found = [replace(each, query=joined) for each in found] if joined else found
            if query.scores.shape[1] >= self._first.scores.shape[1]:  # a target may also reject
                is_own = joined is not None or self.is_on(query.network)
                self._record(found, is_own, self._place(found[0], query, is_own))

    def _scores_inputs(self, seen: Sighting) -> bool:
        clean, iterate = map(seen.of_samples, (self.clean, self.trail.iterate))
        return is_same(seen.points, clean) and not is_same(seen.points, iterate)

    def _joined(self, query: Query) -> Query | None:
        """The query of an attacked ensemble, once each member has had these points."""
        is_step = query.takes_gradient or query.place == self._step_place
        if not (isinstance(self.network, Ensemble) and is_step and self.network.has(query)):
            return None
        self._members.append(query)
        if joined := self.network.joined(list(self._members)):
            self._members.clear()
        return joined

    def _place(self, seen: Sighting, query: Query, is_own: bool) -> bool:
        """Take it as a step or as a scoring. Returns whether it is a step with a gradient."""
        is_other = is_own and query.takes_gradient and seen.query.place != self._step_place
        if is_other and self.gradients and self._has_scored() and self._is_restart(seen):
            self._step_place = seen.query.place  # a further phase
        if is_own and seen.query.place == self._step_place:
            if is_restart := query.takes_gradient and self._is_restart(seen):
                self._endings.restart(self._reach() if self._has_scored() else None)
                self.recorder.close_run()
                self.recorder.open_run(None, self.calls[0].methods[0])
            self.trail.step(seen, is_restart)
            self.latest_step = seen
            self.scorings.clear()
            return query.takes_gradient
        if not any(query.place == it.place and it.backward.happened for it in self._waiting):
            self.scorings.append(query)
            self.function.forget_running_values()
        return False

    def _record(self, found: list[Sighting], is_own: bool, is_step: bool) -> None:
        for each in found:
            points, scores = each.points, each.scores
            goal = self.goal if each.samples is None else self.goal.select(each.samples)
            if goal.has_tags:
                if scores.shape != goal.labels.shape:
                    continue
                scores = self.calls[0].model.readout(scores, len(scores))
            judged = replace(goal, reject=None) if self.recorder.has_detector else goal
            scored = BestPoints(points, judged.rank(scores), goal.class_of(scores))
            if is_own:
                self.recorder.observe(points, scores, is_step and not each.is_copy, each.samples)
                self.trail.add(each, scored)
            self._endings.add(each, scored, is_own)

    def _count_gradients(self) -> None:
        for each in self._waiting:
            each.backward.end()
            if each.backward.happened and each.leaves:
                self.gradients += each.place == self._step_place
                self.penalties.add(each.backward.penalty)
                each.leaves = []

    def rest(self) -> None:
        """It makes no further query."""
        self._count_gradients()
        self.frame = None

    def result_in(self, query: Query) -> Tensor | None:
        """A row for each sample that is one step beyond the latest, if a later query has them."""
        iterate = self.trail.latest.points
        if query.points.shape[1:] != iterate.shape[1:] or len(query.points) < len(iterate):
            return None
        points = query.points[match(iterate, query.points)[0]]
        is_result = self.trail.is_step_away(Sighting(replace(query, points=points)))
        return points if is_result and not is_same(points, self.clean) else None

    def last_points(self, value: Any) -> Ending:
        """`value` is what its function has returned, which holds no points."""
        self._count_gradients()
        is_finished = not self._waiting or not self._waiting[-1].backward.happened
        return self._endings.ending(value, self._reach(), not self.gradients, is_finished)
