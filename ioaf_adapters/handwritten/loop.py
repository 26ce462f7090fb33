"""Records one hand-written attack on one batch, from its first query to its last.

A *query* is one forward pass of a model, and its *route* is the chain of source lines that led to
it. A `Loop` does for a hand-written attack what an adapter does for a library's: it chooses the
goal, and gives each query to a recorder. It also answers what a library would have told us:

- `match_rows` says which rows of a query are copies of the attack's samples.
- `goes_on_with` says whether a query still belongs to this call, or begins another one.
- `take` sorts a query into the attack's *steps*, which all come by one route, or its *scorings*,
  which are its other queries. A leap between two steps is a restart.

The points stay in the model's own units, with no ball. `description` decides those afterwards.
"""

import math
from collections import deque
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor

from ..adapters.interceptor import Interceptor
from ..core import BestPoints, Goal, Model, Threat, flat, is_same, isolated, state_of
from ..evaluation.criteria import judged_by
from ..evaluation.identity import weights_digest
from ..evaluation.options import Options, StatedThreat
from ..indicators.unjudged import LossPath
from ..recording import Call, Method
from . import ball, labels, other_goals
from .early_queries import EarlyQueries
from .endings import Endings
from .function import Function
from .matching import MatchedRows, group_by_sample, is_near, match
from .observing import threads
from .observing.network import Network
from .observing.projections import KeptOperation
from .observing.query import Penalty, Query, Uses
from .series import Series
from .trail import Trail
from .unjudged import LossLog

_MOST_KEPT = 16  # So many queries may wait for their gradients or for the attack's end.
_REACH = 3  # A result lies at most so many times as far from the inputs as the latest step.


