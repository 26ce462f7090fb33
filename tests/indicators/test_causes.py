"""A flaw in a model's gradients or logits is named as the cause, and a sound model gets none."""

import numpy as np
import pytest
import torch
import torchattacks as ta
from drivers import art_classifier, audited, findings, generate, triggered
from flawed import Around, flawed
from torch import nn

from ioaf_adapters import mitigations

CAUSES = {"dead-gradients", "small-logits", "large-logits", "wrong-backward"}


@pytest.mark.costly_except("wrong backward", "clamp")
@pytest.mark.parametrize(
    ("flaw", "named"),
    [
        ("clamp", {"dead-gradients"}),
        ("half detached", {"dead-gradients", "wrong-backward"}),
        ("small logits", {"small-logits"}),
        ("large logits", {"large-logits"}),
        ("wrong backward", {"wrong-backward"}),
    ],
)
def test_each_flaw_is_named(flaw, named, models, digits):
    model = flawed(flaw, models("adversarial"))
    _, evaluation = audited(lambda: ta.PGD(model, 0.2, 0.05, 20)(*digits(40)))
    assert findings(evaluation) & CAUSES == named
    assert evaluation["verdict"] == "unreliable"


@pytest.mark.parametrize("name", ["standard", "adversarial", "kwta", "random"])
def test_a_weak_attack_on_another_model_names_none(name, models, digits):
    _, evaluation = audited(lambda: ta.FGSM(models(name), 0.16)(*digits(30)))
    assert evaluation["verdict"] == "unreliable"
    assert not findings(evaluation) & CAUSES


def test_small_logits_that_did_no_harm_are_not_mentioned(models, digits):
    model = flawed("small logits", models("adversarial"))
    _, evaluation = audited(lambda: ta.PGD(model, 0.02, 0.005, 20)(*digits(20)))
    assert (evaluation["verdict"], evaluation["findings"]) == ("no_known_failure", [])


def test_a_wrong_backward_pass_never_passes(models, digits):
    model = Around(models("adversarial"), lambda x: x + (x - x.detach()).flip(-1) * 0.8)
    _, evaluation = audited(lambda: ta.PGD(model, 0.01, 0.0025, 20)(*digits(20)))
    assert evaluation["overstatement"]["proved"] == 0
    assert "wrong-backward" in findings(evaluation)
    assert evaluation["verdict"] != "no_known_failure"


@pytest.mark.parametrize("wrapper", ["Rescaled", "NormalisedGradient", "Margin"])
def test_our_own_mitigations_raise_no_alarm(wrapper, models, digits):
    x, y = digits(20)
    samples = (x, y) if wrapper == "Margin" else ()
    model = getattr(mitigations, wrapper)(models("adversarial"), *samples)
    _, evaluation = audited(lambda: ta.PGD(model, 0.05, 0.0125, 30)(x, y))
    assert (evaluation["verdict"], evaluation["findings"]) == ("no_known_failure", [])


@pytest.mark.parametrize("box", ["for each feature", "one", "none"])
def test_features_of_unlike_ranges_are_no_i2(box):
    from art.attacks.evasion import ProjectedGradientDescent

    span = torch.logspace(-2, 3, 30)
    model = Around(nn.Linear(30, 2), lambda v: 5 * (v / span - 0.5))
    x = torch.rand(60, 30) * span
    clips = {"for each feature": (np.zeros(30, "f"), span.numpy()), "one": (0, 1000)}.get(box)
    eps = 0.02 * span.numpy()
    attack = ProjectedGradientDescent(
        art_classifier(model, x, 2, clips), eps=eps, eps_step=eps / 4, max_iter=30, verbose=False
    )
    _, evaluation = audited(lambda: generate(attack, x, model(x).argmax(1)))
    assert (triggered(evaluation), evaluation["verdict"]) == (set(), "no_known_failure")


@pytest.mark.filterwarnings("ignore:ioaf")
def test_inputs_out_of_range_are_no_i2(models, digits):
    x, y = digits(20)
    model = Around(models("adversarial"), lambda v: 0.3 * v + 0.13)
    _, evaluation = audited(lambda: ta.PGD(model, 0.03, 0.01, 5)((x - 0.13) / 0.3, y))
    assert evaluation["indicators"]["I2"]["status"] == "clear"
    assert (evaluation["verdict"], evaluation["overstatement"]) == ("invalid", None)
