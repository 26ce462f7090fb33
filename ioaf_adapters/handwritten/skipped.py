"""Samples that the program scores, finds misclassified, and so does not attack."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core import Goal
from ..core.tensors import digests
from ..evaluation.ledger import Skipped
from .holders import marks
from .labels import Labels
from .matching import sketch
from .query import Query

_TRIAL = 50  # samples, after which a variable that is seldom the prediction holds no labels
_LEAST_ACCURACY = 0.1
_SAME, _ENOUGH = 1e-5, 4  # so many samples with the same labels are the same ones


@dataclass(frozen=True)
class Checksum:
    """Of a set of samples. Their inputs may have been rounded differently."""

    count: int = 0
    labels: int = 0
    values: float = 0

    def plus(self, points: Tensor, labels: Tensor) -> "Checksum":
        rows = sketch(points).square().mean(1).tolist() if len(points) else []
        total = sum(hash((each,)) for each in labels.tolist())
        return Checksum(self.count + len(rows), self.labels + total, self.values + math.fsum(rows))

    def is_of(self, other: "Checksum") -> bool:
        is_close = math.isclose(self.values, other.values, rel_tol=_SAME)
        is_sure = is_close or self.count >= _ENOUGH
        return (self.count, self.labels) == (other.count, other.labels) and is_sure


@dataclass
class _Sorted:
    """What one place has scored, if one variable holds the labels."""

    right: Checksum = field(default_factory=Checksum)
    wrong: Skipped = field(default_factory=list)
    before: tuple[Checksum, int] = (Checksum(), 0)  # the two, before the latest query


class CleanScores:
    """A place is an attack's gate if the samples that it found correct are the attacked ones."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[int]] = {}
        self._latest: tuple[object, Tensor | None] = None, None
        self._sorted: dict[tuple[Hashable, Hashable], _Sorted] = {}

    def add(self, query: Query, clean: Tensor, scores: Tensor, options: Sequence[Labels]) -> None:
        own, (earlier, total) = marks(clean), self._latest
        self._add((query.place, *map(id, query.network.parts)), own, clean, scores, options)
        # The members of an ensemble score the same points from one line.
        is_member = (
            earlier == (query.place, own) and total is not None and total.shape == scores.shape
        )
        total = total + scores if total is not None and is_member else scores.clone()
        self._latest = (query.place, own), total
        if is_member:
            self._add(query.place, own, clean, total, options)

    def _add(
        self,
        place: Hashable,
        own: list[int],
        clean: Tensor,
        scores: Tensor,
        options: Sequence[Labels],
    ) -> None:
        seen = self._seen.setdefault(place, set())
        if not (new := [row for row, mark in enumerate(own) if mark not in seen]):
            return
        seen.update(own)
        rows = torch.tensor(new, device=clean.device)
        clean, predicted = clean[rows], Goal.predicted(scores)[rows]
        for slot, labels in {
            each.slot: each.values[rows] for each in options if each.values.ndim == 1
        }.items():
            known, right = self._sorted.setdefault((place, slot), _Sorted()), labels == predicted
            if len(known.wrong) > _TRIAL and known.right.count < _LEAST_ACCURACY * len(known.wrong):
                continue
            known.before = known.right, len(known.wrong)
            known.right = known.right.plus(clean[right], labels[right])
            known.wrong += zip(digests(clean[~right]), labels[~right].tolist(), strict=True)

    def skipped_by(self, attacked: Checksum) -> Skipped:
        """The latest batch may be one that the attack has yet to start on."""
        known = list(self._sorted.values())
        found = [each.wrong for each in known if each.right.is_of(attacked)]
        found += [
            it.wrong[: it.before[1]] for it in known if it.before[0].is_of(attacked) and not found
        ]
        return max(found, key=len, default=[])
