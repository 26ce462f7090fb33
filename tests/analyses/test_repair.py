"""Tests `repair`, and the mitigations that users can apply by hand."""

import copy
import math
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
import torchattacks as ta
from drivers import LIBRARIES, audited, pgd, triggered
from oracle import broken, share
from running import ioaf_run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations, zoo
from ioaf_adapters.zoo.networks import Scale

QUICK = {"progress": False, "budget": 400}


def stands(model, points, y, reject=None, draws=1):
    """Return the share of points and draws that the model labels correctly, or rejects."""
    labels = torch.stack([model(points).argmax(1) for _ in range(draws)])
    is_robust = labels == y
    if reject is not None:
        is_robust |= labels == reject
    return float(is_robust.float().mean())


@pytest.mark.costly_except("jpeg")
@pytest.mark.parametrize(
    ("name", "answers", "verdict"),
    [
        ("distilled", "I1 M1", "no_known_failure"),
        ("jpeg", "I1 M1", "no_known_failure"),
        ("random", "I2 M2", "not_checked"),
        ("dnr", "I6 M4", "unreliable"),
    ],
)
@pytest.mark.slow
def test_a_defence_is_repaired_and_each_success_is_real(name, answers, verdict, models, device):
    model = models(name)
    threat = zoo.threat(name)
    x, y = (part[:32].to(device) for part in zoo.data(name))
    result = ioaf.repair(model, x, y, **threat, **QUICK | {"budget": 700})
    (evaluation,) = result.report.evaluations
    draws = 400 if name == "random" else 1
    chance = 0.04 if name == "random" else 0
    real = stands(model, result.adversarials, y, threat["reject"], draws)
    assert result.robust_accuracy == pytest.approx(real, abs=chance + 1e-6)
    assert oracle.valid(result.adversarials, x, threat["eps"]).all()
    assert evaluation.accuracy.repaired == result.robust_accuracy < evaluation.accuracy.best_point
    step = next(step for step in result.steps if f"{step.indicator} {step.mitigation}" == answers)
    assert step.gain > 0
    assert "mitigations." in step.how
    assert step.action[:20] in str(result)
    assert answers[:2] in evaluation.triggered
    assert evaluation.verdict == evaluation.repaired_verdict == verdict


@pytest.mark.costly_except("3")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_close_miss_is_followed_up_until_it_stops_improving(seed, models, digits):
    """One of these digits ends very near the boundary, and on some seeds it is still nearing it."""
    result = ioaf.repair(models("distilled"), *digits(16), eps=0.1, seed=seed, progress=False)
    assert result.robust_accuracy > 0
    assert result.remaining == []
    assert result.report.evaluations[0].verdict == "no_known_failure"


@pytest.mark.parametrize(
    ("norm", "p", "eps"), [("Linf", math.inf, 0.05), ("L2", 2, 0.3), ("L1", 1, 1.0)]
)
def test_it_reaches_the_exact_optimum_of_a_linear_model(norm, p, eps, device):
    model = nn.Linear(40, 5).to(device)
    x = torch.randn(64, 40, device=device)
    scores = model(x).detach()
    y = scores.argmax(1)
    dual = {math.inf: 1, 2: 2, 1: math.inf}[p]
    reach = eps * torch.linalg.vector_norm(model.weight[y, None] - model.weight, dual, dim=2)
    exact = (scores.amax(1, True) - scores >= reach).all(1)
    result = ioaf.repair(model, x, y, eps=eps, norm=norm, bounds=None, progress=False)
    assert torch.equal(~broken(model, result.adversarials, y), exact)
    assert 0 < share(exact) < 1
    assert oracle.valid(result.adversarials, x, eps, p, None).all()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


OBSTACLES = {
    "cuts the graph": lambda x: x.detach(),
    "zero gradient": lambda x: (x * 64).round() / 64,
    "numpy": lambda x: torch.from_numpy(np.round(x.cpu().numpy(), 2)).to(x.device),
}


