"""Which sample a row of a model query belongs to."""

from collections import Counter

import torch
from torch import Tensor

from .threat import Region, flat, precise

# Sizes in tensor elements: a search that is cheap enough to repeat at every query, and the most
# that we gather when many balls overlap.
_CHEAP_SEARCH = 2**21
_MOST_GATHERED = 2**24


class Directory:
    """Finds clean inputs by content, when a library hands a subset to one of its own parts."""

    def __init__(self, clean: Tensor, labels: Tensor) -> None:
        self._labels = labels.tolist()
        self._samples: dict[int, list[int]] = {}
        for sample, digest in enumerate(_digests(clean)):
            self._samples.setdefault(digest, []).append(sample)
        self._visits: Counter[int] = Counter()

    def locate(self, clean: Tensor, labels: Tensor, broken: Tensor) -> Tensor | None:
        """The sample of each row, or None unless each row is a different one.

        Duplicates are told apart by label. After that, libraries go on with the unbroken
        ones, in order, so the one that has waited longest is next.
        """
        done = broken.tolist()
        found: dict[int, None] = {}
        for digest, label in zip(_digests(clean), labels.tolist(), strict=True):
            choices = [
                (self._labels[sample] != label, done[sample], self._visits[sample], sample)
                for sample in self._samples.get(digest, ())
                if sample not in found
            ]
            if not choices:
                return None
            found[min(choices)[-1]] = None
        self._visits.update(found.keys())
        return torch.tensor(list(found), dtype=torch.long)


def _digests(points: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in flat(points.detach()).float().cpu().numpy()]


class Geometry:
    """Pairs rows with the samples whose balls hold them, when the library gives no hint.

    A point in two balls is a valid candidate for both, so it is offered to both.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self._nearest: Tensor | None = None

    def place(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, some samples, and whether the row is allowed for each of them."""
        points = precise(flat(points)).to(self._region.clean.dtype)
        costly = len(points) * self._region.clean.numel() > _CHEAP_SEARCH
        if costly and self._nearest is not None and len(self._nearest) == len(points):
            inside = self._test(points, self._nearest)
            if inside.any(1).all():
                return self._nearest, inside
        self._nearest = self._search(points)
        return self._nearest, self._test(points, self._nearest)

    def _search(self, points: Tensor) -> Tensor:
        region = self._region
        distances = torch.cdist(points, region.clean, region.p, "donot_use_mm_for_euclid_dist")
        excess = distances.nan_to_num(torch.inf) - region.radius
        crowd = int((excess <= 0).sum(1).max())
        kept = max(1, min(crowd, max(2, _MOST_GATHERED // points.numel())))
        return excess.topk(kept, largest=False).indices

    def _test(self, points: Tensor, nearest: Tensor) -> Tensor:
        return torch.stack([self._region.contains(points, column) for column in nearest.T], dim=1)
