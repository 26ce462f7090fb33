"""`margin=`: repair against closed forms, watched attacks, and margins that are at fault."""

import math
from functools import partial

import foolbox.attacks as fa
import numpy as np
import other_outputs
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from art.estimators.regression import PyTorchRegressor
from drivers import INTEGRATIONS, audited, bare, findings, foolbox_model, pgd, triggered
from oracle import distance, share
from running import ioaf_run
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import ioaf_adapters as ioaf

pytestmark = pytest.mark.filterwarnings("ignore:ioaf", "ignore::UserWarning")

TASKS = {
    "regression, Linf": other_outputs.regression,
    "regression, L2": partial(other_outputs.regression, "L2"),
    "regression, L1": partial(other_outputs.regression, "L1"),
    "regression in thousands": partial(other_outputs.regression, unit=1e4),
    "regression in thousandths": partial(other_outputs.regression, unit=1e-4),
    "cosine": partial(other_outputs.verification, "cosine"),
    "distance": partial(other_outputs.verification, "distance"),
}


def repair(task, **changes):
    given = {"x": task.x, "y": task.y} | task.arguments | changes
    return ioaf.repair(given.pop("model", task.model), progress=False, **given)


def only(result):
    (evaluation,) = result.report.to_dict()["evaluations"]
    return evaluation


@pytest.mark.parametrize("name", TASKS)
def test_repair_reaches_the_closed_form(name, device):
    task = TASKS[name]()
    assert 0.15 < share(task.robust) < share(task.holds(task.x)) - 0.15
    result = repair(task, model=task.model.to(device), x=task.x.to(device))
    task.model.cpu()
    points = result.adversarials.cpu()
    assert torch.equal(task.holds(points), task.robust)
    assert result.robust_accuracy == share(task.robust)
    p = {"Linf": math.inf, "L2": 2, "L1": 1}[task.norm]
    assert distance(points, task.x, p).max() <= task.eps * (1 + 1e-5)
    evaluation = only(result)
    assert evaluation["verdict"] == "no_known_failure" and not result.obstacles
    assert evaluation["accuracy"]["clean"] == share(task.holds(task.x))
    assert not {"I1", "I2", "I6"} & triggered(evaluation)


def test_a_distance_from_the_clean_output_has_no_slope_there_and_is_no_failure():
    task = other_outputs.verification("distance")
    for limit, expected in ((0.49, 0), (0.51, 1)):
        margin = lambda output, y, limit=limit: limit - (output - y).norm(dim=1)  # noqa: E731
        result = repair(task, y=task.model(task.x), margin=margin, budget=300)
        assert result.robust_accuracy == expected
        assert only(result)["verdict"] == "no_known_failure"


KINDS_OF_Y = {
    "array": (lambda y: y.double().numpy(), lambda y: y),
    "dictionary": (lambda y: {"target": y, "name": ["a"] * len(y)}, lambda y: y["target"]),
    "tuple": (lambda y: (y[:, :1], y[:, 1:]), lambda y: torch.cat(y, 1)),
    "list of dictionaries": (
        lambda y: [{"target": row} for row in y],
        lambda y: torch.stack([entry["target"] for entry in y]),
    ),
}


@pytest.mark.parametrize("kind", KINDS_OF_Y)
def test_any_output_and_any_y(kind):
    task = other_outputs.regression()
    pack, unpack = KINDS_OF_Y[kind]
    result = repair(
        task,
        model=lambda x: {"values": task.model(x), "count": len(x)},
        y=pack(task.y),
        margin=lambda output, y: task.margin(output["values"], unpack(y)),
        batch_size=24,
        budget=400,
    )
    assert torch.equal(task.holds(result.adversarials), task.robust)


def test_a_loader_and_a_margin_that_needs_no_y():
    task = other_outputs.regression()
    loader = DataLoader([(x, {"target": y}) for x, y in zip(task.x, task.y, strict=True)], 10)
    margin = lambda output, y: task.margin(output, y["target"])  # noqa: E731
    result = repair(task, x=loader, y=None, margin=margin, budget=400)
    assert result.robust_accuracy == share(task.robust)
    highest = task.model(task.x)[:, 0] + task.eps * task.model.weight[0].abs().sum()
    limit = float(highest.median()) + 1e-3
    result = repair(task, y=None, margin=lambda output, _: limit - output[:, 0], budget=100)
    assert result.robust_accuracy == share(highest <= limit)


