"""A search's budget has one set of defaults, and a stored search keeps the budget that it had."""

import math

import pytest
import torch
from torch import nn

from ioaf_adapters.analyses.arguments import problem_of
from ioaf_adapters.analyses.search.budget import Budget, budget_of
from ioaf_adapters.analyses.search.state import open_search, quiet
from ioaf_adapters.evaluation.task import Task

BY_THE_CLOCK = {"seconds": 5, "queries": math.inf, "length": 2, "trials": 8, "total_seconds": 150}


def opened(storage, budget):
    problem = problem_of(
        nn.Identity(), torch.eye(3), torch.arange(3), Task(eps=0.1), seed=0, batch_size=3
    )
    with quiet():
        return open_search(storage, problem, steer=False, budget=budget_of(budget))


def test_a_limit_in_seconds_changes_no_other_default():
    assert budget_of({"seconds": 5}) == Budget(seconds=5)


@pytest.mark.parametrize("name", ["length", "trials", "samples"])
def test_of_the_counts_only_queries_may_be_infinite(name):
    assert budget_of({"queries": math.inf}).queries == math.inf
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        budget_of({name: math.inf})


def test_a_search_that_was_stored_by_the_clock_goes_on_by_the_clock(tmp_path):
    state, _ = opened(tmp_path / "search.log", BY_THE_CLOCK)
    state.decide("rows 0", lambda: [2, 0, 1])
    state, budget = opened(tmp_path / "search.log", {"seconds": 5})
    assert budget == budget_of(BY_THE_CLOCK)
    assert state.decide("rows 0", list) == [2, 0, 1]

    state, budget = opened(tmp_path / "search.log", {"seconds": 5, "queries": 100})
    assert budget == Budget(seconds=5, queries=100)
    assert state.decide("rows 0", list) == []


def test_a_search_without_a_limit_on_queries_resumes_under_the_same_budget(tmp_path):
    given = {"seconds": 5, "queries": math.inf}
    state, first = opened(tmp_path / "search.log", given)
    state.decide("rows 0", lambda: [2, 0, 1])
    state, second = opened(tmp_path / "search.log", given)
    assert first == second == Budget(seconds=5, queries=math.inf)
    assert state.decide("rows 0", list) == [2, 0, 1]
