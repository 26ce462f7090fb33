"""Keeps some samples from the search, to show how its attack does on those that it never saw."""

import torch
from torch import Tensor

from ...attacks import Problem
from ...core import CPU

_LEAST_TO_HOLD_OUT = 200  # samples; with that many, half or more are kept from the search
_MOST_SEARCHED = 1000  # samples


def split(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return the rows to search on, and those to hold out."""
    if len(problem) < _LEAST_TO_HOLD_OUT:
        return problem.all_rows, problem.all_rows[:0]
    generator = torch.Generator(CPU).manual_seed(problem.seed)
    order = torch.randperm(len(problem), generator=generator, device=CPU)
    count = min(len(problem) // 2, _MOST_SEARCHED)
    return order[:count], order[count:]
