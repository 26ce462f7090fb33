"""The attack's loss at each step of each sample, within one run."""

import math

import torch
from torch import Tensor

from ..core import Goal
from .call import Method


class Curves:
    def __init__(self, method: Method, goal: Goal) -> None:
        self._method = method
        self._goal = goal
        self._losses: list[Tensor] = []
        self._samples: list[Tensor | None] = []
        self._held: tuple[Tensor, Tensor | None, Tensor | None] | None = None

    def add(self, scores: Tensor, inside: Tensor | None, samples: Tensor | None = None) -> None:
        """Take one gradient query, of all samples in order unless `samples` names them."""
        self._release()
        if self._method.family == "observed":  # its loss is known only after the backward pass
            self._held = scores.clone(), inside, samples
        else:
            self._append(scores, inside, samples)

    def table(self) -> Tensor | None:
        """The losses, shape (steps, n). NaN where the loss is not known."""
        self._release()
        if any(samples is not None for samples in self._samples):
            return self._ragged()
        stride = self._method.averaged + self._method.skipped
        steps = len(self._losses) // stride
        if not steps:
            return None
        queries = torch.stack(self._losses[: steps * stride])
        if stride == 1:
            return queries
        return queries.unflatten(0, (steps, stride))[:, : self._method.averaged].mean(1)

    def _release(self) -> None:
        if self._held:
            self._append(*self._held)
            self._held = None

    def _append(self, scores: Tensor, inside: Tensor | None, samples: Tensor | None) -> None:
        assert self._method.loss
        goal = self._goal if samples is None else self._goal.select(samples)
        loss = self._method.loss.of(scores, goal)
        if self._method.on_path_only and inside is not None:
            loss = loss.where(inside, math.nan)
        self._losses.append(loss)
        self._samples.append(samples)

    def _ragged(self) -> Tensor | None:
        """Samples took different numbers of steps: each one's last step goes in the last row."""
        everyone = torch.arange(len(self._goal.labels), device=self._losses[0].device)
        samples = torch.cat([everyone if each is None else each for each in self._samples])
        if not len(samples):
            return None
        samples, order = samples.sort(stable=True)
        ends = torch.searchsorted(samples, samples, right=True)
        from_end = torch.arange(len(samples), device=samples.device) - ends
        table = self._losses[0].new_full((-int(from_end.min()), len(everyone)), math.nan)
        table[from_end, samples] = torch.cat(self._losses)[order]
        return table
