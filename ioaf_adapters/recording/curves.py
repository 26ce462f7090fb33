"""Collects the attack's loss at each step of each sample, within one run of the attack.

An `AttackRun` adds the scores of each gradient query. The curves show whether the loss was still
falling when the attack stopped (indicator I4), and a report plots a few of them.
"""

import math

import torch
from torch import Tensor

from ..core import Goal
from .call import Method


class Curves:
    """Computes the method's loss from each gradient query, and keeps it on the query's device."""

    def __init__(self, method: Method, goal: Goal) -> None:
        self._method = method
        self._goal = goal
        # These two have an entry for each query. None stands for all samples in order.
        self._losses: list[Tensor] = []
        self._samples: list[Tensor | None] = []
        self._pending_query: tuple[Tensor, Tensor | None, Tensor | None] | None = None

    def add(self, scores: Tensor, inside: Tensor | None, samples: Tensor | None = None) -> None:
        """Take one gradient query, of all samples in order unless `samples` names them.

        `inside` flags the rows that are feasible, for a method whose loss counts only there.
        """
        self._append_pending()
        if self._method.family == "observed":
            # We do not know this attack, and read its loss off the backward pass that is to come.
            self._pending_query = (scores.clone(), inside, samples)
        else:
            self._append(scores, inside, samples)

    def table(self) -> Tensor | None:
        """Return the losses, shape (steps, n), with NaN where unknown. Without steps it is None."""
        self._append_pending()
        if any(samples is not None for samples in self._samples):
            return self._ragged_table()
        # A step may average several queries, as under EOT, and make others that are not its loss.
        queries_per_step = self._method.averaged + self._method.skipped
        steps = len(self._losses) // queries_per_step
        if not steps:
            return None
        by_query = torch.stack(self._losses[: steps * queries_per_step])
        if queries_per_step == 1:
            return by_query
        by_step = by_query.unflatten(0, (steps, queries_per_step))
        return by_step[:, : self._method.averaged].mean(1)

    def _append_pending(self) -> None:
        if self._pending_query:
            self._append(*self._pending_query)
            self._pending_query = None

    def _append(self, scores: Tensor, inside: Tensor | None, samples: Tensor | None) -> None:
        assert self._method.loss
        goal = self._goal if samples is None else self._goal.select(samples)
        loss = self._method.loss.of(scores, goal)
        if self._method.on_path_only and inside is not None:
            loss = loss.where(inside, math.nan)
        self._losses.append(loss)
        self._samples.append(samples)

    def _ragged_table(self) -> Tensor | None:
        """Samples took different numbers of steps, so each one's last step goes in the last row."""
        all_samples = torch.arange(len(self._goal.labels), device=self._losses[0].device)
        by_query = [all_samples if samples is None else samples for samples in self._samples]
        samples = torch.cat(by_query)
        if not len(samples):
            return None
        samples, order = samples.sort(stable=True)
        ends = torch.searchsorted(samples, samples, right=True)
        step_from_end = torch.arange(len(samples), device=samples.device) - ends  # The last is -1.
        steps = -int(step_from_end.min())
        table = self._losses[0].new_full((steps, len(all_samples)), math.nan)
        table[step_from_end, samples] = torch.cat(self._losses)[order]
        return table
