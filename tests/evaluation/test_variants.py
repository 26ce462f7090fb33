"""A sweep over a setting that no digest shows gives each model an evaluation of its own."""

import itertools

import foolbox
import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from art.estimators.classification import PyTorchClassifier

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

NETWORK = zoo.load("standard")
SCALES = (1.0, 2.0, 4.0)
X, Y = (part[:24] for part in zoo.mnist("test"))
BATCHES = (slice(0, 12), slice(12, 24))


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.network = NETWORK
        self.scale = scale
        self.eval()

    def forward(self, x):
        return self.network(x / self.scale)


def by_foolbox(wrapped, x, y):
    return foolbox.attacks.FGSM()(wrapped, x, y, epsilons=0.1)[1]


def in_preprocessing_of_art(scale, x, y):
    options = {"clip_values": (0, 1), "preprocessing": (0, scale), "device_type": "cpu"}
    classifier = PyTorchClassifier(NETWORK, torch.nn.CrossEntropyLoss(), x.shape[1:], 10, **options)
    return torch.from_numpy(FastGradientMethod(classifier, eps=0.1).generate(x.numpy(), y.numpy()))


def in_preprocessing_of_foolbox(scale, x, y):
    return by_foolbox(foolbox.PyTorchModel(NETWORK, (0, 1), "cpu", {"std": scale}), x, y)


def in_a_tensor(scale, x, y):
    return by_foolbox(foolbox.PyTorchModel(Scaled(torch.tensor(scale)), (0, 1), "cpu"), x, y)


def in_a_number_of_numpy(scale, x, y):
    return by_foolbox(foolbox.PyTorchModel(Scaled(np.float32(scale)), (0, 1), "cpu"), x, y)


@pytest.mark.parametrize("order", ["by scale", "by batch"])
@pytest.mark.parametrize(
    "attack",
    [in_preprocessing_of_art, in_preprocessing_of_foolbox, in_a_tensor, in_a_number_of_numpy],
)
def test_each_model_of_a_sweep_gets_its_own_accuracy(attack, order):
    calls = list(itertools.product(SCALES, BATCHES))
    if order == "by batch":
        calls.sort(key=lambda call: call[1].start)
    correct = dict.fromkeys(SCALES, 0)
    with ioaf.audit(fix=False, probes=False, strict=True) as run:
        for scale, rows in calls:
            points = attack(scale, X[rows], Y[rows])
            correct[scale] += int((NETWORK(points / scale).argmax(1) == Y[rows]).sum())
    found = [(each.samples, each.accuracy.reported) for each in run.report.evaluations]
    assert found == [(24, pytest.approx(correct[scale] / 24)) for scale in SCALES]


def test_restarts_on_one_model_stay_one_evaluation():
    with ioaf.audit(probes=False, strict=True) as run:
        for _ in range(3):
            rows = torch.randperm(len(X))
            for batch in rows.split(10):
                in_a_tensor(2.0, X[batch], Y[batch])
    assert [evaluation.calls for evaluation in run.report.evaluations] == [9]
