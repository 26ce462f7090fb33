"""On a linear model, every task reaches the optimum that its weights give."""

import linear
import pytest
import torch

import ioaf_adapters as ioaf
from ioaf_adapters.adaptive import AdaptiveAttack

QUIET = {"progress": False}


def is_real(result, task):
    survivors = task.survives(result.adversarials)
    assert task.allows(result.adversarials).all()
    assert result.robust_accuracy == pytest.approx(survivors.float().mean().item())
    return survivors


@pytest.mark.costly_except("eps by", "L0", "targets")
@pytest.mark.parametrize("name", linear.NAMES)
@pytest.mark.slow
def test_repair_reaches_the_optimum(name):
    task = linear.task(name)
    result = ioaf.repair(task.model, task.x, task.y, batch_size=25, **task.arguments, **QUIET)
    assert 0 < task.robust.sum() < len(task.x)
    assert torch.equal(is_real(result, task), task.robust)
    assert not result.remaining and result.report.evaluations[0].verdict != "invalid"


@pytest.mark.costly_except("targets")
@pytest.mark.parametrize(
    "name",
    [
        "one probability",
        "tags",
        "targets",
        "detector",
        "mask",
        "eps by sample, L2",
        "L0",
        "integer type",
        "further inputs",
        "subspace",
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("short_convergence")
def test_the_checks_raise_no_alarm(name):
    task = linear.task(name)
    result = ioaf.sanity_checks(task.model, task.x, task.y, **task.arguments, **QUIET)
    assert {each.status for each in result.checks.values()} <= {"clear", "not_applicable"}
    assert (is_real(result, task) >= task.robust).all()
    measured = ioaf.masking_metrics(
        task.model, task.x, task.y, reference=task.model, **task.arguments
    )
    length = measured.metrics["gradient_norm"]
    assert length.mean == length.reference > 0


@pytest.mark.costly_except("False")
@pytest.mark.parametrize("steer", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "one probability",
        "tags as probabilities",
        "targets",
        "detector",
        "eps by feature",
        "added flags",
        "further inputs",
        "subspace",
    ],
)
@pytest.mark.slow
def test_the_search_finds_real_examples(name, steer):
    task, budget = linear.task(name), {"trials": 3, "seconds": 0.004, "length": 1}
    found = ioaf.search(
        task.model, task.x, task.y, steer=steer, budget=budget, **task.arguments, **QUIET
    )
    survivors = is_real(found, task)
    assert torch.equal(survivors, task.robust) if steer else (survivors >= task.robust).all()
    assert found.trials and all(each["state"] != "crashed" for each in found.trials)


@pytest.mark.costly_except("targets")
@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("eps by feature", []),
        ("mixed table", []),
        ("targets", ["targets"]),
        ("detector", ["reject"]),
        ("eps by sample", ["eps"]),
        ("further inputs", ["args"]),
        ("subspace", ["manipulation"]),
    ],
)
@pytest.mark.slow
def test_a_saved_attack_keeps_its_task_or_asks_for_it(name, needs, tmp_path):
    task, budget = linear.task(name), {"trials": 1, "seconds": 0.002, "length": 1}
    given = task.model, task.x, task.y
    ioaf.search(*given, budget=budget, **task.arguments, **QUIET).attack.save(
        tmp_path / "attack.json"
    )
    attack = AdaptiveAttack.load(tmp_path / "attack.json")
    if needs:
        with pytest.raises(TypeError, match=f"{needs[0]}=, which it needs again"):
            attack.run(*given, **QUIET)
    result = attack.run(*given, **{each: task.arguments[each] for each in needs}, **QUIET)
    assert torch.equal(is_real(result, task), task.robust)


@pytest.mark.costly_except("tags")
@pytest.mark.parametrize(
    "name", ["tags", "eps by sample", "further inputs", "subspace", "detector"]
)
def test_a_stored_repair_resumes_its_own_task_alone(name, tmp_path):
    task = linear.task(name)
    options = task.arguments | QUIET | {"storage": tmp_path / "repair.npz"}
    ioaf.repair(task.model, task.x, task.y, budget=5, **options)
    assert torch.equal(
        is_real(ioaf.repair(task.model, task.x, task.y, **options), task), task.robust
    )
    mask = torch.arange(options.get("shape", [linear.FEATURES])[0]) > 0
    with pytest.raises(ValueError, match="holds a repair that differs"):
        ioaf.repair(task.model, task.x, task.y, **options | {"mask": mask})