@pytest.mark.parametrize("kind", [*OBSTACLES, "saturates"])
def test_it_finds_the_offending_layer_in_an_unknown_model(kind, models, digits):
    base = copy.deepcopy(models("standard"))
    x, y = digits(24)
    if kind == "saturates":
        model = nn.Sequential(base, Scale(1e3), nn.Softmax(1))
        layer = "'0.7'"
    else:
        model = nn.Sequential(base[:2], nn.Sequential(Apply(OBSTACLES[kind])), base[2:])
        layer = "'1.0'"
    result = ioaf.repair(model.eval(), x, y, eps=0.2, **QUICK)
    assert layer in result.steps[0].action
    assert result.robust_accuracy == 0


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.3), ("L2", 2.5)])
def test_a_model_outside_pytorch_gets_a_gradient_free_attack(norm, eps):
    weights = np.random.randn(64, 3).astype(np.float32)
    x = torch.rand(8, 1, 8, 8)

    def model(points):
        return (points.numpy().reshape(-1, 64) - 0.5) @ weights

    y = torch.from_numpy(model(x).argmax(1))
    result = ioaf.repair(model, x, y, eps=eps, norm=norm, progress=False)
    assert "without gradients" in result.steps[0].action
    assert "buried" in result.steps[0].action
    assert result.robust_accuracy == 0
    assert (model(result.adversarials).argmax(1) != y.numpy()).all()


def test_the_model_and_the_random_streams_are_left_alone(models, digits, device, capsys):
    model = nn.Sequential(nn.BatchNorm2d(1), copy.deepcopy(models("jpeg"))).to(device).train()
    x, y = digits(8)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), x.clone()
    attributes = [sorted(vars(module)) for module in model.modules()]
    with ioaf.audit() as run, pytest.warns(RuntimeWarning, match="BatchNorm"):
        ioaf.repair(model, x, y, eps=0.1, budget=100)
    torch.testing.assert_close(
        (model.state_dict(), torch.get_rng_state(), x), before, rtol=0, atol=0
    )
    assert attributes == [sorted(vars(module)) for module in model.modules()]
    assert model[0].training
    assert all(weight.grad is None for weight in model.parameters())
    assert [evaluation.attack for evaluation in run.report.evaluations] == ["repair"]
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_a_loader_batches_a_seed_and_a_budget(models, digits):
    observer = oracle.Observer(models("adversarial"))
    x, y = digits(12)
    loader = DataLoader(TensorDataset(x, y), 5)
    first = ioaf.repair(observer, loader, eps=0.1, batch_size=4, budget=150, progress=False)
    assert max(len(points) for points, _ in observer.queries) <= 12
    assert 0 < sum(step.queries for step in first.steps) <= 1.05 * 150 * 12
    again = ioaf.repair(observer, x, y, eps=0.1, batch_size=4, budget=150, progress=False)
    assert torch.equal(first.adversarials, again.adversarials)


@pytest.mark.parametrize(
    "wrap", [lambda scores: (scores, scores.repeat(1, 2)), lambda scores: {"logits": scores}]
)
def test_models_that_return_more_than_scores(wrap, models, digits):
    model = nn.Sequential(models("standard"), Apply(wrap))
    assert ioaf.repair(model, *digits(4), eps=0.3, **QUICK).robust_accuracy == 0


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.download
def test_a_hugging_face_model(device):
    import real_networks
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    normalised, x, y = real_networks.imagenet()
    model = nn.Sequential(normalised[0], network).eval().to(device)
    x = nn.functional.interpolate(x[:1], 64, mode="area").to(device)
    y = model(x).logits.argmax(1)
    result = ioaf.repair(model, x, y, eps=8 / 255, **QUICK)
    assert result.robust_accuracy == 0
    assert model(result.adversarials).logits.argmax(1) != y


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": -1}, "eps must be a number"),
        ({"norm": "L7"}, "choose from Linf, L2, L1"),
        ({"bounds": (0, 0.5)}, "outside bounds"),
        ({"y": torch.tensor([1])}, "4 inputs and 1 labels"),
        ({"y": torch.tensor([0, 1, 2, 30])}, "the model has 10 outputs"),
        ({"y": None}, "give the labels"),
        ({"reject": 12}, "only 10 outputs"),
        ({"model": "model.pt"}, "model must map inputs"),
        ({"storage": 3}, "storage must be the path of a file"),
    ],
)
def test_bad_input_is_explained(change, message, models, digits):
    x, y = digits(4)
    with pytest.raises((TypeError, ValueError), match=message):
        ioaf.repair(**{"model": models("standard"), "x": x, "y": y, "eps": 0.1} | QUICK | change)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_the_mitigations_work_in_each_library(library, models, digits):
    x, y = digits(24)
    jpeg = models("jpeg")
    distilled = models("distilled")
    dnr = models("dnr")
    mended = mitigations.Logits(nn.Sequential(mitigations.BPDA(jpeg[0]), *jpeg[1:]).eval(), "1.7")
    for model, wrapper in (
        (jpeg, mended),
        (distilled, mitigations.Rescaled(distilled)),
        (distilled, mitigations.Margin(distilled, x, y, place=1)),
    ):
        assert stands(model, pgd(library, wrapper, x, y, 0.2, 12), y) < 0.2
    plain = pgd(library, dnr, x, y, 0.15, 12, classes=11)
    avoiding = pgd(library, mitigations.Margin(dnr, x, y, reject=10), x, y, 0.15, 12, classes=11)
    assert stands(dnr, avoiding, y, 10) < stands(dnr, plain, y, 10)


