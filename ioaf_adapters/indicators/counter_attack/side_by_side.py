"""Runs several descents on each sample in the same batch, and goes on with the most promising.

A *run* is one descent on one sample, towards one rival class. In the first stage all runs take a
few steps side by side, so that many rivals take no more passes than one. Each later stage keeps
fewer runs, those closest to a success, and gives them more steps. This is successive halving
(Karnin et al., 2013).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...attacks import moves
from ...attacks.active_set import passes_per_step
from ...attacks.surrogates import Landscape
from ...core import CPU, Cost, is_safe_success, row_numbers
from .screening import Progress


@dataclass(frozen=True)
class _Stage:
    """A move of about so many `steps`, with this `share` of the allowance that is left."""

    move: moves.DescentMove
    steps: int
    share: float


# These were set on benchmarks/verdicts.py.
_STAGES = (
    _Stage(moves.FIRM_RIVAL, steps=8, share=0.6),
    _Stage(moves.MEDIUM_RIVAL, steps=14, share=0.6),
    _Stage(moves.POLISH_RIVAL, steps=16, share=1),
)
# A sample's k-th run goes to this share of the samples, those closest to breaking.
_SHARES_BY_RUN = (1, 0.6, 0.35, 0.25, 0.2, 0.12, 0.1, 0.06, 0.05)
_LEAST_STEPS = 5
_NEAREST_FAILURE = -1e30  # A run that only fools a surrogate is no success.
_LONGEST_STAGE = 2  # times its steps, if there are queries to spare
_CLOSING_PASSES = 1  # to verify the successes

QUERIES_PER_SAMPLE = 50
QUERIES_PER_EASY_SAMPLE = 16  # if the first runs break most samples
LEAST_PASSES = 10
"""So many passes rank the rivals, take a few steps on one batch, and confirm the successes."""


@dataclass(frozen=True)
class _Runs:
    """Each run's row of the problem, its rival, its best point, and how far that is from success.

    `ranks` are the model's margins at the points. `rows`, `distances` and `ranks` are on the CPU.
    A targeted goal has no `rivals`.
    """

    rows: Tensor
    rivals: Tensor | None
    points: Tensor
    distances: Tensor
    ranks: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, kept: Tensor) -> "_Runs":
        rivals = None if self.rivals is None else self.rivals[kept]
        return _Runs(
            self.rows[kept], rivals, self.points[kept], self.distances[kept], self.ranks[kept]
        )


class SideBySide:
    """Attacks the unbroken samples of a landscape's problem.

    `progress` says how close each sample is to breaking, if the model's margins do not.
    """

    def __init__(self, landscape: Landscape, progress: Progress | None, scores: Tensor) -> None:
        self._scores = scores
        self._landscape = landscape
        self._progress = progress
        self._problem = landscape.surrogate.problem
        self._model = self._problem.model
        # Runs from one point differ only in their rivals, so further ones would be copies.
        rival_count = self._problem.goal.rival_count(scores.shape[1])
        self._shares_by_run = _SHARES_BY_RUN[: max(1, rival_count)]

    def attack(self, closest_first: Tensor, allowance: Cost, *, others_wait: bool) -> Tensor:
        """Attack these rows within the allowance, and return those that got a run.

        If `others_wait` and the first stage breaks most samples, the rest is left to those others.
        """
        closing = Cost(self._model.usual_size(len(closest_first)), _CLOSING_PASSES)
        end = self._model.cost + allowance - closing
        most_runs = len(self._shares_by_run) * len(closest_first)
        count, steps = self._size_of(_STAGES[0], end, most_runs)
        if not count:
            return closest_first[:0]
        runs = self._descend(_STAGES[0], steps, self._first_runs(closest_first, count))
        attacked = runs.rows.unique()
        ended = [runs]
        runs = _promising(runs)
        is_easy = others_wait and 2 * len(runs.rows.unique()) <= len(attacked)
        for stage in () if is_easy else _STAGES[1:]:
            count, steps = self._size_of(stage, end, len(runs))
            if not count:
                break
            runs = self._descend(stage, steps, runs.select(row_numbers(count) % len(runs)))
            ended.append(runs)
            runs = _promising(runs)
        self._keep_best(ended)
        return attacked

    def _size_of(self, stage: _Stage, end: Cost, most_runs: int) -> tuple[int, int]:
        """Return the runs and the steps that the stage can pay for, before the cost is `end`."""
        per_step = passes_per_step(self._landscape.surrogate)
        scorings = math.ceil(per_step) + (1 if self._progress else 0)
        left = end - self._model.cost
        usual_passes = math.ceil(stage.steps * per_step) + scorings
        passes = min(left.passes, max(int(stage.share * left.passes), usual_passes))
        if passes < _LEAST_STEPS * per_step + scorings or not most_runs:
            return 0, 0

        queries = int(stage.share * left.queries)
        most_rows = max(1, passes // usual_passes) * (self._model.batch_size or most_runs)
        count = self._model.nearest_size(max(1, min(queries // usual_passes, most_runs, most_rows)))
        batches = math.ceil(count / (self._model.batch_size or count))
        passes_per_run = min(passes // batches, max(queries // count, usual_passes))
        passes_per_run = min(passes_per_run, left.queries // count)
        steps = min(int((passes_per_run - scorings) / per_step), _LONGEST_STAGE * stage.steps)
        if steps < _LEAST_STEPS:
            return 0, 0
        return count, steps

    def _first_runs(self, closest_first: Tensor, count: int) -> _Runs:
        """Return the most useful runs, which start from the samples' best points so far."""
        problem = self._problem
        shares = self._shares_by_run
        rivals = problem.goal.likeliest_rivals(self._scores, len(shares))
        positions = row_numbers(len(closest_first))
        due_times = (positions[:, None] + 1) / torch.tensor(shares, device=CPU)
        due_times[:, 0] = 0
        order = due_times.flatten().argsort(stable=True)
        chosen = order[row_numbers(count) % len(order)]
        rows = closest_first[chosen // len(shares)]
        numbers = chosen % len(shares)

        best_points = self._progress.points if self._progress else problem.best.points
        aims = rivals[numbers, rows] if len(rivals) else None
        unknown = torch.full((count,), math.inf, device=CPU)
        return _Runs(rows, aims, best_points[rows], distances=unknown, ranks=unknown)

    def _descend(self, stage: _Stage, steps: int, runs: _Runs) -> _Runs:
        """Return the runs after so many further steps.

        A success has a distance of -infinity, unless it is so narrow that rounding may undo it.
        """
        move = moves.unaimed(stage.move) if runs.rivals is None else moves.past_reject(stage.move)
        descent = move.attack(self._landscape, steps)

        def on_batch(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            batch = self._problem.batch(runs.rows[part])
            aimed = batch.towards(None if runs.rivals is None else runs.rivals[part])
            best = descent.best_from(aimed, runs.points[part])
            distances = best.rank
            if self._progress:
                distances = self._progress.note(self._landscape, batch, best.points)
            distances = distances.float().cpu().clamp(min=_NEAREST_FAILURE)
            ranks = best.rank.float().cpu()
            scores = self._scores[runs.rows[part]].cpu()
            distances[is_safe_success(ranks, scores, self._model.noise)] = -math.inf
            return best.points.to(runs.points), distances, ranks

        parts = zip(*self._model.in_batches(on_batch, len(runs)), strict=True)
        return _Runs(runs.rows, runs.rivals, *map(torch.cat, parts))

    def _keep_best(self, ended: list[_Runs]) -> None:
        """Verify the clearest success of each sample that has one, and hand it to the problem."""
        successes = [runs.select(runs.ranks < 0) for runs in ended]
        rows = torch.cat([runs.rows for runs in successes])
        points = torch.cat([runs.points for runs in successes])
        clearest_last = torch.cat([runs.ranks for runs in successes]).argsort(descending=True)
        clearest = dict(zip(rows[clearest_last].tolist(), clearest_last.tolist(), strict=True))
        if clearest:
            chosen = self._model.padded(torch.tensor(list(clearest.values()), device=CPU))
            problem = self._problem
            problem.keep(rows[chosen], problem.verify_feasible(rows[chosen], points[chosen]))


def _promising(runs: _Runs) -> _Runs:
    """Return the runs on the samples that none has broken, those closest to a success first."""
    broken_rows = runs.rows[runs.distances == -math.inf]
    runs = runs.select(~torch.isin(runs.rows, broken_rows))
    return runs.select(runs.distances.argsort(stable=True))
