"""SecML-Torch: its own attacks, and those that it hands to Foolbox."""

import copy
import math

import foolbox
import oracle
import pytest
import torch
from drivers import audited, bare, findings, secmlt_loader, secmlt_run, triggered
from oracle import broken, share
from secmlt.adv.evasion.base_evasion_attack import BaseEvasionAttack
from secmlt.adv.evasion.cw import CW
from secmlt.adv.evasion.fmn import FMN
from secmlt.adv.evasion.foolbox_attacks.foolbox_base import BaseFoolboxEvasionAttack
from secmlt.adv.evasion.modular_attacks.eot_gradient import EoTGradientMixin
from secmlt.adv.evasion.pgd import PGD, PGDNative
from secmlt.models.data_processing.mean_std_normalization import MeanStdNormalization
from secmlt.models.pytorch.base_pytorch_nn import BasePyTorchClassifier
from secmlt.optimization.constraints import QuantizationConstraint
from secmlt.optimization.losses import LogitDifferenceLoss
from secmlt.trackers.trackers import PredictionTracker

import ioaf_adapters as ioaf

BACKENDS = pytest.mark.parametrize("backend", ["native", "foolbox"])


def pgd(backend, eps=0.1, steps=30, **options):
    return PGD("linf", eps, steps, eps / 4, True, backend=backend, **options)


@pytest.mark.costly_except("native")
@BACKENDS
def test_each_batch_counts_once_and_no_success_is_lost(backend, models, digits):
    observer, (x, y) = oracle.Observer(models("kwta")), digits(64)
    returned = bare(lambda: secmlt_run(pgd(backend), observer, x, y, 24))
    on_path = observer.saw_broken(x, y, 0.1) | broken(observer.model, returned, y)
    points, found = audited(lambda: secmlt_run(pgd(backend), observer.model, x, y, 24))
    assert (found["library"], found["library_version"]) == ("secmlt", "1.5")
    assert (found["samples"], found["calls"], found["eps"]) == (64, 3, 0.1)
    assert found["accuracy"]["reported"] == share(~broken(observer.model, returned, y))
    assert torch.equal(broken(observer.model, points, y), on_path)
    assert found["accuracy"]["best_point"] == share(~on_path) and "drivers.py" in found["site"]
    assert oracle.valid(points, x, 0.1).all() and "I2" in triggered(found)


@BACKENDS
def test_watching_changes_neither_the_points_nor_the_trackers(backend, models, digits):
    def run():
        tracker = PredictionTracker()
        points = secmlt_run(pgd(backend, trackers=[tracker]), models("kwta"), *digits(16))
        return points, tracker.get(), torch.rand(1)

    watched, found = audited(run, fix=False)
    torch.testing.assert_close(watched, bare(run), rtol=0, atol=0)
    assert found["queries"] == 30 * 16


@BACKENDS
@pytest.mark.slow
def test_a_masked_model_triggers_and_a_sound_one_does_not(backend, models, digits):
    def run(name):
        return audited(lambda: secmlt_run(pgd(backend, steps=60), models(name), *digits(16)))[1]

    assert triggered(run("distilled")) == {"I1", "I6"}
    assert run("adversarial")["verdict"] == "no_known_failure"


@BACKENDS
def test_a_target_class_and_early_stop(backend, models, digits):
    observer, (x, y) = oracle.Observer(models("standard")), digits(16)
    attack = pgd(backend, eps=0.4, steps=200, y_target=3)
    points, found = audited(lambda: secmlt_run(attack, observer, x, y), early_stop=True)
    assert found["targeted"] and (observer.model(points).argmax(1) == 3).all()
    assert found["accuracy"]["best_point"] == 0 and len(observer.queries) < 200


def test_a_stream_and_the_perturbation_follow_the_points(models, digits):
    model, (x, y) = BasePyTorchClassifier(models("kwta")), digits(32)
    (points, delta), _ = audited(lambda: pgd("foolbox")._run(model, x, y))
    torch.testing.assert_close(points - x, delta)
    loader = secmlt_loader(x, y, 8)
    _, found = audited(lambda: next(pgd("native")(model, loader, stream=True)))
    assert found["samples"] == 8 and "test_secmlt.py" in found["site"]


