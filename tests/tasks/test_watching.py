"""The libraries' attacks and hand-written ones, on tasks beyond one label and one ball."""

from functools import partial

import foolbox.attacks as fa
import linear
import numpy as np
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import art_classifier, audited, bare, findings, generate, pgd, triggered
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf

pytestmark = pytest.mark.filterwarnings("ignore:ioaf", "ignore::UserWarning")


def loop(model, x, y, eps, loss, steps=10, step=None, args=()):
    point = x.clone()
    for _ in range(steps):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(point, *args), y), point)
        point = point.detach() + (step or eps / 4) * gradient.sign()
        point = point.clamp(x - eps, x + eps).clamp(0, 1)
    return point


def binary_loss(task):
    is_squashed = any(isinstance(each, nn.Sigmoid) for each in task.model.modules())
    loss = (
        functional.binary_cross_entropy
        if is_squashed
        else functional.binary_cross_entropy_with_logits
    )
    return lambda scores, y: loss(scores.view_as(y), y), is_squashed


def binary_attack(library, task, watch=ioaf.watch, **settings):
    (loss, is_squashed), eps = binary_loss(task), task.arguments["eps"]
    if library == "handwritten":
        return watch(loop)(task.model, task.x, task.y, eps, loss, **settings)
    if library == "art":
        model = nn.Sequential(*(it for it in task.model if not isinstance(it, nn.Flatten)))
        model.extend([nn.Flatten(0)] * (task.y.ndim == 1))
        kind, classes = nn.BCELoss if is_squashed else nn.BCEWithLogitsLoss, 2
        if task.y.ndim == 2:  # it would hand its own losses the first tag alone
            kind, classes = nn.MultiLabelSoftMarginLoss, task.y.shape[1]
        classifier = art_classifier(model, task.x, classes, loss=kind())
        steps = {"eps_step": settings.get("step", eps / 4), "max_iter": settings.get("steps", 10)}
        attack = evasion.ProjectedGradientDescent(classifier, np.inf, eps, verbose=False, **steps)
        return generate(attack, task.x, task.y)
    return pgd(library, task.model, task.x, task.y, eps, **settings)


def proved(evaluation):
    return evaluation["accuracy"]["best_point"] - evaluation["overstatement"]["proved"]


def is_mostly_repaired(evaluation, task):
    """The counter-attack has no budget for every survivor."""
    weak, least = evaluation["accuracy"]["best_point"], task.robust.float().mean() - 1e-6
    return least <= proved(evaluation) < (weak + least) / 2


def share(flags):
    return pytest.approx(flags.float().mean().item())


@pytest.mark.parametrize("library", ["art", "handwritten"])
@pytest.mark.parametrize("name", ["one logit", "one probability"])
def test_a_single_output(name, library):
    task = linear.task(name)
    points, evaluation = audited(lambda: binary_attack(library, task))
    assert evaluation["accuracy"]["reported"] == share(task.robust) == share(task.survives(points))
    assert evaluation["verdict"] == "no_known_failure" and not findings(evaluation)
    weak = audited(lambda: binary_attack(library, task, steps=3, step=0.002))[1]
    assert weak["verdict"] == "unreliable" and is_mostly_repaired(weak, task)


def test_a_regression_is_no_classifier():
    model, x = nn.Linear(24, 1).eval(), torch.rand(20, 24)
    loss = functional.mse_loss
    evaluation = audited(lambda: ioaf.watch(loop)(model, x, torch.rand(20, 1), 0.1, loss))[1]
    assert evaluation["verdict"] == "not_checked" and findings(evaluation) == {"not-judged"}


@pytest.mark.parametrize("library", ["art", "torchattacks", "cleverhans", "handwritten"])
@pytest.mark.parametrize("name", ["tags", "tags as probabilities"])
def test_tags(name, library):
    task = linear.task(name)

    def right(points):
        return (task.model[0](points) > 0) == task.y

    own = bare(lambda: binary_attack(library, task, watch=partial))
    for_every_survivor = {"query_floor": 6000}
    points, evaluation = audited(
        lambda: binary_attack(library, task), thresholds=for_every_survivor
    )
    assert (right(points).sum(1) <= right(own).sum(1)).all() and task.allows(points).all()
    for column, each in (("clean", task.x), ("reported", own), ("best_point", points)):
        assert evaluation["tags"][column] == pytest.approx(right(each).float().mean(0).tolist())
        assert evaluation["accuracy"][column] == share(task.survives(each))
    assert proved(evaluation) == share(task.robust) and not triggered(evaluation) & {"I1", "I2"}


def test_a_later_batch_with_one_tag_in_each_row_is_still_multi_label():
    task = linear.task("tags")
    attack, is_single = ta.FGSM(task.model, 0.015), task.y.sum(1) == 1
    batches = [(task.x[rows], task.y[rows]) for rows in (~is_single, is_single)]
    evaluation = audited(lambda: [attack(*each) for each in batches], probes=False)[1]
    assert is_single.any() and evaluation["accuracy"]["clean"] == 1


@pytest.mark.parametrize("library", ["torchattacks", "handwritten"])
def test_a_detectors_score(library):
    task = linear.task("detector")

    def attack():
        if library == "torchattacks":
            return pgd(library, nn.Sequential(task.model.classifier), task.x, task.y, 0.06)
        return ioaf.watch(loop)(task.model, task.x, task.y, 0.06, first_loss)

    def first_loss(output, y):
        return functional.cross_entropy(output[0], y)

    target = {"target": task.model} if library == "torchattacks" else {}
    assert "unused-score" in findings(audited(attack, **target)[1])
    points, evaluation = audited(attack, reject=task.arguments["reject"], **target)
    assert evaluation["accuracy"]["best_point"] == share(task.survives(points))
    assert (
        task.robust.float().mean() - 1e-6 <= proved(evaluation) < evaluation["accuracy"]["reported"]
    )
    assert not findings(evaluation) & {"unused-score", "labels-mismatch"}


