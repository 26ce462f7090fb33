"""Which sample a row is a changed copy of, going by its content."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..core import CPU, flat, precise, resolution
from .query import Query

_NEARER = 0.85  # than to a flat image, or to another sample
_FEW_FEATURES = 8
_ALIKE = 0.35  # the least correlation of a rescaled, noisy or purified copy
_IN_ORDER = 1.15  # rows are in their samples' order unless another match is so much closer
_SAME = 2e-6  # of the largest value: a round trip through a normalisation
_KEPT = 0.5  # the least cosine of a perturbation with its clipped or rounded self
_SAME_SCORES = 1e-2  # which half precision still meets
_LEVEL = 1.01 / 255  # one of an 8-bit image's, with room for rounding
_COMPARED, _SKETCHED, _SHORTLIST = 4096, 128, 4  # features, features of a data set, and its rows
_MANY, _PLAINLY = 16, 0.7  # rows, and the correlation of each with its sample
_MOST_COPIES = 8  # of each sample in one query, that are looked at
_GOLDEN = 0.6180339887

_sketches = WeakIdKeyDictionary()


def is_same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first - second.to(first)).abs().max() <= _SAME * second.abs().max())


def are_alike(scores: Tensor, own: Tensor) -> bool:
    own = own.to(scores)
    return scores.shape == own.shape and torch.allclose(
        scores, own, _SAME_SCORES, _SAME_SCORES, True
    )


def is_near(points: Tensor, clean: Tensor) -> bool:
    """Whether the rows are perturbed copies of these inputs, in order, and not other inputs."""
    if points.shape != clean.shape:
        return False
    clean = flat(precise(clean)).to(points.device)
    points = flat(precise(points)).where(flat(points).isfinite(), clean)
    is_wide = points.shape[1] > _FEW_FEATURES
    spread = (points - points.mean(1, keepdim=True)).norm() if is_wide else torch.inf
    # Normalised inputs that the attack clamps are still that attack's inputs.
    for centre in (clean, clean.clamp(0, 1)):
        others = (points - centre.roll(1, 0)).norm() if len(points) > 1 else torch.inf
        if (points - centre).norm() <= _NEARER * min(spread, others or torch.inf):
            return True
    return False


def is_tidied(points: Tensor, result: Tensor, clean: Tensor) -> bool:
    """Whether the points are an attack's result, at most clipped, projected or rounded."""
    result = result.to(points)
    level = _LEVEL * max(float(clean.max() - clean.min()), 1)
    level += resolution(points.dtype) * float(clean.abs().max())
    low, high = result.minimum(clean) - level, result.maximum(clean) + level
    beyond = (points < low) | (points > high)  # a NaN is for the findings to name
    is_kept = (
        is_same(points, result)
        or cosine(points - clean, result - clean) > _KEPT
        or bool(result.isnan().any())
    )
    return is_kept and not (beyond & (points != result.clamp(0, 1))).any()


def cosine(first: Tensor, second: Tensor) -> float:
    first, second = (precise(each).flatten().nan_to_num(0, 0, 0) for each in (first, second))
    return float(functional.cosine_similarity(first, second, 0, 1e-30))


@cache
def _columns(features: int, most: int) -> Tensor:
    """Spread evenly, and in step with no image's width."""
    shares = (torch.arange(most, device=CPU) * _GOLDEN).frac()
    return (shares * features).long().unique()


def sketch(points: Tensor, most: int = _COMPARED) -> Tensor:
    """Some features of each row, shape (rows, at most `most`)."""
    rows = flat(points)
    if rows.shape[1] > most:
        rows = rows[:, _columns(rows.shape[1], most).to(rows.device)]
    return rows.float().nan_to_num(0, 0, 0)


def _standardised(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(1, keepdim=True), eps=1e-12)


def correlations(first: Tensor, second: Tensor, features: int = _COMPARED) -> Tensor:
    """Of each pair of rows, shape (n,)."""
    first, second = (_standardised(sketch(each, features)) for each in (first, second))
    return (first * second).sum(1)


