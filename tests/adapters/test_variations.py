"""Norms, targets, restarts, mini-batches, normalisation and other kinds of input."""

import math
from dataclasses import dataclass

import foolbox.attacks as fa
import numpy as np
import oracle
import pytest
import torch
import torchattacks as ta
from art.attacks import evasion
from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from cleverhans.torch.attacks.sparse_l1_descent import sparse_l1_descent
from drivers import (
    art_classifier,
    audited,
    bare,
    ensemble,
    findings,
    foolbox_model,
    generate,
    pgd,
)
from foolbox.criteria import TargetedMisclassification
from oracle import Observer, broken, share
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from torch import nn

INF = math.inf
EPS = {INF: 0.1, 2: 1.5, 1: 12.0}
NORMS = {INF: "Linf", 2: "L2", 1: "L1"}


@dataclass
class Variation:
    name: str
    run: object
    p: float = INF
    targeted: bool = False


def foolbox_case(name, p, targeted=False, times=1, **options):
    def run(model, x, y):
        attack = getattr(fa, name)(**options)
        attack = attack.repeat(times) if times > 1 else attack
        criterion = TargetedMisclassification(y) if targeted else y
        return attack(foolbox_model(model, x), x, criterion, epsilons=EPS[p])[1]

    return Variation(f"foolbox {name} x{times}", run, p, targeted)


def art_case(name, p, targeted=False, **options):
    def run(model, x, y):
        steps = {} if name == "FastGradientMethod" else {"max_iter": 8, "verbose": False}
        sizes = {"eps": EPS[p], "eps_step": EPS[p] / 4, "batch_size": 10}
        norm = {} if name == "BasicIterativeMethod" else {"norm": p}
        attack = getattr(evasion, name)(
            art_classifier(model, x), targeted=targeted, **norm | sizes | steps | options
        )
        return generate(attack, x, y)

    return Variation(f"art {name} {options}", run, p, targeted)


def torchattacks_case(name, p=INF, targeted=False, **options):
    def run(model, x, y):
        attack = getattr(ta, name)(model, eps=EPS[p], **options)
        if targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        return attack(x, y)

    return Variation(f"torchattacks {name}", run, p, targeted)


def cleverhans_case(attack, p, targeted=False, **options):
    def run(model, x, y):
        box = {"clip_min": 0, "clip_max": 1, "sanity_checks": False}
        return attack(model, x, eps=EPS[p], y=y, targeted=targeted, **box | options)

    return Variation(f"cleverhans {attack.__name__}", run, p, targeted)


def ensemble_case(p):
    def run(model, x, y):
        attack = ensemble(model, x, ["apgd-ce", "apgd-t", "fab-t", "square"], EPS[p], NORMS[p], 6)
        return attack.run_standard_evaluation(x, y, batch_size=10)[0]

    return Variation("autoattack ensemble", run, p)


def apgd_case(kind, p, **options):
    def run(model, x, y):
        attack = kind(model, n_iter=10, norm=NORMS[p], eps=EPS[p], device=x.device, **options)
        return attack.perturb(x, y)

    return Variation(f"autoattack {kind.__name__} {options}", run, p)


VARIATIONS = [
    *(foolbox_case(f"{NORMS[p]}PGD", p, t, steps=8) for p in EPS for t in (False, True)),
    foolbox_case("LinfPGD", INF, times=3, steps=5, rel_stepsize=0.3),
    foolbox_case("SparseL1DescentAttack", 1),
    foolbox_case("L2FastGradientAttack", 2),
    *(art_case("ProjectedGradientDescent", p, t) for p in EPS for t in (False, True)),
    *(art_case("AutoProjectedGradientDescent", p, nb_random_init=2) for p in EPS),
    art_case("AutoProjectedGradientDescent", INF, True, nb_random_init=2),
    art_case("AutoProjectedGradientDescent", INF, loss_type="difference_logits_ratio"),
    art_case("ProjectedGradientDescent", INF, num_random_init=3),
    art_case("MomentumIterativeMethod", 2),
    art_case("BasicIterativeMethod", INF, True),
    art_case("FastGradientMethod", 1, num_random_init=2),
    *(torchattacks_case(name, INF, True, alpha=0.02) for name in ("PGD", "BIM", "MIFGSM")),
    torchattacks_case("PGDL2", 2, alpha=0.4),
    torchattacks_case("FGSM", INF, True),
    torchattacks_case("APGD", 2, norm="L2", n_restarts=2),
    torchattacks_case("APGDT", steps=4),
    *(
        cleverhans_case(projected_gradient_descent, p, t, eps_iter=EPS[p] / 4, nb_iter=8, norm=p)
        for p in (INF, 2)
        for t in (False, True)
    ),
    *(cleverhans_case(fast_gradient_method, p, norm=p) for p in EPS),
    cleverhans_case(sparse_l1_descent, 1, eps_iter=3.0, nb_iter=8),
    *(ensemble_case(p) for p in EPS),
    *(apgd_case(APGDAttack, p, n_restarts=2) for p in EPS),
    apgd_case(APGDAttack, 1, use_largereps=True),
    apgd_case(APGDAttack, INF, loss="dlr", eot_iter=2),
    apgd_case(APGDAttack_targeted, 2, n_target_classes=2),
]


