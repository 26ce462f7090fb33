"""The first queries on some samples, until they show whether an attack makes them."""

from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core import Goal, flat, precise
from .labels import FirstStep
from .matching import Sighting, cosine, is_near, is_same, is_tidied, match, sightings
from .origin import Origin
from .query import Frames, Query
from .results import find

_KEPT = 16  # queries
_FOLLOWING = 0.45  # of the features that moved: those along the gradient, less those against it
_FOLLOWING_FROM_AFAR = 0.9  # the same, for a query that is not near the inputs
# Among noisy queries: the least cosine with their summed gradient, and in deviations of chance.
_DRIFT, _BEYOND_CHANCE = 0.2, 4
_STRAIGHT = 0.999  # the least cosine
# A search without gradients takes at least so many steps, each shorter than this share of its
# distance. Some of them turn back, and most samples' margins fall.
_TRIES, _LOCAL, _TURN, _TURNING, _FALLING = 6, 0.8, 1.2, 0.15, 0.7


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

    def sight(self, query: Query, whole: bool = False) -> list[Sighting]:
        """None if its rows are no copies of the samples, unless they follow a gradient."""
        clean = self.origin.clean
        if query.points.shape[1:] != clean.shape[1:]:
            return []
        found = sightings(query, *match(query.points, clean, self._latest), clean)
        if found or len(query.points) != len(clean):
            return found
        is_wild = not self.queries or (whole and query.takes_gradient)
        return [Sighting(query)] if is_wild or self.follows(Sighting(query)) else []

    def add(self, found: list[Sighting]) -> None:
        found[0].query.keep()
        self._latest = found[0].onto(self._latest, found[0].points)
        self.queries.append(found)
        if len(self.queries) > _KEPT:
            dropped = self.queries.pop(_KEPT // 4)[0].query
            dropped.backward.end()
            self.dropped_rows += len(dropped.points)
            self.dropped_gradients += dropped.backward.happened
        self.frames = {frame for each in self.sightings for frame, _ in each.query.frames}
        self.returns = {frame: it for frame, it in self.returns.items() if frame in self.frames}

    def end(self) -> None:
        for each in self.sightings:
            each.query.backward.end()

    def is_within(self, query: Query) -> bool:
        """Whether a function that was called on the samples makes this query."""
        return any(self.origin.was_given_to(frame) for frame, _ in query.frames)

    def is_preceded(self, seen: Sighting) -> bool:
        """Whether its queries so far merely scored the inputs, and this one may begin an attack."""
        begun = self.first
        if self.differentiated or not (seen.query.takes_gradient or begun.query.takes_gradient):
            return False
        return not begun.query.backward.is_pending or len(seen.points) != len(begun.points)

    def is_over(self, seen: Sighting) -> bool:
        """Of a query that follows no gradient: whether it is of other samples, or comes after."""
        query, origin = seen.query, self.origin
        if self.is_within(query):
            return False
        if origin.is_replaced(query, bool(self.differentiated)) or origin.has_nearer(query.points):
            return True
        return not origin.is_held(query) and not is_near(seen.points, seen.of_samples(origin.clean))

    def followed_by_return(self) -> tuple[Sighting, FrameType] | None:
        """A single step whose result is returned as a point, with its function."""
        for frame, value in reversed(self.returns.items()):
            found = find(value, self.origin, self.origin.clean)
            if found and found.is_step_from(self.origin.clean):
                seen = Sighting(replace(self.first.query, points=found.points, leaves=[]))
                if self.follows(seen) and seen.scores.shape[0] == len(found.points):
                    return seen, frame
        return None

    def common_frame(self) -> FrameType:
        """The innermost function that makes all of its latest queries."""
        recent = [each.query for each in self.sightings[-_TRIES:]]
        frames = [frame for frame, _ in recent[0].frames]
        return next((it for it in frames if recent[-1].depth_of(it) is not None), frames[-1])

    def is_aside(self, seen: Sighting) -> bool:
        """Whether it merely scores the inputs again."""
        known = self.origin.clean, self._whole(self.first, self.first.points)
        return any(is_same(seen.points, seen.of_samples(each)) for each in known)

    def _whole(self, seen: Sighting, values: Tensor) -> Tensor:
        """With NaN for the samples that it lacks."""
        return seen.onto(
            values.new_full((len(self.origin.clean), *values.shape[1:]), torch.nan), values
        )

    def _gradient(self, seen: Sighting) -> Tensor | None:
        gradient, points = seen.query.backward.gradient, seen.query.points
        if gradient is None or gradient.numel() % points.numel():
            return None
        rows = precise(gradient).reshape(-1, *points.shape)[0]  # the first of a Jacobian's
        return self._whole(seen, seen.of_query(rows)).nan_to_num(0, 0, 0)

    def follows(self, seen: Sighting) -> Sighting | None:
        """The earlier query along whose gradient this one has moved."""
        pairs = ((each, self._gradient(each)) for each in self.differentiated)
        slopes = [(each, gradient) for each, gradient in pairs if gradient is not None]
        if not slopes or (not seen.query.takes_gradient and self.is_aside(seen)):
            return None
        points, clean, query = seen.points, seen.of_samples(self.origin.clean), seen.query
        # The next samples may merely resemble a step on the last.
        may_be_next = query.place == self.first.query.place and not self.is_within(query)
        may_be_next = may_be_next and self.origin.is_gone(query)
        for earlier, gradient in dict.fromkeys((slopes[-1], slopes[0])):
            start = seen.of_samples(self._whole(earlier, earlier.points))
            step, gradient = precise(points - start).nan_to_num(0, 0, 0), seen.of_samples(gradient)
            if any(abs(cosine(step, way)) > _STRAIGHT for way in (start, clean - start)):
                return None  # integrated gradients go straight from a baseline to the inputs
            votes, near = (
                step.sign() * gradient.sign(),
                not may_be_next and (is_near(points, start) or is_near(points, clean)),
            )
            if (
                not gradient.any() or points.isnan().any()
            ):  # with none to follow, it still asks again
                if near and not votes.any():
                    return earlier
            elif (
                votes.sum().abs()
                > (_FOLLOWING if near else _FOLLOWING_FROM_AFAR) * votes.abs().sum()
            ):
                return earlier
        if may_be_next:
            return None
        total = seen.of_samples(torch.stack([gradient for _, gradient in slopes]).sum(0))
        starts = torch.stack([precise(self._whole(each, each.points)) for each, _ in slopes])
        ways = [points - seen.of_samples(starts.nanmean(0))]
        ways += [points - clean] * (not seen.query.takes_gradient)
        needed = max(_DRIFT, _BEYOND_CHANCE / points.numel() ** 0.5)
        drifts = (abs(cosine(way, it)) > needed for way in ways for it in (total, total.sign()))
        is_result = (
            not seen.query.takes_gradient and len(slopes) > 1 and not self.is_within(seen.query)
        )
        return (
            slopes[0][0] if any(drifts) or (is_result and self._fallen(seen) >= _FALLING) else None
        )

    def _fallen(self, seen: Sighting) -> float:
        """The share of its samples whose margins are lower than at the first query."""
        first = self._whole(self.first, self.first.scores)
        if first.shape[1:] != seen.scores.shape[1:]:
            return 0
        first = seen.of_samples(first)
        goal = Goal(Goal.predicted(first))
        return float((goal.margin(seen.scores) < goal.margin(first)).float().mean())

    def is_search(self) -> bool:
        """Whether its queries, which took no gradient, adapt to their scores."""
        own = (
            it for it in self.sightings if it.query.network.parts == self.first.query.network.parts
        )
        recent = [each for each in list(own)[-_TRIES:] if not each.query.takes_gradient]
        if len(recent) < _TRIES:
            return False
        path = torch.stack([flat(precise(self._whole(each, each.points))) for each in recent])
        steps, strides = ((path[gap:] - path[:-gap]).norm(dim=2) for gap in (1, 2))
        far, moved = (path[1:] - flat(self.origin.clean)).norm(dim=2), steps > 0
        turns = (strides <= _TURN * steps[1:].maximum(steps[:-1]))[moved[1:] & moved[:-1]]
        if not len(turns) or turns.float().mean() < _TURNING:
            return False  # a sweep over a corruption never turns back
        is_local = (steps < _LOCAL * far)[moved].float().mean() > 0.5  # unlike fresh noise
        return bool(is_local) and sum(map(self._fallen, recent)) > _TRIES / 2

    def first_step(self, first: Sighting, then: Sighting) -> FirstStep:
        later = first.of_samples(self._whole(then, then.scores))
        later = later if later.shape == first.scores.shape else first.scores
        sent, everyone = (
            first.query.backward.sent,
            torch.arange(len(self._latest), device=later.device),
        )
        sent = (
            first.of_query(sent)
            if sent is not None and sent.shape == first.query.scores.shape
            else None
        )
        return FirstStep(first.of_samples(everyone), first.scores, sent, later)

    def attack_frame(self, followed: Sighting, seen: Sighting) -> FrameType:
        """The innermost function that makes both queries, and those of any outer attack."""
        frames, query = [frame for frame, _ in followed.query.frames], seen.query
        outer = [it.query for it in self.sightings if it.query.backward.is_pending]
        shared = [it for it in frames if query.depth_of(it) is not None] or frames[-1:]
        around = [it for it in shared if all(each.depth_of(it) is not None for each in outer)]
        if self.floor in shared or (around and around[0] is not shared[0]):
            return self.floor if self.floor and self.floor in shared else around[0]
        if not outer and query.place != followed.query.place:
            ended = reversed(frames[: frames.index(shared[0])])
            return next((it for it in ended if self._has_stepped(it, seen)), shared[0])
        return shared[0]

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