def match(points: Tensor, *references: Tensor) -> tuple[Tensor, Tensor]:
    """The sample of each row, and how far it is from being a copy; both of shape (rows,).

    Each reference has a point for each sample. A row beyond 1 is no copy of any.
    """
    rows, known = sketch(points), [sketch(each) for each in references]
    centre, count = known[0].mean(0), len(known[0])
    costs = torch.stack([torch.cdist(rows - centre, each - centre) for each in known]).amin(0)
    if rows.shape[1] > _FEW_FEATURES:
        costs /= _NEARER * (rows - rows.mean(1, keepdim=True)).norm(dim=1, keepdim=True) + 1e-30
        if (is_far := costs.amin(1, keepdim=True) > 1).any():  # rescaled, or drowned in noise
            alike = torch.stack([_standardised(rows) @ _standardised(it).T for it in known]).amax(0)
            costs = costs.where(~is_far, ((1 - alike).clamp(min=0) / (1 - _ALIKE)).sqrt())
    else:
        costs /= costs.max() + 1e-30
    (least, samples), order = costs.min(1), torch.arange(len(rows), device=rows.device)
    if not len(rows) % count:
        for guess in (order % count, order // (len(rows) // count)):
            own = costs[order, guess]
            if own.sum() <= _IN_ORDER * least.sum() + 1e-2 * len(rows):
                return guess, own.clamp(max=own.mean())
    return samples, least


def _likeness(points: Tensor, pool: Tensor) -> Tensor:
    """Of each point to each row of a data set, on a few features; shape (points, rows)."""
    version = 0 if pool.is_inference() else pool._version
    if _sketches.get(pool, (None,))[0] != version:
        _sketches[pool] = version, _standardised(sketch(pool.detach(), _SKETCHED)).cpu()
    alike: Tensor = _standardised(sketch(points, _SKETCHED)).cpu() @ _sketches[pool][1].T
    return alike


def shortlist(points: Tensor, pool: Tensor) -> Tensor:
    """The rows of a data set that may be these points' samples, in order."""
    if len(pool) <= _SHORTLIST * len(points):
        return torch.arange(len(pool), device=pool.device)
    rows: Tensor = _likeness(points, pool).topk(_SHORTLIST).indices.unique().to(pool.device)
    return rows


def in_order(points: Tensor, pool: Tensor) -> Tensor | None:
    """The points' samples, if they are many and plainly a stretch of these rows. That is quick."""
    if not _MANY <= len(points) <= len(pool):
        return None
    first = int(_likeness(points[:1], pool).argmax()) if len(points) < len(pool) else 0
    rows = pool.detach()[first : first + len(points)]
    if len(rows) < len(points) or not is_near(sketch(points, _SKETCHED), sketch(rows, _SKETCHED)):
        return None
    is_each = (correlations(points, rows.to(points.device), _SKETCHED) > _PLAINLY).all()
    return torch.arange(first, first + len(points), device=points.device) if is_each else None


@dataclass(frozen=True, eq=False)
class Sighting:
    """Some `rows` of a query, one for each of these `samples`. None means all, in order."""

    query: Query
    rows: Tensor | None = None
    samples: Tensor | None = None
    is_copy: bool = False  # another row of the query is nearer to each of its samples

    def of_query(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values[self.rows]

    def of_samples(self, values: Tensor) -> Tensor:
        return values if self.samples is None else values[self.samples.to(values.device)]

    @property
    def points(self) -> Tensor:
        return self.of_query(self.query.points)

    @property
    def scores(self) -> Tensor:
        return self.of_query(self.query.scores)

    def onto(self, whole: Tensor, values: Tensor) -> Tensor:
        """`whole`, which has a row for each sample, with these values for its own."""
        return (
            values if self.samples is None else whole.index_put((self.samples,), values.to(whole))
        )


def sightings(query: Query, samples: Tensor, costs: Tensor, clean: Tensor) -> list[Sighting]:
    """From `match`: the nearest row of each sample first, and then any that tile them."""
    (rows,) = (costs <= 1).nonzero(as_tuple=True)
    everyone = torch.arange(len(clean), device=samples.device)
    if len(rows) == len(samples) and torch.equal(samples, everyone):
        return [Sighting(query)]
    if not len(rows):
        return []
    distances = (sketch(query.points)[rows] - sketch(clean)[samples[rows]]).norm(dim=1)
    rows = rows[distances.argsort(stable=True)]
    rows = rows[samples[rows].argsort(stable=True)]
    owners, counts = samples[rows].unique_consecutive(return_counts=True)
    is_tiled = len(rows) == len(samples) and bool(counts.min() == counts.max())
    first, named = counts.cumsum(0) - counts, None if len(owners) == len(clean) else owners
    copies = range(min(int(counts[0]), _MOST_COPIES) if is_tiled else 1)
    return [Sighting(query, rows[first + copy], named, copy > 0) for copy in copies]
