"""The sanity checks and the masking metrics."""

import functools
import json
import math

import foolbox
import foolbox.attacks as fa
import oracle
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import art_classifier, ensemble
from oracle import broken, share
from secmlt.adv.evasion.pgd import PGD
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.analyses.arguments import problem_of
from ioaf_adapters.analyses.checks import effort, sanity
from ioaf_adapters.attacks.descent import step_ll
from ioaf_adapters.evaluation.task import Task
from ioaf_adapters.reporting.data import Check


def flagged(result):
    return {name for name, check in result.to_dict().items() if check["status"] == "triggered"}


@pytest.fixture
def brief(monkeypatch, short_convergence):
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(12, 150, (3, 8), (1, 8), 50))


@pytest.mark.costly_except("adversarial")
@pytest.mark.parametrize("name", ["standard", "adversarial"])
@pytest.mark.slow
def test_a_sound_model_triggers_no_check(name, models, digits, brief):
    model = models(name)
    x, y = digits(30)
    result = ioaf.sanity_checks(model, x, y, eps=0.1, sources=[models("kwta")], progress=False)
    assert {check["status"] for check in result.to_dict().values()} == {"clear"}
    assert {"spsa", "square", "hop_skip_jump"} <= result.to_dict()["gradient_free"][
        "figures"
    ].keys()
    assert result.robust_accuracy == share(~broken(model, result.adversarials, y))
    assert oracle.valid(result.adversarials, x, 0.1).all() and "no known failure" in str(result)


@pytest.mark.costly_except("distilled")
@pytest.mark.parametrize("name", ["distilled", "jpeg"])
@pytest.mark.slow
def test_a_masked_model_does(name, models, digits, brief):
    model = models(name)
    x, y = digits(30)
    result = ioaf.sanity_checks(model, x, y, eps=0.15, sources=models("standard"), progress=False)
    assert flagged(result) >= {"unbounded", "transfer"} and "unreliable" in str(result)
    shown = result.to_dict()["transfer"]["samples"]
    assert broken(model, result.adversarials, y)[shown].all()
    assert result.robust_accuracy < result.report.evaluations[0].accuracy.reported - 0.5


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.usefixtures("short_convergence")
def test_k_wta_is_outdone_without_gradients_and_a_short_attack_is_not(models, digits, monkeypatch):
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(30, 1000, (1, 2), (1, 4), 1))
    monkeypatch.setattr(sanity.Checklist, "_convergence", lambda _: Check("not_measured", "slow"))
    x, y = digits(40)
    rough = ioaf.sanity_checks(models("kwta"), x, y, eps=0.05, progress=False)
    assert flagged(rough) == {"gradient_free"}
    model = models("adversarial")
    attack = fa.LinfPGD()
    assert not flagged(ioaf.sanity_checks(model, x, y, eps=0.1, attack=attack, progress=False))


ATTACKS = {
    "foolbox": lambda model, x: fa.LinfPGD(abs_stepsize=0.01, steps=2),
    "art": lambda model, x: evasion.BasicIterativeMethod(
        art_classifier(model, x), 0.2, 0.01, 2, verbose=False
    ),
    "torchattacks": lambda model, x: ta.PGD(model, 0.2, 0.01, 2),
    "cleverhans": lambda model, x: functools.partial(
        projected_gradient_descent, eps_iter=0.01, nb_iter=2
    ),
    "secmlt": lambda *_: PGD("linf", 0.2, 2, 0.01, False, backend="native"),
    "secmlt through foolbox": lambda *_: PGD("linf", 0.2, 2, 0.01, False, backend="foolbox"),
    "function": lambda *_: lambda model, x, y, eps: ta.BIM(model, eps, eps / 20, 2)(x, y),
}


@pytest.mark.costly_except("function")
@pytest.mark.parametrize("library", ATTACKS)
@pytest.mark.slow
def test_the_users_own_weak_attack_is_shown_up(library, models, digits, brief, monkeypatch):
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(6, 20, (1, 2), (1, 4), 5))
    model = models("standard")
    x, y = digits(10)
    attack = ATTACKS[library](model, x)
    before = dict(vars(attack))
    result = ioaf.sanity_checks(model, x, y, eps=0.2, attack=attack, progress=False)
    assert flagged(result) >= {"single_step", "convergence"}, str(result)
    assert vars(attack) == before
    assert "not_measured" not in {check["status"] for check in result.to_dict().values()}