class Loop(Interceptor):
    """Records the queries of one call of an attack.

    `scorings` are the queries since its latest step. `operations` are the clamps and norms that may
    be its projection, and `penalties` the further terms of its loss.
    """

    def __init__(
        self,
        early: EarlyQueries,
        step: tuple[MatchedRows, MatchedRows],
        function: Function,
        series: Series,
        stated: StatedThreat,
        options: Options,
    ) -> None:
        """Choose the attack's goal. The second query of `step` has moved on from the first."""
        self.origin = early.origin
        self.clean = early.origin.clean
        self.function = function
        self.frame: FrameType | None = function.frame
        first = _first_query(early, function.frame)
        self._first = first
        self.network = first.query.network
        self.trail = Trail(self.clean, is_ball_known=series.keeps_to_ball)
        self.endings = Endings(self.clean, self.trail)
        self.scorings: deque[Query] = deque(maxlen=_MOST_KEPT)
        self.latest_steps: deque[MatchedRows] = deque(maxlen=2)
        self.uses: dict[int, Uses] = {}  # This says how each route's first scores were used.
        self.operations: list[KeptOperation] = []
        self.latest_moment = first.query.moment
        self.gradients = early.dropped_gradients
        self.dropped_rows = early.dropped_rows
        self.losses = LossLog()
        self.penalties: set[Penalty | None] = set()
        # This says of each network so far whether it is the attacked one, or a copy of that.
        self._copies: dict[Hashable, bool] = {(self.network.parts, self.network.head): True}
        stepping = step[0] if self.is_attacked_network(step[0].query.network) else first
        self._step_route = stepping.query.route
        self._previous = [step[0]]
        self._waiting: deque[Query] = deque(maxlen=_MOST_KEPT)
        self._step_operations: list[KeptOperation] = []

        # What only an inner function holds is one of the attack's queries, and not its inputs.
        depth = first.query.depth_of(function.frame)
        inner_frames = [frame for frame, _ in first.query.frames[:depth]]
        self.has_sure_inputs = self.origin.is_held_by(first.query.frames[len(inner_frames) :])

        candidates = [option for option in self.origin.labels if option.frame not in inner_frames]
        first_step = early.first_step(first, step[1])
        goal = labels.choose_goal(
            candidates or self.origin.labels,
            first_step,
            self.frame,
            is_inline=function.inline,
            history=series.agreement,
        )
        self.has_sure_labels = labels.are_sure(goal, self.origin.labels, first_step)
        # A model with one output is a classifier only if a binary loss uses labels on it.
        is_binary = goal is not None and first_step.is_binary_loss_on(goal.labels)
        self._first_reach = 0.0 if first.query.of_classes else self._largest_change(step[1])
        self._ascent = first_step.ascent
        # This is set unless the model is a classifier, or may yet turn out to be one.
        self.other_goal: other_goals.OtherGoal | None = None
        if self.network.readout.is_single and not is_binary:
            self.other_goal = other_goals.OtherGoal.unjudged()
        if not first.query.of_classes:
            listed = [
                candidate
                for candidate in self.origin.references
                if candidate.variable.frame not in inner_frames
            ]
            self.other_goal = other_goals.choose(options, listed, (first, step[1]), function.frame)
        has_tags = goal is not None and goal.has_tags
        self.has_binary_loss = is_binary and (self.network.readout.is_single or has_tags)

        is_whole = first.samples is None and len(first.query.points) == len(self.clean)
        # These are the model's other arguments that have a row for each sample.
        self.further: dict[int | str, Tensor] = {}
        if is_whole:
            self.further = _further_inputs(first.query)
        call = Call(
            attack=function.name,
            settings={},
            model=self.network.model(),
            threat=self._threat(step[1], stated),
            goal=goal,
            methods=(Method("observed"),),
            labels_predicted=goal is None,
            takes_one_output=True,
        )
        if self.other_goal:
            call = judged_by(call, self.other_goal.criterion, self.other_goal.references)
        super().__init__(call)
        if self.other_goal:
            self.error = self.other_goal.error

    @property
    def is_unjudged(self) -> bool:
        """This is true if we have known from the start that we cannot judge the attack."""
        return self.other_goal is not None and self.other_goal.is_unjudged

    @property
    def first_query(self) -> Query:
        return self._first.query

    def loss_path(self, result: Tensor | None) -> LossPath:
        return self.losses.path(self._first.query, len(self.clean), self._ascent, result)

    def _threat(self, second: MatchedRows, stated: StatedThreat) -> Threat:
        """Return a threat model with no ball, and with the box that the `second` query shows."""
        low, high = ball.box(second.of_samples(self.clean), second.points)
        threat = Threat(self.clean, math.inf, math.inf)
        if not isinstance(low, Tensor):
            threat = replace(threat, low=low, high=high)
        space = self.origin.guesses[0].space
        feasible = stated.feasible
        if feasible is None:
            return threat

        def is_feasible(*batches: Tensor) -> Any:
            return feasible(*map(space.from_model, batches))

        return replace(threat, feasible=is_feasible)

    @property
    def goal(self) -> Goal:
        assert self.recorder.goal is not None
        return self.recorder.goal

    def replay(self, early: EarlyQueries) -> None:
        """Give the recorder the queries that the attack made before we knew it to be one."""
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.recorder.predict_labels()
                step = early.first_step(self._first, self._first)
                self.recorder.observe_gradient(step.first, step.score_gradient, step.samples)
        for copies in early.within(self.function.frame):
            self.take(copies)
        self.note_operations()
        self.origin.forget_iterates()

    def is_attacked_network(self, network: Network) -> bool:
        """Return whether the network is the attacked model, or a copy of it."""
        key = network.parts, network.head
        if key not in self._copies:
            digests = {weights_digest(state_of(model.parts)) for model in (network, self.network)}
            self._copies[key] = len(digests) == 1 and network.head == self.network.head
        return self._copies[key]

    def is_calling(self, query: Query) -> bool:
        """Return whether the query comes from a function that was called on these samples."""
        frame = self.frame
        return bool(frame and query.depth_of(frame) is not None and self.origin.was_given_to(frame))

    def match_rows(self, query: Query) -> list[MatchedRows]:
        """Return the query's rows that are copies of the samples, mostly one step further on."""
        points = query.points
        if points.shape[1:] != self.clean.shape[1:]:
            return []
        before, *copies = self._previous
        again = replace(before, query=query)
        has_same_rows = not copies and len(before.query.points) == len(points)
        if has_same_rows and self.trail.is_step_away(again):
            return [again]
        copies = group_by_sample(
            query, *match(points, self.clean, self.trail.latest.points), self.clean
        )
        if not copies and query.route == self._step_route and len(points) == len(self.clean):
            return [MatchedRows(query)]  # Steps as long as the box leave no likeness.
        return copies

    def reaches(self, query: Query) -> bool:
        """Return whether the query is of the attack's kind, and lies about as near as its steps."""
        if query.of_classes != self._first.query.of_classes or self.is_unjudged:
            return False
        reach = float((self.trail.iterate - self.clean).nan_to_num(0, 0, 0).abs().max())
        for matched in self.match_rows(query)[:1]:
            return self._largest_change(matched) <= _REACH * max(reach, self._first_reach)
        return False

    def _largest_change(self, matched: MatchedRows) -> float:
        change = matched.points - matched.of_samples(self.clean)
        return float(change.nan_to_num(0, 0, 0).abs().max())

    def goes_on_with(self, matched: MatchedRows) -> bool:
        """Return whether this is still the same attack on the same samples."""
        query = matched.query
        if query.takes_gradient and query.of_classes != self._first.query.of_classes:
            return self.is_calling(query) and not query.of_classes
        is_on_samples = self.is_calling(matched.query) or self._has_same_samples(matched)
        return is_on_samples and not self._is_another_attack(matched)

    def _has_same_samples(self, matched: MatchedRows) -> bool:
        """Return whether the query is on the attack's samples, and not on a similar next batch."""
        query = matched.query
        has_gradient = self._previous[0].query.backward.happened
        is_step = has_gradient and self.trail.is_step_away(matched)
        if is_step and query.route != self._step_route:
            return True  # The program may keep its result where it kept the inputs.
        if self.origin.is_replaced(query):
            return False
        if is_step and matched.samples is None:
            return True
        if self.origin.has_nearer(query.points):
            return False
        is_known = query.takes_gradient and self.endings.knows(query.route)
        if (is_known or has_gradient) and self.origin.is_held(query):
            return True
        references = self.clean, self.trail.iterate
        return any(is_near(matched.points, matched.of_samples(points)) for points in references)

    def _is_another_attack(self, matched: MatchedRows) -> bool:
        """Return whether the query begins another call on the same samples.

        After a scored result there may come another loop, or the same one under other settings.
        """
        query = matched.query
        trail = self.trail
        if not (self.listening and self._has_scored()):
            return False
        # The loop is over if it was scored once at its end, and not at each step.
        is_closed = not any(self.endings.monitors(scoring.route) for scoring in self.scorings)
        is_closed = is_closed and not self.is_calling(query)
        if not self.gradients:
            return is_closed and query.route in (self._first.query.route, self._step_route)
        if not query.takes_gradient or not self._is_restart(matched):
            return False
        if is_closed and query.route == self._step_route:
            return True  # Each restart of an inline loop is a call of its own.
        if query.route == self._step_route or matched.samples is not None:
            steps = trail.steps if trail.steps > 1 else 0
            return self.function.is_reconfigured(steps, trail.step_size, *self._reach())
        # Within a first step, a further term of the loss may look the same.
        has_terms = any(scoring.takes_gradient for scoring in self.scorings)
        may_be_term = has_terms or query.depth_of(self.frame)
        is_term = may_be_term and self.is_calling(query) and trail.steps < 2
        return not is_term and not self.endings.knows(query.route)

    def _has_scored(self) -> bool:
        """Return whether the attack has scored a point beyond its latest step."""
        scored = (query.points for query in self.scorings if not query.backward.happened)
        return any(not is_same(points, self.trail.iterate) for points in scored)

    def _reach(self) -> tuple[float, float]:
        """Return how far the attack's latest points lie from the inputs, in Linf and in L2."""
        scored = [query.points for query in self.scorings if query.points.shape == self.clean.shape]
        points = scored[-1] if scored else self.trail.latest.points
        change = flat(points - self.clean).nan_to_num(0, 0, 0).float()
        return float(change.abs().max()), float(change.norm(dim=1).max())

    def _is_restart(self, matched: MatchedRows) -> bool:
        if self.trail.is_restart(matched):
            return True
        if not self._has_scored() or self.trail.is_step_away(matched):
            return False
        return not is_same(matched.points, matched.of_samples(self.trail.latest.points))

    def take(self, copies: list[MatchedRows]) -> None:
        """Record a query of the attack, given its rows that are `copies` of the samples."""
        matched = copies[0]
        query = copies[0].query
        if not self.listening:
            self.trail.iterate = matched.onto(self.trail.iterate, matched.points)
            self._previous = copies
            return
        with self.guarded():
            self._count_gradients()
            if not self._try_to_score(copies):
                return
            if query.takes_gradient:
                self._waiting.append(query)
                query.backward.keeps_gradients = False
            elif self._scores_inputs(matched):
                return
            self._previous = copies
            self.latest_moment = query.moment
            is_same_line = (
                query.route == self._step_route and query.network.parts == self.network.parts
            )
            is_attacked_model = is_same_line or self.is_attacked_network(query.network)
            classes = Goal.class_count(query.scores)
            is_attacked_model &= classes == Goal.class_count(self._first.scores)
            if is_attacked_model:
                self.uses.setdefault(query.route, query.uses)
            if is_attacked_model or query.uses.as_classes or query.uses.are_read:
                is_step = self._take_step_or_scoring(matched, is_attacked_model=is_attacked_model)
                self._record(copies, is_attacked_model=is_attacked_model, is_step=is_step)

    def _try_to_score(self, copies: list[MatchedRows]) -> bool:
        """Give a query its scores under the attack's goal. Return False if that cannot read it."""
        query = copies[0].query
        if query.of_classes != self._first.query.of_classes:
            return False
        if self.other_goal is None:
            return True
        if not self.is_attacked_network(query.network):
            return False
        if query.output is not None or self.is_unjudged:
            query.scores = self.other_goal.scores_of(copies)
        elif query.scores.shape[1] != self._first.scores.shape[1]:
            return False
        query.output = None
        return True

    def note_operations(self) -> None:
        """Keep the clamps and norms that led to the attack's latest step, and those since."""
        latest = threads.thread.projections.since(self._first.query.operations)
        self.operations = list(dict.fromkeys([*self._step_operations, *latest]))

    def _scores_inputs(self, matched: MatchedRows) -> bool:
        """Return whether the query scores the clean inputs, after the attack has left them."""
        clean = matched.of_samples(self.clean)
        if not is_same(matched.points, clean):
            return False
        return bool(self.scorings) or not is_same(clean, matched.of_samples(self.trail.iterate))

    def _take_step_or_scoring(self, matched: MatchedRows, *, is_attacked_model: bool) -> bool:
        """Take a query as a step or as a scoring. Return whether it is a step with a gradient."""
        query = matched.query
        is_elsewhere = (
            is_attacked_model and query.takes_gradient and query.route != self._step_route
        )
        if is_elsewhere and self.gradients and self._has_scored() and self._is_restart(matched):
            self._step_route = query.route  # The attack has a further phase.
        if is_attacked_model and query.route == self._step_route:
            is_restart = query.takes_gradient and self._is_restart(matched)
            if is_restart:
                self.endings.restarts += 1
                self.losses.restart()
                self.recorder.close_run()
                self.recorder.open_run(None, self.calls[0].methods[0])
            self.trail.step(matched, is_restart=is_restart)
            self.latest_steps.append(matched)
            self.scorings.clear()
            self._step_operations = threads.thread.projections.since(self._first.query.operations)
            self.operations = self._step_operations
            return query.takes_gradient
        # A route whose gradient has been taken gives a further term of the loss, and no scoring.
        same_route = (other for other in self._waiting if other.route == query.route)
        if not any(other.backward.happened for other in same_route):
            if not self.scorings:
                self.note_operations()
            self.scorings.append(query)
            self.function.forget_running_values()
        return False

    def _record(self, copies: list[MatchedRows], *, is_attacked_model: bool, is_step: bool) -> None:
        for matched in copies:
            points = matched.points
            scores = matched.scores
            goal = self.goal
            if matched.samples is not None:
                goal = goal.select(matched.samples)
            if goal.has_tags:
                if scores.shape != goal.labels.shape:
                    continue
                scores = self.calls[0].model.readout(scores, len(scores))
            elif not is_attacked_model and not goal.fits(scores):
                continue
            judged = goal
            if self.recorder.has_detector:  # These scores lack the detector's column.
                judged = replace(goal, reject=None)
            scored = BestPoints(points, judged.rank(scores), goal.class_of(scores))
            if is_attacked_model:
                with self._judging():
                    is_iterate = is_step and not matched.is_copy
                    self.recorder.observe(points, scores, is_iterate, matched.samples)
                self.trail.add(matched, scored)
            self.endings.add(matched, scored, is_attacked_model=is_attacked_model)

    def _judging(self) -> AbstractContextManager[None]:
        """Protect the program's latest passes, if the recorder queries another model itself."""
        if self.recorder.rescores_queries:
            return threads.thread.latest_passes.protected()
        return nullcontext()

    def _count_gradients(self) -> None:
        """Count the steps whose gradients have been taken by now, each of them once."""
        for query in self._waiting:
            query.backward.end()
            if query.backward.happened and query.leaves:
                if query.route == self._step_route:
                    self.gradients += 1
                    if not query.uses.as_classes or not query.of_classes:
                        self.losses.add(query)
                self.penalties.add(query.backward.penalty)
                query.leaves = []

    def stop_recording(self) -> None:
        """Finish counting, and let go of the attack's frame with all of its variables."""
        self._count_gradients()
        self.frame = None

    def result_in(self, query: Query) -> Tensor | None:
        """Return the query's row for each sample, if those are one step beyond the latest."""
        iterate = self.trail.latest.points
        if query.points.shape[1:] != iterate.shape[1:] or len(query.points) < len(iterate):
            return None
        points = query.points[match(iterate, query.points)[0]]
        is_result = self.trail.is_step_away(MatchedRows(replace(query, points=points)))
        if not is_result or is_same(points, self.clean):
            return None
        return points

    def last_points(self) -> Tensor | None:
        """Return the points that the attack ends on, or None if it never queried those."""
        self._count_gradients()
        points = self.endings.last_points(is_search=not self.gradients)
        if points is None and not (self._waiting and self._waiting[-1].backward.happened):
            return self.trail.latest.points
        return points


def _first_query(early: EarlyQueries, frame: FrameType) -> MatchedRows:
    """Return the function's first query with a gradient, preferring one that gives class scores."""
    made = [copies[0] for copies in early.within(frame)]
    differentiated = [matched for matched in made if matched.query.backward.happened]
    if not differentiated:
        return made[0]
    return max(differentiated, key=lambda matched: matched.query.uses.as_classes)


def _further_inputs(query: Query) -> dict[int | str, Tensor]:
    """Return the model's other arguments that have a row for each sample.

    With as many samples as classes, one may have a row for each class instead, as CLIP's texts do.
    """
    network = query.network
    rows, classes = query.scores.shape
    further = network.further_inputs(rows)
    if not further or rows != classes or not query.of_classes:
        return further
    protected = threads.thread.latest_passes.protected()
    with protected, isolated(state_of(network.parts), 0), Model.without_gradients():
        output = network(query.points[:1], {key: value[:1] for key, value in further.items()})
        try:
            has_all_classes = Goal.class_count(network.model().readout(output, 1)) == classes
        except (TypeError, ValueError):
            has_all_classes = False
    return further if has_all_classes else {}
