"""Decides the threat model of one call of a hand-written attack.

Its *ball*, which is a norm and an eps, comes from the first of these that applies:

1. The user has stated it.
2. We saw the program project onto it, and the result fits (see `observing.projections`).
3. The program holds its radius as a number, and the results lie exactly on it (see `ball`).

Otherwise it is unknown. The program may step in pixels or in normalised units, and we may have
several guesses at its clean inputs. So each `InputGuess`, which is such a guess with its units, is
tried until one shows a ball. `description` then compares that ball with those of earlier calls.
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
from .ball import Ball, HeldNumbers
from .input_candidates import InputGuess
from .matching import is_rounded
from .observing import observed_bounds
from .observing.observed_bounds import Iterate, ObservedBounds
from .observing.projections import KeptOperation
from .origin import Origin
from .space import InputSpace, of_pixels


@dataclass(frozen=True)
class ObservedThreat:
    """Holds what a call shows of its threat model, under one guess at its clean inputs.

    The `result` is in the units of that guess. `bounds` is what the program's clamps and norms
    show.
    """

    guess: InputGuess
    result: Tensor
    bounds: ObservedBounds
    ball: Ball | None = None

    @property
    def norm(self) -> float | None:
        """This is the norm that the program projects in or measures, if there is just one."""
        norms = {p for p, _ in self.bounds.radii} or self.bounds.measured_norms
        return next(iter(norms)) if len(norms) == 1 else None

    def threat(self, chosen: Ball | None, stated: StatedThreat) -> Threat:
        """Return the threat model with the `chosen` ball, or else one that reaches the result."""
        clean = self.guess.given
        low, high = stated.bounds or self.bounds.box or ball.box(clean, self.result)
        threat = Threat(clean, 2, math.inf, low, high, feasible=stated.feasible)
        if chosen:
            return self._within(threat, chosen)
        return replace(threat, eps=float(euclidean(self.result - clean).nan_to_num(0).max()))

    def fits(self, candidate: Ball) -> bool:
        """Return whether the result lies in the ball, or did before it was rounded to 8 bits."""
        clean = self.guess.space.confined(self.guess.given, self.result)
        threat = self._within(Threat(clean, 2, math.inf), candidate)
        points = self.result.where(self.result.isfinite(), clean)
        if candidate.is_minimal or Region(threat, RESULT_TOLERANCE).in_ball(points).all():
            return True
        space = self.guess.space
        return is_rounded(space.to_model(points), space.to_model(threat.project(points)))

    def _within(self, threat: Threat, chosen: Ball) -> Threat:
        eps = chosen.eps
        if isinstance(eps, Tensor) and eps.shape != threat.clean.shape:  # It is another batch's.
            is_alike = eps.shape[1:] == threat.clean.shape[1:]
            eps = eps[:1].expand_as(threat.clean) if is_alike else highest(eps)
        return replace(threat, p=chosen.p, eps=eps, minimal=chosen.is_minimal)


@dataclass(frozen=True)
class ThreatEvidence:
    """Holds all that one call has left us to infer its threat model from.

    `steps` are its latest iterates, each with its samples or None for all. `operations` are its
    latest clamps and norms, and `numbers` those in its variables.
    """

    origin: Origin
    steps: Sequence[tuple[Tensor, Tensor | None]]
    operations: Sequence[KeptOperation]
    numbers: HeldNumbers
    may_hold_eps: bool  # One of the numbers may be its eps, even if we saw no projection.

    def read(
        self, result: Tensor, stated: StatedThreat, usual: InputSpace | None
    ) -> ObservedThreat:
        """Return the result under the first guess at the inputs that shows a ball, if any does.

        `usual` is the space in which an earlier call showed its ball. It is tried first.
        """
        options = []
        for guess in self._guesses(result, usual):
            observed = self._observe(guess, result)
            projected = _projected(observed, self.numbers)
            if projected and stated.p in (None, projected.p) and observed.fits(projected):
                return replace(observed, ball=projected)
            options.append(observed)
        # Beside a projection that does not explain the result, a number fits only by chance.
        if any(observed.bounds.radii for observed in options) or not self.may_hold_eps:
            return next((observed for observed in options if observed.norm), options[0])
        numbers = self.numbers
        if stated.eps is not None and not isinstance(stated.eps, Tensor):
            numbers = HeldNumbers([stated.eps])
        for observed in options:
            if not is_same(observed.guess.clean, self.origin.clean):
                continue  # Only a projection shows that other inputs are the clean ones.
            for points in self._result_and_last_step(observed):
                clean = observed.guess.given
                held = ball.ball_reached(
                    clean, points, observed.bounds.unclipped, numbers, stated.p
                )
                if held and observed.fits(held):
                    return replace(observed, ball=held)
        return options[0]

    def _guesses(self, result: Tensor, usual: InputSpace | None) -> Iterator[InputGuess]:
        """Yield each guess at the inputs, in pixels and in the model's units.

        An attack may step in either, whichever its inputs came in.
        """
        if usual and usual.model_shape == result.shape[1:]:
            converted = InputGuess.of(self.origin.clean, usual)
            held = (
                known for known in self.origin.guesses if is_rounded(known.given, converted.given)
            )
            yield next(held, converted)  # The program's own values keep the samples' digests.
        for guess in self.origin.guesses:
            yield guess
            clean = guess.clean
            if guess.space.scale is not None:
                yield InputGuess(clean, InputSpace.of(clean))
            else:
                pixels = of_pixels(clean, result)
                if pixels:
                    yield InputGuess.of(clean, pixels)

    def _observe(self, guess: InputGuess, result: Tensor) -> ObservedThreat:
        clean = guess.given
        points = guess.space.from_model(result)
        iterates = [Iterate(clean, points)]
        for step, samples in self.steps:
            inputs = clean if samples is None else clean[samples.to(clean.device)]
            iterates.append(Iterate(inputs, guess.space.from_model(step)))
        return ObservedThreat(
            guess, points, observed_bounds.read(self.operations, iterates, clean.dtype)
        )

    def _result_and_last_step(self, observed: ObservedThreat) -> Iterator[Tensor]:
        """Yield both, since the program may have rounded its result and not its last step."""
        yield observed.result
        for step, samples in self.steps[-1:]:
            if samples is None:
                yield observed.guess.space.from_model(step)


def _projected(observed: ObservedThreat, numbers: HeldNumbers) -> Ball | None:
    """Return the ball that the program projects onto, if it is the same for all samples."""
    if not observed.bounds.radii or observed.bounds.varies:
        return None
    p, radius = observed.bounds.radii[0]
    eps = float(radius.max())
    if math.isclose(float(radius.min()), eps, rel_tol=RESULT_TOLERANCE + 1e-3):
        exact = numbers.equal_to(eps)
        if not exact and not radius.ndim:  # The program has projected with a plain number.
            exact = eps
        if not exact and p != math.inf and len(observed.result) == 1:
            return None  # One computed number may equal one length by chance.
        if eps == math.inf:
            return None
        return Ball(p, exact or float(f"{eps:.5g}"), "projection")
    is_by_feature = radius.ndim > 1 and bool((flat(radius) == flat(radius)[:1]).all())
    if is_by_feature and p == math.inf:
        return Ball(p, radius[:1].to(observed.result).expand_as(observed.result), "projection")
    return None


def ball_around(
    centres: Tensor,
    observed: ObservedThreat,
    operations: Sequence[KeptOperation],
    numbers: HeldNumbers,
) -> Ball | None:
    """Return the ball that an attack meant, if it has projected around its overwritten inputs.

    `centres` are those inputs in the model's space. `observed` is what the call shows around the
    true inputs.
    """
    if observed.ball and observed.ball.source == "projection":
        return None
    centres = observed.guess.space.from_model(centres)
    bounds = observed_bounds.read(operations, [Iterate(centres, observed.result)], centres.dtype)
    if not bounds.radii and is_same(centres, observed.result):
        bounds = replace(bounds, radii=observed_bounds.radii_around_the_iterate(operations))
    return _projected(replace(observed, bounds=bounds), numbers)


def stated_ball(observed: ObservedThreat, stated: StatedThreat) -> Ball | None:
    """Return the ball with the user's eps, or None if there is none or its norm is unknown."""
    p = stated.p
    if not p and observed.ball:
        p = observed.ball.p
    if isinstance(stated.eps, Tensor):  # It is Linf unless the user or a projection says otherwise.
        return Ball(
            p or math.inf, stated.eps.to(observed.result).expand_as(observed.result), "stated"
        )
    p = p or observed.norm
    if not p or stated.eps is None:
        return None
    return Ball(p, stated.eps, "stated")
