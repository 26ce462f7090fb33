"""A hand-written attack, joined to the watched call that measures it."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    Model,
    Region,
    closeness,
    in_modes,
    state_of,
    stream_positions,
    unwatched,
)
from ..evaluation.identity import Site
from ..evaluation.options import StatedThreat
from ..evaluation.session import Watching
from ..evaluation.watched_call import WatchedCall
from ..recording import Call, Fix, Recording
from . import frame_variables, queries, threat_model
from .function import Function
from .graphs import is_like
from .loop import Ending, Loop
from .matching import Sighting, is_near, is_tidied
from .opening import Opening
from .origin import Reading, marks
from .query import Query
from .results import Returned, arrays_in, find, holds_flags
from .series import Series
from .skipped import Checksum, CleanScores
from .space import Space, fitted
from .trail import Motion
from .unaccounted import source_at

_ROUNDED_UP = 1.001  # a step size that was read off float32 points
_COMPARED_ROWS, _SAME_SCORES = 8, 1e-2
_UNSCORED = (
    "the attack queries only changed copies of its points, as through a defence or with noise, and "
    "the program never scores its result on a module. Put the defence in one nn.Module with the "
    "model, or give it to ioaf.watch(model=...)"
)


class HandwrittenAttack:
    """`returned` is the result in its function's return `value`, once there is one."""

    def __init__(
        self,
        opening: Opening,
        followed: Sighting,
        then: Sighting,
        frame: FrameType,
        watching: Watching,
        given: StatedThreat,
        site: Site | None = None,
    ) -> None:
        first = opening.within(frame)[0][0].query
        first = first if first.takes_gradient else followed.query
        self.function = function = Function(frame, first)
        self._session, self._given, site = watching[0], given, site or function.site
        key = site.path, site.line, function.name
        self._series: Series = self._session.series.setdefault(key, Series())
        self.loop = loop = Loop(
            opening, followed, then, frame, function, self._series.agreement, given
        )
        self.watched = WatchedCall(source_at(site, function.name, len(loop.clean)), *watching)
        self.callers = [each for each, _ in first.frames]
        self.returned: Returned | None = None
        self.value: object = None
        self.doubt: str | None = None
        self.is_changed_for_scoring = False
        self._is_by_feature = not first.leaves or any(
            is_like(it, first.points) for it in first.leaves
        )
        state = state_of(loop.network.parts)
        self._modes, self._settings = state.modes(), state.settings  # the program may switch them
        self._space, self._is_on_path = Space.of(loop.clean), True
        with unwatched(), self.watched.guarded():
            loop.start(self.watched)
            loop.replay(opening)
        opening.end()

    def note_return(self, value: object) -> None:
        loop = self.loop
        self.value, self.returned = value, find(value, loop.origin, loop.trail.iterate)

    @property
    def is_helper(self) -> bool:
        """Whether its function has returned a gradient, on which its caller will step."""
        found, loop = self.returned, self.loop
        has_batch = any(
            each.shape[1:].numel() == loop.clean[0].numel() for _, each in arrays_in(self.value)
        )
        is_result = found is not None and found.is_step_from(loop.clean)
        return has_batch and loop.trail.total_steps < 2 and not is_result

    def scored_as(self, points: Tensor) -> None:
        """The program has clipped or rounded the result."""
        assert self.returned is not None
        self.returned = replace(self.returned, points=points)

    def refit(self, query: Query) -> bool:
        """Its first query may have been rescaled or noisy. One of its result shows the true space."""
        readings, loop = self.loop.origin.readings, self.loop
        found = find(self.value, loop.origin, query.points)
        if found and is_tidied(query.points, found.points, loop.clean):
            self.returned = found
            return True
        space = readings[0].space
        if space.is_exact and not loop.is_on(query.network):
            return False
        given = readings[0].given
        for each in (it.to(given) for _, it in arrays_in(self.value) if it.shape == given.shape):
            for points in (each, given + each):
                if is_near(points, given) and (true := fitted(points, query.points)):
                    readings.insert(0, Reading(given, true))
                    return True
        return False

    def ending(self) -> Ending:
        loop, trail = self.loop, self.loop.trail
        if self.returned is None:
            ending = loop.outcome()
            is_counted = ending.doubt and holds_flags(self.value, trail.closest.rank < 0)
            if not is_counted and self._is_defended(ending.points):
                self.is_changed_for_scoring = True
                return Ending(trail.iterate)
            return self._at_worst(ending.place) if is_counted else ending
        return Ending(self.returned.points, is_scored=False)

    def _is_defended(self, scored: Tensor) -> bool:
        """Whether the program scores points outside the ball that the attack kept to."""
        loop, trail = self.loop, self.loop.trail
        if not loop.scorings or not loop.gradients or is_tidied(scored, trail.iterate, loop.clean):
            return False
        if trail.is_step_away(Sighting(replace(loop.scorings[-1], points=scored))):
            return False
        steps = trail.motion(trail.iterate, torch.zeros_like(trail.latest.rank))
        shown = threat_model.read(
            loop.origin,
            trail.iterate,
            steps,
            self.function.numbers,
            self._given,
            self._series.space,
        )
        if not shown.ball or not shown.ball.met or not shown.ball.stated:
            return False
        result = shown.reading.space.from_model(scored)
        inside = shown.threat(shown.ball, self._given).project(result)
        return not is_tidied(result, inside, shown.reading.given)

    def _at_worst(self, place: int | None) -> Ending:
        worst = self.loop.trail.latest.select(
            torch.arange(len(self.loop.clean), device=self.loop.clean.device)
        )
        worst.put(
            (rows := self.loop.trail.closest.rank < 0).nonzero()[:, 0],
            self.loop.trail.closest,
            rows,
        )
        return Ending(worst.points, ~rows, place)

    def close(
        self,
        ending: Ending | None = None,
        error: Exception | None = None,
        fixable: bool = False,
        gates: CleanScores | None = None,
    ) -> Tensor | None:
        """Measure it. Returns new values for its `returned` result, if that is to be fixed."""
        loop, watched, fixes = self.loop, self.watched, list[Fix]()
        plain, graph = torch.autocast("cpu", enabled=False), torch.inference_mode(False)
        with unwatched(), watched.guarded(), in_modes(self._modes), plain, graph:
            loop.rest()
            if loop.recorders and error:
                loop.on_error(watched, error)
            elif loop.error:
                raise loop.error
            elif loop.recorders:
                ending = ending or self.ending()
                write_back = (lambda _, found: fixes.extend(found)) if fixable else None
                watched.finish([self._recording(ending.points)], None, write_back, unwatched)
                self._count(ending, gates)
        loop.recorders = []
        watched.conclude()
        if not fixes or self.returned is None:
            return None
        return self.returned.written(
            self._space.to_model(fixes[0].points), fixes[0].changed, loop.clean
        )

    def _count(self, ending: Ending, gates: CleanScores | None) -> None:
        """Tell the evaluation's ledger what the program itself has made of these samples."""
        (totals,), loop = self.watched.measured, self.loop
        ledger, end = totals.ledger, len(totals.samples)
        assert ledger is not None
        rows = range(end - len(loop.clean), end)
        ledger.doubt = ledger.doubt or (
            self.doubt or ending.doubt if queries.is_always_listening() else None
        )
        is_open = self.is_changed_for_scoring or not (ending.is_scored or self._is_on_path)
        if is_open and queries.is_always_listening():
            ledger.unscored[rows] = _UNSCORED
        elif ending.robust is not None and not totals.heading.on_target:
            ledger.note_scored(rows, ending.robust.tolist(), ending.place)
        if gates and ledger.is_new(rows.start):
            known = self._series.attacked
            known[totals] = attacked = known.get(totals, Checksum()).plus(
                loop.clean, loop.goal.labels
            )
            ledger.skipped = partial(gates.skipped_by, attacked)

    def _recording(self, result: Tensor) -> Recording:
        loop, trail, given = self.loop, self.loop.trail, self._given
        loop.recorder.observe_final_check()
        recording = loop.recorder.finish(result, loop.gradients)
        call, path = self._understood(recording.call, result)
        self._space, threat = path.reading.space, call.threat
        inward, region = self._space.from_model, Region(threat, RESULT_TOLERANCE)
        best, closest = (
            replace(it, points=inward(it.points)) for it in (recording.best, trail.closest)
        )
        step = region.contains(inward(trail.iterate)) | ~inward(trail.iterate).isfinite().flatten(
            1
        ).all(1)
        self._is_on_path = bool(step.all()) if call.has_ball else trail.is_near_iterate(result)
        for each in loop.scorings if self.returned else ():  # inside its function
            is_plain = len(each.points) < len(result) or is_tidied(
                each.points[: len(result)], result, loop.clean
            )
            seen = Sighting(replace(each, points=each.points[: len(result)]))
            self._is_on_path &= is_plain or each.backward.happened or trail.is_step_away(seen)
        if threat.minimal:
            rank = closeness(region.distance(closest.points)).where(closest.rank < 0, math.inf)
            candidates = [replace(closest, rank=rank)]
        elif call.ambiguity and not self._is_on_path:
            candidates = []  # nothing says that they are feasible
        else:
            is_judged = self.watched.has_target
            candidates = [best] + [
                replace(closest, rank=trail.closest_margin.where(closest.rank < 0, math.inf))
            ] * (not is_judged)
        if given.feasible and not call.has_ball:
            far = float(region.distance(best.points).where(best.rank < math.inf, 0).max())
            call = replace(call, threat=replace(threat, eps=max(threat.largest_eps, far)))
        found: dict[str, Any] = {
            "returned": path.result,
            "latest": inward(recording.latest),
            "queries": recording.queries + loop.dropped_rows,
        }
        escaped = (trail.closest.rank < 0).cpu().numpy()
        recording = replace(recording, escaped=escaped, **found).within(call, *candidates)
        if not self.watched.has_target and self._has_changed():
            with self.watched.isolated():  # the scores on its path were another model's
                recording = recording.transferred(call.model, path.result)
            recording = replace(recording, call=replace(recording.call, rescore=True))
        return recording

    def _has_changed(self) -> bool:
        """Whether the program has set or drawn the model anew since the attack's latest step."""
        loop, step = self.loop, self.loop.latest_step
        is_drawn = queries.is_always_listening() and stream_positions() != queries.thread.streams
        if step is None or not (
            is_drawn or state_of(loop.network.parts).settings != self._settings
        ):
            return False
        with self.watched.isolated():
            model = Model(loop.network, None)
            scores = model.scores(step.points[:_COMPARED_ROWS])
            is_same = torch.allclose(
                scores, step.scores[:_COMPARED_ROWS], _SAME_SCORES, _SAME_SCORES, True
            )
            return not is_same and not model.is_random(loop.clean)

    def _understood(self, call: Call, result: Tensor) -> tuple[Call, threat_model.Shown]:
        loop, function, given, trail = self.loop, self.function, self._given, self.loop.trail
        steps = trail.motion(result, torch.zeros_like(trail.latest.rank))

        @cache
        def motion() -> Motion:
            if not self._is_by_feature or "network" in loop.penalties:
                return replace(steps, broke=len(result))
            if "distance" in loop.penalties:
                return replace(steps, broke=len(result), sought=len(result))
            with self.watched.isolated():
                return trail.motion(result, loop.goal.rank(call.model.scores(result)))

        shown = threat_model.read(
            loop.origin, result, steps, function.numbers, given, self._series.space
        )
        eps = [shown.ball.eps] if shown.ball and isinstance(shown.ball.eps, float) else []
        stating = function.stating(
            trail.longest_run * (trail.longest_run > 1), trail.step_size, *eps
        )
        inputs = hash(frozenset(marks(loop.clean)))
        labels = loop.goal.labels.tolist() * (len(result) == 1)
        arguments = {
            name: it
            for name, it in function.arguments.items()
            if it not in labels or type(it) is not int
        }
        stage = self._series.stage(
            arguments, function.values, {*stating, *function.fields}, inputs, len(result)
        )
        shown, ball = threat_model.settled(shown, stage, given, function.held, motion)
        if ball and ball.stated and ball.met and shown.reading not in loop.origin.readings:
            self._series.space = shown.reading.space
        space, network, (method,) = shown.reading.space, loop.network, call.methods
        threat, model = shown.threat(ball, given), call.model
        if ball and ball.is_minimal and method.family != "black_box":
            method = replace(method, family="minimum_norm", unbounded=True)
        elif ball and ball.stated and ball.p == math.inf and steps.step and trail.longest_run > 2:
            size = steps.step * float((shown.result - threat.clean).nan_to_num(0, 0, 0).abs().max())
            method = replace(method, reach=trail.longest_run * size * _ROUNDED_UP)
        told = {"labels": False, "norm": given.p, "eps": given.eps is not None, "box": given.bounds}
        unknown = (
            ("labels", "box")
            if not ball
            else ("labels", "norm", "box")
            if ball.is_minimal
            else told
        )
        swept = {
            name: function.values[name] for name in self._series.settings & function.values.keys()
        }
        settings = frame_variables.shown(function.fields | function.arguments) | swept
        key: Hashable = stage.key
        return replace(
            call,
            threat=threat,
            methods=(method,),
            model=Model(
                lambda it: network(space.to_model(it)),
                model.source,
                None,
                model.batch_size,
                queries=model.queries,
            ),
            settings=settings,
            stage=key,
            has_ball=ball is not None,
            ambiguity=None if ball or given.feasible else threat_model.NO_BALL,
            inferred=tuple(name for name in unknown if not told[name]),
            keeps_successes=True,
            to_user=space.to_model,
        ), shown
