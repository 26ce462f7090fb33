"""The transfer attack of the sanity checks: its examples are made on other models.

If they break samples that the attack under test could not, the model's own gradients mislead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ...attacks import Attack, Problem, pgd
from ...core import Model, isolated, losses, state_of
from ...core.scores import ensemble_scores

_STEPS = 50


@contextmanager
def transferred(problem: Problem, sources: Sequence[Any]) -> Iterator[Attack]:
    """Yield PGD on the mean of the source models' log-probabilities, which has to fool them all.

    Run it inside the block, which restores the sources' state afterwards.
    """
    has_tags = problem.goal.has_tags
    models = [Model(source, source) for source in sources]
    for model in models:
        model.readout.tags = has_tags

    def forward(*arguments: Tensor) -> Tensor:
        return ensemble_scores([model.as_part(*arguments) for model in models], tags=has_tags)

    with isolated(state_of(tuple(sources)), problem.seed, insist=True):
        ensemble = Model(forward, tuple(sources), problem.model.device, problem.model.batch_size)
        ensemble.readout.tags = has_tags
        ensemble.readout.is_probability = False
        loss = losses.log_odds if has_tags else losses.cross_entropy
        yield partial(pgd, ensemble, steps=_STEPS, loss=loss)
