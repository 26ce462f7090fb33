"""Decides the threat model of one call of a hand-written attack.

A norm and an eps are stated by the user, or seen in the program's projection, or held by the
program as a number that the results lie on. Otherwise they are unknown.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..core import RESULT_TOLERANCE, Region, Threat, flat, is_same
from ..core.tensors import euclidean
from ..core.threat import highest
from ..evaluation.options import StatedThreat
from . import ball
from .ball import Ball, Numbers
from .input_candidates import Reading
from .matching import is_rounded
from .observing import projections
from .observing.projections import Iterate, Kept, Seen
from .origin import Origin
from .space import Space, of_pixels


@dataclass(frozen=True)
class ObservedThreat:
    """A `result` in the space of this `reading` of the inputs, and what the call shows there."""

    reading: Reading
    result: Tensor
    seen: Seen
    ball: Ball | None = None

    @property
    def norm(self) -> float | None:
        """This is the norm that the program projects in or measures, if there is just one."""
        norms = {p for p, _ in self.seen.radii} or self.seen.measured_norms
        return next(iter(norms)) if len(norms) == 1 else None

    def threat(self, chosen: Ball | None, given: StatedThreat) -> Threat:
        """Without a ball, eps is as far as the result went."""
        clean = self.reading.given
        low, high = given.bounds or self.seen.box or ball.box(clean, self.result)
        threat = Threat(clean, 2, math.inf, low, high, feasible=given.feasible)
        if chosen:
            return self._within(threat, chosen)
        return replace(threat, eps=float(euclidean(self.result - clean).nan_to_num(0).max()))

    def fits(self, candidate: Ball) -> bool:
        """Return whether the result lies in the ball, or did before it was rounded to 8 bits."""
        clean = self.reading.space.confined(self.reading.given, self.result)
        threat = self._within(Threat(clean, 2, math.inf), candidate)
        points = self.result.where(self.result.isfinite(), clean)
        if candidate.is_minimal or Region(threat, RESULT_TOLERANCE).in_ball(points).all():
            return True
        space = self.reading.space
        return is_rounded(space.to_model(points), space.to_model(threat.project(points)))

    def _within(self, threat: Threat, chosen: Ball) -> Threat:
        eps = chosen.eps
        if isinstance(eps, Tensor) and eps.shape != threat.clean.shape:  # It is another batch's.
            is_alike = eps.shape[1:] == threat.clean.shape[1:]
            eps = eps[:1].expand_as(threat.clean) if is_alike else highest(eps)
        return replace(threat, p=chosen.p, eps=eps, minimal=chosen.is_minimal)


@dataclass(frozen=True)
class ThreatEvidence:
    """What one call has left. Its `steps` are the latest, each with its samples or None for all."""

    origin: Origin
    steps: Sequence[tuple[Tensor, Tensor | None]]
    operations: Sequence[Kept]
    numbers: Numbers
    may_hold_eps: bool  # One of the numbers may be its eps, even if we saw no projection.

    def read(self, result: Tensor, given: StatedThreat, usual: Space | None) -> ObservedThreat:
        """Read the result in the first space that shows a ball, trying earlier calls' first."""
        options = []
        for reading in self._readings(result, usual):
            shown = self._shown(reading, result)
            projected = _projected(shown, self.numbers)
            if projected and given.p in (None, projected.p) and shown.fits(projected):
                return replace(shown, ball=projected)
            options.append(shown)
        # Beside a projection that does not explain the result, a number fits only by chance.
        if any(shown.seen.radii for shown in options) or not self.may_hold_eps:
            return next((shown for shown in options if shown.norm), options[0])
        numbers = self.numbers
        if given.eps is not None and not isinstance(given.eps, Tensor):
            numbers = Numbers([given.eps])
        for shown in options:
            if not is_same(shown.reading.clean, self.origin.clean):
                continue  # Only a projection shows that other inputs are the clean ones.
            for points in self._result_and_last_step(shown):
                clean = shown.reading.given
                held = ball.reached(clean, points, shown.seen.unclipped, numbers, given.p)
                if held and shown.fits(held):
                    return replace(shown, ball=held)
        return options[0]

    def _readings(self, result: Tensor, usual: Space | None) -> Iterator[Reading]:
        """An attack may step in pixels or in the model's units, whichever its inputs came in."""
        if usual and usual.model_shape == result.shape[1:]:
            converted = Reading.of(self.origin.clean, usual)
            held = (
                known for known in self.origin.readings if is_rounded(known.given, converted.given)
            )
            yield next(held, converted)  # The program's own values keep the samples' digests.
        for reading in self.origin.readings:
            yield reading
            clean = reading.clean
            if reading.space.scale is not None:
                yield Reading(clean, Space.of(clean))
            elif pixels := of_pixels(clean, result):
                yield Reading.of(clean, pixels)

    def _shown(self, reading: Reading, result: Tensor) -> ObservedThreat:
        clean = reading.given
        points = reading.space.from_model(result)
        iterates = [Iterate.of(clean, points)]
        for step, samples in self.steps:
            inputs = clean if samples is None else clean[samples.to(clean.device)]
            iterates.append(Iterate.of(inputs, reading.space.from_model(step)))
        return ObservedThreat(
            reading, points, projections.read(self.operations, iterates, clean.dtype)
        )

    def _result_and_last_step(self, shown: ObservedThreat) -> Iterator[Tensor]:
        """The program may have rounded its result, and not its last step."""
        yield shown.result
        for step, samples in self.steps[-1:]:
            if samples is None:
                yield shown.reading.space.from_model(step)


def _projected(shown: ObservedThreat, numbers: Numbers) -> Ball | None:
    """Return the ball that the program projects onto, if it is the same for all samples."""
    if not shown.seen.radii or shown.seen.varies:
        return None
    p, radius = shown.seen.radii[0]
    eps = float(radius.max())
    if math.isclose(float(radius.min()), eps, rel_tol=RESULT_TOLERANCE + 1e-3):
        exact = numbers.equal_to(eps) or (eps if not radius.ndim else None)
        if not exact and p != math.inf and len(shown.result) == 1:
            return None  # One computed number may equal one length by chance.
        return Ball(p, exact or float(f"{eps:.5g}"), "projection") if eps < math.inf else None
    is_by_feature = radius.ndim > 1 and bool((flat(radius) == flat(radius)[:1]).all())
    if is_by_feature and p == math.inf:
        return Ball(p, radius[:1].to(shown.result).expand_as(shown.result), "projection")
    return None


def stated_ball(shown: ObservedThreat, given: StatedThreat) -> Ball | None:
    """Return None if the user states no eps, or states one whose norm does not show."""
    p = given.p or (shown.ball.p if shown.ball else None)
    if isinstance(given.eps, Tensor):  # It is Linf unless the user or a projection says otherwise.
        return Ball(p or math.inf, given.eps.to(shown.result).expand_as(shown.result), "stated")
    p = p or shown.norm
    return Ball(p, given.eps, "stated") if p and given.eps is not None else None
