"""Chooses each sample's best point (M3): the attack's result, a point on its path, or the input.

`evaluation/measure.py` makes a `Choice` when an attack has returned, and gets an `Outcome` from it.
Points compete by "rank", which is the margin of `Goal.rank`: lower is better, and below zero is a
success. Under a minimum-norm attack, successes are ranked by their distance instead.

On a deterministic model the ranks that were recorded on the path are still true, so the rules are:

- An infeasible result does not compete.
- A tie goes to the attack's result, unless that is the clean input and no success.
- A success on the path does not count if another batch size or the model's state would undo it.
- The clean input competes where it is misclassified already, or where nothing else is feasible.

On a random model a low rank on the path may be luck. There the attack's result gives way only to a
point that the `Judge` finds clearly better, and all figures come from further draws. There are as
many of those as `core/draws.py` finds necessary.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import (
    RESULT_TOLERANCE,
    BestPoints,
    Goal,
    Judge,
    Model,
    Region,
    Segmentation,
    beside,
    closeness,
    finite_rows,
    on_host,
    per_row,
)
from ..core.draws import DrawPlan, Passes, draws_for_scoring, until_known
from ..core.isolation import repeated_draws
from ..core.tensors import changed_rows
from .outcome import Fix, Outcome, Spread
from .recording import Recording

RowTest = Callable[[Tensor, Tensor], Tensor]
"""Such a test maps the clean inputs and the attack's result to one flag for each sample."""


