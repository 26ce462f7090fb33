"""Keeps the best point that is known for each sample.

The recorder keeps the best points of the user's attack here, and our own attacks keep theirs.
Points are ordered by their "rank", which is the margin that `Goal.rank` gives: lower is better for
the attacker, and below zero is a success. This module only stores and orders. `Judge` decides
whether a difference is more than rounding or chance.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .tensors import per_row

Numbers = TypeVar("Numbers", Tensor, np.ndarray)


@dataclass
class BestPoints:
    """Holds one point per sample, shape (n, ...), with its rank and predicted label, shape (n,).

    Points that a `Judge` has verified also have the `share` of passes on which they are no success,
    which on a random model may lie between 0 and 1. A lower share counts before a lower rank. The
    fields' names are keys in a repair's stored state, and so cannot change.
    """

    points: Tensor
    rank: Tensor
    predicted: Tensor
    share: Tensor | None = None

    @classmethod
    def none(cls, clean: Tensor) -> "BestPoints":
        """Return the clean inputs with an infinite rank, which any scored point beats."""
        rank = torch.full(clean.shape[:1], math.inf, device=clean.device)
        return cls(clean.clone(), rank, torch.zeros_like(rank, dtype=torch.long))

    @property
    def robust(self) -> Tensor:
        """This is 1 where the point is no success and 0 where it is, or else a share of passes."""
        if self.share is None:
            return (self.rank >= 0).float()
        return self.share

    def to(self, device: torch.device) -> "BestPoints":
        """Return the same points on another device."""
        share = None if self.share is None else self.share.to(device)
        return BestPoints(
            self.points.to(device), self.rank.to(device), self.predicted.to(device), share
        )

    def select(self, rows: Tensor) -> "BestPoints":
        """Return the points of some rows, which are given by their numbers or by a mask."""

        def part(values: Tensor) -> Tensor:
            return values[rows.to(values.device)]

        share = None if self.share is None else part(self.share)
        return BestPoints(part(self.points), part(self.rank), part(self.predicted), share)

    def offer(
        self, other: "BestPoints", samples: Tensor | None = None, *, ties: bool = False
    ) -> Tensor:
        """Copy in the rows of `other` that are better, and return a mask of those rows.

        `other` has a row for each of `samples`, or by default for every sample. With `ties`, a row
        of the same rank is copied too: if a model gives only labels, all failures rank the same.
        """
        if samples is None and other.share is None:
            return self._offer_to_all(other, ties=ties)
        if samples is None:
            samples = torch.arange(len(self.rank), device=self.rank.device)
        samples = samples.to(self.rank.device)
        is_better = _is_lower(other.rank, self.rank[samples], ties=ties)
        if other.share is not None:
            known_share = self.robust[samples]
            is_better = (other.share < known_share) | ((other.share == known_share) & is_better)
        self.put(samples[is_better], other, is_better)
        return is_better

    def _offer_to_all(self, other: "BestPoints", *, ties: bool) -> Tensor:
        """Offer without waiting for the GPU, since this runs at every step of an attack."""
        is_better = _is_lower(other.rank, self.rank, ties=ties)
        points = other.points.to(self.points.dtype)
        torch.where(per_row(is_better, points), points, self.points, out=self.points)
        self.rank = torch.where(is_better, other.rank, self.rank)
        self.predicted = torch.where(is_better, other.predicted, self.predicted)
        return is_better

    def put(self, samples: Tensor, other: "BestPoints", rows: Tensor | slice = slice(None)) -> None:
        """Overwrite these samples with those rows of `other`, whether they are better or not."""
        if other.share is not None:
            self.share = self.robust.index_put((samples,), other.share[rows])
        self.rank = self.rank.to(torch.promote_types(self.rank.dtype, other.rank.dtype))
        self.rank[samples] = other.rank[rows].to(self.rank.dtype)
        self.points[samples] = other.points[rows].to(self.points.dtype)
        self.predicted[samples] = other.predicted[rows]


def _is_lower(rank: Tensor, than: Tensor, *, ties: bool) -> Tensor:
    if ties:
        return (rank < than) | ((rank == than) & rank.isfinite())
    return rank < than


def closeness(distance: Numbers) -> Numbers:
    """Return the rank of a success under a minimum-norm attack: negative, and lower if closer."""
    return -1 / (distance + 1e-30)
