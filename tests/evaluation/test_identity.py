"""Tests what tells evaluations apart, and the model digests that stored files hold."""

from functools import partial

import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from drivers import art_classifier, audited, foolbox_model, generate, pgd
from foolbox import criteria
from foolbox.attacks import LinfPGD
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations
from ioaf_adapters.evaluation.identity import Site
from ioaf_adapters.zoo.networks import KWinners, Scale

X = torch.linspace(0, 1, 16).view(4, 4)
Y = torch.tensor([0, 1, 2, 0])


def network():
    model = nn.Sequential(nn.Linear(4, 4), KWinners(0.5), Scale(2.0), nn.Linear(4, 3)).eval()
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 5 - 2).view_as(weight) / 4
    return model


# Release 9902b61 wrote these digests.
DIGESTS = {
    "263a264f": lambda model: model,
    "61b34111": lambda model: mitigations.Logits(model, "3"),
    "8ee13ed4": lambda model: mitigations.EOT(mitigations.Rescaled(model), 2),
    "9489c167": lambda model: mitigations.Margin(model, X, Y, place=1),
    "812e78b4": lambda model: nn.Sequential(mitigations.BPDA(Scale(1.0), width=0.1), model).eval(),
}


@pytest.mark.parametrize("digest", DIGESTS)
def test_a_stored_model_digest_is_still_the_models(digest):
    model = DIGESTS[digest](network())
    for library in ("foolbox", "art", "cleverhans"):
        _, evaluation = audited(partial(pgd, library, model, X, Y, classes=3), probes=False)
        assert evaluation["model"] == digest


def test_our_own_analyses_give_the_users_line():
    result = ioaf.repair(network(), X, Y, eps=0.1, progress=False)
    assert "test_identity.py:" in result.report.evaluations[0].site


def test_a_targeted_and_an_untargeted_call_on_one_line_stay_apart():
    model = foolbox_model(network(), X)
    with ioaf.audit(strict=True) as run:
        for kind in (criteria.Misclassification, criteria.TargetedMisclassification):
            LinfPGD(steps=2)(model, X, kind(Y), epsilons=0.1)
    assert [row.targeted for row in run.report.evaluations] == [False, True]


def test_batches_with_an_eps_for_each_sample_stay_together():
    model = network()
    with ioaf.audit(strict=True) as run:
        for largest in (0.125, 0.25):
            eps = np.linspace(0.01, largest, 4, dtype="float32")[:, None].repeat(4, 1)
            classifier = art_classifier(model, X, classes=3)
            generate(FastGradientMethod(classifier, eps=eps, eps_step=eps), X, Y)
    assert [(row.samples, row.eps) for row in run.report.evaluations] == [(8, 0.25)]


def test_a_site_does_not_show_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "ann"))
    site = Site(str(tmp_path / "ann" / "attacks" / "pgd.py"), 12, 0)
    (tmp_path / "ann").mkdir()
    monkeypatch.chdir(tmp_path)
    assert str(site) == "pgd.py:12"
    monkeypatch.chdir(tmp_path / "ann")
    assert str(site) == "attacks/pgd.py:12"
