"""Runs single moves on all the samples of a search, counts their steps, and shows the progress."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...core import CPU, row_numbers
from ...core.progress import Show, expect_passes
from .. import moves
from ..moves import DescentMove, SearchMove, Start
from ..problem import Batch
from ..rivals import nearest_rivals
from ..surrogates import Landscape
from .ball import farthest, with_radii
from .descent import descend_and_shrink
from .effort import QUERIES_PER_BLIND_STEP
from .nearest import Nearest
from .without_gradients import pull_towards_inputs, search_within

LEAST_STEPS = 12  # of a descent
_MOST_STEPS = 200
_SEARCH_QUERIES = 100  # of a random search
_FIRST_SHRINKAGE = 0.7  # A random search first tries this share of the known distance.
_HALVINGS = 5  # of the way back from a random search's success


class Runs:
    """The moves of one search. Each works on the rows that may still have a nearer success.

    The schedule sets the search's `steps`, and the gradients that each averages as `draws`. `scale`
    is its guess at a typical distance.
    """

    def __init__(self, nearest: Nearest, show: Show | None) -> None:
        self._nearest = nearest
        self._problem = nearest.problem
        self._show = show
        self._shrinkage = torch.full_like(nearest.distances, _FIRST_SHRINKAGE)
        self._steps_taken = 0.0
        self.steps = 1.0
        self.draws = 1
        threat = self._problem.threat
        self.scale = threat.largest_eps or 1e-3 * threat.diameter

    @property
    def share_done(self) -> float:
        """The share of the search's steps that has been taken."""
        return self._steps_taken / self.steps

    def radii(self) -> Tensor:
        """Return each sample's known distance, or else the largest that any sample has."""
        distances = self._nearest.distances
        largest = float(distances.nan_to_num(posinf=0).max())
        return distances.nan_to_num(posinf=max(self.scale, largest))

    def rank_rivals(self, landscape: Landscape) -> Tensor:
        """Return each sample's rivals on the CPU, the nearest first, with shape (rivals, n)."""
        rows = self._nearest.open_rows
        radii = self.radii()

        def rank(batch: Batch) -> Tensor:
            ball = with_radii(batch.threat, radii[batch.rows])
            return nearest_rivals(landscape.surrogate, replace(batch, threat=ball)).cpu()

        ranked = torch.cat(self._problem.in_batches(rank, rows))
        rivals = ranked.new_zeros(ranked.shape[1], len(self._problem))
        rivals[:, rows] = ranked.T
        return rivals

    def descend(
        self, move: DescentMove, landscape: Landscape, share: float, rivals: Tensor | None = None
    ) -> Tensor:
        """Spend this share of the steps on the move, and return the distances that it reaches.

        Those have shape (runs, n), and are on the CPU. There is one run, or else a run towards each
        row of `rivals`. The runs share their batches.
        """
        problem = self._problem
        runs = 1 if rivals is None else len(rivals)
        steps = min(_MOST_STEPS, max(LEAST_STEPS, round(share * self.steps / runs)))
        draws = moves.SMOOTHED_DRAWS if move.noise else self.draws
        move = self._fitted(move, has_rivals=rivals is not None)
        descent = move.attack(landscape, steps, draws=draws, best_points=self._nearest.points)
        open_rows = self._nearest.open_rows
        rows = open_rows.repeat(runs)
        run_of_row = row_numbers(runs).repeat_interleave(len(open_rows))
        radii = self.radii()
        reached = torch.full((runs, len(problem)), math.inf, device=CPU)

        def on_part(part: slice) -> None:
            if problem.spent():
                return
            batch = problem.batch(rows[part])
            if rivals is not None:
                batch = batch.towards(rivals[run_of_row[part], batch.rows])
            distances = descend_and_shrink(self._nearest, descent, batch, radii[batch.rows])
            reached[run_of_row[part], batch.rows] = distances.to(reached)

        counted_steps = descent.queries / QUERIES_PER_BLIND_STEP if move.estimates else steps
        self._begin("descent", runs * counted_steps, len(rows), passes=descent.queries)
        problem.model.in_batches(on_part, len(rows))
        return reached

    def _fitted(self, move: DescentMove, *, has_rivals: bool) -> DescentMove:
        """Return the form of the move that suits the goal and the norm."""
        problem = self._problem
        if move.is_aimed:
            move = moves.past_reject(move) if has_rivals else moves.unaimed(move)
        if move.start is Start.CLEAN and not problem.goal.is_classification:
            # A margin may be a distance from the clean output, which has no slope at that point.
            move = replace(move, start=Start.RANDOM)
        is_exact = not (move.softness or move.noise or move.estimates or problem.random)
        if problem.threat.p == 1 and is_exact:
            move = moves.sparse(move)
        return move

    def search(self, move: SearchMove, landscape: Landscape) -> None:
        """Search at random in a smaller ball. After a failure, the next ball shrinks less."""
        nearest = self._nearest
        rows = nearest.open_rows
        steps = _SEARCH_QUERIES / QUERIES_PER_BLIND_STEP
        self._begin("random search", steps, len(rows), passes=_SEARCH_QUERIES)
        radii = (self._shrinkage * nearest.distances).clamp(max=farthest(self._problem.threat))
        is_nearer = search_within(nearest, rows, move.attack(landscape, _SEARCH_QUERIES), radii)
        pull_towards_inputs(nearest, rows[is_nearer], _HALVINGS)
        self._shrinkage[rows[~is_nearer]] **= 0.5

    def _begin(self, activity: str, steps: float, rows: int, *, passes: int) -> None:
        """Count the steps of a move that makes so many passes over these rows, and show it."""
        done_before = self.share_done
        self._steps_taken += steps
        if self._show:
            self._show(activity, done_before)
            batches = math.ceil(rows / (self._problem.model.batch_size or rows + 1))
            expect_passes(passes * batches, until=self.share_done)
