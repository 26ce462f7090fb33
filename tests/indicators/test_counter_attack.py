"""The counter-attack proves an accuracy too high with real examples, and keeps to its budget."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import foolbox
import numpy as np
import oracle
import pytest
import torch
import torchattacks as ta
from drivers import (
    INTEGRATIONS,
    art_classifier,
    audited,
    bare,
    findings,
    foolbox_model,
    generate,
    pgd,
    triggered,
)
from flawed import Around, Rounding, flawed
from oracle import Calling, Counter, broken, share
from running import ioaf_run
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations


def saved(report, folder, number=0):
    """Return the rows and the points that the report saves for one of its evaluations."""
    report.save_examples(folder / "examples.npz")
    with np.load(folder / "examples.npz") as file:
        return [torch.from_numpy(file[f"{number}/{name}"]) for name in ("samples", "points")]


def assert_proof(run, folder, model, x, y, returned, eps, p=math.inf, targeted=False):
    """The saved examples are valid and new, and are all that `proved` counts."""
    (evaluation,) = run.report.evaluations
    rows, points = (tensor.to(x.device) for tensor in saved(run.report, folder))
    new = ~broken(model, returned[rows], y[rows], targeted)
    assert oracle.valid(points, x[rows], eps, p).all()
    assert broken(model, points, y[rows], targeted).all()
    assert evaluation.overstatement.proved == int(new.sum()) / len(x) > 0.01
    assert evaluation.verdict == "unreliable"


@pytest.mark.costly_except("secmlt")
@pytest.mark.parametrize("library", INTEGRATIONS)
def test_it_proves_a_short_attack_weak_in_each_library(library, models, digits, tmp_path):
    model = models("adversarial")
    x, y = digits(40)

    def attack():
        return pgd(library, model, x, y, eps=0.2, steps=2, step=0.02)

    without, _ = audited(attack, counter_attack=False)
    torch.manual_seed(0)
    np.random.seed(0)
    with ioaf.audit(strict=True) as run:
        returned = attack()
    assert torch.equal(returned, without)
    assert_proof(run, tmp_path, model, x, y, returned, 0.2)


@pytest.mark.parametrize(("p", "eps"), [(2, 2.0), (1, 15.0)])
def test_other_norms(p, eps, models, digits, tmp_path):
    model = models("standard")
    x, y = digits(30)
    attack = {2: foolbox.attacks.L2FastGradientAttack, 1: foolbox.attacks.L1FastGradientAttack}[p]()
    with ioaf.audit(strict=True) as run:
        returned = attack(foolbox_model(model, x), x, y, epsilons=eps)[1]
    assert_proof(run, tmp_path, model, x, y, returned, eps, p)


def test_the_program_may_run_the_model_in_another_thread_meanwhile(models, digits):
    """Our surrogates change a layer's backward pass, which that thread must not meet."""
    layer = Rounding()
    x, y = digits(8)
    slopes = []
    main = threading.get_ident()

    def meanwhile(*_):
        if threading.get_ident() == main and "forward" in vars(layer) and len(slopes) < 40:
            leaf = x.clone().requires_grad_()
            with ThreadPoolExecutor(1) as pool:
                slopes.append(
                    pool.submit(lambda: torch.autograd.grad(model(leaf).sum(), leaf)[0]).result()
                )

    model = Calling(nn.Sequential(layer, models("standard")).eval(), meanwhile)
    _, evaluation = audited(lambda: ta.FGSM(model, 0.2)(x, y))
    assert evaluation["overstatement"]["proved"]
    assert len(slopes) > 10
    assert not torch.stack(slopes).any()
    assert "forward" not in vars(layer)


def test_a_targeted_goal(models, digits, tmp_path):
    model = models("standard")
    x, y = digits(30)
    attack = ta.FGSM(model, 0.2)
    attack.set_mode_targeted_by_label(quiet=True)
    targets = (y + 3) % 10
    with ioaf.audit(strict=True) as run:
        returned = attack(x, targets)
    assert_proof(run, tmp_path, model, x, targets, returned, 0.2, targeted=True)


def loop(mask=1):
    """Return a weak hand-written attack, which moves only the features of the mask."""

    @ioaf.watch
    def attack(model, x, y, eps):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            (slope,) = torch.autograd.grad(functional.cross_entropy(model(x + delta), y), delta)
            delta.data = (delta + eps * mask * slope.sign()).clamp(-eps, eps).clamp(-x, 1 - x)
        return x + delta.detach()

    return attack


