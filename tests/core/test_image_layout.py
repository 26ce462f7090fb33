"""Our attacks on windows and patches treat a picture alike, wherever its channels are."""

import pytest
import torch

from ioaf_adapters.analyses.arguments import problem_of
from ioaf_adapters.analyses.library_attacks import LibraryModel, square
from ioaf_adapters.attacks.random_search import RandomSearch
from ioaf_adapters.attacks.surrogate import Surrogate
from ioaf_adapters.core import losses
from ioaf_adapters.evaluation.task import Task


def our_search(problem, batch):
    start = problem.threat.clean
    return RandomSearch(Surrogate(problem), losses.logit_margin, 20, start, first=0.3)(batch)


def square_attack(problem, batch):
    model = LibraryModel(Surrogate(problem), batch)
    return square(model, losses.logit_margin, n_queries=20, p_init=0.3)


@pytest.mark.parametrize("attack", [our_search, square_attack])
def test_the_same_points_are_found_with_the_channels_last(attack, models, digits):
    x, y = digits(4)
    network = models("adversarial")

    def points_on(model, x):
        problem = problem_of(model, x, y, Task(eps=0.05), seed=0, batch_size=4)
        with problem.entered():
            return attack(problem, problem.batch(problem.all_rows))

    with_first = points_on(network, x)
    with_last = points_on(lambda x: network(x.movedim(3, 1)), x.movedim(1, 3))
    assert not torch.equal(with_first, x)
    assert torch.equal(with_last.movedim(3, 1), with_first)
