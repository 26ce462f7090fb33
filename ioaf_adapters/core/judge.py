"""Decides whether a success is real, and whether one point is really better than another.

The recorder's choice of best points, the counter-attack, repair, the search and the checks all ask
this module, so that they agree. Two things can make a point look better than it is.

- Rounding. Kernels are chosen by batch size, so a point on the decision boundary may change its
  label in another batch. A success is safe only if its margin is beyond that noise.
- Chance. A random model gives other scores on each pass, which we call a draw. A point's robustness
  is then the share of draws on which it is no success. The draws that chose a point flatter it, so
  the figure that we keep comes from further ones. Two points are compared on the same draws.

A deterministic model is the case of one draw, where each share is 0 or 1. A "rank" is the margin
that `Goal.rank` gives: lower is better for the attacker, and below zero is a success.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..reporting import Thresholds
from ..reporting.chance import BEYOND_CHANCE
from ..reporting.overstatement import CLEAR_GAIN
from .best_points import BestPoints, Numbers
from .draws import Draw, DrawPlan, Passes, gains_in, until
from .goals import Goal, Segmentation
from .isolation import repeated_draws
from .model import MOST_NOISE, Model
from .precision import largest_score, precise, rounding
from .region import Region
from .tensors import beside, lower_median, on_host, per_row
from .threat import Threat

# This lead is in rounding errors. Points on the decision boundary change their label with the batch
# size. With this lead, those of the minimum-norm attacks in the compatibility matrix do not.
_SAFE_LEAD = 16
# A sample that is robust on no more than this share of the draws is not attacked again.
_FULLY_BROKEN = 0.05
# Two shares of 16 draws may differ by this much by chance.
_BY_CHANCE = 0.3
# So many draws decide between two points whose shares are closer than that.
DECIDING_DRAWS = 64
# The size of the counter-attack's gains is measured on at most so many draws.
_MOST_CONFIRMING_DRAWS = 256


@dataclass(frozen=True)
class Judge:
    """Scores points on the model that decides success, and compares them.

    The threat model and the goal are those of n samples. Where a method takes `rows`, it gets one
    point for each of those samples. Without `rows` it gets one for each of the n samples.
    """

    model: Model
    threat: Threat
    goal: Goal
    draws: int = 1

    @staticmethod
    def draws_for(*, is_random: bool) -> int:
        """Return the number of passes on which our own attacks verify a point."""
        return Thresholds.fresh_draws if is_random else 1

    @property
    def is_random(self) -> bool:
        return self.draws > 1

    def model_for(self, rows: Tensor | None = None) -> Model:
        """Return the model as it takes one point for each of these samples."""
        if rows is None or not self.threat.binds_rows:
            return self.model.under(self.threat)
        return self.model.under(self.threat.select(rows))

    def scores(self, points: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the scores of one fresh pass."""
        return self.model_for(rows).scores(points)

    def ranks(self, points: Tensor) -> Tensor:
        """Return each point's rank on each of some fresh draws, shape (draws, n)."""
        return torch.stack([self.goal.rank(self.scores(points)) for _ in range(self.draws)])

    def draw_of(
        self,
        points: Tensor,
        rows: Tensor | None = None,
        test: Callable[[Tensor], Tensor] | None = None,
    ) -> Draw:
        """Return a function that makes passes over these points.

        A point survives a pass if `test(scores)` holds for it, or by default if it is no success.
        """
        model = self.model_for(rows)
        goal = self.goal if rows is None else self.goal.select(rows)

        def draw(passes: int) -> Passes:
            ranks = []
            flags = []
            for _ in range(passes):
                scores = model.scores(points)
                ranks.append(precise(goal.rank(scores)))
                flags.append(test(scores) if test else ranks[-1] >= 0)
            batch_size = model.batch_size or len(points)
            return Passes(on_host(torch.stack(flags)), on_host(torch.stack(ranks)), batch_size)

        return draw

    def share_of_passes(
        self, test: Callable[[Tensor], Tensor], points: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """Return the share of fresh draws on which `test(scores)` holds for each point."""
        flags = [test(self.scores(points, rows)) for _ in range(self.draws)]
        return torch.stack(flags).float().mean(0)

    def pixel_counts(self, points: Tensor) -> np.ndarray:
        """Return `Segmentation.counts` of a point for each image, as means over fresh draws."""
        criterion = self.model.readout.criterion
        references = self.threat.references
        assert isinstance(criterion, Segmentation) and references is not None
        passes = [criterion.counts(self.scores(points), references) for _ in range(self.draws)]
        return np.mean(passes, 0)

    def verify(
        self, points: Tensor, rows: Tensor | None = None, draws: int | None = None
    ) -> BestPoints:
        """Return the points with their mean rank and their robustness on fresh draws."""
        model = self.model_for(rows)
        goal = self.goal if rows is None else self.goal.select(rows)
        passes = [model.scores(points) for _ in range(draws or self.draws)]
        ranks = torch.stack([goal.rank(scores) for scores in passes])
        predicted = goal.class_of(passes[0])
        robust_share = (ranks >= 0).float().mean(0)
        return BestPoints(points, ranks.mean(0), predicted, robust_share)

    def verify_feasible(self, points: Tensor, rows: Tensor, draws: int | None = None) -> BestPoints:
        """Verify an attack's points, after replacing each infeasible one by its clean input."""
        threat = self.threat.select(rows)
        points = threat.rounded(points.detach().to(threat.clean))
        is_feasible = per_row(Region(threat).contains(points), points)
        return self.verify(points.where(is_feasible, threat.clean), rows, draws)

    def keep_better(
        self, best: BestPoints, candidates: BestPoints, rows: Tensor, *, careful: bool = False
    ) -> float:
        """Copy into `best` the verified candidates that beat it, and return how many more break.

        A sample may have several candidates. If `careful`, a random model gets `DECIDING_DRAWS`
        further draws for each old and new point whose shares may differ by chance alone.
        """
        robust_before = float(best.robust.sum())
        if careful and self.is_random:
            is_close = _are_close(candidates.robust, best.robust[rows]).cpu()
            self._keep(best, candidates.select(~is_close), rows[~is_close])
            if is_close.any():
                self._keep_on_more_draws(best, candidates.select(is_close).points, rows[is_close])
        else:
            self._keep(best, candidates, rows)
        return robust_before - float(best.robust.sum())

    def _keep(self, best: BestPoints, candidates: BestPoints, rows: Tensor) -> None:
        winners = _best_of_each_sample(candidates, rows)
        rows = rows[winners]
        is_better = best.offer(candidates.select(winners), rows, ties=True)
        improved = rows.to(candidates.rank.device)[is_better]
        if self.is_random and len(improved):  # The draws that chose a point flatter it.
            best.put(improved, self.verify(best.points[improved], improved))

    def _keep_on_more_draws(self, best: BestPoints, points: Tensor, rows: Tensor) -> None:
        with repeated_draws():
            old = self.verify(best.points[rows], rows, DECIDING_DRAWS)
        new = self.verify(points, rows, DECIDING_DRAWS)
        best.put(rows, old)
        best.offer(new, rows)

    def confirm_gains(self, best: BestPoints, start: Tensor, robust_at_start: Tensor) -> Tensor:
        """Return each sample's robustness, counting only the gains that hold on further passes.

        An attack began at the points `start` and reached `best`. A gain counts if it is clear on
        passes that played no part in finding it. The other samples keep `robust_at_start`.
        """
        robust = robust_at_start.clone()
        rows = is_clear_gain(robust_at_start - best.robust).nonzero()[:, 0]
        if not len(rows):
            return robust
        if self.is_random:  # The start was chosen for its low margin, so it is drawn again.
            gain = beside(self._gains_beyond_chance(start, best.points, rows), robust)
        else:
            padded = self.model.padded(rows)
            scores = self.scores(best.points[padded], padded)[: len(rows)]
            rank = self.goal.select(rows).rank(scores)
            gain = is_safe_success(rank, scores, self.model.noise).to(robust)
        gain = gain.where(is_clear_gain(gain), 0)
        robust[rows] = (robust_at_start[rows] - gain).clamp(min=0)
        return robust

    def _gains_beyond_chance(self, start: Tensor, end: Tensor, rows: Tensor) -> np.ndarray:
        """Return how much less robust these rows are at `end`, or 0 where chance may explain it.

        A gain must pass McNemar's test. One that is large and fails it gets a second, longer trial.
        """
        confirmed = np.zeros(len(rows), np.float32)
        undecided = np.arange(len(rows))
        for least in (self.draws, DECIDING_DRAWS):
            gains = self._gains_by_pass(start, end, rows[beside(undecided, rows)], least)
            mean_gain = gains.mean(0)
            is_sure = gains.sum(0) >= BEYOND_CHANCE * np.sqrt(np.abs(gains).sum(0))
            confirmed[undecided[is_sure]] = mean_gain[is_sure]
            undecided = undecided[is_clear_gain(mean_gain) & ~is_sure]
            if not len(undecided):
                break
        return confirmed

    def _gains_by_pass(self, start: Tensor, end: Tensor, rows: Tensor, least: int) -> np.ndarray:
        """Return `gains_in` so many passes or more, until their sum is known to about a sample."""

        def is_known(old: Passes, new: Passes) -> bool:
            return bool(gains_in(old, new).sum(1).var(ddof=1) / len(old) <= plan.variance)

        plan = DrawPlan.for_samples(len(rows), Thresholds())
        plan = replace(plan, least=least, most=_MOST_CONFIRMING_DRAWS)
        draws = [self.draw_of(points[rows], rows) for points in (start, end)]
        return gains_in(*until(is_known, draws, plan))

    def is_clearly_better(self, ranks: Tensor, than: Tensor) -> Tensor:
        """Compare two points of each sample on a random model, by their `ranks` on the same draws.

        A point is clearly better if its rank is lower by two standard errors, and it is a success
        no less often. Under a minimum-norm attack, a lower margin is worth no greater distance, so
        the point must also be mostly a success where the other is mostly none.
        """
        gain = than - ranks
        is_lower = gain.mean(0) > 2 * gain.std(0) / math.sqrt(len(gain))
        succeeds_as_often = (ranks < 0).sum(0) >= (than < 0).sum(0)
        is_better = is_lower & succeeds_as_often
        if self.threat.minimal:
            is_better &= (lower_median(than, 0) >= 0) & (lower_median(ranks, 0) < 0)
        return is_better

    def is_within_noise(self, margin: np.ndarray, scores: Tensor) -> np.ndarray:
        """Return whether each margin may have another sign in a batch of another size.

        That is so for none until the model's noise has been measured.
        """
        noise = self.model.noise or 0
        return np.abs(margin) < noise * on_host(largest_score(scores))

    def could_be_within_noise(self, margin: np.ndarray, scores: Tensor) -> np.ndarray:
        """Return whether each margin is so small that measuring the model's noise may matter."""
        return np.abs(margin) <= MOST_NOISE * on_host(largest_score(scores))


def is_safe_success(rank: Tensor, scores: Tensor, noise: float | None = None) -> Tensor:
    """Return whether each point is a success that would survive another batch, shape (n,).

    `noise` is the model's, where it has been measured. This makes no query and waits for no device.
    """
    return rank < -safe_share(scores.dtype, noise) * largest_score(scores)


def safe_share(precision: torch.dtype | float, noise: float | None) -> float:
    """Return the least lead of a safe success, as a share of the largest score."""
    return max(rounding(precision, single=_SAFE_LEAD, half=1), noise or 0)


def is_broken(robust: Numbers) -> Numbers:
    """Return whether each point is a success on most draws, given its share of robust ones."""
    return robust < 0.5


def is_worth_attacking(robust: Numbers) -> Numbers:
    """Return whether each sample is still robust on more than a few draws."""
    return robust > _FULLY_BROKEN


def is_clear_gain(gain: Numbers) -> Numbers:
    """Return whether a fall in robustness that was measured on fresh draws may be reported."""
    return gain >= CLEAR_GAIN


def is_gain_beyond_chance(gain: Numbers, *, is_random: bool) -> Numbers:
    """Return whether a fall in robustness is real, when the lower share is the least of several.

    The least of several estimates is too low, so this asks for more than `is_clear_gain` does.
    """
    chance = _BY_CHANCE if is_random else 0.0
    return gain > chance


def _are_close(robust: Tensor, other: Tensor) -> Tensor:
    has_success = robust.minimum(other) < 1
    return ((robust - other).abs() < _BY_CHANCE) & has_success


def _best_of_each_sample(candidates: BestPoints, rows: Tensor) -> Tensor:
    """Return the position of each sample's best candidate: by robustness, and then by rank."""
    order = candidates.rank.argsort(stable=True)
    order = order[candidates.robust[order].argsort(stable=True)].cpu()
    _, first_positions = np.unique(on_host(rows)[order.numpy()], return_index=True)
    return order[first_positions]