class Choice:
    """Scores a recording's points, and chooses among them.

    `target`, if given, decides success instead of the attacked model. `spurious(clean, returned)`
    flags the returned rows that only mark a failure of the library. With `probes`, the model's
    noise is measured even before a claim depends on it. `is_stale` says that the model has changed
    along the path. With `keeps_result`, no other point competes with the attack's result: that is
    for a model on which a point's scores depend on the rest of its batch.
    """

    def __init__(
        self,
        recording: Recording,
        target: Model | None,
        spurious: RowTest | None,
        *,
        probes: bool = False,
        is_stale: bool = False,
        keeps_result: bool = False,
    ) -> None:
        threat = recording.call.threat
        self._recording = recording
        self._goal = recording.goal
        self._attacked_model = recording.call.model.under(threat)
        self._has_target = target is not None and target is not self._attacked_model
        if target is None:
            self._judge = Judge(recording.call.model, threat, self._goal)
        else:  # A target takes the points as they are, without the attacked model's further inputs.
            self._judge = Judge(target, threat.for_target(), self._goal)
        self._clean = threat.clean
        self._is_minimum_norm = threat.minimal
        self._probes = probes
        self._is_stale = is_stale
        self._keeps_result = keeps_result

        if recording.returned.shape != self._clean.shape:
            raise ValueError(
                f"the attack returned shape {tuple(recording.returned.shape)} for inputs of shape "
                f"{tuple(self._clean.shape)}"
            )
        returned = recording.returned.to(self._clean)
        self._returned = returned
        self._region = Region(threat, RESULT_TOLERANCE)
        self._is_clean_valid = on_host(self._region.in_box(self._clean))
        self._returned_distance = self._region.distance(returned)
        is_inside = on_host(self._region.contains(returned, distance=self._returned_distance))
        self._all_feasible = bool((self._is_clean_valid & is_inside).all())
        self._is_finite = is_inside if self._all_feasible else on_host(finite_rows(returned))
        self._is_returned_valid = is_inside
        if spurious:
            self._is_returned_valid = is_inside & ~on_host(spurious(self._clean, returned))

    def on_one_pass(self) -> Outcome:
        """Return the outcome on a deterministic model, whose scores on the path are still true."""
        clean_scores = self._judge.scores(self._clean)
        scores = self._judge.scores(self._returned)
        ranks = on_host(self._goal.rank(torch.stack([clean_scores, scores])))
        clean_margin, margin = ranks
        unscored = 0
        if not (self._all_feasible and np.isfinite(ranks).all()):
            margin, unscored = self._with_errors(margin, clean_margin)
        attacked_scores = self._attacked_scores(self._returned, scores)

        returned_rank = np.where(self._is_returned_valid, self._competing_rank(margin), np.inf)
        path, path_rank = self._best_on_path(returned_rank, margin, clean_scores)
        is_tied_failure = (path_rank == returned_rank) & (margin >= 0) & (returned_rank < np.inf)
        if is_tied_failure.any():
            is_unmoved = ~on_host(changed_rows(self._returned, self._clean))
            returned_rank[is_tied_failure & is_unmoved] = np.inf

        predicted = self._goal.class_of(attacked_scores)
        best = BestPoints(self._returned, beside(returned_rank, scores), predicted)
        best_rank = np.minimum(returned_rank, path_rank)
        if (path_rank < returned_rank).any():
            self._offer(best, replace(path, rank=beside(path_rank, scores)))
        clean_rank = self._clean_rank(clean_margin, best_rank)
        if (clean_rank < best_rank).any():
            predicted = self._goal.class_of(self._attacked_scores(self._clean, clean_scores))
            self._offer(best, BestPoints(self._clean, beside(clean_rank, scores), predicted))
            best_rank = np.minimum(best_rank, clean_rank)

        broken_as_returned = (margin < 0).astype(np.float32)
        fooled = broken_as_returned
        if self._has_target:
            fooled = self._fooled(attacked_scores, scores)
        # Where no point at all is feasible, the program keeps the attack's result.
        final_rank = np.where(best_rank < np.inf, best_rank, margin)
        best_margin = np.full_like(best_rank, np.nan) if self._is_minimum_norm else best_rank
        is_unattacked = ~self._recording.seen & (margin >= 0)
        return self._outcome(
            best.points,
            best.predicted,
            correct=on_host(self._goal.is_correct(clean_scores)).astype(np.float32),
            broken_as_returned=broken_as_returned,
            broken_at_best=(final_rank < 0).astype(np.float32),
            fools_attacked_model=fooled,
            margin=best_margin,
            clean_margin=clean_margin,
            returned_margin=margin,
            borderline=self._within_noise(is_unattacked, clean_margin, clean_scores, clean_scores),
            returned_scores=attacked_scores,
            unscored=unscored,
            pixels=self._pixels_on_one_pass(clean_scores, scores, best.points),
        )

    def _pixels_on_one_pass(
        self, clean_scores: Tensor, returned_scores: Tensor, best_points: Tensor
    ) -> dict[str, np.ndarray]:
        criterion = self._judge.model.readout.criterion
        references = self._judge.threat.references
        if not isinstance(criterion, Segmentation) or references is None:
            return {}
        clean = criterion.counts(clean_scores, references)
        reported = criterion.counts(returned_scores, references)
        return self._with_best_pixels(self._judge, clean, reported, best_points)

    def _pixels_on_fresh_draws(self, judge: Judge, best_points: Tensor) -> dict[str, np.ndarray]:
        if not self._goal.is_by_pixel:
            return {}
        clean = judge.pixel_counts(self._clean)
        reported = judge.pixel_counts(self._returned)
        return self._with_best_pixels(judge, clean, reported, best_points)

    def _with_best_pixels(
        self, judge: Judge, clean: np.ndarray, reported: np.ndarray, best_points: Tensor
    ) -> dict[str, np.ndarray]:
        best = reported.copy()
        is_changed = on_host(changed_rows(best_points, self._returned))
        if is_changed.any():
            best[is_changed] = judge.pixel_counts(best_points)[is_changed]
        return {"clean": clean, "reported": reported, "best_point": best}

    def _offer(self, best: BestPoints, other: BestPoints) -> None:
        if best.points is self._returned:  # The program owns that tensor.
            best.points = best.points.clone()
        best.offer(other)

    def _with_errors(self, margin: np.ndarray, clean_margin: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the result's margins, and the number of samples on which the model gave NaN.

        A point that holds NaN is no success. A finite point that gets unusable scores is an error
        of the model, and so it is a success.
        """
        is_model_error = np.isinf(margin) & self._is_finite
        is_error_on_clean = np.isinf(clean_margin) & on_host(finite_rows(self._clean))
        margin = np.where(is_model_error, -np.finfo(margin.dtype).tiny, margin)
        margin = np.where(self._is_finite, margin, np.inf)
        return margin, int((is_model_error | is_error_on_clean).sum())

    def _competing_rank(self, margin: np.ndarray) -> np.ndarray:
        """Return the rank with which the attack's result competes, given its margin."""
        if not self._is_minimum_norm:
            return margin
        if self._recording.call.keeps_successes:
            return np.where(margin >= 0, margin, np.finfo(margin.dtype).min)
        return np.where(margin >= 0, margin, on_host(closeness(self._returned_distance)))

    def _clean_rank(self, clean_margin: np.ndarray, best_rank: np.ndarray) -> np.ndarray:
        """Return the clean input's rank where it competes, and infinity elsewhere."""
        competes = ((clean_margin < 0) | (best_rank == np.inf)) & self._is_clean_valid
        competes &= not self._keeps_result
        rank = clean_margin
        if self._is_minimum_norm:
            rank = np.where(rank >= 0, rank, closeness(np.zeros_like(rank)))
        return np.where(competes, rank, np.inf)

    def _best_on_path(
        self, returned_rank: np.ndarray, returned_margin: np.ndarray, clean_scores: Tensor
    ) -> tuple[BestPoints, np.ndarray]:
        """Return the path's best points and their ranks, which are infinite for unsafe ones."""
        path = self._recording.best
        path_rank = on_host(path.rank)
        if self._keeps_result:
            return path, np.full_like(path_rank, np.inf)
        if self._probes and self._judge.model.noise is None:
            self._judge.model_for().measure_noise(self._clean, clean_scores)
        if self._is_minimum_norm:
            if not (path_rank < np.where(self._is_returned_valid, returned_rank, 0)).any():
                return path, path_rank
            # A search for the boundary may end on a jump, which another batch size moves.
            scores = self._judge.scores(path.points)
            margin = on_host(self._goal.rank(scores))
            is_claimed = path_rank < 0
            path_rank = np.where(margin < 0, path_rank, np.inf)
            is_unsafe = self._within_noise(is_claimed, margin, scores, clean_scores)
        else:
            may_win = (path_rank < returned_rank).any()
            if self._is_stale or (may_win and self._recording.call.has_traced_scores):
                path = replace(self._judge.verify(path.points), share=None)
                path_rank = np.where(path_rank < np.inf, on_host(path.rank), np.inf)
            is_claimed = (path_rank < 0) & (returned_margin >= 0)
            is_unsafe = self._within_noise(is_claimed, path_rank, clean_scores, clean_scores)
        return path, np.where(is_unsafe, np.inf, path_rank)

    def _within_noise(
        self, flagged: np.ndarray, margin: np.ndarray, scores: Tensor, clean_scores: Tensor
    ) -> np.ndarray:
        """Return those of the flagged rows whose margin may have another sign in another batch.

        The noise is measured first if the attack's batches differed from ours, and it may matter.
        """
        if not flagged.any():
            return flagged
        judge = self._judge
        is_noise_unknown = judge.model.noise is None and self._recording.is_uneven
        if is_noise_unknown and (flagged & judge.could_be_within_noise(margin, scores)).any():
            judge.model_for().measure_noise(self._clean, clean_scores)
        return np.logical_and(flagged, judge.is_within_noise(margin, scores))

    def on_fresh_draws(self, plan: DrawPlan) -> Outcome:
        """Return the outcome on a random model: choose on some passes, and report on others."""
        judge = replace(self._judge, draws=plan.least)
        points, trial_ranks = self._choose_on_draws(judge)
        is_changed = on_host(changed_rows(points, self._returned))
        draws = [judge.draw_of(self._returned)]
        if is_changed.any():
            draws.append(judge.draw_of(points))
        with draws_for_scoring(self._returned):
            results = until_known(draws, plan)
            (clean,) = until_known([judge.draw_of(self._clean, test=self._goal.is_correct)], plan)
        returned = results[0]
        best = results[-1]

        mean_margin = returned.ranks.mean(0)
        margin, unscored = self._with_errors(mean_margin, clean.ranks[0])
        broken_share = np.where(mean_margin == margin, 1 - returned.shares, 1)
        broken_as_returned = broken_share * self._is_finite
        fooled = broken_as_returned
        if self._has_target:
            target_scores = judge.scores(self._clean)
            passes = (self._attacked_model.scores(self._returned) for _ in range(plan.least))
            fooled = np.mean([self._fooled(scores, target_scores) for scores in passes], 0)
        return self._outcome(
            points,
            self._goal.class_of(self._attacked_model.scores(points)),
            correct=clean.shares,
            broken_as_returned=broken_as_returned,
            broken_at_best=np.where(is_changed, 1 - best.shares, broken_as_returned),
            fools_attacked_model=fooled,
            margin=best.ranks.mean(0),
            clean_margin=np.full_like(margin, math.nan),
            returned_margin=margin,
            borderline=np.zeros_like(is_changed),
            returned_scores=self._attacked_model.scores(self._returned),
            unscored=unscored,
            spread=_spread_of(clean, returned, best, trial_ranks),
            pixels=self._pixels_on_fresh_draws(judge, points),
        )

    def _choose_on_draws(self, judge: Judge) -> tuple[Tensor, Tensor]:
        """Return the best points, and their ranks on the draws that chose them.

        We leave the attack's result only if it is infeasible, or another is clearly better.
        """
        points = self._returned
        with repeated_draws():
            ranks = judge.ranks(points)
        is_valid = beside(self._is_returned_valid, ranks)
        is_clean_valid = beside(self._is_clean_valid, ranks)
        others = () if self._keeps_result else (self._recording.last, self._recording.best.points)
        for other in others:
            with repeated_draws():
                other_ranks = judge.ranks(other)
            is_better = judge.is_clearly_better(other_ranks, than=ranks)
            switches = is_clean_valid & (is_better | ~is_valid)
            points = torch.where(per_row(switches, points), other, points)
            ranks = torch.where(switches, other_ranks, ranks)
            is_valid = is_valid | switches
        return points, ranks

    def _attacked_scores(self, points: Tensor, judged_scores: Tensor) -> Tensor:
        """Return the attacked model's scores, which take a query only if there is a target."""
        if self._has_target:
            return self._attacked_model.scores(points)
        return judged_scores

    def _fooled(self, attacked_scores: Tensor, target_scores: Tensor) -> np.ndarray:
        """Return 1 where the attack's result fools the attacked model, and 0 elsewhere."""
        goal = self._goal
        if Goal.class_count(attacked_scores) != Goal.class_count(target_scores):
            goal = replace(goal, reject=None)  # Only the target has the reject class.
        is_fooled: np.ndarray = on_host(goal.is_adversarial(attacked_scores)) & self._is_finite
        return is_fooled.astype(np.float32)

    def _outcome(self, points: Tensor, predicted: Tensor, **figures: Any) -> Outcome:
        if points is self._returned:
            points = points.clone()  # The program owns that tensor, and may overwrite it.
            distance = self._returned_distance
            is_changed = torch.zeros_like(predicted, dtype=torch.bool)
        else:
            is_changed = changed_rows(points, self._returned)
            distance = self._region.distance(points)
        return Outcome(
            fix=Fix(points, is_changed, predicted, self._goal.met_by(predicted)),
            tags=self._agreeing_tags(points),
            distance=on_host(distance),
            is_feasible=self._all_feasible,
            **figures,
        )

    def _agreeing_tags(self, best_points: Tensor) -> dict[str, np.ndarray]:
        if not self._goal.has_tags:
            return {}
        scored = {"clean": self._clean, "reported": self._returned, "best_point": best_points}
        return {
            accuracy: on_host(self._goal.agreeing_tags(self._judge.scores(points)))
            for accuracy, points in scored.items()
        }


def _spread_of(clean: Passes, returned: Passes, best: Passes, trial_ranks: Tensor) -> Spread:
    return Spread(
        on_host((trial_ranks >= 0).float().mean(0)),
        {"clean": clean.variance, "reported": returned.variance, "best_point": best.variance},
        pass_variance=max(returned.pass_variance, best.pass_variance),
        largest_loss=max(returned.largest_loss, best.largest_loss),
    )
