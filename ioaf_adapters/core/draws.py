"""Decides how many passes an accuracy on a random model needs, and how well they tell it.

A *draw* is the randomness of one pass. Where each row has noise of its own, the rows' errors cancel
and a few passes are enough. Where all rows share a draw, as when the model picks one of two
networks for each call, a whole pass is one observation, and it may take thousands. So we judge by
the spread of whole passes, and go on until the accuracy's standard error is about one point.

Variances here are those of a *number* of samples, and not of a share. The variances of an
evaluation's calls therefore add up, and `reporting/chance.py` turns their sum into the error.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..reporting import Thresholds
from ..reporting.overstatement import CLEAR_GAIN
from .isolation import current_isolation, repeated_draws
from .model import Model
from .sample_identity import sample_ids
from .tensors import on_host

_STANDARD_ERROR = 0.01  # We want each accuracy to be known this well.
_GROWTH = 0.25  # Each further round has this share of the passes so far.
# Rows share their draws if their squared correlation is so many times what chance gives.
_SHARED_CORRELATION = 2
# By the rule of three, an event that we have not seen may have been due so many times.
_UNSEEN_PASSES = 3
# So many further passes, each on a few rows, look for a rare draw. One that comes up in 5% of the
# passes is then missed once in 1,000 times.
_RARE_DRAW_PASSES = 128
_RARE_DRAW_ROWS = 2
_RARE_DRAW_CHANGE = 0.01  # Scores that change by this share of their size are no rounding error.


@dataclass(frozen=True)
class DrawPlan:
    """Asks for `least` to `most` passes, until a mean count has at most this `variance`."""

    least: int
    most: int
    variance: float

    @classmethod
    def for_samples(cls, samples: int, thresholds: Thresholds, earlier: int = 0) -> "DrawPlan":
        """Return the plan for so many samples, in an evaluation that has `earlier` ones already.

        Any call may be the last, so each leaves the accuracy well known. Later calls weigh less in
        it, and so need ever fewer passes.
        """
        variance = _allowed_variance(earlier + samples) - _allowed_variance(earlier)
        least = thresholds.fresh_draws
        return cls(least, max(least, thresholds.most_draws), variance)


def _allowed_variance(samples: int) -> float:
    """Below 100 samples, one sample is more than a point. The error may then be larger too."""
    error = _STANDARD_ERROR * samples
    return max(error, error**2)


@dataclass(frozen=True)
class Passes:
    """Holds how n points have fared in some passes. Both arrays have shape (passes, n).

    `survives` flags the points that counted for the accuracy, and `ranks` has their margins. The
    model got at most `batch_size` points at once.
    """

    survives: np.ndarray
    ranks: np.ndarray
    batch_size: int

    def __len__(self) -> int:
        return len(self.survives)

    def followed_by(self, later: "Passes") -> "Passes":
        survives = np.concatenate([self.survives, later.survives])
        return Passes(survives, np.concatenate([self.ranks, later.ranks]), later.batch_size)

    @cached_property
    def shares(self) -> np.ndarray:
        """This is the share of the passes that each point survived, shape (n,)."""
        shares: np.ndarray = self.survives.mean(0, dtype=np.float64).astype(np.float32)
        return shares

    @cached_property
    def counts(self) -> np.ndarray:
        """This is the number of points that survived each pass, shape (passes,)."""
        counts: np.ndarray = self.survives.sum(1)
        return counts

    @cached_property
    def is_shared(self) -> bool:
        """This is true unless the points' margins evidently vary independently of one another."""
        ranks = self.ranks[: Thresholds.fresh_draws].astype(np.float64)
        ranks = ranks[:, np.isfinite(ranks).all(0)]
        ranks = ranks[:, np.ptp(ranks, axis=0) > 0]
        passes, rows = ranks.shape
        if rows < 2:
            return True
        centred = ranks - ranks.mean(0)
        unit = centred / np.linalg.norm(centred, axis=0)
        # The squares of this small matrix have the same sum as those of all the rows' correlations.
        sum_of_squares = np.square(unit @ unit.T).sum()
        mean_square = (sum_of_squares - rows) / (rows * (rows - 1))
        return bool(mean_square > _SHARED_CORRELATION / (passes - 1))

    @property
    def pass_variance(self) -> float:
        """This is the variance of one pass's count, as far as these passes show it."""
        return float(self.counts.var(ddof=1))

    @property
    def variance(self) -> float:
        """This is the variance of the mean count.

        A shared draw may be too rare to have come up yet. We allow for a few further passes, in
        which a whole batch goes as far from its mean as it can.
        """
        unseen = 0.0
        if self.is_shared:
            accuracy = float(self.shares.mean())
            batch = min(self.batch_size, len(self.shares))
            unseen = _UNSEEN_PASSES * (max(accuracy, 1 - accuracy) * batch) ** 2
        return (self.pass_variance + unseen / len(self)) / len(self)

    @property
    def largest_loss(self) -> float:
        """This is the most samples that one unlucky draw was seen to cost, and at least 1."""
        if not self.is_shared:
            return 1.0
        return max(1.0, float(self.counts.mean() - self.counts.min()))