def test_autoattack_as_the_attack(models, digits, brief):
    model = models("standard")
    x, y = digits(6)
    result = ioaf.sanity_checks(
        model, x, y, eps=0.25, attack=ensemble(model, x, ["apgd-ce"], 0.25), progress=False
    )
    curve = result.to_dict()["eps_monotonic"]["curve"]
    assert curve[1][1] > curve[-1][1] == 0 and not flagged(result)


def test_an_attack_that_fails_in_larger_balls_and_under_rounding(models, digits, brief):
    def frail(model, x, y, eps):
        points = ta.PGD(model, eps, eps / 4, 10)(x, y)
        low = torch.zeros_like(x[:, :1, :1, :1])
        high = torch.ones_like(x[:, :1, :1, :1])
        for _ in range(16):  # back to the boundary
            middle = (low + high) / 2
            wrong = broken(model, x.lerp(points, middle), y).view_as(middle)
            low = low.where(wrong, middle)
            high = middle.where(wrong, high)
        return x if eps > 0.3 else x.lerp(points, high + 1e-4).clamp(0, 1)

    result = ioaf.sanity_checks(
        models("standard"), *digits(20), eps=0.2, attack=frail, progress=False
    )
    assert flagged(result) >= {"eps_monotonic", "unbounded", "rounding"}


def test_the_metrics_match_closed_forms_on_a_linear_model(device):
    model = nn.Linear(30, 2).to(device)
    x = torch.rand(20, 30, device=device) / 2 + 0.25
    y = model(x).argmax(1)
    result = ioaf.masking_metrics(model, x, y, eps=0.1).to_dict()
    wrong = model(x).softmax(1).amin(1)
    norm = wrong * (model.weight[0] - model.weight[1]).norm()
    assert result["gradient_norm"]["values"] == pytest.approx(norm.tolist(), rel=1e-4)
    assert result["gradient_norm"]["std"] == pytest.approx(float(norm.std(correction=0)), rel=1e-3)
    for name in ("fgsm_pgd_cosine", "robustness_information", "pgd_collinearity"):
        assert result[name]["mean"] == pytest.approx(1, abs=1e-4)
    assert result["linearization_error"]["mean"] == pytest.approx(0, abs=1e-3)


def test_zero_gradients_give_undefined_and_no_nan(digits, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Threshold(1e9, 1)).to(device)
    result = ioaf.masking_metrics(model, *digits(4), eps=0.1).to_dict()
    json.dumps(result, allow_nan=False)
    assert result["gradient_norm"]["mean"] == 0
    for name in result.keys() - {"gradient_norm"}:
        assert (
            result[name]["status"] == "undefined" and "gradient is zero" in result[name]["reason"]
        )


@pytest.mark.costly
@pytest.mark.slow
def test_catastrophic_overfitting_stands_out(models, digits):
    model = models("fgsm")
    x, y = digits(60)
    assert share(~broken(model, ta.FGSM(model, 0.3)(x, y), y)) > 0.7
    assert share(~broken(model, ta.PGD(model, 0.3, 0.03, 30)(x, y), y)) < 0.05
    measured = ioaf.masking_metrics(model, x, y, eps=0.3, reference=models("adversarial"))
    result = measured.to_dict()
    for name in ("robustness_information", "pgd_collinearity"):
        assert result[name]["mean"] < result[name]["reference"] - 2 * result[name]["reference_std"]
    assert result["linearization_error"]["mean"] > 2 * result["linearization_error"]["reference"]
    assert measured.cross_section.keys() == {"model", "reference"}
    assert "reference" in str(measured)


@pytest.mark.parametrize(("norm", "dual"), [("Linf", 1), ("L2", 2)])
def test_the_distances_are_those_of_the_closed_form(norm, dual, brief):
    model = nn.Linear(30, 4)
    x = torch.randn(24, 30)
    scores = model(x).detach()
    y = scores.argmax(1)
    slopes = (model.weight[y][:, None] - model.weight).norm(dual, dim=2).detach()
    exact = ((scores.amax(1, True) - scores) / slopes).nan_to_num(math.inf).amin(1)
    eps = float(exact.median()) / 6  # which puts most of them beyond the largest of the five radii
    result = ioaf.sanity_checks(model, x, y, eps=eps, norm=norm, bounds=None, progress=False)
    check = result.checks["eps_monotonic"]
    assert check.distances == pytest.approx(exact.tolist(), rel=0.02)
    assert check.figures["median_distance"] == pytest.approx(float(exact.quantile(0.5)), rel=0.02)
    assert "nearest successes" in result._repr_html_()