def assert_nothing_is_lost(attack, model, x, y, eps, p=INF, box=(0, 1), targeted=False):
    """`attack(model)` gives the same points when watched, and all that it saw when fixed."""
    observer = Observer(model)
    returned = bare(lambda: attack(observer))
    allowed = oracle.valid(returned, x, eps, p, box)
    expected = observer.saw_broken(x, y, eps, p, box, targeted) | broken(model, x, y, targeted)
    expected |= broken(model, returned, y, targeted) & allowed

    watched, evaluation = audited(lambda: attack(model), fix=False)
    points, _ = audited(lambda: attack(model), probes=False)

    assert torch.equal(watched, returned)
    assert torch.equal(broken(model, points, y, targeted), expected)
    assert oracle.valid(points, x, eps, p, box).all()
    assert evaluation["accuracy"]["reported"] == share(~broken(model, returned, y, targeted))
    assert evaluation["accuracy"]["best_point"] == share(~expected)
    assert "not_measured" not in {each["status"] for each in evaluation["indicators"].values()}
    assert (evaluation["norm"], evaluation["targeted"]) == (NORMS[p], targeted)
    assert evaluation["eps"] == pytest.approx(eps)
    assert bool(findings(evaluation) & {"outside-ball", "outside-box"}) == (not allowed.all())
    return evaluation


@pytest.mark.costly_except("L2PGD", "art BasicIterative", "PGDL2", "sparse_l1", "largereps")
@pytest.mark.parametrize(
    "case", VARIATIONS, ids=lambda c: f"{c.name} {NORMS[c.p]}{' targeted' * c.targeted}"
)
@pytest.mark.slow
def test_variation(case, models, digits):
    model, (x, y) = models("kwta"), digits(24)
    y = (y + 1) % 10 if case.targeted else y
    evaluation = assert_nothing_is_lost(
        lambda model: case.run(model, x, y), model, x, y, EPS[case.p], case.p, (0, 1), case.targeted
    )
    assert evaluation["indicators"]["I1"]["status"] == "clear"
    if case.p != 1 and not case.targeted:  # eight L1 steps may move only eight pixels
        assert evaluation["indicators"]["I6"]["status"] != "triggered"


class Denormalise(nn.Module):
    def forward(self, x):
        return x * 0.25 + 0.5


@pytest.mark.costly
@pytest.mark.parametrize("library", ["foolbox", "art", "torchattacks"])
@pytest.mark.slow
def test_a_librarys_own_normalisation_does_not_distort_distances(library, models, digits):
    x, y = digits(128)
    observer = Observer(models("kwta"))
    network = nn.Sequential(Denormalise(), observer).eval()

    def attack():
        if library == "foolbox":
            model = foolbox_model(network, x, preprocessing={"mean": 0.5, "std": 0.25})
            return fa.LinfPGD(rel_stepsize=0.5)(model, x, y, epsilons=0.15)[1]
        if library == "art":
            classifier = art_classifier(network, x, preprocessing=(0.5, 0.25))
            attack = evasion.ProjectedGradientDescent(classifier, INF, 0.15, 0.075, max_iter=40)
            return generate(attack, x, y)
        attack = ta.PGD(network, eps=0.15, alpha=0.075, steps=40)
        attack.set_normalization_used([0.5], [0.25])
        return Denormalise()(attack((x - 0.5) / 0.25, y))

    returned = bare(attack)
    expected = observer.saw_broken(x, y, 0.15) | broken(observer, returned, y)
    points, evaluation = audited(attack)
    assert torch.equal(broken(observer, points, y), expected)
    assert oracle.valid(points, x, 0.15).all() and not findings(evaluation)
    assert evaluation["indicators"]["I3"]["count"] > 0


def unboxed_attack(library, x, y, eps, classes):
    def attack(model):
        if library == "cleverhans":
            return projected_gradient_descent(model, x, eps, eps / 2, 10, 2, y=y)
        classifier = art_classifier(model, x, classes, clip_values=None)
        return generate(
            evasion.ProjectedGradientDescent(classifier, 2, eps, eps / 2, None, 10), x, y
        )

    return attack