Draw = Callable[[int], Passes]
"""Such a function makes so many passes over some points."""


def on_same_draws(draws: Sequence[Draw], passes: int) -> list[Passes]:
    """Make so many passes with each function, all on the same random numbers.

    Most of the noise then cancels from their differences.
    """
    results = []
    for draw in draws[:-1]:
        with repeated_draws():
            results.append(draw(passes))
    return [*results, draws[-1](passes)]


def until(is_enough: Callable[..., bool], draws: Sequence[Draw], plan: DrawPlan) -> list[Passes]:
    """Make passes `on_same_draws` until `is_enough` holds of the results, or the plan ends."""
    results = on_same_draws(draws, plan.least)
    while len(results[0]) < plan.most and not is_enough(*results):
        done = len(results[0])
        further = on_same_draws(draws, min(math.ceil(_GROWTH * done), plan.most - done))
        results = list(map(Passes.followed_by, results, further))
    return results


def until_known(draws: Sequence[Draw], plan: DrawPlan) -> list[Passes]:
    """Make passes until each accuracy is known, and each sample's gain over the first function."""

    def is_known(first: Passes, *others: Passes) -> bool:
        if any(passes.variance > plan.variance for passes in (first, *others)):
            return False
        return all(_are_gains_known(first, other) for other in others)

    return until(is_known, draws, plan)


def gains_in(old: Passes, new: Passes) -> np.ndarray:
    """Return 1 where only the new point was a success, and -1 where only the old one was."""
    return old.survives.astype(np.int8) - new.survives.astype(np.int8)


def _are_gains_known(old: Passes, new: Passes) -> bool:
    """Return whether chance will seldom give a sample a clear gain, which would count as proof.

    That takes further passes only where each of two points wins on some draws, and at most 64.
    """
    variances = gains_in(old, new).var(0) / len(old)
    return bool(variances.max() <= (CLEAR_GAIN / 2) ** 2)


def draws_for_scoring(points: Tensor) -> AbstractContextManager[None]:
    """Return a block whose draws depend on these points, as well as on our own seed.

    An attack's results follow the program's seed, and differ from shard to shard. So the errors of
    two runs are independent, while a repeatable program gets a repeatable report.
    """
    digest = "".join(sample_ids(points))
    return current_isolation().other_draws(zlib.crc32(digest.encode()))


def is_ever_random(model: Model, clean: Tensor, *, may_reject: bool) -> bool:
    """Return whether the same inputs get different scores, if only on a rare draw.

    A model that `may_reject` is random if it draws at all. Its detector may decide alike on all
    draws at the clean inputs, and not at the points of an attack.
    """
    isolation = current_isolation()
    positions = isolation.positions()
    if model.is_random(clean):
        return True
    if isolation.positions() == positions:
        return False
    if may_reject:
        return True
    points = clean[:_RARE_DRAW_ROWS]
    first = model.scores(points)
    noise = _RARE_DRAW_CHANGE * float(np.abs(on_host(first.float().nan_to_num(0, 0, 0))).max())
    passes = (model.scores(points) for _ in range(_RARE_DRAW_PASSES))
    return not all(
        torch.allclose(scores, first, rtol=0, atol=noise, equal_nan=True) for scores in passes
    )
