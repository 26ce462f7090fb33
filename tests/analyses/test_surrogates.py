"""Repair and the minimum distances get every surrogate that the one chooser knows.

Each defence here leaves a twin that is open to gradients, and the twin is the oracle.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from flawed import Around
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters.attacks import Problem
from ioaf_adapters.attacks.minimum_norm import BRIEF, Nearest, minimise
from ioaf_adapters.attacks.surrogates import Effort, choose_surrogates
from ioaf_adapters.core import Goal, Model, Threat

LEVEL = 1 / 255


class Layer(nn.Module):
    """Makes a layer of a function, so that it can be swapped."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear_classifier(features):
    """Return a linear model whose classes meet in the middle of the box."""
    layer = nn.Linear(features, 4)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer).eval()


def problem_of(model, x, y, eps):
    return Problem(Model(model, model), Threat(x, np.inf, eps, 0.0, 1.0), Goal(y), seed=0)


def exact_distances(layer, x, y):
    """Bisect each sample's radius on the exact robustness of a linear layer."""
    low = torch.zeros(len(x))
    high = torch.ones(len(x))
    for _ in range(20):
        middle = (low + high) / 2
        is_robust = oracle.linear_robust(layer, x, y, middle[:, None, None])
        low = middle.where(is_robust, low)
        high = high.where(is_robust, middle)
    return high


def wrong_backward(x):
    return x.detach() + (x - x.detach()).flip(-1)


def detour(x):
    return torch.from_numpy(np.round(x.detach().numpy() / LEVEL) * LEVEL)


def hard_label(scores):
    return functional.one_hot(scores.argmax(1), 4).float()


INLINE_DEFENCES = {
    "round": {"before": lambda x: (x / LEVEL).round() * LEVEL},
    "cast": {"before": lambda x: (x / LEVEL + 0.5).to(torch.uint8) * LEVEL},
    "detach": {"before": torch.Tensor.detach},
    "numpy": {"before": detour},
    "wrong backward": {"before": wrong_backward},
    "hard label": {"after": hard_label},
}


# At an eps as large as the last, every surrogate breaks every sample, so trials cannot rank them.
@pytest.mark.parametrize(
    ("name", "eps"), [*((name, LEVEL) for name in INLINE_DEFENCES), ("wrong backward", 0.3)]
)
def test_an_inline_defence_moves_the_minimum_distances_by_a_level_at_most(name, eps):
    twin = linear_classifier(192)
    model = Around(twin, **INLINE_DEFENCES[name])
    x = torch.randint(256, (6, 3, 8, 8)) * LEVEL
    y = twin(x).argmax(1)
    problem = problem_of(model, x, y, eps)
    with problem.entered():
        nearest = Nearest(problem)
        minimise(nearest, BRIEF)
    assert oracle.broken(model, nearest.points, y).all()
    excess = oracle.distance(nearest.points, x) - exact_distances(twin[1], x, y)
    assert excess.abs().max() <= LEVEL


@pytest.mark.slow
@pytest.mark.costly
def test_the_sanity_checks_report_those_distances():
    twin = linear_classifier(192)
    model = Around(twin, **INLINE_DEFENCES["round"])
    x = torch.randint(256, (4, 3, 8, 8)) * LEVEL
    y = twin(x).argmax(1)
    checked = ioaf.sanity_checks(model, x, y, eps=2 * LEVEL, progress=False)
    reported = torch.tensor(checked.checks["eps_monotonic"].distances)
    assert (reported - exact_distances(twin[1], x, y)).abs().max() <= LEVEL