def test_one_input_with_two_references_is_two_samples():
    task = other_outputs.verification("cosine", samples=8)
    result = repair(task, x=task.x[:1].repeat(8, 1), budget=0)
    assert len(set(only(result)["records"]["id"])) == 8


def test_a_stored_repair_resumes_only_under_the_same_margin(tmp_path):
    task = other_outputs.regression()
    storage = tmp_path / "repair.npz"
    first = repair(task, margin=lambda out, y: task.margin(out, y), storage=storage)
    again = repair(task, margin=lambda out, y: task.margin(out, y), storage=storage)
    assert again.robust_accuracy == first.robust_accuracy and again.queries < first.queries / 4
    with pytest.raises(ValueError, match="differs in its"):
        repair(task, margin=lambda out, y: 2 * task.margin(out, y), storage=storage)
    with pytest.raises(ValueError, match="differs in its samples"):
        repair(task, y=task.y + 1, margin=lambda out, y: task.margin(out, y), storage=storage)


BAD_MARGINS = {
    r"shape \(64,\), and its result was of shape \(\)": lambda output, y: (output - y).mean(),
    r"result was of shape \(64, 3\)": lambda output, y: output - y,
    "result was None": lambda output, y: None,
    "True or False": lambda output, y: (output - y).abs().amax(1) < 0.2,
    "NaN for": lambda output, y: (output - y)[:, 0].log(),
    "raised IndexError.*y was of shape": lambda output, y: output[:, 7],
}


@pytest.mark.parametrize("words", BAD_MARGINS)
def test_a_bad_margin_is_named(words):
    with pytest.raises(ValueError, match=words):
        repair(other_outputs.regression(), margin=BAD_MARGINS[words])


def test_bad_arguments_are_named():
    task = other_outputs.regression()
    with pytest.raises(TypeError, match=r"function of \(output, y\)"):
        repair(task, margin=lambda output: output)
    with pytest.raises(ValueError, match="leave targets out"):
        repair(task, targets=1)
    with pytest.raises(ValueError, match="an entry for each of 64 samples"):
        repair(task, y=task.y[:5])
    with pytest.raises(ValueError, match="margin=lambda"):
        repair(task, margin=None)


def test_a_margin_of_the_wrong_sign_passes_nothing():
    task = other_outputs.regression()
    result = repair(task, y=task.model(task.x), margin=lambda out, y: -task.margin(out, y))
    (finding,) = only(result)["findings"]
    assert only(result)["verdict"] == "not_checked" and "check its sign" in finding["message"]


@pytest.mark.parametrize("cut", ["detach", "round", "numpy"])
def test_a_margin_without_a_gradient_is_named_and_attacked_as_a_cut_graph(cut):
    task = other_outputs.regression(samples=24)
    margins = {
        "detach": lambda output, y: task.margin(output.detach(), y),
        "round": lambda output, y: task.margin((output * 4096).round() / 4096, y),
        "numpy": lambda output, y: 0.2 - np.abs(output.detach().numpy() - y.numpy()).max(1),
    }
    result = repair(task, margin=margins[cut], budget=2000)
    assert torch.equal(task.holds(result.adversarials), task.robust)
    assert "margin-without-gradient" in findings(only(result))
    assert "I1" not in triggered(only(result))  # The model is not to blame.
    assert any("test_margins.py" in obstacle for obstacle in result.obstacles)


def drift(model, x, target, eps, steps, size):
    point = x + torch.empty_like(x).uniform_(-eps, eps) / 10
    for _ in range(steps):
        point.requires_grad_()
        loss = (model(point) - target).abs().amax(1).sum()
        point = point.detach() + size * torch.autograd.grad(loss, point)[0].sign()
        point = x + (point - x).clamp(-eps, eps)
    return point


def watched_drift(task, steps, size, margin=None, **options):
    attack = partial(ioaf.watch(drift), task.model, task.x, task.y, task.eps, steps, size)
    return audited(attack, margin=margin or task.margin, **options)


def test_a_short_handwritten_attack_is_proved_too_high():
    task = other_outputs.regression()
    points, evaluation = watched_drift(task, 3, task.eps / 10, fix=False)
    reported = share(task.holds(points))
    assert evaluation["accuracy"]["reported"] == reported and evaluation["samples"] == 64
    assert evaluation["verdict"] == "unreliable" and evaluation["margin"] == "within_tolerance"
    assert 0.1 < evaluation["overstatement"]["proved"] <= reported - share(task.robust) + 1e-9
    assert "that y is `target`" in evaluation["inferred"]
    unwatched = bare(lambda: drift(task.model, task.x, task.y, task.eps, 3, task.eps / 10))
    assert torch.equal(points, unwatched)


