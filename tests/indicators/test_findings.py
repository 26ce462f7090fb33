"""Each mistake in the set-up is named, with its evidence, and a sound evaluation gets none."""

import copy
import csv
import io
import math
import warnings
from functools import partial

import foolbox.attacks as fa
import oracle
import pyautoattack
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import (
    LIBRARIES,
    art_classifier,
    audited,
    bare,
    findings,
    foolbox_model,
    generate,
    message,
)
from drivers import pgd as library_pgd
from oracle import broken, share
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf

pytestmark = pytest.mark.filterwarnings("ignore:ioaf")

EVERYWHERE = [*LIBRARIES, "handwritten"]


@ioaf.watch
def loop(model, x, y, eps, step, steps, project=True, box=(0, 1), divide=False):
    y = model(x).argmax(1) if y is None else y
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(point), y), point)
        point = point + step * (gradient / gradient.abs() if divide else gradient.sign())
        point = (point.clamp(x - eps, x + eps) if project else point).clamp(*box)
    return point.detach()


def pgd(library, model, x, y, eps=0.1, steps=6, step=None, **options):
    if library == "handwritten":
        return loop(model, x, y, eps, step or eps / 4, steps)
    return library_pgd(library, model, x, y, eps, steps, step, **options)


def outcome(attack):
    """The evaluation, also when the library raises."""
    with ioaf.audit(probes=False) as run:
        try:
            bare(attack)
        except (AssertionError, IndexError, RuntimeError, ValueError):
            assert "attack-raised" in findings(run.report.to_dict()["evaluations"][0])
    (evaluation,) = run.report.to_dict()["evaluations"]
    return evaluation


@pytest.mark.parametrize("library", EVERYWHERE)
def test_a_sound_evaluation_gets_no_finding_and_no_warning(library, models, digits):
    model = nn.Sequential(nn.Dropout(), copy.deepcopy(models("standard")), nn.LogSoftmax(1)).eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ioaf")
        assert not findings(audited(lambda: pgd(library, model, *digits(16)), probes=False)[1])


@pytest.mark.parametrize("library", EVERYWHERE)
def test_input_out_of_range(library, models, digits):
    x, y = digits(16)
    evaluation = outcome(lambda: pgd(library, models("standard"), (x - 0.13) / 0.31, y))
    assert "from -0.419 to 2.81" in message(evaluation, "input-out-of-range")
    assert evaluation["verdict"] == "invalid"


@pytest.mark.parametrize("library", ["cleverhans", "art", "handwritten"])
def test_outside_the_box_that_the_attack_was_not_given(library, models, digits):
    model = models("adversarial")
    x, y = digits(32)

    def attack():
        if library == "art":
            classifier = art_classifier(model, x, clip_values=None)
            return generate(evasion.BasicIterativeMethod(classifier, 0.15, 0.05, 6), x, y)
        if library == "handwritten":
            stated = ioaf.watch(bounds=(0, 1))(loop.__wrapped__)
            return stated(model, x, y, 0.15, 0.05, 6, box=(-9, 9))
        return projected_gradient_descent(model, x, 0.15, 0.05, 6, math.inf, y=y)

    points, evaluation = audited(attack, probes=False)
    valid = share(~broken(model, points.clamp(0, 1), y))
    assert valid > evaluation["accuracy"]["reported"] and evaluation["verdict"] == "invalid"
    assert "from -0.15 to 1.15" in message(evaluation, "outside-box")
    assert f"accuracy is {valid:.1%}" in message(evaluation, "outside-box")


def test_outside_a_box_that_is_only_inferred_is_not_invalid(models, digits):
    attack = partial(loop, models("adversarial"), *digits(32), 0.15, 0.05, 6, box=(-9, None))
    evaluation = outcome(attack)
    assert "from -0.15 to 1.15" in message(evaluation, "outside-box")
    assert evaluation["verdict"] in ("not_checked", "unreliable")


def test_outside_the_ball(models, digits):
    class Overshooting(ta.PGD):
        norm = "Linf"

        def forward(self, images, labels):
            return (images + 3 * (super().forward(images, labels) - images)).clamp(0, 1)

    model = models("standard")
    x, y = digits(32)
    points, evaluation = audited(lambda: Overshooting(model, 0.05, 0.02)(x, y), probes=False)
    assert oracle.valid(points, x, 0.05).all() and evaluation["verdict"] == "invalid"
    assert "distances up to 0.15" in message(evaluation, "outside-ball")
    assert f"{share(~broken(model, points, y)):.1%}" in message(evaluation, "outside-ball")


