"""No tensor of ours lands on the wrong device. Needs no GPU."""

import ast
import copy
from pathlib import Path

import awkward
import foolbox.attacks as fa
import linear
import pytest
import torch
import torchattacks as ta
from cleverhans.torch.attacks.hop_skip_jump_attack import hop_skip_jump_attack
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import audited, ensemble, foolbox_model, pgd, secmlt_run
from flawed import Rounding, flawed
from secmlt.adv.evasion.fmn import FMN
from secmlt.adv.evasion.pgd import PGD
from second_device import DEVICE, AsDefault, Refusing, SecondDevice, TwoGpus
from torch import nn
from torch.utils._device import _device_constructors
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf
from ioaf_adapters import zoo
from ioaf_adapters.analyses.checks import attack_under_test, binarization, effort
from ioaf_adapters.analyses.checks.planting import Hardness

ATTACKS = {
    "foolbox": lambda model, x, y: fa.LinfBasicIterativeAttack(steps=3)(
        foolbox_model(model, x), x, y, epsilons=0.1
    )[1],
    "torchattacks": lambda model, x, y: pgd("torchattacks", model, x, y, steps=3),
    "cleverhans": lambda model, x, y: pgd("cleverhans", model, x, y, steps=3),
    "inputs on the CPU": lambda model, x, y: ta.PGD(model, 0.1, steps=3)(x.cpu(), y.cpu()),
    "subsets": lambda model, x, y: ta.MultiAttack([ta.FGSM(model, 0.1), ta.PGD(model, 0.1)])(x, y),
    "row by row": lambda model, x, y: hop_skip_jump_attack(
        model, x[:2], 2, num_iterations=1, initial_num_evals=4, verbose=False
    ),
    "tiles": lambda model, x, y: ta.SPSA(model, 0.1, nb_sample=2, nb_iter=2)(x, y),
}
FEW = {"variability_draws": 2, "probe_samples": 2}


def test_the_second_device_refuses_what_a_gpu_refuses():
    with SecondDevice() as device:
        remote = torch.ones(2).to(DEVICE)
        assert float((remote + 1).sum()) == 4 and device.reads == 1
        with pytest.raises(RuntimeError, match="two devices"):
            remote + torch.ones(2)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2)[remote > 0]


@pytest.mark.costly_except("torchattacks-random")
@pytest.mark.parametrize("name", ["standard", "random"])
@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.slow
def test_results_are_those_of_the_cpu(attack, name):
    model, (x, y) = zoo.load(name), (part[:6] for part in zoo.mnist())
    expected, figures = audited(lambda: ATTACKS[attack](model, x, y), thresholds=FEW)
    with SecondDevice():
        model, x, y = copy.deepcopy(model).to(DEVICE), x.to(DEVICE), y.to(DEVICE)
        points, evaluation = audited(lambda: ATTACKS[attack](model, x, y), thresholds=FEW)
        assert points.device == DEVICE
        torch.testing.assert_close(points.cpu(), expected)
    assert evaluation["accuracy"] == figures["accuracy"]


@pytest.mark.costly_except("rounding")
@pytest.mark.parametrize("flaw", ["clamp", "half detached", "large logits", "rounding"])
@pytest.mark.slow
def test_the_counter_attack_and_its_surrogates(flaw):
    network, (x, y) = zoo.load("standard"), (part[:6] for part in zoo.mnist())
    with SecondDevice():
        model = flawed(flaw, network).to(DEVICE)
        attack = ta.PGD(model, 0.2, 0.01, 2, random_start=False)
        _, evaluation = audited(lambda: attack(x.to(DEVICE), y.to(DEVICE)), thresholds=FEW)
    assert evaluation["overstatement"]["proved"] > 0


@pytest.mark.costly_except("torchattacks")
@pytest.mark.parametrize("attack", ["foolbox", "torchattacks", "cleverhans"])
@pytest.mark.slow
def test_the_recorder_does_not_wait_for_the_device_at_each_step(attack):
    """The steps are too short for either run to settle. One that does costs a last read more."""

    def reads(steps, run):
        with SecondDevice() as device:
            model = copy.deepcopy(network).to(DEVICE)
            run(lambda: pgd(attack, model, x.to(DEVICE), y.to(DEVICE), 0.1, steps, 1e-4))
            return device.reads

    def ours(steps):
        return reads(steps, lambda it: audited(it, probes=False)) - reads(steps, lambda it: it())

    network, (x, y) = zoo.load("adversarial"), (part[:6] for part in zoo.mnist())
    assert 0 < ours(90) == ours(30)


