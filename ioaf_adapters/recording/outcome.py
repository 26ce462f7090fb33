"""The best point (M3): the choice between the library's result and the path's best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Model, Region, finite_rows, flat, per_row, precise
from ..core.best_points import BestPoints, closeness, is_clearly_better
from .recording import Recording

RowTest = Callable[[Tensor, Tensor], Tensor]  # from the clean inputs and the result to flags, (n,)


@dataclass(frozen=True)
class Fix:
    """What a patch writes back: `points` where `changed`, and what the library derives, (n,)."""

    points: Tensor
    changed: Tensor
    predicted: Tensor
    success: Tensor


@dataclass(frozen=True)
class Outcome:
    """The first four are 0 or 1, or shares of the draws on a random model; shape (n,)."""

    correct: Tensor
    broken_as_returned: Tensor
    broken_at_best: Tensor
    fools_attacked_model: Tensor
    fix: Fix
    margin: Tensor  # at the best point; NaN for a minimum-norm attack
    clean_margin: Tensor  # NaN on a random model
    returned_scores: Tensor  # the attacked model's, shape (n, classes)

    @property
    def unbroken(self) -> Tensor:
        return self.broken_at_best <= 0.5

    @property
    def robust(self) -> Tensor:
        """The samples that make up the claimed accuracy."""
        return self.unbroken & (self.correct > 0.5)


class Choice:
    """Scores a recording's points. `target`, if given, decides success instead of the model.

    `spurious(clean, returned)` names the rows that only mark a failure of the library.
    """

    def __init__(self, recording: Recording, target: Model | None, spurious: RowTest) -> None:
        threat, returned = recording.call.threat, recording.returned
        self._recording, self._goal, self._model = recording, recording.goal, recording.call.model
        self._judge, self._clean = target or self._model, threat.clean
        self._minimal = threat.minimal
        if returned.shape != self._clean.shape:
            got, wanted = tuple(returned.shape), tuple(self._clean.shape)
            raise ValueError(f"the attack returned shape {got} for inputs of shape {wanted}")
        self._returned = returned.to(self._clean)
        self._finite = finite_rows(self._returned)
        self._region = region = Region(threat, RESULT_TOLERANCE)
        self._returned_valid = region.contains(self._returned) & ~spurious(self._clean, returned)
        self._clean_valid = region.contains(self._clean)

    def on_one_pass(self) -> Outcome:
        """For a deterministic model, whose scores on the path are still true."""
        goal, path = self._goal, self._recording.best
        clean_scores, scores = self._judge.scores(self._clean), self._judge.scores(self._returned)
        clean_rank, rank = goal.rank(clean_scores), goal.rank(scores).where(self._finite, math.inf)
        attacked = self._attacked_scores(self._returned, scores)
        own = rank
        if self._minimal:
            own = self._by_distance(rank)
            if (path.rank < own).any():
                # A search for the boundary may end on a jump, which another batch size moves.
                holds = goal.is_adversarial(self._judge.scores(path.points))
                path = replace(path, rank=path.rank.where(holds, math.inf))
        own = own.where(self._returned_valid, math.inf)
        # A tie goes to the library's result, unless that is the clean input and no success.
        untouched = flat(self._returned == self._clean).all(1) & (rank >= 0)
        own = own.masked_fill(untouched & (path.rank == own) & path.rank.isfinite(), math.inf)
        best = BestPoints(self._returned.clone(), own, goal.predicted(attacked))
        best.offer(path)
        if self._minimal:
            clean_rank = clean_rank.where(clean_rank >= 0, closeness(torch.zeros_like(own)))
        wanted = self._clean_valid & ((clean_rank < 0) | best.rank.isinf())
        if (wanted & (clean_rank < best.rank)).any():
            predicted = goal.predicted(self._attacked_scores(self._clean, clean_scores))
            best.offer(BestPoints(self._clean, clean_rank.where(wanted, math.inf), predicted))
        return Outcome(
            correct=goal.is_correct(clean_scores).float(),
            broken_as_returned=(rank < 0).float(),
            broken_at_best=(best.rank.where(best.rank.isfinite(), rank) < 0).float(),
            fools_attacked_model=self._fooled(attacked, scores.shape[1]),
            fix=self._fix(best.points, best.predicted),
            margin=best.rank * (math.nan if self._minimal else 1),
            clean_margin=goal.rank(clean_scores),
            returned_scores=attacked,
        )

    def _by_distance(self, rank: Tensor) -> Tensor:
        closer = closeness(self._region.distance(self._returned)).to(rank.dtype)
        if self._recording.call.keeps_successes:
            closer = torch.full_like(rank, torch.finfo(rank.dtype).min)
        return rank.where(rank >= 0, closer)

    def on_fresh_draws(self, draws: int) -> Outcome:
        """For a random model: choose on `draws` passes, and report on as many others."""
        goal, points = self._goal, self._choose(draws)
        changed = self._changed(points)
        best = returned = BestPoints.verified(self._judge, goal, self._returned, draws)
        if changed.any():
            best = BestPoints.verified(self._judge, goal, points, draws)
        fooled = as_returned = (1 - returned.robust) * self._finite
        clean_scores = [self._judge.scores(self._clean) for _ in range(draws)]
        if self._judge is not self._model:
            width = clean_scores[0].shape[1]
            passes = (self._model.scores(self._returned) for _ in range(draws))
            fooled = torch.stack([self._fooled(scores, width) for scores in passes]).mean(0)
        return Outcome(
            correct=torch.stack([goal.is_correct(each) for each in clean_scores]).float().mean(0),
            broken_as_returned=as_returned,
            broken_at_best=torch.where(changed, 1 - best.robust, as_returned),
            fools_attacked_model=fooled,
            fix=self._fix(points, goal.predicted(self._model.scores(points))),
            margin=best.rank,
            clean_margin=torch.full_like(best.rank, math.nan),
            returned_scores=self._model.scores(self._returned),
        )

    def _choose(self, draws: int) -> Tensor:
        """Leave the library's point only for one whose margin is lower beyond the noise."""

        def ranks_of(points: Tensor) -> Tensor:
            return torch.stack([self._goal.rank(self._judge.scores(points)) for _ in range(draws)])

        points, valid, ranks = self._returned, self._returned_valid, ranks_of(self._returned)
        for other in (self._recording.last, self._recording.best.points):
            other_ranks = ranks_of(other)
            better = is_clearly_better(other_ranks, than=ranks)
            if self._minimal:  # a lower margin is worth no greater distance, but a success is
                better &= (ranks.median(0).values >= 0) & (other_ranks.median(0).values < 0)
            switch = self._clean_valid & (better | ~valid)
            points = torch.where(per_row(switch, points), other, points)
            ranks, valid = torch.where(switch, other_ranks, ranks), valid | switch
        return points

    def _attacked_scores(self, points: Tensor, judged: Tensor) -> Tensor:
        return judged if self._judge is self._model else self._model.scores(points)

    def _fooled(self, scores: Tensor, judge_width: int) -> Tensor:
        """A surrogate with fewer outputs than its target has no reject class."""
        goal = self._goal if scores.shape[1] == judge_width else replace(self._goal, reject=None)
        return precise(goal.is_adversarial(scores) & self._finite)

    def _changed(self, points: Tensor) -> Tensor:
        same = (points == self._returned) | (points.isnan() & self._returned.isnan())
        return ~flat(same).all(1)

    def _fix(self, points: Tensor, predicted: Tensor) -> Fix:
        return Fix(points, self._changed(points), predicted, self._goal.met_by(predicted))
