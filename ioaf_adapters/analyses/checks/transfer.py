"""The transfer attack of the sanity checks: its examples are made on other models.

If they break samples that the attack under test could not, the model's own gradients mislead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import Attack, Problem, pgd
from ...core import Criterion, Model, References, isolated, losses, state_of
from ...core.scores import ensemble_scores
from ..arguments import on_model

_STEPS = 50


@contextmanager
def transferred(problem: Problem, sources: Sequence[Any]) -> Iterator[Attack]:
    """Yield PGD on the mean of the source models' log-probabilities, which has to fool them all.

    Under a stated margin, it descends the mean of their margins. Run it inside the block, which
    restores the sources' state afterwards.
    """
    criterion = problem.model.readout.criterion
    if criterion:
        ensemble = _judged_by(criterion, problem, sources)
    else:
        ensemble = _of_classifiers(problem, sources)
    loss = losses.log_odds if problem.goal.has_tags else losses.cross_entropy
    with isolated(state_of(tuple(sources)), problem.seed, insist=True):
        yield partial(pgd, ensemble, steps=_STEPS, loss=loss)


def _on_tensors(problem: Problem, source: Any) -> Callable[..., Any]:
    return on_model(problem, source).model.forward


def _of_classifiers(problem: Problem, sources: Sequence[Any]) -> Model:
    has_tags = problem.goal.has_tags
    models = [Model(_on_tensors(problem, source), source) for source in sources]
    for model in models:
        model.readout.tags = has_tags

    def forward(*arguments: Tensor) -> Tensor:
        return ensemble_scores([model.as_part(*arguments) for model in models], tags=has_tags)

    ensemble = Model(forward, tuple(sources), problem.model.device, problem.model.batch_size)
    ensemble.readout.tags = has_tags
    ensemble.readout.is_probability = False
    return ensemble


def _judged_by(criterion: Criterion, problem: Problem, sources: Sequence[Any]) -> Model:
    functions = [_on_tensors(problem, source) for source in sources]

    def forward(*arguments: Tensor) -> list[Any]:
        return [function(*arguments) for function in functions]

    ensemble = Model(forward, tuple(sources), problem.model.device, problem.model.batch_size)
    ensemble.readout.criterion = _MeanOverSources(criterion)
    return ensemble


class _MeanOverSources(Criterion):
    """Judges a list with each source's output, by the mean of another criterion's tables."""

    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion

    def __call__(self, output: Any, references: References, rows: int) -> Tensor:
        return torch.stack([self._criterion(part, references, rows) for part in output]).mean(0)
