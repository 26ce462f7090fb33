"""Decides whether the first queries on some samples, which `EarlyQueries` keeps, are an attack.

A *query* is one forward pass of the model. Programs also take input gradients for training and for
saliency maps, and query changed inputs to test corruptions. So `discovery` and `named` ask for one
of these signs:

- A later query, or a returned point, has moved along an earlier gradient or against it.
- Where queries are noisy, they drift with the summed gradients, or end on lower margins.
- Queries without gradients take short steps, sometimes turn back, and lower most margins.
"""

from dataclasses import replace
from types import FrameType

import torch
from torch import Tensor

from ..core import Goal, flat, precise
from .early_queries import EarlyQueries
from .matching import MatchedRows, cosine, is_near
from .results import find_result

_MAJORITY = 0.45  # The features that move with the gradient outnumber the rest by this share.
_MAJORITY_FROM_AFAR = 0.9  # A query that is not near the inputs needs this share instead.
_DRIFT = 0.2  # Noisy queries have at least this cosine with their summed gradient.
_BEYOND_CHANCE = 4  # That cosine is also this many standard deviations above chance.
_FALLING = 0.7  # An attack's result has a lower margin on this share of the samples.
_STRAIGHT = 0.999  # Two directions with this cosine lie on one line.
_TRIES = 6  # A search without gradients is judged on this many queries.
_SHORT_STEP = 0.8  # Most of its steps are shorter than this share of its distance from the inputs.
_TURN = 1.2  # It has turned back if two steps get no farther than this many times the longer.
_TURNING = 0.15  # It turns back in at least this share of its steps.


def followed_query(early: EarlyQueries, matched: MatchedRows) -> MatchedRows | None:
    """Return the earlier query along whose gradient this one has moved."""
    query = matched.query
    gradients = _gradients(early)
    if not gradients or (not query.takes_gradient and early.repeats_known_points(matched)):
        return None
    points = matched.points
    clean = matched.of_samples(early.origin.clean)
    # The next batch may merely resemble a step on this one.
    is_same_line = query.route == early.first.query.route and not early.is_within(query)
    may_be_next_batch = is_same_line and early.origin.is_gone(query)
    *older, latest = gradients
    for earlier in (latest, *older[:1]):
        start = matched.of_samples(early.by_sample(earlier, earlier.points))
        step = precise(points - start).nan_to_num(0, 0, 0)
        if any(abs(cosine(step, line)) > _STRAIGHT for line in (start, clean - start)):
            return None  # Integrated gradients go straight from a baseline to the inputs.
        is_close = not may_be_next_batch and (is_near(points, start) or is_near(points, clean))
        gradient = matched.of_samples(gradients[earlier])
        votes = step.sign() * gradient.sign()
        majority = _MAJORITY if is_close else _MAJORITY_FROM_AFAR
        if not gradient.any() or points.isnan().any():  # A stuck attack still asks again.
            if is_close and not votes.any():
                return earlier
        elif votes.sum().abs() > majority * votes.abs().sum():
            return earlier
    if not may_be_next_batch and _drifts(early, matched, gradients):
        return next(iter(gradients))
    return None


def _gradients(early: EarlyQueries) -> dict[MatchedRows, Tensor]:
    """Return the input gradient of each query that has one, with a row for every sample."""
    gradients = {}
    for matched in early.differentiated:
        gradient = matched.query.backward.input_gradient
        if gradient is not None and gradient.numel() % matched.query.points.numel() == 0:
            # A Jacobian has several gradients for each row, and the first one serves.
            rows = precise(gradient).reshape(-1, *matched.query.points.shape)[0]
            by_sample = early.by_sample(matched, matched.of_query(rows))
            gradients[matched] = by_sample.nan_to_num(0, 0, 0)
    return gradients


def _drifts(
    early: EarlyQueries, matched: MatchedRows, gradients: dict[MatchedRows, Tensor]
) -> bool:
    """Return whether the query has moved with the summed gradient, or ends on lower margins.

    Where each query is a noisy copy of its iterate, no single gradient shows the way.
    """
    total = matched.of_samples(torch.stack(list(gradients.values())).sum(0))
    queried = [precise(early.by_sample(earlier, earlier.points)) for earlier in gradients]
    starts = [torch.stack(queried).nanmean(0)]
    is_scoring = not matched.query.takes_gradient
    if is_scoring:
        starts.append(early.origin.clean)
    least_cosine = max(_DRIFT, _BEYOND_CHANCE / matched.points.numel() ** 0.5)
    for start in starts:
        move = matched.points - matched.of_samples(start)
        if any(abs(cosine(move, direction)) > least_cosine for direction in (total, total.sign())):
            return True
    is_result = is_scoring and len(gradients) > 1 and not early.is_within(matched.query)
    return is_result and _share_fallen(early, matched) >= _FALLING


def _share_fallen(early: EarlyQueries, matched: MatchedRows) -> float:
    """Return the share of the samples whose margins are lower than at the first query."""
    first = matched.of_samples(early.by_sample(early.first, early.first.scores))
    if first.shape != matched.scores.shape:
        return 0
    goal = Goal.from_predictions(first)
    return float((goal.margin(matched.scores) < goal.margin(first)).float().mean())


def returned_step(early: EarlyQueries) -> tuple[MatchedRows, FrameType] | None:
    """Find a single step that was returned but not scored, and the function that returned it."""
    clean = early.origin.clean
    first = early.first
    for frame, value in reversed(early.returns.items()):
        result = find_result(value, early.origin, clean)
        if result and result.is_step_from(clean):
            scores = early.by_sample(first, first.scores)
            matched = MatchedRows(
                replace(first.query, points=result.points, scores=scores, leaves=[])
            )
            if followed_query(early, matched):
                return matched, frame
    return None


def search_frame(early: EarlyQueries) -> FrameType | None:
    """Return the function that makes the latest queries, if they are a search without gradients."""
    parts = early.first.query.network.parts
    tries = [matched for matched in early.matches if matched.query.network.parts == parts][-_TRIES:]
    if len(tries) < _TRIES or any(matched.query.takes_gradient for matched in tries):
        return None
    path = torch.stack(
        [flat(precise(early.by_sample(matched, matched.points))) for matched in tries]
    )
    steps = (path[1:] - path[:-1]).norm(dim=2)
    double_steps = (path[2:] - path[:-2]).norm(dim=2)
    moved = steps > 0
    has_turned = double_steps <= _TURN * steps[1:].maximum(steps[:-1])
    turns = has_turned[moved[1:] & moved[:-1]]
    if not len(turns) or turns.float().mean() < _TURNING:
        return None  # A sweep over a corruption never turns back.
    distances = (path[1:] - flat(early.origin.clean)).norm(dim=2)
    # Fresh noise on the inputs moves farther between two queries than it lies from the inputs.
    is_local = (steps < _SHORT_STEP * distances)[moved].float().mean() > 0.5
    if not is_local or sum(_share_fallen(early, matched) for matched in tries) <= _TRIES / 2:
        return None
    frames = [frame for frame, _ in tries[0].query.frames]
    shared = (frame for frame in frames if tries[-1].query.depth_of(frame) is not None)
    return next(shared, frames[-1])
