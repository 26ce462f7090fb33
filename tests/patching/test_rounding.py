"""Rounding is no failure: half precision, and scores that depend on the batch size."""

import awkward
import pytest
import torch
from drivers import audited, ensemble, findings, pgd, triggered
from flawed import Around, Autocast
from oracle import Counter, broken
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.core import Model, Region, Threat


@pytest.mark.parametrize(
    ("library", "dtype", "output", "eps"),
    [
        ("torchattacks", torch.bfloat16, torch.float32, 0.1),
        ("foolbox", torch.bfloat16, torch.float32, 8 / 255),
        pytest.param("art", torch.float16, torch.float16, 2 / 255, marks=pytest.mark.slow),
    ],
)
def test_mixed_precision_is_not_unstable(library, dtype, output, eps, models, digits):
    model = Autocast(models("adversarial"), dtype, output)
    options = {"thresholds": {"variability_draws": 20}, "counter_attack": False}
    _, evaluation = audited(lambda: pgd(library, model, *digits(12), eps, 5), **options)
    assert evaluation["indicators"]["I2"]["status"] == "clear" and not findings(evaluation)


def test_mixed_precision_does_not_hide_an_unstable_model(models, digits):
    model = Autocast(models("kwta"), torch.bfloat16, torch.float32)
    options = {"thresholds": {"variability_draws": 20}, "counter_attack": False}
    _, evaluation = audited(lambda: pgd("torchattacks", model, *digits(12), 0.1, 5), **options)
    result = evaluation["indicators"]["I2"]
    assert "I2" in triggered(evaluation) and result["details"]["fidelity"] >= result["of"] / 3


def test_i2_says_where_rounding_left_it_no_slope_to_test(models, digits):
    model = Autocast(models("adversarial"), torch.bfloat16, torch.float32)
    options = {"thresholds": {"variability_draws": 20}, "counter_attack": False}
    tiny, usual = (
        audited(lambda eps=eps: pgd("torchattacks", model, *digits(12), eps, 5), **options)[1]
        for eps in (0.001, 0.1)
    )
    assert "lost in rounding" in tiny["indicators"]["I2"]["reason"]
    assert usual["indicators"]["I2"]["reason"] is None


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_precision_inside_a_model_is_measured(dtype, head, models, digits):
    network = models("standard")
    x, _ = digits(8)
    inner = network if dtype == torch.float32 else Autocast(network, dtype)
    model = Model(nn.Sequential(inner, Around(head, lambda scores: 1.1 * scores)), network)
    assert model.resolution(x, model.scores(x), by_gradient=True) == torch.finfo(dtype).eps


def test_a_head_that_loses_digits_is_still_single_precision(models, digits):
    model = Model(models("jpeg")[1:], None)
    x, _ = digits(2)
    assert model.resolution(x, model.scores(x), by_gradient=True) == torch.finfo(x.dtype).eps


@pytest.mark.parametrize("error", [1e-4, 1e-3, 4e-3])
def test_a_success_within_the_models_noise_is_not_claimed(error):
    model = awkward.BatchRounding(awkward.network())
    x = torch.rand(4000, 3, 4, 4)
    model.error, y = error, model.inner(x).argmax(1)
    attack = ensemble(model, x, ["apgd-ce", "apgd-t"], eps=0.015)
    _, evaluation = audited(
        lambda: attack.run_standard_evaluation(x, y, batch_size=1000), probes=False
    )
    assert evaluation["indicators"]["I3"]["status"] == "clear"


def test_early_stop_is_finite_where_an_images_sum_is_not():
    head = nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(48, 5))
    model = Around(head, lambda x: x - 0.6, lambda scores: (30 * scores).half())
    x = nn.functional.interpolate(0.2 + 0.8 * torch.rand(6, 3, 4, 4), 224)
    y = model(x).argmax(1)
    (full, _), (points, evaluation) = (
        audited(lambda: pgd("foolbox", model, x, y, 0.03, 6), early_stop=stops, probes=False)
        for stops in (False, True)
    )
    assert x[0].half().sum().isinf() and 0 < broken(model, full, y).sum() < len(x)
    assert torch.equal(broken(model, points, y), broken(model, full, y))
    assert points.isfinite().all() and not findings(evaluation)


def test_early_stop_shows_the_model_few_batch_sizes(models, digits):
    model = Counter(models("standard"))
    audited(
        lambda: pgd("torchattacks", model, *digits(128), 0.2, 60, 0.005),
        early_stop=True,
        probes=False,
    )
    assert 4 < len(set(model.batches)) <= 8


def test_scores_of_nan_are_never_robust():
    network, x, y = awkward.built()
    model = Around(network, after=lambda scores: scores * torch.nan)
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, 0.02, 3))
    assert evaluation["verdict"] == "invalid" and "non-finite-scores" in findings(evaluation)
    assert evaluation["accuracy"]["clean"] == 0


def test_an_analysis_refuses_scores_of_nan():
    network, x, y = awkward.built()
    with pytest.raises(ValueError, match="NaN"):
        ioaf.repair(lambda points: network(points) * torch.nan, x, y, eps=0.02, progress=False)


@pytest.mark.parametrize(("p", "eps", "side"), [(1, 5000.0, 224), (2, 30.0, 512)])
def test_the_norm_of_a_large_image_is_exact(p, eps, side):
    x = torch.full((2, 3, side, side), 0.5)
    for size in (0.9, 1.0, 1.1, 1.3):
        step = torch.full_like(x, size * eps / x[0].numel() ** (1 / p))
        exact = ((x + step).double() - x).flatten(1).norm(p, dim=1)
        threat = Threat(x, p, eps, 0.0, 1.0)
        assert Region(threat).distance(x + step).tolist() == pytest.approx(exact.tolist(), 1e-6)
        inside = (threat.project(x + step).double() - x).flatten(1).norm(p, dim=1)
        assert inside.tolist() == pytest.approx(exact.clamp(max=eps).tolist(), 1e-5)
