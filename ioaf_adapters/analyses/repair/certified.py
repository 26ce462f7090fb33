"""Reads the flags of the samples that a verifier has certified.

A repair spends little on those samples: one step in the place of plain PGD, and then only its
first descents on the best surrogate. If one of them falls, it trusts none of the flags any more.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from ...attacks import Problem
from ...core import CPU, as_tensor, is_broken, on_host


def flags_of(certified: Any, problem: Problem, x: Any) -> Tensor | None:
    """Return the argument `certified` as a flag for each of the problem's samples, on the CPU."""
    if certified is None:
        return None
    if problem.goal.is_by_pixel:
        raise ValueError("certified is for whole samples, and a segmentation counts pixels")
    if _may_shuffle(x):
        raise ValueError(
            "certified has its flags in the order of the samples, and this DataLoader may shuffle "
            "them. Pass shuffle=False"
        )
    try:
        flags = as_tensor(certified).to(CPU)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"certified must be an array of flags, not {certified!r:.60}") from None
    if flags.shape not in ((len(problem),), (len(problem), 1)):
        raise ValueError(
            f"certified has shape {tuple(flags.shape)}, and needs True or False for each of the "
            f"{len(problem)} samples"
        )
    if ((flags != 0) & (flags != 1)).any():
        raise ValueError(
            "certified must hold True or False for each sample, and no radii or sample numbers. "
            "From certified radii, pass `radii >= eps`"
        )
    return flags.flatten() != 0


def _may_shuffle(x: Any) -> bool:
    if not isinstance(x, DataLoader) or isinstance(x.dataset, IterableDataset):
        return False
    sampler = getattr(x.batch_sampler, "sampler", x.sampler)
    return not isinstance(sampler, SequentialSampler)


def in_doubt(problem: Problem, certified: Tensor | None) -> np.ndarray:
    """Return the unbroken rows that no certificate settles."""
    survivors = problem.unbroken
    if certified is not None and not (certified & is_broken(problem.best.robust).cpu()).any():
        survivors = survivors[~certified[survivors]]
    return on_host(survivors)


def uncertified_first(certified: Tensor) -> Tensor:
    """Return the rows in an order that lets each kind fill whole batches."""
    return certified.to(torch.uint8).argsort(stable=True)