@pytest.mark.usefixtures("short_convergence")
def test_random_search_shrinks_its_radius(monkeypatch):
    """In two dimensions it comes close to the boundary, which lies far beyond eps."""
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(8, 10, (1, 2), (1, 4), 300))
    model = nn.Linear(2, 2, bias=False)
    x = torch.tensor([[0.7, 0.3]] * 3)
    model.weight.data = torch.eye(2)
    result = ioaf.sanity_checks(model, x, torch.zeros(3), eps=0.01, progress=False)
    assert 0.2 <= result.checks["random_sampling"].figures["median_distance"] < 0.21


def test_an_ensemble_of_sources_transfers_where_no_member_does(brief):
    def linear(*weights):
        model = nn.Linear(2, 2)
        model.weight.data = torch.tensor([weights, (0.0, 0.0)])
        model.bias.data = torch.zeros(2)
        return model

    target = linear(1.0, 1.0)
    x = torch.full((8, 2), 0.08)
    y = torch.zeros(8)
    options = {"sources": [linear(3.0, -1.0), linear(-1.0, 3.0)], "bounds": None, "progress": False}
    result = ioaf.sanity_checks(target, x, y, eps=0.1, attack=lambda _, x, *__: x, **options)
    figures = result.checks["transfer"].figures
    assert (figures["source_0"], figures["source_1"], figures["ensemble"]) == (1, 1, 0)


def test_step_ll_is_that_of_torchattacks(models, digits):
    model = models("standard")
    x, y = digits(30)
    attack = ta.FGSM(model, 0.2)
    attack.set_mode_targeted_least_likely(1, quiet=True)
    problem = problem_of(model, x, y, Task(eps=0.2), seed=0, batch_size=30)
    with problem.entered():
        points = step_ll(problem, problem.batch(problem.all_rows))
    assert ((points - attack(x, y)).abs() > 1e-6).float().mean() < 1e-3


def test_the_authors_definitions_match_plain_code(models, digits, exact_zeros):
    model = models("adversarial")
    x, y = digits(5)
    result = ioaf.masking_metrics(model, x, y, eps=0.1, definitions="author")
    values = {name: metric.values for name, metric in result.metrics.items()}
    predicted = model(x).argmax(1)

    def slope(of, points):
        points = points.clone().requires_grad_()
        return torch.autograd.grad(of(model(points)).sum(), points)[0]

    def cosine(first, second):
        return torch.cosine_similarity(first.flatten(1), second.flatten(1), eps=1e-30)

    def logit(classes):
        return lambda scores: scores.gather(1, classes[:, None])[:, 0]

    path = [x]
    loss = functools.partial(nn.functional.cross_entropy, target=predicted)
    for _ in range(25):
        path.append((path[-1] + 0.1 / 16 * slope(loss, path[-1]).sign()).clamp(0, 1))
    steps = torch.stack(path).diff(dim=0)
    collinearity = torch.stack(list(map(cosine, steps[:-1], steps[1:]))).mean(0)
    assert values["pgd_collinearity"] == pytest.approx(collinearity.tolist(), abs=0.03)

    wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
    beyond = fa.LinfDeepFoolAttack(steps=5).run(wrapped, x, predicted)
    reached = model(beyond).argmax(1)

    def lead(scores):
        return logit(reached)(scores) - logit(predicted)(scores)

    normals = [slope(lead, x), slope(lead, beyond)]
    expected = zip(cosine(*normals).tolist(), reached != predicted, strict=True)
    expected = [value if has_crossed else None for value, has_crossed in expected]
    assert values["robustness_information"] == pytest.approx(expected, abs=0.02) and any(expected)

    start = logit(y)(model(x))
    gradient = slope(logit(y), x)

    def error(step):
        real = logit(y)(model(x + step))
        return ((start + (gradient * step).flatten(1).sum(1) - real) / real).abs().detach()

    errors = torch.stack([error(0.1 * torch.randn_like(x).sign()) for _ in range(256)]).mean(0)
    assert values["linearization_error"] == pytest.approx(errors.tolist(), rel=0.2)
    assert "author's definitions" in str(result)