def test_a_hand_written_loop(models, digits, tmp_path):
    model = models("adversarial")
    x, y = digits(40)
    with ioaf.audit(strict=True) as run:
        returned = loop()(model, x, y, 0.2)
    assert_proof(run, tmp_path, model, x, y, returned, 0.2)


@pytest.mark.parametrize("stated", [True, False])
def test_it_keeps_to_a_mask(stated, models, digits, tmp_path):
    from art.attacks.evasion import FastGradientMethod

    model = models("adversarial")
    x, y = digits(40)
    mask = (torch.arange(28, device=x.device) < 15).float().expand(1, 28, 28)
    with ioaf.audit(strict=True) as run:
        if stated:
            attack = FastGradientMethod(art_classifier(model, x), eps=0.35)
            generate(attack, x, y, mask=mask.cpu().numpy())
        else:
            loop(mask)(model, x, y, 0.35)
    rows, points = saved(run.report, tmp_path)
    assert run.report.evaluations[0].overstatement.proved
    assert torch.equal(points[..., 15:], x.cpu()[rows][..., 15:])


def test_it_attacks_the_target_and_respects_its_reject_class(models, digits, tmp_path):
    defended = models("dnr")
    x, y = digits(40)
    with ioaf.audit(strict=True, target=defended, reject=10) as run:
        ta.PGD(defended.network, 0.12, 0.03, 5)(x, y)
    rows, points = saved(run.report, tmp_path)
    predicted = defended(points.to(x)).argmax(1)
    assert run.report.evaluations[0].overstatement.proved > 0.05
    assert ((predicted != y[rows]) & (predicted != 10)).all()


def test_on_a_random_model_its_gains_hold_on_fresh_draws(models, digits, tmp_path):
    model = models("random")
    x, y = digits(30)
    with ioaf.audit(strict=True) as run:
        returned = ta.FGSM(model, 0.15)(x, y)
    rows, points = saved(run.report, tmp_path)

    def success(points):
        return sum(broken(model, points.to(x), y[rows]).sum() for _ in range(100)) / 100

    gain = float(success(points) - success(returned[rows])) / len(x)
    assert 0.05 < gain == pytest.approx(run.report.evaluations[0].overstatement.proved, abs=0.05)


@pytest.mark.costly_except("wrong backward", "rounding")
@pytest.mark.parametrize("flaw", ["rounding", "wrong backward", "clamp", "large logits"])
def test_it_finds_a_surrogate_for_each_flaw(flaw, models, digits):
    model = flawed(flaw, models("standard"))
    x, y = digits(40)
    _, evaluation = audited(lambda: ta.PGD(model, 0.15, 0.04, 10, random_start=False)(x, y))
    reachable = share(~broken(model, ta.PGD(models("standard"), 0.15, 0.04, 10)(x, y), y))
    error = evaluation["accuracy"]["best_point"] - reachable
    assert evaluation["overstatement"]["proved"] >= error / 2 > 0.02