def test_repair_learns_a_substitute_where_the_identity_misleads():
    """NumPy swaps and inverts the colour channels, which a linear layer could do as well."""

    def recolour(x):
        return torch.from_numpy(1 - np.roll(x.detach().numpy(), 1, axis=1))

    classifier = linear_classifier(192)
    model = nn.Sequential(Layer(recolour), classifier).eval()
    x = torch.rand(24, 3, 8, 8)
    y = model(x).argmax(1)
    result = ioaf.repair(model, x, y, eps=0.015, budget=150, progress=False)
    exact = oracle.linear_robust(classifier[1], recolour(x), y, 0.015)
    assert 0 < oracle.share(exact) < 0.8
    assert torch.equal(~oracle.broken(model, result.adversarials, y), exact)
    assert "BPDA by a learned" in result.steps[0].action
    assert "substitute=" in result.steps[0].how
    assert not result.remaining


def test_i1_remains_where_random_search_outdoes_a_learned_gradient():
    """The whole classifier runs in NumPy, and a small network imitates it only roughly."""
    network = nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    ).requires_grad_(False)
    x = torch.rand(64, 32)
    network[-1].bias -= network(x).mean(0)

    def in_numpy(x):
        values = x.detach().numpy()
        for layer in network[::2]:
            scores = values @ layer.weight.numpy().T + layer.bias.numpy()
            values = scores.clip(0)
        return torch.from_numpy(scores)

    model = nn.Sequential(Layer(in_numpy)).eval()
    result = ioaf.repair(model, x, network(x).argmax(1), eps=0.02, budget=2000, progress=False)
    assert "BPDA by a learned" in result.steps[0].action
    assert any(step.gain for step in result.steps if "without gradients" in step.action)
    assert "I1" in result.remaining


def chosen_changes(model, x, effort):
    problem = problem_of(model, x, model(x).argmax(1), eps=0.03)
    with problem.entered():
        choice = choose_surrogates(problem, problem.all_rows, effort)
    return [change.kind for change in choice.by_layers.surrogate.changes]


def test_nothing_is_trained_where_the_identity_fits(monkeypatch):
    optimisers = []
    monkeypatch.setattr(torch.optim, "Adam", lambda *arguments: optimisers.append(arguments))
    model = nn.Sequential(Layer(detour), linear_classifier(192)).eval()
    assert chosen_changes(model, torch.rand(8, 3, 8, 8), Effort.MEDIUM) == ["identity"]
    assert not optimisers


@pytest.mark.parametrize("effort", [Effort.MEDIUM, Effort.HIGH])
def test_a_random_layer_gets_a_substitute_although_its_noise_exceeds_eps(effort):
    weights = torch.randn(20, 12).numpy()

    def noisy_features(x):
        return torch.from_numpy((x.detach() + 0.1 * torch.randn_like(x)).numpy() @ weights)

    model = nn.Sequential(Layer(noisy_features), nn.Linear(12, 4)).eval()
    assert {"conv1", "conv2"} & set(chosen_changes(model, torch.rand(16, 20), effort))


def test_the_seconds_of_a_search_also_limit_its_trials_of_surrogates(monkeypatch):
    """A clock that gains a second at each reading ends every descent at once."""
    ticks = itertools.count()
    monkeypatch.setattr(
        "ioaf_adapters.attacks.problem.time", SimpleNamespace(monotonic=ticks.__next__)
    )
    model = Around(linear_classifier(192), **INLINE_DEFENCES["round"])
    x = torch.rand(8, 3, 8, 8)
    y = model(x).argmax(1)

    def queries_under(seconds):
        problem = problem_of(model, x, y, eps=1e-4)
        problem.trial_seconds = seconds
        with problem.entered():
            choose_surrogates(problem, problem.all_rows, Effort.HIGH)
        return problem.model.queries

    assert queries_under(0.01) < 0.7 * queries_under(np.inf)


@pytest.mark.parametrize("effort", [Effort.MEDIUM, Effort.HIGH])
def test_a_substitute_that_does_not_fit_is_no_gradient(effort):
    """Otherwise repair would follow it, and take I1 for cleared."""

    def scramble(x):
        return torch.from_numpy(np.sin(1e4 * x.detach().numpy()[:, :12]))

    model = nn.Sequential(Layer(scramble), nn.Linear(12, 4)).eval()
    assert chosen_changes(model, torch.rand(16, 20), effort) == []
