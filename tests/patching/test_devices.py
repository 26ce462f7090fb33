"""No tensor of ours lands on the wrong device. Needs no GPU."""

import copy

import foolbox.attacks as fa
import pytest
import torch
import torchattacks as ta
from cleverhans.torch.attacks.hop_skip_jump_attack import hop_skip_jump_attack
from drivers import audited, foolbox_model, pgd
from flawed import flawed
from second_device import DEVICE, SecondDevice

from ioaf_adapters import zoo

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


@pytest.mark.parametrize("flaw", ["clamp", "half detached", "large logits", "rounding"])
@pytest.mark.slow
def test_the_counter_attack_and_its_surrogates(flaw):
    network, (x, y) = zoo.load("standard"), (part[:6] for part in zoo.mnist())
    with SecondDevice():
        model = flawed(flaw, network).to(DEVICE)
        attack = ta.PGD(model, 0.2, 0.01, 2, random_start=False)
        _, evaluation = audited(lambda: attack(x.to(DEVICE), y.to(DEVICE)), thresholds=FEW)
    assert evaluation["overstatement"]["proved"] > 0


@pytest.mark.parametrize("attack", ["foolbox", "torchattacks", "cleverhans"])
@pytest.mark.slow
def test_the_recorder_does_not_wait_for_the_device_at_each_step(attack):
    def reads(steps, run):
        with SecondDevice() as device:
            model = copy.deepcopy(network).to(DEVICE)
            run(lambda: pgd(attack, model, x.to(DEVICE), y.to(DEVICE), steps=steps))
            return device.reads

    def ours(steps):
        return reads(steps, lambda it: audited(it, probes=False)) - reads(steps, lambda it: it())

    network, (x, y) = zoo.load("adversarial"), (part[:6] for part in zoo.mnist())
    assert 0 < ours(30) == ours(3)