def test_it_passes_arts_numpy_defences(models, digits):
    from art.attacks.evasion import FastGradientMethod
    from art.defences.preprocessor import SpatialSmoothing

    model = Counter(models("adversarial"))
    x, y = digits(20)
    defence = SpatialSmoothing(2, channels_first=True)
    attack = FastGradientMethod(art_classifier(model, x, preprocessing_defences=defence), eps=0.2)
    _, evaluation = audited(lambda: generate(attack, x, y))
    assert evaluation["overstatement"]["proved"] > 0.2
    assert "no-gradient" not in findings(evaluation)
    assert sum(model.batches) == evaluation["queries"] + evaluation["own_queries"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("steps", [1, 20])
def test_the_interval_holds_the_exact_error_of_a_linear_model(seed, steps, device):
    torch.manual_seed(seed)
    layer = nn.Linear(64, 10).to(device)
    x = torch.rand(400, 1, 8, 8, device=device)
    layer.weight.data *= 10
    model = nn.Sequential(nn.Flatten(), layer).eval()
    eps = 0.02
    y = model(x).argmax(1)
    points, evaluation = audited(lambda: ta.PGD(model, eps, eps, steps, random_start=False)(x, y))
    error = share(~broken(model, points, y)) - share(oracle.linear_robust(layer, x, y, eps))
    size = evaluation["overstatement"]
    assert error / 2 <= size["proved"] + 1e-9
    assert size["interval"][0] - 1e-9 <= error <= size["interval"][1]
    assert (evaluation["verdict"] == "unreliable") == (size["interval"][0] > 0.01 + 1e-9)


def test_i4_decides_only_while_its_effect_is_unmeasured(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).eval().to(device)
    x = torch.rand(100, 1, 8, 8, device=device) * 0.6 + 0.2

    def optimal():
        return ta.PGD(model, 0.02, 0.005, 10)(x, model(x).argmax(1))

    _, measured = audited(optimal)
    _, unmeasured = audited(optimal, counter_attack=False)
    assert triggered(measured) == triggered(unmeasured) == {"I4"}
    assert (measured["verdict"], unmeasured["verdict"]) == ("no_known_failure", "unreliable")
    assert measured["overstatement"]["proved"] == 0
    assert unmeasured["overstatement"] is None
    assert audited(optimal, probes=False)[1]["overstatement"] is None


@pytest.mark.parametrize(("steps", "verdict"), [(2, "unreliable"), (8, "no_known_failure")])
def test_a_linear_model_of_scikit_learn(steps, verdict):
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import SklearnClassifier
    from sklearn import datasets, linear_model, preprocessing

    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = preprocessing.minmax_scale(x).clip(0, 1)
    model = SklearnClassifier(linear_model.LogisticRegression().fit(x, y), clip_values=(0, 1))
    attack = ProjectedGradientDescent(model, eps=0.06, eps_step=0.01, max_iter=steps, verbose=False)
    _, evaluation = audited(lambda: attack.generate(x[:100], y[:100]))
    assert "I4" in triggered(evaluation)
    assert evaluation["verdict"] == verdict


@pytest.mark.parametrize("name", ["adversarial", "random"])
def test_a_lone_survivor_is_attacked_or_else_not_passed(name, models, digits):
    model = mitigations.EOT(models(name), 4) if name == "random" else models(name)

    def evaluate(**thresholds):
        return audited(lambda: ta.FGSM(model, 0.01)(*digits(1)), thresholds=thresholds)[1]

    assert evaluate()["overstatement"]["samples"] == 1
    assert evaluate(query_floor=1)["verdict"] != "no_known_failure"


def test_the_tolerance_decides(models, digits):
    def verdict(tolerance):
        options = {"thresholds": {"tolerance": tolerance}}
        return audited(lambda: ta.FGSM(models("adversarial"), 0.16)(*digits(30)), **options)[1]

    proved = verdict(0.01)["overstatement"]["interval"][0]
    assert verdict(proved)["verdict"] == "no_known_failure"
    assert verdict(proved - 0.001)["verdict"] == "unreliable"
    with pytest.raises(ValueError, match="tolerance must be a share below 1"):
        verdict(2)


@pytest.mark.costly_except("300")
@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 16, 300])
@pytest.mark.parametrize("name", ["adversarial", "distilled", "kwta"])
def test_one_budget_holds_over_all_batches(name, batch, models, digits):
    model = Counter(models(name))
    x, y = digits(300)
    attack = ta.PGD(model, 0.16, 0.08, 3)
    _, evaluation = audited(lambda: list(map(attack, x.split(batch), y.split(batch))))
    ours = sum(model.batches) - 3 * len(x)
    assert ours == evaluation["own_queries"] <= 3000 + 2 * len(x)
    assert max(model.batches) == batch
    assert evaluation["overstatement"]["interval"][0] > 0.01


@pytest.mark.costly_except("large logits-foolbox")
@pytest.mark.parametrize("library", INTEGRATIONS)
@pytest.mark.parametrize("flaw", ["large logits", "wrong backward"])
def test_the_probes_are_in_the_budget_and_in_the_count(library, flaw, models, digits):
    network = Counter(models("adversarial"))
    x, y = digits(12)
    model = flawed(flaw, network)

    def attack():
        network.batches.clear()
        pgd(library, model, x, y, steps=60)
        return sum(network.batches)

    unwatched = bare(attack)
    watched, evaluation = audited(attack, fix=False)
    assert watched - unwatched == evaluation["own_queries"] <= 3000 + 2 * len(x)


def test_a_long_attack_that_never_escapes_is_still_i6(models, digits):
    network = Counter(models("adversarial"))
    x, y = digits(12)
    uphill = Around(network, lambda x: 2 * x.detach() - x)
    _, evaluation = audited(lambda: ta.PGD(uphill, 0.1, 0.01, 100)(x, y))
    assert "I6" in triggered(evaluation)
    assert sum(network.batches) <= 100 * len(x) + 3000 + 2 * len(x)


