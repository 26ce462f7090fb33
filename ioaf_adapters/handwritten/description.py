"""Turns a finished loop and its result into a `Recording`, in the attack's own space and ball."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    BestPoints,
    Feed,
    Model,
    Region,
    closeness,
    finite_rows,
    on_host,
)
from ..evaluation.options import StatedThreat
from ..evaluation.watched_call import WatchedCall
from ..recording import Call, Method, Recording
from . import frame_variables, threat_model
from .ball import Ball
from .input_candidates import marks
from .loop import Loop
from .matching import Sighting, is_tidied
from .series import Series
from .space import Space
from .stages import Stage
from .threat_model import ObservedThreat, ThreatEvidence

_SAME_SIZE = 1e-3
_ROUNDED_UP = 1.001  # A step size that is read off float32 points may be too small by this factor.


@dataclass(frozen=True)
class Description:
    """It `is_on_path` if the attack queried its iterates, and no changed copies of them.

    `tallies` are the flags of robustness that the attack may have kept.
    """

    recording: Recording
    space: Space
    is_on_path: bool
    tallies: dict[Hashable, Tensor]


@dataclass(frozen=True)
class Describer:
    loop: Loop
    series: Series
    given: StatedThreat
    watched: WatchedCall

    def _shown_by(self, points: Tensor) -> ObservedThreat:
        loop = self.loop
        steps = [(step.points, step.samples) for step in loop.latest_steps]
        # With a penalty on the distance, or with other inputs, a number fits only by chance.
        may_hold_eps = loop.has_sure_inputs and "distance" not in loop.penalties
        numbers = loop.function.numbers
        evidence = ThreatEvidence(loop.origin, steps, loop.operations, numbers, may_hold_eps)
        return evidence.read(points, self.given, self.series.space)

    def is_defended(self, scored: Tensor) -> bool:
        """Return whether the program scores points outside the ball that the attack kept to."""
        loop = self.loop
        trail = self.loop.trail
        if not loop.scorings or not loop.gradients or is_tidied(scored, trail.iterate, loop.clean):
            return False
        if trail.is_step_away(Sighting(replace(loop.scorings[-1], points=scored))):
            return False
        shown = self._shown_by(trail.iterate)
        if not shown.ball:
            return False
        points = shown.reading.space.from_model(scored)
        inside = shown.threat(shown.ball, self.given).project(points)
        return not is_tidied(points, inside, shown.reading.given)

    def describe(self, result: Tensor, is_returned: bool) -> Description:
        loop = self.loop
        loop.recorder.observe_final_check()
        recording = loop.recorder.finish(result, loop.gradients)
        tallies = loop.endings.tallies(recording.best)
        shown = self._shown_by(result)
        stage = self._stage(shown.ball)
        ball = self._ball(shown, stage, recording.call.model)
        call = self._call(recording.call, shown, stage, ball)
        space = shown.reading.space
        region = Region(call.threat, RESULT_TOLERANCE)
        points = shown.result
        if ball and ball.source != "stated" and not ball.is_minimal:
            points = _before_rounding(points, call, region)

        iterate = space.from_model(loop.trail.iterate)
        if ball:
            is_on_path = bool((region.in_ball(iterate) | ~finite_rows(iterate)).all())
        else:
            is_on_path = loop.trail.is_near_iterate(result)
        if is_returned and self._scores_changed_copies(result):
            is_on_path = False
        stays_inside = bool(region.contains(space.from_model(recording.best.points)).all())
        is_bounded = ball is not None and not ball.is_minimal
        self.series.is_plain = is_returned and is_on_path and is_bounded and stays_inside

        candidates = [] if call.ambiguity else self._candidates(call, recording.best, space, region)
        if self.given.feasible and not ball:  # That test has kept the candidates to its bound.
            far = max(float(region.distance(candidate.points).max()) for candidate in candidates)
            call = replace(call, threat=replace(call.threat, eps=max(call.threat.largest_eps, far)))
        recording = replace(
            recording,
            returned=points,
            latest=space.from_model(recording.latest),
            queries=recording.queries + loop.dropped_rows,
            escaped=on_host(loop.trail.closest.rank < 0),
        )
        return Description(recording.within(call, *candidates), space, is_on_path, tallies)

    def _scores_changed_copies(self, result: Tensor) -> bool:
        """Return whether the function does so after its last step."""
        loop = self.loop
        for query in loop.scorings:
            if len(query.points) >= len(result) and not query.backward.happened:
                seen = Sighting(replace(query, points=query.points[: len(result)]))
                if not (
                    is_tidied(seen.points, result, loop.clean) or loop.trail.is_step_away(seen)
                ):
                    return True
        return False

    def _candidates(
        self, call: Call, best: BestPoints, space: Space, region: Region
    ) -> list[BestPoints]:
        trail = self.loop.trail
        points = space.from_model(trail.closest.points)
        rank = closeness(region.distance(points)) if call.threat.minimal else trail.closest_margin
        rank = rank.where(trail.closest.rank < 0, math.inf)
        closest = replace(trail.closest, points=points, rank=rank)
        if call.threat.minimal:
            return [closest]
        best = replace(best, points=space.from_model(best.points))
        return [best] if self.watched.has_target else [best, closest]

    def _stage(self, ball: Ball | None) -> Stage:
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
        inputs = hash(frozenset(marks(loop.clean)))
        return self.series.stage(arguments, function.values, eligible, inputs, len(loop.clean))

    def _ball(self, shown: ObservedThreat, stage: Stage, model: Model) -> Ball | None:
        """Return the ball that the user states, or the one that this call and the earlier show."""
        given = self.given
        numbers = self.loop.function.numbers
        if shown.ball:
            self.series.space = shown.reading.space
        if given.eps is not None:
            return stage.settle(shown, threat_model.stated_ball(shown, given), numbers)
        if given.feasible:
            return None
        ball = shown.ball
        p = given.p or shown.norm
        if ball is None and p and self._seeks_the_boundary(shown, stage, model):
            ball = Ball(p, math.inf, "projection")
        return stage.settle(shown, ball, numbers)

    def _seeks_the_boundary(self, shown: ObservedThreat, stage: Stage, model: Model) -> bool:
        loop = self.loop
        if not loop.function.moves_features or "network" in loop.penalties:
            return False
        if "distance" in loop.penalties:
            return True
        result = shown.reading.space.to_model(shown.result)
        with self.watched.isolated(), torch.no_grad():
            margin = loop.goal.rank(model.scores(result))
        broken, near_boundary = loop.trail.successes(result, margin)
        stage.broken += broken
        stage.near_boundary += near_boundary
        return 2 * stage.near_boundary > stage.broken

    def _call(self, call: Call, shown: ObservedThreat, stage: Stage, ball: Ball | None) -> Call:
        given = self.given
        function = self.loop.function
        space = shown.reading.space
        network = self.loop.network
        further = self.loop.further

        def forward(points: Tensor, *args: Tensor) -> Any:
            return network(space.to_model(points), dict(zip(further, args, strict=False)))

        inferred = ["labels"]
        if ball and given.p is None:
            inferred.append("norm")
        if ball and given.eps is None and not ball.is_minimal:
            inferred.append("eps")
        if given.bounds is None:
            inferred.append("box")
        threat = shown.threat(ball, given)
        swept = {
            name: value for name, value in function.values.items() if name in self.series.settings
        }
        return replace(
            call,
            threat=replace(threat, feed=Feed(tuple(further.values()))) if further else threat,
            methods=(self._method(call.methods[0], ball, shown),),
            model=replace(call.model, forward=forward),
            settings=frame_variables.shown(function.fields | function.arguments) | swept,
            stage=stage.key,
            has_ball=ball is not None,
            ambiguity=None if ball or given.feasible else stage.part.ambiguity,
            inferred=tuple(inferred),
            keeps_successes=True,
            to_user=space.to_model,
        )

    def _method(self, method: Method, ball: Ball | None, shown: ObservedThreat) -> Method:
        """Add how far the steps of an Linf attack can go, and whether they overshoot."""
        trail = self.loop.trail
        if ball is None:
            return method
        if ball.is_minimal and method.family != "black_box":
            return replace(method, family="minimum_norm", unbounded=True)
        if ball.p != math.inf or not trail.step_size or trail.longest_run <= 2:
            return method
        extent = _extent(shown.result - shown.reading.given)
        models_extent = _extent(shown.reading.space.to_model(shown.result) - shown.reading.clean)
        if not models_extent:
            return method
        unit = extent / models_extent
        reach = trail.longest_run * trail.step_size * unit * _ROUNDED_UP
        step = trail.last_size * unit
        # Clipped to the ball, a wider step shows as one from side to side.
        is_wide = method.family == "iterative" and math.isclose(
            step, 2 * extent, rel_tol=_SAME_SIZE
        )
        return replace(method, reach=reach, step=step if is_wide else 0)


def _extent(change: Tensor) -> float:
    return float(change.nan_to_num(0, 0, 0).abs().max())


def _before_rounding(points: Tensor, call: Call, region: Region) -> Tensor:
    """Rounding to 8 bits takes a result a little beyond the ball that it `fits`."""
    is_outside = finite_rows(points) & ~region.in_ball(points)
    return call.threat.project(points) if is_outside.any() else points
