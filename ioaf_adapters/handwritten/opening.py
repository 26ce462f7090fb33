"""The first queries on some samples, kept until they show whether an attack makes them."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .labels import FirstStep
from .matching import Sighting, in_order, is_near, is_same, is_tidied, match, sightings
from .origin import Origin
from .query import Frames, Query
from .results import find

_KEPT, _FIRST_KEPT = 16, 4  # queries


class Opening:
    """`returns` has what the functions around its queries have returned, innermost first."""

    def __init__(self, origin: Origin, floor: FrameType | None = None) -> None:
        """`floor` is a frame that is known to be part of the attack."""
        self.origin, self.floor = origin, floor
        self.queries: list[list[Sighting]] = []
        self.returns: dict[FrameType, Any] = {}
        self.dropped_rows = self.dropped_gradients = 0
        self.other_gradients: list[tuple[Frames, int, object]] = []  # that no query had
        self.frames: set[FrameType] = set()
        self._latest = origin.clean

    @property
    def is_full(self) -> bool:
        return len(self.queries) >= _KEPT

    @property
    def has_failed(self) -> bool:
        """Whether a backward pass reached a query's scores, and not its input."""
        backward = self.first.query.backward
        return backward.sent is not None and backward.gradient is None

    @property
    def sightings(self) -> list[Sighting]:
        return [each[0] for each in self.queries]

    @property
    def differentiated(self) -> list[Sighting]:
        return [each for each in self.sightings if each.query.backward.happened]

    @property
    def first(self) -> Sighting:
        return (self.differentiated or self.sightings)[0]

    def detector_beside(self, query: Query) -> Query | None:
        """Of its first query and this, the one with a single output, if one loss may take both."""
        first = self.first.query
        singles = [each for each in (first, query) if each.network.readout.is_single]
        is_pair = len(singles) == 1 and not first.backward.happened
        return singles[0] if is_pair and is_same(first.points, query.points) else None

    def sight(self, query: Query) -> list[Sighting]:
        """Its rows that are copies of the samples."""
        clean = self.origin.clean
        if query.points.shape[1:] != clean.shape[1:]:
            return []
        if len(query.points) == len(clean) and in_order(query.points, clean) is not None:
            return [Sighting(query)]
        return sightings(query, *match(query.points, clean, self._latest), clean)

    def as_given(self, query: Query) -> list[Sighting]:
        """Its rows as the samples, whatever they hold: steps as long as the box leave no copy."""
        return [Sighting(query)] * (query.points.shape == self.origin.clean.shape)

    def add(self, found: list[Sighting]) -> None:
        found[0].query.keep()
        self._latest = found[0].onto(self._latest, found[0].points)
        self.queries.append(found)
        if len(self.queries) > _KEPT:
            dropped = self.queries.pop(_FIRST_KEPT)[0].query
            dropped.backward.end()
            self.dropped_rows += len(dropped.points)
            self.dropped_gradients += dropped.backward.happened
        self.frames = {frame for each in self.sightings for frame, _ in each.query.frames}
        self.returns = {frame: it for frame, it in self.returns.items() if frame in self.frames}

    def end(self) -> None:
        for each in self.sightings:
            each.query.backward.end()

    def by_sample(self, seen: Sighting, values: Tensor) -> Tensor:
        """A sighting's values, with NaN for the samples that it lacks."""
        return seen.onto(values.new_full((len(self._latest), *values.shape[1:]), torch.nan), values)

    def is_within(self, query: Query) -> bool:
        """Whether a function that was called on the samples makes this query."""
        return any(self.origin.was_given_to(frame) for frame, _ in query.frames)

    def is_aside(self, seen: Sighting) -> bool:
        """Whether it merely scores the inputs again."""
        known = self.origin.clean, self.by_sample(self.first, self.first.points)
        return any(is_same(seen.points, seen.of_samples(each)) for each in known)

    def is_over(self, seen: Sighting) -> bool:
        """Of a query that follows no gradient: whether it begins something else."""
        query, origin, begun = seen.query, self.origin, self.first
        if not self.differentiated and (query.takes_gradient or begun.query.takes_gradient):
            is_one_loss = begun.query.backward.is_pending and len(seen.points) == len(begun.points)
            if not is_one_loss:  # the queries so far merely scored the inputs
                return True
        if self.is_within(query):
            return False
        if origin.is_replaced(query, bool(self.differentiated)) or origin.has_nearer(query.points):
            return True
        return not origin.is_held(query) and not is_near(seen.points, seen.of_samples(origin.clean))

    def first_step(self, first: Sighting, then: Sighting) -> FirstStep:
        later, sent = first.of_samples(self.by_sample(then, then.scores)), first.query.backward.sent
        if sent is not None:
            sent = first.of_query(sent) if sent.shape == first.query.scores.shape else None
        samples = first.of_samples(torch.arange(len(self._latest), device=later.device))
        later = later if later.shape == first.scores.shape else first.scores
        return FirstStep(samples, first.scores, sent, later)

    def attack_frame(self, followed: Sighting, seen: Sighting) -> FrameType:
        """The innermost function that makes both queries, and those of any outer attack."""
        frames, query = [frame for frame, _ in followed.query.frames], seen.query
        shared = [it for it in frames if query.depth_of(it) is not None] or frames[-1:]
        if self.floor is not None and self.floor in shared:
            return self.floor
        if outer := [it.query for it in self.sightings if it.query.backward.is_pending]:
            around = (it for it in shared if all(each.depth_of(it) is not None for each in outer))
            return next(around, shared[0])
        ended = frames[: frames.index(shared[0])] * (query.place != followed.query.place)
        return next((it for it in reversed(ended) if self._has_stepped(it, seen)), shared[0])

    def _has_stepped(self, frame: FrameType, seen: Sighting) -> bool:
        """Whether this function was given the samples, and has returned an attack's result."""
        clean = self.origin.clean
        found = find(self.returns.get(frame), self.origin, points := seen.onto(clean, seen.points))
        if found is None or not self.origin.was_given_to(frame):
            return False
        return is_tidied(points, found.points, clean) or found.is_step_from(clean)

    def within(self, frame: FrameType) -> Sequence[list[Sighting]]:
        """The queries that this function made, from its first gradient on."""
        own = [each for each in self.queries if each[0].query.depth_of(frame) is not None]
        start = next((at for at, it in enumerate(own) if it[0].query.takes_gradient), 0)
        return own[start:]
