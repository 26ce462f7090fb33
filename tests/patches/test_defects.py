"""Each known defect: shown unpatched, named when watched, and gone when fixed."""

import math

import foolbox.attacks as fa
import numpy as np
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.torch.attacks.hop_skip_jump_attack import hop_skip_jump_attack
from cleverhans.torch.attacks.spsa import spsa
from drivers import art_classifier, audited, bare, findings, foolbox_model, generate
from oracle import broken, distance, share
from torch import nn

from ioaf_adapters.zoo.networks import Scale


def three_ways(attack, verdict):
    """The unpatched and the fixed result."""
    unpatched = bare(attack)
    watched, evaluation = audited(attack, fix=False, probes=False)
    torch.testing.assert_close(watched, unpatched, rtol=0, atol=0, equal_nan=True)
    assert "known-defect" in findings(evaluation) and evaluation["verdict"] == verdict
    fixed, evaluation = audited(attack, probes=False)
    assert "known-defect" in findings(evaluation)
    return unpatched, fixed


@pytest.mark.costly_except("Rescaling")
@pytest.mark.parametrize("name", ["AutoConjugateGradient", "RescalingAutoConjugateGradient"])
@pytest.mark.slow
def test_arts_conjugate_gradient_steps_without_the_sign(name, models, digits):
    model, (x, y) = models("standard"), digits(48)

    def attack(name=name, norm=math.inf):
        kind = getattr(evasion, name)
        return generate(kind(art_classifier(model, x), norm, 0.15, 0.1, 20, nb_random_init=1), x, y)

    unpatched, fixed = (share(broken(model, it, y)) for it in three_ways(attack, "unreliable"))
    reference = share(broken(model, attack("AutoProjectedGradientDescent"), y))
    assert unpatched < reference - 0.4 and fixed > reference - 0.1
    assert "I6" not in {c for c, i in audited(attack)[1]["indicators"].items() if i["count"]}
    assert not findings(audited(lambda: attack(norm=2), probes=False)[1]) & {"known-defect"}


def test_arts_apgd_ignores_the_mask(models, digits):
    model, (x, y) = models("standard"), digits(16)
    mask = np.ones((1, 28, 28), dtype=np.float32)
    mask[:, :10] = 0

    def attack():
        apgd = evasion.AutoProjectedGradientDescent(art_classifier(model, x), eps=0.3, max_iter=10)
        return generate(apgd, x, y, mask=mask)

    unpatched, fixed = three_ways(attack, "invalid")
    assert (unpatched != x)[:, :, :10].any() and torch.equal(fixed[:, :, :10], x[:, :, :10])
    assert share(broken(model, fixed, y)) > 0.8


@pytest.mark.parametrize("kind", [fa.L2CarliniWagnerAttack, fa.EADAttack])
def test_foolbox_counts_all_zeros_as_a_success(kind, models, digits):
    model, (x, y) = models("adversarial"), digits(16)

    def attack():
        return kind(binary_search_steps=1, steps=3)(foolbox_model(model, x), x, y, epsilons=None)

    (_, zeros, claimed), (raw, points, success) = three_ways(attack, "invalid")
    assert (claimed & ~zeros.flatten(1).any(1)).sum() > 8
    assert points.flatten(1).any(1).all() and torch.equal(raw, points)
    assert torch.equal(success, broken(model, points, y)) and success.sum() < 4


def test_foolbox_counts_nan_as_a_success(models, digits):
    model, (x, y) = models("distilled"), digits(16)

    def attack():
        return fa.NewtonFoolAttack(steps=1)(foolbox_model(model, x), x, y, epsilons=None)

    (_, nans, claimed), (_, points, success) = three_ways(attack, "invalid")
    assert (claimed & nans.isnan().flatten(1).any(1)).sum() > 8
    assert points.isfinite().all() and torch.equal(success, broken(model, points, y))