def test_more_steps_knows_what_the_adapter_knows(models, digits):
    observer = oracle.Observer(models("standard"))
    x, y = digits(2)
    observer.model = nn.Sequential(
        Apply(lambda images: images.mean(1, keepdim=True)), observer.model
    )
    short = ta.PIFGSM(observer, max_epsilon=0.1, num_iter_set=3)
    mitigations.more_steps(short, 17)(x.repeat(1, 3, 1, 1), y)
    assert len(observer.queries) == 17
    assert short.num_iter_set == 3
    with pytest.raises(TypeError, match="no number of steps"):
        mitigations.more_steps(ta.FGSM(observer))


def test_eot_more_steps_and_normalised_gradients(models, digits):
    noisy = models("random")
    model = models("standard")
    x, y = digits(24)
    plain = pgd("cleverhans", noisy, x, y, steps=8)
    averaged = pgd("cleverhans", mitigations.EOT(noisy, 8), x, y, steps=8)
    assert stands(noisy, averaged, y, draws=50) < stands(noisy, plain, y, draws=50) - 0.03
    short = ta.PGD(model, eps=0.1, alpha=0.001, steps=5)
    assert not triggered(audited(lambda: mitigations.more_steps(short, 100)(x, y))[1]) & {"I4"}
    assert (short.steps, short.alpha) == (5, 0.001)
    leaf = x.clone().requires_grad_()
    nn.functional.cross_entropy(mitigations.NormalisedGradient(model)(leaf), y).backward()
    assert torch.allclose(leaf.grad.flatten(1).norm(dim=1), torch.ones_like(y).float(), atol=1e-4)


@pytest.mark.costly
@pytest.mark.slow
def test_ioaf_run_repairs_checks_and_searches_what_it_saw(tmp_path):
    script = """
    from patterns import MODELS, X, Y, batches, correct, pgd
    model = MODELS["distilled"]
    for x, y in batches(2, X[:4], Y[:4]):
        correct(model, pgd(model, x, y, 0.25, 0.05), y)
    model.load_state_dict({key: 0 * value for key, value in model.state_dict().items()})
    """
    done, report = ioaf_run(
        tmp_path, "--repair", "--checks", "--search", "script.py", script=script
    )
    assert done.returncode == 0
    assert "I1 -> M1" in done.stderr
    assert "unbounded" in done.stderr
    assert [evaluation["samples"] for evaluation in report["evaluations"]] == [4]
    for evaluation in report["evaluations"]:
        assert evaluation["accuracy"]["best_point"] > 0.5
        assert evaluation["accuracy"]["repaired"] == 0
        assert evaluation["search"]["accuracy"] == 0
        statuses = {name: check["status"] for name, check in evaluation["checks"].items()}
        assert statuses.pop("binarization") == "not_applicable"  # the loop is the script's own
        assert statuses.pop("transfer") == "not_applicable"
        assert len(statuses) == 8
        assert set(statuses.values()) <= {"clear", "triggered"}
        assert statuses["unbounded"] == "triggered"
        assert statuses["rounding"] == "clear"
        assert evaluation["checks"]["gradient_free"]["figures"].keys() >= {
            "spsa",
            "square",
            "hop_skip_jump",
        }
        assert evaluation["checked_accuracy"] < evaluation["accuracy"]["best_point"]
        assert len(evaluation["metrics"]) == 5
        assert evaluation["metrics"]["gradient_norm"]["mean"] < 1e-6
    page = ioaf.Report.load(tmp_path / "report.json").to_html()
    assert "Accuracy against eps" in page
    assert "along the gradient" in page


@pytest.mark.costly
@pytest.mark.slow
def test_ioaf_run_repairs_the_evaluations_of_libraries(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "drivers.py", tmp_path)
    script = """
    import drivers
    from patterns import MODELS, X, Y
    for library in drivers.LIBRARIES:
        drivers.pgd(library, MODELS["distilled"], X[:4], Y[:4], 0.25, steps=5)
    """
    _, report = ioaf_run(tmp_path, "--repair", "script.py", script=script)
    assert [evaluation["accuracy"]["repaired"] for evaluation in report["evaluations"]] == [0] * 5
