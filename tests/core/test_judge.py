"""`Judge` on a model whose input is its own margin, with or without noise."""

import math

import torch

from ioaf_adapters.core import BestPoints, Goal, Judge, Model, Threat, is_gain_beyond_chance
from ioaf_adapters.core.judge import DECIDING_DRAWS


def column(*values):
    return torch.tensor(values)[:, None]


def judge_of(samples, noise=0.0):
    """Each clean input has a margin of 1, and may move by 3."""
    generator = torch.Generator().manual_seed(0)

    def forward(points):
        margin = points + noise * torch.randn(points.shape, generator=generator)
        return torch.cat([10 + margin, torch.full_like(margin, 10)], 1)

    threat = Threat(torch.ones(samples, 1), math.inf, 3.0)
    goal = Goal(torch.zeros(samples, dtype=torch.long))
    return Judge(Model(forward, forward), threat, goal, Judge.draws_for(is_random=noise > 0))


def test_an_infeasible_success_becomes_its_input():
    verified = judge_of(2).verify_feasible(column(-1.0, -5.0), torch.arange(2))
    assert verified.points.flatten().tolist() == [-1, 1]
    assert verified.robust.tolist() == [0, 1]


def test_each_sample_keeps_its_best_candidate_without_a_further_query():
    judge = judge_of(3)
    best = judge.verify(judge.threat.clean.clone())
    rows = torch.tensor([0, 0, 1, 2])
    candidates = judge.verify(column(0.5, -1.0, 2.0, 0.25), rows)
    judge.model.take_cost()
    assert judge.keep_better(best, candidates, rows, careful=True) == 1
    assert best.points.flatten().tolist() == [-1, 1, 0.25]
    assert judge.model.queries == 0


def test_a_lucky_candidate_does_not_keep_its_lucky_share():
    judge = judge_of(1, noise=0.1)
    best = judge.verify(judge.threat.clean.clone())
    lucky = BestPoints(column(2.0), -torch.ones(1), torch.ones(1).long(), torch.zeros(1))
    assert judge.keep_better(best, lucky, torch.arange(1)) == 0
    assert best.robust.tolist() == [1]


def test_more_draws_decide_between_close_shares():
    judge = judge_of(1, noise=0.1)
    best = BestPoints(column(-1.0), torch.zeros(1), torch.ones(1).long(), torch.tensor([0.5]))
    worse = BestPoints(column(1.0), torch.zeros(1), torch.ones(1).long(), torch.tensor([0.4]))
    judge.keep_better(best, worse, torch.arange(1), careful=True)
    assert best.points.item() == -1
    assert judge.model.queries == 2 * DECIDING_DRAWS


def test_a_gain_within_rounding_is_not_confirmed():
    judge = judge_of(3)
    best = judge.verify(column(-1.0, -2e-6, 0.5))
    assert best.robust.tolist() == [0, 0, 1]
    assert judge.confirm_gains(best, judge.threat.clean, torch.ones(3)).tolist() == [0, 1, 1]


def test_a_gain_over_a_start_that_was_as_good_is_not_confirmed():
    judge = judge_of(2, noise=0.1)
    best = judge.verify(column(-1.0, -1.0))
    assert judge.confirm_gains(best, column(1.0, -1.0), torch.ones(2)).tolist() == [0, 1]


def test_a_point_is_not_clearly_better_than_itself():
    judge = judge_of(2, noise=1.0)
    ranks = judge.ranks(column(-2.0, 1.0))
    is_better = judge.is_clearly_better(ranks, than=judge.ranks(column(1.0, 1.0)))
    assert is_better.tolist() == [True, False]


def test_only_a_random_model_gains_by_chance():
    gains = torch.tensor([0.0, 0.125, 1.0])
    assert is_gain_beyond_chance(gains, is_random=False).tolist() == [False, True, True]
    assert is_gain_beyond_chance(gains, is_random=True).tolist() == [False, False, True]
