"""Tells by content which sample a row of a model's input is a changed copy of.

A hand-written attack may perturb, tile, reorder or drop its samples before it queries the model. No
digest of `core.sample_identity` survives a perturbation, and the threat model is not known yet, so
we go by likeness.

A row is a copy of a sample if it is clearly nearer to that sample than to a flat image. Failing
that, it is one if the two correlate, as they do after rescaling, noise or purification. Rows with
very few features simply go to the nearest sample. Wide rows are compared on a *sketch*, which is a
fixed choice of their features. A `MatchedRows` holds the outcome for one forward pass.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..core import flat, is_same, precise, resolution
from ..core.sample_identity import sketch
from ..core.tensors import distinct, largest_gap
from .observing.query import Query

_NEARER = 0.85  # A copy lies within this share of its distance to a flat image or another sample.
_FEW_FEATURES = 8  # With so few features, the distance to a flat image tells nothing.
_ALIKE = 0.35  # A rescaled, noisy or purified copy has at least this correlation.
_IN_ORDER = 1.15  # Rows are in their samples' order unless that costs this many times the best.
_TIDIED = 0.5  # A perturbation has at least this cosine with its clipped or rounded self.
_SAME_SCORES = 1e-2  # Scores in half precision still meet this tolerance.
_LEVEL = 1.01 / 255  # This is one level of an 8-bit image, with room for rounding.
MATCH_FEATURES = 4096  # Rows are matched on at most this many features.
_SEARCH_FEATURES = 128  # A data set is searched on at most this many features.
_SHORTLIST = 4  # A search keeps this many rows of the data set for each point.
_MANY_ROWS = 16  # The quick test of `in_order` needs this many rows.
_PLAINLY_ALIKE = 0.7  # That test needs this correlation of each row with its sample.
_MOST_COPIES = 8  # Further copies of a sample in one query are ignored.

_sketches = WeakIdKeyDictionary()  # Each searched data set maps to its version and its sketch.


def are_alike(scores: Tensor, other: Tensor) -> bool:
    """Return whether two tables of scores are the same, up to the rounding of half precision."""
    if scores.shape != other.shape:
        return False
    other = other.to(scores)
    return torch.allclose(scores, other, rtol=_SAME_SCORES, atol=_SAME_SCORES, equal_nan=True)


def is_near(points: Tensor, clean: Tensor) -> bool:
    """Return whether the rows are perturbed copies of these inputs, in the same order."""
    if points.shape != clean.shape:
        return False
    clean = flat(precise(clean)).to(points.device)
    points = flat(precise(points))
    to_clean = _length(points - clean)
    if not math.isfinite(to_clean):
        points = points.where(points.isfinite(), clean)
        to_clean = _length(points - clean)
    to_flat = math.inf
    if points.shape[1] > _FEW_FEATURES:
        to_flat = _length(points - points.mean(1, keepdim=True))
    if _is_nearest(points, clean, to_clean, to_flat):
        return True
    # Normalised inputs that the attack clamps are still that attack's inputs.
    clamped = clean.clamp(0, 1)
    return _is_nearest(points, clamped, _length(points - clamped), to_flat)


def resemble(points: Tensor, clean: Tensor) -> bool:
    """Return whether each row correlates with its input, however far from it it lies."""
    if points.shape != clean.shape or clean[0].numel() <= _FEW_FEATURES:
        return False
    return bool((correlations(points, clean, MATCH_FEATURES) > _ALIKE).all())


def _is_nearest(points: Tensor, centres: Tensor, distance: float, to_flat: float) -> bool:
    """Return whether the rows' `distance` to their own centres is clearly the shortest.

    It is compared with their distance to flat images, and with that to each other's centres.
    """
    if distance > _NEARER * to_flat:
        return False
    to_others = math.inf
    if points.shape[0] > 1:
        # A distance of zero says that all rows are the same sample.
        to_others = _length(points - centres.roll(1, 0)) or math.inf
    return distance <= _NEARER * min(to_flat, to_others)


def _length(values: Tensor) -> float:
    """Return the L2 norm of a whole tensor."""
    length: float = torch.linalg.vector_norm(values).item()
    return length


def is_clipped_or_rounded(points: Tensor, result: Tensor, clean: Tensor) -> bool:
    """Return whether the points are an attack's result, at most clipped, projected or rounded."""
    result = result.to(points)
    slack = _LEVEL * max(float(clean.max() - clean.min()), 1)
    slack += resolution(points.dtype) * float(clean.abs().max())
    # A NaN passes both tests, so that the findings can report it.
    beyond = (points < result.minimum(clean) - slack) | (points > result.maximum(clean) + slack)
    keeps_direction = (
        is_same(points, result)
        or cosine(points - clean, result - clean) > _TIDIED
        or bool(result.isnan().any())
    )
    return keeps_direction and not (beyond & (points != result.clamp(0, 1))).any()


