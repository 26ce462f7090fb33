"""A query that holds an attack's result in another form, and what was done to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Region, flat, precise
from ..evaluation.measure import Measurement
from ..handwritten.matching import correlations, cosine, is_same, is_tidied, match
from ..handwritten.query import Query
from ..handwritten.space import Space, fitted
from .results import Result, Rows

_PROJECTED = 1e-4  # of the input range, and of a cosine
_FEW_SAMPLES = 3  # whose order says little
_NOISY = 0.6  # the least correlation of tiled copies, whose order is not known
_ALIKE = 0.85  # the least correlation of so few. Two images of one class seldom have it


@dataclass(frozen=True)
class Copy:
    """`points` has one of the query's rows for each sample, as `result` and `clean` have."""

    call: Measurement
    rows: Rows
    points: Tensor
    result: Tensor
    clean: Tensor

    @classmethod
    def of(cls, result: Result, query: Query, known: set[int], is_latest: bool) -> "Copy | None":
        """If it has the samples in order or tiled, and more than the `known` rows and inputs."""
        copies, rest = divmod(len(query.points), result.size)
        if rest or query.points[0].numel() != result.kept.points[0].numel():
            return None
        call, shape = result.call, (-1, *query.points.shape[1:])
        watched = call.recording.call
        own = (watched.as_given(each) for each in (call.points, watched.threat.clean))
        given, clean = (each.to(query.points).reshape(shape) for each in own)
        samples, costs = match(query.points, given)
        first = samples.argsort(stable=True)[::copies]
        points, everyone = query.points[first], torch.arange(result.size, device=first.device)
        if (costs > 1).any() or not torch.equal(
            samples[first] if copies > 1 else samples, everyone
        ):
            return None
        least = _ALIKE if result.size < _FEW_SAMPLES else _NOISY if copies > 1 else -1
        if is_latest:
            least = min(least, _NOISY)
        if correlations(query.points, given[samples]).mean() < least:
            return None
        is_new = (
            row not in known and not is_same(points[at], clean[at])
            for at, row in enumerate(first.tolist())
        )
        if not any(is_new) or fitted(clean, points):
            return None
        return cls(call, (samples.tolist(), list(range(len(samples)))), points, given, clean)

    @property
    def _is_single(self) -> bool:
        return len(self.rows[0]) == len(self.points)

    def normalisation(self) -> Space | None:
        return fitted(self.result, self.points) if self._is_single else None

    def is_tidied(self) -> bool:
        return self._is_single and is_tidied(self.points, self.result, self.clean)

    def distance_beyond_eps(self) -> float | None:
        """The largest, if the result is these points, projected into its ball."""
        call, watched = self.call, self.call.recording.call
        if "eps" in watched.inferred:  # Its result may be our own projection of these points.
            return None
        threat = watched.threat
        space = fitted(threat.clean, self.clean.to(threat.clean))
        if not watched.has_ball or not space or not self._is_single or self.is_tidied():
            return None
        region, own = (
            Region(threat, RESULT_TOLERANCE),
            space.from_model(self.points.to(threat.clean)),
        )
        ours, theirs = (flat(precise(each - threat.clean)) for each in (call.points, own))
        is_parallel = torch.cosine_similarity(ours, theirs, eps=1e-30) > 1 - _PROJECTED
        is_clipped = (
            flat((threat.project(own) - call.points).abs()).amax(1) <= _PROJECTED * threat.span
        )
        is_far = ~region.in_ball(own) & region.in_ball(call.points)
        is_projected = is_far.any() and (is_parallel | is_clipped).all()
        return float(region.distance(own).max()) if is_projected else None

    def likeness(self) -> float:
        """The cosine of the two perturbations, less what clipping at the box gives any two."""
        level = precise(self.clean) - precise(self.clean).mean()

        def own(each: Tensor) -> Tensor:
            change = precise(each - self.clean).nan_to_num(0, 0, 0)
            return change - change.mean() - level * (change * level).sum() / level.square().sum()

        return cosine(own(self.points), own(self.result))
