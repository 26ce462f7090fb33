"""Recognises a query that holds an attack's result in another form, and what was done to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Region, flat, is_same, precise
from ..evaluation.measure import Measurement
from ..handwritten.matching import correlations, cosine, is_tidied, match
from ..handwritten.observing.query import Query
from ..handwritten.space import Space, fitted
from .results import Result, Rows

_PROJECTED = 1e-4  # A projection errs by this share of the input range, or this much in a cosine.
_FEW_SAMPLES = 3  # The order of fewer samples says little.
_NOISY = 0.6  # Tiled copies, whose order is not known, need this correlation with their samples.
_ALIKE = 0.85  # Few samples need this correlation, which two images of one class seldom have.


@dataclass(frozen=True)
class Copy:
    """`points` has one of the query's rows for each sample, as `result` and `clean` have."""

    call: Measurement
    rows: Rows
    points: Tensor
    result: Tensor
    clean: Tensor

    @classmethod
    def of(cls, result: Result, query: Query, known: set[int], is_due: bool) -> "Copy | None":
        """Return the copy, if the query has the result's samples in order or tiled.

        It must have more than the `known` rows and the clean inputs. A result that `is_due` to be
        scored needs less likeness.
        """
        copies, remainder = divmod(len(query.points), result.size)
        if remainder or query.points[0].numel() != result.kept.points[0].numel():
            return None
        call = result.call
        watched = call.recording.call
        shape = -1, *query.points.shape[1:]
        given = watched.as_given(call.points).to(query.points).reshape(shape)
        clean = watched.as_given(watched.threat.clean).to(query.points).reshape(shape)
        samples, costs = match(query.points, given)
        first_copies = samples.argsort(stable=True)[::copies]
        order = samples[first_copies] if copies > 1 else samples
        if (costs > 1).any() or order.tolist() != list(range(result.size)):
            return None
        least_correlation = _NOISY if copies > 1 else -1
        if result.size < _FEW_SAMPLES:
            least_correlation = _NOISY if is_due else _ALIKE
        if correlations(query.points, given[samples]).mean() < least_correlation:
            return None
        points = query.points[first_copies]
        is_new = (
            row not in known and not is_same(points[sample], clean[sample])
            for sample, row in enumerate(first_copies.tolist())
        )
        if not any(is_new) or fitted(clean, points):
            return None
        return cls(call, Rows(samples.tolist(), list(range(len(samples)))), points, given, clean)

    @property
    def _is_single(self) -> bool:
        return len(self.rows.of_result) == len(self.points)

    def normalisation(self) -> Space | None:
        return fitted(self.result, self.points) if self._is_single else None

    def is_tidied(self) -> bool:
        return self._is_single and is_tidied(self.points, self.result, self.clean)

    def distance_beyond_eps(self) -> float | None:
        """Return the points' largest distance, if the result is their projection onto its ball."""
        watched = self.call.recording.call
        if "eps" in watched.inferred:  # Its result may be our own projection of these points.
            return None
        threat = watched.threat
        space = fitted(threat.clean, self.clean.to(threat.clean))
        if not watched.has_ball or not space or not self._is_single or self.is_tidied():
            return None
        region = Region(threat, RESULT_TOLERANCE)
        result = self.call.points
        scored = space.from_model(self.points.to(threat.clean))
        changes = [flat(precise(points - threat.clean)) for points in (result, scored)]
        is_parallel = torch.cosine_similarity(changes[0], changes[1], eps=1e-30) > 1 - _PROJECTED
        gap = flat((threat.project(scored) - result).abs()).amax(1)
        is_clipped = gap <= _PROJECTED * threat.span
        is_far = ~region.in_ball(scored) & region.in_ball(result)
        if is_far.any() and (is_parallel | is_clipped).all():
            return float(region.distance(scored).max())
        return None

    def likeness(self) -> float:
        """Return the cosine of the two perturbations, less what clipping gives any two."""
        level = precise(self.clean) - precise(self.clean).mean()

        def residual(points: Tensor) -> Tensor:
            change = precise(points - self.clean).nan_to_num(0, 0, 0)
            return change - change.mean() - level * (change * level).sum() / level.square().sum()

        return cosine(residual(self.points), residual(self.result))