@BACKENDS
def test_a_minimum_norm_attack(backend, models, digits):
    model, (x, y) = models("standard"), digits(8)
    if backend == "native":  # It raises on a model that is on a GPU: see docs/defects.md.
        model = copy.deepcopy(model).cpu()
        x = x.cpu()
        y = y.cpu()

    def run():
        return secmlt_run(FMN("l2", 50, 1.0, backend=backend), model, x, y)

    returned, (points, found) = bare(run), audited(run)
    assert (found["minimum_norm"], found["norm"], found["eps"]) == (True, "L2", None)
    success = broken(model, returned, y)
    assert success.any() and broken(model, points, y)[success].all()
    assert (oracle.distance(points, x, 2) <= oracle.distance(returned, x, 2) + 1e-6)[success].all()


def test_foolboxs_defects_and_its_repeats_are_seen_through_it(models, digits):
    model, (x, y) = models("adversarial"), digits(8)
    weak = CW(binary_search_steps=1, num_steps=2, backend="foolbox")
    with pytest.warns(RuntimeWarning, match="all zeros"):
        points, _ = audited(lambda: secmlt_run(weak, model, x, y))
    assert points.flatten(1).any(1).all()
    repeated = BaseFoolboxEvasionAttack(foolbox.attacks.LinfPGD(steps=5).repeat(3), 0.1)
    assert audited(lambda: secmlt_run(repeated, model, x, y))[1]["queries"] == 3 * 5 * 8


def test_the_foolbox_backend_skips_the_preprocessing(models, digits):
    model = BasePyTorchClassifier(models("standard"), MeanStdNormalization((0.3,), (2.0,)))
    x, y = digits(32)
    for backend in ("native", "foolbox"):
        points, found = audited(lambda it=backend: secmlt_run(pgd(it), model, x, y), fix=False)
        assert found["accuracy"]["reported"] == share(model.predict(points) == y)
        assert ("known-defect" in findings(found)) == (backend == "foolbox")


class Estimating(EoTGradientMixin, PGDNative):
    pass


class Mine(BaseEvasionAttack):
    epsilon, lb, ub = 0.2, 0, 1

    def _run(self, model, samples, labels):
        leaf = samples.clone().requires_grad_()
        torch.nn.functional.cross_entropy(model(leaf).cpu(), labels).backward()
        points = (samples + self.epsilon * leaf.grad.sign()).clamp(0, 1)
        return points, points - samples


def test_parts_that_the_user_has_changed(models, digits):
    def run(attack, model=None):
        return audited(lambda: secmlt_run(attack, model or models("standard"), *digits(8)))[1]

    attack = pgd("native")
    attack.loss_function = LogitDifferenceLoss
    assert run(attack)["loss"] == "margin"
    attack.initializer = pgd("native", steps=5)
    assert (run(attack)["calls"], run(attack)["queries"]) == (1, 35 * 8)
    attack.manipulation_function.domain_constraints.append(QuantizationConstraint())
    assert "QuantizationConstraint" in run(attack)["reason"]
    on_cpu = copy.deepcopy(models("standard")).cpu()  # Its EoT raises on a model on a GPU.
    estimating = run(Estimating(4, 0.01, "linf", 0.1, 3, 0.05, False), on_cpu)
    assert estimating["indicators"]["I1"]["status"] == "not_applicable"
    mine = run(Mine())
    assert (mine["norm"], mine["eps"], mine["loss"]) == ("Linf", 0.2, "cross-entropy")


@BACKENDS
def test_more_steps(backend, models, digits):
    short, (x, y) = PGD("linf", 0.25, 2, 0.001, False, backend=backend), digits(16)
    left = [
        share(~broken(models("standard"), secmlt_run(it, models("standard"), x, y), y))
        for it in (ioaf.mitigations.more_steps(short, 50), short)
    ]
    assert left[0] == 0 and left[1] > 0.8


def test_it_has_the_models_digest_of_any_library(models, digits):
    model, (x, y) = models("standard"), digits(4)
    digest = audited(lambda: secmlt_run(pgd("native", steps=2), model, x, y))[1]["model"]
    metrics = ioaf.masking_metrics(model, x, y, eps=0.1, norm=math.inf)
    assert digest == metrics.report.evaluations[0].model
