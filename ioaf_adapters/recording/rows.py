"""Which sample a row of a model query belongs to."""

from collections import Counter

import torch
from torch import Tensor

from ..core import CPU, Region, flat, precise
from ..core.tensors import digests

# Sizes in tensor elements: a search that is cheap enough to repeat at every query, and the most
# that we gather when many balls overlap.
_CHEAP_SEARCH = 2**21
_MOST_GATHERED = 2**24
_SHORTLIST = 4  # samples, where no bound limits the search
_CDIST_ERROR = 1e-2  # of a row's length: cdist multiplies matrices, and loses half the digits
_DRIFT = 3  # radii: across a row's own ball, and from there to the centre of another


class ContentIndex:
    """Finds clean inputs by content, when a library hands a subset to one of its own parts."""

    def __init__(self, clean: Tensor, labels: Tensor) -> None:
        self._labels = labels.tolist()
        self._samples: dict[str, list[int]] = {}
        for sample, digest in enumerate(digests(clean)):
            self._samples.setdefault(digest, []).append(sample)
        self._visits: Counter[int] = Counter()

    def locate(self, clean: Tensor, labels: Tensor, broken: Tensor) -> Tensor | None:
        """The sample of each row, or None unless each row is a different one.

        Duplicates are told apart by label. After that, libraries go on with the unbroken
        ones, in order, so the one that has waited longest is next.
        """
        done = broken.tolist()
        found: dict[int, None] = {}
        for digest, label in zip(digests(clean), labels.tolist(), strict=True):
            choices = [
                (self._labels[sample] != label, done[sample], self._visits[sample], sample)
                for sample in self._samples.get(digest, ())
                if sample not in found
            ]
            if not choices:
                return None
            found[min(choices)[-1]] = None
        self._visits.update(found.keys())
        return torch.tensor(list(found), dtype=torch.long, device=CPU)


class BallMatcher:
    """Pairs rows with the samples whose balls hold them, when the library gives no hint.

    A point in two balls is a valid candidate for both, so it is offered to both. Without a bound
    every point is in every ball, and a row goes to the sample that it is closest to.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self._rows = 0  # in the latest query
        self._reachable: Tensor | None = None  # a shortlist that lasts while those rows go on

    def match(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's k nearest samples, and whether it belongs to each; both of shape (rows, k)."""
        region = self._region
        points = precise(flat(points)).to(region.clean.dtype)
        costly = region.bounded and len(points) * region.clean.numel() > _CHEAP_SEARCH
        if costly and len(points) == self._rows:
            if self._reachable is None:
                self._reachable = self._within_reach(points)
            inside = self._test(points, self._reachable)
            if inside.any(1).all():
                return self._reachable, inside
            self._rows = 0  # other rows, or some in no ball: a lasting shortlist would be wasted
        else:
            self._rows = len(points)
        self._reachable = None
        nearest = self._search(points)
        inside = self._test(points, nearest)
        if not region.bounded:
            distances = torch.stack([region.distance(points, each) for each in nearest.T], dim=1)
            inside &= distances <= distances.amin(1, keepdim=True)
        return nearest, inside

    def _search(self, points: Tensor, radii: int = 1) -> Tensor:
        """Shortlist by Euclidean distance, which is one matrix product whatever the norm."""
        region = self._region
        centre = region.clean.mean(0)
        distances = torch.cdist(points - centre, region.clean - centre).nan_to_num(torch.inf)
        rounding = _CDIST_ERROR * (points - centre).norm(dim=1, keepdim=True)
        if region.bounded and region.p:
            reach = radii * region.euclidean_radius()
        else:
            reach = distances.amin(1, keepdim=True)
        crowd = int((distances <= reach + rounding).sum(1).max())
        if not region.bounded or not region.p:
            crowd = max(crowd, min(_SHORTLIST, len(region.clean)))
        kept = max(1, min(crowd, max(_SHORTLIST, _MOST_GATHERED // points.numel())))
        return distances.topk(kept, largest=False).indices

    def _within_reach(self, points: Tensor) -> Tensor:
        """The samples whose balls a row can enter while it stays in its own."""
        region, nearest = self._region, self._search(points, _DRIFT)
        tiled = points.repeat_interleave(nearest.shape[1], dim=0)
        distances = region.distance(tiled, nearest.flatten()).view(nearest.shape)
        far = distances > _DRIFT * region.radius.max()
        needed = max(1, int((~far).sum(1).max()))
        return nearest.gather(1, far.int().argsort(dim=1, stable=True)[:, :needed])

    def _test(self, points: Tensor, nearest: Tensor) -> Tensor:
        tiled = points.repeat_interleave(nearest.shape[1], dim=0)
        return self._region.contains(tiled, nearest.flatten()).view(nearest.shape)
