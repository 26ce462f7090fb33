"""A task is checked once, survives as plain data, and reaches every analysis whole."""

import inspect
import json
import math
import re

import numpy as np
import pytest
import torch
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.analyses import arguments
from ioaf_adapters.evaluation.task import ARGUMENTS, Task

ANALYSES = [
    ioaf.repair,
    ioaf.search,
    ioaf.sanity_checks,
    ioaf.binarization_test,
    ioaf.masking_metrics,
    ioaf.check_examples,
]
OTHER_FUNCTIONS = [ioaf.patch_all, ioaf.patch, ioaf.audit, ioaf.watch, AdaptiveAttack.run]

# Each value differs from its default.
STATED = {
    "eps": 0.25,
    "norm": "L2",
    "bounds": (-1, None),
    "reject": 2,
    "targets": 1,
    "mask": torch.tensor([True, False]),
    "integer": np.array([False, True]),
    "args": (torch.zeros(3),),
    "manipulation": torch.add,
    "shape": (2,),
    "margin": lambda output, y: output,
    "ignore_index": 255,
}
# A margin excludes the other ways to say what a success is, so each case leaves one side out.
LEFT_OUT = [("margin",), ("reject", "targets", "ignore_index")]


class Reached(Exception):
    """Carries the task that an analysis has made of its arguments."""


@pytest.mark.parametrize("left_out", LEFT_OUT)
@pytest.mark.parametrize("analysis", ANALYSES)
def test_each_analysis_passes_on_every_argument_of_a_task(analysis, left_out, monkeypatch):
    def stop(model, x, y, task, **options):
        raise Reached(task)

    monkeypatch.setattr(arguments, "problem_of", stop)
    stated = {name: STATED[name] for name in ARGUMENTS if name not in left_out}
    positional = [nn.Identity(), None, None]
    if analysis is ioaf.check_examples:
        positional.append(None)
        stated.update(manipulation=None, shape=None)
    with pytest.raises(Reached) as caught:
        analysis(*positional, **stated)
    (task,) = caught.value.args
    for name, value in stated.items():
        assert getattr(task, name) is value, name


@pytest.mark.parametrize("function", ANALYSES + OTHER_FUNCTIONS)
def test_each_public_function_explains_each_argument(function):
    headings = re.findall(r"^([\w, ]+): ", inspect.getdoc(function), re.MULTILINE)
    explained = {name for heading in headings for name in heading.split(", ")}
    assert inspect.signature(function).parameters.keys() - {"self"} <= explained


def test_a_task_comes_back_from_json_and_asks_for_what_it_has_lost():
    stored = json.loads(json.dumps(Task(**STATED | {"margin": None}).to_dict()))
    assert stored["mask"] == [True, False]
    assert stored["needs"] == ["args", "manipulation"]
    loaded = Task.from_dict(stored)
    with pytest.raises(TypeError, match="manipulation=, which it needs again"):
        loaded.completed({"args": STATED["args"]})
    whole = loaded.completed({"args": STATED["args"], "manipulation": torch.add})
    assert whole.to_dict() == stored


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("eps", -1, "not negative"),
        ("eps", math.nan, "finite"),
        ("eps", "8/255", "eps must be a number"),
        ("eps", True, "eps must be a number"),
        ("eps", torch.tensor([0.1, math.inf]), "each value of eps"),
        ("norm", "L7", "unknown norm"),
        ("bounds", (1, 0), "from low to high"),
        ("bounds", (0, "1"), "two numbers"),
        ("bounds", (0, math.nan), "two numbers"),
        ("bounds", 1, "two numbers"),
    ],
)
def test_every_way_to_state_a_task_refuses_a_value_in_the_same_words(name, value, message):
    stated = {"eps": 0.1, "norm": "Linf", "bounds": (0, 1), name: value}
    attempts = [
        lambda: ioaf.repair(nn.Identity(), torch.eye(2), torch.arange(2), **stated),
        lambda: ioaf.watch(**stated),
        lambda: Task.from_dict({"reject": None, **stated}),
    ]
    errors = set()
    for attempt in attempts:
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            attempt()
        errors.add(repr(caught.value))
    assert len(errors) == 1
