"""Holds some samples that survived the user's attack, with all that it takes to attack them.

An attack of ours takes as many passes on one sample as on a batch. So where the user's batches are
small, the closest survivors of several calls wait, and are attacked together during a later one.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem
from ...core import CPU, BestPoints, Goal, Threat, beside, on_host, precise
from ...core.precision import largest_score, rounding
from ..rule import Evidence

_SAME_MARGIN = 1e-3  # as a share of the largest score


def margins_of(evidence: Evidence) -> np.ndarray:
    """Return how far each of the call's samples is from breaking."""
    if evidence.recording.call.threat.minimal:  # A minimum-norm attack's failures do not show it.
        return evidence.outcome.clean_margin
    return evidence.outcome.margin


@dataclass(frozen=True)
class Survivors:
    """Holds the samples with these `rows` in the evaluation, and the attack's `best` points."""

    rows: np.ndarray
    threat: Threat
    goal: Goal
    best: BestPoints

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, kept: np.ndarray, device: torch.device | None = None) -> "Survivors":
        """Return those at these positions, on another `device` if one is given."""
        positions = torch.from_numpy(kept)
        best = self.best.select(positions)
        return Survivors(
            self.rows[kept],
            self.threat.select(positions, device),
            self.goal.select(positions, device),
            best if device is None else best.to(device),
        )

    def joined(self, later: "Survivors") -> "Survivors":
        """Return these and the later ones, whose threat model `can_join` theirs."""
        labels = torch.cat([self.goal.labels.to(later.goal.labels), later.goal.labels])
        parts = zip(vars(self.best).values(), vars(later.best).values(), strict=True)
        return Survivors(
            np.concatenate([self.rows, later.rows]),
            self.threat.joined(later.threat),
            replace(later.goal, labels=labels),
            BestPoints(*(torch.cat([first.to(second), second]) for first, second in parts)),
        )

    def problem(self, evidence: Evidence) -> Problem:
        """Return them at their best points, on the model that decides success in this call."""
        deciding_model = evidence.target or evidence.recording.call.model
        model = deciding_model.differentiable().apart()
        model.noise = deciding_model.noise
        problem = Problem(model, self.threat, self.goal, seed=0)
        problem.best = self.best.select(problem.all_rows)
        problem.random = evidence.random
        if evidence.target is None:
            problem.classes = Goal.class_count(evidence.outcome.returned_scores)
        return problem

    def are_scored_alike(self, scores: Tensor, noise: float | None) -> bool:
        """Return whether these scores at the best points give the margins of their own calls.

        If not, the model uses something that belongs to one batch, and may not get them later.
        """
        change = (self.goal.rank(scores) - self.best.rank).abs()
        share = max(_SAME_MARGIN, rounding(scores.dtype), noise or 0)
        return bool((change <= share * largest_score(scores)).all())


@dataclass(frozen=True)
class CounteredCall:
    """A call of the user's attack, whose samples begin at `first_row` of the evaluation.

    `threat` is what the counter-attack may do. If the model's gradients are `misleading`, it looks
    for others and adds a random search.
    """

    evidence: Evidence
    threat: Threat
    first_row: int
    misleading: bool = False

    @property
    def batch_size(self) -> int:
        """The most rows that the model which decides success gets in one pass."""
        call = self.evidence.recording.call
        return (self.evidence.target or call.model).batch_size or len(call.threat.clean)

    def survivors(self, rows: np.ndarray) -> Survivors:
        """Return these rows of the call."""
        outcome = self.evidence.outcome
        samples = torch.from_numpy(rows)
        threat = self.threat.select(samples)
        points = threat.rounded(threat.project(outcome.fix.points[samples]))
        rank = beside(margins_of(self.evidence)[rows], points).nan_to_num(math.inf)
        robust = beside(1 - outcome.broken_at_best[rows], points)
        best = BestPoints(points, rank, outcome.fix.predicted[samples], robust)
        goal = self.evidence.recording.goal.select(samples)
        return Survivors(self.first_row + rows, threat, goal, best)


class Waiting:
    """The closest survivors of the calls that we have not attacked. They are kept on the host."""

    def __init__(self) -> None:
        self._survivors: Survivors | None = None
        self._is_allowed = True

    @property
    def margins(self) -> np.ndarray:
        if self._survivors is None:
            return np.empty(0, np.float32)
        return on_host(precise(self._survivors.best.rank))

    def begin_call(self, call: CounteredCall) -> None:
        """Drop the samples if they cannot share a batch with those of this call."""
        if self._survivors and not self._survivors.threat.can_join(call.threat):
            self.clear()

    def add(self, call: CounteredCall, rows: np.ndarray, most: int) -> None:
        """Take those of a call's `rows` that are among the `most` closest."""
        is_minimum_norm = call.evidence.recording.call.threat.minimal
        if not self._is_allowed or not call.threat.is_direct or is_minimum_norm:
            return
        margins = np.concatenate([self.margins, margins_of(call.evidence)[rows]])
        kept = margins.argsort(kind="stable")[:most]
        if (kept >= len(self.margins)).any():
            self._survivors = self.with_rows(call, rows, kept).select(np.arange(len(kept)), CPU)

    def with_rows(self, call: CounteredCall, rows: np.ndarray, kept: np.ndarray) -> Survivors:
        """Return some of the waiting samples and of a call's `rows`, in the order of `kept`.

        `kept` counts the waiting samples first, and then those rows.
        """
        waiting = len(self.margins)
        is_new = kept >= waiting
        if self._survivors is None or is_new.all():
            return call.survivors(rows[kept - waiting])
        earlier = self._survivors.select(kept[~is_new], call.threat.clean.device)
        if not is_new.any():
            return earlier
        survivors = earlier.joined(call.survivors(rows[kept[is_new] - waiting]))
        return survivors.select(is_new.argsort(kind="stable").argsort())

    def clear(self) -> None:
        self._survivors = None

    def forbid(self) -> None:
        """Let no sample wait from now on."""
        self.clear()
        self._is_allowed = False
