"""Holds each sample's nearest adversarial example, and decides which points count as one.

A search for the nearest example ends on the decision boundary, where the batch size or the hardware
decides the label. So a point counts only if it is clearly past the boundary on the untouched model:

- On a deterministic model, the winning class must lead by enough to outlast TF32. A sample that is
  almost on the boundary itself gets a smaller lead, which would otherwise make up much of its
  distance. The lead is never below the model's own rounding.
- On a random model, the point must succeed on clearly more than half of many fresh draws.
"""

import math
import statistics

import numpy as np
import torch
from torch import Tensor

from ...core import Goal, Region, is_broken, losses, on_host
from ...core.judge import DECIDING_DRAWS, safe_share
from ...core.precision import evident_resolution, largest_score
from ..problem import Problem

_LEAD = 2e-3  # of the size of the logits
# A count of features or of whole steps seldom ends near the boundary, and one more costs much.
_LEAD_OF_COUNTS = 1e-4
_MOST_LEAD = 5e-3  # of the sample's clean margin
_MASKED_OUT = 100  # A class that lags by so many clean margins says nothing of the logits' size.
_MOST_ROBUST = 0.3  # This is three standard errors below a half, on `DECIDING_DRAWS`.


class Nearest:
    """The nearest successes of an entered problem. It starts with none.

    `points` has one for each sample, or else its clean input. `distances` are 0 for a misclassified
    sample, and infinite where there is no success. `robust` is the share of draws that each point
    withstands, and `leads` are the margins by which a success must win. All three have shape (n,).
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.points = problem.threat.clean.clone()
        self.robust = 1 - problem.wrong
        self.distances = torch.full_like(self.robust, math.inf)
        self.distances[is_broken(self.robust)] = 0
        self.leads = _required_leads(problem)

    @property
    def open_rows(self) -> Tensor:
        """The rows that may have a nearer success, on the CPU."""
        least = 0 if self.problem.threat.p else 1
        return (self.distances > least).nonzero()[:, 0].cpu()

    def broken_among(self, rows: Tensor) -> Tensor:
        """Return those of these rows that have a success."""
        return rows[self.distances[rows].isfinite().cpu()]

    def unbroken_among(self, rows: Tensor) -> Tensor:
        """Return those of these rows that have no success."""
        return rows[self.distances[rows].isinf().cpu()]

    def median_of(self, rows: Tensor) -> float | None:
        """Return the median distance of these rows, or None if it is not finite."""
        median = statistics.median(self.distances[rows].tolist() or [math.inf])
        return median if math.isfinite(median) else None

    def offer(self, rows: Tensor, points: Tensor, *, even_if_farther: bool = False) -> Tensor:
        """Keep the points that are nearer successes than the known ones, and flag those on the CPU.

        There is a point for each of these rows, and a row may come more than once.
        """
        is_kept = torch.zeros_like(rows, dtype=torch.bool)
        if not len(rows):
            return is_kept
        threat = self.problem.threat.select(rows)
        points = threat.rounded(points.detach().to(threat.clean))
        distances = Region(threat).distance(points).to(self.distances)
        is_nearer = distances < self.distances[rows]
        is_wanted = (distances > 0) & (is_nearer | even_if_farther)
        positions = is_wanted.nonzero()[:, 0].cpu()
        robust = torch.ones_like(distances)
        robust[positions] = self._robust_shares(rows[positions], points[positions])
        is_kept = (robust <= _MOST_ROBUST).cpu()

        successes = is_kept.nonzero()[:, 0]
        successes = successes[distances[successes].argsort().cpu()]
        _, first_of_each_row = np.unique(on_host(rows[successes]), return_index=True)
        winners = successes[first_of_each_row]
        self.points[rows[winners]] = points[winners]
        self.robust[rows[winners]] = robust[winners]
        self.distances[rows[winners]] = distances[winners]
        return is_kept

    def _robust_shares(self, rows: Tensor, points: Tensor) -> Tensor:
        """Return the share of draws on which each point is no clear success."""
        problem = self.problem
        if not len(rows):
            return self.robust[:0]
        if not problem.random:
            scores = problem.make_judge().scores(points, rows)
            is_success = is_clear_success(scores, problem.goal.select(rows), self.leads[rows])
            return (~is_success).to(self.robust)
        robust = problem.verify(rows, points).robust
        likely = is_broken(robust).nonzero()[:, 0].cpu()
        if len(likely):
            robust[likely] = problem.verify(rows[likely], points[likely], DECIDING_DRAWS).robust
        return robust


def is_clear_success(scores: Tensor, goal: Goal, leads: Tensor) -> Tensor:
    """Return whether each row of scores is a success, and wins by its lead."""
    return goal.is_adversarial(scores) & (losses.logit_margin(scores, goal) <= -leads)


def _required_leads(problem: Problem) -> Tensor:
    """Return the margin, in logits, by which each sample's success must be past the boundary."""
    if problem.random:
        return torch.zeros_like(problem.wrong)
    scores = problem.clean_scores()
    logits = problem.goal.class_logits(scores)
    margins = losses.logit_margin(scores, problem.goal).abs()
    lags = logits.amax(1, keepdim=True) - logits
    is_in_play = lags <= _MASKED_OUT * margins.maximum(margins.median())[:, None]
    sizes = largest_score(logits * is_in_play)
    sizes = sizes.maximum(sizes.median())
    is_count = not problem.threat.p or problem.threat.integer is not None
    share = _LEAD_OF_COUNTS if is_count else _LEAD
    least_share = safe_share(evident_resolution(scores), problem.model.noise)
    return (share * sizes).minimum(_MOST_LEAD * margins).maximum(least_share * sizes)