@pytest.mark.costly_except("native-large logits")
@pytest.mark.parametrize("flaw", ["large logits", "rounding", "softmax"])
@pytest.mark.parametrize("backend", ["native", "foolbox"])
@pytest.mark.slow
def test_secmlt_takes_samples_on_the_cpu_and_a_model_elsewhere(backend, flaw):
    def outcome(device):
        model = flawed(flaw, zoo.load("standard")).to(device)
        attack = PGD("linf", 0.2, 3, 0.01, False, backend=backend)
        _, evaluation = audited(lambda: secmlt_run(attack, model, x, y), thresholds=FEW)
        return [evaluation[key] for key in ("accuracy", "overstatement", "verdict")]

    x, y = (part[:6] for part in zoo.mnist())
    expected = outcome("cpu")
    with SecondDevice():
        assert outcome(DEVICE) == expected


@pytest.mark.costly_except("PGD")
@pytest.mark.parametrize("name", ["PGD", "FMN"])
@pytest.mark.slow
def test_the_checks_run_secmlts_own_attacks_on_a_model_elsewhere(name, small):
    def statuses(*given):
        result = ioaf.sanity_checks(*given, eps=0.005, attack=attacks[name], progress=False)
        return {check: outcome["status"] for check, outcome in result.to_dict().items()}

    attacks = {
        "PGD": PGD("linf", 0.005, 3, 0.002, False, backend="native"),
        "FMN": FMN("linf", 3, 1.0, backend="native"),
    }
    expected = statuses(*small)
    with SecondDevice():
        assert statuses(*(part.to(DEVICE) for part in small)) == expected


def hand_written(model, x, y, eps=0.005):
    points = x.clone()
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(points.requires_grad_()), y)
        step = eps / 2 * torch.autograd.grad(loss, points)[0].sign()
        points = (points.detach() + step).clamp(x - eps, x + eps).clamp(0, 1)
    return points


def watched(attack):
    return lambda *given: audited(lambda: attack(*given), thresholds=FEW)[1]


def analysed(analysis, **options):
    def run(*given):
        return analysis(*given, eps=0.005, **options).report.to_dict()["evaluations"][0]

    return run


USES = {
    "torchattacks": watched(lambda model, x, y: pgd("torchattacks", model, x, y, 0.005, 5)),
    "cleverhans in L2": watched(
        lambda model, x, y: projected_gradient_descent(
            model, x, 0.02, 0.01, 3, 2, 0, 1, y, sanity_checks=False
        )
    ),
    "hand-written": watched(ioaf.watch(hand_written)),
    "repair": analysed(ioaf.repair, budget=40, progress=False),
    "checks": analysed(ioaf.sanity_checks, progress=False),
    "binarization": analysed(ioaf.binarization_test, progress=False),
    "metrics": analysed(ioaf.masking_metrics),
}


@pytest.fixture
def small(monkeypatch, short_convergence):
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(3, 4, (2, 2), (1, 2), 2))
    monkeypatch.setattr(binarization, "LADDER", [Hardness(20, 20)])
    monkeypatch.setattr(attack_under_test, "DEFAULT_STEPS", 10)
    model, x, y = awkward.built()
    return model, x[:6], y[:6]


def result_of(use, *given):
    evaluation = USES[use](*given)
    assert evaluation["accuracy"]["clean"] == 1 and evaluation["accuracy"]["reported"] != 0
    return evaluation["verdict"], evaluation["accuracy"]


@pytest.mark.costly_except("repair", "metrics")
@pytest.mark.parametrize("use", USES)
def test_nothing_needs_float64_or_a_kernel_that_is_not_deterministic(use, small):
    expected = result_of(use, *small)
    with Refusing():
        assert result_of(use, *small) == expected


@pytest.mark.costly_except("repair", "metrics")
@pytest.mark.slow
@pytest.mark.parametrize("use", [each for each in USES if each != "checks"])  # half a minute
def test_the_default_device_may_be_another(use, small):
    expected = result_of(use, *small)
    with SecondDevice():
        given = [each.to(DEVICE) for each in small]
        with AsDefault():
            assert result_of(use, *given) == expected


