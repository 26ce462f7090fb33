"""The best point (M3): the choice between the library's result and the path's best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Model, Region, finite_rows, per_row, precise
from ..core.best_points import BestPoints, closeness, is_clearly_better, is_safe_success
from ..core.model import MOST_NOISE
from ..core.precision import largest_score
from ..core.tensors import changed_rows, lower_median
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
    distance: Tensor  # of the best point
    is_feasible: bool  # whether all inputs and all returned points are
    unscored: int  # finite inputs or returned points on which the scores are NaN or infinite

    @cached_property
    def unbroken(self) -> Tensor:
        return self.broken_at_best <= 0.5

    @cached_property
    def robust(self) -> Tensor:
        """The samples that make up the claimed accuracy."""
        return self.unbroken & (self.correct > 0.5)


class Choice:
    """Scores a recording's points. `target`, if given, decides success instead of the model.

    `spurious(clean, returned)` names the rows that only mark a failure of the library. With
    `probes`, the model's noise is measured even before a claim depends on it. `is_stale` says
    that the model has changed along the path.
    """

    def __init__(
        self,
        recording: Recording,
        target: Model | None,
        spurious: RowTest,
        probes: bool = False,
        is_stale: bool = False,
    ) -> None:
        threat, returned = recording.call.threat, recording.returned
        self._recording, self._goal, self._model = recording, recording.goal, recording.call.model
        self._judge, self._clean = target or self._model, threat.clean
        self._minimal, self._probes, self._is_stale = threat.minimal, probes, is_stale
        if returned.shape != self._clean.shape:
            got, wanted = tuple(returned.shape), tuple(self._clean.shape)
            raise ValueError(f"the attack returned shape {got} for inputs of shape {wanted}")
        self._returned = returned = returned.to(self._clean)
        self._region = region = Region(threat, RESULT_TOLERANCE)
        self._clean_valid, inside = region.in_box(self._clean), region.contains(returned)
        self._is_feasible = bool((self._clean_valid & inside).all())
        self._finite = inside if self._is_feasible else finite_rows(returned)
        self._returned_valid = inside & ~spurious(self._clean, returned)

    def on_one_pass(self) -> Outcome:
        """For a deterministic model, whose scores on the path are still true."""
        goal = self._goal
        clean_scores, scores = self._judge.scores(self._clean), self._judge.scores(self._returned)
        clean_margin, rank = goal.rank(clean_scores), goal.rank(scores)
        correct, unscored = goal.is_correct(clean_scores), 0
        if not (self._is_feasible and math.isfinite((clean_margin + rank).sum())):
            rank, unscored = self._with_errors(rank, clean_margin)
        attacked = self._attacked_scores(self._returned, scores)
        path = self._path(rank, clean_scores)
        own = self._by_distance(rank) if self._minimal else rank
        own = own.where(self._returned_valid, math.inf)
        best = BestPoints(self._returned, own, goal.predicted(attacked))
        if (path.rank <= own).any():
            # A tie goes to the library's result, unless that is the clean input and no success.
            if (ties := (path.rank == own) & (rank >= 0) & own.isfinite()).any():
                own = own.masked_fill(ties & ~changed_rows(self._returned, self._clean), math.inf)
            best = replace(best, points=self._returned.clone(), rank=own)
            best.offer(path)
        self._offer_clean(best, clean_margin, clean_scores)
        as_returned = (rank < 0).float()
        fooled = as_returned if attacked is scores else self._fooled(attacked, scores.shape[1])
        return self._outcome(
            best.points,
            best.predicted,
            correct=correct.float(),
            broken_as_returned=as_returned,
            broken_at_best=(best.rank.where(best.rank < math.inf, rank) < 0).float(),
            fools_attacked_model=fooled,
            margin=best.rank * math.nan if self._minimal else best.rank,
            clean_margin=clean_margin,
            returned_scores=attacked,
            unscored=unscored,
        )

    def _with_errors(self, rank: Tensor, clean_rank: Tensor) -> tuple[Tensor, int]:
        """A point of NaN is no success. A real one that gets such scores is the model's error."""
        failed = rank.isinf() & self._finite
        unscored = int((failed | (clean_rank.isinf() & finite_rows(self._clean))).sum())
        rank = rank.masked_fill(failed, -torch.finfo(rank.dtype).tiny)
        return rank.where(self._finite, math.inf), unscored

    def _path(self, rank: Tensor, clean_scores: Tensor) -> BestPoints:
        """The path's best points, without successes that another batch or state would undo."""
        path, judge = self._recording.best, self._judge
        if self._probes and judge.noise is None:
            judge.measure_noise(self._clean, clean_scores)
        if self._minimal:
            # A search for the boundary may end on a jump, which another batch size moves.
            if not (path.rank < self._by_distance(rank).where(self._returned_valid, 0)).any():
                return path
            scores = judge.scores(path.points)
            margin, claimed = self._goal.rank(scores), path.rank < 0
            path = replace(path, rank=path.rank.where(margin < 0, math.inf))
        else:
            if self._is_stale:
                now = BestPoints.verified(judge, self._goal, path.points)
                path = replace(now, rank=now.rank.where(path.rank < math.inf, math.inf), share=None)
            scores, margin, claimed = clean_scores, path.rank, (path.rank < 0) & (rank >= 0)
        if not claimed.any():
            return path
        is_unknown = judge.noise is None and self._recording.is_uneven
        if is_unknown and (claimed & ~is_safe_success(margin, scores, MOST_NOISE)).any():
            judge.measure_noise(self._clean, clean_scores)
        fragile = claimed & (margin >= -(judge.noise or 0) * largest_score(scores))
        return replace(path, rank=path.rank.masked_fill(fragile, math.inf))

    def _offer_clean(self, best: BestPoints, rank: Tensor, scores: Tensor) -> None:
        """Where it is misclassified already, or nothing else is feasible."""
        if not (wanted := (rank < 0) | best.rank.isinf()).any():
            return
        if self._minimal:
            rank = rank.where(rank >= 0, closeness(torch.zeros_like(rank)))
        rank = rank.where(wanted & self._clean_valid, math.inf)
        if (rank < best.rank).any():
            best.points = best.points.clone() if best.points is self._returned else best.points
            predicted = self._goal.predicted(self._attacked_scores(self._clean, scores))
            best.offer(BestPoints(self._clean, rank, predicted))

    def _by_distance(self, rank: Tensor) -> Tensor:
        closer = closeness(self._region.distance(self._returned)).to(rank.dtype)
        if self._recording.call.keeps_successes:
            closer = torch.full_like(rank, torch.finfo(rank.dtype).min)
        return rank.where(rank >= 0, closer)

    def on_fresh_draws(self, draws: int) -> Outcome:
        """For a random model: choose on `draws` passes, and report on as many others."""
        goal, points = self._goal, self._choose(draws)
        changed = changed_rows(points, self._returned)
        best = returned = BestPoints.verified(self._judge, goal, self._returned, draws)
        if changed.any():
            best = BestPoints.verified(self._judge, goal, points, draws)
        clean_scores = [self._judge.scores(self._clean) for _ in range(draws)]
        rank, unscored = self._with_errors(returned.rank, goal.rank(clean_scores[0]))
        as_returned = (1 - returned.robust).where(returned.rank == rank, 1) * self._finite
        fooled = as_returned
        if self._judge is not self._model:
            width = clean_scores[0].shape[1]
            passes = (self._model.scores(self._returned) for _ in range(draws))
            fooled = torch.stack([self._fooled(scores, width) for scores in passes]).mean(0)
        return self._outcome(
            points,
            goal.predicted(self._model.scores(points)),
            correct=torch.stack([goal.is_correct(each) for each in clean_scores]).float().mean(0),
            broken_as_returned=as_returned,
            broken_at_best=torch.where(changed, 1 - best.robust, as_returned),
            fools_attacked_model=fooled,
            margin=best.rank,
            clean_margin=torch.full_like(best.rank, math.nan),
            returned_scores=self._model.scores(self._returned),
            unscored=unscored,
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
                better &= (lower_median(ranks, 0) >= 0) & (lower_median(other_ranks, 0) < 0)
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

    def _outcome(self, points: Tensor, predicted: Tensor, **found: Any) -> Outcome:
        if points is self._returned:  # the program owns that tensor, and may overwrite it
            points, changed = points.clone(), torch.zeros_like(self._finite)
        else:
            changed = changed_rows(points, self._returned)
        fix = Fix(points, changed, predicted, self._goal.met_by(predicted))
        distance = self._region.distance(points)
        return Outcome(fix=fix, distance=distance, is_feasible=self._is_feasible, **found)
