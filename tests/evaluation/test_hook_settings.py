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


def passes_inplace(module, inputs, output):
    nn.functional.threshold(output, module.level, 0.0, inplace=True)
    return output


def calls_an_in_place_function(module, inputs, output):
    nn.functional.threshold_(output, module.level, 0.0)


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
        (passes_inplace, 2),
        (calls_an_in_place_function, 2),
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


@pytest.mark.parametrize(
    "hook", [may_replace_the_output, passes_inplace, calls_an_in_place_function]
)
def test_a_hook_that_may_change_the_scores_runs_in_our_queries(hook):
    torch.manual_seed(0)
    model = Network().eval()
    model.level = -0.1
    model.register_forward_hook(hook)
    with isolated(state_of(model), seed=0):
        ours = model(X)
    assert torch.equal(ours, model(X))


def drops_classes(module, inputs, output):
    output[:, module.dropped] = 0


def test_a_list_that_only_an_in_place_hook_reads_is_a_setting():
    model = Network().eval()
    model.register_forward_hook(drops_classes)
    with ioaf.audit(strict=True, probes=False) as run:
        for dropped, rows in [([0], slice(0, 2)), ([1], slice(2, 4))]:
            model.dropped = dropped
            pgd("foolbox", model, X[rows], Y[rows], steps=2, classes=3)
    assert len(run.report.evaluations) == 2
