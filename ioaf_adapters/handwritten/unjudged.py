"""Follows the loss of an attack whose success we cannot judge.

A *query* is one forward pass of the model. Each query that is a step of the attack has the loss
that the program then differentiated. `LossLog` keeps those, and makes the `LossPath` from which
`indicators/unjudged.py` finds the signs of failure.

An attack on tokens replaces whole tokens, so no query of it follows a gradient, and `discovery`
does not take it for an attack. `TokenAttacks` lists it from its gradients alone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..core import flat, is_usable, on_host, precise, rounding
from ..evaluation.options import Options
from ..evaluation.session import Session
from ..evaluation.watched_call import WatchedCall
from ..indicators.unjudged import TOKENS, LossPath
from ..recording import Call
from .observing.observed_bounds import clamped_radius
from .observing.projections import KeptOperation
from .observing.query import Query, site_of
from .unaccounted import source_at

_SAME_POINT = 1e-3  # of a usual step's change in a row's checksum
_ROUNDED_UP = 1.001  # A step that is read off float32 values may be too small by this factor.
_SAME_TOKENS = 0.5  # A further query is on the same batch if it keeps this share of the tokens.


class LossLog:
    """Keeps the loss of each step of an attack's latest run, and a checksum of each row."""

    def __init__(self) -> None:
        self.hint: str | None = None
        self._losses: list[Tensor] = []
        self._checksums: list[Tensor] = []
        self._variable: Tensor | None = None  # The attack optimises this, as of its latest step.
        self._step_sizes: list[Tensor] = []

    def restart(self) -> None:
        self._losses = []
        self._step_sizes = []
        self._variable = None

    def add(self, query: Query) -> None:
        """Take a step whose gradient has been taken."""
        self.hint = self.hint or query.uses.hint or query.backward.hint
        if query.backward.loss is not None:
            self._losses.append(query.backward.loss)
            self._checksums.append(_checksums_of(query.points))
        earlier = self._variable
        variable = query.variable
        self._variable = variable
        if earlier is not None and variable is not None and earlier.shape == variable.shape:
            self._step_sizes.append((variable - earlier).abs().max())

    def with_clamped_ball(
        self, call: Call, operations: Sequence[KeptOperation], points: Tensor
    ) -> Call:
        """Return a call that has no ball with the one that its variable is clamped to, if any.

        Speech is normalised clip by clip, so the model's `points` do not show the attack's ball.
        """
        if call.has_ball or not self._step_sizes:
            return call
        step = float(torch.stack(self._step_sizes).max())
        radius = clamped_radius(operations, points, step)
        if radius is None or not step:
            return call
        reach = _ROUNDED_UP * step * (len(self._step_sizes) + 1)
        return replace(
            call,
            threat=replace(call.threat, p=math.inf, eps=radius),
            methods=(replace(call.methods[0], reach=reach),),
            has_ball=True,
            inferred=("norm", "eps"),
        )

    def path(self, first: Query, samples: int, ascent: float, result: Tensor | None) -> LossPath:
        """Return the path of an attack that began with this query, and has this `result`.

        `ascent` is positive if the attack steps along the gradient of its loss.
        """
        losses = np.empty(0)
        error = 0.0
        if self._losses and ascent:
            losses = -np.sign(ascent) * on_host(precise(torch.stack(self._losses))).astype(float)
            error = rounding(self._losses[0].dtype)
        gradient = first.backward.input_gradient
        has_gradient = np.zeros(samples, bool)
        if gradient is not None:
            has_gradient = np.resize(on_host(is_usable(gradient)), samples)
        return LossPath(losses, error, has_gradient, self._may_keep_best(result))

    @property
    def trend(self) -> float:
        """This is how far the loss has risen from its first step to its last."""
        return float(self._losses[-1] - self._losses[0]) if self._losses else 0.0

    def _may_keep_best(self, result: Tensor | None) -> bool:
        """Return whether some row of the result is a point at which the attack took a gradient."""
        if result is None:
            return True
        by_step = [sums for sums in self._checksums if len(sums) == len(result)]
        if len(by_step) < 2:
            return True
        checksums = torch.stack(by_step)
        usual_change = checksums.diff(dim=0).abs().mean(0)
        is_same_point = (checksums - _checksums_of(result)).abs() < _SAME_POINT * usual_change
        return bool(is_same_point.any())


def _checksums_of(points: Tensor) -> Tensor:
    """Return a number for each row, which changes whenever any of its features does."""
    rows = flat(precise(points))
    return rows @ torch.arange(rows.shape[1], device=rows.device).to(rows).cos()


class TokenAttacks:
    """Lists the gradients that one thread takes at the embeddings of tokens, batch by batch."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        self._first: Query | None = None
        self._latest: Query | None = None
        self._log = LossLog()

    def add(self, query: Query) -> None:
        """Take a query whose gradient was taken, and was followed by no step."""
        if self._latest is not None and not _has_same_tokens(query, self._latest):
            self.flush()
        self._first = self._first or query
        self._latest = query
        self._log.add(query)

    def flush(self) -> None:
        """List the batch that is in progress."""
        first = self._first
        log = self._log
        self._first = None
        self._latest = None
        self._log = LossLog()
        if first is None:
            return
        samples = len(first.points)
        name = first.frames[0][0].f_code.co_name.replace("<module>", "token attack")
        watched = WatchedCall(
            source_at(site_of(first.frames), name, samples), self._session, self._options
        )
        watched.skip_unjudged(TOKENS, log.path(first, samples, log.trend, result=None))
        watched.conclude()


def _has_same_tokens(query: Query, earlier: Query) -> bool:
    if query.route != earlier.route or query.points.shape != earlier.points.shape:
        return False
    is_kept = (query.points == earlier.points).all(-1)
    return bool(flat(is_kept).float().mean(1).min() >= _SAME_TOKENS)
