"""From a finished loop and its result to a `Recording`, in the attack's own space and ball."""

import math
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
from .holders import marks
from .loop import Loop
from .matching import Sighting, is_tidied
from .series import Series, Stage
from .space import Space
from .threat_model import Shown
from .trail import Motion

_SAME_SIZE = 1e-3
_ROUNDED_UP = 1.001  # a step size that was read off float32 points


@dataclass(frozen=True)
class Description:
    """It `is_on_path` if the attack queried its iterates, and no changed copies of them."""

    recording: Recording
    space: Space
    is_on_path: bool


@dataclass(frozen=True)
class Describer:
    loop: Loop
    series: Series
    given: StatedThreat
    watched: WatchedCall

    def shown_by(self, points: Tensor) -> Shown:
        loop = self.loop
        read = loop.trail.motion(points), loop.function.numbers, self.given, self.series.space
        return threat_model.read(loop.origin, points, *read)

    def is_defended(self, scored: Tensor) -> bool:
        """Whether the program scores points outside the ball that the attack kept to."""
        loop, trail = self.loop, self.loop.trail
        if not loop.scorings or not loop.gradients or is_tidied(scored, trail.iterate, loop.clean):
            return False
        if trail.is_step_away(Sighting(replace(loop.scorings[-1], points=scored))):
            return False
        shown = self.shown_by(trail.iterate)
        if not shown.ball or not shown.ball.met or not shown.ball.stated:
            return False
        points = shown.reading.space.from_model(scored)
        inside = shown.threat(shown.ball, self.given).project(points)
        return not is_tidied(points, inside, shown.reading.given)

    def describe(self, result: Tensor, is_returned: bool) -> Description:
        loop = self.loop
        loop.recorder.observe_final_check()
        recording = loop.recorder.finish(result, loop.gradients)
        call, shown = self._understood(recording.call, result)
        space, region = shown.reading.space, Region(call.threat, RESULT_TOLERANCE)
        iterate = space.from_model(loop.trail.iterate)
        is_on_path = bool((region.contains(iterate) | ~finite_rows(iterate)).all())
        is_on_path = is_on_path if call.has_ball else loop.trail.is_near_iterate(result)
        is_on_path = is_on_path and not (is_returned and self._scores_changed_copies(result))
        is_inside = region.contains(space.from_model(recording.best.points)).all()
        is_stated = shown.ball is not None and shown.ball.stated and shown.ball.met
        self.series.is_plain = bool(is_returned and is_on_path and is_stated and is_inside)
        candidates = self._candidates(call, recording.best, space, region)
        if self.given.feasible and not call.has_ball:  # which has kept them to its bound already
            far = max(float(region.distance(it.points).max()) for it in candidates)
            call = replace(call, threat=replace(call.threat, eps=max(call.threat.largest_eps, far)))
        recording = replace(
            recording,
            returned=shown.result,
            latest=space.from_model(recording.latest),
            queries=recording.queries + loop.dropped_rows,
            escaped=on_host(loop.trail.closest.rank < 0),
        )
        is_unknown = call.ambiguity and not is_on_path  # whether they are feasible
        return Description(
            recording.within(call, *candidates * (not is_unknown)), space, is_on_path
        )

    def _scores_changed_copies(self, result: Tensor) -> bool:
        """Inside its function, after its last step."""
        loop = self.loop
        for each in (it for it in loop.scorings if len(it.points) >= len(result)):
            seen = Sighting(replace(each, points=each.points[: len(result)]))
            is_plain = is_tidied(seen.points, result, loop.clean) or loop.trail.is_step_away(seen)
            if not is_plain and not each.backward.happened:
                return True
        return False

    def _candidates(
        self, call: Call, best: BestPoints, space: Space, region: Region
    ) -> list[BestPoints]:
        trail = self.loop.trail
        best, closest = (
            replace(it, points=space.from_model(it.points)) for it in (best, trail.closest)
        )
        rank = (
            closeness(region.distance(closest.points))
            if call.threat.minimal
            else trail.closest_margin
        )
        closest = replace(closest, rank=rank.where(closest.rank < 0, math.inf))
        if call.threat.minimal:
            return [closest]
        return [best] if self.watched.has_target else [best, closest]

    def _understood(self, call: Call, result: Tensor) -> tuple[Call, Shown]:
        loop, given, function = self.loop, self.given, self.loop.function
        shown = self.shown_by(result)
        if (
            shown.ball
            and "distance" in loop.penalties
            and shown.perturbations.is_lone_on(shown.ball)
        ):
            shown = replace(shown, ball=None)  # its length equals a weight of the loss
        stage = self._stage(shown.ball)
        read = stage, given, function.held, lambda: self._motion(call.model, result)
        shown, ball = threat_model.settled(shown, *read)
        if ball and ball.stated and ball.met and shown.reading not in loop.origin.readings:
            self.series.space = shown.reading.space
        space, network = shown.reading.space, loop.network
        told = {"labels": None, "norm": given.p, "eps": given.eps, "box": given.bounds}
        absent = ("norm", "eps") if not ball else ("eps",) * ball.is_minimal
        swept = {name: it for name, it in function.values.items() if name in self.series.settings}
        threat, further = shown.threat(ball, given), loop.further

        def forward(points: Tensor, *args: Tensor) -> Any:
            own = network.with_arguments(dict(zip(further, args, strict=True))) if args else network
            return own(space.to_model(points))

        return replace(
            call,
            threat=replace(threat, feed=Feed(tuple(further.values()))) if further else threat,
            methods=(self._method(call.methods[0], ball, shown, result),),
            model=replace(call.model, forward=forward),
            settings=frame_variables.shown(function.fields | function.arguments) | swept,
            stage=stage.key,
            has_ball=ball is not None,
            ambiguity=None if ball or given.feasible else threat_model.NO_BALL,
            inferred=tuple(name for name, it in told.items() if it is None and name not in absent),
            keeps_successes=True,
            to_user=space.to_model,
        ), shown

    def _stage(self, ball: Ball | None) -> Stage:
        loop, function, trail = self.loop, self.loop.function, self.loop.trail
        eps = [ball.eps] if ball and isinstance(ball.eps, float) else []
        stating = function.stating(
            trail.longest_run * (trail.longest_run > 1), trail.step_size, *eps
        )
        label = loop.goal.labels.tolist() * (len(loop.clean) == 1)  # which may be an argument
        passed = function.arguments.items()
        arguments = {name: it for name, it in passed if type(it) is not int or it not in label}
        eligible, inputs = {*stating, *function.fields}, hash(frozenset(marks(loop.clean)))
        return self.series.stage(arguments, function.values, eligible, inputs, len(loop.clean))

    def _motion(self, model: Model, result: Tensor) -> Motion:
        """With the samples on which it has sought the boundary."""
        loop, count = self.loop, len(result)
        if not loop.function.moves_features or "network" in loop.penalties:
            return Motion(broke=count)
        if "distance" in loop.penalties:
            return Motion(broke=count, sought=count)
        with self.watched.isolated(), torch.no_grad():
            return loop.trail.motion(result, loop.goal.rank(model.scores(result)))

    def _method(self, method: Method, ball: Ball | None, shown: Shown, result: Tensor) -> Method:
        if ball and ball.is_minimal and method.family != "black_box":
            return replace(method, family="minimum_norm", unbounded=True)
        motion = self.loop.trail.motion(result)
        if not (ball and ball.stated and ball.p == math.inf and motion.step and motion.steps > 2):
            return method
        extent = float((shown.result - shown.reading.given).nan_to_num(0, 0, 0).abs().max())
        step = self.loop.trail.last_size / self.loop.trail.step_size * motion.step * extent
        # Clipped to the ball, a wider step shows as one from side to side.
        is_wide = method.family == "iterative" and math.isclose(
            step, 2 * extent, rel_tol=_SAME_SIZE
        )
        step = step * is_wide
        return replace(method, reach=motion.steps * motion.step * extent * _ROUNDED_UP, step=step)