def is_rounded(points: Tensor, exact: Tensor) -> bool:
    """Return whether rounding to the levels of an 8-bit image may have made these points."""
    if points.shape != exact.shape:
        return False
    span = max(float(exact.max() - exact.min()), 1)
    return largest_gap(points, exact) <= _LEVEL * span


def cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine of two whole tensors. A value that is not finite counts as zero."""
    first = precise(first).flatten().nan_to_num(0, 0, 0)
    second = precise(second).flatten().nan_to_num(0, 0, 0)
    return float(functional.cosine_similarity(first, second, dim=0, eps=1e-30))


def _standardised(rows: Tensor) -> Tensor:
    deviations = rows - rows.mean(1, keepdim=True)
    lengths: Tensor = torch.linalg.vector_norm(deviations, dim=1, keepdim=True)
    return deviations / lengths.clamp(min=1e-12)


def correlations(first: Tensor, second: Tensor, features: int = MATCH_FEATURES) -> Tensor:
    """Return the correlation of each row with its counterpart, of shape (rows,)."""
    return (_standardised(sketch(first, features)) * _standardised(sketch(second, features))).sum(1)


def match(points: Tensor, *references: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sample of each row and the cost of that match, both of shape (rows,).

    Each reference has a point for each sample. A row whose cost exceeds 1 is a copy of no sample.
    """
    rows = sketch(points, MATCH_FEATURES)
    sketches = [sketch(reference, MATCH_FEATURES) for reference in distinct(references)]
    centre = sketches[0].mean(0)
    centred = rows - centre
    costs = reduce(torch.minimum, [torch.cdist(centred, known - centre) for known in sketches])
    if rows.shape[1] > _FEW_FEATURES:
        deviations = rows - rows.mean(1, keepdim=True)
        costs /= _NEARER * torch.linalg.vector_norm(deviations, dim=1, keepdim=True) + 1e-30
        is_far = costs.amin(1, keepdim=True) > 1
        if is_far.any():
            standardised = _standardised(rows)
            alike = [standardised @ _standardised(known).T for known in sketches]
            unlikeness = (1 - reduce(torch.maximum, alike)).clamp(min=0)
            costs = costs.where(~is_far, (unlikeness / (1 - _ALIKE)).sqrt())
    else:
        costs /= costs.max() + 1e-30
    least_costs, samples = costs.min(1)
    count = len(sketches[0])
    if len(rows) > 1 and len(rows) % count == 0:
        index = torch.arange(len(rows), device=rows.device)
        for guess in (index % count, index // (len(rows) // count)):  # Tiled, or interleaved.
            guess_costs = costs[index, guess]
            if guess_costs.sum() <= _IN_ORDER * least_costs.sum() + 1e-2 * len(rows):
                return guess, guess_costs.clamp(max=guess_costs.mean())
    return samples, least_costs


def are_all_copies(costs: Tensor) -> bool:
    """Return whether each row is a copy of a sample, given the costs from `match`."""
    return all(cost <= 1 for cost in costs.tolist())


def _likeness(points: Tensor, pool: Tensor) -> Tensor:
    """Correlate each point with each row of a data set, giving shape (points, rows)."""
    version = 0 if pool.is_inference() else pool._version  # This counts the writes into it.
    if pool not in _sketches or _sketches[pool][0] != version:
        _sketches[pool] = version, _standardised(sketch(pool.detach(), _SEARCH_FEATURES)).cpu()
    _, pool_sketch = _sketches[pool]
    return _standardised(sketch(points, _SEARCH_FEATURES)).cpu() @ pool_sketch.T


def shortlist(points: Tensor, pool: Tensor) -> Tensor | None:
    """Return the rows of a data set that may be these points' samples, in ascending order.

    Return None if it is so small that all of them may be.
    """
    if len(pool) <= _SHORTLIST * len(points):
        return None
    return _likeness(points, pool).topk(_SHORTLIST).indices.unique().to(pool.device)


def in_order(points: Tensor, pool: Tensor) -> Tensor | None:
    """Return the points' samples if a quick test shows them to be consecutive rows of the pool."""
    if not _MANY_ROWS <= len(points) <= len(pool):
        return None
    first = 0
    if len(points) < len(pool):
        first = int(_likeness(points[:1], pool).argmax())
    rows = pool.detach()[first : first + len(points)]
    if not is_near(sketch(points, _SEARCH_FEATURES), sketch(rows, _SEARCH_FEATURES)):
        return None
    if (correlations(points, rows.to(points.device), _SEARCH_FEATURES) > _PLAINLY_ALIKE).all():
        return torch.arange(first, first + len(points), device=points.device)
    return None


@dataclass(frozen=True, eq=False)
class MatchedRows:
    """Says that these `rows` of a query are copies of these `samples`, one row for each sample.

    None stands for all rows or all samples, in order.
    """

    query: Query
    rows: Tensor | None = None
    samples: Tensor | None = None
    is_copy: bool = False  # Another row of the query is nearer to each of the samples.

    def of_query(self, values: Tensor) -> Tensor:
        """Select the matched rows from values that have a row for each of the query's."""
        return values if self.rows is None else values[self.rows]

    def of_samples(self, values: Tensor) -> Tensor:
        """Select the matched samples from values that have a row for every sample."""
        return values if self.samples is None else values[self.samples.to(values.device)]

    @property
    def points(self) -> Tensor:
        return self.of_query(self.query.points)

    @property
    def scores(self) -> Tensor:
        return self.of_query(self.query.scores)

    def with_output(self, output: Any) -> "MatchedRows":
        """Return the same rows of a query that has another output."""
        return replace(self, query=replace(self.query, output=output))

    def onto(self, whole: Tensor, values: Tensor) -> Tensor:
        """Return `whole`, which has a row for every sample, with `values` for the matched ones."""
        if self.samples is None:
            return values
        return whole.index_put((self.samples,), values.to(whole))


def group_by_sample(
    query: Query, samples: Tensor, costs: Tensor, clean: Tensor
) -> list[MatchedRows]:
    """Group the result of `match`: first each sample's nearest row, then any tiled copies."""
    all_match = are_all_copies(costs)
    if all_match and samples.tolist() == list(range(len(clean))):
        return [MatchedRows(query)]
    (rows,) = (costs <= 1).nonzero(as_tuple=True)
    if not len(rows):
        return []
    points = sketch(query.points, MATCH_FEATURES)[rows]
    distances = (points - sketch(clean, MATCH_FEATURES)[samples[rows]]).norm(dim=1)
    # Sort the rows by their sample, and the rows of one sample by their distance from it.
    rows = rows[distances.argsort(stable=True)]
    rows = rows[samples[rows].argsort(stable=True)]
    present, counts = samples[rows].unique_consecutive(return_counts=True)
    starts = counts.cumsum(0) - counts
    subset = None if len(present) == len(clean) else present
    copies = 1
    if all_match and counts.min() == counts.max():
        copies = min(int(counts[0]), _MOST_COPIES)
    return [
        MatchedRows(query, rows[starts + copy], subset, is_copy=copy > 0) for copy in range(copies)
    ]
