"""Which point is a sample's best, and when a success is safe to claim."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .goal import Goal
from .model import Model
from .precision import largest_score, rounding
from .tensors import per_row

Numbers = TypeVar("Numbers", Tensor, np.ndarray)

# In rounding errors. Points on the decision boundary change their label with the batch size; with
# this lead, those of the matrix's minimum-norm attacks do not.
_SAFE_LEAD = 16


@dataclass
class BestPoints:
    """One point per sample, shape (n, ...), with its rank and its predicted label, shape (n,).

    A lower rank is better, and a negative one is a success. Points that were `verified` also have
    the `share` of passes on which they are no success, which counts before the rank.
    """

    points: Tensor
    rank: Tensor
    predicted: Tensor
    share: Tensor | None = None

    @classmethod
    def none(cls, clean: Tensor) -> "BestPoints":
        rank = torch.full(clean.shape[:1], math.inf, device=clean.device)
        return cls(clean.clone(), rank, torch.zeros_like(rank, dtype=torch.long))

    @classmethod
    def verified(cls, model: Model, goal: Goal, points: Tensor, draws: int = 1) -> "BestPoints":
        """The points as the model scores them on `draws` fresh passes."""
        passes = [model.scores(points) for _ in range(draws)]
        ranks = torch.stack([goal.rank(scores) for scores in passes])
        return cls(points, ranks.mean(0), goal.class_of(passes[0]), (ranks >= 0).float().mean(0))

    @property
    def robust(self) -> Tensor:
        """1 where the point is no success, 0 where it is, or a share of passes; shape (n,)."""
        return (self.rank >= 0).float() if self.share is None else self.share

    def to(self, device: torch.device) -> "BestPoints":
        return replace(self, **{k: it.to(device) for k, it in vars(self).items() if it is not None})

    def select(self, rows: Tensor) -> "BestPoints":
        parts = {k: it[rows.to(it.device)] for k, it in vars(self).items() if it is not None}
        return replace(self, **parts)

    def offer(
        self, other: "BestPoints", samples: Tensor | None = None, ties: bool = False
    ) -> Tensor:
        """Copy in the better rows of `other`, which are for `samples` or all. Returns which.

        With `ties`, so are those of the same rank: behind hard labels, all failures have one.
        """
        if samples is None and other.share is None:  # at every step, so no value goes to the host
            better, points = other.rank < self.rank, other.points.to(self.points.dtype)
            torch.where(per_row(better, points), points, self.points, out=self.points)
            self.rank = torch.where(better, other.rank, self.rank)
            self.predicted = torch.where(better, other.predicted, self.predicted)
            return better
        device = self.rank.device
        samples = torch.arange(len(self.rank), device=device) if samples is None else samples
        samples = samples.to(device)
        better = other.rank < self.rank[samples]
        if ties:
            better |= (other.rank == self.rank[samples]) & other.rank.isfinite()
        if other.share is not None:
            known = self.robust[samples]
            better = (other.share < known) | ((other.share == known) & better)
        self.put(samples[better], other, better)
        return better

    def put(self, samples: Tensor, other: "BestPoints", rows: Tensor | slice = slice(None)) -> None:
        """Overwrite these samples with those rows of `other`."""
        if other.share is not None:
            self.share = self.robust.index_put((samples,), other.share[rows])
        self.rank = self.rank.to(torch.promote_types(self.rank.dtype, other.rank.dtype))
        self.rank[samples] = other.rank[rows].to(self.rank.dtype)
        self.points[samples] = other.points[rows].to(self.points.dtype)
        self.predicted[samples] = other.predicted[rows]


def is_safe_success(rank: Tensor, scores: Tensor, noise: float | None = None) -> Tensor:
    """Whether each success would survive being scored in another batch, shape (n,).

    `noise` is the model's, where it has been measured.
    """
    share = max(rounding(scores.dtype, single=_SAFE_LEAD, half=1), noise or 0)
    return rank < -share * largest_score(scores)


def is_clearly_better(ranks: Tensor, than: Tensor) -> Tensor:
    """From ranks of shape (draws, n): lower by two standard errors, and no rarer a success."""
    gain = than - ranks
    beyond_noise = gain.mean(0) > 2 * gain.std(0) / math.sqrt(len(gain))
    return beyond_noise & ((ranks < 0).sum(0) >= (than < 0).sum(0))


def closeness(distance: Numbers) -> Numbers:
    """The rank of an adversarial point under a minimum-norm attack: negative, as margins are."""
    return -1 / (distance + 1e-30)