def test_a_manipulations_result_has_both_the_inputs_and_the_perturbations():
    task = linear.task("subspace")
    result = ioaf.repair(task.model, task.x, task.y, **task.arguments, **QUIET)
    assert result.perturbations.shape == (linear.SAMPLES, 5)
    assert torch.equal(
        task.arguments["manipulation"](task.x, result.perturbations), result.adversarials
    )


def test_one_sample_tells_a_logit_from_a_probability():
    model, x = torch.nn.Linear(2, 1).eval(), torch.tensor([[0.5, 0.5]])
    model.weight.data.fill_(1), model.bias.data.fill_(-0.7)  # a logit of 0.3
    for each in (model, torch.nn.Sequential(model, torch.nn.Sigmoid())):
        found = (ioaf.repair(each, x, torch.ones(1), eps=eps, **QUIET) for eps in (0.14, 0.16))
        assert [it.robust_accuracy for it in found] == [1, 0]


X, Y = torch.rand(6, 6), torch.arange(6) % 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eps": torch.rand(6)}, "for the 6 samples or for as many features"),
        ({"eps": torch.rand(5)}, "eps has shape .5,., which does not broadcast"),
        ({"eps": -torch.rand(6, 1)}, "0 or more"),
        ({"eps": 1.5, "norm": "L0"}, "whole number"),
        ({"eps": torch.arange(6)[None], "norm": "L0"}, "cannot vary by feature"),
        ({"eps": 1, "norm": "L0", "bounds": None}, "L0 needs finite bounds"),
        ({"mask": torch.rand(6)}, "mask must hold True or False"),
        ({"mask": torch.zeros(6)}, "mask allows no change"),
        ({"mask": "left"}, "mask must be a tensor"),
        ({"integer": True}, "no whole numbers in x"),
        ({"targets": Y}, "targets are the true labels"),
        ({"targets": Y[:4]}, "targets has shape"),
        ({"targets": 7}, "the model has 3 outputs"),
        ({"args": X}, "args must be a tuple"),
        ({"args": (X[:2],)}, r"args\[0\] has shape .2, 6."),
        ({"shape": (2,)}, "no manipulation was given"),
        ({"manipulation": "add"}, "must be a function"),
        ({"manipulation": torch.add, "shape": (0,)}, "one sample's delta"),
        ({"manipulation": lambda x, delta: (x + delta)[:1]}, "a tensor of 6 rows"),
        ({"manipulation": lambda x, delta: x + delta - 1}, "leaves the bounds"),
        ({"reject": lambda output: output}, "one score for each of 6 rows"),
        ({"y": torch.ones(6, 4)}, "4 tags, and the model 3 outputs"),
        ({"y": torch.ones(6, 3), "reject": 2}, "these labels are tags"),
    ],
)
def test_a_task_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ioaf.repair(torch.nn.Linear(6, 3), X, **{"y": Y, "eps": 0.1} | changes, **QUIET)


@pytest.mark.parametrize("name", ["one logit", "one probability"])
@pytest.mark.parametrize("wrapper", ["EOT", "Differentiable", "Rescaled", "Margin"])
def test_the_mitigations_take_a_single_output(wrapper, name):
    task, is_margin = linear.task(name), wrapper == "Margin"
    model = getattr(ioaf.mitigations, wrapper)(task.model, *(task.x, task.y) * is_margin)
    scores, sign = model(x := task.x.clone().requires_grad_()), 1 - 2 * task.y[:, None]
    if is_margin:
        loss = torch.nn.functional.cross_entropy(scores, task.y.long())
    else:
        assert scores.shape == task.model(x).shape
        assert torch.equal(scores.flatten() > 0.5 * (name == "one probability"), task.y > 0)
        loss = (scores.view(-1, 1) * sign).sum()
    points = (task.x + 0.04 * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1)
    assert torch.equal(task.survives(points), task.robust)
