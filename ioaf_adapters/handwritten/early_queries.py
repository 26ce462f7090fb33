"""Keeps the first queries on some samples, until they show whether those are under attack.

They end when the program moves on to other samples, or goes from scoring them to taking gradients.
The attack is the innermost function that makes two successive queries, unless a function that has
ended between them was given the samples and returned a result.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core import is_same
from .labels import FirstStep
from .matching import Sighting, cosine, in_order, is_near, is_tidied, match, sightings
from .observing.query import Frames, Query
from .origin import Origin
from .results import find

_KEPT = 16  # At most this many queries are kept.
_FIRST_KEPT = 4  # This many of them are the earliest, and the others the latest.


class EarlyQueries:
    def __init__(self, origin: Origin, outer_frame: FrameType | None = None) -> None:
        self.origin = origin
        self.outer_frame = outer_frame  # This frame is known to be part of the attack.
        self.queries: list[list[Sighting]] = []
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
        return backward.sent is not None and backward.gradient is None

    @property
    def sightings(self) -> list[Sighting]:
        return [copies[0] for copies in self.queries]

    @property
    def differentiated(self) -> list[Sighting]:
        return [seen for seen in self.sightings if seen.query.backward.happened]

    @property
    def first(self) -> Sighting:
        return (self.differentiated or self.sightings)[0]

    def sight(self, query: Query) -> list[Sighting]:
        """Return the query's rows that are copies of the samples."""
        clean = self.origin.clean
        if query.points.shape[1:] != clean.shape[1:]:
            return []
        if len(query.points) == len(clean) and in_order(query.points, clean) is not None:
            return [Sighting(query)]
        return sightings(query, *match(query.points, clean, self._latest), clean)

    def as_given(self, query: Query) -> list[Sighting]:
        """Assume that the rows are the samples, since steps as long as the box leave no copy."""
        return [Sighting(query)] if query.points.shape == self.origin.clean.shape else []

    def add(self, found: list[Sighting]) -> None:
        nearest = found[0]
        self._latest = nearest.onto(self._latest, nearest.points)
        self.queries.append(found)
        if len(self.queries) > _KEPT:
            dropped = self.queries.pop(_FIRST_KEPT)[0].query
            dropped.backward.end()
            self.dropped_rows += len(dropped.points)
            if dropped.backward.happened:
                self.dropped_gradients += 1
        self.frames = {frame for seen in self.sightings for frame, _ in seen.query.frames}
        for frame in self.returns.keys() - self.frames:
            del self.returns[frame]

    def end(self) -> None:
        for seen in self.sightings:
            seen.query.backward.end()

    def by_sample(self, seen: Sighting, values: Tensor) -> Tensor:
        """Spread a sighting's values over all samples, with NaN for those that it lacks."""
        return seen.onto(values.new_full((len(self._latest), *values.shape[1:]), torch.nan), values)

    def is_within(self, query: Query) -> bool:
        """Return whether a function that was called on the samples makes this query."""
        return any(self.origin.was_given_to(frame) for frame, _ in query.frames)

    def is_aside(self, seen: Sighting) -> bool:
        """Return whether the query merely scores the clean inputs or the first points again."""
        known = self.origin.clean, self.by_sample(self.first, self.first.points)
        return any(is_same(seen.points, seen.of_samples(points)) for points in known)

    def is_over(self, seen: Sighting) -> bool:
        """Return whether a query that follows no gradient begins something else."""
        query = seen.query
        first = self.first
        if not self.differentiated and (query.takes_gradient or first.query.takes_gradient):
            is_one_loss = first.query.backward.is_pending and len(seen.points) == len(first.points)
            if not is_one_loss:  # The queries so far merely scored the inputs.
                return True
        if self.is_within(query):
            return False
        is_replaced = self.origin.is_replaced(query, by_all=bool(self.differentiated))
        if is_replaced or self.origin.has_nearer(query.points):
            return True
        if self.origin.is_held(query):
            return False
        return not is_near(seen.points, seen.of_samples(self.origin.clean))

    def first_step(self, first: Sighting, then: Sighting) -> FirstStep:
        sent = first.query.backward.sent
        if sent is not None:
            sent = first.of_query(sent) if sent.shape == first.query.scores.shape else None
        next_scores = first.of_samples(self.by_sample(then, then.scores))
        samples = first.of_samples(torch.arange(len(self._latest), device=next_scores.device))
        if next_scores.shape != first.scores.shape:
            next_scores = first.scores
        loss_labels = first.query.uses.labels
        if loss_labels is not None:
            loss_labels = first.of_query(loss_labels)
        ascent = 0.0
        gradient = first.query.backward.gradient
        if gradient is not None and gradient.shape == first.query.points.shape:
            step = first.of_samples(self.by_sample(then, then.points)) - first.points
            ascent = cosine(step.sign(), first.of_query(gradient).sign())
        return FirstStep(samples, first.scores, sent, next_scores, loss_labels, ascent)

    def attack_frame(self, followed: Sighting, seen: Sighting) -> FrameType:
        """Return the function that is the attack, given a query and the one that it followed."""
        frames = [frame for frame, _ in followed.query.frames]
        shared = [frame for frame in frames if seen.query.depth_of(frame) is not None]
        shared = shared or frames[-1:]
        if self.outer_frame is not None and self.outer_frame in shared:
            return self.outer_frame
        # A query that still awaits its gradient belongs to an outer attack, which is the real one.
        pending = [kept.query for kept in self.sightings if kept.query.backward.is_pending]
        if pending:
            for frame in shared:
                if all(query.depth_of(frame) is not None for query in pending):
                    return frame
        elif seen.query.route != followed.query.route:
            for frame in reversed(frames[: frames.index(shared[0])]):
                if self._has_returned_result(frame, seen):
                    return frame
        return shared[0]

    def _has_returned_result(self, frame: FrameType, seen: Sighting) -> bool:
        clean = self.origin.clean
        points = seen.onto(clean, seen.points)
        result = find(self.returns.get(frame), self.origin, points)
        if result is None or not self.origin.was_given_to(frame):
            return False
        return is_tidied(points, result.points, clean) or result.is_step_from(clean)

    def within(self, frame: FrameType) -> Sequence[list[Sighting]]:
        """Return the queries that this function made, from its first gradient on."""
        made = [copies for copies in self.queries if copies[0].query.depth_of(frame) is not None]
        start = next((at for at, copies in enumerate(made) if copies[0].query.takes_gradient), 0)
        return made[start:]
