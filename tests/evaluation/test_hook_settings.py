"""Tests that a value which only a hook reads is a setting if the hook is a part of the model."""

from functools import partial

import pytest
import torch
from drivers import pgd
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.core import isolated, state_of

X = torch.linspace(0, 1, 16).view(4, 4)
Y = torch.tensor([0, 1, 2, 0])
LEVELS_SEEN = []


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.level = 1

    def forward(self, x):
        return self.layer(x)


def replaces_the_output(module, inputs, output):
    return output * module.level


def may_replace_the_output(module, inputs, output):
    return output * module.level if module.level < 0 else None


def changes_the_output_in_place(module, inputs, output):
    output.mul_(module.level)


def observes(module, inputs, output):
    LEVELS_SEEN.append(module.level)


def observes_and_returns_the_output(module, inputs, output):
    LEVELS_SEEN.append(module.level)
    return output


@pytest.mark.parametrize(
    ("hook", "evaluations"),
    [
        (replaces_the_output, 2),
        (may_replace_the_output, 2),
        (changes_the_output_in_place, 2),
        (observes, 1),
        (partial(observes), 1),
        (observes_and_returns_the_output, 1),
    ],
)
def test_a_value_that_a_hook_reads_splits_evaluations_if_the_hook_changes_the_scores(
    hook, evaluations
):
    torch.manual_seed(0)
    model = Network().eval()
    model.register_forward_hook(hook)
    with ioaf.audit(strict=True, probes=False) as run:
        for level, rows in [(1, slice(0, 2)), (-1, slice(2, 4))]:
            model.level = level
            pgd("foolbox", model, X[rows], Y[rows], steps=2, classes=3)
    assert len(run.report.evaluations) == evaluations


def test_a_hook_that_only_sometimes_returns_a_result_runs_in_our_queries():
    torch.manual_seed(0)
    model = Network().eval()
    model.level = -1
    model.register_forward_hook(may_replace_the_output)
    with isolated(state_of(model), seed=0):
        ours = model(X)
    assert torch.equal(ours, model(X))