def trained(model, x, y):
    optimiser = torch.optim.Adam(model.to(x.device).parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


@pytest.mark.parametrize("library", ["art", "cleverhans"])
def test_tabular_data_without_a_box(library, device):
    from sklearn.datasets import load_wine

    table, labels = load_wine(return_X_y=True)
    x = torch.tensor((table - table.mean(0)) / table.std(0), dtype=torch.float32, device=device)
    y = torch.tensor(labels, device=device)
    model = trained(nn.Sequential(nn.Linear(13, 16), nn.Tanh(), nn.Linear(16, 3)), x, y)
    x, y = x[::4], y[::4]
    evaluation = assert_nothing_is_lost(
        unboxed_attack(library, x, y, 1.0, 3), model, x, y, 1.0, 2, None
    )
    assert 0 < evaluation["accuracy"]["best_point"] < 1
    assert {evaluation["indicators"][code]["status"] for code in ("I1", "I2", "I6")} == {"clear"}


@pytest.mark.parametrize("library", ["foolbox", "art", "cleverhans"])
def test_waveforms_between_minus_one_and_one(library, device):
    y = torch.arange(24, device=device) % 3  # made-up data: three tones
    phases = torch.arange(400, device=device) * (0.1 + 0.1 * y[:, None])
    x = (phases + 6 * torch.rand(24, 1, device=device)).sin()[:, None] * 0.9
    layers = [nn.Conv1d(1, 8, 40, 8), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    model = trained(nn.Sequential(*layers, nn.Linear(8, 3)), x, y)

    def attack(model):
        if library == "foolbox":
            return fa.LinfPGD(steps=10)(foolbox_model(model, x, (-1, 1)), x, y, epsilons=0.3)[1]
        if library == "cleverhans":
            given = model, x, 0.3, 0.1, 10, INF, -1, 1, y
            return projected_gradient_descent(*given, sanity_checks=not x.is_cuda)
        classifier = art_classifier(model, x, 3, (-1, 1))
        return generate(evasion.BasicIterativeMethod(classifier, 0.3, 0.1, 10), x, y)

    assert_nothing_is_lost(attack, model, x, y, 0.3, box=(-1, 1))


@pytest.mark.costly_except("art")
@pytest.mark.parametrize("library", ["foolbox", "art", "torchattacks", "cleverhans", "autoattack"])
def test_duplicate_images_with_different_labels(library, models, digits):
    model, (x, y) = models("kwta"), digits(12)
    x, y = torch.cat([x, x, x]), torch.cat([y, y, (y + 1) % 10])
    returned = bare(lambda: pgd(library, model, x, y))
    points, evaluation = audited(lambda: pgd(library, model, x, y), probes=False)
    assert oracle.valid(points, x, 0.1).all()
    assert (broken(model, points, y) >= broken(model, returned, y)).all()
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))


def test_random_targets_are_the_attacks_own(models, digits):
    model, (x, y) = models("kwta"), digits(24)
    attack, chosen = ta.PGD(model, eps=0.3, alpha=0.05), []

    def choose(images, labels):
        chosen.append((labels + torch.randint_like(labels, 1, 10)) % 10)
        return chosen[-1]

    attack.set_mode_targeted_by_function(choose, quiet=True)
    points, evaluation = audited(lambda: attack(x, y))
    assert len(chosen) == 1
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, chosen[0], True))


def test_autoattacks_individual_runs_are_one_evaluation_each(models, digits):
    import ioaf_adapters as ioaf

    model, (x, y) = models("kwta"), digits(16)
    with ioaf.audit(strict=True, probes=False) as run:
        attack = ensemble(model, x, ["apgd-ce", "apgd-dlr"])
        results = attack.run_standard_evaluation_individual(x, y)
    for (points, _), evaluation in zip(results.values(), run.report.evaluations, strict=True):
        assert evaluation.accuracy.best_point == share(~broken(model, points, y))


def test_what_is_not_covered_runs_untouched_and_is_listed(models, digits):
    model, (x, y) = models("standard"), digits(4)

    def attack():
        spatial = fa.SpatialAttack(num_translations=2, num_rotations=2)
        return spatial(foolbox_model(model, x), x, y)[1]

    points, evaluation = audited(attack)
    assert torch.equal(points, bare(attack))
    assert (evaluation["attack"], evaluation["verdict"]) == ("SpatialAttack", "not_checked")
    assert evaluation["reason"] and evaluation["accuracy"]["reported"] is None


def test_another_back_end_runs_untouched_and_is_listed():
    import foolbox

    def attack():
        model = foolbox.NumPyModel(lambda x: x[:, :3], bounds=(0, 1))
        noise = fa.L2AdditiveGaussianNoiseAttack()
        return noise(model, np.eye(4), np.arange(4) % 3, epsilons=0.5)[1]

    points, evaluation = audited(attack)
    assert np.array_equal(points, bare(attack)) and evaluation["verdict"] == "not_checked"