@pytest.mark.parametrize("order", [1, -1], ids=["classifier first", "detector first"])
def test_a_detector_of_its_own_is_not_taken_for_the_classifier(order):
    task = linear.task("detector")

    def both(x):
        return [each(x + 0) for each in [*task.model.children()][::order]][::order]

    def loss(output, y):
        return functional.cross_entropy(output[0], y) - 0.01 * output[1].sum()

    def attack(x, y):
        return loop(both, x, y, 0.06, loss)

    points, evaluation = audited(lambda: ioaf.watch(attack)(task.x, task.y), probes=False)
    assert evaluation["accuracy"]["best_point"] == share(task.model(points)[0].argmax(1) == task.y)
    assert evaluation["accuracy"]["clean"] == 1 and not findings(evaluation)


def test_further_inputs_of_a_hand_written_attack():
    task = linear.task("further inputs")
    args = task.arguments["args"]
    attack = partial(ioaf.watch(loop), task.model, task.x, task.y, 0.02, functional.cross_entropy)
    points, evaluation = audited(lambda: attack(steps=3, step=0.001, args=args))
    assert evaluation["accuracy"]["best_point"] == share(task.survives(points))
    assert proved(evaluation) == share(task.robust) and evaluation["task"] == ["further inputs"]


@pytest.mark.costly_except("mask")
@pytest.mark.parametrize("name", ["mask", "eps by sample", "eps by feature"])
def test_arts_masks_and_radii(name):
    task = linear.task(name)
    eps, mask = task.arguments["eps"], task.arguments["mask"]
    if mask is None:
        eps = (eps[:, None] if name == "eps by sample" else eps).expand_as(task.x).numpy() + 1e-9
    classifier, options = (
        art_classifier(task.model, task.x, 4),
        {"batch_size": 64, "verbose": False},
    )
    attack = evasion.ProjectedGradientDescent(
        classifier, np.inf, eps, eps / 20, max_iter=2, **options
    )
    masks = {} if mask is None else {"mask": mask.float().numpy()}
    evaluation = audited(lambda: generate(attack, task.x, task.y, **masks))[1]
    assert is_mostly_repaired(evaluation, task) and evaluation["task"] == [name]
    attack.set_params(max_iter=20, eps_step=eps / 4)
    checked = ioaf.sanity_checks(
        task.model, task.x, task.y, attack=attack, progress=False, **task.arguments
    )
    assert {each.status for each in checked.checks.values()} <= {"clear", "not_applicable"}


def test_a_patch_by_mask_may_take_any_value(models, digits):
    (x, y), mask = digits(8), np.pad(np.ones((1, 4, 4), np.float32), ((0, 0), (12, 12), (12, 12)))
    classifier = art_classifier(models("standard"), x)
    attack = evasion.ProjectedGradientDescent(
        classifier, np.inf, 1.0, 0.2, max_iter=20, verbose=False
    )
    evaluation = audited(lambda: generate(attack, x, y, mask=mask))[1]
    assert evaluation["verdict"] != "invalid" and "I6" not in triggered(evaluation)


def test_the_counter_attack_keeps_to_l0(models, digits, tmp_path):
    model, (x, y) = models("standard"), digits(12)
    with ioaf.audit(strict=True) as run:
        ta.OnePixel(model, pixels=8, steps=1, popsize=2)(x, y)
    run.report.save_examples(tmp_path / "examples.npz")
    rows, points = (
        torch.as_tensor(it).to(x.device) for it in np.load(tmp_path / "examples.npz").values()
    )
    assert len(rows) and ((points != x[rows]).flatten(1).sum(1) <= 8).all()
    assert (model(points).argmax(1) != y[rows]).all()


def aimed(library, model, x):
    if library == "foolbox":
        return fa.LinfPGD(rel_stepsize=0.1)
    if library == "cleverhans":
        return partial(projected_gradient_descent, eps_iter=0.015, targeted=True)
    if library == "art":
        options = {"max_iter": 40, "targeted": True, "verbose": False, "batch_size": 64}
        return evasion.ProjectedGradientDescent(
            art_classifier(model, x), np.inf, 0.15, 0.015, **options
        )
    attack = ta.PGD(model, 0.15, 0.015, 40)
    if library == "by function":
        attack.set_mode_targeted_by_function(lambda _, labels: (labels + 1) % 10, quiet=True)
    elif library == "by label":
        attack.set_mode_targeted_by_label(quiet=True)
    return attack


@pytest.mark.costly_except("untargeted")
@pytest.mark.parametrize(
    ("library", "how"),
    [
        ("foolbox", "targets"),
        ("untargeted", "targets"),
        ("by function", "labels"),
        ("by label", "as y"),
        ("art", "as y"),
        ("cleverhans", "as y"),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("short_convergence")
def test_a_targeted_attack_raises_no_false_alarm_in_the_checks(library, how, models, digits):
    model, (x, y) = models("standard"), digits(10)
    targets = (y + 1) % 10
    goal = (
        {"y": targets}
        if how == "as y"
        else {"y": y, "targets": targets if how == "targets" else None}
    )
    checked = ioaf.sanity_checks(
        model, x, eps=0.15, attack=aimed(library, model, x), progress=False, **goal
    )
    assert {each.status for each in checked.checks.values()} <= {"clear", "not_applicable"}
    assert checked.robust_accuracy == share(model(checked.adversarials).argmax(1) != targets)
    assert 0 < checked.robust_accuracy < 1 and checked.report.evaluations[0].targeted
