"""A hand-written attack's threat model, from its result."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..core import RESULT_TOLERANCE, Region, Threat
from ..core.tensors import euclidean
from ..core.threat import highest
from ..evaluation.options import StatedThreat
from .ball import Ball, Numbers, Perturbations, box
from .holders import Reading
from .matching import is_same
from .origin import Origin
from .series import Stage
from .space import Space, of_pixels
from .trail import Motion

NO_BALL = (
    "The attack's results lie in no Linf, L2 or L1 ball that shows, and it does not seek the "
    "smallest perturbation, so its threat model is not known, as for a patch or a rotation. If it "
    "has a ball, state it with --norm and --eps. For another bound, use ioaf.watch(feasible=...)."
)
_FEW_SAMPLES = 4


@dataclass(frozen=True)
class Shown:
    """A `result`, in the space of this `reading` of the inputs, and the `ball` that it shows."""

    reading: Reading
    result: Tensor
    ball: Ball | None
    perturbations: Perturbations

    def threat(self, ball: Ball | None, given: StatedThreat) -> Threat:
        """Without a ball, eps is as far as the result went."""
        clean = self.reading.given
        low, high = given.bounds or box(clean, self.result)
        threat = Threat(clean, 2, math.inf, low, high, feasible=given.feasible)
        if ball:
            return replace(threat, p=ball.p, eps=ball.eps, minimal=ball.is_minimal)
        return replace(threat, eps=float(euclidean(self.result - clean).nan_to_num(0).max()))

    def fits(self, ball: Ball) -> bool:
        eps, clean = ball.eps, self.reading.given
        if isinstance(eps, Tensor):
            eps = eps[:1].expand_as(clean) if eps.shape[1:] == clean.shape[1:] else highest(eps)
        region = Region(Threat(clean, ball.p, eps), RESULT_TOLERANCE)
        return bool(region.in_ball(self.result.where(self.result.isfinite(), clean)).all())


def _shown(
    reading: Reading, result: Tensor, motion: Motion, numbers: Numbers, p: float | None
) -> Shown:
    points = reading.space.from_model(result)
    own = Perturbations(reading.space.confined(reading.given, points), points, motion, numbers)
    return Shown(reading, points, own.ball(p), own)


def _readings(origin: Origin, result: Tensor, usual: Space | None) -> Iterator[Reading]:
    """An attack may step in pixels or in the model's units, whichever its inputs came in."""
    if usual and usual.scale is not None and usual.model_shape == result.shape[1:]:
        yield Reading.of(origin.clean, usual)
    for each in origin.readings:
        yield each
        clean = each.clean
        if each.space.scale is not None:
            yield Reading(clean, Space.of(clean))
        elif pixels := of_pixels(clean, result):
            yield Reading.of(clean, pixels)


def read(
    origin: Origin,
    result: Tensor,
    motion: Motion,
    numbers: Numbers,
    given: StatedThreat,
    usual: Space | None,
) -> Shown:
    """In the first reading in which the program states the eps that its attack met."""
    if given.eps is not None:
        numbers = Numbers(
            [highest(given.eps)], tensors=[it for it in [given.eps] if isinstance(it, Tensor)]
        )
    options: list[tuple[tuple[bool, ...], Shown]] = []
    for reading in _readings(origin, result, usual):
        shown = _shown(reading, result, motion, numbers, given.p)
        ball = shown.ball
        is_tensor = ball is not None and isinstance(ball.eps, Tensor)
        is_stated = ball is not None and ball.stated
        # A number of steps may equal a length by chance.
        is_sure = ball is not None and is_stated and (is_tensor or ball.eps not in numbers.counts)
        is_first = not options or is_same(reading.clean, origin.clean)
        if ball and is_sure and (ball.met or (is_first and ball.p < math.inf)):
            return shown
        if not is_first:
            continue  # other clean inputs need a ball that is sure
        is_exact = ball is not None and is_stated and shown.perturbations.reaches(ball)
        is_sure = is_sure and is_exact
        options.append(((is_sure, is_exact, is_stated, ball is not None, not is_tensor), shown))
    return max(options, key=lambda each: each[0])[1]


def settled(
    shown: Shown,
    stage: Stage,
    given: StatedThreat,
    held: frozenset[float],
    motion: Callable[[], Motion],
) -> tuple[Shown, Ball | None]:
    """The ball that the user states, or else the one that this call and the earlier ones show."""
    found, known, own = shown.ball, stage.ball, shown.perturbations
    if isinstance(eps := given.eps, Tensor):
        return shown, Ball(
            given.p or math.inf, eps.to(shown.result).expand_as(shown.result), True, True
        )
    if eps is not None:
        p = given.p or (found.p if found else 2.0 if shown.fits(Ball(2, eps)) else math.inf)
        return shown, Ball(p, eps, True, True)
    if given.feasible:
        return shown, None
    is_small = len(shown.result) < _FEW_SAMPLES
    if known and known.is_minimal and is_small and stage.sought > 1:
        found = None  # one distance may equal some number by chance
    if not own.has_moved:
        found = known or found
    elif not found or not (found.met or found.stated):
        moved = motion()
        is_stepped = found and found.p == math.inf and (own.is_unmet or not is_small)
        if not is_stepped:
            stage.broke, stage.sought = stage.broke + moved.broke, stage.sought + moved.sought
            found = (own.minimum_norm(given.p) if 2 * stage.sought > stage.broke else None) or found
    is_other = stage.space and (stage.space.scale is None) != (shown.reading.space.scale is None)
    if known and stage.space and is_other and not (found and found.stated):  # keep to its units
        space, result = stage.space, shown.reading.space.to_model(shown.result)
        same = Reading.of(shown.reading.clean, space)
        again = replace(shown, reading=same, result=space.from_model(result))
        if not known.is_minimal and not (found and found.met) and again.fits(known):
            shown, found = again, None
    fits = known is not None and not known.is_minimal and shown.fits(known)
    ball, stage.space = stage.settle(found, fits, held), shown.reading.space
    if ball and isinstance(ball.eps, Tensor) and len(ball.eps) != len(shown.result):
        ball = replace(ball, eps=ball.eps[:1].expand_as(shown.result))
    return shown, ball
