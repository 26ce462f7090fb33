"""Recognises a query that holds an attack's result in a changed form, and what was done to it.

Before it scores a result, a program may normalise it, clip or round it, pass it through a defence,
or tile it to add noise. `scorings.py` asks this module about each query whose rows are no result
exactly. The query is a changed copy if its rows resemble the result's samples, in order or tiled
(see `handwritten/matching.py`), and are not just the clean inputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Region, flat, is_same, precise
from ..evaluation.measure import Measurement
from ..handwritten.matching import correlations, cosine, is_clipped_or_rounded, match
from ..handwritten.observing.query import Query
from ..handwritten.space import InputSpace, fitted
from .results import KeptResult, RowPairs

# A projection errs by this share of the input range, or by this much in a cosine.
_PROJECTION_ERROR = 1e-4
_FEW_SAMPLES = 3  # The order of fewer samples than this says little.
# Tiled copies, whose order is not known, need this correlation with their samples.
_LOOSE_CORRELATION = 0.6
# Few samples need this correlation, which two images of one class seldom have.
_CLOSE_CORRELATION = 0.85


@dataclass(frozen=True)
class ChangedCopy:
    """A query that is a changed copy of a result. Each tensor has one row for each sample."""

    call: Measurement
    rows: RowPairs
    points: Tensor  # These are the query's rows. Of tiled copies, it has each sample's first.
    result: Tensor  # This is the attack's result, in the query's shape.
    clean: Tensor  # These are the clean inputs, in the query's shape.

    @classmethod
    def of(
        cls, result: KeptResult, query: Query, known_rows: set[int], *, is_due: bool
    ) -> "ChangedCopy | None":
        """Return the copy, if the query has the result's samples in order or tiled.

        `known_rows` of the query are exactly some result, and show nothing. A result that `is_due`
        is the one that we expect the program to score next, so it needs less likeness.
        """
        copies, remainder = divmod(len(query.points), result.size)
        if remainder or query.points[0].numel() != result.row_width:
            return None
        call = result.on_device()
        as_given = call.recording.call.as_given
        shape = -1, *query.points.shape[1:]
        adversarial = as_given(call.points).to(query.points).reshape(shape)
        clean = as_given(call.recording.call.threat.clean).to(query.points).reshape(shape)

        samples, costs = match(query.points, adversarial)
        first_copies = samples.argsort(stable=True)[::copies]
        order = samples[first_copies] if copies > 1 else samples
        if (costs > 1).any() or order.tolist() != list(range(result.size)):
            return None
        correlation = correlations(query.points, adversarial[samples]).mean()
        if correlation < _least_correlation(result.size, copies, is_due=is_due):
            return None

        points = query.points[first_copies]
        has_new_row = any(
            row not in known_rows and not is_same(points[sample], clean[sample])
            for sample, row in enumerate(first_copies.tolist())
        )
        if not has_new_row or fitted(clean, points):  # It may be the clean inputs, normalised.
            return None
        rows = RowPairs(samples.tolist(), list(range(len(samples))))
        return cls(call, rows, points, adversarial, clean)

    @property
    def _is_tiled(self) -> bool:
        return len(self.rows.of_result) != len(self.points)

    def normalisation(self) -> InputSpace | None:
        """Return the normalisation that turns the result into this copy, if there is one."""
        if self._is_tiled:
            return None
        return fitted(self.result, self.points)

    def is_clipped_or_rounded(self) -> bool:
        """Return whether this copy is the result, at most clipped, projected or rounded."""
        return not self._is_tiled and is_clipped_or_rounded(self.points, self.result, self.clean)

    def distance_beyond_eps(self) -> float | None:
        """Return the points' largest distance, if the result is their projection onto its ball."""
        attack_call = self.call.recording.call
        if "eps" in attack_call.inferred:  # Its result may be our own projection of these points.
            return None
        threat = attack_call.threat
        space = fitted(threat.clean, self.clean.to(threat.clean))
        if not attack_call.has_ball or not space or self._is_tiled or self.is_clipped_or_rounded():
            return None

        result = self.call.points
        scored = space.from_model(self.points.to(threat.clean))
        # A projection scales a perturbation in L2, and clips it in Linf.
        result_change = flat(precise(result - threat.clean))
        scored_change = flat(precise(scored - threat.clean))
        cosines = torch.cosine_similarity(result_change, scored_change, eps=1e-30)
        is_scaled = cosines > 1 - _PROJECTION_ERROR
        gaps = flat((threat.project(scored) - result).abs()).amax(1)
        is_clipped = gaps <= _PROJECTION_ERROR * threat.span

        region = Region(threat, RESULT_TOLERANCE)
        is_beyond_eps = ~region.in_ball(scored) & region.in_ball(result)
        if is_beyond_eps.any() and (is_scaled | is_clipped).all():
            return float(region.distance(scored).max())
        return None

    def likeness(self) -> float:
        """Return the cosine between this copy's perturbation and the attack's.

        Clipping to the box makes any two perturbations alike, since it pushes dark pixels up and
        bright ones down. So we first take out the part of each that follows the clean inputs.
        """
        brightness = precise(self.clean) - precise(self.clean).mean()

        def residual(points: Tensor) -> Tensor:
            change = precise(points - self.clean).nan_to_num(0, 0, 0)
            along_brightness = brightness * (change * brightness).sum() / brightness.square().sum()
            return change - change.mean() - along_brightness

        return cosine(residual(self.points), residual(self.result))


def _least_correlation(samples: int, copies: int, *, is_due: bool) -> float:
    if samples < _FEW_SAMPLES:
        return _LOOSE_CORRELATION if is_due else _CLOSE_CORRELATION
    if copies > 1:
        return _LOOSE_CORRELATION
    return -1  # The order of the samples is evidence enough.
