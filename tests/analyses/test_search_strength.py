"""Tests what makes the search strong: its budget, its surrogates and its losses."""

import functools
import math
import time

import numpy as np
import pytest
import torch
import torchattacks as ta
from oracle import Counter, broken, share
from test_repair import Apply
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations, zoo
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.analyses.search import attack
from ioaf_adapters.analyses.search.losses import LossChoice
from ioaf_adapters.core import Goal
from ioaf_adapters.zoo.networks import cnn
from ioaf_adapters.zoo.recipes import Recipe, train

BRIEF = {"trials": 3, "length": 1, "samples": 6, "queries": 500}
search = functools.partial(ioaf.search, progress=False)


def small(samples, *front):
    """Return a small network behind the `front` layers, with inputs that it labels correctly."""
    model = nn.Sequential(*front, nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4))
    x = torch.randn(samples, 20)
    return model, x, model[len(front) :](x).argmax(1)


@pytest.mark.parametrize(
    ("samples", "noise", "steer"),
    [(30, 0, False), (8, 0.05, False), (30, 0, True), (200, 0, True)],
)
def test_the_queries_keep_to_the_budget(samples, noise, steer):
    model, x, y = small(samples, Apply(lambda x: x + noise * torch.randn_like(x)))
    counter = Counter(model)
    queries = 3000 if noise else 500
    budget = {"queries": queries, "trials": 6}
    searched = search(counter, x, y, eps=0.1, bounds=None, steer=steer, budget=budget)
    assert searched.trials
    assert sum(counter.batches) == searched.queries <= queries * samples


def test_a_seed_gives_one_result_whatever_the_clock_says(monkeypatch):
    given = small(20)
    budget = {"queries": 400, "trials": 6, "length": 2}
    run = functools.partial(search, *given, eps=0.15, bounds=None, steer=False, budget=budget)
    first = run(seed=1)
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: 1e4 * clock())
    second = run(seed=1)
    assert torch.equal(first.adversarials, second.adversarials)
    assert [trial["attack"] for trial in first.trials] == [
        trial["attack"] for trial in second.trials
    ]
    again = first.attack.run(*given, progress=False)
    assert round(20 * (again.robust_accuracy - first.robust_accuracy)) == first.by_trials


def test_seconds_still_cut_an_attack_short():
    budget = {"seconds": 1e-6, "queries": math.inf, "trials": 2, "length": 1}
    searched = search(*small(8), eps=0.01, bounds=None, steer=False, budget=budget)
    assert {trial["state"] for trial in searched.trials} == {"out of time"}
    assert {trial["stage"]["queries"] for trial in searched.trials} == {None}


def test_what_only_a_trial_broke_is_kept_and_survives_a_resumption(tmp_path, monkeypatch):
    monkeypatch.setattr(attack, "run_stage", lambda *_: 0)  # as if each winner had no luck
    model, x, y = small(12)
    options = {"eps": 0.3, "bounds": None, "steer": False, "budget": BRIEF}
    first, second = (search(model, x, y, **options, storage=tmp_path / "log") for _ in range(2))
    assert first.by_trials == broken(model, first.adversarials, y).sum() > 0
    assert torch.equal(first.adversarials, second.adversarials)
    assert "trials" in str(second)


class Rounded(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network((x * 64).round() / 64)


def test_an_inline_defence_is_broken_and_the_saved_attack_keeps_the_surrogate(tmp_path):
    network, x, y = small(24)
    model = Rounded(network)
    searched = search(model, x[:12], y[:12], eps=1, bounds=None, steer=False, budget=BRIEF)
    searched.attack.save(tmp_path / "attack.json")
    loaded = AdaptiveAttack.load(tmp_path / "attack.json")
    assert loaded.stages == searched.attack.stages
    assert loaded.stages[0].surrogate.opening
    assert broken(model, loaded(model, x[12:], y[12:], progress=False), y[12:]).all()


def test_removal_tries_stock_layers():
    """Dropout at test time hides most of the gradient from any one pass."""
    network = nn.Linear(2000, 2, bias=False)
    network.weight.data = torch.stack([torch.ones(2000), -torch.ones(2000)])
    model = nn.Sequential(nn.Dropout(0.98), network)
    x = torch.full((6, 2000), 0.09)
    budget = BRIEF | {"queries": 2500, "trials": 1}
    searched = search(model, x, torch.zeros(6), eps=0.1, bounds=None, steer=False, budget=budget)
    assert "without layer '0'" in str(searched.attack)
    assert searched.robust_accuracy == 0


def test_logit_matching_takes_a_random_example_of_the_class():
    logits = torch.tensor([[9.0, 0, 0], [0, 1, 0], [0, 2, 0], [0, 30, 0]])
    choice = LossChoice("logit matching", "targeted")
    goal = Goal(torch.tensor([0]), rivals=torch.tensor([1]))
    distances = {float(choice.function(logits)(torch.zeros(1, 3), goal)) for _ in range(40)}
    assert distances == {1, 4, 900}


@pytest.mark.costly
@pytest.mark.slow
def test_repair_and_the_search_learn_a_substitute(digits, device):
    """The defence classifies edges that NumPy finds, so the identity's gradient leads nowhere."""

    def edges(x):
        return torch.from_numpy(np.hypot(*np.gradient(x.detach().cpu().numpy(), axis=(2, 3)))).to(x)

    model = nn.Sequential(Apply(edges), cnn(width=8)).to(device)
    train(model, Recipe(cnn, 1), *(part.to(device) for part in zoo.mnist("train")), lambda: None)
    x, y = digits(16)
    searched = search(model.eval(), x, y, eps=0.05, budget=BRIEF | {"queries": 800})
    repaired = ioaf.repair(model, x, y, eps=0.05, budget=800, progress=False)
    by_identity = nn.Sequential(mitigations.BPDA(edges), model[1]).eval()
    left_by_identity = share(~broken(model, ta.PGD(by_identity, 0.05, 0.0125, 40)(x, y), y))
    assert any("learned" in str(change) for change in searched.attack.changes)
    assert "learned" in repaired.steps[0].action
    assert share(~broken(model, searched.adversarials, y)) < left_by_identity
    assert share(~broken(model, repaired.adversarials, y)) < left_by_identity


def test_a_budget_for_no_trial_passes_nothing_in_silence():
    run = functools.partial(search, *small(20), eps=0.1, bounds=None)
    assert "no queries for a search" in str(run(budget={"queries": 5}))
    with pytest.raises(ValueError, match="pay for no trial") as raised:
        run(budget={"queries": 5}, steer=False)
    least = int(str(raised.value).split()[-3])
    searched = run(budget={"queries": least}, steer=False)
    assert 0 < len(searched.trials) < 12
    assert searched.queries <= 20 * least