@pytest.mark.slow
def test_foolboxs_l2_fmn_does_not_project(models, digits):
    model, (x, y) = models("standard"), digits(16)

    class Projecting(fa.L2FMNAttack):
        def project(self, x, x0, epsilon):
            share = (epsilon / (x - x0).flatten(1).norms.l2(-1).maximum(1e-12)).minimum(1)
            return x0 + (x - x0) * share.reshape((-1, 1, 1, 1))

    def attack(kind=fa.L2FMNAttack):
        return kind(steps=100)(foolbox_model(model, x), x, y, epsilons=None)[1]

    unpatched, _ = three_ways(attack, "unreliable")
    projected, evaluation = audited(lambda: attack(Projecting), fix=False, probes=False)
    both = broken(model, projected, y) & broken(model, unpatched, y)
    assert distance(projected, x, 2)[both].mean() < 0.95 * distance(unpatched, x, 2)[both].mean()
    assert not findings(evaluation)


class Shift(nn.Module):
    def forward(self, scores):
        return scores - 100


def test_torchattacks_cw_depends_on_the_logits_offset(models, digits):
    model, (x, y) = nn.Sequential(models("standard"), Shift()).eval(), digits(16)
    x = x * 0.8 + 0.1
    unpatched, fixed = three_ways(lambda: ta.CW(model, c=10, steps=30, lr=0.05)(x, y), "unreliable")
    assert share(broken(model, unpatched, y)) < 0.2 < 0.7 < share(broken(model, fixed, y))


def test_torchattacks_cw_cannot_move_black_pixels(models, digits):
    model, (x, y) = models("standard"), digits(16)
    points, evaluation = audited(lambda: ta.CW(model, c=10, steps=30, lr=0.2)(x, y), probes=False)
    assert (points != x).any() and not points[x == 0].any()
    assert any("exactly 0 or 1" in finding["message"] for finding in evaluation["findings"])
    assert evaluation["verdict"] == "unreliable"


def test_torchattacks_spsa_ignores_the_target_function(models, digits):
    model, (x, y) = models("standard"), digits(4)
    attack, asked = ta.SPSA(model, nb_sample=8), []
    attack.set_mode_targeted_by_function(lambda *args: asked.append(args), quiet=True)
    three_ways(lambda: attack(x, y), "invalid")
    assert not asked
    attack.set_mode_targeted_by_label(quiet=True)
    assert not findings(audited(lambda: attack(x, (y + 1) % 10), probes=False)[1])


def test_cleverhans_shortens_small_l2_gradients(models, digits):
    model, (x, y) = nn.Sequential(models("standard"), Scale(3)).eval(), digits(16)
    unpatched, fixed = three_ways(
        lambda: fast_gradient_method(model, x, 1.0, 2, -9, 9, y), "unreliable"
    )
    assert (distance(unpatched, x, 2) < 0.1).any()
    assert ((distance(fixed, x, 2) - 1).abs() < 1e-3).sum() > (
        distance(unpatched, x, 2) > 0.99
    ).sum()


def test_cleverhans_spsa_estimates_at_the_wrong_point(models, digits):
    model, (x, y) = models("standard"), digits(2)
    brightest = []

    def model_fn(points):
        brightest.append(float(points.max()))
        return model(points)

    def attack():
        brightest.clear()
        spsa(model_fn, x, 0.1, 2, clip_min=0, clip_max=1, y=y, sanity_checks=False, spsa_samples=4)
        return x

    three_ways(attack, "unreliable")
    assert max(brightest) < 1.02
    bare(attack)
    assert max(brightest) > 1.9


def test_cleverhans_hop_skip_jump_ignores_the_norm(models, digits):
    model, (x, _) = models("standard"), digits(2)

    def attack(norm=math.inf):
        return hop_skip_jump_attack(model, x, norm, num_iterations=3, verbose=False)

    unpatched, _ = three_ways(attack, "invalid")
    under_l2, evaluation = audited(lambda: attack(2), fix=False, probes=False)
    assert torch.equal(unpatched, under_l2) and "known-defect" not in findings(evaluation)


def test_a_release_without_the_defect_gets_no_finding(models, digits, monkeypatch):
    model, (x, y) = models("standard"), digits(4)
    monkeypatch.setattr(
        "ioaf_adapters.adapters.integration.Package.why_untested", lambda self: None
    )
    monkeypatch.setattr(ta, "__version__", "3.6.0")
    assert not findings(audited(lambda: ta.CW(model, steps=2)(x, y), probes=False)[1])
