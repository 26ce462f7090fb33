"""`early_stop` saves model work and changes no accuracy; watching costs two forward passes."""

import copy

import foolbox.attacks as fa
import oracle
import pytest
import torch
import torchattacks as ta
from drivers import LAST_ITERATE, LIBRARIES, audited, bare, findings, foolbox_model, pgd
from oracle import Calling, Observer, broken, share
from torch import nn

from ioaf_adapters.evaluation import watched_call


def rows(observer):
    return sum(len(points) for points, _ in observer.queries)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_same_samples_fall_for_less_work(library, models, digits):
    x, y = digits(48)
    full = Observer(models("standard"))
    thrifty = Observer(models("standard"))
    expected, _ = audited(lambda: pgd(library, full, x, y, 0.12, 40), probes=False)
    points, evaluation = audited(
        lambda: pgd(library, thrifty, x, y, 0.12, 40), early_stop=True, probes=False
    )
    assert rows(thrifty) < 0.6 * rows(full) and not findings(evaluation)
    assert torch.equal(broken(full, points, y), broken(full, expected, y))
    assert oracle.valid(points, x, 0.12).all()
    assert evaluation["accuracy"]["best_point"] == share(~broken(full, points, y)) > 0


@pytest.mark.parametrize("library", LAST_ITERATE)
def test_the_call_ends_when_none_are_left(library, models, digits):
    model = models("standard")
    x, y = digits(16)
    points, evaluation = audited(
        lambda: pgd(library, model, x, y, 0.3, 10**5), early_stop=True, probes=False
    )
    assert broken(model, points, y).all() and evaluation["accuracy"]["best_point"] == 0
    assert evaluation["queries"] < 100 * 16


def test_restarts_momentum_and_several_epsilons(models, digits):
    model = models("kwta")
    x, y = digits(24)

    def restarts():
        attack = fa.L2PGD(steps=10, rel_stepsize=0.3).repeat(3)
        return attack(foolbox_model(model, x), x, y, epsilons=3.0)[1]

    for attack in (restarts, lambda: ta.MIFGSM(model, 0.15, 0.03)(x, y)):
        (full, _), (points, evaluation) = (
            audited(attack, early_stop=stops, probes=False) for stops in (False, True)
        )
        assert torch.equal(broken(model, points, y), broken(model, full, y)) and not findings(
            evaluation
        )


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


@pytest.mark.parametrize("why", ["random", "other rows", "minimises the norm", "fix=True"])
def test_it_switches_itself_off_and_says_why(why, models, digits):
    model = {
        "random": models("random"),
        "other rows": nn.Sequential(Centring(), models("standard")),
    }
    model = model.get(why, models("standard")).eval()
    x, y = digits(8)

    def attack():
        return ta.DeepFool(model, 3)(x, y) if "norm" in why else pgd("torchattacks", model, x, y)

    options = {"probes": False, "fix": why != "fix=True"}
    points, evaluation = audited(attack, early_stop=True, **options)
    assert why in next(
        finding["message"]
        for finding in evaluation["findings"]
        if finding["code"] == "early-stop-off"
    )
    assert why == "random" or torch.equal(points, audited(attack, **options)[0])


@pytest.mark.parametrize("library", LIBRARIES)
def test_watching_adds_two_forward_passes_and_no_backward_pass(library, models, digits):
    def passes(run):
        backward = []

        def watch_gradient(x):
            if x.requires_grad:
                x.register_hook(lambda _: backward.append(1))

        model = Observer(Calling(copy.deepcopy(models("adversarial")), watch_gradient))
        run(lambda: pgd(library, model, *digits(16), steps=5))
        return len(model.queries), len(backward)

    forward, backward = passes(bare)
    assert passes(lambda attack: audited(attack, probes=False)) == (forward + 2, backward)


def test_an_error_of_ours_does_not_cost_the_spared_samples(models, digits, monkeypatch):
    model = models("standard")
    x, y = digits(8)
    monkeypatch.setattr(watched_call, "measure", lambda *_: 1 / 0)
    points, evaluation = audited(
        lambda: pgd("foolbox", model, x, y, 0.3), early_stop=True, strict=False
    )
    assert broken(model, points, y).all() and evaluation["verdict"] == "not_checked"
