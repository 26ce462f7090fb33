"""One hand-written attack on one batch, from its first query to its result."""

import itertools
import math
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..adapters.interceptor import Interceptor
from ..core import RESULT_TOLERANCE, Bound, Model, Region, Threat, flat, per_row, precise
from ..core.tensors import nearest_rows
from ..evaluation.options import StatedThreat
from ..evaluation.watched_call import WatchedCall
from ..recording import Call, Method, Recording
from . import ball, frame_variables, labels
from .first_query import FirstQuery, is_same
from .query import Query
from .space import is_near, is_tidied

_NO_BALL = (
    "The attack's results lie on no Linf, L2 or L1 sphere, and no variable named eps fits them, "
    "so its threat model is not known. State it with --norm and --eps."
)
_SEVERAL = (
    "its loss runs through several models, and how it combines their scores cannot be seen. "
    "Put them in one nn.Module"
)
_DEFENDED = (
    "the program changes the attack's result before the model sees it, in code that we cannot "
    "call. If that is a defence, put it in one nn.Module with the model"
)
# In steps: a move that no step explains, one that still may be a step, and a restart.
_LEAP, _NEXT_STEP, _RESTART = 1.5, 2, 3
_ROUNDED_UP = 1.001  # a step size that was read off float32 points


class Loop(Interceptor):
    """It records without a ball, which is known only from the result, and applies that last."""

    def __init__(
        self, first: FirstQuery, second: Tensor, scores: Tensor, depth: int, given: StatedThreat
    ) -> None:
        """`second` is the query after the `first`. The attack is the frame at `depth`."""
        assert first.clean is not None
        self.clean, self.space, self.network = first.clean, first.space, first.network
        self.frame: FrameType = first.frames[depth][0]
        self.line = first.frames[0][1]
        self.stated = frame_variables.stated_eps(first.variables, depth)
        self._given = given
        # In a normalised space, an argument named eps is often in the units of the raw pixels.
        self._trusts_eps = bool(self.clean.min() >= 0 and self.clean.max() <= 1) and any(
            it.argument and it.depth == depth and it.name in ("eps", "epsilon")
            for it in first.variables
        )
        self._first = first.start, first.scores, first.takes_gradient, first.sent
        self._previous = first.start
        self._distance = 0.0  # from the previous step to the latest query
        self._first_step: tuple[float, float] | None = None  # its length in L2 and Linf
        if second.shape == first.start.shape:
            step = precise(second - first.start)
            self._first_step = float(step.norm()), float(step.abs().max())
        self.obstacle: str | None = None  # to any accuracy that the program would agree with
        self._stride = 0.0  # the longest step so far, in L2
        self._steps_in_run, self._longest_run, self._step_size = 1, 1, 0.0
        self.gradients = int(first.gradient is not None)
        self._scored: list[tuple[Tensor, Tensor]] = []  # the latest since the last step
        self._worst: tuple[Tensor, Tensor] | None = None  # of those that ended a restart
        self._latest: tuple[Tensor, int] | None = None  # a query, and the gradients before it
        goal = labels.choose(first.labels, first.scores, first.sent, scores)
        low, high = given.bounds or ball.box(self.clean, second)
        space, network = self.space, self.network
        self.inline = inline = first.is_inline(depth)
        name = self.frame.f_code.co_name
        owner = frame_variables.instance_of(self.frame)
        if name in ("forward", "__call__", "perturb") and owner is not None:
            name = type(owner).__name__
        super().__init__(
            Call(
                attack="inline loop" if name == "<module>" else name,
                settings=frame_variables.settings(first.variables, depth, inline),
                variables=frame_variables.possible_settings(first.variables, depth),
                model=Model(lambda points: network(space.to_model(points)), network.parts),
                threat=Threat(self.clean, math.inf, math.inf, low, high),
                goal=goal,
                labels_predicted=goal is None,
                methods=(Method("observed"),),
                to_user=space.to_model if space.scale is not None else None,
            )
        )

    def start(self, watched: WatchedCall) -> None:
        """Also catches the recorder up with the first query."""
        super().start(watched)
        points, scores, takes_gradient, sent = self._first
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.observe(points, scores, takes_gradient)
                self.recorder.observe_gradient(scores, sent)

    def owns(self, points: Tensor, in_call: bool) -> bool:
        """Whether these points are this attack's. Mostly they are one step from the last.

        `in_call` says that they come from within the function that was given the clean inputs.
        """
        if points.shape != self.clean.shape:
            if not 0 < len(points) < len(self.clean):
                return False
            return is_near(points, self.clean[nearest_rows(points, self.clean)])
        self._distance = float(torch.dist(points, self._previous))
        if in_call or self._latest is None:  # the query that followed the gradient needs no test
            return True
        return self._distance <= _NEXT_STEP * self._stride or is_near(points, self.clean)

    def has_moved_on(self, query: Query, points: Tensor) -> bool:
        """Whether a query that `owns` accepted belongs to an inline loop's next round.

        Nothing returns to mark the end of a round, and the next inputs may resemble the last.
        """
        if not self.inline or not self._latest:
            return False
        whole = points.shape == self.clean.shape
        scored = self.has_scored or self._latest[1] == self.gradients
        if not (scored or query.takes_gradient) or (whole and not self._is_leap(points, scored)):
            return False
        found = list(frame_variables.variables([self.frame]))
        held = (it.value.detach() for it in frame_variables.tensors(found))
        if not any(is_same(self.clean, each) for each in held):
            return True
        if not whole:
            return False
        if query.takes_gradient:  # a restart, unless a setting has changed
            return scored and frame_variables.possible_settings(found, 0) != self.calls[0].variables
        reach = (self._latest[0] - self.clean).abs().max()
        return bool((points - self.clean).abs().max() > _LEAP * 2 * reach)

    def _is_leap(self, points: Tensor, closely: bool) -> bool:
        """Whether no step explains these points. Looking `closely` costs more."""
        if self._first_step is None:
            return False
        length, size = self._first_step
        if self._distance > _LEAP * max(self._stride, length):
            return True
        return closely and float((points - self._previous).abs().max()) > _LEAP * size

    def take(self, query: Query, points: Tensor) -> None:
        """Record a query that `owns` has just accepted."""
        whole, step = points.shape == self.clean.shape, query.takes_gradient
        if whole:
            points = points.clone()
            if step:
                self._follow(points)
            elif is_same(points, self.clean) and self._distance:
                return
            else:
                self._scored = [*self._scored[-1:], (points, query.scores.detach().clone())]
            self._latest = points, self.gradients
        if step:
            query.scores.register_hook(self._count)
        if self.listening:
            with self.guarded():
                self.observe(points, query.scores, step)

    def note_ally(self, _: Tensor) -> None:
        self.obstacle = _SEVERAL

    def note_scored(self, points: Tensor, returned: Tensor) -> None:
        if not is_tidied(points, returned, self.clean):
            self.obstacle = _DEFENDED

    def _count(self, _: Tensor) -> None:
        self.gradients += 1

    def _follow(self, points: Tensor) -> None:
        if self._steps_in_run > 2 and self._distance > _RESTART * self._stride > 0:
            self._restart()
        elif self._steps_in_run > 1:  # the first step may also clip the start
            self._stride = max(self._stride, self._distance)
            if self._steps_in_run == 2:
                self._step_size = float((points - self._previous).abs().max())
        self._steps_in_run += 1
        self._longest_run = max(self._longest_run, self._steps_in_run)
        self._previous, self._scored = points, []

    def _restart(self) -> None:
        self._steps_in_run = 0
        if self.listening:
            self._worst = self._worse(self._scored[-1]) if self._scored else None
            self.recorder.close_run()
            self.recorder.open_run(None, self.calls[0].methods[0])

    def _worse(self, scored: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        goal = self.recorder.goal
        if self._worst is None or goal is None:
            return scored
        (points, scores), (old_points, old_scores) = scored, self._worst
        lower = goal.rank(scores) < goal.rank(old_scores)
        points = points.where(per_row(lower, points), old_points)
        return points, scores.where(lower[:, None], old_scores)

    @property
    def has_scored(self) -> bool:
        return bool(self._scored)

    def last_scored(self) -> Tensor | None:
        """The result of an attack that scores itself: its worst restart, or its final query."""
        if len(self._scored) == 1 and self.recorders:
            return self._worse(self._scored[0])[0]
        if self._latest and (self._latest[1] == self.gradients or not self.gradients):
            return self._latest[0]
        return None

    def find(self, value: Any) -> tuple[Tensor, Tensor, bool] | None:
        """In a return value: the tensor, the point that it means, and if it is a perturbation."""
        values = value.values() if isinstance(value, dict) else value
        values = values if isinstance(value, tuple | list | dict) else [value]
        tensors = [it for it in values if isinstance(it, Tensor) and it.shape == self.clean.shape]
        tensors = [each for each in tensors if each.is_floating_point()]
        # The clean inputs may be returned beside the result.
        tensors = [each for each in tensors if not is_same(self.clean, each.detach())] or tensors
        readings = itertools.product(tensors, (False, True))
        options = [
            (it, it.detach().to(self.clean) + self.clean * step, step) for it, step in readings
        ]
        # Steps as long as the box leave nothing near the inputs.
        wild = not is_near(self._previous, self.clean)
        options = [it for it in options if wild or is_near(it[1], self.clean)]
        return min(options, key=lambda it: _gap(it[1], self._previous), default=None)

    def recordings(self, result: Any) -> list[Recording]:
        recording = self.recorder.finish(result, self.gradients)
        return [recording.within(self._understood(recording.call, result))]

    def _understood(self, call: Call, points: Tensor) -> Call:
        given, threat = self._given, call.threat
        if not given.bounds and not _in_box(threat, points):  # it does not clip after all
            threat = replace(threat, low=-math.inf, high=math.inf)
        stated: list[Bound] = self.stated if given.eps is None else [given.eps]
        found = ball.ball(threat.confine(self.clean), points, stated, given.p, self._trusts_eps)
        if given.eps is not None and (given.p or found):
            found = given.p or (found or (math.inf,))[0], given.eps, True
        told = {"labels": False, "norm": given.p, "eps": given.eps, "box": given.bounds}
        call = replace(call, inferred=tuple(name for name in told if not told[name]))
        if found is None:
            farthest = float(flat(points - self.clean).norm(dim=1).nan_to_num(0).max())
            return replace(call, threat=replace(threat, p=2, eps=farthest), ambiguity=_NO_BALL)
        p, eps, is_stated = found
        threat, (method,), settings = replace(threat, p=p, eps=eps), call.methods, call.settings
        if is_stated and p == math.inf and self._step_size and self.gradients > 2:
            method = replace(method, reach=self._longest_run * self._step_size * _ROUNDED_UP)
        if is_stated and threat.largest_eps not in settings.values():  # a sweep may change it
            settings = {**settings, "bound": threat.largest_eps}
        call = replace(call, eps_observed=not is_stated)
        return replace(call, threat=threat, methods=(method,), settings=settings)


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).nan_to_num(0, 0, 0).norm())


def _in_box(threat: Threat, points: Tensor) -> bool:
    return bool(Region(threat, RESULT_TOLERANCE).contains(points.nan_to_num(0, 0, 0)).all())
