"""Keeps the first queries on some samples, until they show whether those are under attack.

A *query* is one forward pass of the model. One query with a gradient may just as well be training
or a saliency map, so `discovery` and `named` collect several here, and `following` judges them. If
they are an attack, `loop` replays them into its recording. Each is kept as a `MatchedRows`, which
says which of its rows are copies of which samples.

The early queries end when the program moves on to other samples, or goes from scoring them to
taking gradients. The attack is the innermost function that makes two successive queries, unless a
function that has ended between them was given the samples and returned a result.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core import is_same
from .labels import FirstStep
from .matching import (
    MatchedRows,
    cosine,
    group_by_sample,
    in_order,
    is_clipped_or_rounded,
    is_near,
    match,
)
from .observing.query import Frames, Query
from .origin import Origin
from .results import find_result

_KEPT = 16  # At most this many queries are kept.
_FIRST_KEPT = 4  # This many of them are the earliest, and the others the latest.


class EarlyQueries:
    """Holds the queries on the samples of one `origin`, which knows their clean inputs.

    Each entry of `queries` has the nearest copy of each sample first, and then any further copies
    in the same query.
    """

    def __init__(self, origin: Origin, outer_frame: FrameType | None = None) -> None:
        self.origin = origin
        self.outer_frame = outer_frame  # This frame is known to be part of the attack.
        self.queries: list[list[MatchedRows]] = []
        self.frames: set[FrameType] = set()  # These functions made the kept queries.
        self.returns: dict[FrameType, Any] = {}  # They returned these values, innermost first.
        self.dropped_rows = 0
        self.dropped_gradients = 0
        self.other_gradients: list[tuple[Frames, int, object]] = []  # These belong to no query.
        self._latest = origin.clean

    @property
    def is_full(self) -> bool:
        return len(self.queries) >= _KEPT

    @property
    def has_failed(self) -> bool:
        """This is true if a backward pass reached the first query's scores, but not its input."""
        backward = self.first.query.backward
        return backward.score_gradient is not None and backward.input_gradient is None

    @property
    def matches(self) -> list[MatchedRows]:
        return [copies[0] for copies in self.queries]

    @property
    def differentiated(self) -> list[MatchedRows]:
        """These are the queries that a backward pass has reached."""
        return [matched for matched in self.matches if matched.query.backward.happened]

    @property
    def first(self) -> MatchedRows:
        """This is the first query whose gradient was taken, or else the first of all."""
        return (self.differentiated or self.matches)[0]

    def match_rows(self, query: Query) -> list[MatchedRows]:
        """Return the query's rows that are copies of the samples."""
        clean = self.origin.clean
        if query.points.shape[1:] != clean.shape[1:]:
            return []
        if len(query.points) == len(clean) and in_order(query.points, clean) is not None:
            return [MatchedRows(query)]
        return group_by_sample(query, *match(query.points, clean, self._latest), clean)

    def as_given(self, query: Query) -> list[MatchedRows]:
        """Assume that the rows are the samples, since steps as long as the box leave no copy."""
        if query.points.shape != self.origin.clean.shape:
            return []
        return [MatchedRows(query)]

    def add(self, copies: list[MatchedRows]) -> None:
        """Keep a query. If there are too many, drop one from the middle, and count what it had."""
        nearest = copies[0]
        self._latest = nearest.onto(self._latest, nearest.points)
        self.queries.append(copies)
        if len(self.queries) > _KEPT:
            dropped = self.queries.pop(_FIRST_KEPT)[0].query
            dropped.backward.end()
            self.dropped_rows += len(dropped.points)
            if dropped.backward.happened:
                self.dropped_gradients += 1
        self.frames = set()
        for matched in self.matches:
            self.frames.update(frame for frame, _ in matched.query.frames)
        for frame in self.returns.keys() - self.frames:
            del self.returns[frame]

    def end(self) -> None:
        """Take our hooks off the inputs of these queries."""
        for matched in self.matches:
            matched.query.backward.end()

    def by_sample(self, matched: MatchedRows, values: Tensor) -> Tensor:
        """Spread a query's values over all samples, with NaN for the samples that it lacks."""
        missing = values.new_full((len(self._latest), *values.shape[1:]), torch.nan)
        return matched.onto(missing, values)

    def is_within(self, query: Query) -> bool:
        """Return whether a function that was called on the samples makes this query."""
        return any(self.origin.was_given_to(frame) for frame, _ in query.frames)

    def repeats_known_points(self, matched: MatchedRows) -> bool:
        """Return whether the query merely scores the clean inputs or the first points again."""
        known = self.origin.clean, self.by_sample(self.first, self.first.points)
        return any(is_same(matched.points, matched.of_samples(points)) for points in known)

    def is_over(self, matched: MatchedRows) -> bool:
        """Return whether a query that follows no gradient begins something else."""
        query = matched.query
        first = self.first
        if not self.differentiated and (query.takes_gradient or first.query.takes_gradient):
            has_same_size = len(matched.points) == len(first.points)
            is_one_loss = has_same_size and first.query.backward.is_pending
            if not is_one_loss:  # The queries so far merely scored the inputs.
                return True
        if self.is_within(query):
            return False
        is_replaced = self.origin.is_replaced(query, by_all=bool(self.differentiated))
        if is_replaced or self.origin.has_nearer(query.points):
            return True
        if self.origin.is_held(query):
            return False
        return not is_near(matched.points, matched.of_samples(self.origin.clean))

    def first_step(self, first: MatchedRows, then: MatchedRows) -> FirstStep:
        """Return what two successive queries show about the labels, on the first one's samples."""
        score_gradient = first.query.backward.score_gradient
        if score_gradient is not None and score_gradient.shape == first.query.scores.shape:
            score_gradient = first.of_query(score_gradient)
        else:
            score_gradient = None
        next_scores = first.of_samples(self.by_sample(then, then.scores))
        samples = first.of_samples(torch.arange(len(self._latest), device=next_scores.device))
        if next_scores.shape != first.scores.shape:
            next_scores = first.scores
        loss_labels = first.query.uses.labels
        if loss_labels is not None:
            loss_labels = first.of_query(loss_labels)
        ascent = 0.0
        gradient = first.query.backward.input_gradient
        if gradient is not None and gradient.shape == first.query.points.shape:
            step = first.of_samples(self.by_sample(then, then.points)) - first.points
            ascent = cosine(step.sign(), first.of_query(gradient).sign())
        return FirstStep(samples, first.scores, score_gradient, next_scores, loss_labels, ascent)

    def attack_frame(self, followed_query: MatchedRows, matched: MatchedRows) -> FrameType:
        """Return the function that is the attack, given a query and the one that it followed."""
        frames = [frame for frame, _ in followed_query.query.frames]
        shared = [frame for frame in frames if matched.query.depth_of(frame) is not None]
        shared = shared or frames[-1:]
        if self.outer_frame is not None and self.outer_frame in shared:
            return self.outer_frame
        # A query that still awaits its gradient belongs to an outer attack, which is the real one.
        pending = [kept.query for kept in self.matches if kept.query.backward.is_pending]
        if pending:
            for frame in shared:
                if all(query.depth_of(frame) is not None for query in pending):
                    return frame
        elif matched.query.route != followed_query.query.route:
            for frame in reversed(frames[: frames.index(shared[0])]):
                if self._has_returned_result(frame, matched):
                    return frame
        return shared[0]

    def _has_returned_result(self, frame: FrameType, matched: MatchedRows) -> bool:
        clean = self.origin.clean
        points = matched.onto(clean, matched.points)
        result = find_result(self.returns.get(frame), self.origin, points)
        if result is None or not self.origin.was_given_to(frame):
            return False
        return is_clipped_or_rounded(points, result.points, clean) or result.is_step_from(clean)

    def within(self, frame: FrameType) -> Sequence[list[MatchedRows]]:
        """Return the queries that this function made, from its first gradient on."""
        made = [copies for copies in self.queries if copies[0].query.depth_of(frame) is not None]
        for position, copies in enumerate(made):
            if copies[0].query.takes_gradient:
                return made[position:]
        return made
