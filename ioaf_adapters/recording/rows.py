"""Finds the sample that each row of a model query belongs to.

Attacks drop broken samples, shuffle them, or send several points for each, so the recorder cannot
always go by position. `ContentIndex` finds clean inputs by their exact content. `BallMatcher` finds
the samples of perturbed points, by testing whose eps-balls hold them.
"""

from collections import Counter

import torch
from torch import Tensor

from ..core import CPU, Region, flat, precise
from ..core.sample_identity import exact_digests

_CHEAP_SEARCH = 2**21  # A search over so many tensor elements may be repeated at every query.
_MOST_GATHERED = 2**24  # We gather at most so many elements when many balls overlap.
_SHORTLIST = 4  # So many samples are tested for each row, where no bound limits the search.
# `cdist` multiplies matrices and loses half the digits, so it errs by this share of a row's length.
_CDIST_ERROR = 1e-2
# A row may come to be in the ball of a sample that is so many radii away: it may cross its own
# ball, and be one further radius from the other's centre.
_DRIFT_RADII = 3


class ContentIndex:
    """Finds clean inputs by content, when a library hands a subset to one of its own parts."""

    def __init__(self, clean: Tensor, labels: Tensor) -> None:
        self._labels = labels.tolist()
        self._samples_by_digest: dict[str, list[int]] = {}
        for sample, digest in enumerate(exact_digests(clean)):
            self._samples_by_digest.setdefault(digest, []).append(sample)
        self._visits: Counter[int] = Counter()

    def locate(self, clean: Tensor, labels: Tensor, broken: Tensor) -> Tensor | None:
        """Return the sample of each row, or None unless each row is a different sample.

        Duplicates are told apart by label. After that, libraries go on with the samples that are
        not `broken`, in order, so the one that has waited longest is next.
        """
        is_broken = broken.tolist()
        located: dict[int, None] = {}  # This is a set that keeps its order.
        for digest, label in zip(exact_digests(clean), labels.tolist(), strict=True):
            preferences = [
                (self._labels[sample] != label, is_broken[sample], self._visits[sample], sample)
                for sample in self._samples_by_digest.get(digest, ())
                if sample not in located
            ]
            if not preferences:
                return None
            preferred_sample = min(preferences)[-1]
            located[preferred_sample] = None
        self._visits.update(located.keys())
        return torch.tensor(list(located), dtype=torch.long, device=CPU)


class BallMatcher:
    """Pairs rows with the samples whose balls hold them, when the library gives no hint.

    A point in two balls is a valid candidate for both, so it is offered to both. Without a bound
    every point is in every ball, and a row goes to the sample that it is closest to.

    Searching all samples is costly on a large batch. So while queries keep their number of rows, we
    keep a shortlist of the samples that each row can reach, and test only those.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self._latest_row_count = 0
        self._shortlist: Tensor | None = None

    def match(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's k nearest samples, and whether it belongs to each; shape (rows, k)."""
        region = self._region
        points = precise(flat(points)).to(region.clean.dtype)
        is_costly = region.bounded and len(points) * region.clean.numel() > _CHEAP_SEARCH
        if is_costly and len(points) == self._latest_row_count:
            if self._shortlist is None:
                self._shortlist = self._reachable_samples(points)
            is_inside = self._in_balls(points, self._shortlist)
            if is_inside.any(1).all():
                return self._shortlist, is_inside
            # These are other rows, or some are in no ball. A new shortlist would be wasted.
            self._latest_row_count = 0
        else:
            self._latest_row_count = len(points)
        self._shortlist = None
        nearest = self._nearest_samples(points)
        is_inside = self._in_balls(points, nearest)
        if not region.bounded:
            distances = torch.stack([region.distance(points, samples) for samples in nearest.T], 1)
            is_inside &= distances <= distances.amin(1, keepdim=True)
        return nearest, is_inside

    def _nearest_samples(self, points: Tensor, radii: int = 1) -> Tensor:
        """Return enough samples for each row to include all that lie within so many radii.

        We go by Euclidean distance, which is one matrix product whatever the norm.
        """
        region = self._region
        centre = region.clean.mean(0)
        distances = torch.cdist(points - centre, region.clean - centre).nan_to_num(torch.inf)
        error = _CDIST_ERROR * (points - centre).norm(dim=1, keepdim=True)
        has_euclidean_bound = region.bounded and region.p > 0
        if has_euclidean_bound:
            reach = radii * region.euclidean_radius()
        else:
            reach = distances.amin(1, keepdim=True)
        needed = int((distances <= reach + error).sum(1).max())
        if not has_euclidean_bound:
            needed = max(needed, min(_SHORTLIST, len(region.clean)))
        affordable = max(_SHORTLIST, _MOST_GATHERED // points.numel())
        return distances.topk(max(1, min(needed, affordable)), largest=False).indices

    def _reachable_samples(self, points: Tensor) -> Tensor:
        """Return the samples whose balls each row can enter while it stays in its own."""
        nearest = self._nearest_samples(points, _DRIFT_RADII)
        repeated = points.repeat_interleave(nearest.shape[1], dim=0)
        distances = self._region.distance(repeated, nearest.flatten()).view(nearest.shape)
        is_too_far = distances > _DRIFT_RADII * self._region.radius.max()
        needed = max(1, int((~is_too_far).sum(1).max()))
        reachable_first = is_too_far.int().argsort(dim=1, stable=True)
        return nearest.gather(1, reachable_first[:, :needed])

    def _in_balls(self, points: Tensor, samples: Tensor) -> Tensor:
        repeated = points.repeat_interleave(samples.shape[1], dim=0)
        return self._region.contains(repeated, samples.flatten()).view(samples.shape)
