"""Turns the finished call of a hand-written attack into a `Recording` that can be measured.

While the attack ran, its `Loop` recorded the model's inputs as they came, with no threat model. Now
that its result is known, a `Describer` does three things:

1. It decides the *ball*, which is the norm and the eps, and the *space*, which is the units that
   the attack steps in. Those differ from the model's if the program normalises its inputs.
2. It sorts the call into a *stage*, which holds the attack's calls with the same settings and so
   the same ball.
3. It converts the recorded points to that space, and keeps the best ones that lie in the ball.

`attack.HandwrittenAttack` then has the recording measured, as a library's would be.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    BestPoints,
    Cost,
    Feed,
    Model,
    Region,
    closeness,
    finite_rows,
    on_host,
    rounding,
)
from ..core.sample_identity import quick_digests
from ..evaluation.options import StatedThreat
from ..evaluation.watched_call import WatchedCall
from ..recording import Call, Method, Recording
from . import frame_variables, threat_model
from .ball import Ball
from .clean_variables import Overwrite
from .loop import Loop
from .matching import MatchedRows, is_clipped_or_rounded
from .series import Series
from .space import InputSpace
from .stages import AttackStage
from .threat_model import ObservedThreat, ThreatEvidence

_SAME_SIZE = 1e-3  # Two step sizes are the same within this share.
_ROUNDED_UP = 1.001  # A step size that is read off float32 points may be too small by this factor.
# A change of variables, as to tanh space, errs by this share of an input's norm.
_ROUND_TRIP = 1e-4

_UNSEEN_EPS = (
    "The attack seeks the smallest perturbation, but returns the input wherever its adversarial "
    "point lies further away than those that it keeps. So it may have an eps that we did not see: "
    "state it with --norm and --eps. If it has none, it drops its successes by mistake."
)


@dataclass(frozen=True)
class Description:
    """Holds the recording of one call, and the space that its points are in.

    The call `is_on_path` if the attack queried its iterates, and no changed copies of them.
    `tallies` are the ways in which the attack may itself have flagged each sample as robust.
    """

    recording: Recording
    space: InputSpace
    is_on_path: bool
    tallies: dict[Hashable, Tensor]


@dataclass(frozen=True)
class Describer:
    """Describes one `loop`. `series` knows the same attack's earlier calls."""

    loop: Loop
    series: Series
    stated: StatedThreat
    watched: WatchedCall

    def _observed_with(self, points: Tensor) -> ObservedThreat:
        """Return the threat model that the call shows, if these points are its result."""
        loop = self.loop
        steps = [(step.points, step.samples) for step in loop.latest_steps]
        # With a penalty on the distance, or with other inputs, a number fits only by chance.
        may_hold_eps = loop.has_sure_inputs and "distance" not in loop.penalties
        numbers = loop.function.numbers
        evidence = ThreatEvidence(loop.origin, steps, loop.operations, numbers, may_hold_eps)
        return evidence.read(points, self.stated, self.series.space)

    def is_defended(self, scored: Tensor) -> bool:
        """Return whether the program scores points outside the ball that the attack kept to."""
        loop = self.loop
        trail = self.loop.trail
        if (
            not loop.scorings
            or not loop.gradients
            or is_clipped_or_rounded(scored, trail.iterate, loop.clean)
        ):
            return False
        if trail.is_step_away(MatchedRows(replace(loop.scorings[-1], points=scored))):
            return False
        observed = self._observed_with(trail.iterate)
        if not observed.ball:
            return False
        points = observed.guess.space.from_model(scored)
        inside = observed.threat(observed.ball, self.stated).project(points)
        return not is_clipped_or_rounded(points, inside, observed.guess.given)

    def describe(
        self, result: Tensor, overwrite: Overwrite | None, *, is_returned: bool
    ) -> Description:
        """Describe the call. Its `result` is in the model's space, and may have been returned.

        `overwrite` says what the attack has written into its inputs, if anything.
        """
        loop = self.loop
        loop.recorder.observe_final_check()
        recording = loop.recorder.finish(result, loop.gradients)
        tallies = loop.endings.tallies(recording.best)
        observed = self._observed_with(result)
        moving_ball = None
        if overwrite:
            numbers = loop.function.numbers
            moving_ball = threat_model.ball_around(
                overwrite.points, observed, loop.operations, numbers
            )
        if moving_ball:
            observed = replace(observed, ball=moving_ball)
        stage = self._stage(observed.ball)
        ball = self._ball(observed, stage, recording.call.model)
        call = self._call(recording.call, observed, stage, ball)
        space = observed.guess.space
        region = Region(call.threat, RESULT_TOLERANCE)
        points = observed.result
        if ball and ball.is_minimal:
            stage.part.may_have_eps |= self._drops_distant_successes(points, call, space)
            if stage.part.may_have_eps:
                call = replace(call, ambiguity=_UNSEEN_EPS)
        if ball and ball.source != "stated" and not ball.is_minimal and not moving_ball:
            points = _before_rounding(points, call, region)
        if overwrite:
            keeps_to_ball = ball is not None and bool(region.in_ball(points).all())
            if overwrite.has_spoiled_callers or not keeps_to_ball:
                recording = replace(recording, overwritten=overwrite.samples)

        iterate = space.from_model(loop.trail.iterate)
        if ball and not moving_ball:
            is_on_path = not _leaves_ball(iterate, region)
        else:
            is_on_path = loop.trail.is_near_iterate(result)
        if is_returned and self._scores_changed_copies(result):
            is_on_path = False
        stays_inside = bool(region.contains(space.from_model(recording.best.points)).all())
        is_bounded = ball is not None and not ball.is_minimal
        self.series.keeps_to_ball = is_returned and is_on_path and is_bounded and stays_inside

        candidates = []
        if not call.ambiguity:  # With an unknown threat model, no other point is surely valid.
            candidates = self._candidates(call, recording.best, space, region)
        if self.stated.feasible and not ball:  # The user's test has bounded the candidates.
            far = max(float(region.distance(candidate.points).max()) for candidate in candidates)
            call = replace(call, threat=replace(call.threat, eps=max(call.threat.largest_eps, far)))
        recording = replace(
            recording,
            returned=points,
            latest=space.from_model(recording.latest),
            cost=recording.cost + Cost(loop.dropped_rows),
            escaped=on_host(loop.trail.closest.rank < 0),
        )
        return Description(recording.within(call, *candidates), space, is_on_path, tallies)

    def _drops_distant_successes(self, result: Tensor, call: Call, space: InputSpace) -> bool:
        """Return whether the attack gives back the input for just its most distant successes.

        A minimum-norm attack does so if it applies an eps of its own to what it has found.
        """
        closest = self.loop.trail.closest
        region = Region(call.threat, RESULT_TOLERANCE)
        negligible = _ROUND_TRIP * region.distance(torch.zeros_like(result))
        returned_distance = region.distance(result)
        found_distance = region.distance(space.from_model(closest.points))
        has_found = (closest.rank < 0) & (found_distance > negligible)
        is_dropped = has_found & (returned_distance <= negligible)
        if self.stated.eps is not None or not is_dropped.any():
            return False
        return bool(found_distance[is_dropped].min() > returned_distance.max())

    def _scores_changed_copies(self, result: Tensor) -> bool:
        """Return whether the attack's function ends by scoring changed copies of its result."""
        loop = self.loop
        for query in loop.scorings:
            if len(query.points) >= len(result) and not query.backward.happened:
                matched = MatchedRows(replace(query, points=query.points[: len(result)]))
                is_result = is_clipped_or_rounded(matched.points, result, loop.clean)
                if not is_result and not loop.trail.is_step_away(matched):
                    return True
        return False

    def _candidates(
        self, call: Call, best: BestPoints, space: InputSpace, region: Region
    ) -> list[BestPoints]:
        """Return the recorded points that may be better than the result, in the attack's space.

        The point with the lowest margin may lie outside the ball, so the closest success is offered
        too.
        """
        trail = self.loop.trail
        points = space.from_model(trail.closest.points)
        rank = trail.closest_margin
        if call.threat.minimal:
            rank = closeness(region.distance(points))
        rank = rank.where(trail.closest.rank < 0, math.inf)
        closest = replace(trail.closest, points=points, rank=rank)
        if call.threat.minimal:
            return [closest]
        best = replace(best, points=space.from_model(best.points))
        if self.watched.has_target:
            return [best]
        return [best, closest]

    def _stage(self, ball: Ball | None) -> AttackStage:
        """Return the stage that the call's settings belong to."""
        loop = self.loop
        function = self.loop.function
        trail = self.loop.trail
        measures = [trail.step_size]
        if trail.longest_run > 1:
            measures.append(trail.longest_run)
        if ball and isinstance(ball.eps, float):
            measures.append(ball.eps)
        arguments = function.arguments
        if len(loop.clean) == 1:  # Its label may be an argument.
            label = loop.goal.labels.tolist()[0]
            pairs = arguments.items()
            arguments = {
                name: value for name, value in pairs if type(value) is not int or value != label
            }
        eligible = {*function.stating(*measures), *function.fields}
        inputs = hash(frozenset(quick_digests(loop.clean)))
        return self.series.stage(arguments, function.values, eligible, inputs, len(loop.clean))

    def _ball(self, observed: ObservedThreat, stage: AttackStage, model: Model) -> Ball | None:
        """Return the ball that the user states, or the one that this call and the earlier show."""
        stated = self.stated
        numbers = self.loop.function.numbers
        if observed.ball:
            self.series.space = observed.guess.space
        if stated.eps is not None:
            return stage.settle(observed, threat_model.stated_ball(observed, stated), numbers)
        if stated.feasible:
            return None
        ball = observed.ball
        p = stated.p or observed.norm
        if ball is None and p and self._seeks_the_boundary(observed, stage, model):
            ball = Ball(p, math.inf, "projection")
        return stage.settle(observed, ball, numbers)

    def _seeks_the_boundary(
        self, observed: ObservedThreat, stage: AttackStage, model: Model
    ) -> bool:
        """Return whether the attack seeks the smallest perturbation that succeeds.

        It does if its loss penalises the distance, or if most of its successes barely succeed.
        """
        loop = self.loop
        if loop.is_unjudged or loop.goal.is_by_pixel:
            return False
        if not loop.function.moves_features or "network" in loop.penalties:
            return False
        if "distance" in loop.penalties:
            return True
        result = observed.guess.space.to_model(observed.result)
        with self.watched.isolated(), Model.without_gradients():
            margin = loop.goal.rank(model.under(loop.recorder.call.threat).scores(result))
        broken, near_boundary = loop.trail.successes(result, margin)
        stage.broken += broken
        stage.near_boundary += near_boundary
        return 2 * stage.near_boundary > stage.broken

    def _call(
        self, call: Call, observed: ObservedThreat, stage: AttackStage, ball: Ball | None
    ) -> Call:
        """Return the call with its threat model and settings, and a model in the attack's space."""
        stated = self.stated
        function = self.loop.function
        space = observed.guess.space
        network = self.loop.network
        further = self.loop.further

        def forward(points: Tensor, *args: Tensor) -> Any:
            return network(space.to_model(points), dict(zip(further, args, strict=False)))

        inferred = ["labels"]
        if self.loop.other_goal:
            inferred = list(filter(None, [self.loop.other_goal.inferred]))
        if ball and stated.p is None:
            inferred.append("norm")
        if ball and stated.eps is None and not ball.is_minimal:
            inferred.append("eps")
        if stated.bounds is None:
            inferred.append("box")
        threat = replace(observed.threat(ball, stated), references=call.threat.references)
        if further:
            threat = replace(threat, feed=Feed(tuple(further.values())))
        ambiguity = None
        if ball is None and not stated.feasible:
            ambiguity = stage.part.ambiguity
        swept = {
            name: value for name, value in function.values.items() if name in self.series.settings
        }
        return replace(
            call,
            threat=threat,
            methods=(self._method(call.methods[0], ball, observed),),
            model=replace(call.model, forward=forward),
            settings=frame_variables.shown(function.fields | function.arguments) | swept,
            stage=stage.key,
            has_ball=ball is not None,
            ambiguity=ambiguity,
            inferred=tuple(inferred),
            keeps_successes=True,
            to_user=space.to_model,
        )

    def _method(self, method: Method, ball: Ball | None, observed: ObservedThreat) -> Method:
        """Add how far the steps of an Linf attack can go, and whether they overshoot."""
        trail = self.loop.trail
        if ball is None:
            return method
        if ball.is_minimal and method.family != "black_box":
            return replace(method, family="minimum_norm", unbounded=True)
        # An attack with no gradient stands still, but for the rounding of its projection.
        clean = observed.guess.clean
        has_moved = trail.step_size > rounding(clean.dtype, half=1) * _extent(clean)
        if ball.p != math.inf or not has_moved or trail.longest_run <= 2:
            return method
        extent = _extent(observed.result - observed.guess.given)
        models_result = observed.guess.space.to_model(observed.result)
        models_extent = _extent(models_result - observed.guess.clean)
        if not models_extent:
            return method
        unit = extent / models_extent
        reach = trail.longest_run * trail.step_size * unit * _ROUNDED_UP
        step = trail.last_size * unit
        # Clipped to the ball, a wider step shows as one from side to side.
        spans_ball = math.isclose(step, 2 * extent, rel_tol=_SAME_SIZE)
        if method.family != "iterative" or not spans_ball:
            step = 0
        return replace(method, reach=reach, step=step)


def _extent(change: Tensor) -> float:
    return float(change.nan_to_num(0, 0, 0).abs().max())


def _leaves_ball(points: Tensor, region: Region) -> bool:
    """Return whether any finite point lies outside the ball."""
    is_inside = region.in_ball(points)
    return not is_inside.all() and bool((finite_rows(points) & ~is_inside).any())


def _before_rounding(points: Tensor, call: Call, region: Region) -> Tensor:
    """Project a result that rounding to 8 bits has taken a little beyond its ball."""
    if _leaves_ball(points, region):
        return call.threat.project(points)
    return points
