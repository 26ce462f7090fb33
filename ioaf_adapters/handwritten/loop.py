"""Records one hand-written attack on one batch, from its first query to its last."""

import math
from collections import deque
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import FrameType

import torch
from torch import Tensor

from ..adapters.interceptor import Interceptor
from ..core import BestPoints, Goal, Threat, flat, is_same, isolated, state_of
from ..evaluation.identity import weights_digest
from ..evaluation.options import StatedThreat
from ..recording import Call, Method
from . import ball, labels
from .early_queries import EarlyQueries
from .endings import Endings
from .function import Function
from .matching import Sighting, is_near, match, sightings
from .observing import threads
from .observing.network import Network
from .observing.projections import Kept
from .observing.query import Penalty, Query, Uses
from .series import Series
from .trail import Trail

_MOST_KEPT = 16  # So many queries may wait for their gradients or for the attack's end.


class Loop(Interceptor):
    """Records an attack's queries in the model's own units. Its ball is decided afterwards.

    The steps are the queries from one route. `scorings` are the others since the latest step.
    """

    def __init__(
        self,
        early: EarlyQueries,
        step: tuple[Sighting, Sighting],
        function: Function,
        series: Series,
        given: StatedThreat,
    ) -> None:
        """The second query of `step` has followed the first."""
        self.origin = early.origin
        self.clean = early.origin.clean
        self.function = function
        self.frame: FrameType | None = function.frame
        made = [copies[0] for copies in early.within(function.frame)]
        differentiated = [seen for seen in made if seen.query.backward.happened] or made[:1]
        self._first = first = max(differentiated, key=lambda seen: seen.query.uses.as_classes)
        self.network = first.query.network
        self.trail = Trail(self.clean, series.is_plain)
        self.endings = Endings(self.clean, self.trail)
        self.scorings: deque[Query] = deque(maxlen=_MOST_KEPT)
        self.latest_steps: deque[Sighting] = deque(maxlen=2)
        self.uses: dict[int, Uses] = {}  # This says how each route's first scores were used.
        self.operations: list[Kept] = []
        self.latest_moment = first.query.moment
        self.gradients = early.dropped_gradients
        self.dropped_rows = early.dropped_rows
        self.penalties: set[Penalty | None] = set()
        self._copies: dict[Hashable, bool] = {(self.network.parts, self.network.head): True}
        self._step_route = (step[0] if self.is_on(step[0].query.network) else first).query.route
        self._previous = [step[0]]
        self._waiting: deque[Query] = deque(maxlen=_MOST_KEPT)
        self._step_operations: list[Kept] = []

        helpers = [frame for frame, _ in first.query.frames[: first.query.depth_of(self.frame)]]
        # What only a helper holds is one of the attack's queries, and not its inputs.
        self.has_sure_inputs = self.origin.is_held_by(first.query.frames[len(helpers) :])
        options = [option for option in self.origin.labels if option.frame not in helpers]
        first_step = early.first_step(first, step[1])
        goal = labels.choose(
            options or self.origin.labels, first_step, self.frame, function.inline, series.agreement
        )
        self.has_sure_labels = labels.are_sure(goal, self.origin.labels, first_step)
        is_binary = goal is not None and first_step.is_binary_loss_on(goal.labels)
        self.lacks_labels = self.network.readout.is_single and not is_binary
        has_tags = goal is not None and goal.has_tags
        self.has_binary_loss = is_binary and (self.network.readout.is_single or has_tags)
        is_whole = first.samples is None and len(first.query.points) == len(self.clean)
        self.further = _further_inputs(first.query) if is_whole else {}
        call = Call(
            attack=function.name,
            settings={},
            model=self.network.model(),
            threat=self._threat(step[1], given),
            goal=goal,
            methods=(Method("observed"),),
            labels_predicted=goal is None,
            takes_one_output=True,
        )
        super().__init__(call)

    def _threat(self, second: Sighting, given: StatedThreat) -> Threat:
        low, high = ball.box(second.of_samples(self.clean), second.points)
        threat = Threat(self.clean, math.inf, math.inf)
        if not isinstance(low, Tensor):
            threat = replace(threat, low=low, high=high)
        space = self.origin.readings[0].space
        feasible = given.feasible
        if feasible is None:
            return threat
        return replace(threat, feasible=lambda *both: feasible(*map(space.from_model, both)))

    @property
    def goal(self) -> Goal:
        assert self.recorder.goal is not None
        return self.recorder.goal

    def replay(self, early: EarlyQueries) -> None:
        """Catch the recorder up."""
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.recorder.predict_labels()
                step = early.first_step(self._first, self._first)
                self.recorder.observe_gradient(step.first, step.sent, step.samples)
        for copies in early.within(self.function.frame):
            self.take(copies)
        self.note_operations()
        self.origin.forget_iterates()

    def is_on(self, network: Network) -> bool:
        """Return whether it is the attacked model, or a copy of it."""
        key = network.parts, network.head
        if key not in self._copies:
            digests = {weights_digest(state_of(model.parts)) for model in (network, self.network)}
            self._copies[key] = len(digests) == 1 and network.head == self.network.head
        return self._copies[key]

    def is_calling(self, query: Query) -> bool:
        """Return whether the query comes from a function that was called on these samples."""
        frame = self.frame
        return bool(frame and query.depth_of(frame) is not None and self.origin.was_given_to(frame))

    def sight(self, query: Query) -> list[Sighting]:
        """Return the query's rows that are copies of the samples, mostly one step further on."""
        points = query.points
        if points.shape[1:] != self.clean.shape[1:]:
            return []
        before, *copies = self._previous
        again = replace(before, query=query)
        if (
            not copies
            and len(before.query.points) == len(points)
            and self.trail.is_step_away(again)
        ):
            return [again]
        copies = sightings(query, *match(points, self.clean, self.trail.latest.points), self.clean)
        if not copies and query.route == self._step_route and len(points) == len(self.clean):
            return [Sighting(query)]  # Steps as long as the box leave no likeness.
        return copies

    def goes_on_with(self, seen: Sighting) -> bool:
        """Return whether this is still the same attack on the same samples."""
        is_on_samples = self.is_calling(seen.query) or self._has_same_samples(seen)
        return is_on_samples and not self._is_another_attack(seen)

    def _has_same_samples(self, seen: Sighting) -> bool:
        query = seen.query
        has_gradient = self._previous[0].query.backward.happened
        is_step = has_gradient and self.trail.is_step_away(seen)
        if is_step and query.route != self._step_route:
            return True  # The program may keep its result where it kept the inputs.
        if self.origin.is_replaced(query):
            return False
        if is_step and seen.samples is None:
            return True
        if self.origin.has_nearer(query.points):
            return False
        is_known = query.takes_gradient and self.endings.knows(query.route)
        if (is_known or has_gradient) and self.origin.is_held(query):
            return True
        references = self.clean, self.trail.iterate
        return any(is_near(seen.points, seen.of_samples(points)) for points in references)

    def _is_another_attack(self, seen: Sighting) -> bool:
        """After a scored result there may come another loop, or the same under other settings."""
        query = seen.query
        trail = self.trail
        if not (self.listening and self._has_scored()):
            return False
        # The loop is over if it was scored once at its end, and not at each step.
        is_closed = not any(self.endings.monitors(scoring.route) for scoring in self.scorings)
        is_closed = is_closed and not self.is_calling(query)
        if not self.gradients:
            return is_closed and query.route in (self._first.query.route, self._step_route)
        if not query.takes_gradient or not self._is_restart(seen):
            return False
        if is_closed and query.route == self._step_route:
            return True  # Each restart of an inline loop is a call of its own.
        if query.route == self._step_route or seen.samples is not None:
            steps = trail.steps if trail.steps > 1 else 0
            return self.function.is_reconfigured(steps, trail.step_size, *self._reach())
        # Within a first step, a further term of the loss may look the same.
        has_terms = any(scoring.takes_gradient for scoring in self.scorings)
        may_be_term = has_terms or query.depth_of(self.frame)
        is_term = may_be_term and self.is_calling(query) and trail.steps < 2
        return not is_term and not self.endings.knows(query.route)

    def _has_scored(self) -> bool:
        """Return whether a point beyond its latest step has been scored."""
        scored = (query.points for query in self.scorings if not query.backward.happened)
        return any(not is_same(points, self.trail.iterate) for points in scored)

    def _reach(self) -> tuple[float, float]:
        """Return how far its latest points lie, in Linf and in L2."""
        scored = [query.points for query in self.scorings if query.points.shape == self.clean.shape]
        points = scored[-1] if scored else self.trail.latest.points
        change = flat(points - self.clean).nan_to_num(0, 0, 0).float()
        return float(change.abs().max()), float(change.norm(dim=1).max())

    def _is_restart(self, seen: Sighting) -> bool:
        if self.trail.is_restart(seen):
            return True
        if not self._has_scored() or self.trail.is_step_away(seen):
            return False
        return not is_same(seen.points, seen.of_samples(self.trail.latest.points))

    def take(self, copies: list[Sighting]) -> None:
        seen = copies[0]
        query = copies[0].query
        if not self.listening:
            self.trail.iterate = seen.onto(self.trail.iterate, seen.points)
            self._previous = copies
            return
        with self.guarded():
            self._count_gradients()
            if query.takes_gradient:
                self._waiting.append(query)
                query.backward.keeps = False
            elif self._scores_inputs(seen):
                return
            self._previous = copies
            self.latest_moment = query.moment
            is_same_line = (
                query.route == self._step_route and query.network.parts == self.network.parts
            )
            is_attacked_model = is_same_line or self.is_on(query.network)
            is_attacked_model &= query.scores.shape[1] == self._first.scores.shape[1]
            if is_attacked_model:
                self.uses.setdefault(query.route, query.uses)
            if is_attacked_model or query.uses.as_classes or query.uses.are_read:
                is_step = self._sort_in(seen, is_attacked_model)
                self._record(copies, is_attacked_model, is_step)

    def note_operations(self) -> None:
        """Keep the operations that led to its latest step, and those since."""
        latest = threads.thread.projections.since(self._first.query.operations)
        self.operations = list(dict.fromkeys([*self._step_operations, *latest]))

    def _scores_inputs(self, seen: Sighting) -> bool:
        clean = seen.of_samples(self.clean)
        if not is_same(seen.points, clean):
            return False
        return bool(self.scorings) or not is_same(clean, seen.of_samples(self.trail.iterate))

    def _sort_in(self, seen: Sighting, is_attacked_model: bool) -> bool:
        """Take it as a step or as a scoring. Return whether it is a step with a gradient."""
        query = seen.query
        is_elsewhere = (
            is_attacked_model and query.takes_gradient and query.route != self._step_route
        )
        if is_elsewhere and self.gradients and self._has_scored() and self._is_restart(seen):
            self._step_route = query.route  # The attack has a further phase.
        if is_attacked_model and query.route == self._step_route:
            is_restart = query.takes_gradient and self._is_restart(seen)
            if is_restart:
                self.endings.restarts += 1
                self.recorder.close_run()
                self.recorder.open_run(None, self.calls[0].methods[0])
            self.trail.step(seen, is_restart)
            self.latest_steps.append(seen)
            self.scorings.clear()
            self._step_operations = threads.thread.projections.since(self._first.query.operations)
            self.operations = self._step_operations
            return query.takes_gradient
        if not any(
            other.route == query.route and other.backward.happened for other in self._waiting
        ):
            if not self.scorings:
                self.note_operations()
            self.scorings.append(query)
            self.function.forget_running_values()
        return False

    def _record(self, copies: list[Sighting], is_attacked_model: bool, is_step: bool) -> None:
        for seen in copies:
            points = seen.points
            scores = seen.scores
            goal = self.goal if seen.samples is None else self.goal.select(seen.samples)
            if goal.has_tags:
                if scores.shape != goal.labels.shape:
                    continue
                scores = self.calls[0].model.readout(scores, len(scores))
            elif not is_attacked_model and int(goal.labels.max()) >= scores.shape[1]:
                continue
            judged = replace(goal, reject=None) if self.recorder.has_detector else goal
            scored = BestPoints(points, judged.rank(scores), goal.class_of(scores))
            if is_attacked_model:
                with self._judging():
                    is_iterate = is_step and not seen.is_copy
                    self.recorder.observe(points, scores, is_iterate, seen.samples)
                self.trail.add(seen, scored)
            self.endings.add(seen, scored, is_attacked_model)

    def _judging(self) -> AbstractContextManager[None]:
        if self.recorder.has_judge:
            return threads.thread.latest_passes.protected()
        return nullcontext()

    def _count_gradients(self) -> None:
        for query in self._waiting:
            query.backward.end()
            if query.backward.happened and query.leaves:
                if query.route == self._step_route:
                    self.gradients += 1
                self.penalties.add(query.backward.penalty)
                query.leaves = []

    def stop_recording(self) -> None:
        self._count_gradients()
        self.frame = None

    def result_in(self, query: Query) -> Tensor | None:
        """Return the query's row for each sample, if those are one step beyond the latest."""
        iterate = self.trail.latest.points
        if query.points.shape[1:] != iterate.shape[1:] or len(query.points) < len(iterate):
            return None
        points = query.points[match(iterate, query.points)[0]]
        is_result = self.trail.is_step_away(Sighting(replace(query, points=points)))
        return points if is_result and not is_same(points, self.clean) else None

    def last_points(self) -> Tensor | None:
        """Return the points that it ends on, or None if it has stepped on from its last query."""
        self._count_gradients()
        points = self.endings.last_points(is_search=not self.gradients)
        if points is None and not (self._waiting and self._waiting[-1].backward.happened):
            return self.trail.latest.points
        return points


def _further_inputs(query: Query) -> dict[int | str, Tensor]:
    """Return the model's other arguments that have a row for each sample.

    With as many samples as classes, one may have a row for each class instead, as CLIP's texts do.
    """
    network = query.network
    rows, classes = query.scores.shape
    further = network.further_inputs(rows)
    if not further or rows != classes:
        return further
    protected = threads.thread.latest_passes.protected()
    with protected, isolated(state_of(network.parts), 0), torch.no_grad():
        output = network(query.points[:1], {key: value[:1] for key, value in further.items()})
        try:
            has_all_classes = network.model().readout(output, 1).shape[1] == classes
        except (TypeError, ValueError):
            has_all_classes = False
    return further if has_all_classes else {}