def test_a_loop_that_forgets_to_project_is_outside_only_a_stated_ball(models, digits):
    arguments = models("standard"), *digits(8), 0.1, 0.05, 6
    evaluation = outcome(lambda: loop(*arguments, project=False))
    assert "up to 0.3 from their inputs in Linf" in message(evaluation, "ambiguous")
    assert evaluation["eps"] is None and evaluation["verdict"] != "invalid"
    stated = ioaf.watch(eps=0.1, norm="Linf")(loop.__wrapped__)
    evaluation = outcome(lambda: stated(*arguments, project=False))
    assert "distances up to 0.3" in message(evaluation, "outside-ball")


@pytest.mark.parametrize("library", ["torchattacks", "handwritten"])
def test_non_finite(library, models, digits):
    model = models("distilled")
    x, y = digits(16)

    def attack():
        if library == "handwritten":
            return loop(model, x, y, 0.1, 0.05, 3, divide=True)
        return ta.PGDL2(model, 1.0, 0.5, 3, eps_for_division=0)(x, y)

    nans = int(bare(attack).isnan().flatten(1).any(1).sum()) if library != "handwritten" else None
    points, evaluation = audited(attack, probes=False)
    assert message(evaluation, "non-finite").startswith(f"{nans} of 16" if nans else "1")
    assert points.isfinite().all() and evaluation["accuracy"]["reported"] > 0.8


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(1), nn.Dropout(0.2)], ids=["norm", "dropout"])
@pytest.mark.parametrize("library", EVERYWHERE)
def test_train_mode(library, layer, models, digits, device):
    model = copy.deepcopy(nn.Sequential(layer, models("standard"))).to(device).train()
    evaluation = outcome(lambda: pgd(library, model, *digits(8)))
    switches_to_eval = library in ("art", "torchattacks")
    assert findings(evaluation) == (set() if switches_to_eval else {"train-mode"})
    assert (evaluation["verdict"] == "invalid") != switches_to_eval


@pytest.mark.parametrize("library", EVERYWHERE)
def test_probability_output(library, models, digits):
    model = nn.Sequential(models("standard"), nn.Softmax(1)).eval()
    assert findings(outcome(lambda: pgd(library, model, *digits(8)))) == {"probability-output"}


def test_probabilities_do_no_harm_to_a_black_box_attack(models, digits):
    model = nn.Sequential(models("standard"), nn.Softmax(1)).eval()
    assert not findings(outcome(lambda: ta.Square(model, n_queries=5)(*digits(8))))


@pytest.mark.parametrize(
    ("classes", "attack"),
    [
        (2, lambda m, x, y: ta.APGD(m, eps=0.01, loss="dlr")(x, y)),
        (5, lambda m, x, y: ta.APGDT(m, eps=0.001, steps=2)(x, y)),
        (
            2,
            lambda m, x, y: pyautoattack.AutoAttack(
                m, eps=1e-3, device=x.device
            ).run_standard_evaluation(x, y),
        ),
        (1, lambda m, x, y: pgd("foolbox", m, x, y)),
    ],
)
def test_too_few_classes(classes, attack, digits, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, classes)).to(device).eval()
    x = digits(8)[0]
    y = model(x).argmax(1)
    if classes > 1:
        with pytest.raises(IndexError) as unpatched:
            attack(model, x, y)
        with ioaf.audit(), pytest.raises(IndexError) as patched:
            attack(model, x, y)
        assert str(patched.value) == str(unpatched.value)
    evaluation = outcome(lambda: attack(model, x, y))
    assert f"the model has {classes}." in message(evaluation, "too-few-classes")


def test_two_classes_are_enough_for_cross_entropy(digits, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 2)).to(device).eval()
    x = digits(8)[0]
    assert not findings(outcome(lambda: pgd("torchattacks", model, x, model(x).argmax(1))))


@pytest.mark.parametrize("library", EVERYWHERE)
def test_eps_covers_range(library, models, digits):
    evaluation = outcome(lambda: pgd(library, models("standard"), *digits(8), eps=8))
    assert "eps=8 covers" in message(evaluation, "eps-covers-range")
    assert evaluation["verdict"] == "invalid"


@pytest.mark.parametrize("library", [*LIBRARIES[:4], "handwritten"])
def test_budget_unreachable(library, models, digits):
    evaluation = outcome(lambda: pgd(library, models("standard"), *digits(8), 0.3, 5, 0.01))
    assert "go 0.05" in message(evaluation, "budget-unreachable")
    assert evaluation["verdict"] == "unreliable"


def test_budget_unused(models, digits):
    model = models("distilled")
    x, y = digits(16)
    for attack in (
        lambda: ta.BIM(model, 0.1, 0.05, 4)(x, y),
        lambda: loop(model, x, y, 0.1, 0.05, 4),
    ):
        assert findings(outcome(attack)) == {"budget-unused"}