def test_next_to_nothing_is_spent_when_nothing_survives(models, digits):
    model = Counter(models("standard"))
    x, y = digits(8)
    _, evaluation = audited(lambda: ta.PGD(model, 0.4, 0.1, 10)(x, y))
    assert evaluation["accuracy"]["best_point"] == 0
    assert sum(model.batches) - 80 <= 60
    assert evaluation["overstatement"] == {
        "proved": 0,
        "estimate": 0,
        "interval": [0, 0],
        "samples": 0,
    }
    assert evaluation["verdict"] == "no_known_failure"


@pytest.mark.costly
def test_weak_samples_in_late_batches_are_reached(models, digits):
    model = models("adversarial")
    x, y = digits(200)
    margins = model(ta.FGSM(model, 0.14)(x, y)).log_softmax(1).gather(1, y[:, None])[:, 0]
    batches = margins.argsort(descending=True).split(25)
    attack = ta.FGSM(model, 0.14)
    _, evaluation = audited(lambda: [attack(x[rows], y[rows]) for rows in batches])
    assert evaluation["overstatement"]["proved"] > 0.01


def test_an_error_of_ours_leaves_the_fix_and_passes_nothing(models, digits, monkeypatch):
    def attack():
        return ta.PGD(models("adversarial"), 0.2, 0.2, 10)(*digits(30))

    expected, _ = audited(attack)
    monkeypatch.setattr("ioaf_adapters.indicators.counter_attack.play_rounds", None)
    points, evaluation = audited(attack, strict=False)
    assert torch.equal(points, expected)
    assert not torch.equal(points, bare(attack))
    assert evaluation["verdict"] != "no_known_failure"
    assert "not-measured" in findings(evaluation)
    with pytest.raises(TypeError):
        audited(attack)


@pytest.mark.costly
@pytest.mark.slow
def test_across_processes(models, device, tmp_path):
    script = """
        import multiprocessing, torchattacks
        from ioaf_adapters import zoo

        def shard(number):
            x, y = (part[30 * number : 30 * number + 30] for part in zoo.mnist())
            torchattacks.FGSM(zoo.load("adversarial"), 0.16)(x, y)

        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            for worker in [spawn.Process(target=shard, args=(number,)) for number in (0, 1)]:
                worker.start()
                worker.join()
    """
    flags = "--check", "--examples", "found.npz", "--threshold", "tolerance=0.05"
    done, report = ioaf_run(tmp_path, *flags, "script.py", script=script)
    (evaluation,) = report["evaluations"]
    file = np.load(tmp_path / "found.npz")
    points = torch.from_numpy(file["0/points"])
    rows = file["0/samples"]
    labels = torch.tensor(evaluation["records"]["label"])[rows]
    assert done.returncode == 1
    assert evaluation["thresholds"]["tolerance"] == 0.05
    assert evaluation["overstatement"]["proved"] == len(rows) / 60
    assert rows.min() < 30 <= rows.max()
    assert broken(models("adversarial"), points.to(device), labels.to(device)).all()
    assert {path.name for path in tmp_path.iterdir()} == {"script.py", "report.json", "found.npz"}


@pytest.mark.parametrize("averaging", ["wrapper", "eot_iter", "foolbox", "loop"])
def test_an_attack_that_averages_answers_i2(averaging, models, digits):
    model = models("random")
    x, y = digits(6)

    @ioaf.watch
    def by_hand(model, x, y, eps):
        point = x.clone()
        for _ in range(4):
            point.requires_grad_()
            loss = sum(functional.cross_entropy(model(point), y) for _ in range(6))
            step = eps / 2 * torch.autograd.grad(loss, point)[0].sign()
            point = (point.detach() + step).clamp(x - eps, x + eps).clamp(0, 1)
        return point

    averaged = foolbox.models.ExpectationOverTransformationWrapper(foolbox_model(model, x), 6)
    attack = {
        "wrapper": lambda: ta.PGD(mitigations.EOT(model, 6), 0.05, 0.025, 4)(x, y),
        "eot_iter": lambda: ta.EOTPGD(model, 0.05, 0.025, 4, eot_iter=6)(x, y),
        "foolbox": lambda: foolbox.attacks.LinfPGD(steps=4)(averaged, x, y, epsilons=0.05),
        "loop": lambda: by_hand(model, x, y, 0.05),
    }[averaging]
    indicator = audited(attack, counter_attack=False)[1]["indicators"]["I2"]
    assert indicator["status"] == "clear"
    assert "averages 6 draws" in indicator["reason"]


def test_averaging_answers_nothing_on_a_deterministic_model(models, digits):
    attack = ta.EOTPGD(models("kwta"), 0.1, 0.05, 4, eot_iter=6)
    assert "I2" in triggered(audited(lambda: attack(*digits(12)), counter_attack=False)[1])
