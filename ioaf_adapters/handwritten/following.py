"""Whether an opening is an attack: its queries follow a gradient, or adapt to their scores."""

from dataclasses import replace
from types import FrameType

import torch
from torch import Tensor

from ..core import Goal, flat, precise
from .matching import Sighting, cosine, is_near
from .opening import Opening
from .results import find

_FOLLOWING = 0.45  # of the features that moved: those along the gradient, less those against it
_FOLLOWING_FROM_AFAR = 0.9  # the same, for a query that is not near the inputs
# Among noisy queries: the least cosine with their summed gradient, and in deviations of chance.
_DRIFT, _BEYOND_CHANCE = 0.2, 4
_FALLING = 0.7  # of the samples, whose margins are lower at an attack's result
_STRAIGHT = 0.999  # the least cosine
# A search without gradients takes at least so many steps, most of them shorter than this share of
# its distance. In this share of them it turns back, so that two go no farther than so many.
_TRIES, _LOCAL, _TURNING, _TURN = 6, 0.8, 0.15, 1.2


def followed(opening: Opening, seen: Sighting) -> Sighting | None:
    """The earlier query along whose gradient this one has moved."""
    pairs = ((each, _gradient(opening, each)) for each in opening.differentiated)
    slopes, query = [(it, slope) for it, slope in pairs if slope is not None], seen.query
    if not slopes or (not query.takes_gradient and opening.is_aside(seen)):
        return None
    points, clean = seen.points, seen.of_samples(opening.origin.clean)
    # The next samples may merely resemble a step on the last.
    is_again = query.place == opening.first.query.place and not opening.is_within(query)
    may_be_next = is_again and opening.origin.is_gone(query)
    for earlier, gradient in (slopes[-1], *slopes[:-1][:1]):
        start = seen.of_samples(opening.by_sample(earlier, earlier.points))
        step, gradient = precise(points - start).nan_to_num(0, 0, 0), seen.of_samples(gradient)
        if any(abs(cosine(step, way)) > _STRAIGHT for way in (start, clean - start)):
            return None  # integrated gradients go straight from a baseline to the inputs
        near = not may_be_next and (is_near(points, start) or is_near(points, clean))
        votes, needed = step.sign() * gradient.sign(), _FOLLOWING if near else _FOLLOWING_FROM_AFAR
        is_stuck = not gradient.any() or points.isnan().any()  # and still it asks again
        if (
            (near and not votes.any())
            if is_stuck
            else votes.sum().abs() > needed * votes.abs().sum()
        ):
            return earlier
    return slopes[0][0] if not may_be_next and _drifts(opening, seen, slopes) else None


def _gradient(opening: Opening, seen: Sighting) -> Tensor | None:
    gradient, points = seen.query.backward.gradient, seen.query.points
    if gradient is None or gradient.numel() % points.numel():
        return None
    rows = precise(gradient).reshape(-1, *points.shape)[0]  # the first of a Jacobian's
    return opening.by_sample(seen, seen.of_query(rows)).nan_to_num(0, 0, 0)


def _drifts(opening: Opening, seen: Sighting, slopes: list[tuple[Sighting, Tensor]]) -> bool:
    """Where each query is a changed copy of its iterate, only their sum shows the way."""
    total = seen.of_samples(torch.stack([gradient for _, gradient in slopes]).sum(0))
    starts = torch.stack([precise(opening.by_sample(it, it.points)) for it, _ in slopes])
    is_scoring = not seen.query.takes_gradient
    origins = [starts.nanmean(0)] + [opening.origin.clean] * is_scoring
    ways = (seen.points - seen.of_samples(each) for each in origins)
    needed = max(_DRIFT, _BEYOND_CHANCE / seen.points.numel() ** 0.5)
    if any(abs(cosine(way, each)) > needed for way in ways for each in (total, total.sign())):
        return True
    is_result = is_scoring and len(slopes) > 1 and not opening.is_within(seen.query)
    return is_result and _fallen(opening, seen) >= _FALLING


def _fallen(opening: Opening, seen: Sighting) -> float:
    """The share of its samples whose margins are lower than at the first query."""
    first = seen.of_samples(opening.by_sample(opening.first, opening.first.scores))
    if first.shape != seen.scores.shape:
        return 0
    goal = Goal(Goal.predicted(first))
    return float((goal.margin(seen.scores) < goal.margin(first)).float().mean())


def returned_step(opening: Opening) -> tuple[Sighting, FrameType] | None:
    """A single step whose result is returned and not scored next, with its function."""
    clean, first = opening.origin.clean, opening.first
    for frame, value in reversed(opening.returns.items()):
        if (found := find(value, opening.origin, clean)) and found.is_step_from(clean):
            scores = opening.by_sample(first, first.scores)
            seen = Sighting(replace(first.query, points=found.points, scores=scores, leaves=[]))
            if followed(opening, seen):
                return seen, frame
    return None


def search_frame(opening: Opening) -> FrameType | None:
    """The function that makes its latest queries, if they adapt to their scores."""
    parts = opening.first.query.network.parts
    own = [each for each in opening.sightings if each.query.network.parts == parts][-_TRIES:]
    if len(own) < _TRIES or any(each.query.takes_gradient for each in own):
        return None
    path = torch.stack([flat(precise(opening.by_sample(each, each.points))) for each in own])
    steps, strides = ((path[gap:] - path[:-gap]).norm(dim=2) for gap in (1, 2))
    far, moved = (path[1:] - flat(opening.origin.clean)).norm(dim=2), steps > 0
    turns = (strides <= _TURN * steps[1:].maximum(steps[:-1]))[moved[1:] & moved[:-1]]
    if not len(turns) or turns.float().mean() < _TURNING:
        return None  # a sweep over a corruption never turns back
    is_local = (steps < _LOCAL * far)[moved].float().mean() > 0.5  # unlike fresh noise
    if not is_local or sum(_fallen(opening, each) for each in own) <= _TRIES / 2:
        return None
    frames = [frame for frame, _ in own[0].query.frames]
    return next((it for it in frames if own[-1].query.depth_of(it) is not None), frames[-1])