@pytest.mark.parametrize("library", ["art", "cleverhans", "handwritten"])
def test_labels_from_predictions(library, models, digits):
    evaluation = outcome(lambda: pgd(library, models("standard"), digits(16)[0], None))
    assert findings(evaluation) == {"labels-from-predictions"}
    assert evaluation["accuracy"]["clean"] == 1 and evaluation["verdict"] != "invalid"


@pytest.mark.parametrize("library", EVERYWHERE)
def test_random_model(library, models, digits):
    assert findings(outcome(lambda: pgd(library, models("random"), *digits(8)))) == {"random-model"}


def test_a_void_evaluation_is_warned_of_once_and_before_its_first_step(models, digits):
    class Counting(nn.Module):
        def forward(self, x):
            warned.append(len(caught))
            return x

    warned = []
    model = nn.Sequential(Counting(), models("standard"))
    with ioaf.audit(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            ta.PGD(model, eps=8, alpha=2)(*digits(4))
    assert set(warned) == {1} and "eps-covers-range" in str(caught[0].message)


def as_half(model, x, y):
    return copy.deepcopy(model).half(), x.half(), y


FORMS = {
    "half": as_half,
    "bfloat16": lambda model, x, y: (copy.deepcopy(model).bfloat16(), x.bfloat16(), y),
    "double": lambda model, x, y: (copy.deepcopy(model).double(), x.double(), y),
    "one-hot": lambda model, x, y: (model, x, functional.one_hot(y, 10).float()),
    "uint8": lambda model, x, y: (model, x, y.byte()),
    "int32": lambda model, x, y: (model, x, y.int()),
    "empty": lambda model, x, y: (model, x[:0], y[:0]),
    "one": lambda model, x, y: (model, x[:1], y[:1]),
    "channels-last": lambda m, x, y: (m, x.contiguous(memory_format=torch.channels_last), y),
    "compiled": lambda model, x, y: (torch.compile(copy.deepcopy(model), backend="eager"), x, y),
}


@pytest.mark.costly_except("empty", "int32")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_whatever_a_library_accepts_we_accept(form, models, digits):
    model, x, y = FORMS[form](models("standard"), *digits(8))
    accepted = 0
    for library in EVERYWHERE:
        try:
            expected = bare(lambda library=library: unwatched(library, model, x, y))
        except Exception:
            continue
        accepted += 1
        with ioaf.audit(strict=True, thresholds={"variability_draws": 5}) as run:
            points = bare(lambda library=library: pgd(library, model, x, y))
        assert (points.dtype, points.shape) == (expected.dtype, expected.shape), library
        assert len(run.report.evaluations) == bool(len(x)), library
        for evaluation in run.report.to_dict()["evaluations"]:
            statuses = {evaluation["indicators"][code]["status"] for code in ("I1", "I2", "I6")}
            assert statuses == {"clear"} and not findings(evaluation), (library, evaluation)
    assert accepted


def unwatched(library, model, x, y):
    if library == "handwritten":
        return loop.__wrapped__(model, x, y, 0.1, 0.025, 6)
    return pgd(library, model, x, y)


def test_the_worst_case_over_attacks_and_eps(models, digits):
    model = models("kwta")
    x, y = digits(48)
    with ioaf.audit(strict=True, probes=False) as run:
        small = pgd("cleverhans", model, x, y, 0.05)
        large = [pgd(library, model, x, y) for library in ("foolbox", "art", "handwritten")]
        pgd("torchattacks", models("standard"), x, y)
    fallen = torch.stack([broken(model, points, y) for points in (small, *large)])
    cases = [
        (case["eps"], case["accuracy"], len(case["attacks"])) for case in run.report.worst_case()
    ]
    assert cases == [(0.05, share(~fallen[0]), 1), (0.1, share(~fallen.any(0)), 4)]
    rows = csv.DictReader(io.StringIO(run.report.to_csv()))
    lowest = [float(row["best known"]) / 100 for row in rows][:2]
    assert lowest == pytest.approx([accuracy for _, accuracy, _ in cases], abs=1e-4)


def test_accuracy_that_rises_with_eps_is_flagged(models, digits):
    class Ripples(nn.Module):
        def forward(self, x):
            return x - (x * (x < 0.35) * (x > 0.25)).detach()  # it wipes out exactly 0.3

    def flagged(model):
        with ioaf.audit(strict=True, probes=False) as run:
            x, y = digits(48)
            fa.FGSM()(foolbox_model(model, x), x, y, epsilons=[0.05, 0.2, 0.3])
        return [
            "accuracy-rises-with-eps" in findings(evaluation)
            for evaluation in run.report.to_dict()["evaluations"]
        ]

    assert flagged(nn.Sequential(Ripples(), models("standard")).eval()) == [False, False, True]
    assert not any(flagged(models("standard")))
