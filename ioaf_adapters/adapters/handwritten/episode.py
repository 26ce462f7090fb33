"""One hand-written attack on one batch, from its first query to its result."""

import math
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...tracing.call import Call, Method
from ...tracing.model import Model
from ...tracing.threat import Bound, Region, Threat, flat, per_row, precise
from ..watch import Watch
from . import ball, labels, surroundings
from .query import Query
from .space import is_near, is_tidied
from .suspect import Suspect, is_same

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
_LEAP = 1.5  # times a step
_ADVICE = {"I4": "Raise the loop's number of steps.", "I5": "Pass the target as the loop's model."}


@dataclass(frozen=True)
class Overrides:
    """What the user has stated, and is not to be inferred."""

    p: float | None = None
    eps: float | None = None
    bounds: tuple[float, float] | None = None


class Episode(Watch):
    """It records without a ball, which is known only from the result, and applies that last."""

    def __init__(
        self, suspect: Suspect, second: Tensor, scores: Tensor, depth: int, overrides: Overrides
    ) -> None:
        """`second` is the query after the suspect's. The attack is the frame at `depth`."""
        assert suspect.clean is not None
        self.clean, self.space, self.network = suspect.clean, suspect.space, suspect.network
        self.frame: FrameType = suspect.frames[depth][0]
        self.line = suspect.frames[0][1]
        self.stated = surroundings.stated_eps(suspect.variables, depth)
        self._overrides = overrides
        # In a normalised space, an argument named eps is often in the units of the raw pixels.
        self._trusts_eps = bool(self.clean.min() >= 0 and self.clean.max() <= 1) and any(
            it.argument and it.depth == depth and it.name in ("eps", "epsilon")
            for it in suspect.variables
        )
        self._first: tuple[Tensor, Tensor] | None = suspect.start, suspect.scores
        self._previous = suspect.start
        self._distance = 0.0  # from the previous step to the latest query
        self._first_step: tuple[float, float] | None = None  # its length in L2 and Linf
        if second.shape == suspect.start.shape:
            step = precise(second - suspect.start)
            self._first_step = float(step.norm()), float(step.abs().max())
        self.obstacle: str | None = None  # to any figure that the program would agree with
        self._stride = 0.0  # the longest step so far, in L2
        self._steps_in_run, self._longest_run, self._step_size = 1, 1, 0.0
        self.gradients = int(suspect.gradient is not None)
        self._scored: list[tuple[Tensor, Tensor]] = []  # the latest since the last step
        self._worst: tuple[Tensor, Tensor] | None = None  # of those that ended a restart
        self._latest: tuple[Tensor, int] | None = None  # a query, and the gradients before it
        goal = labels.choose(suspect.labels, suspect.scores, suspect.sent, scores)
        low, high = overrides.bounds or ball.box(self.clean, second)
        space, network = self.space, self.network
        self.inline = inline = not any(
            it.argument and it.depth == depth for it in surroundings.tensors(suspect.variables)
        )
        name = self.frame.f_code.co_name
        owner = surroundings.instance_of(self.frame)
        if name in ("forward", "__call__", "perturb") and owner is not None:
            name = type(owner).__name__
        super().__init__(
            Call(
                attack="inline loop" if name == "<module>" else name,
                settings=surroundings.settings(suspect.variables, depth, inline),
                variables=surroundings.possible_settings(suspect.variables, depth),
                model=Model(lambda points: network(space.to_model(points)), network.parts),
                threat=Threat(self.clean, math.inf, math.inf, low, high),
                goal=goal,
                labels_predicted=goal is None,
                methods=(Method("observed"),),
                to_user=space.to_model if space.scale is not None else None,
                advice=_ADVICE,
            )
        )
        self._sent, self._takes_gradient = suspect.sent, suspect.takes_gradient

    def begin(self) -> None:
        """Catch the recorder up with the suspect's query."""
        assert self._first is not None
        (points, scores), self._first = self._first, None
        if self.listening:
            with self.guarded():
                self.recorder.open_run(None, self.calls[0].methods[0])
                self.observe(points, scores, self._takes_gradient)
                self.recorder.hear(scores, self._sent)

    def claims(self, points: Tensor, in_call: bool) -> bool:
        """Whether these points are this attack's. Mostly they are one step from the last.

        `in_call` says that they come from within the function that was given the clean inputs.
        """
        if points.shape != self.clean.shape:
            if not 0 < len(points) < len(self.clean):
                return False
            rows = torch.cdist(flat(precise(points)), flat(precise(self.clean))).argmin(1)
            return is_near(points, self.clean[rows])
        self._distance = float(torch.dist(points, self._previous))
        if in_call or self._latest is None:  # the query that followed the gradient needs no test
            return True
        return self._distance <= 2 * self._stride or is_near(points, self.clean)

    def has_moved_on(self, query: Query, points: Tensor) -> bool:
        """Whether a query that `claims` accepted belongs to an inline loop's next round.

        Nothing returns to mark the end of a round, and the next inputs may resemble the last.
        """
        if not self.inline or not self._latest:
            return False
        whole = points.shape == self.clean.shape
        scored = self.has_scored or self._latest[1] == self.gradients
        if not (scored or query.takes_gradient) or (whole and not self._is_leap(points, scored)):
            return False
        found = list(surroundings.variables([self.frame]))
        held = (it.value.detach() for it in surroundings.tensors(found))
        if not any(is_same(self.clean, each) for each in held):
            return True
        if not whole:
            return False
        if query.takes_gradient:  # a restart, unless a setting has changed
            return scored and surroundings.possible_settings(found, 0) != self.calls[0].variables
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
        """Record a query that `claims` has just accepted."""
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
        if self._steps_in_run > 2 and self._distance > 3 * self._stride > 0:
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
        lower = goal.rank(scored[1]) < goal.rank(self._worst[1])
        points, scores = (
            torch.where(per_row(lower, new), new, old)
            for new, old in zip(scored, self._worst, strict=True)
        )
        return points, scores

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
        tensors = [
            each
            for each in (values if isinstance(value, tuple | list | dict) else [value])
            if isinstance(each, Tensor) and each.is_floating_point()
            if each.shape == self.clean.shape
        ]
        # The clean inputs may be returned beside the result.
        tensors = [each for each in tensors if not is_same(self.clean, each.detach())] or tensors
        options = [
            (each, each.detach().to(self.clean) + self.clean * is_step, is_step)
            for each in tensors
            for is_step in (False, True)
        ]
        # Steps as long as the box leave nothing near the inputs.
        wild = not is_near(self._previous, self.clean)
        options = [it for it in options if wild or is_near(it[1], self.clean)]
        return min(options, key=lambda it: _gap(it[1], self._previous), default=None)

    def settle(self, result: Any) -> list[Tensor]:
        points, recorder = result, self.recorder
        recorder.steps = self.gradients
        recorder.finish()
        recorder.call = self._understood(recorder.call, points)
        region = Region(recorder.call.threat, 1e-3)
        recorder.best.rank.masked_fill_(~region.contains(recorder.best.points), math.inf)
        inside = per_row(region.contains(recorder.last), self.clean)
        recorder.last = recorder.last.where(inside, self.clean)
        self.fixable &= not recorder.call.doubt
        return [points]

    def _understood(self, call: Call, points: Tensor) -> Call:
        given, threat = self._overrides, call.threat
        if not given.bounds and not _in_box(threat, points):  # it does not clip after all
            threat = replace(threat, low=-math.inf, high=math.inf)
        stated: list[Bound] = self.stated if given.eps is None else [given.eps]
        found = ball.ball(threat.confine(self.clean), points, stated, given.p, self._trusts_eps)
        if given.eps is not None and (given.p or found):
            found = given.p or (found or (math.inf,))[0], given.eps, True
        told = {"labels": False, "norm": given.p, "eps": given.eps, "box": given.bounds}
        call = replace(call, inferred=tuple(name for name in told if not told[name]))
        if found is None:
            farthest = float(
                torch.linalg.vector_norm(flat(points - self.clean), dim=1).nan_to_num(0).max()
            )
            return replace(call, threat=replace(threat, p=2, eps=farthest), doubt=_NO_BALL)
        p, eps, is_stated = found
        threat, (method,), settings = replace(threat, p=p, eps=eps), call.methods, call.settings
        if is_stated and p == math.inf and self._step_size and self.gradients > 2:
            method = replace(method, reach=self._longest_run * self._step_size * 1.001)
        if is_stated and threat.largest_eps not in settings.values():  # a sweep may change it
            settings = {**settings, "bound": threat.largest_eps}
        call = replace(call, eps_observed=not is_stated)
        return replace(call, threat=threat, methods=(method,), settings=settings)


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).nan_to_num(0, 0, 0).norm())


def _in_box(threat: Threat, points: Tensor) -> bool:
    return bool(Region(threat, 1e-3).contains(points.nan_to_num(0, 0, 0)).all())