def test_a_watched_attack_shows_that_a_margin_has_the_wrong_sign():
    task = other_outputs.regression()

    def reversed_margin(output, y):
        return -task.margin(output, y)

    _, evaluation = watched_drift(task, 10, task.eps / 4, reversed_margin, fix=False)
    assert evaluation["verdict"] == "invalid" and "wrong-direction" in findings(evaluation)


def test_a_margin_without_a_gradient_is_not_held_against_a_sound_attack():
    task = other_outputs.regression()

    def far_off(output, target):
        return 5 - np.abs(output.detach().numpy() - target.numpy()).max(1)

    _, evaluation = watched_drift(task, 8, task.eps / 4, far_off)
    assert "I4" in triggered(evaluation) and evaluation["verdict"] == "not_checked"


def test_the_best_point_follows_the_margin():
    """The attack pushes the first output up, and on its way passes through the forbidden band."""
    task = other_outputs.regression()

    def outside_band(output, start):
        return ((output - start)[:, 0] - 0.05).abs() - 0.02

    def push(model, x, start):
        point = x.clone()
        for _ in range(10):
            point.requires_grad_()
            (gradient,) = torch.autograd.grad((model(point) - start)[:, 0].sum(), point)
            point = x + (point.detach() + 0.005 * gradient.sign() - x).clamp(-0.05, 0.05)
        return point

    start = task.model(task.x)
    attack = partial(ioaf.watch(push), task.model, task.x, start)
    points, evaluation = audited(attack, margin=outside_band)
    assert (evaluation["accuracy"]["reported"], evaluation["accuracy"]["best_point"]) == (1, 0)
    assert "I3" in triggered(evaluation) and (outside_band(task.model(points), start) < 0).all()


def test_a_y_that_could_be_two_variables_is_not_guessed():
    task = other_outputs.regression()

    def attack(model, x, first, second):
        return drift(model, x, first, task.eps, 5, task.eps / 4)

    def run(margin):
        watched = partial(ioaf.watch(attack), task.model, task.x, task.y, task.y + 1)
        return audited(watched, margin=margin, fix=False)

    _, evaluation = run(task.margin)
    assert evaluation["verdict"] == "not_checked" and evaluation["accuracy"]["reported"] is None
    assert "`first` and `second`" in evaluation["reason"]
    points, evaluation = run(lambda output, first: task.margin(output, first))
    assert evaluation["accuracy"]["reported"] == share(task.holds(points))


def test_a_bad_margin_does_not_end_the_watched_program():
    task = other_outputs.regression()
    with pytest.warns(RuntimeWarning, match="one number for each sample"):
        points, evaluation = watched_drift(task, 3, 0.01, lambda out, y: out.sum(), strict=False)
    assert evaluation["verdict"] == "not_checked" and "bad-margin" in findings(evaluation)
    assert torch.equal(points, bare(lambda: drift(task.model, task.x, task.y, task.eps, 3, 0.01)))


def in_top_two(output, y):
    label_scores = output.gather(1, y[:, None].long())[:, 0]
    return label_scores - output.scatter(1, y[:, None].long(), -math.inf).topk(2).values[:, 1]


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_each_library_follows_a_margin(library, models, digits):
    model, (x, y) = models("standard"), digits(24)
    attack = partial(pgd, library, model, x, y, eps=0.15, steps=6, art_batch=10)
    returned = bare(attack)
    points, evaluation = audited(attack, margin=in_top_two)
    accuracy = evaluation["accuracy"]
    assert accuracy["reported"] == share(in_top_two(model(returned), y) >= 0)
    assert accuracy["reported"] > share(model(returned).argmax(1) == y)
    received = accuracy["best_point" if evaluation["fixed"] else "reported"]
    assert received == share(in_top_two(model(points), y) >= 0)
    assert evaluation["overstatement"]["proved"] + accuracy["reported"] - received > 0


