"""Summarises one run of an attack, such as a restart on some of the samples.

An `AttackRun` takes each model query, tests which of its points are feasible, and keeps each
sample's best point by "rank": the margin of `Goal.rank`, which is below zero at a success. Under a
minimum-norm attack only safe successes count, and the closest is the best. The recorder has one
`AttackRun` for each run of the user's attack, and some of our own attacks use one to keep their
best points.

This code runs at every step. Usually row i of a query is sample i. Such queries are buffered and
processed in groups, and the host waits for no tensor until the tally is read. Other queries are
matched to their samples one at a time.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import CPU, BestPoints, Goal, Region, Threat, closeness, is_safe_success, on_host
from .call import Method
from .curves import Curves
from .rows import BallMatcher

# On a small model, our cost is that of starting tensor operations. So queries are processed in
# groups of at most so many, with at most so many elements in all.
_GROUP_QUERIES = 20
_GROUP_ELEMENTS = 2**20


@dataclass
class Tally:
    """Holds what some queries add up to for each sample, in arrays of shape (n,)."""

    rank: np.ndarray  # This is the lowest of any feasible query.
    seen: np.ndarray  # Some query was feasible.
    escaped: np.ndarray  # Under a minimum-norm attack, some query was adversarial at any distance.
    first_success: np.ndarray  # So many steps came before the first success.
    best_step: np.ndarray  # So many steps came before the best point.

    @classmethod
    def none(cls, samples: int) -> "Tally":
        """Return the tally of no queries."""
        return cls(
            rank=np.full(samples, np.inf),
            seen=np.zeros(samples, bool),
            escaped=np.zeros(samples, bool),
            first_success=np.zeros(samples, np.int64),
            best_step=np.zeros(samples, np.int64),
        )

    def add(self, later: "Tally", samples: np.ndarray | slice) -> None:
        """Add a tally of `later` queries, which has a row for each of these samples."""
        rank = self.rank[samples]
        self.first_success[samples] += np.where(rank >= 0, later.first_success, 0)
        self.seen[samples] |= later.seen
        self.escaped[samples] |= later.escaped
        is_better = later.rank < rank
        self.best_step[samples] = np.where(is_better, later.best_step, self.best_step[samples])
        self.rank[samples] = np.minimum(rank, later.rank)


class _DeviceTally(NamedTuple):
    """Holds the part of a `Tally` that has not been copied to the host yet."""

    seen: Tensor
    escaped: Tensor
    first_success: Tensor
    best_step: Tensor


class AttackRun:
    """Keeps the best points and the loss curves of one run, on the device where its queries are.

    `samples` is the number of its samples, `unmatched` counts the rows that belonged to none of
    them, and `last` holds the points of the latest gradient step.
    """

    def __init__(self, threat: Threat, goal: Goal, method: Method | None) -> None:
        self.goal = goal
        self.method = method
        self.region = Region(threat)
        self.samples = threat.clean.shape[0]
        self.device = threat.clean.device
        self.unmatched: int | Tensor = 0
        self.last: Tensor | None = None
        self.curves = Curves(method, goal) if method and method.loss else None

        self._is_minimum_norm = threat.minimal
        self._every_query_is_step = method is not None and method.family == "black_box"
        self._matcher = BallMatcher(self.region)
        self._best = BestPoints.none(threat.clean)
        self._tally: Tally | None = None
        self._device_tally: _DeviceTally | None = None
        self._steps = 0
        self._steps_in_tally = 0

        # If only feasible points have a loss, each query must be tested as soon as it comes.
        self._tests_each_query = method is not None and method.on_path_only
        if self._tests_each_query:
            self._group_size = 1
        else:
            self._group_size = max(1, min(_GROUP_QUERIES, _GROUP_ELEMENTS // threat.clean.numel()))
        self._buffered_points: Tensor | None = None  # The shape is (group size, n, ...).
        # Each buffered query has its scores, its judged scores, and whether it counts as a step.
        self._buffered: list[tuple[Tensor, Tensor, bool]] = []

    @property
    def best(self) -> BestPoints:
        self._process_buffer()
        return self._best

    @property
    def tally(self) -> Tally:
        """This is the tally of all queries so far. Reading it waits for the device."""
        self._process_buffer()
        if self._device_tally:
            recent = Tally(
                rank=on_host(self._best.rank).copy(),
                seen=on_host(self._device_tally.seen).copy(),
                escaped=on_host(self._device_tally.escaped).copy(),
                first_success=on_host(self._device_tally.first_success) - self._steps_in_tally,
                best_step=on_host(self._device_tally.best_step).copy(),
            )
            if self._tally is None:
                self._tally = recent
            else:
                self._tally.add(recent, slice(None))
            self._device_tally = None
            self._steps_in_tally = self._steps
        if self._tally is None:
            self._tally = Tally.none(self.samples)
        return self._tally

    def observe(
        self,
        points: Tensor,
        scores: Tensor,
        judged: Tensor,
        step: bool,
        samples: Tensor | None = None,
    ) -> None:
        """Take one query. `scores` are the attacked model's, and `judged` decide success.

        With `step`, the attack takes its gradient. `samples` are those of its rows, if known.
        """
        if samples is not None or not self._is_aligned(points):
            self._observe_unaligned(points, scores, judged, samples, is_step=step)
            return
        if self._group_size == 1:
            self._buffered_points = points[None]
        else:
            if self._buffered_points is None:
                self._buffered_points = self._best.points.new_empty(self._group_size, *points.shape)
            self._buffered_points[len(self._buffered)] = points
        kept_scores = scores.clone()
        kept_judged = kept_scores if judged is scores else judged
        self._buffered.append((kept_scores, kept_judged, step or self._every_query_is_step))
        is_feasible = None
        if len(self._buffered) == self._group_size:
            is_feasible = self._process_buffer()
        if step:
            # We make no copy: if the attack overwrites it, it is tested and scored before use.
            self.last = points
            if self.curves:
                self.curves.add(scores, is_feasible)

    def samples_of(self, points: Tensor) -> Tensor | None:
        """Return the sample whose ball holds each row, or else the nearest, or None if aligned."""
        if self._is_aligned(points):
            return None
        candidates, is_inside = self._matcher.match(points)
        return _first_matches(candidates, is_inside)

    def _is_aligned(self, points: Tensor) -> bool:
        """Return whether row i of this query is sample i."""
        if points.shape[0] != self.samples:
            return False
        if self.method is None or self.method.aligned:
            return True
        return self.region.bounded and bool(self.region.contains(points).all())

    def _process_buffer(self) -> Tensor | None:
        """Take in the buffered queries. Return which samples had a feasible one, shape (n,)."""
        if not self._buffered or self._buffered_points is None:
            return None
        all_scores, all_judged, are_steps = zip(*self._buffered, strict=True)
        points = self._buffered_points[: len(all_scores)]
        scores = torch.stack(all_scores)
        self._buffered = []
        judged = scores if all_scores[0] is all_judged[0] else torch.stack(all_judged)

        # These two have shape (queries, n).
        is_feasible = self.region.contains(points, stacked=True)
        rank = self.goal.rank(judged)
        seen = is_feasible.any(0)
        escaped = seen  # Only a minimum-norm attack gives it a meaning.
        if self._is_minimum_norm:
            distance = self.region.distance(points, stacked=True)
            escaped = ((rank < 0) & distance.isfinite()).any(0)
            is_safe = is_safe_success(rank.flatten(), judged.flatten(0, 1)).view_as(rank)
            rank = closeness(distance).where(is_safe, math.inf)
        rank = rank.masked_fill(~is_feasible, math.inf)

        # These are the numbers of steps before each query and, in the last entry, after all.
        step_counts = list(accumulate(are_steps, initial=self._steps))
        steps = torch.tensor(step_counts, device=CPU).to(self.device, non_blocking=True)
        best_rank, best_query = rank.min(0)
        has_success, first_successful_query = (rank < 0).max(0)
        first_success = steps[first_successful_query.masked_fill(~has_success, -1)]
        group = _DeviceTally(seen, escaped, first_success, steps[best_query])
        self._device_tally = self._added_to_device_tally(group, best_rank)
        self._steps = step_counts[-1]

        best_rows: tuple[Tensor, Tensor] | int = 0
        if len(all_scores) > 1:
            best_rows = (best_query, torch.arange(self.samples, device=self.device))
        predicted = self.goal.class_of(scores[best_rows])
        self._best.offer(BestPoints(points[best_rows], best_rank, predicted))
        return seen

    def _added_to_device_tally(self, group: _DeviceTally, group_rank: Tensor) -> _DeviceTally:
        """Call this before the group's best points are offered to the run's."""
        earlier = self._device_tally
        if earlier is None:
            return group
        seen = earlier.seen | group.seen
        escaped = seen
        if self._is_minimum_norm:
            escaped = earlier.escaped | group.escaped
        first_success = earlier.first_success.where(self._best.rank < 0, group.first_success)
        best_step = group.best_step.where(group_rank < self._best.rank, earlier.best_step)
        return _DeviceTally(seen, escaped, first_success, best_step)

    def _observe_unaligned(
        self,
        points: Tensor,
        scores: Tensor,
        judged: Tensor,
        known_samples: Tensor | None,
        *,
        is_step: bool,
    ) -> None:
        """Take a query in which a sample may have any number of rows, and a row several samples."""
        # Each row has k candidate samples, and a flag for whether it is in the ball of each.
        if known_samples is None:
            candidates, is_inside = self._matcher.match(points)
        else:
            candidates = known_samples[:, None]
            is_inside = self.region.contains(points, known_samples)[:, None]
        tally = self.tally
        is_matched = is_inside.any(1)
        if known_samples is None:
            self.unmatched = self.unmatched + (~is_matched).sum()
        if is_step and self.curves:
            first_matches = _first_matches(candidates, is_inside)
            self.curves.add(scores[is_matched], inside=None, samples=first_matches[is_matched])

        rows, columns = is_inside.nonzero(as_tuple=True)
        if not len(rows):
            return
        samples = candidates[rows, columns]
        rank = self.goal.select(samples).rank(judged[rows])
        if self._is_minimum_norm:
            tally.escaped[on_host(samples[rank < 0])] = True
            distance = self.region.distance(points[rows], samples)
            rank = closeness(distance).where(is_safe_success(rank, judged[rows]), math.inf)
        samples, rows, rank = _best_row_of_each_sample(samples, rows, rank)
        predicted = self.goal.select(samples).class_of(scores[rows])
        self._best.offer(BestPoints(points[rows], rank, predicted), samples)

        numbers = on_host(samples)
        tally.seen[numbers] = True
        tally.rank[numbers] = np.minimum(tally.rank[numbers], on_host(rank))
        if is_step or self._every_query_is_step:
            tally.first_success[numbers] += tally.rank[numbers] >= 0


def _first_matches(candidates: Tensor, is_inside: Tensor) -> Tensor:
    return candidates.gather(1, is_inside.int().argmax(1, keepdim=True))[:, 0]


def _best_row_of_each_sample(
    samples: Tensor, rows: Tensor, rank: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From pairs of a sample and a row, return each sample once, with its best row and rank."""
    samples, positions = samples.unique(return_inverse=True)
    best_rank = rank.new_full(samples.shape, math.inf).scatter_reduce(0, positions, rank, "amin")
    winning_rows = rows.where(rank == best_rank[positions], 0)
    best_rows = torch.zeros_like(samples).scatter_reduce(0, positions, winning_rows, "amax")
    return samples, best_rows, best_rank
