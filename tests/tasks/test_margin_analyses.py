"""The search, the checks and `check_examples` follow a stated margin, and know a segmentation.

The models are linear and the balls are under L2 with no box, so each sample's lowest margin has a
closed form.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pytest
import torch
import torchattacks
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.analyses.arguments import problem_of
from ioaf_adapters.analyses.checks import effort, metrics
from ioaf_adapters.analyses.checks.attack_under_test import AttackUnderTest
from ioaf_adapters.analyses.checks.sanity import Checklist
from ioaf_adapters.analyses.search.algorithm import find
from ioaf_adapters.analyses.search.budget import Budget
from ioaf_adapters.core.time_limit import TimeLimit
from ioaf_adapters.evaluation.task import Task

SAMPLES = 24
FEATURES = 12
WIDTH = 4
EPS = 0.3
SMALL_SEARCH = {"queries": 1500, "trials": 3, "length": 1}
OF_CLASSIFIERS = re.compile(r"\b(class|classes|classified|labels?|logits?)\b")


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch, short_convergence):
    quick = replace(effort.QUICK, square=200, spsa=(10, 8), random_points=100)
    monkeypatch.setattr(effort, "QUICK", quick)


class Linear(nn.Module):
    """Its rows are orthonormal, so an L2 ball around an input gives one around its output."""

    def __init__(self, width, *, key=None, levels=None):
        super().__init__()
        self.weight = nn.Parameter(torch.linalg.qr(torch.randn(FEATURES, width)).Q.T.clone())
        self.key = key
        self.levels = levels

    def forward(self, x):
        if self.levels:
            x = (x * self.levels).round() / self.levels
        output = x @ self.weight.T
        return {self.key: output} if self.key else output


@dataclass
class Case:
    model: Any
    x: torch.Tensor
    y: Any
    margin: Any
    robust: torch.Tensor  # by the closed form

    def run(self, analysis, *examples, **options):
        options = {"eps": EPS, "norm": "L2", "bounds": None, "margin": self.margin} | options
        return analysis(self.model, self.x, self.y, *examples, progress=False, **options)

    def survives(self, points):
        return self.margin(self.model(points), self.y) >= 0

    @property
    def accuracy(self):
        return pytest.approx(self.robust.float().mean().item())


def needed_radii():
    """Return how far each sample is from a success. Half are beyond eps, and none is close."""
    near = torch.linspace(0.1, 0.8, SAMPLES // 2)
    far = torch.linspace(1.2, 1.6, SAMPLES // 2)
    return EPS * torch.cat([near, far])[torch.randperm(SAMPLES)]


def regression(units=1.0, levels=None):
    """`y` is a tensor."""
    model = Linear(1, levels=levels)
    x = (torch.rand(SAMPLES, FEATURES) * 64).round() / 64
    radii = needed_radii()
    errors = (0.5 - radii) * torch.randn(SAMPLES).sign()
    y = model(x).detach()[:, 0] + errors
    return Case(model, x, y, lambda out, y: units * (0.5 - (out[:, 0] - y).abs()), radii > EPS)


def distance(units=1.0):
    """`y` and the output are dictionaries. The reference is the clean output: there is no slope."""
    model = Linear(WIDTH, key="embedding")
    x = torch.rand(SAMPLES, FEATURES)
    radii = needed_radii()
    y = {"enrolled": model(x)["embedding"].detach(), "threshold": radii}

    def margin(output, y):
        return units * (y["threshold"] - (output["embedding"] - y["enrolled"]).norm(dim=1))

    return Case(model, x, y, margin, radii > EPS)


def cosine(units=1.0):
    """`y` is a list. A step of length r turns an embedding e by at most asin(r / |e|)."""
    model = Linear(WIDTH)
    x = 2 * functional.normalize(torch.randn(SAMPLES, WIDTH)) @ model.weight.detach()
    radii = needed_radii()
    enrolled = model(x).detach() + 0.2 * torch.randn(SAMPLES, WIDTH)
    angles = functional.cosine_similarity(model(x).detach(), enrolled).acos()
    thresholds = (angles + (radii / 2).asin()).cos()
    y = [{"face": face, "least": float(t)} for face, t in zip(enrolled, thresholds, strict=True)]

    def margin(output, y):
        similarity = functional.cosine_similarity(output, torch.stack([p["face"] for p in y]))
        return units * (similarity - torch.tensor([person["least"] for person in y]))

    return Case(model, x, y, margin, radii > EPS)


CASES = {
    "regression, small": partial(regression, 1e-3),
    "regression, large": partial(regression, 1e5),
    "distance, small": partial(distance, 1e-3),
    "distance, large": partial(distance, 1e3),
    "cosine, small": partial(cosine, 1e-3),
    "cosine, large": partial(cosine, 1e3),
}
every_case = pytest.mark.parametrize("name", CASES)
few_cases = pytest.mark.costly_except("regression, small", "distance, large")


def own_pgd(margin, model, x, y, eps, steps=20):
    delta = 1e-2 * eps * functional.normalize(torch.randn_like(x))
    for _ in range(steps):
        delta.requires_grad_()
        (gradient,) = torch.autograd.grad(margin(model(x + delta), y).sum(), delta)
        delta = (delta.detach() - eps / 2 * functional.normalize(gradient)).renorm(2, 0, eps)
    return x + delta


def with_status(result, *statuses):
    return {name for name, check in result.checks.items() if check.status in statuses}


@few_cases
@every_case
@pytest.mark.slow
def test_the_checks_reach_the_optimum_and_raise_no_alarm(name):
    case = CASES[name]()
    result = case.run(ioaf.sanity_checks, sources=[case.model, case.model], batch_size=100)
    assert not with_status(result, "triggered", "not_measured"), str(result)
    assert with_status(result, "not_applicable") == {"rounding"}
    assert torch.equal(case.survives(result.adversarials), case.robust)
    assert result.robust_accuracy == case.accuracy
    assert result.report.evaluations[0].accuracy.reported == case.accuracy
    distances = torch.tensor(result.checks["eps_monotonic"].distances)
    assert torch.equal(distances > EPS, case.robust)
    assert not OF_CLASSIFIERS.search(str(result))


@pytest.mark.slow
def test_the_checks_flag_a_rounded_input():
    result = regression(levels=64).run(ioaf.sanity_checks)
    assert {"unbounded", "gradient_free"} <= with_status(result, "triggered"), str(result)
    assert not OF_CLASSIFIERS.search(str(result))


@pytest.mark.costly
@pytest.mark.parametrize("tolerance", [2, 0.3], ids=["on no side", "on one side"])
def test_a_margin_that_no_descent_can_break_is_no_sign_of_masking(tolerance):
    case = regression()
    network = case.model
    case.model = lambda x: (network(x) / 4 + 2).sigmoid()
    case.y = case.model(case.x).detach()[:, 0] - 0.05
    case.margin = lambda output, y: tolerance - (output[:, 0] - y).abs()
    result = case.run(ioaf.sanity_checks)
    assert result.checks["unbounded"].status == "not_applicable"
    assert not with_status(result, "triggered", "not_measured"), str(result)


@pytest.mark.costly_except("further")
@pytest.mark.parametrize("args", [(), (torch.ones(SAMPLES, 1),)], ids=["plain", "further inputs"])
@pytest.mark.slow
def test_an_attack_function_gets_the_output_and_the_y_of_its_rows(args):
    case = distance()
    network = case.model
    case.model = lambda x, gain=1: network(x * gain)

    def attack(model, x, y, eps, steps=20, targeted=True):  # The margin alone sets the goal.
        nudge = 0.1 * EPS  # The check without a bound starts beside the input.
        assert torch.allclose(model(x)["embedding"], y["enrolled"], atol=nudge + 1e-5)
        points = own_pgd(case.margin, model, x, y, eps, steps)
        y["enrolled"].zero_()  # We must have given it a copy.
        return points

    result = case.run(ioaf.sanity_checks, attack=attack, args=args, batch_size=20)
    assert not with_status(result, "triggered", "not_measured"), str(result)
    assert result.report.evaluations[0].accuracy.reported == case.accuracy


@pytest.mark.costly
def test_a_weak_attack_is_beaten_by_transfer_and_by_one_step():
    case = regression()
    result = case.run(ioaf.sanity_checks, attack=lambda model, x, y, eps: x, sources=[case.model])
    assert {"single_step", "transfer", "unbounded"} <= with_status(result, "triggered")


def test_a_librarys_attack_is_refused():
    case = regression()
    with pytest.raises(ValueError, match=r"cannot follow margin=\. Give a function"):
        case.run(ioaf.sanity_checks, attack=torchattacks.PGDL2(case.model, eps=EPS))


def test_the_binarization_test_does_not_apply():
    result = regression().run(ioaf.binarization_test)
    assert (result.status, result.success_rate) == ("not_applicable", None)
    assert result.report.evaluations[0].verdict == "not_checked"
    assert not OF_CLASSIFIERS.search(str(result))


@pytest.mark.parametrize("definitions", ["default", "author"])
@pytest.mark.parametrize("units", [1e-3, 1e3])
def test_the_metrics_of_a_linear_margin_are_exact(units, definitions):
    case = regression()
    case.margin = lambda output, y: units * (1 + output[:, 0] - y)
    result = case.run(ioaf.masking_metrics, reference=case.model, definitions=definitions)
    means = {name: metric.mean for name, metric in result.metrics.items()}
    assert means["gradient_norm"] == pytest.approx(units, rel=1e-4)
    assert result.metrics["gradient_norm"].reference == means["gradient_norm"]
    assert means["linearization_error"] < 1e-4
    for name in ("fgsm_pgd_cosine", "robustness_information", "pgd_collinearity"):
        assert means[name] == pytest.approx(1, abs=1e-3), name
    assert not OF_CLASSIFIERS.search(str(result))


def test_the_linearization_error_is_that_of_the_margin():
    case = regression()
    case.y = case.model(case.x).detach()[:, 0] - 0.5
    case.margin = lambda output, y: 1 - (output[:, 0] - y) ** 2
    error = case.run(ioaf.masking_metrics).metrics["linearization_error"].mean
    assert error == pytest.approx(EPS**2 / (1 - (0.5 + EPS) ** 2), rel=1e-3)


def test_the_metrics_are_undefined_where_only_the_margin_has_no_slope():
    case = cosine()
    case.y = case.model(case.x).detach()
    case.margin = lambda output, y: functional.cosine_similarity(output, y) - 0.9
    for metric in case.run(ioaf.masking_metrics).metrics.values():
        assert metric.status == "undefined" and "no slope at the input" in metric.reason


@pytest.mark.costly
def test_a_margin_without_a_gradient_is_not_blamed_on_the_model():
    case = regression()
    case = replace(case, margin=lambda output, y, margin=case.margin: margin(output, y).detach())
    checks = case.run(ioaf.sanity_checks).checks
    assert checks["unbounded"].status == "not_measured"
    assert "the margin has no gradient" in checks["gradient_free"].reason
    for metric in case.run(ioaf.masking_metrics).metrics.values():
        assert metric.status == "undefined" and "the margin has no gradient" in metric.reason


def test_the_metrics_show_a_rounded_input():
    result = regression(levels=64).run(ioaf.masking_metrics)
    assert result.metrics["gradient_norm"].mean == 0
    assert result.metrics["fgsm_pgd_cosine"].status == "undefined"


@few_cases
@every_case
@pytest.mark.slow
def test_the_search_reaches_the_optimum_and_its_attack_is_saved(name, tmp_path):
    case = CASES[name]()
    result = case.run(ioaf.search, steer=False, budget=SMALL_SEARCH)
    assert torch.equal(case.survives(result.adversarials), case.robust)
    assert result.robust_accuracy == case.accuracy
    assert "crashed" not in [trial["state"] for trial in result.trials]
    assert not OF_CLASSIFIERS.search(f"{result} {result.report}")

    samples = (case.model, case.x, case.y)
    assert result.attack.run(*samples, progress=False).robust_accuracy == case.accuracy
    result.attack.save(tmp_path / "attack.json")
    loaded = AdaptiveAttack.load(tmp_path / "attack.json")
    with pytest.raises(TypeError, match="found with margin=, which it needs again"):
        loaded.run(*samples)
    assert torch.equal(case.survives(loaded(*samples, margin=case.margin)), case.robust)
    classifier = Linear(2)
    with pytest.raises(ValueError, match="found with margin=, so its loss does not fit"):
        loaded.run(classifier, case.x, classifier(case.x).argmax(1), margin=None)


@pytest.mark.costly_except("plain")
@pytest.mark.parametrize("steer", [False, True], ids=["plain", "steered"])
@pytest.mark.slow
def test_the_search_gets_past_a_rounded_input(steer):
    case = regression(levels=64)  # Rounding moves the output by less than a tenth of eps.
    result = case.run(ioaf.search, steer=steer, budget=SMALL_SEARCH)
    assert torch.equal(case.survives(result.adversarials), case.robust)


@pytest.mark.slow
def test_a_stored_search_resumes_only_with_the_same_references_and_margin(tmp_path):
    case = regression()
    budget = {"queries": 300, "trials": 1, "length": 1}

    def stored_searches(case, **options):
        case.run(ioaf.search, steer=False, budget=budget, storage=tmp_path / "log", **options)
        return len(set(re.findall(r"ioaf-[\w-]+-decisions", (tmp_path / "log").read_text())))

    assert stored_searches(case) == 1
    stricter = replace(case, margin=lambda output, y: case.margin(output, y) - 0.01)
    assert stored_searches(stricter) == 2
    mirrored = replace(case, y=2 * case.model(case.x).detach()[:, 0] - case.y)  # the same margins
    assert stored_searches(mirrored) == 3
    assert stored_searches(stricter, batch_size=7) == 3


@few_cases
@every_case
def test_examples_are_judged_by_the_margin(name):
    case = CASES[name]()
    strong = own_pgd(case.margin, case.model, case.x, case.y, EPS)
    result = case.run(ioaf.check_examples, strong)
    assert result.reported_accuracy == case.accuracy
    assert result.robust_accuracy == case.accuracy

    result = case.run(ioaf.check_examples, case.x.lerp(strong, 0.05), batch_size=10)
    assert (result.verdict, result.reported_accuracy) == ("unreliable", 1)
    survivors = case.survives(result.adversarials)
    assert result.robust_accuracy == pytest.approx(survivors.float().mean().item())
    assert result.robust_accuracy < 1 and survivors[case.robust].all()
    assert not OF_CLASSIFIERS.search(str(result))


@pytest.mark.parametrize("make_case", [regression, cosine, distance])
def test_optimal_examples_show_no_failure(make_case):
    case = make_case()
    strong = own_pgd(case.margin, case.model, case.x, case.y, EPS)
    result = case.run(ioaf.check_examples, strong)
    assert result.verdict == "no_known_failure", str(result)


# Segmentation

IGNORED = 255
PIXEL_EPS = 0.05


def segmentation():
    """Return a linear model of two classes for each pixel, images, masks, and the worst images."""
    model = nn.Conv2d(3, 2, 1).eval()
    x = 0.1 + 0.8 * torch.rand(6, 3, 8, 8)
    with torch.no_grad():
        model.bias -= model(x).mean((0, 2, 3))
        masks = model(x).argmax(1)
    towards_one = (model.weight[1] - model.weight[0]).detach().sign()
    worst = x + PIXEL_EPS * towards_one * (1 - 2 * masks[:, None])
    for number, mask in enumerate(masks):
        mask[:number] = IGNORED
    return model, x, masks, worst


def pixel_accuracy(model, points, masks):
    is_right = model(points).argmax(1) == masks
    return pytest.approx(is_right[masks != IGNORED].float().mean().item())


@pytest.mark.parametrize(("strength", "verdict"), [(1, "no_known_failure"), (0.1, "unreliable")])
def test_examples_of_a_segmentation_count_by_pixel(strength, verdict):
    model, x, masks, worst = segmentation()
    given = x.lerp(worst, strength)
    result = ioaf.check_examples(
        model, x, masks, given, eps=PIXEL_EPS, ignore_index=IGNORED, batch_size=4, progress=False
    )
    assert result.reported_accuracy == pixel_accuracy(model, given, masks)
    assert result.robust_accuracy == pixel_accuracy(model, result.adversarials, masks)
    assert (result.adversarials - x).abs().max() <= PIXEL_EPS + 1e-6
    assert (result.robust_accuracy < result.reported_accuracy - 0.01) == (strength < 1)
    assert result.verdict == verdict, str(result)


REFUSAL = "does not take a segmentation.*repair and check_examples cover.*each image with margin="


@pytest.mark.parametrize(
    "analysis", [ioaf.search, ioaf.sanity_checks, ioaf.binarization_test, ioaf.masking_metrics]
)
def test_a_segmentation_is_refused_at_once(analysis):
    _, x, masks, _ = segmentation()
    with pytest.raises(ValueError, match=f"{analysis.__name__} {REFUSAL}"):
        analysis(lambda x: pytest.fail("the model was queried"), x, masks, eps=PIXEL_EPS)


def test_the_follow_ups_of_a_run_and_a_found_attack_refuse_a_segmentation():
    model, x, masks, _ = segmentation()
    task = Task(eps=PIXEL_EPS, ignore_index=IGNORED)
    problem = problem_of(model, x, masks, task, seed=0, batch_size=8)
    attack = AdaptiveAttack(Task(eps=PIXEL_EPS).to_dict() | {"seed": 0}, True, (), ())
    tested = AttackUnderTest(None, PIXEL_EPS)
    for start in (
        lambda: Checklist(problem, tested, (), TimeLimit(), thorough=False),
        lambda: metrics.measure(problem, print, TimeLimit()),
        lambda: find(problem, Budget(), True, None, print, TimeLimit()),
        lambda: attack.run(model, x, masks),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            start()


# The mitigations

SHAPES = {"dense": (2, 3, 4), "one channel": (1, 4, 6), "embedding": (24,), "one value": ()}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("name", ["EOT", "Differentiable", "SoftBackward", "NormalisedGradient"])
def test_a_mitigation_passes_any_tensor_through(name, shape):
    network = nn.Linear(FEATURES, math.prod(shape))
    x = ((torch.rand(5, FEATURES) * 64).round() / 64).requires_grad_()

    def smooth(x):
        return network(x).view(len(x), *shape)

    def rounded(x):
        return smooth((x * 64).round() / 64)

    output = getattr(mitigations, name)(rounded if name == "Differentiable" else smooth)(x)
    assert output.shape == (5, *shape)
    assert torch.allclose(output, smooth(x), atol=1e-5)
    weights = torch.randn_like(output)
    (gradient,) = torch.autograd.grad(output, x, weights)
    (expected,) = torch.autograd.grad(smooth(x), x, weights)
    assert functional.cosine_similarity(gradient, expected).min() > 0.999


def test_a_mitigation_says_what_it_cannot_take():
    model, x, masks, _ = segmentation()
    with pytest.raises(ValueError, match="Rescaled and Margin need a row of class scores"):
        mitigations.Rescaled(model)(x)
    with pytest.raises(ValueError, match="needs one tensor"):
        mitigations.EOT(lambda x: {"out": model(x)})(x)
    for y in (masks, torch.rand(len(x))):
        with pytest.raises(ValueError, match="Margin needs a class label"):
            mitigations.Margin(model, x, y)