def test_an_attack_that_drops_rows_is_judged_against_each_rows_own_y(models, digits):
    model, (x, y) = models("standard"), digits(24)
    attack = partial(ta.APGD(model, eps=0.1, steps=8, n_restarts=2), x, y)
    margin = lambda output, y: output.gather(1, y[:, None])[:, 0] - output.amax(1) + 1e-4  # noqa: E731
    points, under_margin = audited(attack, margin=margin, counter_attack=False)
    _, by_classes = audited(attack, counter_attack=False)
    assert under_margin["records"]["best_point"] == by_classes["records"]["best_point"]
    assert under_margin["accuracy"]["best_point"] == share(model(points).argmax(1) == y)


def test_foolboxs_own_flags_are_left_true(models, digits):
    model, (x, y) = models("standard"), digits(16)
    attack = partial(fa.LinfPGD(steps=5), foolbox_model(model, x), x, y, epsilons=0.15)
    (_, points, success), _ = audited(attack, margin=in_top_two)
    assert torch.equal(success, model(points).argmax(1) != y)


def test_arts_regressor_under_a_margin():
    task = other_outputs.regression()
    model = nn.Linear(20, 1).requires_grad_(False)
    y = model(task.x)[:, 0] + 0.05 * torch.randn(64)
    regressor = PyTorchRegressor(model, nn.MSELoss(), (20,), device_type="cpu")
    attack = evasion.ProjectedGradientDescent(
        regressor, eps=0.05, eps_step=0.005, max_iter=3, batch_size=24, verbose=False
    )
    margin = lambda output, y: 0.15 - (output[:, 0] - y).abs()  # noqa: E731
    points, evaluation = audited(lambda: attack.generate(task.x.numpy(), y.numpy()), margin=margin)
    reported = share(margin(model(torch.from_numpy(points)), y) >= 0)
    robust = share((model(task.x)[:, 0] - y).abs() + 0.05 * model.weight.abs().sum() <= 0.15)
    assert evaluation["accuracy"]["best_point"] == reported
    assert 0.1 < evaluation["overstatement"]["proved"] <= reported - robust + 1e-9


SCRIPT = """
    import torch
    from torch.nn import functional as F

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 8)).eval()
    gallery = torch.rand(40, 3, 4, 4)
    probes = (gallery + 0.15 * torch.randn_like(gallery)).clamp(0, 1)

    def verified(embedding, enrolled):
        return F.cosine_similarity(embedding, enrolled) - 0.8

    kept = 0
    for x, photos in zip(probes.split(20), gallery.split(20)):
        enrolled = net(photos).detach()
        adv = x.clone()
        for _ in range(3):
            adv.requires_grad_()
            loss = F.cosine_similarity(F.normalize(net(adv)), net(photos).detach()).sum()
            adv = adv.detach() - 0.01 * torch.autograd.grad(loss, adv)[0].sign()
            adv = (x + (adv - x).clamp(-0.06, 0.06)).clamp(0, 1)
        kept += (verified(net(adv), enrolled) >= 0).sum().item()
    print(kept / 40, torch.rand(1).item())
"""


def test_ioaf_run_takes_a_margin_from_the_script_or_from_a_file_of_its_own(tmp_path):
    (tmp_path / "judge.py").write_text(
        "import torch\n"
        "print(torch.rand(1))\n"
        "def same(output, enrolled):\n"
        "    return torch.cosine_similarity(output, enrolled) - 0.8\n"
    )
    options = ["--margin", "script.py:verified", "--repair"]
    done, report = ioaf_run(tmp_path, *options, "script.py", script=SCRIPT)
    (evaluation,) = report["evaluations"]
    printed = float(done.stdout.split()[0])
    assert (evaluation["samples"], evaluation["eps"]) == (40, pytest.approx(0.06))
    assert evaluation["accuracy"]["reported"] == printed and evaluation["scored_by"] == "ioaf"
    assert evaluation["verdict"] == "unreliable"
    assert evaluation["accuracy"]["repaired"] < printed

    again, report = ioaf_run(tmp_path, "--margin", "judge.py:same", "script.py")
    assert again.stdout == done.stdout
    assert report["evaluations"][0]["accuracy"]["reported"] == printed


def test_a_classifiers_loss_hides_no_margin(models, digits):
    model, (x, y) = models("standard"), digits(16)

    def fgsm(model, images, labels):
        images = images.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(images), labels), images)
        return (images.detach() + 0.2 * gradient.sign()).clamp(0, 1)

    points, evaluation = audited(lambda: ioaf.watch(fgsm)(model, x, y), margin=in_top_two)
    assert evaluation["accuracy"]["best_point"] == share(in_top_two(model(points), y) >= 0)
