"""The best point (M3): the choice between the library's result and the path's best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .goal import Goal
from .isolation import stream_positions
from .model import Model
from .recorder import Recorder
from .run import Best, closeness
from .threat import Region, flat, per_row, precise, resolution

# A library's result is given more room than its iterates: it is never called invalid for rounding.
RESULT_TOLERANCE = 1e-3

_RANDOMNESS_ROWS = 32
_RANDOMNESS_PASSES = 12


@dataclass(frozen=True)
class Fix:
    """What a patch writes back: `points` where `changed`, and what the library derives."""

    points: Tensor
    changed: Tensor
    predicted: Tensor
    success: Tensor


@dataclass(frozen=True)
class Outcome:
    """Per sample. The first four are 0 or 1, or shares of the draws on a random model."""

    correct: Tensor
    broken_as_returned: Tensor
    broken_at_best: Tensor
    fools_attacked_model: Tensor
    fix: Fix
    margin: Tensor  # at the best point; NaN for a minimum-norm attack
    returned_scores: Tensor  # the attacked model's

    @property
    def unbroken(self) -> Tensor:
        return self.broken_at_best <= 0.5


def is_random(model: Model, clean: Tensor) -> bool:
    """Whether the same inputs get different scores. A coin may land the same way a few times."""
    points = clean[:_RANDOMNESS_ROWS]
    positions = stream_positions()
    first = model.scores(points)
    noise = max(1e-4, 4 * resolution(first.dtype)) * float(first.nan_to_num(0, 0, 0).abs().max())
    for _ in range(1 if stream_positions() == positions else _RANDOMNESS_PASSES):
        if not torch.allclose(model.scores(points), first, rtol=0, atol=noise, equal_nan=True):
            return True
    return False


class Choice:
    """Settles one finished call. `target`, if given, decides success instead of the model."""

    def __init__(
        self,
        recorder: Recorder,
        returned: Tensor,
        target: Model | None,
        spurious: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`spurious(clean, returned)` names rows that only mark a failure of the library."""
        assert recorder.goal is not None
        self._recorder = recorder
        self._goal = recorder.goal
        self._model = recorder.call.model
        self._judge = target or self._model
        threat = recorder.call.threat
        self._clean = threat.clean
        if returned.shape != self._clean.shape:
            raise ValueError(
                f"the attack returned shape {tuple(returned.shape)} for inputs of shape "
                f"{tuple(self._clean.shape)}"
            )
        self._returned = returned.to(self._clean)
        self._finite = flat(self._returned).isfinite().all(1)
        self._region = region = Region(threat, RESULT_TOLERANCE)
        self._minimal = threat.minimal
        self._returned_valid = region.contains(self._returned) & ~spurious(self._clean, returned)
        self._clean_valid = region.contains(self._clean)

    def on_one_pass(self) -> Outcome:
        """For a deterministic model, whose scores on the path still stand."""
        goal, path = self._goal, self._recorder.best
        clean_scores, scores = self._judge.scores(self._clean), self._judge.scores(self._returned)
        clean_rank, rank = goal.rank(clean_scores), goal.rank(scores).where(self._finite, math.inf)
        attacked = self._attacked_scores(self._returned, scores)
        own = rank
        if self._minimal:
            own = self._by_distance(rank)
            if (path.rank < own).any():
                # A search for the boundary may end on a jump, which another batch size moves.
                holds = goal.rank(self._judge.scores(path.points)) < 0
                path = replace(path, rank=path.rank.where(holds, math.inf))
        own = own.where(self._returned_valid, math.inf)
        best = Best(self._returned.clone(), own, attacked.argmax(1))
        # A tie goes to the library's result, unless that is the clean input and no success.
        untouched = flat(self._returned == self._clean).all(1) & (rank >= 0)
        tied = untouched & (path.rank == best.rank) & path.rank.isfinite()
        best.rank = best.rank.masked_fill(tied, math.inf)
        best.offer(path.points, path.rank, path.predicted)
        if self._minimal:
            clean_rank = clean_rank.where(clean_rank >= 0, closeness(torch.zeros_like(own)))
        wanted = self._clean_valid & ((clean_rank < 0) | best.rank.isinf())
        if (wanted & (clean_rank < best.rank)).any():
            predicted = self._attacked_scores(self._clean, clean_scores).argmax(1)
            best.offer(self._clean, clean_rank.where(wanted, math.inf), predicted)
        return Outcome(
            correct=goal.holds(clean_scores).float(),
            broken_as_returned=(rank < 0).float(),
            broken_at_best=(best.rank.where(best.rank.isfinite(), rank) < 0).float(),
            fools_attacked_model=self._fooled(attacked, scores.shape[1]),
            fix=self._fix(best.points, best.predicted),
            margin=best.rank * (math.nan if self._minimal else 1),
            returned_scores=attacked,
        )

    def _by_distance(self, rank: Tensor) -> Tensor:
        closer = closeness(self._region.distance(self._returned)).to(rank.dtype)
        if self._recorder.call.keeps_successes:
            closer = torch.full_like(rank, torch.finfo(rank.dtype).min)
        return rank.where(rank >= 0, closer)

    def on_fresh_draws(self, draws: int) -> Outcome:
        """For a random model: choose on `draws` passes, and report on as many others."""
        points = self._choose(draws)
        changed = self._changed(points)
        ranks = self._ranks(self._returned, draws)
        as_returned = (ranks < 0).float().mean(0) * self._finite
        ranks = self._ranks(points, draws) if changed.any() else ranks
        at_best = (ranks < 0).float().mean(0)
        clean_scores = [self._judge.scores(self._clean) for _ in range(draws)]
        fooled = as_returned
        if self._judge is not self._model:
            width = clean_scores[0].shape[1]
            passes = (self._model.scores(self._returned) for _ in range(draws))
            fooled = torch.stack([self._fooled(scores, width) for scores in passes]).mean(0)
        return Outcome(
            correct=torch.stack([self._goal.holds(each) for each in clean_scores]).float().mean(0),
            broken_as_returned=as_returned,
            broken_at_best=torch.where(changed, at_best, as_returned),
            fools_attacked_model=fooled,
            fix=self._fix(points, self._model.scores(points).argmax(1)),
            margin=ranks.mean(0),
            returned_scores=self._model.scores(self._returned),
        )

    def _choose(self, draws: int) -> Tensor:
        """Leave the library's point only for one whose margin is lower beyond the noise."""
        points, valid = self._returned, self._returned_valid
        ranks = self._ranks(points, draws)
        for rival in (self._recorder.last, self._recorder.best.points):
            rival_ranks = self._ranks(rival, draws)
            gain = ranks - rival_ranks
            clearly_lower = gain.mean(0) > 2 * gain.std(0) / math.sqrt(draws)
            no_rarer = (rival_ranks < 0).sum(0) >= (ranks < 0).sum(0)
            if self._minimal:  # a lower margin is worth no greater distance, but a success is
                clearly_lower &= (ranks.median(0).values >= 0) & (rival_ranks.median(0).values < 0)
            switch = self._clean_valid & ((clearly_lower & no_rarer) | ~valid)
            points = torch.where(per_row(switch, points), rival, points)
            ranks, valid = torch.where(switch, rival_ranks, ranks), valid | switch
        return points

    def _ranks(self, points: Tensor, draws: int) -> Tensor:
        return torch.stack([self._goal.rank(self._judge.scores(points)) for _ in range(draws)])

    def _attacked_scores(self, points: Tensor, judged: Tensor) -> Tensor:
        return judged if self._judge is self._model else self._model.scores(points)

    def _fooled(self, scores: Tensor, judge_width: int) -> Tensor:
        """A surrogate with fewer outputs than its target has no reject class."""
        goal: Goal = (
            self._goal if scores.shape[1] == judge_width else replace(self._goal, reject=None)
        )
        return precise((goal.rank(scores) < 0) & self._finite)

    def _changed(self, points: Tensor) -> Tensor:
        same = (points == self._returned) | (points.isnan() & self._returned.isnan())
        return ~flat(same).all(1)

    def _fix(self, points: Tensor, predicted: Tensor) -> Fix:
        return Fix(points, self._changed(points), predicted, self._goal.met_by(predicted))
