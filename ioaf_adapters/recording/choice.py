"""The best point (M3): the choice between the library's result and the path's best."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import RESULT_TOLERANCE, Model, Region, beside, finite_rows, on_host, per_row
from ..core.best_points import BestPoints, closeness, is_clearly_better
from ..core.model import MOST_NOISE
from ..core.precision import largest_score
from ..core.tensors import changed_rows, lower_median
from .outcome import Fix, Outcome
from .recording import Recording

RowTest = Callable[[Tensor, Tensor], Tensor]  # from the clean inputs and the result to flags, (n,)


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
        spurious: RowTest | None,
        probes: bool = False,
        is_stale: bool = False,
    ) -> None:
        threat, returned = recording.call.threat, recording.returned
        self._recording, self._goal, self._model = (
            recording,
            recording.goal,
            recording.call.model.under(threat),
        )
        self._judge, self._clean = target or self._model, threat.clean
        self._minimal, self._probes, self._is_stale = threat.minimal, probes, is_stale
        if returned.shape != self._clean.shape:
            got, wanted = tuple(returned.shape), tuple(self._clean.shape)
            raise ValueError(f"the attack returned shape {got} for inputs of shape {wanted}")
        self._returned = returned = returned.to(self._clean)
        self._region = region = Region(threat, RESULT_TOLERANCE)
        self._clean_valid = on_host(region.in_box(self._clean))
        self._distance = region.distance(returned)
        self._returned_valid = inside = on_host(region.contains(returned, distance=self._distance))
        self._is_feasible = bool((self._clean_valid & inside).all())
        self._finite = inside if self._is_feasible else on_host(finite_rows(returned))
        if spurious:
            self._returned_valid = inside & ~on_host(spurious(self._clean, returned))

    def on_one_pass(self) -> Outcome:
        """For a deterministic model, whose scores on the path are still true."""
        goal = self._goal
        clean_scores, scores = self._judge.scores(self._clean), self._judge.scores(self._returned)
        clean_rank, rank = ranks = on_host(goal.rank(torch.stack([clean_scores, scores])))
        unscored = 0
        if not (self._is_feasible and np.isfinite(ranks).all()):
            rank, unscored = self._with_errors(rank, clean_rank)
        attacked = self._attacked_scores(self._returned, scores)
        own = np.where(self._returned_valid, self._by_distance(rank), np.inf)
        path, path_rank = self._path(own, rank, clean_scores)
        # A tie goes to the library's result, unless that is the clean input and no success.
        if (ties := (path_rank == own) & (rank >= 0) & (own < np.inf)).any():
            own[ties & ~on_host(changed_rows(self._returned, self._clean))] = np.inf
        best = BestPoints(self._returned, beside(own, scores), goal.class_of(attacked))
        lowest = np.minimum(own, path_rank)
        if (path_rank < own).any():
            self._offer(best, replace(path, rank=beside(path_rank, scores)))
        if ((offered := self._clean_offer(clean_rank, lowest)) < lowest).any():
            predicted = goal.class_of(self._attacked_scores(self._clean, clean_scores))
            self._offer(best, BestPoints(self._clean, beside(offered, scores), predicted))
            lowest = np.minimum(lowest, offered)
        as_returned, unseen = (rank < 0).astype(np.float32), ~self._recording.seen & (rank >= 0)
        fooled = as_returned if attacked is scores else self._fooled(attacked, scores.shape[1])
        return self._outcome(
            best.points,
            best.predicted,
            correct=on_host(goal.is_correct(clean_scores)).astype(np.float32),
            broken_as_returned=as_returned,
            broken_at_best=(np.where(lowest < np.inf, lowest, rank) < 0).astype(np.float32),
            fools_attacked_model=fooled,
            margin=np.full_like(lowest, np.nan) if self._minimal else lowest,
            clean_margin=clean_rank,
            returned_margin=rank,
            borderline=self._within_noise(unseen, clean_rank, clean_scores, clean_scores),
            returned_scores=attacked,
            unscored=unscored,
        )

    def _offer(self, best: BestPoints, other: BestPoints) -> None:
        if best.points is self._returned:  # which the program owns
            best.points = best.points.clone()
        best.offer(other)

    def _with_errors(self, rank: np.ndarray, clean_rank: np.ndarray) -> tuple[np.ndarray, int]:
        """A point of NaN is no success. A real one that gets such scores is the model's error."""
        failed = np.isinf(rank) & self._finite
        unscored = failed | (np.isinf(clean_rank) & on_host(finite_rows(self._clean)))
        rank = np.where(failed, -np.finfo(rank.dtype).tiny, rank)
        return np.where(self._finite, rank, np.inf), int(unscored.sum())

    def _path(
        self, own: np.ndarray, rank: np.ndarray, clean_scores: Tensor
    ) -> tuple[BestPoints, np.ndarray]:
        """Its best points and their ranks, less successes that another batch or state would undo.

        `rank` is the margin of the returned points, and `own` how they compete.
        """
        path, judge = self._recording.best, self._judge
        path_rank = on_host(path.rank)
        if self._probes and judge.noise is None:
            judge.measure_noise(self._clean, clean_scores)
        if self._minimal:
            # A search for the boundary may end on a jump, which another batch size moves.
            if not (path_rank < np.where(self._returned_valid, own, 0)).any():
                return path, path_rank
            scores = judge.scores(path.points)
            margin, claimed = on_host(self._goal.rank(scores)), path_rank < 0
            path_rank = np.where(margin < 0, path_rank, np.inf)
        else:
            if self._is_stale:
                path = replace(BestPoints.verified(judge, self._goal, path.points), share=None)
                path_rank = np.where(path_rank < np.inf, on_host(path.rank), np.inf)
            scores, margin, claimed = clean_scores, path_rank, (path_rank < 0) & (rank >= 0)
        fragile = self._within_noise(claimed, margin, scores, clean_scores)
        return path, np.where(fragile, np.inf, path_rank)

    def _within_noise(
        self, rows: np.ndarray, margin: np.ndarray, scores: Tensor, clean_scores: Tensor
    ) -> np.ndarray:
        """Those of the flagged rows whose margin may have another sign in another batch."""
        if not rows.any():
            return rows
        judge, size, largest = self._judge, np.abs(margin), on_host(largest_score(scores))
        is_unknown = judge.noise is None and self._recording.is_uneven
        if is_unknown and (rows & (size <= MOST_NOISE * largest)).any():
            judge.measure_noise(self._clean, clean_scores)
        return np.logical_and(rows, size < (judge.noise or 0) * largest)

    def _clean_offer(self, rank: np.ndarray, best: np.ndarray) -> np.ndarray:
        """The clean input's rank, where it is misclassified already or nothing else is feasible."""
        wanted = ((rank < 0) | (best == np.inf)) & self._clean_valid
        if self._minimal:
            rank = np.where(rank >= 0, rank, closeness(np.zeros_like(rank)))
        return np.where(wanted, rank, np.inf)

    def _by_distance(self, rank: np.ndarray) -> np.ndarray:
        if not self._minimal:
            return rank
        if self._recording.call.keeps_successes:
            return np.where(rank >= 0, rank, np.finfo(rank.dtype).min)
        return np.where(rank >= 0, rank, on_host(closeness(self._distance)))

    def on_fresh_draws(self, draws: int) -> Outcome:
        """For a random model: choose on `draws` passes, and report on as many others."""
        goal, points = self._goal, self._choose(draws)
        changed = on_host(changed_rows(points, self._returned))
        best = returned = BestPoints.verified(self._judge, goal, self._returned, draws)
        if changed.any():
            best = BestPoints.verified(self._judge, goal, points, draws)
        clean_scores = [self._judge.scores(self._clean) for _ in range(draws)]
        drawn = on_host(returned.rank)
        rank, unscored = self._with_errors(drawn, on_host(goal.rank(clean_scores[0])))
        share = np.where(drawn == rank, 1 - on_host(returned.robust), 1)
        fooled = as_returned = share * self._finite
        if self._judge is not self._model:
            width = clean_scores[0].shape[1]
            passes = (self._model.scores(self._returned) for _ in range(draws))
            fooled = np.mean([self._fooled(scores, width) for scores in passes], 0)
        correct = torch.stack([goal.is_correct(each) for each in clean_scores]).float().mean(0)
        return self._outcome(
            points,
            goal.class_of(self._model.scores(points)),
            correct=on_host(correct),
            broken_as_returned=as_returned,
            broken_at_best=np.where(changed, 1 - on_host(best.robust), as_returned),
            fools_attacked_model=fooled,
            margin=on_host(best.rank),
            clean_margin=np.full_like(rank, math.nan),
            returned_margin=rank,
            borderline=np.zeros_like(changed),
            returned_scores=self._model.scores(self._returned),
            unscored=unscored,
        )

    def _choose(self, draws: int) -> Tensor:
        """Leave the library's point only for one whose margin is lower beyond the noise."""

        def ranks_of(points: Tensor) -> Tensor:
            return torch.stack([self._goal.rank(self._judge.scores(points)) for _ in range(draws)])

        points, ranks = self._returned, ranks_of(self._returned)
        valid, clean_valid = beside(self._returned_valid, ranks), beside(self._clean_valid, ranks)
        for other in (self._recording.last, self._recording.best.points):
            other_ranks = ranks_of(other)
            better = is_clearly_better(other_ranks, than=ranks)
            if self._minimal:  # a lower margin is worth no greater distance, but a success is
                better &= (lower_median(ranks, 0) >= 0) & (lower_median(other_ranks, 0) < 0)
            switch = clean_valid & (better | ~valid)
            points = torch.where(per_row(switch, points), other, points)
            ranks, valid = torch.where(switch, other_ranks, ranks), valid | switch
        return points

    def _attacked_scores(self, points: Tensor, judged: Tensor) -> Tensor:
        return judged if self._judge is self._model else self._model.scores(points)

    def _fooled(self, scores: Tensor, judge_width: int) -> np.ndarray:
        """A surrogate with fewer outputs than its target has no reject class."""
        goal = self._goal if scores.shape[1] == judge_width else replace(self._goal, reject=None)
        fooled: np.ndarray = on_host(goal.is_adversarial(scores)) & self._finite
        return fooled.astype(np.float32)

    def _outcome(self, points: Tensor, predicted: Tensor, **found: Any) -> Outcome:
        if points is self._returned:  # the program owns that tensor, and may overwrite it
            points, distance = points.clone(), self._distance
            changed = torch.zeros_like(predicted, dtype=torch.bool)
        else:
            changed, distance = changed_rows(points, self._returned), self._region.distance(points)
        fix = Fix(points, changed, predicted, self._goal.met_by(predicted))
        if self._goal.has_tags:
            scored = {"clean": self._clean, "reported": self._returned, "best_point": points}
            agreeing = (self._goal.agreeing_tags(self._judge.scores(it)) for it in scored.values())
            found["tags"] = dict(zip(scored, map(on_host, agreeing), strict=True))
        return Outcome(fix=fix, distance=on_host(distance), is_feasible=self._is_feasible, **found)
