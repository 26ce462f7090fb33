"""Examples that are made on other models, alone or as an ensemble."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import Attack, Problem, pgd
from ...core import Model, as_logits, isolated, losses, state_of

_STEPS = 50


@contextmanager
def transferred(problem: Problem, sources: Sequence[Any]) -> Iterator[Attack]:
    """PGD on the mean of their log-probabilities, which has to fool them all."""
    has_tags, own = problem.goal.has_tags, problem.model
    models = [Model(each, each) for each in sources]
    for model in models:
        model.readout.tags = has_tags

    def ensemble(*given: Tensor) -> Tensor:
        tables = [as_logits(it.readout(it.forward(*given), len(given[0]))) for it in models]
        width = min(each.shape[1] for each in tables)  # a reject class is the last
        tables = tables if has_tags else [each[:, :width].log_softmax(1) for each in tables]
        return torch.stack(tables).mean(0)

    with isolated(state_of(tuple(sources)), problem.seed, insist=True):
        joint = Model(ensemble, tuple(sources), own.device, own.batch_size)
        joint.readout.tags, joint.readout.is_probability = has_tags, False
        loss = losses.log_odds if has_tags else losses.cross_entropy
        yield partial(pgd, joint, steps=_STEPS, loss=loss)