def test_every_tensor_that_we_make_names_its_device():
    factories = {each.__name__ for each in _device_constructors()} | {"randperm", "normal"}
    package = Path(ioaf.__file__).parent
    files = [*package.rglob("*.py"), *(package.parent / "patches").glob("*.py")]
    unnamed = [
        f"{file}:{node.lineno}"
        for file in files
        if file.parent.name != "zoo" and file.name != "_models.py"  # which train on the CPU
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.{name}" for name in factories}
        and "device" not in {each.arg for each in node.keywords}
    ]
    assert len(files) > 100 and not unnamed


@pytest.mark.costly
@pytest.mark.slow
def test_a_whole_test_set_stays_off_the_models_device(small):
    model, x = small[0], torch.rand(60, 3, 4, 4)
    y, sizes = model(x).argmax(1), []

    class Measuring(SecondDevice):
        def __torch_dispatch__(self, *given, **named):
            result = super().__torch_dispatch__(*given, **named)
            if isinstance(result, torch.Tensor) and result.shape == x.shape:
                sizes.append(result.device)
            return result

    with Measuring():
        attack = ensemble(model.to(DEVICE), x[:1].to(DEVICE), ["apgd-ce"], eps=0.02, steps=3)
        attack.seed = None
        audited(lambda: attack.run_standard_evaluation(x, y, batch_size=10), thresholds=FEW)
    assert sizes and DEVICE not in sizes


@pytest.mark.costly
@pytest.mark.slow
def test_replicas_on_two_gpus_are_repaired_through_their_obstacle(small):
    network, x, y = small
    with SecondDevice():
        model = TwoGpus(nn.Sequential(Rounding(), network))
        y = model(x).argmax(1)
        repaired = ioaf.repair(model, x, y, eps=0.2, budget=100, progress=False)
        found = ioaf.search(model, x, y, eps=0.2, progress=False, steer=False, budget={"trials": 2})
        logits = ioaf.mitigations.Logits(model, "module.1.3")(x)
        torch.testing.assert_close(logits, model(x))
    assert repaired.robust_accuracy == found.robust_accuracy == 0
    assert "module.0" in str(repaired)


@pytest.mark.costly
@pytest.mark.slow
def test_a_repair_holds_only_batches_on_the_device(small):
    network, x, _ = small
    x, rows = torch.rand(200, *x.shape[1:]), set()

    class Measuring(SecondDevice):
        def __torch_dispatch__(self, *given, **named):
            result = super().__torch_dispatch__(*given, **named)
            if isinstance(result, torch.Tensor) and result.shape[1:] == x.shape[1:]:
                rows.update([len(result)] * (result.device == DEVICE))
            return result

    loader = DataLoader(TensorDataset(x, network(x).argmax(1)), 20)
    with Measuring():
        model = copy.deepcopy(network).to(DEVICE)
        result = ioaf.repair(model, loader, eps=0.01, budget=60, batch_size=50, progress=False)
        assert result.adversarials.device == x.device and result.steps
    assert max(rows) == 50


@pytest.mark.costly_except("mask")
@pytest.mark.parametrize(
    "name", ["tags", "targets", "detector", "L0", "mixed table", "further inputs", "mask"]
)
@pytest.mark.slow
def test_a_task_whose_samples_stay_on_the_host(name):
    task = linear.task(name)
    with SecondDevice():
        model, options = task.model.to(DEVICE), task.arguments | {"budget": 60, "progress": False}
        result = ioaf.repair(model, task.x, task.y, batch_size=25, **options)
    assert task.allows(result.adversarials).all()
    assert result.robust_accuracy == pytest.approx(task.robust.float().mean().item(), abs=0.04)


def test_a_further_input_that_is_on_another_device_stays_there():
    class Padded(nn.Linear):
        def forward(self, x, lengths):
            assert lengths.device.type == "cpu"
            return super().forward(x * (torch.arange(6) < lengths[:, None]).to(x.device))

    with SecondDevice():
        model, x = Padded(6, 3).to(DEVICE), torch.rand(5, 6).to(DEVICE)
        y = model(x, lengths := torch.arange(2, 7)).argmax(1)
        result = ioaf.repair(model, x, y, eps=0.9, args=(lengths,), budget=20, progress=False)
        assert result.robust_accuracy < 1
